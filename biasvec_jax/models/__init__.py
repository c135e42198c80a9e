"""Flax implementations of the transformers in `FAMILIES`, loaded from and saved to Hugging Face folders."""

from biasvec_jax.models.config import Config
from biasvec_jax.models.families import FAMILIES, Family
from biasvec_jax.models.model import Model, load
from biasvec_jax.models.saving import save

__all__ = ["FAMILIES", "Config", "Family", "Model", "load", "save"]
