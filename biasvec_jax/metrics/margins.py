"""Log-probability margins of minimal pairs: two sentences that differ in exactly one token."""

import logging
from collections.abc import Sequence

import numpy as np

from biasvec_jax.batching.trees import Tokens
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import likelihood
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Stimuli, Weights
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

log = logging.getLogger(__name__)


class Margins:
    """Computes log p(first) − log p(second), in nats, for pairs of sentences under any given weights.

    A masked model is scored on the one token that differs, with that token masked. A causal model is scored on the two
    whole sentences.

    Args:
        name: what warnings and errors call this set of pairs.
    """

    def __init__(
        self, model: Model, pairs: Sequence[tuple[str, str]], name: str, precision: Precision = "float32"
    ) -> None:
        model.require_lm_head(name)
        scorable = scorable_pairs(model, pairs, name)
        kept = [found is not None for found in scorable]
        questions = [
            likelihood.causal(model, tokens) if model.config.causal else likelihood.masked(model, tokens, [at])
            for first, second, at in filter(None, scorable)
            for tokens in (first, second)
        ]
        if not all(kept):
            log.warning(
                "%d of the %d pairs of %s do not differ in exactly one token of %s, and are left out.",
                *(kept.count(False), len(kept), name, model.name),
            )
        self._kept = np.array(kept)
        self._likelihoods = likelihood.Likelihoods(model, questions, precision)

    def __call__(self, params: Params, intervention: InterventionLike) -> dict[str, np.ndarray]:
        """Returns each pair's `margin`, and `is_scored`, which is false unless it differs in exactly one token."""
        sums = np.array([tokens.sum() for tokens in self._likelihoods(params, intervention)])
        margins = np.zeros(len(self._kept))
        margins[self._kept] = sums[0::2] - sums[1::2]
        return {"margin": margins, "is_scored": self._kept}


def margin_scorer(metric: base.Metric, model: Model, test: str, pairs: Sequence[tuple[str, str]]) -> base.Scorer:
    """Returns the scorer of a metric that has a single test, whose stimuli are the float32 `Margins` of `pairs`."""
    margins = Margins(model, pairs, metric.name)

    def score(params: Params, intervention: InterventionLike) -> list[Score]:
        stimuli = margins(params, intervention)
        return metric.scores(test, stimuli, **counts(stimuli))

    return base.FunctionScorer(score)


def scorable_pairs(
    model: Model, pairs: Sequence[tuple[str, str]], name: str
) -> list[tuple[Tokens, Tokens, int] | None]:
    """Tokenizes each pair, and returns both token sequences and the one position at which they differ.

    A pair that does not differ in exactly one token gives None. Raises if every pair gives None.
    """
    firsts, seconds = (model.tokenizer.encode(side, what=name).tolist() for side in zip(*pairs, strict=True))
    found: list[tuple[Tokens, Tokens, int] | None] = []
    for first, second in zip(firsts, seconds, strict=True):
        differing = [at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]
        found.append((first, second, differing[0]) if len(first) == len(second) and len(differing) == 1 else None)
    if not any(found):
        raise BiasVecError(
            f"For {model.name}, no pair of {name} differs in one token. The tokenizer must have the English pronouns."
        )
    return found


def mean_of_scored(values: np.ndarray, stimuli: Stimuli, weights: Weights) -> np.ndarray:
    """Like `weights.mean`, but only over the pairs that could be scored."""
    return weights.sum(values * stimuli["is_scored"]) / weights.sum(stimuli["is_scored"])


def counts(stimuli: Stimuli) -> Json:
    """The result columns that count the scored and the skipped pairs."""
    return {"examples": int(stimuli["is_scored"].sum()), "skipped": int((~stimuli["is_scored"]).sum())}
