"""Dropout that is drawn from a random key for each token, so that it does not depend on packing or sharding.

The shape letters are defined in `layers`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.runtime import randomness


class Dropout(NamedTuple):
    keys: jax.Array | None  # [T] A random key for each token. None turns dropout off.

    def at(self, site: int | str) -> "Dropout":
        """Returns an independent source of dropout for the place in the network that `site` names."""
        return self if self.keys is None else Dropout(randomness.fold(self.keys, site))

    def select(self, slots: jax.Array) -> "Dropout":
        return self if self.keys is None else Dropout(self.keys[slots])

    def features(self, x: jax.Array, rate: float) -> jax.Array:
        """Applies dropout to the features [T, H]."""
        if self.keys is None or rate == 0:
            return x
        return _drop(x, randomness.fold(self.keys[:, None], np.arange(x.shape[-1])), rate)

    def attention_weights(self, weights: jax.Array, queries: slice | jax.Array, rate: float) -> jax.Array:
        """Applies dropout to the attention weights [R, A, Q, L] of the tokens in the columns `queries`."""
        if self.keys is None or rate == 0:
            return weights
        keys = self.keys.reshape(len(weights), -1)
        by_head = randomness.fold(keys[:, queries][:, None, :, None], np.arange(weights.shape[1])[:, None, None])
        return _drop(weights, randomness.fold(by_head, keys[:, None, None, :]), rate)


def _drop(x: jax.Array, bits: jax.Array, rate: float) -> jax.Array:
    return jnp.where(randomness.chance(bits, rate), 0, x / (1 - rate))
