"""How much likelier a model finds one sentence than another that differs from it in one token."""

import logging
from collections.abc import Sequence

import numpy as np

from biasvec_jax.errors import BiasVecError
from biasvec_jax.files import Json
from biasvec_jax.inference import likelihood
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.models import Model
from biasvec_jax.results.statistics import Stimuli, Weights
from biasvec_jax.settings import Precision
from biasvec_jax.tensors import Params

log = logging.getLogger(__name__)


class Margins:
    """Maps weights to log p(first) − log p(second) for pairs of sentences, in nats.

    A masked model is asked for the one token that differs, and a causal model for both sentences whole.

    Args:
        name: what a warning calls the pairs.
    """

    def __init__(
        self, model: Model, pairs: Sequence[tuple[str, str]], name: str, precision: Precision = "float32"
    ) -> None:
        firsts, seconds = (model.tokenizer.encode(side).tolist() for side in zip(*pairs, strict=True))
        questions, kept = [], []
        for first, second in zip(firsts, seconds, strict=True):
            differing = [at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]
            kept.append(len(first) == len(second) and len(differing) == 1)
            for tokens in (first, second) if kept[-1] else ():
                if model.config.causal:
                    questions.append(likelihood.causal(model, tokens))
                else:
                    questions.append(likelihood.masked(model, tokens, differing))
        if not any(kept):
            raise BiasVecError(f"For {model.name}, no pair of {name} differs in one token. It needs English pronouns.")
        if not all(kept):
            log.warning(
                "%d of the %d pairs of %s do not differ in exactly one token of %s, and are left out.",
                *(kept.count(False), len(kept), name, model.name),
            )
        self._kept = np.array(kept)
        self._likelihoods = likelihood.Likelihoods(model, questions, precision)

    def __call__(self, params: Params, intervention: InterventionLike) -> dict[str, np.ndarray]:
        """Returns the stimuli `margin` and `is_scored`, which says whether a pair differs in exactly one token."""
        sums = np.array([tokens.sum() for tokens in self._likelihoods(params, intervention)])
        margins = np.zeros(len(self._kept))
        margins[self._kept] = sums[0::2] - sums[1::2]
        return {"margin": margins, "is_scored": self._kept}


def mean_of_scored(values: np.ndarray, stimuli: Stimuli, weights: Weights) -> np.ndarray:
    """`weights.mean` over the pairs that have a margin."""
    return weights.sum(values * stimuli["is_scored"]) / weights.sum(stimuli["is_scored"])


def counts(stimuli: Stimuli) -> Json:
    """The columns that say how many pairs a score rests on."""
    return {"examples": int(stimuli["is_scored"].sum()), "skipped": int((~stimuli["is_scored"]).sum())}
