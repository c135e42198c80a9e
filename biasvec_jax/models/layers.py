"""The parts of a transformer that works on packed rows.

Shape letters: R rows, L tokens a row, T = R × L, M slots, H hidden size, A attention heads, D size of a head.

Hidden states are [T, H], and only attention sees rows. With a third axis, XLA's CPU backend copies both factors of
each weight's gradient into another layout.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax import randomness
from biasvec_jax.data.packing import Batch
from biasvec_jax.models import positions, products
from biasvec_jax.models.config import Config
from biasvec_jax.settings import Precision


def _exact_gelu(x: jax.Array) -> jax.Array:
    # `jax.nn.gelu` goes through erfc, which XLA expands to several times the work of erf.
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


_tanh_gelu = functools.partial(nn.gelu, approximate=True)

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _exact_gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
    "tanh": jnp.tanh,
}


class Dropout(NamedTuple):
    """Dropout drawn from each token's own key, so that packing and sharding cannot change it."""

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

    def links(self, weights: jax.Array, rate: float) -> jax.Array:
        """Drops from attention weights [R, A, L, L]."""
        if self.keys is None or rate == 0:
            return weights
        keys = self.keys.reshape(len(weights), -1)
        queries = randomness.fold(keys[:, None, :, None], np.arange(weights.shape[1])[:, None, None])
        return _drop(weights, randomness.fold(queries, keys[:, None, None, :]), rate)


class Sight(NamedTuple):
    """What one layer's attention knows of where the tokens are."""

    mask: jax.Array  # [R, L, L] Whether a query sees a key.
    bias: jax.Array | None = None  # [R, A, L, L] Added to the logits.
    angles: jax.Array | None = None  # [R, L, D / 2] By which queries and keys are rotated.


def _drop(x: jax.Array, bits: jax.Array, rate: float) -> jax.Array:
    return jnp.where(randomness.chance(bits, rate), 0, x / (1 - rate))


def layer_norm(config: Config, name: str) -> nn.LayerNorm | nn.RMSNorm:
    if config.rms_norm:
        return nn.RMSNorm(config.norm_epsilon, name=name)
    return nn.LayerNorm(config.norm_epsilon, use_bias=config.has_bias("norm"), use_fast_variance=False, name=name)


class Dense(nn.Module):
    """`nn.Dense`, with a product of the given precision and a float32 result."""

    features: int
    precision: Precision = "float32"
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        product = products.einsum("ti,io->to", x, kernel, self.precision)
        return product + self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else product


class Embeddings(nn.Module):
    config: Config
    precision: Precision

    @nn.compact
    def __call__(self, batch: Batch, dropout: Dropout) -> jax.Array:
        c = self.config
        x = nn.Embed(c.vocab_size, c.embedding_size, name="word")(batch.tokens.ravel())
        if c.num_types:
            x += nn.Embed(c.num_types, c.embedding_size, name="type")(batch.types.ravel())
        if c.learned_positions:
            table = nn.Embed(c.num_positions, c.embedding_size, name="position")
            x += table(batch.positions.ravel() + c.first_position)
        if not c.pre_norm or c.first_norm_on_embeddings:
            x = layer_norm(c, "norm")(x)
        x = dropout.features(x, c.embedding_dropout)
        if c.project_embeddings:
            x = Dense(c.hidden_size, self.precision, name="projection")(x)
        return x


class Attention(nn.Module):
    config: Config
    precision: Precision

    @nn.compact
    def __call__(self, x: jax.Array, sight: Sight, dropout: Dropout, slots: jax.Array | None) -> jax.Array:
        c = self.config
        dense = functools.partial(Dense, precision=self.precision, use_bias=c.has_bias("qkv"))
        if c.fused_qkv:
            parts = jnp.split(dense(3 * c.hidden_size, name="qkv")(x), 3, axis=-1)
        else:
            heads = {"query": c.num_heads, "key": c.num_kv_heads, "value": c.num_kv_heads}
            parts = [dense(count * c.head_size, name=name)(x) for name, count in heads.items()]
        q, k, v = (part.reshape(*sight.mask.shape[:2], -1, c.head_size) for part in parts)
        if c.norm_queries_and_keys:
            q, k = layer_norm(c, "query_norm")(q), layer_norm(c, "key_norm")(k)
        if sight.angles is not None:
            q, k = positions.rotate(q, sight.angles), positions.rotate(k, sight.angles)
        if c.num_kv_heads < c.num_heads:
            k, v = (jnp.repeat(part, c.num_heads // c.num_kv_heads, axis=2) for part in (k, v))

        logits = products.einsum("rqad,rkad->raqk", q, k, self.precision) * q.shape[-1] ** -0.5
        if sight.bias is not None:
            logits += sight.bias
        weights = nn.softmax(jnp.where(sight.mask[:, None], logits, jnp.finfo(jnp.float32).min))
        weights = dropout.links(weights, c.attention_dropout)
        mixed = products.einsum("raqk,rkad->rqad", weights, v, self.precision).reshape(len(x), -1)
        output = dense(c.hidden_size, use_bias=c.has_bias("attention_output"), name="output")
        return output(mixed if slots is None else mixed[slots])


class Mlp(nn.Module):
    config: Config
    precision: Precision

    @nn.compact
    def __call__(self, x: jax.Array, dropout: Dropout) -> jax.Array:
        c, activate = self.config, ACTIVATIONS[self.config.activation]
        dense = functools.partial(Dense, precision=self.precision, use_bias=c.has_bias("mlp"))
        if c.gate == "separate":
            x = activate(dense(c.mlp_size, name="gate")(x)) * dense(c.mlp_size, name="up")(x)
        elif c.gate == "fused":
            x, gate = jnp.split(dense(2 * c.mlp_size, name="up")(x), 2, axis=-1)
            x = activate(x) * gate
        else:
            x = activate(dense(c.mlp_size, name="up")(x))
        return dense(c.hidden_size, name="down")(dropout.features(x, c.activation_dropout))


class Block(nn.Module):
    """One layer. Given `slots`, it computes only those tokens once attention has mixed them: [M, H]."""

    config: Config
    precision: Precision
    input_is_normed: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, sight: Sight, dropout: Dropout, slots: jax.Array | None) -> jax.Array:
        c = self.config

        norm = layer_norm(c, "attention_norm")
        attention = Attention(c, self.precision, name="attention")
        update = attention(norm(x) if c.pre_norm and not self.input_is_normed else x, sight, dropout.at("links"), slots)
        if slots is not None:
            x, dropout = x[slots], dropout.select(slots)
        x += dropout.at("attention").features(update, c.residual_dropout if c.attention_output_dropout else 0)
        x = x if c.pre_norm else norm(x)

        norm = layer_norm(c, "mlp_norm")
        update = Mlp(c, self.precision, name="mlp")(norm(x) if c.pre_norm else x, dropout.at("activation"))
        x += dropout.at("mlp").features(update, c.residual_dropout if c.mlp_dropout else 0)
        return x if c.pre_norm else norm(x)
