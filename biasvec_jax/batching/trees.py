"""Prefix trees: merges token sequences with a common prefix, so that a causal model computes the prefix only once.

A tree is stored as one sequence in depth-first order, so each token is followed by all its descendants. The `types`
array holds each token's *reach*: the number of tokens that attend to it, which are the token itself and its
descendants. A reach of 0 means that all later tokens attend to it, so an ordinary sequence is already a valid tree.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax.batching.packing import Sequences, row_length

Tokens = tuple[int, ...]


class Path(NamedTuple):
    """The location of one sequence: the index of its tree, and the index of each of its tokens within that tree."""

    tree: int
    places: Sequence[int]


@dataclasses.dataclass
class _Tree:
    tokens: list[int] = dataclasses.field(default_factory=list)
    reaches: list[int] = dataclasses.field(default_factory=list)


def join(sequences: Collection[Tokens], most_tokens: int) -> tuple[Sequences, dict[Tokens, Path]]:
    """Merges the sequences into prefix trees with one root each. Returns the trees and each sequence's `Path`.

    A tree has more than `most_tokens` tokens only if a single sequence is that long.

    A larger tree needs a longer row, in which attention costs more. A sequence is therefore added to a tree only if the
    tree then still fits the row length that the sequence would need alone. If the tree already holds at least half of
    the sequence's tokens, four times that length is allowed.
    """
    trees: list[_Tree] = []
    paths: dict[Tokens, Path] = {}
    previous: Tokens = ()
    # In sorted order, a sequence shares its longest prefix with the previous sequence.
    for tokens in sorted(set(sequences)):
        shared = _common_length(previous, tokens)
        room = row_length(np.array(len(tokens))) * (4 if 2 * shared >= len(tokens) else 1)
        if not shared or len(trees[-1].tokens) + len(tokens) - shared > min(room, most_tokens):
            trees.append(_Tree())
            shared = 0
        tree, new = trees[-1], tokens[shared:]
        earlier, end = paths[previous].places if shared else (), len(tree.tokens)
        for place in earlier[shared:]:  # No later token descends from these.
            tree.reaches[place] = end - place
        paths[tokens] = Path(len(trees) - 1, [*earlier[:shared], *range(end, end + len(new))])
        tree.tokens += new
        tree.reaches += [0] * len(new)
        previous = tokens
    return Sequences.of([tree.tokens for tree in trees], [tree.reaches for tree in trees]), paths


def _common_length(first: Tokens, second: Tokens) -> int:
    differing = (at for at, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differing, min(len(first), len(second)))
