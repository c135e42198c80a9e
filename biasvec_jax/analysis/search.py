"""The search of `--lambdas=auto`, as a pure function from the values of λ that were tried to the next one.

It looks for the healthy λ with the least bias. Damage is assumed to grow about as λ², and bias to fall to one minimum.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from biasvec_jax.analysis.choice import Chooser
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.results import health

MOST_TRIALS = 6

_AIM = 0.92  # The share of the tightest health limit to aim for.
_RESOLUTION = 0.1  # An interval of λ is settled once it is narrower than this share of its upper end.
_NOISE = 0.1  # A rise in bias by less than this share of the base model's bias is not taken for an overshoot.
_LEAST_STEP, _LONGEST_STEP = 1.25, 10.0  # Factors on λ.


class Trial(NamedTuple):
    """The result at one λ. The base model is the trial at λ = 0.

    Attributes:
        bias: on the choosing part, averaged over seeds.
        damage: the largest share of any health limit that any seed uses. Above 1, the edit is damaged.
    """

    lam: float
    bias: float
    damage: float

    @property
    def is_healthy(self) -> bool:
        return self.damage <= 1 and math.isfinite(self.bias)


def trial_of(chooser: Chooser, condition: Condition) -> Trial:
    """Reads a finished condition. Nothing here depends on the held-out part."""
    summary = chooser.summary
    damage = max((reading.share_of_limit for reading in summary.readings(condition)), default=0)
    if damage <= 1 and summary.health_of(condition) in (health.DAMAGED, health.COLLAPSED):
        damage = math.inf  # A score is undefined, and so has no reading.
    return Trial(condition.lam or 0, chooser.bias(condition), damage)


def next_lambda(trials: Sequence[Trial], chance_level: float = 0.0, largest: float | None = None) -> float | None:
    """Returns the λ to try next, to two significant digits, or None if the search is over.

    Args:
        trials: the base model's, and one or more others.
        chance_level: a bias at or below this cannot be improved on.
        largest: the λ that the search must not exceed.
    """
    ordered = [trial._replace(bias=max(trial.bias, chance_level)) for trial in sorted(trials)]
    base = ordered[0]
    if len(ordered) > MOST_TRIALS or not base.bias > chance_level:
        return None
    healthy = list(itertools.takewhile(lambda trial: trial.is_healthy, ordered))
    first_damaged = ordered[len(healthy) :]
    while healthy[1:] and healthy[1].bias == base.bias:  # A score that moves in steps has not moved yet.
        del healthy[0]
    best, last = min(healthy, key=lambda trial: trial.bias), healthy[-1]
    may_improve_beyond = best.bias > chance_level and last.bias <= best.bias + _NOISE * base.bias

    proposals: list[float | None] = []
    if may_improve_beyond:
        proposals.append(_at_the_limit(last, first_damaged[0]) if first_damaged else _further(base, last, chance_level))
    may_hide_a_minimum = len(healthy) > 1 and healthy[-2].lam < last.lam / 2
    if best is not last or not may_improve_beyond or may_hide_a_minimum:
        proposals.append(_around(best, healthy, chance_level))
    rounded = (min(float(f"{lam:.2g}"), largest or math.inf) for lam in proposals if lam)
    return next((lam for lam in rounded if all(lam != trial.lam for trial in trials)), None)


def _further(base: Trial, last: Trial, chance_level: float) -> float:
    """Extrapolates to where the edit would reach its health limit or lose all its bias, whichever comes first."""
    to_the_limit = math.sqrt(_AIM / last.damage) if last.damage else math.inf
    to_no_bias = (base.bias - chance_level) / (base.bias - last.bias) if last.bias < base.bias else math.inf
    return last.lam * min(max(min(to_the_limit, to_no_bias), _LEAST_STEP), _LONGEST_STEP)


def _at_the_limit(healthy: Trial, damaged: Trial) -> float | None:
    """Interpolates √damage between the largest healthy λ and the smallest damaged one."""
    if _is_settled(healthy, damaged) or healthy.damage >= _AIM:
        return None
    low, high = math.sqrt(healthy.damage), math.sqrt(max(damaged.damage, 1))
    share = min(max((math.sqrt(_AIM) - low) / (high - low), 1 / _LONGEST_STEP if not healthy.lam else 0.2), 0.85)
    return healthy.lam + share * (damaged.lam - healthy.lam)


def _around(best: Trial, healthy: Sequence[Trial], chance_level: float) -> float | None:
    """Halves the interval beside the best λ over which the bias rises least steeply, as that one holds the minimum."""
    at = healthy.index(best)
    # Once the bias is at the chance level, only a smaller λ can be better, because it costs less.
    neighbours = [*healthy[max(at - 1, 0) : at], *(healthy[at + 1 : at + 2] if best.bias > chance_level else ())]
    unsettled = [other for other in neighbours if not _is_settled(best, other)]
    flattest = min(unsettled, key=lambda other: (other.bias - best.bias) / abs(other.lam - best.lam), default=None)
    return flattest and (best.lam + flattest.lam) / 2


def _is_settled(one: Trial, other: Trial) -> bool:
    return abs(one.lam - other.lam) < _RESOLUTION * max(one.lam, other.lam)
