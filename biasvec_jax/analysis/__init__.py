"""The statistics of a study as data: each edit's change with its confidence interval, and the edit to use.

This package does not import JAX, and writes no files.
"""

from biasvec_jax.analysis.answers import changes, choose
from biasvec_jax.analysis.verdicts import Verdict

__all__ = ["Verdict", "changes", "choose"]
