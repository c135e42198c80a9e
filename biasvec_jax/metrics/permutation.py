"""The permutation test for a difference of sums, computed as a matrix product.

A *split* is one way to divide the targets into two sets of the original sizes. All splits form one 0/1 matrix, which is
shared by every cell (a model or a value of λ).

Shape letters: C cells, T targets, K chunks, S splits in a chunk. Call these functions under `jax.enable_x64`.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.runtime import randomness

MAX_SPLITS = 100_000

_BITS = (1 << np.arange(8)).astype(np.uint8)
_TIE = 1e-13  # Scores that differ by less than this are tied, however small their standard deviation is.


@functools.lru_cache(maxsize=64)
def splits(first: int, total: int, chunk: int) -> jax.Array:
    """Returns the splits of `total` targets into sets of `first` and `total - first`, as packed bits [K, T / 8, S].

    A bit is 1 if the split puts that target in the first set. Split 0 is the observed split. If there are more than
    `MAX_SPLITS` splits, a fixed random sample is used. Sampled splits are unpacked `chunk` at a time, which on a CPU
    keeps their sums in the cache.
    """
    observed = np.packbits(np.arange(total) < first, bitorder="little")
    if _is_exact(first, total):
        chosen = np.array(list(itertools.combinations(range(total), first)))
        members = np.zeros((total, len(chosen)), bool)
        np.put_along_axis(members, chosen.T, True, axis=0)
        return jnp.asarray(np.packbits(members, axis=0, bitorder="little")[None])
    keys, needed = randomness.fold("split", np.arange(MAX_SPLITS)), np.full(MAX_SPLITS, first, np.int32)
    packed = np.empty((len(observed), MAX_SPLITS), np.uint8)
    for byte in range(len(packed)):
        packed[byte], needed = _draw_byte(keys, needed, 8 * byte, total)
    packed[:, 0] = observed
    return jnp.asarray(packed.reshape(len(packed), -1, chunk).swapaxes(0, 1))


def tails(scores: jax.Array, first: int, splits: jax.Array) -> jax.Array:
    """Returns the upper-tail and lower-tail p-values [2, C] of `scores` [C, T].

    They are the fractions of splits whose sum over the first set is at least, and at most, the observed sum. The
    observed first set is the `first` leading columns of `scores`.
    """
    cells, total = scores.shape
    # For sampled splits, float32 halves the work. Its rounding turns about one split in 100,000 into a tie, which is
    # far below the sampling error.
    dtype = jnp.float64 if _is_exact(first, total) else jnp.float32
    centred = scores - scores.mean(axis=1, keepdims=True)
    observed = centred[:, :first].sum(axis=1, keepdims=True)  # [C, 1]
    tie = total * (_TIE + 4 * jnp.finfo(dtype).eps * scores.std(axis=1, keepdims=True))
    # The lower tail is the upper tail of the negated sums, so one comparison counts both.
    signs = np.array([1, -1], dtype)[:, None, None]
    bounds = (signs * observed - tie).astype(dtype)  # [2, C, 1]
    centred = jnp.pad(centred.astype(dtype), ((0, 0), (0, -total % 8)))

    def count(counts: jax.Array, packed: jax.Array) -> tuple[jax.Array, None]:
        members = jnp.where(packed[:, None] & _BITS[:, None], dtype(1), dtype(0)).reshape(centred.shape[1], -1)
        sums = jnp.matmul(centred, members, precision="highest")  # [C, S]
        return counts + (signs * sums >= bounds), None

    chunks, _, size = splits.shape
    counts, _ = jax.lax.scan(count, jnp.zeros((2, cells, size), jnp.int32), splits)
    return counts.sum(axis=-1, dtype=jnp.int64) / (chunks * size)


def _is_exact(first: int, total: int) -> bool:
    return math.comb(total, first) <= MAX_SPLITS


@jax.jit
def _draw_byte(keys: jax.Array, needed: jax.Array, start: int, total: int) -> tuple[jax.Array, jax.Array]:
    """Draws the next eight targets of every random split, and returns their bits and how many targets are still needed.

    This is selection sampling: each target is taken with probability (still needed / still left), so no sort is needed.
    """
    byte = jnp.zeros(len(keys), jnp.uint8)
    for offset, bit in enumerate(_BITS):
        target = start + offset
        taken = randomness.below(randomness.fold(keys, target), jnp.maximum(total - target, 0)) < needed
        byte, needed = byte | taken * bit, needed - taken
    return byte, needed
