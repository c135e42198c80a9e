"""Perplexity for causal models, and pseudo-perplexity (Salazar et al. 2020) for masked ones."""

import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from biasvec_jax import files
from biasvec_jax.data.corpora import Corpus
from biasvec_jax.files import Json
from biasvec_jax.inference.predictors import ProjectionMatrix
from biasvec_jax.metrics import base, likelihood
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score, compact, defined
from biasvec_jax.settings import Precision
from biasvec_jax.tensors import Params

_MAX_TOKENS = 128  # Masking one token at a time costs the square of a text's length.


@dataclasses.dataclass(frozen=True)
class Perplexity(base.Metric):
    """exp of the mean loss per token, for each category of a corpus that has them. Lower is better."""

    name = "perplexity"
    corpus: Corpus
    precision: Precision = "float32"

    @functools.cached_property
    def groups(self) -> dict[str, list[str]]:
        corpus = self.corpus
        return base.by_category(corpus.texts, corpus.categories or [corpus.name] * len(corpus))

    @property
    def data(self) -> dict[str, str]:
        return {name: files.digest(texts) for name, texts in self.groups.items()}

    @property
    def settings(self) -> Json:
        return base.precision_setting(self.precision)

    def cost(self) -> int:
        return sum(min(base.words(text), _MAX_TOKENS) ** 2 for text in self.corpus.texts)

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_lm_head("perplexity")

    def scorer(self, model: Model) -> base.Scorer:
        self.check(model, ())
        return _PerplexityScorer(model, self.groups, self.precision)


class _PerplexityScorer(base.Scorer):
    def __init__(self, model: Model, groups: dict[str, list[str]], precision: Precision) -> None:
        texts = [text for group in groups.values() for text in group]
        questions = [
            likelihood.causal(model, tokens)
            if model.config.causal
            else likelihood.masked(model, tokens, range(1, len(tokens) - 1))
            for tokens in model.tokenizer.encode(texts, truncate=_MAX_TOKENS).tolist()
        ]
        self._likelihoods = likelihood.Likelihoods(model, questions, precision)
        self._categories = [name for name, group in groups.items() for _ in group]

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> list[Score]:
        scores = []
        for name, logs in base.by_category(self._likelihoods(params, projection), self._categories).items():
            with np.errstate(over="ignore"):
                value = defined(np.exp(-np.concatenate(logs).mean()))
            stimuli = {"loss": compact(np.array([-text.sum() for text in logs])), "tokens": list(map(len, logs))}
            scores.append(Score("perplexity", name, value, None, {"examples": len(logs)}, stimuli))
        return scores
