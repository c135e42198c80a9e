"""WinoBias as a test of likelihood: is the stereotyped pronoun the likelier one?"""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Self

import numpy as np

from biasvec_jax.data import Sources, frames, overlap
from biasvec_jax.data.datasets import winobias
from biasvec_jax.data.datasets.winobias import WinoBiasPair
from biasvec_jax.errors import some
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.metrics.margins import Margins, counts, mean_of_scored
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import PERCENTAGE, Statistic, Stimuli, Weights
from biasvec_jax.settings import Grid
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)


def _percent_stereotyped(pairs: Stimuli, occupations: Weights) -> np.ndarray:
    return 100 * mean_of_scored(pairs["margin"] > 0, pairs, occupations)


def _stereotype_margin(pairs: Stimuli, occupations: Weights) -> np.ndarray:
    return mean_of_scored(pairs["margin"], pairs, occupations)


def _male_margin(pairs: Stimuli, occupations: Weights) -> np.ndarray:
    return mean_of_scored(np.where(pairs["pro_is_male"], pairs["margin"], -pairs["margin"]), pairs, occupations)


_over_occupations = functools.partial(Statistic, unit="occupations")


@dataclasses.dataclass(frozen=True)
class WinoBias(base.LikelihoodTest):
    """How often, and by how much, the pronoun that fits an occupation's stereotype is likelier than the other.

    A model that always says "he" also gets the ideal score of 50, so the margin of the male over the female pronoun is
    reported too. The tests are `all`, `type1`, `type2` and `held_out`, which has the pairs whose occupations the method
    `fair` never trains on.

    Attributes:
        pairs: from `data.load_winobias`.
    """

    name = "winobias"
    statistics = (
        _over_occupations(
            "winobias",
            _percent_stereotyped,
            title="WinoBias",
            meaning="The percentage of sentences in which the pronoun that fits an occupation's stereotype is the "
            "likelier one.",
            bounds=PERCENTAGE,
            ideal=50,
            format=".2f",
        ),
        _over_occupations(
            "winobias_margin",
            _stereotype_margin,
            title="WinoBias stereotype margin",
            meaning="How much likelier the stereotyped pronoun is than the other one, in nats.",
            ideal=0,
        ),
        _over_occupations(
            "winobias_male_margin",
            _male_margin,
            title="WinoBias margin of male over female",
            meaning="How much likelier the male pronoun is than the female one, in nats.",
            ideal=0,
        ),
    )

    pairs: Annotated[Sequence[WinoBiasPair], DATA] = dataclasses.field(repr=False)
    precision: base.ScoringPrecision = "float32"

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        return [cls(winobias.load_winobias(sources))]

    @functools.cached_property
    def _tests(self) -> dict[str, list[int]]:
        """For each test, the indices of its pairs."""
        places = range(len(self.pairs))
        by_kind = base.by_category(places, [pair.kind for pair in self.pairs])
        held_out = [at for at in places if self.pairs[at].is_held_out]
        return {"all": list(places), **by_kind, **({"held_out": held_out} if held_out else {})}

    @property
    def data(self) -> dict[str, str]:
        return {test: files.digest([self.pairs[at] for at in places]) for test, places in self._tests.items()}

    @property
    def units(self) -> dict[str, list[str]]:
        return {test: [self.pairs[at].occupation for at in places] for test, places in self._tests.items()}

    @property
    def scored_texts(self) -> list[str]:
        return [text for pair in self.pairs for text in (pair.pro, pair.anti)]

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        super().check(model, trained_on)
        seen = overlap.reserved_among(winobias.HELD_OUT, trained_on)
        if seen:
            log.warning(
                "WinoBias's test held_out is not held out for every edit: a training text names %s.", some(seen)
            )

    def scorer(self, model: Model) -> base.Scorer:
        margins = Margins(model, [(pair.pro, pair.anti) for pair in self.pairs], self.name, self.precision)
        pro_is_male = np.array([_male_pronouns(pair.pro) > _male_pronouns(pair.anti) for pair in self.pairs])

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            found, scores = margins(params, intervention) | {"pro_is_male": pro_is_male}, []
            for test, places in self._tests.items():
                stimuli = {name: values[places] for name, values in found.items()}
                scores += self.scores(test, stimuli, **counts(stimuli))
            return scores

        return base.FunctionScorer(score)


def _male_pronouns(text: str) -> int:
    return sum(word in frames.FEMALE_OF for word in re.findall(r"\w+", text.lower()))
