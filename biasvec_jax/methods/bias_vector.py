"""The paper's method (Shirafuji, Takenaka and Taguchi 2025)."""

from collections.abc import Sequence

from biasvec_jax.methods.base import Method
from biasvec_jax.methods.point import Fit, Point


class BiasVector(Method):
    """Trains on the corpus, and subtracts λ times the change. Subclass it to do something else with that same run."""

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train()]
