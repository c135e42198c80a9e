"""Cheap checks that an edited language model still works. `results.health` turns their scores into a verdict."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import Annotated

import numpy as np

from biasvec_jax.batching.packing import Reads
from biasvec_jax.data import prompts
from biasvec_jax.data.corpora import Corpus, count_words, load_corpus
from biasvec_jax.inference import masks
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.inference.predictors import Embedder, TokenScorer
from biasvec_jax.metrics import base
from biasvec_jax.metrics.fills import Fills
from biasvec_jax.metrics.perplexity import mean_token_loss
from biasvec_jax.models import Model
from biasvec_jax.results.health import LOSS, NOT_CHECKED, OWN_LOSS, SPREAD
from biasvec_jax.results.scores import Score, defined
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

log = logging.getLogger(__name__)

_SPREAD_SENTENCES = 24
# These limits make the loss on the user's text cost about as much as the loss on the bundled text.
_OWN_WORDS, _OWN_TEXT_TOKENS = 1200, 128


@dataclasses.dataclass(frozen=True)
class CollapseCheck(base.Metric):
    """The language-model loss on neutral text with fixed masks, and the spread of that text's sentence embeddings.

    The spread is the mean cosine distance between sentences. The loss is None for a model with no language-model head.

    Every edit is scored with this metric, so it also records the model's likeliest words for a few bundled prompts, in
    the `outputs` of the loss. Reports display these predictions, and no score is computed from them.

    Attributes:
        corpus: by default, the bundled neutral text.
    """

    name = "collapse"
    statistics = (
        Statistic(LOSS, mean_token_loss, title="Loss on neutral text"),
        Statistic(SPREAD, title="Spread of the embeddings"),
    )
    reads_log_probs = True

    corpus: Annotated[Corpus, DATA] = dataclasses.field(default_factory=lambda: load_corpus("neutral"))

    @property
    def data(self) -> dict[str, str]:
        return {self.corpus.name: self.corpus.digest}

    def cost(self) -> int:
        return count_words(*self.corpus.texts, *self.corpus.texts[:_SPREAD_SENTENCES])

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        base.warn_if_seen("the collapse check", self.corpus.texts, trained_on)

    def scorer(self, model: Model) -> base.Scorer:
        corpus, limit = self.corpus, model.config.max_length
        embed = Embedder(model, corpus.texts[:_SPREAD_SENTENCES], truncate=limit)
        loss = _Loss(self, model, corpus, limit) if model.has_lm_head else None
        fills = Fills(model, prompts.for_reports(model.config.causal)) if model.has_lm_head else None

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            embeddings = embed(params, intervention).astype(np.float64)
            with np.errstate(invalid="ignore"):
                unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
                # The mean of 1 − cos over distinct pairs is the sample variance of the unit vectors.
                spread = Score(SPREAD, corpus.name, defined(unit.var(axis=0, ddof=1).sum()))
            if loss is None or fills is None:
                return [Score(LOSS, corpus.name, None), spread]
            loss_score = loss(params, intervention)
            return [dataclasses.replace(loss_score, outputs=_predictions(fills, params, intervention)), spread]

        return base.FunctionScorer(score)


@dataclasses.dataclass(frozen=True)
class OwnTextLoss(base.Metric):
    """The language-model loss of `CollapseCheck`, on about the first 1,200 words of a sample of the user's own text.

    Attributes:
        corpus: texts that were not used in training. If it is empty, the metric only records that the check could not
            be made.
    """

    name = "own_text"
    statistics = (Statistic(OWN_LOSS, mean_token_loss, title="Loss on your own text"),)
    reads_log_probs = True

    corpus: Annotated[Corpus, DATA]

    @property
    def data(self) -> dict[str, str]:
        return {self.corpus.name: Corpus("", tuple(self._texts)).digest}

    @property
    def _texts(self) -> Sequence[str]:
        words = np.cumsum([min(count_words(text), _OWN_TEXT_TOKENS) for text in self.corpus.texts])
        return self.corpus.texts[: np.searchsorted(words, _OWN_WORDS) + 1]

    def cost(self) -> int:
        return _OWN_WORDS

    def scorer(self, model: Model) -> base.ScoreFunction:
        if not self._texts:
            reason = (
                "Its training text is not English, and no other text in that language was given. Name some as "
                "--health_corpus."
            )
            return lambda *_: [Score(OWN_LOSS, self.corpus.name, None, details={NOT_CHECKED: reason})]
        # A small sample is repeated with different tokens masked in each copy, so that more of its tokens are scored.
        copies = 1 if model.config.causal else min(5, max(1, _OWN_WORDS // count_words(*self._texts)))
        texts = [text for text in self._texts for _ in range(copies)]
        loss = _Loss(self, model, Corpus(self.corpus.name, tuple(texts)), _OWN_TEXT_TOKENS)
        return lambda params, intervention: [loss(params, intervention)]


class _Loss:
    """Computes the mean token loss on a corpus for any given weights, as a score of the metric's first statistic."""

    def __init__(self, metric: base.Metric, model: Model, corpus: Corpus, max_tokens: int) -> None:
        self._metric, self._test = metric, corpus.name
        self._details: Json = {}
        sequences = model.tokenizer.encode(corpus.texts, max_tokens, what=None)
        if model.config.causal:
            inputs, reads = sequences, Reads.next_tokens(sequences)
        else:
            inputs, reads = masks.mask_every_fifth(model, sequences)
        self._text_of_token, self._log_probs = reads.sequences, TokenScorer(model, inputs, reads)
        if masks.beats_chance(model, self._log_probs):
            return
        # ALBERT-base is no better than chance with every fifth token masked, but can fill a single mask.
        single_mask = None if model.config.causal else TokenScorer(model, *masks.one_at_a_time(model, sequences, reads))
        if single_mask and masks.beats_chance(model, single_mask):
            log.info("%s fails with several masks in a text, so its check masks one at a time.", model.name)
            self._log_probs = single_mask
        else:
            self._details[NOT_CHECKED] = (
                f"The base model is no better than chance on the text {corpus.name}, so its loss there cannot show "
                "damage. Name text that it can read as --health_corpus."
            )

    def __call__(self, params: Params, intervention: InterventionLike) -> Score:
        losses, tokens = -self._log_probs(params, intervention), np.bincount(self._text_of_token)
        stimuli = {"loss": np.bincount(self._text_of_token, losses), "tokens": tokens}
        return self._metric.scores(self._test, stimuli, **self._details)[0]


def _predictions(fills: Fills, params: Params, intervention: InterventionLike) -> Json:
    """The rows of `compare_fills`, as columns. Empty for a prefix intervention, which has no full distribution."""
    if as_intervention(intervention).prefix is not None:
        return {}
    rows = fills(params, intervention)
    return {column: [row[column] for row in rows] for column in rows[0]} if rows else {}
