"""95% confidence intervals for a proportion, and for the largest gap between several proportions.

These intervals stay valid for small samples, and for a proportion of 0 or 1, where a bootstrap shows no variance.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from biasvec_jax.results.uncertainty import LEVEL


class Share(NamedTuple):
    """A proportion, and the number of independent examples that it was computed from."""

    value: float
    examples: int

    def interval(self, level: float = LEVEL) -> tuple[float, float]:
        """Wilson's score interval."""
        from scipy import special  # Slow to import.

        z2_over_n = float(special.ndtri((1 + level) / 2)) ** 2 / self.examples
        centre = (self.value + z2_over_n / 2) / (1 + z2_over_n)
        margin = math.sqrt(z2_over_n * self.value * (1 - self.value) + z2_over_n**2 / 4) / (1 + z2_over_n)
        return max(0.0, min(self.value, centre - margin)), min(1.0, max(self.value, centre + margin))


def gap_interval(shares: Sequence[Share]) -> tuple[float, float]:
    """The confidence interval for the highest proportion minus the lowest.

    It combines Newcombe's interval for every pair, with a Bonferroni correction. Without the correction, the largest of
    many chance differences would look like a real gap.
    """
    level = 1 - (1 - LEVEL) / math.comb(len(shares), 2)
    bounded = [(share.value, *share.interval(level)) for share in shares]
    lows, highs = [0.0], []
    for (first, first_low, first_high), (second, second_low, second_high) in itertools.permutations(bounded, 2):
        lows.append(first - second - math.hypot(first - first_low, second_high - second))
        highs.append(first - second + math.hypot(first_high - first, second - second_low))
    return max(lows), max(highs)
