"""The random bits that each token keeps for a whole run. Its masks and its dropout are drawn from them."""

import dataclasses
import difflib

import numpy as np

from biasvec_jax.batching.packing import Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import randomness


def identify(sequences: Sequences, twins: Sequences | None = None) -> Sequences:
    """Keys each token by its sentence and position.

    With `twins`, a token takes the position of its counterpart in the twin sentence. Two runs with one seed
    then mask and drop the same words, even after a fill whose length differs.
    """
    if twins is not None and len(twins) != len(sequences):
        raise BiasVecError(f"There are {len(sequences)} texts and {len(twins)} twins. Each text needs one.")
    keys = np.empty(len(sequences.tokens), np.uint32)
    for first, piece in sequences.pieces():
        positions = piece.positions
        if twins is not None:
            pairs = zip(piece.tolist(), twins.take(first + np.arange(len(piece))).tolist(), strict=True)
            positions = np.concatenate([_aligned_positions(ours, theirs) for ours, theirs in pairs])
        start = sequences.starts[first]
        keys[start : start + len(positions)] = randomness.fold("token", first + piece.owners, positions)
    return dataclasses.replace(sequences, keys=keys)


def _aligned_positions(ours: tuple[int, ...], theirs: tuple[int, ...]) -> np.ndarray:
    positions = len(theirs) + np.arange(len(ours))  # Tokens with no counterpart keep a position of their own.
    for _, start, end, twin_start, twin_end in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        shared = min(end - start, twin_end - twin_start)
        positions[start : start + shared] = twin_start + np.arange(shared)
    return positions
