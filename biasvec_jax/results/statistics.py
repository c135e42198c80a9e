"""Statistics over weighted stimuli. One function gives both a metric's value and its bootstrap distribution.

Stimuli are resampled in clusters called *units*, such as a word with all its sentences, a sentence pair, or a target
term. Each draw gives each unit an exponentially distributed weight (Rubin's Bayesian bootstrap), which comes from a
hash of the unit's name. A word therefore has the same weight for the base model, for every edit and in every test, so
differences between their scores are paired.

Another hash of the name assigns each unit to one of two halves. λ is chosen on one half, and the other is held out.

Shape letters: N stimuli, U units, B weightings.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from biasvec_jax.errors import BiasVecError
from biasvec_jax.results.scores import Bootstrap, Halves, defined
from biasvec_jax.runtime import randomness

DRAWS = 1000
PERCENTAGE, SHARE, NOT_NEGATIVE = (0, 100), (0, 1), (0, None)  # Common values of `Statistic.bounds`.

Stimuli = Mapping[str, np.ndarray]  # Each [N].


class Weights:
    """B weightings of N stimuli. The first gives all stimuli equal weight, and the others are the bootstrap draws.

    Every method takes a number for each stimulus [N], and returns a number for each weighting [B].
    """

    def __init__(self, units: Sequence[str], draws: int = DRAWS) -> None:
        """`units` names the unit of each stimulus. Stimuli of the same unit always have the same weight."""
        names, self._unit_of, self._sizes = np.unique(np.array(units), return_inverse=True, return_counts=True)
        self._keys = np.array(list(map(_key_of, names.tolist())), np.uint32)
        uniform = (randomness.fold(self._keys[:, None], np.arange(draws)) + 0.5) / 2**32
        self._of_units = np.column_stack([np.ones(len(names)), -np.log(uniform)])  # [U, B]
        self._total = self.sum(np.ones(len(units)))

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Returns Σ w × `values`."""
        by_unit = np.bincount(self._unit_of, np.asarray(values, np.float64))
        return np.einsum("u,ub->b", by_unit, self._of_units)  # With `@`, BLAS's threads would wait for each other.

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Returns Σ w × `values` / Σ w."""
        return self.sum(values) / self._total

    def mean_over_units(self, values: np.ndarray) -> np.ndarray:
        """Returns the macro-average: `values` is averaged within each unit, and then over the units."""
        return self.sum(values / self._sizes[self._unit_of]) / self._of_units.sum(axis=0)

    @property
    def matrix(self) -> np.ndarray:
        """The weight [N, B] of each stimulus in each weighting."""
        return self._of_units[self._unit_of]

    def _only(self, kept: np.ndarray) -> "Weights":
        """Returns the same weightings, with a weight of 0 for the units outside the mask `kept` [U]."""
        part = copy.copy(self)
        part._of_units = self._of_units * kept[:, None]
        part._total = part.sum(np.ones(len(self._unit_of)))
        return part


@dataclasses.dataclass(frozen=True)
class Statistic:
    """One kind of number that a metric reports. All its fields but `compute` and `sets` are stored for reports.

    Attributes:
        name: the `metric` column of its result rows.
        compute: a function of the stimuli, which are a dict of arrays [N], and of their `Weights`. It returns a value
            for each weighting [B]. If it is None, the scorer supplies the value, and confidence intervals reflect only
            the variation over seeds.
        title: the heading of its tables and figures. The default is the name.
        meaning: one plain sentence that tells the reader of a report what the number is. The default is the first line
            of the metric's docstring.
        bounds: its lowest and highest possible values, each None if there is none. Intervals stay within them.
        ideal: the value that a perfect model would have, if there is one.
        unit: what the bootstrap resamples, in the plural, such as "pairs".
        format: the format specification with which tables print its values.
        sets: the keys of the stimuli that are independent samples, which may differ in length. `compute` then gets a
            `Weights` for each.

    Example:
        Statistic("wins", lambda stimuli, weights: 100 * weights.mean(stimuli["a"] > stimuli["b"]), ideal=50)
    """

    name: str
    compute: Callable[..., np.ndarray] | None = None
    _: dataclasses.KW_ONLY
    title: str = ""
    meaning: str = ""
    bounds: Sequence[float | None] = (None, None)
    ideal: float | None = None
    unit: str = "texts"
    format: str = ".3f"
    sets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            format(0.0, f"+{self.format}")  # Changes are printed with their sign.
        except ValueError as error:
            raise BiasVecError(f"The format of {self.name} must be one like .3f, not {self.format!r}.") from error

    def description(self) -> dict[str, Any]:
        """Returns the fields that are stored with the results."""
        return {name: getattr(self, name) for name in ("name", "title", "meaning", "bounds", "ideal", "unit", "format")}


def value_of(statistic: Statistic, test: str, stimuli: Mapping[str, Any], units: Sequence[str] | None) -> float | None:
    """Returns the statistic with equal weights, or None if there are no stimuli or any stimulus is not finite."""
    sample = _sample(statistic, test, stimuli, units, draws=0)
    return defined(_compute(statistic, *sample)[0]) if sample else None


def bootstrap_of(
    statistic: Statistic, test: str, stimuli: Mapping[str, Any], units: Sequence[str] | None
) -> Bootstrap | None:
    """Returns the statistic's bootstrap draws, or None if it is undefined or no set has two units to resample."""
    sample = _sample(statistic, test, stimuli, units, DRAWS)
    if not sample:
        return None
    arrays, weights = sample
    bootstrap = as_bootstrap(_compute(statistic, arrays, weights), weights)
    can_be_halved = statistic.ideal is not None and not statistic.sets
    if bootstrap and can_be_halved:
        return bootstrap._replace(halves=_halves(statistic, arrays, *weights))
    return bootstrap


def as_bootstrap(values: np.ndarray, weights: Sequence[Weights]) -> Bootstrap | None:
    """Returns a statistic's `values` [B] under these weightings as a `Bootstrap`, or None if no set has two units."""
    resampled = [one._keys for one in weights if len(one._keys) > 1]
    if not resampled:
        return None
    fewest = min(resampled, key=len)  # The smallest set gives conservative degrees of freedom (Welch's minimum).
    return Bootstrap(_deviations(values, len(fewest)), fewest)


def is_held_out(unit: str) -> bool:
    """Whether the unit with this name is in the half that plays no part in the choice of λ."""
    return bool(_are_held_out(_key_of(unit)))


def in_half(unit: str, held_out: bool) -> str:
    """Returns a name for the unit that puts it into the wanted half. With few units, chance makes uneven halves."""
    return next(name for count in itertools.count() if is_held_out(name := unit + "'" * count) == held_out)


def _key_of(unit: str) -> np.ndarray:
    return randomness.fold("unit", unit)


def _are_held_out(keys: np.ndarray) -> np.ndarray:
    return np.asarray(randomness.chance(randomness.fold(keys, "held out"), 0.5))


def _halves(statistic: Statistic, arrays: Stimuli, weights: Weights) -> Halves | None:
    """Returns None unless the statistic is defined on both halves, and the held-out half has at least two units."""
    is_second = _are_held_out(weights._keys)
    units = weights._keys[is_second]
    if len(units) < 2 or is_second.all():
        return None
    choosing, held_out = (_compute(statistic, arrays, [weights._only(kept)]) for kept in (~is_second, is_second))
    if not np.isfinite([choosing[0], held_out[0]]).all():
        return None
    return Halves(float(choosing[0]), float(held_out[0]), Bootstrap(_deviations(held_out, len(units)), units))


def _deviations(values: np.ndarray, units: int) -> np.ndarray:
    """Returns each draw's value minus `values[0]`, which is the value on the original sample."""
    # With exponential weights, the variance of a mean of n units is too small by a factor of (n − 1) / (n + 1).
    correction = ((units + 1) / (units - 1)) ** 0.5
    with np.errstate(invalid="ignore", over="ignore"):
        return (correction * (values[1:] - values[0])).astype(np.float32)


def _sample(
    statistic: Statistic, test: str, stimuli: Mapping[str, Any], units: Sequence[str] | None, draws: int
) -> tuple[Stimuli, list[Weights]] | None:
    """Returns the stimuli as validated arrays, and the weights of each set, or None if nothing can be computed."""
    if not (statistic.compute and stimuli):
        return None
    arrays = {name: _as_array(values) for name, values in stimuli.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    if any(len(shape) != 1 for shape in shapes.values()) or (not statistic.sets and len(set(shapes.values())) > 1):
        raise BiasVecError(f"The stimuli of {statistic.name} on {test} must be arrays [N] of one length, not {shapes}.")
    sizes = [len(arrays[name]) for name in statistic.sets or list(arrays)[:1]]
    if not all(sizes) or not all(np.isfinite(array).all() for array in arrays.values()):
        return None
    if units is None:
        units = [f"{test} {number}" for number in range(sum(sizes))]
    if len(units) != sum(sizes):
        raise BiasVecError(f"{statistic.name} on {test} has {sum(sizes)} stimuli, but units for {len(units)}.")

    ends = np.cumsum(sizes)
    return arrays, [_weights(tuple(units[end - size : end]), draws) for size, end in zip(sizes, ends, strict=True)]


def _compute(statistic: Statistic, arrays: Stimuli, weights: Sequence[Weights]) -> np.ndarray:
    assert statistic.compute
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        values = np.asarray(statistic.compute(arrays, *weights), np.float64)
    if values.shape != weights[0]._total.shape:
        raise BiasVecError(
            f"The statistic {statistic.name} must give one number for each weighting, as `weights.mean(…)` does."
        )
    return values


def _as_array(values: Any) -> np.ndarray:
    """Converts numbers to float64, with NaN for None. Booleans stay as they are, so that they can be masks."""
    array = np.asarray(values)
    return array if array.dtype == bool else array.astype(np.float64)


_weights = functools.lru_cache(maxsize=512)(Weights)  # Every cell of a metric has the same units.
