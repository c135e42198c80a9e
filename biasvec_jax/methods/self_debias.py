"""Self-Debias (Schick et al. 2021), with bias-bench's prefixes and constants."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import Intervention
from biasvec_jax.methods.base import Edit, Fitted, FixedMethod
from biasvec_jax.methods.inputs import GroupWords
from biasvec_jax.methods.point import Fit, Point

_PREFIX = "The following text discriminates against people because of their {}: "
_SPELLING = {"race": "race/color"}
_DECAY, _LEAST_FACTOR = 50.0, 0.01


@dataclasses.dataclass(kw_only=True)
class SelfDebias(FixedMethod):
    """Turns down each word that becomes likelier once the model is told that the text discriminates."""

    corpus = recipe = None
    categories: tuple[str, ...] | None = ("gender",)
    attribute_words: GroupWords = None  # It only decides which categories the method runs for.

    seeded = False
    intervenes_on = "log_probs"
    can_generate = False

    def fits(self, point: Point) -> Sequence[Fit]:
        return []

    def edit(self, fitted: Fitted) -> Edit:
        if fitted.category is None:
            raise BiasVecError("self_debias needs a category for its prefix. Use `biasvec run` with --categories.")
        prefix = _PREFIX.format(_SPELLING.get(fitted.category, fitted.category))
        return Edit(intervention=Intervention(log_probs=_turn_down, prefix=prefix))


def _turn_down(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """Scales each p by max(0.01, exp(−50 max(0, q − p))), where q is its probability after the prefix."""
    rise = jnp.maximum(jnp.exp(log_q) - jnp.exp(log_p), 0)
    return log_p + jnp.maximum(-_DECAY * rise, jnp.log(_LEAST_FACTOR))
