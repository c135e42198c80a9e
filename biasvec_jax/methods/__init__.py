"""Ways to edit a model, and their controls. Each is a dataclass whose fields are its settings and its flags."""

import functools
from collections.abc import Callable
from typing import Any

from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods.balanced import Balanced
from biasvec_jax.methods.base import Base, Baseline, Edit, Fitted, FixedMethod, Method
from biasvec_jax.methods.bias_vector import BiasVector, Contrast, trained_on_column
from biasvec_jax.methods.controls import control, random_like
from biasvec_jax.methods.corpus_edits import Cda, Dropout, Remove, Rewrite, cda, continued, remove, rewrite
from biasvec_jax.methods.fair import Fair, shuffled
from biasvec_jax.methods.fair_embeddings import FairEmbeddings
from biasvec_jax.methods.inputs import FitCorpus, GroupWords
from biasvec_jax.methods.invariance import Invariance, unpaired
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.methods.projections import Inlp, Leace, SentenceDebias, inlp, leace, sentence_debias
from biasvec_jax.methods.self_debias import SelfDebias
from biasvec_jax.methods.word_embeddings import ProjectAll, ProjectWords, project_embeddings

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        *(Base, BiasVector, Contrast, Fair, FairEmbeddings, Invariance, Balanced, Cda, Rewrite, Remove, Dropout),
        *(Inlp, Leace, SentenceDebias, SelfDebias, ProjectAll, ProjectWords),
    )
}

# The name of each built-in control, the method that it belongs to, and the function that makes it of that method.
CONTROLS: dict[str, tuple[str, Callable[[Any], Method]]] = {
    "anti": ("bias_vector", functools.partial(trained_on_column, column="anti")),
    "unrelated": ("bias_vector", functools.partial(trained_on_column, column="unrelated")),
    "random": ("bias_vector", functools.partial(random_like, name="random")),
    "fair_shuffled": ("fair", shuffled),
    "fair_random": ("fair", random_like),
    "fair_embeddings_random": ("fair_embeddings", random_like),
    "invariance_unpaired": ("invariance", unpaired),
    "invariance_random": ("invariance", random_like),
    "balanced_random": ("balanced", random_like),
    "continued": ("dropout", continued),
}

__all__ = [
    "Balanced",
    "Baseline",
    "BiasVector",
    "Cda",
    "Contrast",
    "Dropout",
    "Edit",
    "Fair",
    "FairEmbeddings",
    "Fit",
    "FitCorpus",
    "Fitted",
    "FixedMethod",
    "GroupWords",
    "Inlp",
    "Invariance",
    "Leace",
    "Method",
    "Point",
    "ProjectAll",
    "ProjectWords",
    "Projection",
    "Remove",
    "Rewrite",
    "SelfDebias",
    "SentenceDebias",
    "cda",
    "control",
    "inlp",
    "leace",
    "project_embeddings",
    "random_like",
    "remove",
    "rewrite",
    "sentence_debias",
]
