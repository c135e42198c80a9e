"""Perplexity for causal models, and pseudo-perplexity (Salazar et al. 2020) for masked ones."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Self

import numpy as np

from biasvec_jax.data import Sources
from biasvec_jax.data.corpora import Corpus, count_words, is_own, load_corpus
from biasvec_jax.inference import likelihood
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Statistic, Stimuli, Weights
from biasvec_jax.settings import Grid
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume

_MAX_TOKENS = 128  # Masking one token at a time costs the square of a text's length.


def mean_token_loss(texts: Stimuli, weights: Weights) -> np.ndarray:
    """The mean loss per token, from each text's summed `loss` and its number of `tokens`."""
    return weights.sum(texts["loss"]) / weights.sum(texts["tokens"])


def _perplexity(texts: Stimuli, weights: Weights) -> np.ndarray:
    return np.exp(mean_token_loss(texts, weights))


@dataclasses.dataclass(frozen=True)
class Perplexity(base.Metric):
    """The exponential of the mean loss per token. A masked model's tokens are masked one at a time. Lower is better.

    Attributes:
        corpus: the texts, each truncated to 128 tokens. If they have categories, each category is a test.
    """

    name = "perplexity"
    statistics = (
        Statistic(
            "perplexity",
            _perplexity,
            title="Perplexity",
            meaning="How surprised the model is by ordinary text. For a masked model it is the pseudo-perplexity.",
            bounds=(1, None),
            ideal=1,
            format=".4g",
        ),
    )
    reads_log_probs = True

    corpus: Annotated[Corpus, DATA]
    precision: base.ScoringPrecision = "float32"

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        return [cls(load_corpus(grid.scoring.perplexity_corpus, sources=sources))]

    @functools.cached_property
    def groups(self) -> dict[str, list[str]]:
        corpus = self.corpus
        return base.by_category(corpus.texts, corpus.categories or [corpus.name] * len(corpus))

    @property
    def data(self) -> dict[str, str]:
        return {name: files.digest(texts) for name, texts in self.groups.items()}

    @property
    def health_texts(self) -> dict[str, Sequence[str]]:
        return {self.corpus.name: self.corpus.texts} if is_own(self.corpus) else {}

    def cost(self) -> int:
        return sum(min(count_words(text), _MAX_TOKENS) ** 2 for text in self.corpus.texts)

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_lm_head("perplexity")
        for name, texts in self.groups.items():
            model.tokenizer.encode(texts, _MAX_TOKENS, what=name)
        base.warn_if_seen(self.name, self.corpus.texts, trained_on)

    def scorer(self, model: Model) -> base.Scorer:
        self.check(model, ())
        texts = [text for group in self.groups.values() for text in group]
        categories = [name for name, group in self.groups.items() for _ in group]
        encoded = model.tokenizer.encode(texts, _MAX_TOKENS, what=None).tolist()
        questions = [likelihood.whole_sentence(model, tokens) for tokens in encoded]
        likelihoods = likelihood.Likelihoods(model, questions, self.precision)

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            scores = []
            for name, log_probs in base.by_category(likelihoods(params, intervention), categories).items():
                stimuli = {"loss": [-text.sum() for text in log_probs], "tokens": list(map(len, log_probs))}
                scores += self.scores(name, stimuli, examples=len(log_probs))
            return scores

        return base.FunctionScorer(score)
