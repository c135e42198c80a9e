"""Ways to edit a model. Each is one file, and one row of `METHODS`."""

from biasvec_jax.methods.anti import Anti
from biasvec_jax.methods.base import Base, Edit, Fitted, FixedMethod, Method
from biasvec_jax.methods.bias_vector import BiasVector
from biasvec_jax.methods.cda import Cda
from biasvec_jax.methods.continued import Continued
from biasvec_jax.methods.contrast import Contrast
from biasvec_jax.methods.dropout import Dropout
from biasvec_jax.methods.fair import Fair
from biasvec_jax.methods.fair_embeddings import FairEmbeddings
from biasvec_jax.methods.fair_shuffled import FairShuffled
from biasvec_jax.methods.inlp import Inlp
from biasvec_jax.methods.leace import Leace
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.methods.project_all import ProjectAll
from biasvec_jax.methods.project_words import ProjectWords
from biasvec_jax.methods.random import random_like
from biasvec_jax.methods.remove import Remove
from biasvec_jax.methods.rewrite import Rewrite
from biasvec_jax.methods.self_debias import SelfDebias
from biasvec_jax.methods.sentence_debias import SentenceDebias
from biasvec_jax.methods.unrelated import Unrelated

METHODS: dict[str, type[Method] | Method] = {
    method.name: method
    for method in (
        Base,
        BiasVector,
        Contrast,
        Anti,
        Unrelated,
        random_like(BiasVector, name="random"),
        Fair,
        FairShuffled,
        random_like(Fair),
        FairEmbeddings,
        random_like(FairEmbeddings),
        Cda,
        Rewrite,
        Remove,
        Dropout,
        Continued,
        Inlp,
        Leace,
        SentenceDebias,
        SelfDebias,
        ProjectAll,
        ProjectWords,
    )
}

__all__ = ["BiasVector", "Edit", "Fit", "Fitted", "FixedMethod", "Method", "Point", "random_like"]
