"""What the commands do, as functions: audit a model, run a grid, score edits, and load or export an edit."""

from biasvec_jax.experiments.auditing import audit
from biasvec_jax.experiments.evaluation import evaluate
from biasvec_jax.experiments.exporting import export
from biasvec_jax.experiments.picking import load_edit
from biasvec_jax.experiments.runner import run

__all__ = ["audit", "evaluate", "export", "load_edit", "run"]
