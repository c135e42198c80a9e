"""A control for the baselines that train: the same training on text that is not edited."""

from collections.abc import Sequence

from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point


class Continued(FixedMethod):
    """Trains on the baselines' text as it is."""

    categories = None
    is_control = True
    control_of = ("cda", "rewrite", "remove", "dropout")

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(point.fit_corpus, point.fit_recipe)]
