"""Ways in which attention learns of positions. In a packed row, they count from 0 in each sentence.

Shape letters are those of `layers`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.models.config import RopeScaling

# transformers uses 16 buckets in each direction, whatever the size of the table. The first 8 hold one distance each,
# and from there on each is √2 times as far as the one before. These are the least distances of all but the first.
_BUCKET_STARTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91])
RELATIVE_BUCKETS = 2 * (len(_BUCKET_STARTS) + 1)


def buckets(offsets: jax.Array) -> jax.Array:
    """Each offset's row in a table of relative positions. Keys after the query have the second half."""
    by_distance = (jnp.abs(offsets)[..., None] >= _BUCKET_STARTS).sum(axis=-1)
    return by_distance + (offsets > 0) * (RELATIVE_BUCKETS // 2)


def rotary_angles(positions: jax.Array, head_size: int, base: float, scaling: RopeScaling | None) -> jax.Array:
    """RoPE's angles [R, L, D / 2]: the position times base^(−2i / D)."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    if scaling:
        turns = scaling.trained_length * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low) / (scaling.high - scaling.low), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    return positions[..., None] * frequencies.astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns [R, L, A, D] by `angles`. Each feature of the first half is paired with its like in the second."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
