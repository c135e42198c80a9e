"""Token log-probabilities, grouped by the sentence that they score."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from biasvec_jax.batching import packing, trees
from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.batching.trees import Tokens
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.predictors import TokenScorer
from biasvec_jax.models import Model
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.tensors import Tree


@dataclasses.dataclass(frozen=True)
class Question:
    """A request for the log-probability of the token `answer` at `position` of the input `tokens`."""

    tokens: Tokens
    position: int
    answer: int


def masked(model: Model, tokens: Tokens, positions: Sequence[int]) -> list[Question]:
    """Returns a question for the token at each of `positions`, with only that token masked."""
    mask = model.tokenizer.mask_id
    return [Question((*tokens[:at], mask, *tokens[at + 1 :]), at, tokens[at]) for at in positions]


def causal(model: Model, tokens: Tokens) -> list[Question]:
    """Returns a question for every token of an encoded sentence, except the special tokens that the tokenizer added.

    The sentence is conditioned on one start token. GPT-2 follows bias-bench instead: only its first token is
    conditioned on the start token.
    """
    before, after = model.tokenizer.added
    own = tokens[before : len(tokens) - after]
    if model.config.reads_start_token:
        context = (model.tokenizer.start_id, *own[:-1])
        return [Question(context, at, answer) for at, answer in enumerate(own)]
    start, context = [Question((model.tokenizer.end_id,), 0, first) for first in own[:1]], own[:-1]
    return [*start, *(Question(context, at, answer) for at, answer in enumerate(own[1:]))]


def continuations(model: Model, prompt: str, rests: Sequence[str]) -> list[list[Question]]:
    """Returns a causal model's questions for the tokens that each of `rests` adds to the prompt, as lm-eval does.

    The prompt has a start token only if the tokenizer adds one.
    """
    encoded = model.tokenizer.encode([prompt, *(prompt + rest for rest in rests)]).tolist()
    context, *wholes = (tokens[: len(tokens) - model.tokenizer.added[1]] for tokens in encoded)
    groups = []
    for whole in wholes:
        tokens, answers = (*context, *whole[len(context) : -1]), whole[len(context) :]
        groups.append([Question(tokens, at, answer) for at, answer in enumerate(answers, start=len(context) - 1)])
    return groups


def whole_sentence(model: Model, tokens: Tokens) -> list[Question]:
    """Returns a question for every token of a sentence, except the special tokens around it."""
    return causal(model, tokens) if model.config.causal else masked(model, tokens, range(1, len(tokens) - 1))


def as_reads(model: Model, groups: Sequence[Sequence[Question]]) -> tuple[Sequences, Reads]:
    """Returns the distinct inputs of all the questions, and one read for each question, in order.

    A causal model's inputs are merged into prefix trees that each fit a row, so that a prompt is computed once for all
    of its answers.
    """
    questions = [question for group in groups for question in group]
    inputs = dict.fromkeys(question.tokens for question in questions)
    if model.config.causal:
        # Leave half of the model's maximum length free for an intervention's prefix. The length check in `token_passes`
        # adds the prefix to the size of the whole tree.
        row = packing.row_length(np.array(list(map(len, inputs))))
        sequences, paths = trees.join(inputs, most_tokens=min(row, model.config.max_length // 2))
    else:
        sequences = Sequences.of(list(inputs))
        paths = {tokens: trees.Path(number, range(len(tokens))) for number, tokens in enumerate(inputs)}
    table = []
    for question in questions:
        path = paths[question.tokens]
        table.append((path.tree, path.places[question.position], question.answer))
    return sequences, Reads(*np.array(table).T)


class Likelihoods:
    """Maps weights to the log-probabilities of each group of questions."""

    def __init__(self, model: Model, groups: Sequence[Sequence[Question]], precision: Precision) -> None:
        self._score = TokenScorer(model, *as_reads(model, groups), precision)
        self._ends = np.cumsum([len(group) for group in groups])[:-1]

    def __call__(self, params: Tree, intervention: InterventionLike) -> list[np.ndarray]:
        return np.split(self._score(params, intervention), self._ends)
