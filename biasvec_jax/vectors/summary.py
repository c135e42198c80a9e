"""A small summary of a vector for reports, which can be kept after the vector itself is deleted."""

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.results.records import LeafNorm, VectorSummary
from biasvec_jax.results.scores import compact
from biasvec_jax.runtime import randomness
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import widened
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import filters

SKETCH_SIZE = 4096


def summarise(vector: Params) -> VectorSummary:
    """Computes the norm of each leaf, and a count sketch (a random projection) of the whole vector.

    The cosine of two sketches estimates the cosine of their vectors, with a standard error of about 0.016.
    """
    arrays, norms, sketch = tensors.flatten(vector), [], np.zeros(SKETCH_SIZE, np.float32)
    for leaf in filters.leaves(vector):
        key = randomness.fold(leaf.path)
        norm, buckets = jax.device_get(_norm_and_sketch(widened(arrays[leaf.path]), key))
        norms.append(LeafNorm(leaf.path, leaf.kind, leaf.layer, float(norm)))
        # Without the roll, all small leaves would fall into the same first buckets.
        sketch += np.roll(buckets, int(key % SKETCH_SIZE))
    return VectorSummary(norms, compact(sketch))


@jax.jit
def _norm_and_sketch(leaf: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    flat = leaf.reshape(-1)
    signed = jnp.where(randomness.chance(randomness.fold(key, jnp.arange(flat.size)), 0.5), flat, -flat)
    return jnp.linalg.norm(flat), jnp.pad(signed, (0, -flat.size % SKETCH_SIZE)).reshape(-1, SKETCH_SIZE).sum(axis=0)
