"""One encoder for BERT, ALBERT, RoBERTa and GPT-2, and the heads that go on it.

Shape letters are those of `layers`, with V the vocabulary and C the classes.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from biasvec_jax.data.packing import Batch
from biasvec_jax.models import layers, products
from biasvec_jax.models.config import Config
from biasvec_jax.settings import Precision

HiddenMap = Callable[[jax.Array], jax.Array]  # From [..., H] to [..., H].


class Encoder(nn.Module):
    """The last hidden state, after `hidden_map` if there is one.

    It is [M, H] at the batch's slots, or [T, H] with `everywhere`.
    """

    config: Config
    precision: Precision = "float32"

    @nn.compact
    def __call__(
        self, batch: Batch, hidden_map: HiddenMap | None = None, train: bool = False, everywhere: bool = False
    ) -> jax.Array:
        c = self.config
        dropout = layers.Dropout(batch.keys.ravel() if train else None)
        mask = batch.segments[:, :, None] == batch.segments[:, None, :]
        if c.causal:
            mask &= batch.positions[:, :, None] >= batch.positions[:, None, :]

        x = layers.Embeddings(c, self.precision, name="embeddings")(batch, dropout.at("embeddings"))
        blocks = {i: layers.Block(c, self.precision, name=f"layer_{i}") for i in sorted(set(c.blocks))}
        for depth, i in enumerate(c.blocks, start=1):
            narrow = depth == len(c.blocks) and not everywhere
            x = blocks[i](x, mask, dropout.at(depth), batch.slots if narrow else None)
        if c.pre_norm:
            x = layers.layer_norm(c, "norm")(x)
        return x if hidden_map is None else hidden_map(x)


class LanguageHead(nn.Module):
    """Logits over the vocabulary. The decoder is the table of word embeddings."""

    config: Config
    precision: Precision

    @nn.compact
    def __call__(self, x: jax.Array, words: jax.Array) -> jax.Array:
        c, bias = self.config, jnp.zeros(())
        if c.head_activation:
            x = layers.Dense(c.embedding_size, self.precision, name="transform")(x)
            x = layers.layer_norm(c, "norm")(layers.ACTIVATIONS[c.head_activation](x))
            bias = self.param("bias", nn.initializers.zeros, (c.vocab_size,))
        return products.einsum("me,ve->mv", x, words, self.precision) + bias


class LanguageModel(nn.Module):
    """Logits [M, V] at the batch's slots, and nowhere else."""

    config: Config
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, batch: Batch, hidden_map: HiddenMap | None = None, train: bool = False) -> jax.Array:
        encoder = Encoder(self.config, self.precision, name="encoder")
        x = encoder(batch, hidden_map, train)
        words = encoder.variables["params"]["embeddings"]["word"]["embedding"]
        return LanguageHead(self.config, self.precision, name="lm_head")(x, words)


class Classifier(nn.Module):
    """Logits [M, C], from one slot in each sentence: its first token, or a causal model's last."""

    config: Config
    num_classes: int
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, batch: Batch, hidden_map: HiddenMap | None = None, train: bool = False) -> jax.Array:
        c = self.config
        x = Encoder(c, self.precision, name="encoder")(batch, hidden_map, train)
        dropout = layers.Dropout(batch.keys.ravel() if train else None).select(batch.slots)
        if c.pooler:
            x = dropout.at("pooler").features(x, c.pooler_dropout)
            x = jnp.tanh(layers.Dense(c.hidden_size, name="pooler")(x))
        x = dropout.at("classifier").features(x, c.classifier_dropout)
        return layers.Dense(self.num_classes, use_bias=c.pooler, name="classifier")(x)
