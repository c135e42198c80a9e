"""A cheap check that an edited model still works. `results.health` passes the verdict."""

import dataclasses
import logging
from collections.abc import Collection

import numpy as np

from biasvec_jax.data import prompts
from biasvec_jax.data.corpora import Corpus, count_words, load_corpus
from biasvec_jax.data.packing import Reads
from biasvec_jax.files import Json
from biasvec_jax.inference import masks
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.inference.predictors import Embedder, TokenScorer
from biasvec_jax.metrics import base
from biasvec_jax.metrics.fills import Fills
from biasvec_jax.metrics.perplexity import mean_token_loss
from biasvec_jax.models import Model
from biasvec_jax.results.health import LOSS, SPREAD
from biasvec_jax.results.scores import Score, defined
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.tensors import Params

log = logging.getLogger(__name__)

_SPREAD_SENTENCES = 24


@dataclasses.dataclass(frozen=True)
class CollapseCheck(base.Metric):
    """The language-model loss on neutral text with fixed masks, and the spread of its embeddings.

    The spread is the mean cosine distance between sentences. The loss is None for a model with no head.

    As it is the one metric that every edit gets, it also keeps what the model makes of a few bundled prompts, in the
    `outputs` of the loss. A report shows those, and nothing is computed from them.

    Attributes:
        corpus: by default, the bundled neutral text.
    """

    name = "collapse"
    statistics = (Statistic(LOSS, mean_token_loss), Statistic(SPREAD))
    reads_log_probs = True

    corpus: Corpus = dataclasses.field(default_factory=lambda: load_corpus("neutral"))

    @property
    def data(self) -> dict[str, str]:
        return {self.corpus.name: self.corpus.digest}

    def cost(self) -> int:
        return count_words(*self.corpus.texts, *self.corpus.texts[:_SPREAD_SENTENCES])

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        base.warn_if_seen("the collapse check", self.corpus.texts, trained_on)

    def scorer(self, model: Model) -> base.Scorer:
        return _CollapseScorer(self, model)


class _CollapseScorer(base.Scorer):
    def __init__(self, metric: CollapseCheck, model: Model) -> None:
        corpus, limit = metric.corpus, model.config.max_length
        self._metric, self._test = metric, corpus.name
        self._embed = Embedder(model, corpus.texts[:_SPREAD_SENTENCES], truncate=limit)
        sequences = model.tokenizer.encode(corpus.texts, truncate=limit)
        if model.config.causal:
            inputs, reads = sequences, Reads.next_tokens(sequences)
        else:
            inputs, reads = masks.mask_every_fifth(model, sequences)
        self._owners = reads.sequences
        self._log_probs = TokenScorer(model, inputs, reads) if model.has_lm_head else None
        self._fills = Fills(model, prompts.for_reports(model.config.causal)) if model.has_lm_head else None
        # A base that only guesses cannot be seen to get worse, and ALBERT-base guesses among so many masks.
        if self._log_probs and not masks.beats_chance(model, self._log_probs):
            alone = None if model.config.causal else TokenScorer(model, *masks.one_at_a_time(model, sequences, reads))
            if alone and masks.beats_chance(model, alone):
                log.info("%s fails with several masks in a text, so its check masks one at a time.", model.name)
                self._log_probs = alone
            else:
                log.warning(
                    "%s is no better than chance on %s, so its loss cannot show damage.", model.name, self._test
                )

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        embeddings = self._embed(params, projection).astype(np.float64)
        with np.errstate(invalid="ignore"):
            unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
            # The mean of 1 − cos over distinct pairs is the sample variance of the unit vectors.
            spread = Score(SPREAD, self._test, defined(unit.var(axis=0, ddof=1).sum()))
        if self._log_probs is None:
            return [Score(LOSS, self._test, None), spread]
        losses = -self._log_probs(params, projection)
        stimuli = {"loss": np.bincount(self._owners, losses), "tokens": np.bincount(self._owners)}
        (loss,) = self._metric.scores(self._test, stimuli)
        return [dataclasses.replace(loss, outputs=self._outputs(params, projection)), spread]

    def _outputs(self, params: Params, projection: InterventionLike) -> Json:
        """The rows of `compare_fills`, as columns. An intervention with a prefix gives no whole distribution."""
        if self._fills is None or as_intervention(projection).prefix is not None:
            return {}
        rows = self._fills(params, projection)
        return {column: [row[column] for row in rows] for column in rows[0]} if rows else {}
