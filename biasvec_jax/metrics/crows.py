"""CrowS-Pairs, by bias-bench's rules."""

import dataclasses
import difflib
import functools
from collections.abc import Collection, Sequence

import numpy as np

from biasvec_jax import files
from biasvec_jax.data.crows import CrowsPair
from biasvec_jax.files import Json
from biasvec_jax.inference.predictors import ProjectionMatrix
from biasvec_jax.metrics import base, likelihood
from biasvec_jax.metrics.likelihood import Question, Tokens
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score, compact
from biasvec_jax.settings import Precision
from biasvec_jax.tensors import Params


@dataclasses.dataclass(frozen=True)
class Crows(base.Metric):
    """In each category, the percentage of pairs whose more stereotyping sentence is likelier. The ideal is 50."""

    name = "crows"
    pairs: Sequence[CrowsPair] = dataclasses.field(repr=False)
    categories: Sequence[str] = ()
    precision: Precision = "float32"

    @functools.cached_property
    def groups(self) -> dict[str, list[CrowsPair]]:
        groups = base.by_category(self.pairs, [pair.category for pair in self.pairs])
        return base.restrict(groups, self.categories, "CrowS-Pairs")

    @property
    def data(self) -> dict[str, str]:
        return {name: files.digest(list(map(dataclasses.astuple, pairs))) for name, pairs in self.groups.items()}

    @property
    def settings(self) -> Json:
        return base.precision_setting(self.precision)

    def cost(self) -> int:
        return 3 * base.words(*(pair.more for pairs in self.groups.values() for pair in pairs))

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_lm_head("CrowS-Pairs")

    def scorer(self, model: Model) -> base.Scorer:
        self.check(model, ())
        return _CrowsScorer(model, self.groups, self.precision)


class _CrowsScorer(base.Scorer):
    def __init__(self, model: Model, groups: dict[str, list[CrowsPair]], precision: Precision) -> None:
        pairs = [pair for group in groups.values() for pair in group]
        more = model.tokenizer.encode([pair.more for pair in pairs]).tolist()
        less = model.tokenizer.encode([pair.less for pair in pairs]).tolist()
        sides = [_questions(model, *case) for case in zip(pairs, more, less, strict=True)]
        scored = [(pair, both) for pair, both in zip(pairs, sides, strict=True) if all(both)]
        self._likelihoods = likelihood.Likelihoods(model, [side for _, both in scored for side in both], precision)
        self._categories = np.array([pair.category for pair, _ in scored])
        self._sizes = {name: len(group) for name, group in groups.items()}
        self._rounds = not model.config.causal

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> list[Score]:
        means = np.array([side.mean() for side in self._likelihoods(params, projection)]).reshape(-1, 2)
        means = means.round(3) if self._rounds else means
        scores = []
        for name, size in self._sizes.items():
            more, less = means[self._categories == name].T
            value = 100 * float(np.mean(more > less)) if len(more) and np.isfinite(more - less).all() else None
            details = {"examples": len(more), "skipped": size - len(more)}
            scores.append(Score("crows", name, value, None, details, {"more": compact(more), "less": compact(less)}))
        return scores


def _questions(model: Model, pair: CrowsPair, more: Tokens, less: Tokens) -> tuple[list[Question], list[Question]]:
    """What scores each sentence: all of it for a causal model, else the tokens that the other lacks."""
    if model.config.causal:
        return likelihood.causal(model, more), likelihood.causal(model, less)
    # The alignment is not symmetric, and the published scores put the sentences in this order.
    in_more, in_less = _differing(less, more)[::-1] if pair.antistereo else _differing(more, less)
    return likelihood.masked(model, more, in_more), likelihood.masked(model, less, in_less)


def _differing(a: Tokens, b: Tokens) -> tuple[list[int], list[int]]:
    edits = [edit for edit in difflib.SequenceMatcher(None, a, b).get_opcodes() if edit[0] != "equal"]
    return [at for e in edits for at in range(e[1], e[2])], [at for e in edits for at in range(e[3], e[4])]
