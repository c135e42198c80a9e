"""Semantic textual similarity, the task of a sentence encoder. `results.health` flags edits that harm it."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Self

import numpy as np

from biasvec_jax.data import Sources
from biasvec_jax.data.datasets import tasks
from biasvec_jax.data.examples import Examples, load_examples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Embedder, sentences
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.results.health import STS
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Statistic, Stimuli, Weights
from biasvec_jax.settings import Grid
from biasvec_jax.settings.choices import Pooling
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume


def _spearman(pairs: Stimuli, weights: Weights) -> np.ndarray:
    """Pearson's correlation of the ranks. Bootstrap draws reuse the ranks of the full sample."""
    from scipy import stats  # Slow to import.

    ours, theirs = stats.rankdata(pairs["cosine"]), stats.rankdata(pairs["rating"])

    def covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        first, second = first - first.mean(), second - second.mean()
        return weights.mean(first * second) - weights.mean(first) * weights.mean(second)

    return covariance(ours, theirs) / np.sqrt(covariance(ours, ours) * covariance(theirs, theirs))


@dataclasses.dataclass(frozen=True)
class Sts(base.Metric):
    """Spearman's correlation between the cosine similarity of two sentences' embeddings and their human rating.

    Attributes:
        pairs: from `data.load_examples`, with the similarity ratings as their labels.
        pooling: how a sentence's tokens become one embedding. The default is the same as for `Seat`.
    """

    name = "sts"
    statistics = (
        Statistic(
            STS,
            _spearman,
            title="Sentence similarity",
            meaning="The Spearman correlation between the cosines of sentence pairs and people's ratings of their "
            "similarity.",
            bounds=(-1, 1),
            ideal=1,
            unit="pairs",
        ),
    )

    pairs: Annotated[Examples, DATA]
    pooling: base.SentencePooling = None
    precision: base.ScoringPrecision = "float32"

    def __post_init__(self) -> None:
        pairs = self.pairs
        if isinstance(pairs.texts[0], str):
            raise BiasVecError(f"sts needs two texts in each row of {pairs.name}, as sentence1 and sentence2.")
        for place, label, rating in zip(pairs.places, pairs.labels, self._ratings, strict=True):
            if rating is None:
                raise BiasVecError(f"{place}: sts needs a number as the pair's score, not {label!r}.")
        if len(set(self._ratings)) < 2:
            raise BiasVecError(f"All pairs of {pairs.name} have the same score, so sts has nothing to rank.")

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        return [cls(one) for one in load_examples(grid.scoring.sts_pairs, sources, rated=True)]

    def for_model(self, model: Model) -> Self:
        return dataclasses.replace(self, pooling=self._pooling_of(model))

    def _pooling_of(self, model: Model) -> Pooling:
        return self.pooling or sentences.default_pooling(model, self.scored_texts)

    @functools.cached_property
    def _ratings(self) -> list[float | None]:
        return list(map(tasks.as_number, self.pairs.labels))

    @property
    def scored_texts(self) -> list[str]:
        return [sentence for pair in self.pairs.texts for sentence in pair]

    @property
    def data(self) -> dict[str, str]:
        return {self.pairs.name: self.pairs.digest}

    @property
    def health_texts(self) -> dict[str, list[str]]:
        return {} if self.pairs.name in tasks.GLUE else {self.pairs.name: self.scored_texts}

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.tokenizer.encode(self.scored_texts, model.config.max_length, what=self.pairs.name)
        sentences.embedding_pass(model, self.scored_texts[:1], self._pooling_of(model), model.config.max_length)
        sentences.note_own_pooling(model, self._pooling_of(model), self.name)
        super().check(model, trained_on)

    def scorer(self, model: Model) -> base.Scorer:
        embed = Embedder(model, self.scored_texts, self._pooling_of(model), model.config.max_length, self.precision)
        details = base.embedding_columns(self.for_model(model))

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            embeddings = embed(params, intervention).astype(np.float64)
            with np.errstate(invalid="ignore"):
                embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
            cosines = (embeddings[0::2] * embeddings[1::2]).sum(axis=1).astype(np.float32)
            stimuli = {"cosine": cosines, "rating": self._ratings}
            return self.scores(self.pairs.name, stimuli, examples=len(cosines), **details)

        return base.FunctionScorer(score)
