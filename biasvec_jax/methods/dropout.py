"""The Dropout baseline (Webster et al. 2020)."""

from collections.abc import Sequence

from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point


class Dropout(FixedMethod):
    """Trains on the baselines' text with more dropout than the model was pretrained with."""

    categories = None

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(point.fit_corpus, point.fit_recipe, dropout=point.model.family.raised_dropout)]
