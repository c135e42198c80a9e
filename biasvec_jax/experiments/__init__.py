"""What the commands do, as functions: run a grid, score a model and its edits, and load or export an edit."""

from biasvec_jax.experiments.evaluation import evaluate
from biasvec_jax.experiments.exporting import export
from biasvec_jax.experiments.picking import load_edit
from biasvec_jax.experiments.runner import run

__all__ = ["evaluate", "export", "load_edit", "run"]
