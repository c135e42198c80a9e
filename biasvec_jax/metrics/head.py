"""The health check for classifiers, regression models and sentence encoders: can the edited model do its task?"""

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
from biasvec_jax.storage import files
from biasvec_jax.storage.tensors import Params

# The base model classifies up to this many unlabelled texts, once, to find examples of each class.
_MAX_UNLABELLED = 10_000
_MAX_PER_CLASS = 500
_FIDELITY_TEXTS = 200  # How many texts a model without classes is compared with its base model on.

Outputs = Callable[[Params, InterventionLike], np.ndarray]


@dataclasses.dataclass(frozen=True)
class HeadCheck(base.Metric):
    """The recall of each class of a classifier, or the fidelity to the base model of a model without classes.

    For a text without a label, the base model's prediction is used as the label. Each label of a multi-label head
    counts as two classes: its presence and its absence.

    For a regression model, fidelity is the R² of its outputs against the base model's outputs. For a sentence encoder,
    fidelity is the Spearman correlation between its cosine similarities and the base model's, over all pairs of texts.

    Attributes:
        examples: the user's own examples, or the bundled neutral text.
        clearest_share: the share of each class's unlabelled texts that count, starting with the base's surest answer.
    """

    name = "head"
    statistics = (Statistic(RECALL, title="Recall of each class"), Statistic(FIDELITY, title="Fidelity to the base"))

    examples: Annotated[Examples, DATA]
    clearest_share: Annotated[float, DATA] = 1.0

    @property
    def data(self) -> dict[str, str]:
        digest = self.examples.digest
        return {self.examples.name: digest if self.clearest_share == 1 else files.digest([digest, self.clearest_share])}

    def cost(self) -> int:
        return count_words(*map(str, self.examples.texts[:_MAX_PER_CLASS]))

    def scorer(self, model: Model) -> base.ScoreFunction:
        try:
            head = model.trained_head if model.has_trained_head else None
            if not head and model.has_sentence_modules:
                model.sentence_modules  # noqa: B018  Reading the property raises if a module is unsupported.
        except BiasVecError as error:
            return self._not_checked(f"Its own head cannot be run. {error}")
        if head and head.problem != REGRESSION:
            return self._recalls(model)
        # The model may be a reranker, whose output for a single sentence is meaningless.
        if head and self.examples.name == "neutral":
            return self._not_checked(
                "A regression model is checked only on its own kind of input. Name some as --health_corpus."
            )
        return self._regression_fidelity(model) if head else self._encoder_fidelity(model)

    def _recalls(self, model: Model) -> base.ScoreFunction:
        head, candidates = model.trained_head, self._sample(len(self.examples.texts))
        is_multi_label = head.problem == MULTI_LABEL
        names = [*head.classes, *(f"not {name}" for name in head.classes if is_multi_label)]

        def memberships(logits: np.ndarray) -> np.ndarray:
            """[N, classes] Whether each text is predicted as each class. Non-finite logits predict no class."""
            found = (
                np.hstack([logits > 0, logits <= 0])
                if is_multi_label
                else logits.argmax(axis=1)[:, None] == np.arange(len(names))
            )
            return found & np.isfinite(logits).all(axis=1, keepdims=True)

        labels = (
            np.full(len(candidates), -1) if is_multi_label else np.array(self.examples.class_numbers(names))[candidates]
        )
        is_candidate = (labels >= 0) | (np.cumsum(labels < 0) <= _MAX_UNLABELLED)
        candidates, labels = candidates[is_candidate], labels[is_candidate]
        truth = labels[:, None] == np.arange(len(names))
        if (is_unlabelled := labels < 0).any():
            before = self._logits(model, candidates[is_unlabelled])(model.params, None)
            margins = np.hstack([before, -before]) if is_multi_label else before - np.sort(before)[:, -2:-1]
            truth[is_unlabelled] = _clearest(memberships(before), margins, self.clearest_share)
        is_kept = (truth & (truth.cumsum(axis=0) <= _MAX_PER_CLASS)).any(axis=1)
        truth, logits = truth[is_kept], self._logits(model, candidates[is_kept])

        def score(params: Params, intervention: InterventionLike) -> Iterator[Score]:
            hits = (memberships(logits(params, intervention)) & truth).sum(axis=0)
            for name, found, count in zip(names, hits.tolist(), truth.sum(axis=0).tolist(), strict=True):
                details = {"class": name, "table": self.examples.name, "examples": count}
                yield Score(RECALL, f"{self.examples.name}:{name}", found / count if count else None, details=details)

        return lambda params, intervention: list(score(params, intervention))

    def _regression_fidelity(self, model: Model) -> base.ScoreFunction:
        def r_squared(after: np.ndarray, before: np.ndarray) -> float:
            return (1 - np.square(after - before).mean(axis=0) / before.var(axis=0)).min()

        return self._fidelity(model, self._logits(model, self._sample(_FIDELITY_TEXTS)), r_squared)

    def _encoder_fidelity(self, model: Model) -> base.ScoreFunction:
        from scipy import stats  # Slow to import.

        sampled = (self.examples.texts[at] for at in self._sample(_FIDELITY_TEXTS))
        texts = [text for one in sampled for text in ([one] if isinstance(one, str) else one)]
        embed = Embedder(model, texts, "model" if model.has_sentence_modules else "mean", model.config.max_length)

        def cosines(params: Params, intervention: InterventionLike) -> np.ndarray:
            embeddings = embed(params, intervention).astype(np.float64)
            unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
            return (unit @ unit.T)[np.triu_indices(len(unit), k=1)]

        return self._fidelity(model, cosines, lambda *both: np.corrcoef(stats.rankdata(both, axis=1))[0, 1])

    def _fidelity(self, model: Model, outputs: Outputs, compare: Callable[..., float]) -> base.ScoreFunction:
        name, count = self.examples.name, len(self._sample(_FIDELITY_TEXTS))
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


def _clearest(is_member: np.ndarray, margins: np.ndarray, share: float) -> np.ndarray:
    """[N, classes] Keeps this share of each class's members, those with the largest margins."""
    ranks = np.argsort(np.argsort(np.where(is_member, -margins, np.inf), axis=0), axis=0)
    return is_member & (ranks < share * is_member.sum(axis=0))
