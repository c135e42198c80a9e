"""Pools the hidden states of a packed batch into one vector for each sentence.

The shape letters are defined in `layers`.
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
    """Turns hidden states into sentence embeddings.

    Attributes:
        modes: the pooling modes to apply (see `pool`). Their results are concatenated.
        skip: the number of tokens at the start of each sentence that are left out of the pooling.
        layers: functions that are applied in order to the concatenated vectors [M, …].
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
    """Pools the hidden states [T, H] over the sentence that contains each slot, and returns [M, H].

    The mode `mean_by_position` gives the n-th token the weight n. The mode `sum_over_root` divides the sum by the
    square root of the number of tokens. The first `skip` tokens of each sentence are left out.
    """
    inputs, positions = AttentionInputs.of(batch, causal=False), batch.positions.ravel()
    starts = jnp.arange(len(positions)) - positions  # [T] Where each token's sentence begins.
    is_pooled = positions >= skip
    if mode == "first":
        return hidden[starts[batch.slots] + skip]
    if mode == "last":
        lengths = (inputs.seen_until - inputs.seen_from).ravel()
        return hidden[(starts + lengths - 1)[batch.slots]]
    if mode == "max":
        lowest = jnp.finfo(hidden.dtype).min
        highest = jax.ops.segment_max(jnp.where(is_pooled[:, None], hidden, lowest), starts, len(starts))
        return jnp.where(batch.used[:, None], highest[starts[batch.slots]], 0)

    # Sum within each row by a small matrix product, which is deterministic on a GPU, unlike `segment_sum`. Every token
    # gets the sum over its sentence, and each slot then reads the result at its own token.
    token_weights = (is_pooled * (positions + 1.0 if mode == "mean_by_position" else 1.0)).reshape(
        batch.positions.shape
    )
    in_rows = hidden.reshape(*batch.positions.shape, -1)

    def pool_block(columns: Columns, _: jax.Array) -> jax.Array:
        weights = inputs.mask(columns) * token_weights[:, None, :]
        totals = jnp.maximum(weights.sum(axis=2, keepdims=True), 1)
        sums = products.einsum("rqk,rkh->rqh", weights, in_rows, "float32")
        return sums / (jnp.sqrt(totals) if mode == "sum_over_root" else totals)

    return in_blocks(pool_block, in_rows).reshape(hidden.shape)[batch.slots]
