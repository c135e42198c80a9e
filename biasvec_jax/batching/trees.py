"""Token sequences that begin alike, joined so that a causal model computes what they share only once.

A tree is stored as one sequence, depth first, so each token is followed by all its descendants. Its `types` hold each
token's *reach*: how many tokens see it, which are itself and those descendants. A reach of 0 stands for all that
follow, so a plain sequence is a tree as it is.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax.batching.packing import Sequences, row_length

Tokens = tuple[int, ...]


class Path(NamedTuple):
    """Where one sequence lies: its tree, and the place of each of its tokens there."""

    tree: int
    places: Sequence[int]


@dataclasses.dataclass
class _Tree:
    tokens: list[int] = dataclasses.field(default_factory=list)
    reaches: list[int] = dataclasses.field(default_factory=list)


def join(sequences: Collection[Tokens], most_tokens: int) -> tuple[Sequences, dict[Tokens, Path]]:
    """Makes trees of one root each. One grows beyond `most_tokens` only if a single sequence is that long.

    A tree needs a row of its own length, in which attention costs more. So a sequence joins one only if that still
    fits the row which it would have needed alone, or four such rows if the tree already holds half of its tokens.
    """
    trees: list[_Tree] = []
    paths: dict[Tokens, Path] = {}
    previous: Tokens = ()
    for tokens in sorted(set(sequences)):  # In this order, each shares the most with the one before.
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
    differing = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))
