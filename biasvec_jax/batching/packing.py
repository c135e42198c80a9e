"""Many short sentences in a few rows of fixed length.

Shape letters: N sentences, T tokens in all, Q reads, R rows, L tokens a row, M slots for reads, S shards.
A shard is what one device computes in one pass.
"""

import bisect
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

MIN_ROW_LENGTH = 64
PIECE = 4096  # A corpus is worked through this many sequences at a time, as what is made on the way is far larger.

Rows = Sequence[Sequence[int]]  # The sequences in each row.


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Token sequences of any lengths, laid end to end."""

    tokens: np.ndarray  # [T]
    types: np.ndarray  # [T] 1 in the second sentence of a pair. A causal model has none, and keeps a tree's shape here.
    keys: np.ndarray  # [T] The random bits from which a token's mask and dropout are drawn.
    lengths: np.ndarray  # [N]

    @classmethod
    def of(cls, tokens: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None = None) -> Self:
        """Joins lists of token ids. `types`, if given, has each token's type id."""

        def joined(lists: Sequence[Sequence[int]]) -> np.ndarray:
            return np.array([item for items in lists for item in items], np.int32)

        flat = joined(tokens)
        return cls(
            tokens=flat,
            types=np.zeros_like(flat) if types is None else joined(types),
            keys=np.zeros(len(flat), np.uint32),
            lengths=np.array([len(sequence) for sequence in tokens], np.int32),
        )

    @classmethod
    def joined(cls, pieces: Sequence["Sequences"]) -> Self:
        """The sequences of one or more pieces, in order."""

        def join(arrays: list[np.ndarray]) -> np.ndarray:
            if any(array.any() for array in arrays):
                return np.concatenate(arrays)
            return np.zeros(sum(map(len, arrays)), arrays[0].dtype)  # New zeros take no memory until they are written.

        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: join([getattr(piece, name) for piece in pieces]) for name in names})

    def pieces(self) -> Iterator[tuple[int, "Sequences"]]:
        """A few thousand sequences at a time, each time with the index of the first."""
        for first in range(0, len(self), PIECE):
            yield first, self.take(np.arange(first, min(first + PIECE, len(self))))

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """[N] Where each sequence begins."""
        return np.cumsum(self.lengths) - self.lengths

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """[T] The sequence that each token belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """[T] Each token's place in its sequence."""
        return np.arange(len(self.tokens)) - np.repeat(self.starts, self.lengths)

    def take(self, indices: np.ndarray) -> "Sequences":
        """The sequences at `indices`, in that order. One may come several times."""
        lengths = self.lengths[indices]
        shift = self.starts[indices] - (np.cumsum(lengths) - lengths)
        at = np.arange(lengths.sum()) + np.repeat(shift, lengths)
        return Sequences(self.tokens[at], self.types[at], self.keys[at], lengths)

    def hide(self, chosen: np.ndarray, replacements: np.ndarray | int) -> "tuple[Sequences, Reads]":
        """Replaces the `chosen` [T] tokens, and returns reads that ask what they were."""
        hidden = dataclasses.replace(self, tokens=np.where(chosen, replacements, self.tokens))
        return hidden, Reads(self.owners[chosen], self.positions[chosen], self.tokens[chosen])

    def tolist(self) -> list[tuple[int, ...]]:
        """Each sequence's token ids."""
        tokens = self.tokens.tolist()
        return [tuple(tokens[start : start + n]) for start, n in zip(self.starts, self.lengths, strict=True)]


class Reads(NamedTuple):
    """The places where the network's output is wanted: masked tokens, next tokens, or one a sentence."""

    sequences: np.ndarray  # [Q]
    positions: np.ndarray  # [Q]
    labels: np.ndarray  # [Q, ...] A token, a class, a regression target, or whatever else a loss needs there.

    @classmethod
    def one_each(cls, sequences: Sequences, last: bool, labels: np.ndarray | None = None) -> "Reads":
        """The first or the last token of every sequence."""
        zeros = np.zeros_like(sequences.lengths)
        positions = sequences.lengths - 1 if last else zeros
        return cls(np.arange(len(sequences)), positions, zeros if labels is None else labels)

    @classmethod
    def next_tokens(cls, sequences: Sequences) -> "Reads":
        """Every token but each sequence's last, labelled with the one that follows."""
        (at,) = np.nonzero(sequences.positions > 0)
        return cls(sequences.owners[at], sequences.positions[at] - 1, sequences.tokens[at])


class Batch(NamedTuple):
    """What the network takes: one shard. Its slots point into its own rows, so no device needs another's."""

    tokens: Any  # [R, L]
    types: Any  # [R, L]
    keys: Any  # [R, L]
    positions: Any  # [R, L] From 0 in each sentence.
    segments: Any  # [R, L] The token's sentence; -1 for padding. Attention stays within a segment.
    slots: Any  # [M] Where the reads lie in the flattened rows.
    labels: Any  # [M, ...]
    used: Any  # [M] False for the slots that pad.


class Shape(NamedTuple):
    rows: int
    length: int
    slots: int


def row_length(lengths: np.ndarray) -> int:
    """The row that holds the longest sentence.

    Up to 512 it is a power of two, so that data sets share programs. Beyond that, padding costs more than compiling.
    """
    longest = max(MIN_ROW_LENGTH, int(lengths.max()))
    return round_up(longest, significant_bits=1 if longest <= 512 else 3)


def round_up(size: int, significant_bits: int) -> int:
    """The next rung of a geometric ladder. More bits waste less padding and need more compiled shapes."""
    unit = 1 << max(0, size.bit_length() - significant_bits)
    return max(1, -(-size // unit) * unit)


def fill_rows(lengths: np.ndarray, indices: np.ndarray, row_length: int) -> list[list[int]]:
    """Shares the sequences in `indices` out among nearly full rows.

    Each row takes the longest sequence that fits, again and again, but prefers one that leaves no gap too
    small for any other.
    """
    waiting = defaultdict(list)
    for index, length in zip(indices.tolist(), lengths[indices].tolist(), strict=True):
        waiting[length].append(index)
    sizes = sorted(waiting)
    if sizes and sizes[-1] > row_length:
        raise ValueError(f"A sequence of {sizes[-1]} tokens does not fit a row of {row_length}.")
    rows = []
    while sizes:
        row, room = [], row_length
        while fitting := bisect.bisect(sizes, room):
            if sizes[fitting - 1] < room:
                fitting = bisect.bisect(sizes, room - sizes[0]) or fitting
            size = sizes[fitting - 1]
            row.append(waiting[size].pop())
            room -= size
            if not waiting[size]:
                del sizes[fitting - 1]
        rows.append(row)
    return rows


def fill_rows_by_length(lengths: np.ndarray, indices: np.ndarray, spare_pairs: int) -> Iterator[tuple[int, Rows]]:
    """Yields a row length and its rows, longest first, until the sequences in `indices` are all placed.

    Attention is computed for every pair of tokens in a row, so a short sequence is slow in a long row. It goes there
    only to fill a gap, or if shorter rows, which need a program of their own, would save at most `spare_pairs` in all.
    """
    while len(indices):
        length = row_length(lengths[indices])
        rows = fill_rows(lengths, indices, length)
        long_rows = [row for row in rows if lengths[row].max() > length // 2]
        indices = np.setdiff1d(indices, list(itertools.chain.from_iterable(long_rows)))
        if not len(indices) or int(lengths[indices].sum()) * (length - row_length(lengths[indices])) <= spare_pairs:
            yield length, rows
            return
        yield length, long_rows


def deal(rows: Rows, count: int) -> list[Rows]:
    """Shares rows out among `count` shards. They come in order of length, so taking turns evens the reads."""
    return [rows[first::count] for first in range(count)]


class Layout:
    """Where each sequence and each read lies, once the sequences are shared out among rows and the rows among shards.

    Attributes:
        most_rows, most_reads: what the fullest shard holds.
    """

    def __init__(self, sequences: Sequences, reads: Reads, shards: Sequence[Rows]) -> None:
        """Every sequence that has a read must be in a shard."""
        rows = list(itertools.chain.from_iterable(shards))
        rows_in_shard, members_in_row = (np.fromiter(map(len, lists), np.int64) for lists in (shards, rows))
        members = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        self._members, self._reads, self._num_shards = sequences.take(members), reads, len(shards)

        # For each member: its shard, its row in that shard, and its first column in that row.
        shard_of_row = np.repeat(np.arange(len(shards)), rows_in_shard)
        row_of_member = np.repeat(np.arange(len(rows)), members_in_row)
        self._shard = shard_of_row[row_of_member]
        self._row = _rank_in_group(shard_of_row)[row_of_member]
        self._column = self._members.starts - self._members.starts[np.searchsorted(row_of_member, row_of_member)]

        member_of_sequence = np.zeros(len(sequences), np.int64)
        member_of_sequence[members] = np.arange(len(members))
        self._read_member = member_of_sequence[reads.sequences]
        self.most_rows = int(rows_in_shard.max())
        self.most_reads = int(np.bincount(self._shard[self._read_member], minlength=1).max())

    def pack(self, shape: Shape) -> tuple[Batch, np.ndarray]:
        """The shards as one batch with a leading axis S, and where each read [Q] lies in its flattened slots."""
        members, reads = self._members, self._reads
        start_in_shard = self._row * shape.length + self._column
        start = self._shard * shape.rows * shape.length + start_in_shard
        places = np.repeat(start, members.lengths) + members.positions
        read_shard = self._shard[self._read_member]
        slot_of_read = read_shard * shape.slots + _rank_in_group(read_shard)

        def spread(values: np.ndarray, at: np.ndarray, *sizes: int, padding: int = 0) -> np.ndarray:
            array = np.full((self._num_shards, *sizes, *values.shape[1:]), padding, values.dtype)
            array.reshape(-1, *values.shape[1:])[at] = values
            return array

        def in_rows(values: np.ndarray, dtype: type = np.int32, padding: int = 0) -> np.ndarray:
            return spread(values.astype(dtype, copy=False), places, shape.rows, shape.length, padding=padding)

        def in_slots(values: np.ndarray) -> np.ndarray:
            return spread(values, slot_of_read, shape.slots)

        batch = Batch(
            tokens=in_rows(members.tokens),
            types=in_rows(members.types),
            keys=in_rows(members.keys, np.uint32),
            positions=in_rows(members.positions),
            segments=in_rows(members.owners, padding=-1),
            slots=in_slots((start_in_shard[self._read_member] + reads.positions).astype(np.int32)),
            labels=in_slots(reads.labels),
            used=in_slots(np.ones(len(reads.labels), bool)),
        )
        return batch, slot_of_read


def _rank_in_group(groups: np.ndarray) -> np.ndarray:
    """For each item, the number of earlier items in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
