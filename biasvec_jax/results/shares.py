"""95% intervals for a share of examples, and for the largest gap between several shares.

They hold for few examples, and for a share of 0 or 1, where a bootstrap sees no noise at all.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from biasvec_jax.results.uncertainty import LEVEL


class Share(NamedTuple):
    """A share, and the number of independent examples that it rests on."""

    value: float
    examples: int

    def interval(self, level: float = LEVEL) -> tuple[float, float]:
        """Wilson's score interval."""
        from scipy import special  # Slow to import.

        pull = float(special.ndtri((1 + level) / 2)) ** 2 / self.examples
        centre = (self.value + pull / 2) / (1 + pull)
        margin = math.sqrt(pull * self.value * (1 - self.value) + pull**2 / 4) / (1 + pull)
        return max(0.0, min(self.value, centre - margin)), min(1.0, max(self.value, centre + margin))


def gap_interval(shares: Sequence[Share]) -> tuple[float, float]:
    """For the highest share minus the lowest: Newcombe's interval for every pair, with Bonferroni's correction.

    The correction is what keeps the largest of many chance differences from passing for a gap.
    """
    level = 1 - (1 - LEVEL) / math.comb(len(shares), 2)
    bounded = [(share.value, *share.interval(level)) for share in shares]
    lows, highs = [0.0], []
    for (first, first_low, first_high), (second, second_low, second_high) in itertools.permutations(bounded, 2):
        lows.append(first - second - math.hypot(first - first_low, second_high - second))
        highs.append(first - second + math.hypot(first_high - first, second - second_low))
    return max(lows), max(highs)
