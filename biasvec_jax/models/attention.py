"""Dot-product attention over packed rows, in memory that grows with a row's length and not with its square.

Shape letters are those of `layers`, with Q the queries of a block and G the key-value heads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from biasvec_jax.batching.packing import Batch
from biasvec_jax.models import positions, products
from biasvec_jax.models.dropout import Dropout
from biasvec_jax.settings.choices import Precision

LONGEST_WHOLE_ROW = 512
QUERIES_AT_ONCE = 128  # In a longer row.

Columns = slice | jax.Array  # The index of some columns of every row.


class AttentionInputs(NamedTuple):
    """Where the tokens are, as one layer's attention needs to know it. It holds nothing for a pair of tokens.

    Attributes:
        seen_from, seen_until: [R, L] The queries that attend to a token are those in this range of columns.
        positions: [R, L] From 0 in each sentence.
        window: if set, a query also attends no further than this many positions to either side.
        relative_bias: [buckets, A] Added to the logits, by the distance between a query and a key.
        angles: [R, L, D / 2] By which queries and keys are rotated.
    """

    seen_from: jax.Array
    seen_until: jax.Array
    positions: jax.Array
    window: int | None = None
    relative_bias: jax.Array | None = None
    angles: jax.Array | None = None

    @classmethod
    def of(cls, batch: Batch, causal: bool) -> "AttentionInputs":
        """A token is seen by its whole sentence, or in a causal model by itself and those after it.

        A causal model's sequence may be a tree (see `data.trees`). A token is then seen by its descendants alone, and
        its position is the number of its ancestors.
        """
        segments = jnp.asarray(batch.segments)
        columns = jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)

        def same_sentence(queries: Columns) -> jax.Array:
            return segments[:, queries][:, :, None] == segments[:, None]

        starts = in_blocks(lambda queries, _: same_sentence(queries).argmax(axis=2), segments)
        ends = starts + in_blocks(lambda queries, _: same_sentence(queries).sum(axis=2), segments)
        if not causal:
            return cls(starts, ends, batch.positions)
        inputs = cls(columns, jnp.where(batch.types > 0, columns + batch.types, ends), batch.positions)
        ancestors = in_blocks(lambda queries, _: inputs.mask(queries).sum(axis=2) - 1, segments)
        return inputs._replace(positions=jnp.where(segments >= 0, ancestors, 0))

    def mask(self, queries: Columns) -> jax.Array:
        """[R, Q, L] Whether each of these queries attends to each key."""
        columns = jnp.arange(self.positions.shape[1])[queries][:, None]
        mask = (self.seen_from[:, None] <= columns) & (columns < self.seen_until[:, None])
        if self.window is None:
            return mask
        return mask & (jnp.abs(self.positions[:, None] - self.positions[:, queries][:, :, None]) <= self.window)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    inputs: AttentionInputs,
    dropout: Dropout,
    dropout_rate: float,
    precision: Precision,
) -> jax.Array:
    """Returns softmax(qkᵀ / √D) v as [R, L, A, D], from queries [R, L, A, D], and keys and values [R, L, G, D]."""
    (rows, length, heads, size), groups = q.shape, k.shape[2]

    def of_block(queries: Columns, q: jax.Array) -> jax.Array:
        # Heads that share their keys and values act as one head with more queries, so that neither is copied.
        grouped = jnp.moveaxis(q.reshape(rows, -1, groups, heads // groups, size), 3, 1).reshape(rows, -1, groups, size)
        by_group = products.einsum("rqgd,rkgd->rgqk", grouped, k, precision) * size**-0.5
        logits = by_group.reshape(rows, heads, -1, length)
        if inputs.relative_bias is not None:
            offsets = jnp.arange(length) - jnp.arange(length)[queries][:, None]
            logits += inputs.relative_bias[positions.buckets(offsets)].transpose(2, 0, 1)
        weights = nn.softmax(jnp.where(inputs.mask(queries)[:, None], logits, jnp.finfo(jnp.float32).min))
        weights = dropout.attention_weights(weights, queries, dropout_rate)
        mixed = products.einsum("rgqk,rkgd->rqgd", weights.reshape(by_group.shape), v, precision)
        return jnp.moveaxis(mixed.reshape(rows, heads // groups, -1, groups, size), 1, 3).reshape(q.shape)

    return in_blocks(of_block, q)


def in_blocks(function: Callable[[Columns, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Returns `function(columns, x[:, columns])` for all columns of `x` [R, L, …], which must have that shape too.

    A long row is taken a block of columns at a time, and a gradient computes each block again.
    """
    rows, length, *others = x.shape
    if length <= LONGEST_WHOLE_ROW:
        return function(slice(None), x)
    size = math.gcd(length, QUERIES_AT_ONCE)
    blocks = jnp.arange(length).reshape(-1, size), x.reshape(rows, -1, size, *others).swapaxes(0, 1)
    results = jax.lax.map(jax.checkpoint(lambda block: function(*block), prevent_cse=False), blocks)
    return results.swapaxes(0, 1).reshape(x.shape)
