"""Relative position buckets and rotary embeddings (RoPE). In a packed row, positions restart at 0 in each sentence.

The shape letters are defined in `layers`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.models.config import LogBuckets, RopeScaling

# transformers uses 16 buckets in each direction, whatever the size of the table. The first 8 buckets hold one distance
# each, and after that each bucket starts √2 times as far away as the previous bucket. This array has the smallest
# distance in every bucket except the first.
_BUCKET_STARTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91])
RELATIVE_BUCKETS = 2 * (len(_BUCKET_STARTS) + 1)


def buckets(offsets: jax.Array) -> jax.Array:
    """Returns each offset's row in the relative position table. Keys after the query use the table's second half."""
    by_distance = (jnp.abs(offsets)[..., None] >= _BUCKET_STARTS).sum(axis=-1)
    return by_distance + (offsets > 0) * (RELATIVE_BUCKETS // 2)


def log_buckets(length: int, scale: LogBuckets) -> np.ndarray:
    """Returns the row [2L − 1] of DeBERTa's relative embeddings for each query − key offset, from 1 − L to L − 1."""
    offsets, exact = np.arange(1 - length, length), scale.per_side // 2
    # This is float32 as in transformers, because rounding decides the bucket of a distance at a bucket's edge.
    ratios = np.maximum(np.abs(offsets), exact).astype(np.float32) / exact
    widening = np.ceil(np.log(ratios) / np.log(np.float32((scale.max_distance - 1) / exact)) * (exact - 1))
    signed = np.where(np.abs(offsets) <= exact, offsets, np.sign(offsets) * (exact + widening))
    return np.clip(signed + scale.per_side, 0, 2 * scale.per_side - 1).astype(np.int32)


def rotary_angles(positions: jax.Array, head_size: int, base: float, scaling: RopeScaling | None) -> jax.Array:
    """RoPE's angles [R, L, D / 2]: the position times base^(−2i / D)."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    if scaling:
        turns = scaling.trained_length * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low) / (scaling.high - scaling.low), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    return positions[..., None] * frequencies.astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Applies RoPE to `x` [R, L, A, D]. Feature i is paired with feature i + D / 2, and each pair is rotated."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
