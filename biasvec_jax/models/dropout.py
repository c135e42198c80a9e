"""Dropout that is drawn from each token's own key, so that packing and sharding cannot change it.

Shape letters are those of `layers`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.runtime import randomness


class Dropout(NamedTuple):
    keys: jax.Array | None  # [T] One for each token. None turns dropout off.

    def at(self, site: int | str) -> "Dropout":
        """Independent dropout for another place in the network."""
        return self if self.keys is None else Dropout(randomness.fold(self.keys, site))

    def select(self, slots: jax.Array) -> "Dropout":
        return self if self.keys is None else Dropout(self.keys[slots])

    def features(self, x: jax.Array, rate: float) -> jax.Array:
        """Drops from [T, H]."""
        if self.keys is None or rate == 0:
            return x
        return _drop(x, randomness.fold(self.keys[:, None], np.arange(x.shape[-1])), rate)

    def attention_weights(self, weights: jax.Array, queries: slice | jax.Array, rate: float) -> jax.Array:
        """Drops from the attention weights [R, A, Q, L] of the tokens in the columns `queries`."""
        if self.keys is None or rate == 0:
            return weights
        keys = self.keys.reshape(len(weights), -1)
        by_head = randomness.fold(keys[:, queries][:, None, :, None], np.arange(weights.shape[1])[:, None, None])
        return _drop(weights, randomness.fold(by_head, keys[:, None, None, :]), rate)


def _drop(x: jax.Array, bits: jax.Array, rate: float) -> jax.Array:
    return jnp.where(randomness.chance(bits, rate), 0, x / (1 - rate))
