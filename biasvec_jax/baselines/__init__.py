"""The methods that a bias vector has to beat, as plain functions. `methods` holds each beside its entry for grids."""

from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods.cda import cda
from biasvec_jax.methods.inlp import inlp
from biasvec_jax.methods.leace import leace
from biasvec_jax.methods.project_all import project_embeddings
from biasvec_jax.methods.remove import remove
from biasvec_jax.methods.rewrite import rewrite
from biasvec_jax.methods.sentence_debias import sentence_debias

__all__ = ["Projection", "cda", "inlp", "leace", "project_embeddings", "remove", "rewrite", "sentence_debias"]
