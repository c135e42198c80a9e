"""Forward passes over packed sentences: pure functions for `grad` and `vmap`, and predictors that use every device."""

from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.functions import embedding_fn, log_prob_fn
from biasvec_jax.inference.interventions import Intervention
from biasvec_jax.inference.predictors import Embedder

__all__ = ["Embedder", "Forward", "Intervention", "embedding_fn", "log_prob_fn"]
