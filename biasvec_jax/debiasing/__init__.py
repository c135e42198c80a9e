"""From a model to a checked export in one call, as `biasvec debias` does."""

from biasvec_jax.debiasing.pipeline import Debiased, debias
from biasvec_jax.debiasing.routes import grid_for

__all__ = ["Debiased", "debias", "grid_for"]
