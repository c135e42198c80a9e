"""Flax ports of BERT, ALBERT, RoBERTa and GPT-2, read from and written to Hugging Face folders."""

from biasvec_jax.models.config import Config
from biasvec_jax.models.families import FAMILIES, Family
from biasvec_jax.models.model import Model, load, save

__all__ = ["FAMILIES", "Config", "Family", "Model", "load", "save"]
