"""Transformer layers that operate on packed rows, each of which holds several sentences.

Shape letters: R rows, L tokens per row, T = R × L, M slots (the positions at which output is wanted), H hidden size, A
attention heads, D head size.

Hidden states are flattened to [T, H], and only attention reshapes them into rows. With a third axis, XLA's CPU backend
would copy both operands of each weight gradient's matrix product into another memory layout.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from biasvec_jax.batching.packing import Batch
from biasvec_jax.models import positions, products
from biasvec_jax.models.attention import AttentionInputs, Disentangled, attend
from biasvec_jax.models.cache import LayerCache
from biasvec_jax.models.config import Config
from biasvec_jax.models.dropout import Dropout
from biasvec_jax.settings.choices import Precision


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


class AdaptedKernel(NamedTuple):
    """A LoRA-adapted weight matrix `base + down @ up`, which `Dense` applies without materialising the sum."""

    base: jax.Array
    down: jax.Array
    up: jax.Array


class ZeroCentredRMSNorm(nn.Module):
    """Gemma's RMSNorm, which multiplies by 1 + `scale`."""

    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, (x.shape[-1],))
        return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon) * (1 + scale)


def layer_norm(config: Config, name: str) -> Callable[[jax.Array], jax.Array]:
    if config.zero_centred_norms:
        return ZeroCentredRMSNorm(config.norm_epsilon, name=name)
    if config.rms_norm:
        return nn.RMSNorm(config.norm_epsilon, name=name)
    return nn.LayerNorm(config.norm_epsilon, use_bias=config.has_bias("norm"), use_fast_variance=False, name=name)


class Dense(nn.Module):
    """Like `nn.Dense`, but the matrix product has the given precision, and the result is float32."""

    features: int
    precision: Precision = "float32"
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        multiply = functools.partial(products.einsum, "ti,io->to", precision=self.precision)
        adapted: AdaptedKernel | jax.Array | None = self.get_variable("params", "kernel")
        if isinstance(adapted, AdaptedKernel):
            product = multiply(x, adapted.base) + multiply(multiply(x, adapted.down), adapted.up)
        else:
            product = multiply(x, self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features)))
        return product + self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else product


class Embeddings(nn.Module):
    config: Config
    precision: Precision

    @nn.compact
    def __call__(self, batch: Batch, dropout: Dropout) -> jax.Array:
        c = self.config
        x = nn.Embed(c.vocab_size, c.embedding_size, name="word")(batch.tokens.ravel())
        if c.scale_embeddings:
            x *= c.embedding_size**0.5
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
    """Self-attention. Given a cache, it also attends to the tokens in it, and returns it with the new tokens added."""

    config: Config
    precision: Precision

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: AttentionInputs, dropout: Dropout, slots: jax.Array | None, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        c = self.config
        dense = functools.partial(Dense, precision=self.precision, use_bias=c.has_bias("qkv"))
        if c.fused_qkv:
            parts = jnp.split(dense(3 * c.hidden_size, name="qkv")(x), 3, axis=-1)
        else:
            heads = {"query": c.num_heads, "key": c.num_kv_heads, "value": c.num_kv_heads}
            projections = [dense(count * c.head_size, name=name) for name, count in heads.items()]
            parts = [project(x) for project in projections]
        q, k, v = (part.reshape(*inputs.positions.shape, -1, c.head_size) for part in parts)
        if c.norm_queries_and_keys:
            q, k = layer_norm(c, "query_norm")(q), layer_norm(c, "key_norm")(k)
        if c.attention_scale:  # `attend` divides by √D.
            q *= c.attention_scale * c.head_size**0.5
        if inputs.angles is not None:
            q, k = positions.rotate(q, inputs.angles), positions.rotate(k, inputs.angles)
        disentangled = None
        if inputs.relative_embeddings is not None and inputs.relative_rows is not None:
            # transformers applies dropout to these embeddings, with one mask for a whole batch. That is left out here,
            # where all dropout is drawn for a token, so that it does not depend on packing or sharding.
            position_q, position_k = (
                project(inputs.relative_embeddings).reshape(-1, c.num_heads, c.head_size) for project in projections[:2]
            )
            disentangled = Disentangled.of(position_q, position_k, k, inputs.relative_rows, self.precision)
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if cache is not None:
            cache = cache.extended(k, v)
            k, v = cache.keys, cache.values
        mixed = attend(q, k, v, inputs, dropout, c.attention_dropout, self.precision, disentangled).reshape(len(x), -1)
        output = dense(c.hidden_size, use_bias=c.has_bias("attention_output"), name="output")
        return output(mixed if slots is None else mixed[slots]), cache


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
    """One transformer layer. It returns its output, and its cache as `Attention` does.

    If `slots` is given, everything after attention is computed only at those positions, and the result is [M, H].
    """

    config: Config
    precision: Precision
    input_is_normed: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: AttentionInputs, dropout: Dropout, slots: jax.Array | None, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        c = self.config

        norm = layer_norm(c, "attention_norm")
        attention = Attention(c, self.precision, name="attention")
        normed = norm(x) if c.pre_norm and not self.input_is_normed else x
        update, cache = attention(normed, inputs, dropout.at("links"), slots, cache)
        update = layer_norm(c, "attention_output_norm")(update) if c.norm_updates else update
        if slots is not None:
            x, dropout = x[slots], dropout.select(slots)
        x += dropout.at("attention").features(update, c.residual_dropout if c.attention_output_dropout else 0)
        x = x if c.pre_norm else norm(x)

        norm = layer_norm(c, "mlp_norm")
        update = Mlp(c, self.precision, name="mlp")(norm(x) if c.pre_norm else x, dropout.at("activation"))
        update = layer_norm(c, "mlp_output_norm")(update) if c.norm_updates else update
        x += dropout.at("mlp").features(update, c.residual_dropout if c.mlp_dropout else 0)
        return x if c.pre_norm else norm(x), cache
