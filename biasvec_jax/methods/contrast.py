"""The bias vector, less what it shares with the anti-stereotypes."""

from collections.abc import Sequence

from biasvec_jax import vectors
from biasvec_jax.methods.anti import train_on_twins
from biasvec_jax.methods.base import Edit, Fitted, Method
from biasvec_jax.methods.point import Fit, Point


class Contrast(Method):
    """Subtracts V_stereotype − V_anti, in which the style of the corpus should cancel."""

    takes_low_rank = True

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(), train_on_twins(point, "anti")]

    def edit(self, fitted: Fitted) -> Edit:
        stereotype, anti = fitted
        return Edit(vectors.diff(stereotype, anti, vectors.EVERYTHING))
