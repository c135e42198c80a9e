"""Counter-based random numbers that are identical in NumPy and JAX.

Each draw is a hash of what it is for, such as the seed, the step, the sentence and the token. A draw therefore does not
depend on how sentences are packed, on the number of devices or on a library's version, as a `jax.random` draw with a
batch's shape would. The hash uses the constants of Chris Wellons's `lowbias32`.
"""

import zlib
from typing import Any

import numpy as np

Bits = Any  # A uint32 array of NumPy or of JAX.
Word = Bits | int | str


def fold(key: Word, *words: Word) -> Bits:
    """Hashes `key` with each of `words` in turn, and returns uniform uint32 bits. Arrays are broadcast together."""
    bits = _as_bits(key)
    with np.errstate(over="ignore"):
        for word in words:
            bits = _mix(bits + _mix(_as_bits(word) + np.uint32(0x9E3779B9)))
    return bits


def chance(bits: Bits, probability: float) -> Bits:
    """Turns random bits into booleans that are True with the given probability."""
    return (bits >> 8) < np.uint32(round(probability * 2**24))


def below(bits: Bits, bound: Word) -> Any:
    """Turns random bits into uniform int32 values in [0, bound). JAX arrays need `jax.enable_x64`."""
    return ((bits.astype(np.uint64) * _as_bits(bound)) >> np.uint64(32)).astype(np.int32)


def permutation(key: Word, size: int) -> np.ndarray:
    return np.argsort(fold(key, np.arange(size)), kind="stable")


def _as_bits(word: Word) -> Bits:
    if isinstance(word, str):
        return np.uint32(zlib.crc32(word.encode()))
    return np.uint32(word) if isinstance(word, int) else word.astype(np.uint32)


def _mix(x: Bits) -> Bits:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
