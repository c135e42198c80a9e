"""The random bits that each token keeps for a whole run. Its masks and its dropout are drawn from them."""

import dataclasses
import difflib

import numpy as np

from biasvec_jax import randomness
from biasvec_jax.data.packing import Sequences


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
