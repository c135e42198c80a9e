"""Packed, sharded, resumable training, with any objective and any optimiser."""

from biasvec_jax.training.checkpoints import Resume
from biasvec_jax.training.language import Trained, train
from biasvec_jax.training.objectives import LanguageModelling, Objective
from biasvec_jax.training.step_log import Step

__all__ = ["LanguageModelling", "Objective", "Resume", "Step", "Trained", "train"]
