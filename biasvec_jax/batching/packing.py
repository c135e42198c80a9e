"""Sequence packing: fits many short sentences into a few rows of fixed length.

A *read* is a token position at which the network's output is wanted, such as a masked token. A *slot* is the place of a
read in a packed batch. A *device batch* is the rows that one device computes in one forward pass.

Shape letters: N sentences, T tokens in total, Q reads, R rows, L tokens per row, M slots, B device batches.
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
# A corpus is processed this many sequences at a time, because the intermediate data is far larger than the result.
PIECE = 4096

Rows = Sequence[Sequence[int]]  # The indices of the sequences in each row.


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Token sequences of different lengths, concatenated into flat arrays."""

    tokens: np.ndarray  # [T]
    # [T] Token type ids, which are 1 in the second sentence of a pair. A causal model has no token types, and uses this
    # array for the structure of a prefix tree (see `trees`).
    types: np.ndarray
    keys: np.ndarray  # [T] Each token's random key, from which its masking and dropout are drawn.
    lengths: np.ndarray  # [N]

    @classmethod
    def of(cls, tokens: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None = None) -> Self:
        """Builds `Sequences` from lists of token ids. `types`, if given, has each token's type id."""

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
        """Concatenates one or more `Sequences`, in order."""

        def join(arrays: list[np.ndarray]) -> np.ndarray:
            if any(array.any() for array in arrays):
                return np.concatenate(arrays)
            return np.zeros(sum(map(len, arrays)), arrays[0].dtype)  # New zeros take no memory until they are written.

        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: join([getattr(piece, name) for piece in pieces]) for name in names})

    def pieces(self) -> Iterator[tuple[int, "Sequences"]]:
        """Yields chunks of up to `PIECE` sequences, as pairs of the chunk's first index and the chunk."""
        for first in range(0, len(self), PIECE):
            yield first, self.take(np.arange(first, min(first + PIECE, len(self))))

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """[N] The offset in `tokens` at which each sequence begins."""
        return np.cumsum(self.lengths) - self.lengths

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """[T] The index of the sequence that each token belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """[T] Each token's position within its sequence."""
        return np.arange(len(self.tokens)) - np.repeat(self.starts, self.lengths)

    def take(self, indices: np.ndarray) -> "Sequences":
        """Returns the sequences at `indices`, in that order. An index may be repeated."""
        lengths = self.lengths[indices]
        shift = self.starts[indices] - (np.cumsum(lengths) - lengths)
        at = np.arange(lengths.sum()) + np.repeat(shift, lengths)
        return Sequences(self.tokens[at], self.types[at], self.keys[at], lengths)

    def hide(self, chosen: np.ndarray, replacements: np.ndarray | int) -> "tuple[Sequences, Reads]":
        """Masks the `chosen` [T] tokens with `replacements`, and also returns reads labelled with the originals."""
        hidden = dataclasses.replace(self, tokens=np.where(chosen, replacements, self.tokens))
        return hidden, Reads(self.owners[chosen], self.positions[chosen], self.tokens[chosen])

    def tolist(self) -> list[tuple[int, ...]]:
        """Each sequence's token ids."""
        tokens = self.tokens.tolist()
        return [tuple(tokens[start : start + n]) for start, n in zip(self.starts, self.lengths, strict=True)]


class Reads(NamedTuple):
    """The token positions at which the network's output is wanted, each with a label.

    For example: the masked tokens, every token that has a next token to predict, or one token in each sentence.
    """

    sequences: np.ndarray  # [Q]
    positions: np.ndarray  # [Q]
    labels: np.ndarray  # [Q, ...] A token id, a class, a regression target, or whatever else the loss needs.

    @classmethod
    def one_each(cls, sequences: Sequences, last: bool, labels: np.ndarray | None = None) -> "Reads":
        """Returns one read for each sequence, at its first token or, with `last`, at its last token."""
        zeros = np.zeros_like(sequences.lengths)
        positions = sequences.lengths - 1 if last else zeros
        return cls(np.arange(len(sequences)), positions, zeros if labels is None else labels)

    @classmethod
    def next_tokens(cls, sequences: Sequences) -> "Reads":
        """Returns a read at every token except the last of each sequence, labelled with the next token."""
        (at,) = np.nonzero(sequences.positions > 0)
        return cls(sequences.owners[at], sequences.positions[at] - 1, sequences.tokens[at])


class Batch(NamedTuple):
    """The network's input on one device: packed rows of tokens, and the slots at which output is wanted.

    The slots index only this batch's own rows, so no device needs the rows of another device.
    """

    tokens: Any  # [R, L]
    types: Any  # [R, L]
    keys: Any  # [R, L]
    positions: Any  # [R, L] Each token's position, counted from 0 in each sentence.
    segments: Any  # [R, L] The id of the token's sentence, or -1 for padding. Attention stays within a segment.
    slots: Any  # [M] The index of each read in the flattened rows.
    labels: Any  # [M, ...]
    used: Any  # [M] False for padding slots.

    @classmethod
    def of_rows(cls, tokens: Any) -> "Batch":
        """Returns the batch in which each row of `tokens` [R, L] is one sequence, with a slot at its last token."""
        rows, length = tokens.shape
        zeros, positions = np.zeros(tokens.shape, np.int32), np.tile(np.arange(length, dtype=np.int32), (rows, 1))
        slots = np.arange(length - 1, rows * length, length, dtype=np.int32)
        return cls(tokens, zeros, zeros, positions, zeros, slots, np.zeros_like(slots), np.ones(rows, bool))


class Shape(NamedTuple):
    rows: int
    length: int
    slots: int


def row_length(lengths: np.ndarray) -> int:
    """Returns a row length that fits the longest sentence.

    Up to 512 tokens the length is a power of two, so that different data sets share compiled programs. Longer rows are
    rounded more finely, because their padding would cost more than another compilation.
    """
    longest = max(MIN_ROW_LENGTH, int(lengths.max()))
    return round_up(longest, significant_bits=1 if longest <= 512 else 3)


def round_up(size: int, significant_bits: int) -> int:
    """Rounds `size` up to a number with at most `significant_bits` significant binary digits.

    For example, 70 becomes 128 with one bit, and 80 with three. More bits waste less padding, but give more distinct
    shapes to compile.
    """
    unit = 1 << max(0, size.bit_length() - significant_bits)
    return max(1, -(-size // unit) * unit)


def fill_rows(lengths: np.ndarray, indices: np.ndarray, row_length: int) -> list[list[int]]:
    """Packs the sequences in `indices` into rows that are as full as a greedy search can make them.

    Each row repeatedly takes the longest remaining sequence that fits, but prefers a sequence that does not leave a gap
    too small for any other sequence.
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
    """Packs the sequences in `indices` into rows of several lengths. Yields (row length, rows), longest first.

    Attention is computed for every pair of tokens in a row, so a short sequence is slow in a long row. However, each
    row length needs its own compiled program. A short sequence therefore goes into a long row only to fill a gap, or if
    shorter rows would save at most `spare_pairs` token pairs in total.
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
    """Distributes rows round-robin over `count` device batches.

    The rows arrive sorted by the length of their sequences, so this gives each device a similar number of reads.
    """
    return [rows[first::count] for first in range(count)]


class Layout:
    """The location of every sequence and read, after packing sequences into rows and rows into device batches.

    Attributes:
        most_rows, most_reads: the largest number of rows, and of reads, in any device batch.
    """

    def __init__(self, sequences: Sequences, reads: Reads, device_rows: Sequence[Rows]) -> None:
        """`device_rows` has the rows of each device batch. They must include every sequence that has a read."""
        rows = list(itertools.chain.from_iterable(device_rows))
        rows_per_device, members_in_row = (np.fromiter(map(len, lists), np.int64) for lists in (device_rows, rows))
        members = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        self._members, self._reads, self._num_device_batches = sequences.take(members), reads, len(device_rows)

        # For each packed sequence ("member"): its device batch, its row in that batch, and its first column.
        device_of_row = np.repeat(np.arange(len(device_rows)), rows_per_device)
        row_of_member = np.repeat(np.arange(len(rows)), members_in_row)
        self._device = device_of_row[row_of_member]
        self._row = _rank_in_group(device_of_row)[row_of_member]
        self._column = self._members.starts - self._members.starts[np.searchsorted(row_of_member, row_of_member)]

        member_of_sequence = np.zeros(len(sequences), np.int64)
        member_of_sequence[members] = np.arange(len(members))
        self._read_member = member_of_sequence[reads.sequences]
        self.most_rows = int(rows_per_device.max())
        self.most_reads = int(np.bincount(self._device[self._read_member], minlength=1).max())

    def pack(self, shape: Shape) -> tuple[Batch, np.ndarray]:
        """Returns the device batches stacked along a leading axis B, and each read's index [Q] in the flat slots."""
        members, reads = self._members, self._reads
        start_on_device = self._row * shape.length + self._column
        start = self._device * shape.rows * shape.length + start_on_device
        places = np.repeat(start, members.lengths) + members.positions
        read_device = self._device[self._read_member]
        slot_of_read = read_device * shape.slots + _rank_in_group(read_device)

        def spread(values: np.ndarray, at: np.ndarray, *sizes: int, padding: int = 0) -> np.ndarray:
            array = np.full((self._num_device_batches, *sizes, *values.shape[1:]), padding, values.dtype)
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
            slots=in_slots((start_on_device[self._read_member] + reads.positions).astype(np.int32)),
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
