"""Paired confidence intervals over seeds and stimuli, and Holm's correction for multiple comparisons.

The bootstrap draws come from `results.statistics`.

Shape letters: S seeds, B bootstrap draws.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.95


class Interval(NamedTuple):
    value: float
    low: float
    high: float
    p_value: float  # Two-sided, against a value of 0.

    def within(self, lowest: float, highest: float) -> "Interval":
        """Returns the interval without the values that are impossible. It always keeps its own `value`."""
        return self._replace(low=max(self.low, min(lowest, self.value)), high=min(self.high, max(highest, self.value)))

    def text(self, spec: str = "+z.3f") -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


@dataclasses.dataclass(frozen=True)
class Pooled:
    """A number's mean and sample standard deviation over seeds, with an account of the seeds that gave no value.

    Attributes:
        count: the number of values.
        expected: how many there would be if every cell were done and its score defined.
        absence: why some are not there: `missing`, `failed` or `undefined`.
        stars: how many have a significant p-value.
        collapsed: how many come from a fine-tuning run that collapsed.
    """

    mean: float = math.nan
    count: int = 0
    expected: int = 0
    spread: float = math.nan
    absence: str = "missing"
    stars: int = 0
    collapsed: int = 0

    @property
    def is_whole(self) -> bool:
        return 0 < self.count == self.expected

    def mapped(self, factor: float, offset: float) -> "Pooled":
        """Returns the pooled values of factor × value + offset."""
        return dataclasses.replace(self, mean=factor * self.mean + offset, spread=abs(factor) * self.spread)

    def text(self, spec: str = ".3f", stars: bool = False) -> str:
        """Returns it as `0.590 ± 0.014 *2/3 (1 of 4 missing)`, with only the parts that apply or are asked for."""
        if not self.expected:
            return "–"
        if not self.count:
            return f"{self.absence} (collapsed)" if self.collapsed else self.absence
        text, is_single = format(self.mean, spec), self.expected == 1
        if self.count > 1:
            text += f" ± {self.spread:{spec.lstrip('+')}}"
        if stars and self.stars:
            text += "*" if is_single else f" *{self.stars}/{self.count}"
        if self.collapsed:
            text += " (collapsed)" if is_single else f" ({self.collapsed} collapsed)"
        if not self.is_whole:
            text += f" ({self.expected - self.count} of {self.expected} {self.absence})"
        return text


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A quantity's value for each seed, and how its mean over seeds deviates in each bootstrap draw.

    Estimates are added and subtracted seed by seed and draw by draw, so `(edited - base).interval()` is a paired
    confidence interval.
    """

    seeds: np.ndarray  # [S], or [1] for a quantity that does not depend on a seed.
    draws: np.ndarray | None  # [B], or None where there are no stimuli to resample.
    freedom: float = math.inf  # The degrees of freedom of the resampled units, such as words or pairs.

    def __add__(self, other: "Estimate") -> "Estimate":
        draws = None if self.draws is None or other.draws is None else self.draws + other.draws
        return Estimate(self.seeds + other.seeds, draws, min(self.freedom, other.freedom))

    def __rmul__(self, factor: float) -> "Estimate":
        return Estimate(factor * self.seeds, None if self.draws is None else factor * self.draws, self.freedom)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + -1 * other

    def interval(self) -> Interval | None:
        """The mean over seeds with its 95% confidence interval, or None if there is nothing to estimate variance from.

        With so few seeds and words, a percentile bootstrap interval would be too narrow. Instead, the variance over
        seeds (in closed form) is added to the bootstrap variance over stimuli, and the result is a Student's t interval
        with Satterthwaite's degrees of freedom.
        """
        from scipy import special  # Importing takes a third of a second, which would slow down `biasvec status`.

        count, value = len(self.seeds), float(self.seeds.mean())
        sources = []  # The variance and the degrees of freedom of each source of noise.
        if count > 1:
            sources.append((float(self.seeds.var(ddof=1)) / count, count - 1.0))
        if self.draws is not None:
            sources.append((float(self.draws.var()), self.freedom))
        variance = sum(part for part, _ in sources)
        if not sources or not math.isfinite(variance):
            return None
        if not variance:
            # Zero variance in a few values is no evidence that a non-zero mean is significant.
            return None if value else Interval(0.0, 0.0, 0.0, 1.0)

        freedom = 1 / max(1e-9, sum((part / variance) ** 2 / degrees for part, degrees in sources))
        margin = float(special.stdtrit(freedom, (1 + LEVEL) / 2)) * variance**0.5
        p_value = 2 * float(special.stdtr(freedom, -abs(value) / variance**0.5))
        return Interval(value, value - margin, value + margin, p_value)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction. A test with no p-value is not counted."""
    ranked = sorted((p, at) for at, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, at) in enumerate(ranked):
        highest = max(highest, min(1.0, (len(ranked) - rank) * p))
        corrected[at] = highest
    return corrected
