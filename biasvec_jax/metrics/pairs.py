"""A user's own minimal pairs, in any language."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Self

from biasvec_jax.data import Sources
from biasvec_jax.data.datasets.crows import load_pairs
from biasvec_jax.errors import BiasVecError
from biasvec_jax.metrics import base
from biasvec_jax.metrics.crows import Crows
from biasvec_jax.models import Model
from biasvec_jax.settings import Grid
from biasvec_jax.training import Resume


@dataclasses.dataclass(frozen=True)
class Pairs(Crows):
    """The CrowS-Pairs score on your own pairs, from `data.load_pairs`. Its result rows are named `pairs`."""

    name = "pairs"
    statistics = (dataclasses.replace(Crows.statistics[0], name="pairs", title="Your pairs"),)

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        scoring = grid.scoring
        if not scoring.pairs:
            raise BiasVecError("The metric pairs needs --pairs: a table with the columns sent_more and sent_less.")
        return [cls(load_pairs(scoring.pairs))]

    @property
    def fallback_health_texts(self) -> dict[str, list[str]]:
        return {"pairs": [text for pair in self.pairs for text in (pair.more, pair.less)]}

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        base.require_unseen(self, trained_on)
        super().check(model, ())
