"""Token log-probabilities, grouped by the sentence that they score."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from biasvec_jax.data.packing import Reads, Sequences
from biasvec_jax.inference.predictors import ProjectionMatrix, TokenScorer
from biasvec_jax.models import Model
from biasvec_jax.settings import Precision
from biasvec_jax.tensors import Params

Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Question:
    """How likely is `answer` at `position` of this input?"""

    tokens: Tokens
    position: int
    answer: int


def masked(model: Model, tokens: Tokens, positions: Sequence[int]) -> list[Question]:
    """Each of these tokens, masked one at a time."""
    mask = model.tokenizer.mask_id
    return [Question((*tokens[:at], mask, *tokens[at + 1 :]), at, tokens[at]) for at in positions]


def causal(model: Model, tokens: Tokens) -> list[Question]:
    """Every token. As in bias-bench, the first follows end-of-text, and the rest do not see that."""
    start = Question((model.tokenizer.end_id,), 0, tokens[0])
    context = tokens[:-1]
    return [start, *(Question(context, at, answer) for at, answer in enumerate(tokens[1:]))]


class Likelihoods:
    """Maps weights to the log-probabilities of each group of questions."""

    def __init__(self, model: Model, groups: Sequence[Sequence[Question]], precision: Precision) -> None:
        inputs: dict[Tokens, int] = {}
        table = [(inputs.setdefault(q.tokens, len(inputs)), q.position, q.answer) for g in groups for q in g]
        self._score = TokenScorer(model, Sequences.of(list(inputs)), Reads(*np.array(table).T), precision)
        self._ends = np.cumsum([len(group) for group in groups])[:-1]

    def __call__(self, params: Params, projection: ProjectionMatrix) -> list[np.ndarray]:
        return np.split(self._score(params, projection), self._ends)
