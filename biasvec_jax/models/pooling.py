"""One vector for each sentence of a packed batch, from the hidden states of all its tokens.

Shape letters are those of `layers`.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.tree_util import Partial

from biasvec_jax.batching.packing import Batch
from biasvec_jax.models import products
from biasvec_jax.models.attention import AttentionInputs, Columns, in_blocks

Mode = Literal["first", "last", "max", "mean", "mean_by_position", "sum_over_root"]


class Pooler(struct.PyTreeNode):
    """From hidden states to sentence embeddings.

    Attributes:
        modes: of `pool`. Their results are joined.
        skip: as for `pool`.
        layers: functions that the joined vectors [M, …] then go through.
    """

    modes: tuple[Mode, ...] = struct.field(pytree_node=False, default=("mean",))
    skip: int = struct.field(pytree_node=False, default=0)
    layers: tuple[Partial, ...] = ()

    def __call__(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        x = jnp.concatenate([pool(hidden, batch, mode, self.skip) for mode in self.modes], axis=1)
        for layer in self.layers:
            x = layer(x)
        return x


def pool(hidden: jax.Array, batch: Batch, mode: Mode = "mean", skip: int = 0) -> jax.Array:
    """Pools [T, H] over the sentence that each slot lies in: [M, H].

    Args:
        mode: `mean_by_position` weighs the n-th token by n, and `sum_over_root` divides by the root of their number.
        skip: how many tokens at the start of each sentence are left out.
    """
    inputs, positions = AttentionInputs.of(batch, causal=False), batch.positions.ravel()
    starts = jnp.arange(len(positions)) - positions  # [T] Where each token's sentence begins.
    counts = positions >= skip
    if mode == "first":
        return hidden[starts[batch.slots] + skip]
    if mode == "last":
        lengths = (inputs.seen_until - inputs.seen_from).ravel()
        return hidden[(starts + lengths - 1)[batch.slots]]
    if mode == "max":
        lowest = jnp.finfo(hidden.dtype).min
        highest = jax.ops.segment_max(jnp.where(counts[:, None], hidden, lowest), starts, len(starts))
        return jnp.where(batch.used[:, None], highest[starts[batch.slots]], 0)

    # Sums within a row are a small product, which unlike `segment_sum` gives the same bits each time on a GPU.
    # Each token gets its sentence's sum, and a slot takes its token's.
    token_weights = (counts * (positions + 1.0 if mode == "mean_by_position" else 1.0)).reshape(batch.positions.shape)
    in_rows = hidden.reshape(*batch.positions.shape, -1)

    def of_block(columns: Columns, _: jax.Array) -> jax.Array:
        weights = inputs.mask(columns) * token_weights[:, None, :]
        totals = jnp.maximum(weights.sum(axis=2, keepdims=True), 1)
        sums = products.einsum("rqk,rkh->rqh", weights, in_rows, "float32")
        return sums / (jnp.sqrt(totals) if mode == "sum_over_root" else totals)

    return in_blocks(of_block, in_rows).reshape(hidden.shape)[batch.slots]
