"""What the loop can be asked to learn: masked tokens, next tokens, or labels."""

import abc
import dataclasses
import difflib

import flax.linen as nn
import numpy as np

from biasvec_jax import randomness
from biasvec_jax.data.packing import Reads, Sequences
from biasvec_jax.models.tokenizer import Tokenizer

MASK_PROBABILITY = 0.15


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """A network and the sequences to train it on. Their `keys` identify each token for the whole run."""

    network: nn.Module
    sequences: Sequences

    @abc.abstractmethod
    def examples(self, chosen: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        """Inputs and targets for the sequences at `indices`. `chosen` holds them, each with its step's keys."""

    @abc.abstractmethod
    def slots_per_row(self, row_length: int) -> int:
        """Room for the reads of a typical row. A batch that needs more gets more rows."""


@dataclasses.dataclass(frozen=True)
class MaskedTokens(Objective):
    """BERT's objective. Of the chosen tokens 80% become the mask, 10% a random token, and 10% stay."""

    tokenizer: Tokenizer

    def examples(self, chosen: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        def draw(purpose: str) -> np.ndarray:
            return randomness.fold(chosen.keys, purpose)

        special = np.isin(chosen.tokens, self.tokenizer.special_ids)
        fate = randomness.below(draw("fate"), 10)
        random = randomness.below(draw("token"), self.tokenizer.size)
        replacements = np.select([fate < 8, fate == 8], [self.tokenizer.mask_id, random], chosen.tokens)
        return chosen.hide(randomness.chance(draw("chosen"), MASK_PROBABILITY) & ~special, replacements)

    def slots_per_row(self, row_length: int) -> int:
        return row_length * 3 // 16


@dataclasses.dataclass(frozen=True)
class NextTokens(Objective):
    def examples(self, chosen: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        return chosen, Reads.next_tokens(chosen)

    def slots_per_row(self, row_length: int) -> int:
        return row_length


@dataclasses.dataclass(frozen=True)
class Labels(Objective):
    """Classification for integer labels, and regression for floats."""

    labels: np.ndarray
    last: bool  # Whether the head reads a sequence's last token, as a causal model's does.

    def examples(self, chosen: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        return chosen, Reads.one_each(chosen, self.last, self.labels[indices])

    def slots_per_row(self, row_length: int) -> int:
        return row_length // int(self.sequences.lengths.min())


def identify(sequences: Sequences, twins: Sequences | None = None) -> Sequences:
    """Keys each token by its sentence and position.

    With `twins`, a token takes the position of its counterpart in the twin sentence. Two runs with one seed
    then mask and drop the same words, even after a fill whose length differs.
    """
    positions = sequences.positions
    if twins is not None:
        pairs = zip(sequences.tolist(), twins.tolist(), strict=True)
        positions = np.concatenate([_aligned_positions(ours, theirs) for ours, theirs in pairs])
    return dataclasses.replace(sequences, keys=randomness.fold("token", sequences.owners, positions))


def _aligned_positions(ours: tuple[int, ...], theirs: tuple[int, ...]) -> np.ndarray:
    positions = len(theirs) + np.arange(len(ours))  # Tokens with no counterpart keep a position of their own.
    for _, start, end, twin_start, twin_end in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        shared = min(end - start, twin_end - twin_start)
        positions[start : start + shared] = twin_start + np.arange(shared)
    return positions
