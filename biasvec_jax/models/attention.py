"""Dot-product attention over packed rows. For long rows, memory grows linearly with the length, not quadratically.

The shape letters are defined in `layers`. In addition, Q is the number of queries in a block, K the number of keys in a
row, G the number of key-value heads, and B the number of relative position buckets. Without a cache, K equals L.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from biasvec_jax.batching.packing import Batch
from biasvec_jax.models import positions, products
from biasvec_jax.models.cache import Cache
from biasvec_jax.models.dropout import Dropout
from biasvec_jax.settings.choices import Precision

LONGEST_WHOLE_ROW = 512
QUERIES_AT_ONCE = 128  # The block size for rows longer than `LONGEST_WHOLE_ROW`.

Columns = slice | jax.Array  # An index that selects the same columns from every row.


class AttentionInputs(NamedTuple):
    """The attention mask and position information that one layer needs for a batch of packed rows.

    The mask is stored as a range of columns for each token, so no field has an entry for every pair of tokens.

    Attributes:
        seen_from, seen_until: [R, K] A key is attended to by the queries in columns `seen_from` to `seen_until - 1`.
        positions: [R, L] Each query's position, counted from 0 in each sentence.
        key_positions: [R, K] The same for each key.
        window: for sliding-window attention, the largest distance between a query and a key, in either direction.
        relative_bias: [buckets, A] A bias that is added to the attention logits, by the offset from query to key.
        angles: [R, L, D / 2] The RoPE angles by which queries and keys are rotated.
        relative_embeddings: [B, H] For disentangled attention, an embedding of each bucket that fits in a row.
        relative_rows: [2L − 1] The row of `relative_embeddings` for each query − key offset, from 1 − L to L − 1.
    """

    seen_from: jax.Array
    seen_until: jax.Array
    positions: jax.Array
    key_positions: jax.Array
    window: int | None = None
    relative_bias: jax.Array | None = None
    angles: jax.Array | None = None
    relative_embeddings: jax.Array | None = None
    relative_rows: jax.Array | None = None

    @classmethod
    def of(cls, batch: Batch, causal: bool) -> "AttentionInputs":
        """Builds the attention inputs for a packed batch, so that attention never crosses a sentence boundary.

        In a bidirectional model, a token is attended to by its whole sentence. In a causal model, it is attended to by
        itself and the later tokens of its sentence.

        A causal model's sequence may also be a prefix tree (see `batching.trees`). A token is then attended to only by
        itself and its descendants, and its position is the number of its ancestors.
        """
        segments = jnp.asarray(batch.segments)
        columns = jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)

        def same_sentence(queries: Columns) -> jax.Array:
            return segments[:, queries][:, :, None] == segments[:, None]

        starts = in_blocks(lambda queries, _: same_sentence(queries).argmax(axis=2), segments)
        ends = starts + in_blocks(lambda queries, _: same_sentence(queries).sum(axis=2), segments)
        if not causal:
            return cls(starts, ends, batch.positions, batch.positions)
        inputs = cls(columns, jnp.where(batch.types > 0, columns + batch.types, ends), batch.positions, batch.positions)
        ancestors = in_blocks(lambda queries, _: inputs.mask(queries).sum(axis=2) - 1, segments)
        depths = jnp.where(segments >= 0, ancestors, 0)
        return inputs._replace(positions=depths, key_positions=depths)

    @classmethod
    def continuing(cls, cache: Cache, length: int) -> "AttentionInputs":
        """Builds the causal attention inputs for `length` more tokens in each row of a cache."""
        keys = jnp.arange(cache.capacity)
        key_positions = keys - cache.padding[:, None]
        seen_from = jnp.broadcast_to(keys - cache.filled, key_positions.shape)
        positions = jnp.maximum(cache.filled + jnp.arange(length) - cache.padding[:, None], 0)
        return cls(seen_from, jnp.where(key_positions >= 0, length, -cache.capacity), positions, key_positions)

    def mask(self, queries: Columns) -> jax.Array:
        """Returns the attention mask [R, Q, K], which is True where one of these queries attends to a key."""
        columns = jnp.arange(self.positions.shape[1])[queries][:, None]
        mask = (self.seen_from[:, None] <= columns) & (columns < self.seen_until[:, None])
        if self.window is None:
            return mask
        return mask & (jnp.abs(self.key_positions[:, None] - self.positions[:, queries][:, :, None]) <= self.window)


class Disentangled(NamedTuple):
    """The two position terms that DeBERTa adds to each product of a query and a key (He et al. 2021).

    Attributes:
        position_keys: [B, A, D] The relative embeddings under the layer's key projection.
        position_to_content: [R, A, B, L] Each key times the relative embeddings under the query projection.
        rows: [2L − 1] The bucket of each query − key offset.
    """

    position_keys: jax.Array
    position_to_content: jax.Array
    rows: jax.Array

    @classmethod
    def of(
        cls, position_queries: jax.Array, position_keys: jax.Array, k: jax.Array, rows: jax.Array, precision: Precision
    ) -> "Disentangled":
        return cls(position_keys, products.einsum("bad,rkad->rabk", position_queries, k, precision), rows)

    def logits(self, queries: Columns, q: jax.Array, precision: Precision) -> jax.Array:
        """Returns the sum of both terms [R, A, Q, L], unscaled, for the queries `q` [R, Q, A, D] in these columns."""
        columns = jnp.arange(self.position_to_content.shape[3])
        # Within a sentence, the offset between two columns is the offset between their positions.
        offsets = columns[queries][:, None] - columns
        buckets = jnp.take(self.rows, offsets + len(columns) - 1, mode="clip")[None, None]
        content_to_position = products.einsum("rqad,bad->raqb", q, self.position_keys, precision)
        pick = functools.partial(jnp.take_along_axis, indices=buckets, mode="promise_in_bounds")
        return pick(content_to_position, axis=3) + pick(self.position_to_content, axis=2)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    inputs: AttentionInputs,
    dropout: Dropout,
    dropout_rate: float,
    precision: Precision,
    disentangled: Disentangled | None = None,
) -> jax.Array:
    """Returns softmax(qkᵀ / √D) v as [R, L, A, D], from queries [R, L, A, D], and keys and values [R, G, K, D].

    With `disentangled`, a logit is the sum of three products, and is divided by √(3D).
    """
    (rows, _, heads, size), (groups, length) = q.shape, k.shape[1:3]

    def attend_block(queries: Columns, q: jax.Array) -> jax.Array:
        # Grouped-query attention: treat the heads that share keys and values as one head with more queries, so that the
        # keys and values are not copied.
        grouped = jnp.moveaxis(q.reshape(rows, -1, groups, heads // groups, size), 3, 1).reshape(rows, -1, groups, size)
        by_group = products.einsum("rqgd,rgkd->rgqk", grouped, k, precision) * size**-0.5
        logits = by_group.reshape(rows, heads, -1, length)
        if disentangled is not None:
            logits = (logits + disentangled.logits(queries, q, precision) * size**-0.5) * 3**-0.5
        if inputs.relative_bias is not None:
            offsets = jnp.arange(length) - jnp.arange(length)[queries][:, None]
            logits += inputs.relative_bias[positions.buckets(offsets)].transpose(2, 0, 1)
        weights = nn.softmax(jnp.where(inputs.mask(queries)[:, None], logits, jnp.finfo(jnp.float32).min))
        weights = dropout.attention_weights(weights, queries, dropout_rate)
        mixed = products.einsum("rgqk,rgkd->rqgd", weights.reshape(by_group.shape), v, precision)
        return jnp.moveaxis(mixed.reshape(rows, heads // groups, -1, groups, size), 1, 3).reshape(q.shape)

    return in_blocks(attend_block, q)


def in_blocks(function: Callable[[Columns, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Returns `function(columns, x[:, columns])` over all columns of `x` [R, L, …]. The result must be shaped like `x`.

    A long row is processed one block of columns at a time, and each block is rematerialised in the backward pass.
    """
    rows, length, *others = x.shape
    if length <= LONGEST_WHOLE_ROW:
        return function(slice(None), x)
    size = math.gcd(length, QUERIES_AT_ONCE)
    blocks = jnp.arange(length).reshape(-1, size), x.reshape(rows, -1, size, *others).swapaxes(0, 1)
    results = jax.lax.map(jax.checkpoint(lambda block: function(*block), prevent_cse=False), blocks)
    return results.swapaxes(0, 1).reshape(x.shape)
