"""Flax ports of the `FAMILIES` of transformers, read from and written to Hugging Face folders."""

from biasvec_jax.models.config import Config
from biasvec_jax.models.families import FAMILIES, Family
from biasvec_jax.models.model import Model, load
from biasvec_jax.models.saving import save

__all__ = ["FAMILIES", "Config", "Family", "Model", "load", "save"]
