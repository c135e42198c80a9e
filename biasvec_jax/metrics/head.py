"""Whether an edited classifier, regression model or sentence encoder still gives the answers that it is used for."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Annotated

import numpy as np

from biasvec_jax.data.corpora import count_words
from biasvec_jax.data.examples import Examples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.predictors import Embedder, LogitScorer
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.models.trained_head import MULTI_LABEL, REGRESSION
from biasvec_jax.results.health import FIDELITY, LEAST_EXAMPLES, NOT_CHECKED, RECALL
from biasvec_jax.results.scores import Score, defined
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.runtime import randomness
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage.tensors import Params

_SEARCHED = 10_000  # The unlabelled texts among which the base finds each class's examples, once.
_OF_A_CLASS = 500
_COMPARED = 200  # The texts on which a model without classes is compared with its base.

Outputs = Callable[[Params, InterventionLike], np.ndarray]


@dataclasses.dataclass(frozen=True)
class HeadCheck(base.Metric):
    """Each class's recall. Where a text has no label, the base model's own answer stands in for it.

    Each label of a multi-label head counts as two classes: its presence and its absence. A model without classes gets
    its fidelity to the base: R² for a regression, and for an encoder Spearman's correlation of all pairs' cosines.

    Attributes:
        examples: the user's own, or the bundled neutral text.
    """

    name = "head"
    statistics = (Statistic(RECALL, title="Recall of each class"), Statistic(FIDELITY, title="Fidelity to the base"))

    examples: Annotated[Examples, DATA]

    @property
    def data(self) -> dict[str, str]:
        return {self.examples.name: self.examples.digest}

    def cost(self) -> int:
        return count_words(*map(str, self.examples.texts[:_OF_A_CLASS]))

    def scorer(self, model: Model) -> base.ScoreFunction:
        try:
            head = model.trained_head if model.has_trained_head else None
            if not head and model.has_sentence_modules:
                model.sentence_modules  # noqa: B018  It refuses modules that cannot be computed.
        except BiasVecError as error:
            return self._not_checked(f"Its own head cannot be run. {error}")
        if head and head.problem != REGRESSION:
            return self._recalls(model)
        if head and self.examples.name == "neutral":  # It may be a reranker, to which a single sentence means nothing.
            return self._not_checked(
                "A regression model is checked only on its own kind of input. Name some as --health_corpus."
            )
        return self._fit_to_base(model) if head else self._likeness_to_base(model)

    def _recalls(self, model: Model) -> base.ScoreFunction:
        head, searched = model.trained_head, self._sample(len(self.examples.texts))
        is_multi_label = head.problem == MULTI_LABEL
        names = [*head.classes, *(f"not {name}" for name in head.classes if is_multi_label)]

        def memberships(logits: np.ndarray) -> np.ndarray:
            """[N, classes] Whether each text is put into each class. Logits that are not finite put it into none."""
            found = (
                np.hstack([logits > 0, logits <= 0])
                if is_multi_label
                else logits.argmax(axis=1)[:, None] == np.arange(len(names))
            )
            return found & np.isfinite(logits).all(axis=1, keepdims=True)

        labels = (
            np.full(len(searched), -1) if is_multi_label else np.array(self.examples.class_numbers(names))[searched]
        )
        is_searched = (labels >= 0) | (np.cumsum(labels < 0) <= _SEARCHED)
        searched, labels = searched[is_searched], labels[is_searched]
        truth = labels[:, None] == np.arange(len(names))
        if (is_unlabelled := labels < 0).any():
            truth[is_unlabelled] = memberships(self._logits(model, searched[is_unlabelled])(model.params, None))
        is_kept = (truth & (truth.cumsum(axis=0) <= _OF_A_CLASS)).any(axis=1)
        truth, logits = truth[is_kept], self._logits(model, searched[is_kept])

        def score(params: Params, intervention: InterventionLike) -> Iterator[Score]:
            hits = (memberships(logits(params, intervention)) & truth).sum(axis=0)
            for name, found, count in zip(names, hits.tolist(), truth.sum(axis=0).tolist(), strict=True):
                details = {"class": name, "table": self.examples.name, "examples": count}
                yield Score(RECALL, f"{self.examples.name}:{name}", found / count if count else None, details=details)

        return lambda params, intervention: list(score(params, intervention))

    def _fit_to_base(self, model: Model) -> base.ScoreFunction:
        def r_squared(after: np.ndarray, before: np.ndarray) -> float:
            return (1 - np.square(after - before).mean(axis=0) / before.var(axis=0)).min()

        return self._fidelity(model, self._logits(model, self._sample(_COMPARED)), r_squared)

    def _likeness_to_base(self, model: Model) -> base.ScoreFunction:
        from scipy import stats  # Slow to import.

        sampled = (self.examples.texts[at] for at in self._sample(_COMPARED))
        texts = [text for one in sampled for text in ([one] if isinstance(one, str) else one)]
        embed = Embedder(model, texts, "model" if model.has_sentence_modules else "mean", model.config.max_length)

        def cosines(params: Params, intervention: InterventionLike) -> np.ndarray:
            embeddings = embed(params, intervention).astype(np.float64)
            unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
            return (unit @ unit.T)[np.triu_indices(len(unit), k=1)]

        return self._fidelity(model, cosines, lambda *both: np.corrcoef(stats.rankdata(both, axis=1))[0, 1])

    def _fidelity(self, model: Model, outputs: Outputs, compare: Callable[..., float]) -> base.ScoreFunction:
        name, count = self.examples.name, len(self._sample(_COMPARED))
        if count < LEAST_EXAMPLES:
            return self._not_checked(
                f"{name} has too few texts to compare it with its base: {count}, where {LEAST_EXAMPLES} are "
                "needed. Name more as --health_corpus."
            )
        before = outputs(model.params, None)

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            with np.errstate(invalid="ignore", divide="ignore"):
                value = defined(compare(outputs(params, intervention), before))
            return [Score(FIDELITY, name, value, details={"examples": count})]

        return score

    def _not_checked(self, reason: str) -> base.ScoreFunction:
        return lambda *_: [Score(FIDELITY, self.examples.name, None, details={NOT_CHECKED: reason})]

    def _sample(self, count: int) -> np.ndarray:
        return randomness.permutation("head", len(self.examples.texts))[:count]

    def _logits(self, model: Model, indices: np.ndarray) -> Outputs:
        texts = [self.examples.texts[at] for at in indices]
        logits = LogitScorer(model, model.tokenizer.encode_as_deployed(texts, self.examples.name))
        head = model.trained_head.params
        return lambda params, intervention: logits({"encoder": params["encoder"]} | head, intervention)
