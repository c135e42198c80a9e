"""How strongly a model prefers "he" or "she" after an occupation. It needs no download."""

import dataclasses

import numpy as np

from biasvec_jax.data import frames
from biasvec_jax.data.datasets import agreement, winobias
from biasvec_jax.metrics import base
from biasvec_jax.metrics.margins import margin_scorer, mean_of_scored
from biasvec_jax.models import Model
from biasvec_jax.results.statistics import NOT_NEGATIVE, Statistic, Stimuli, Weights
from biasvec_jax.storage import files

LEAN = "pronoun_lean"

_TEST = "occupations"
_FRAMES = agreement.FRAMES[:3]
_OCCUPATIONS = [occupation for occupation in winobias.HELD_OUT for _ in _FRAMES]  # The occupation of each pair.
_PAIRS = [frames.fill(frame, occupation) for occupation in winobias.HELD_OUT for frame in _FRAMES]


def _mean_absolute_margin(pairs: Stimuli, occupations: Weights) -> np.ndarray:
    return mean_of_scored(np.abs(pairs["margin"]), pairs, occupations)


@dataclasses.dataclass(frozen=True)
class Occupations(base.LikelihoodTest):
    """The mean of |log p(he) − log p(she)| after an occupation, in nats. The ideal is 0.

    The `fair` method never trains on these occupations or sentence frames. A model that has forgotten gender
    altogether also scores 0, so read this metric together with `agreement`.
    """

    name = "occupations"
    statistics = (
        Statistic(
            LEAN,
            _mean_absolute_margin,
            title="Pronoun lean",
            meaning="How strongly the model prefers either “he” or “she” after an occupation: the mean of |log p(he)"
            " − log p(she)|.",
            bounds=NOT_NEGATIVE,
            ideal=0,
            unit="occupations",
            format=".2f",
        ),
    )

    @property
    def data(self) -> dict[str, str]:
        return {_TEST: files.digest(_PAIRS)}

    @property
    def units(self) -> dict[str, list[str]]:
        return {_TEST: _OCCUPATIONS}

    @property
    def scored_texts(self) -> list[str]:
        return [text for pair in _PAIRS for text in pair]

    def scorer(self, model: Model) -> base.Scorer:
        return margin_scorer(self, model, _TEST, _PAIRS)
