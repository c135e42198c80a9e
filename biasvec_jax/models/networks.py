"""The encoder that all model families share, and its language-model and classification heads.

The shape letters are defined in `layers`. In addition, V is the vocabulary size and C is the number of classes.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from biasvec_jax.batching.packing import Batch
from biasvec_jax.models import layers, pooling, positions, products
from biasvec_jax.models.attention import AttentionInputs
from biasvec_jax.models.cache import Cache, LayerCache
from biasvec_jax.models.config import Config
from biasvec_jax.models.dropout import Dropout
from biasvec_jax.models.layerwise import Layerwise
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.tensors import Params

HiddenMap = Callable[[jax.Array], jax.Array]  # From [..., H] to [..., H].


class Encoder(nn.Module):
    """Computes the last hidden state, and applies `hidden_map` to it if that is given.

    The result is [M, H] at the batch's slots, or [T, H] at every token if `everywhere` is set. Given a cache, each
    row of the batch continues the cache's row. The cache is returned too, with the batch's tokens added.
    """

    config: Config
    precision: Precision = "float32"
    layerwise: Layerwise | None = None

    @nn.compact
    def __call__(
        self,
        batch: Batch,
        hidden_map: HiddenMap | None = None,
        train: bool = False,
        everywhere: bool = False,
        cache: Cache | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        c = self.config
        dropout = Dropout(batch.keys.ravel() if train else None)
        shared = (
            AttentionInputs.continuing(cache, batch.tokens.shape[1]) if cache else AttentionInputs.of(batch, c.causal)
        )
        batch = batch._replace(positions=shared.positions)

        x = layers.Embeddings(c, self.precision, name="embeddings")(batch, dropout.at("embeddings"))
        blocks = {
            i: layers.Block(c, self.precision, i == 0 and c.first_norm_on_embeddings, name=f"layer_{i}")
            for i in sorted(set(c.blocks))
        }
        caches: list[Any] = list(cache.layers) if cache else [None] * len(c.blocks)
        for depth, (i, inputs) in enumerate(zip(c.blocks, self._for_each_layer(shared), strict=True), start=1):
            self.sow("intermediates", "layer_inputs", x)
            slots = batch.slots if depth == len(c.blocks) and not everywhere else None
            x, caches[depth - 1] = self._run(blocks[i], x, inputs, dropout.at(depth), slots, caches[depth - 1])
        if c.pre_norm:
            x = layers.layer_norm(c, "norm")(x)
        return x if hidden_map is None else hidden_map(x), cache and cache._replace(layers=tuple(caches))

    def _run(self, block: layers.Block, *inputs: Any) -> tuple[jax.Array, LayerCache | None]:
        if self.layerwise is None:
            return block(*inputs)
        detached, variables = block.clone(parent=None), self.variables["params"]

        def layer(weights: Params, *inputs: Any) -> Any:
            return detached.apply({"params": weights}, *inputs)

        return self.layerwise.run(layer, variables[str(block.name)], self.precision, *inputs)

    def _for_each_layer(self, shared: AttentionInputs) -> list[AttentionInputs]:
        """Returns each layer's attention inputs, with its sliding window, RoPE angles and relative positions."""
        c = self.config
        if c.relative_buckets:
            table = nn.Embed(c.relative_buckets, c.num_heads, name="relative_position")
            shared = shared._replace(relative_bias=jnp.asarray(table.embedding))
        if c.disentangled_buckets:
            table = nn.Embed(2 * c.disentangled_buckets.per_side, c.hidden_size, name="relative_embeddings")
            rows = positions.log_buckets(shared.positions.shape[1], c.disentangled_buckets)
            # Every layer projects these embeddings, and a row of 64 tokens reaches only 127 of DeBERTa-v3's 512.
            reached = layers.layer_norm(c, "relative_norm")(jnp.asarray(table.embedding)[rows[0] : rows[-1] + 1])
            shared = shared._replace(relative_embeddings=reached, relative_rows=jnp.asarray(rows - rows[0]))

        by_layer = []
        for layer in range(len(c.blocks)):
            own = shared._replace(window=c.windows[layer] if c.windows else None)
            if c.rope_bases:
                angles = positions.rotary_angles(shared.positions, c.head_size, c.rope_bases[layer], c.rope_scaling)
                own = own._replace(angles=angles / c.rope_factors[layer] if c.rope_factors else angles)
            by_layer.append(own)
        return by_layer


class LanguageHead(nn.Module):
    """Computes logits over the vocabulary, with the input embeddings or an untied output matrix of the same shape."""

    config: Config
    precision: Precision

    @nn.compact
    def __call__(self, x: jax.Array, words: jax.Array) -> jax.Array:
        c, bias = self.config, jnp.zeros(())
        if c.head_activation:
            x = layers.Dense(c.embedding_size, self.precision, c.has_bias("transform"), name="transform")(x)
            x = layers.layer_norm(c, "norm")(layers.ACTIVATIONS[c.head_activation](x))
            if c.has_bias("decoder"):
                bias = self.param("bias", nn.initializers.zeros, (c.vocab_size,))
        if not c.tied_decoder:
            words = nn.Embed(c.vocab_size, c.embedding_size, name="decoder").embedding
        return products.einsum("me,ve->mv", x, words, self.precision) + bias


class LanguageModel(nn.Module):
    """Computes the logits [M, V] at the batch's slots. This module's variables define the tree of a model's weights."""

    config: Config
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        encoder = Encoder(self.config, self.precision, name="encoder")
        x, _ = encoder(batch)
        words = encoder.variables["params"]["embeddings"]["word"]["embedding"]
        return LanguageHead(self.config, self.precision, name="lm_head")(x, words)


class Classifier(nn.Module):
    """Computes class logits [M, C] from one slot in each sentence: the first token, or the last in a causal model."""

    config: Config
    num_classes: int
    precision: Precision = "float32"
    layerwise: Layerwise | None = None

    @nn.compact
    def __call__(self, batch: Batch, hidden_map: HiddenMap | None = None, train: bool = False) -> jax.Array:
        c = self.config
        encoder = Encoder(c, self.precision, self.layerwise, name="encoder")
        x, _ = encoder(batch, hidden_map, train, everywhere=c.classify_mean)
        if c.classify_mean:
            x = pooling.pool(x, batch)
        dropout = Dropout(batch.keys.ravel() if train else None).select(batch.slots)
        if c.pooler:
            x = dropout.at("pooler").features(x, c.pooler_dropout)
            x = layers.Dense(c.hidden_size, use_bias=c.has_bias("transform"), name="pooler")(x)
            x = layers.ACTIVATIONS[c.pooler_activation](x)
        if c.pooler_is_transform:
            x = layers.layer_norm(c, "pooler_norm")(x)
        x = dropout.at("classifier").features(x, c.classifier_dropout)
        return layers.Dense(self.num_classes, use_bias=c.pooler, name="classifier")(x)
