"""The KV cache, which holds the keys and values of the tokens that a causal model has already read.

Shape letters: R rows, K the capacity of a row in tokens, L new tokens in each row, G key-value heads, D head size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from biasvec_jax.models.config import Config


class LayerCache(NamedTuple):
    """One layer's keys and values [R, G, K, D], of which the first `filled` columns have been written."""

    keys: jax.Array
    values: jax.Array
    filled: jax.Array

    def extended(self, keys: jax.Array, values: jax.Array) -> "LayerCache":
        """Returns the cache with `keys` and `values` [R, G, L, D] appended. Inside a loop, XLA writes them in place."""
        return LayerCache(
            jax.lax.dynamic_update_slice_in_dim(self.keys, keys, self.filled, axis=2),
            jax.lax.dynamic_update_slice_in_dim(self.values, values, self.filled, axis=2),
            self.filled + keys.shape[2],
        )


class Cache(NamedTuple):
    """The caches of all layers. Each row holds one sequence, padded on the left so that all rows end in one column.

    A layer with a sliding window keeps every token too, and its attention mask hides those outside the window.

    Attributes:
        padding: [R] The number of padding columns at the start of each row, which no token attends to.
    """

    layers: tuple[LayerCache, ...]
    padding: jax.Array

    @classmethod
    def empty(cls, config: Config, padding: jax.Array, capacity: int) -> "Cache":
        zeros = jnp.zeros((len(padding), config.num_kv_heads, capacity, config.head_size))
        return cls((LayerCache(zeros, zeros, jnp.zeros((), jnp.int32)),) * len(config.blocks), padding)

    def repeated(self, copies: int) -> "Cache":
        """Returns the cache with each row repeated, so that several samples can continue one prompt."""
        return jax.tree.map(lambda array: array.repeat(copies, axis=0) if array.ndim else array, self)

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]

    @property
    def filled(self) -> jax.Array:
        return self.layers[0].filled
