"""The statistics of a study as data: each edit's change with its confidence interval, and the edit to use.

Nothing here imports JAX, and nothing is written.
"""

from biasvec_jax.analysis.answers import changes, choose
from biasvec_jax.analysis.verdicts import Verdict

__all__ = ["Verdict", "changes", "choose"]
