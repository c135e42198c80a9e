"""Training objectives, each in its own file."""

from biasvec_jax.training.objectives.base import Objective
from biasvec_jax.training.objectives.classification import Classification
from biasvec_jax.training.objectives.language_modelling import LanguageModelling

__all__ = ["Classification", "LanguageModelling", "Objective"]
