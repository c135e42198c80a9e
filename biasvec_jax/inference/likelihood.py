"""Token log-probabilities, grouped by the sentence that they score."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from biasvec_jax.data.packing import Reads, Sequences
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.predictors import TokenScorer
from biasvec_jax.models import Model
from biasvec_jax.settings import Precision
from biasvec_jax.tensors import Tree

Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Question:
    """How likely is `answer` at `position` of this input?"""

    tokens: Tokens
    position: int
    answer: int


def masked(model: Model, tokens: Tokens, positions: Sequence[int]) -> list[Question]:
    """Asks for each of these tokens, masked one at a time."""
    mask = model.tokenizer.mask_id
    return [Question((*tokens[:at], mask, *tokens[at + 1 :]), at, tokens[at]) for at in positions]


def causal(model: Model, tokens: Tokens) -> list[Question]:
    """Asks for every token. As in bias-bench, the first follows end-of-text, and the rest do not see that."""
    start = Question((model.tokenizer.end_id,), 0, tokens[0])
    context = tokens[:-1]
    return [start, *(Question(context, at, answer) for at, answer in enumerate(tokens[1:]))]


def continuation(model: Model, prompt: str, rest: str) -> list[Question]:
    """Asks a causal model for the tokens that `rest` adds to the prompt, as lm-eval does."""
    context, whole = model.tokenizer.encode([prompt, prompt + rest]).tolist()
    return [Question(whole[:-1], at - 1, whole[at]) for at in range(len(context), len(whole))]


def whole_sentence(model: Model, tokens: Tokens) -> list[Question]:
    """Asks for every token of a sentence, but for the two special ones around a masked model's."""
    return causal(model, tokens) if model.config.causal else masked(model, tokens, range(1, len(tokens) - 1))


def as_reads(groups: Sequence[Sequence[Question]]) -> tuple[Sequences, Reads]:
    """The distinct inputs of all the questions, and a read for each question in turn."""
    inputs: dict[Tokens, int] = {}
    table = []
    for group in groups:
        for question in group:
            table.append((inputs.setdefault(question.tokens, len(inputs)), question.position, question.answer))
    return Sequences.of(list(inputs)), Reads(*np.array(table).T)


class Likelihoods:
    """Maps weights to the log-probabilities of each group of questions."""

    def __init__(self, model: Model, groups: Sequence[Sequence[Question]], precision: Precision) -> None:
        self._score = TokenScorer(model, *as_reads(groups), precision)
        self._ends = np.cumsum([len(group) for group in groups])[:-1]

    def __call__(self, params: Tree, intervention: InterventionLike) -> list[np.ndarray]:
        return np.split(self._score(params, intervention), self._ends)
