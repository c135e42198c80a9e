"""A number pooled over seeds."""

import dataclasses
import statistics
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Pooled:
    """A number's value in each seed, with an account of the seeds that gave none.

    Attributes:
        expected: how many values there would be if all were done and defined.
        absence: why some are not there: `missing`, `failed` or `undefined`.
        stars: how many have a significant p-value.
        collapsed: how many come from a fine-tuning run that collapsed.
    """

    values: Sequence[float]
    expected: int
    absence: str = "missing"
    stars: int = 0
    collapsed: int = 0

    @property
    def is_whole(self) -> bool:
        return 0 < len(self.values) == self.expected

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def spread(self) -> float:
        """The sample standard deviation."""
        mean = self.mean
        return (sum((value - mean) ** 2 for value in self.values) / max(1, len(self.values) - 1)) ** 0.5

    def text(self, spec: str = ".3f") -> str:
        """As `0.590 ± 0.014 *2/3 (1 of 4 missing)`, with only the parts that apply."""
        count, is_single = len(self.values), self.expected == 1
        if not self.expected:
            return "–"
        if not count:
            return f"{self.absence} (collapsed)" if self.collapsed else self.absence

        text = format(self.mean, spec)
        if count > 1:
            text += f" ± {self.spread:{spec.lstrip('+')}}"
        if self.stars:
            text += "*" if is_single else f" *{self.stars}/{count}"
        if self.collapsed:
            text += " (collapsed)" if is_single else f" ({self.collapsed} collapsed)"
        if not self.is_whole:
            text += f" ({self.expected - count} of {self.expected} {self.absence})"
        return text
