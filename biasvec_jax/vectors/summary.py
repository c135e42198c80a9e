"""What a report needs of a vector, small enough to keep when the vector is not."""

import jax
import jax.numpy as jnp

from biasvec_jax import randomness, tensors
from biasvec_jax.results.records import LeafNorm, VectorSummary
from biasvec_jax.results.scores import compact
from biasvec_jax.tensors import Params
from biasvec_jax.vectors import filters

SKETCH_SIZE = 4096


def summarise(vector: Params) -> VectorSummary:
    """Each leaf's norm, and a count sketch of the whole.

    The cosine of two sketches estimates that of their vectors, with a standard error of about 0.016.
    """
    norms, sketch = jax.device_get(_measure(vector))
    leaves = [LeafNorm(leaf.path, leaf.kind, leaf.layer, float(norms[leaf.path])) for leaf in filters.leaves(vector)]
    return VectorSummary(leaves, compact(sketch))


@jax.jit
def _measure(vector: Params) -> tuple[dict[str, jax.Array], jax.Array]:
    arrays, sketch = tensors.flatten(vector), jnp.zeros(SKETCH_SIZE)
    for leaf in filters.leaves(vector):
        flat = arrays[leaf.path].reshape(-1)
        signed = jnp.where(randomness.chance(randomness.fold(leaf.path, jnp.arange(flat.size)), 0.5), flat, -flat)
        buckets = jnp.pad(signed, (0, -flat.size % SKETCH_SIZE)).reshape(-1, SKETCH_SIZE).sum(axis=0)
        sketch += jnp.roll(buckets, int(randomness.fold(leaf.path) % SKETCH_SIZE))  # Small leaves would pile up.
    return {path: jnp.linalg.norm(array.reshape(-1)) for path, array in arrays.items()}, sketch
