"""Groups of settings that the library and the command line share.

Each field is also a flag, and its annotation's text is the flag's help. A method's or a metric's own settings are the
fields of its class. Nothing here imports JAX, so `--help` is instant.
"""

from biasvec_jax.settings.choosing import Choosing
from biasvec_jax.settings.fields import Setting
from biasvec_jax.settings.grid import Grid
from biasvec_jax.settings.groups import Budget, Checkpointing, Combining, Execution, FineTuning, Scoring, Selection
from biasvec_jax.settings.recipe import GLUE_RECIPE, Recipe

__all__ = [
    "GLUE_RECIPE",
    "Budget",
    "Checkpointing",
    "Choosing",
    "Combining",
    "Execution",
    "FineTuning",
    "Grid",
    "Recipe",
    "Scoring",
    "Selection",
    "Setting",
]
