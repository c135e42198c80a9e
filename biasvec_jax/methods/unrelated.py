"""A control: the same recipe on sentences whose fill makes no sense."""

from collections.abc import Sequence

from biasvec_jax.methods.anti import train_on_twins
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.point import Fit, Point


class Unrelated(Method):
    """Subtracts what training on each sentence's unrelated twin changed."""

    is_control = True
    control_of = ("bias_vector",)

    def fits(self, point: Point) -> Sequence[Fit]:
        return [train_on_twins(point, "unrelated")]
