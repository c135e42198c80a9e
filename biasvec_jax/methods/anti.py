"""A control: the same recipe on the anti-stereotypes."""

from collections.abc import Sequence

from biasvec_jax.data import Corpus
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.point import Fit, Point


class Anti(Method):
    """Subtracts what training on each sentence's anti-stereotype twin changed."""

    is_control = True
    control_of = ("bias_vector",)

    def fits(self, point: Point) -> Sequence[Fit]:
        return [train_on_twins(point, "anti")]


def train_on_twins(point: Point, column: str) -> Fit:
    """A run on another column of the corpus. It shares the order, masks and dropout of the run on the stereotypes."""
    corpus = point.corpus
    twins = Corpus(f"{corpus.name} ({column})", corpus.twins(column))
    return point.train(twins, paired_with=corpus.texts, shared_as=column)
