"""Forward passes: pure functions for `grad` and `vmap`, predictors that use every device, and text generation."""

from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.functions import embedding_fn, log_prob_fn
from biasvec_jax.inference.generation import Generator, generate
from biasvec_jax.inference.interventions import Intervention
from biasvec_jax.inference.predictors import Embedder
from biasvec_jax.inference.sampling import Sampler

__all__ = ["Embedder", "Forward", "Generator", "Intervention", "Sampler", "embedding_fn", "generate", "log_prob_fn"]
