"""Gives each token of a corpus a random key for the whole run, from which its masking and dropout are drawn."""

import dataclasses
import difflib

import numpy as np

from biasvec_jax.batching.packing import Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import randomness


def identify(sequences: Sequences, twins: Sequences | None = None) -> Sequences:
    """Gives each token a random key that is a hash of its sentence's index and its position.

    `twins` has a paired sentence for each sequence, such as its counterfactual. A token is then keyed by the position
    of the aligned token in the paired sentence. Two runs with the same seed therefore mask and drop the same words,
    even after a substituted phrase with a different number of tokens.
    """
    if twins is not None and len(twins) != len(sequences):
        raise BiasVecError(
            f"There are {len(sequences)} texts but {len(twins)} paired texts. Each text needs exactly one paired text."
        )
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
    # Unaligned tokens get positions that the paired sentence does not use.
    positions = len(theirs) + np.arange(len(ours))
    for _, start, end, twin_start, twin_end in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        shared = min(end - start, twin_end - twin_start)
        positions[start : start + shared] = twin_start + np.arange(shared)
    return positions
