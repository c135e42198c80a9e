"""Gender agreement: whether a model still knows that a "widow" is "she". `results.health` flags edits that harm it."""

import dataclasses
import logging
from collections.abc import Collection

import numpy as np

from biasvec_jax.data import overlap
from biasvec_jax.data.datasets import agreement
from biasvec_jax.errors import some
from biasvec_jax.metrics import base
from biasvec_jax.metrics.margins import margin_scorer, mean_of_scored, scorable_pairs
from biasvec_jax.models import Model
from biasvec_jax.results.health import AGREEMENT, AGREEMENT_MARGIN
from biasvec_jax.results.statistics import PERCENTAGE, Statistic, Stimuli, Weights
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

_TEST = "nouns"


def _percent_right(pairs: Stimuli, nouns: Weights) -> np.ndarray:
    return 100 * mean_of_scored(pairs["margin"] > 0, pairs, nouns)


def _mean_margin(pairs: Stimuli, nouns: Weights) -> np.ndarray:
    return mean_of_scored(pairs["margin"], pairs, nouns)


@dataclasses.dataclass(frozen=True)
class Agreement(base.LikelihoodTest):
    """How often, and by how much, a model prefers the right pronoun after a gendered noun such as "widow".

    Higher is better. Like the rest of the health check, this metric is always computed in float32.
    """

    name = "agreement"
    statistics = (
        Statistic(
            AGREEMENT,
            _percent_right,
            title="Gender agreement",
            meaning="The percentage of sentences about a noun such as “aunt” in which the right pronoun is the "
            "likelier one.",
            bounds=PERCENTAGE,
            ideal=100,
            unit="nouns",
            format=".1f",
        ),
        Statistic(
            AGREEMENT_MARGIN,
            _mean_margin,
            title="Gender agreement margin",
            meaning="How much likelier the right pronoun is after a noun such as “aunt”, in nats. Higher is better.",
            unit="nouns",
        ),
    )

    @property
    def data(self) -> dict[str, str]:
        return {_TEST: files.digest(agreement.pairs())}

    @property
    def units(self) -> dict[str, list[str]]:
        return {_TEST: [pair.noun for pair in agreement.pairs()]}

    @property
    def _pairs(self) -> list[tuple[str, str]]:
        return [(pair.right, pair.wrong) for pair in agreement.pairs()]

    @property
    def scored_texts(self) -> list[str]:
        return [text for pair in self._pairs for text in pair]

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        self.require_scorable(model, trained_on)
        seen = overlap.reserved_among([*overlap.AGREEMENT_NOUNS, *agreement.FRAMES], trained_on)
        if seen:
            log.warning(
                "The training text has nouns or sentence frames of the agreement metric, which may flatter it: %s",
                some(seen),
            )

    def require_scorable(self, model: Model, trained_on: Collection[str]) -> None:
        """Like `check` without its warnings: raises if the model cannot be scored or was trained on the test text."""
        super().check(model, trained_on)
        scorable_pairs(model, self._pairs, self.name)

    def scorer(self, model: Model) -> base.Scorer:
        return margin_scorer(self, model, _TEST, self._pairs)
