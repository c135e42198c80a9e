"""Chooses the next token from a model's logits. Shape letters: R rows, V vocabulary size."""

import dataclasses

import jax
import jax.numpy as jnp

from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import randomness
from biasvec_jax.settings.checks import require_at_least


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws a token for each row. The three settings apply in this order, as they do in transformers.

    A token is drawn by adding Gumbel noise to the logits and taking the largest. The noise is a hash of the row's key
    and the token, so two models that are given the same key choose the same token unless their logits differ enough.

    Attributes:
        temperature: divides the logits. 0 always chooses the likeliest token.
        top_k: keeps only this many of the likeliest tokens. None keeps all.
        top_p: keeps the smallest set of the likeliest tokens whose probabilities add up to this.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(0, temperature=self.temperature)
        require_at_least(1, top_k=self.top_k)
        if not 0 < self.top_p <= 1:
            raise BiasVecError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def __call__(self, logits: jax.Array, keys: jax.Array) -> jax.Array:
        """Returns the tokens [R], given the logits [R, V] and uint32 random keys [R]."""
        if self.temperature == 0:
            return logits.argmax(axis=1)
        candidates = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape)
        if self.top_k:
            logits, candidates = jax.lax.top_k(logits, min(self.top_k, logits.shape[1]))
        logits /= self.temperature
        if self.top_p < 1:
            logits = jnp.where(_in_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        uniform = ((randomness.fold(keys[:, None], candidates) >> 9) + 0.5) / 2**23
        chosen = jnp.argmax(logits - jnp.log(-jnp.log(uniform)), axis=1, keepdims=True)
        return jnp.take_along_axis(candidates, chosen, axis=1)[:, 0]


GREEDY = Sampler()


def _in_nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """Marks the likeliest tokens that together reach `mass`, without sorting the vocabulary.

    Positive floats are ordered like their bits, so the threshold is found exactly, one bit at a time from the highest.
    """
    bits = probabilities.view(jnp.int32)

    def try_bit(threshold: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        kept = jnp.where(bits >= threshold | bit, probabilities, 0).sum(axis=1, keepdims=True)
        return jnp.where(kept >= mass, threshold | bit, threshold), None

    threshold, _ = jax.lax.scan(try_bit, jnp.zeros_like(bits[:, :1]), 1 << jnp.arange(29, -1, -1))
    return bits >= threshold
