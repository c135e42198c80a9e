"""A fixed set of sequences, packed once, kept on the devices, and run under any number of weights."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from biasvec_jax import devices, progress, tuning
from biasvec_jax.data import packing
from biasvec_jax.data.packing import Batch, Reads, Sequences
from biasvec_jax.tensors import Params

Predict = Callable[..., jax.Array]  # From a network, any options, weights, a projection and a `Batch` to [M, ...].


class Packed:
    """Batches of one shape in which each distinct sequence, and each distinct read of it, comes once.

    Equal inputs therefore get bit-equal outputs, so that ties in a metric are true ties. Each batch has a shard for
    every device of this process.
    """

    def __init__(self, sequences: Sequences, reads: Reads, predict: Predict, network: Any, *options: Hashable) -> None:
        mesh, choices = devices.local_mesh(), tuning.current()
        whole, shared_out = PartitionSpec(), PartitionSpec(devices.AXIS)
        self._mesh = mesh
        self.program = devices.on_each_device(
            _on_shard,
            (predict, (network, *options)),
            mesh,
            in_specs=(whole, whole, shared_out),
            out_specs=whole,
            hints=() if network.precision == "bfloat16" else choices.float32_scoring_options,
        )

        reads, origin = _distinct(sequences, reads)
        length = packing.row_length(sequences.lengths)
        rows = packing.fill_rows(sequences.lengths, np.unique(reads.sequences), length)
        count = math.ceil(len(rows) / (mesh.size * max(1, choices.scoring_tokens // length)))
        layout = packing.Layout(sequences, reads, packing.deal(rows, count * mesh.size))
        shape = packing.Shape(layout.most_rows, length, packing.round_up(layout.most_reads, significant_bits=4))
        shards, slot_of = layout.pack(shape)
        batches = [Batch(*arrays) for arrays in zip(*(np.split(array, count) for array in shards), strict=True)]
        self.batches: list[Batch] = devices.place(batches, mesh, devices.AXIS)
        self._slot_of = jax.device_put(slot_of[origin].astype(np.int32))

    def __call__(self, params: Params, projection: Any) -> jax.Array:
        """One prediction for each of the original reads, on the first device."""
        params, projection = devices.place((params, projection), self._mesh)
        results: list[jax.Array] = []
        with progress.bar("Scoring", len(self.batches), unit="batch") as bar:
            for batch in self.batches:
                results.append(self.program(params, projection, batch).addressable_data(0))
                jax.block_until_ready(results[-2:-1])  # Run one batch ahead, so that Ctrl-C is prompt.
                bar.update()
        return _in_order(results, self._slot_of)


def _on_shard(predict: Predict, options: tuple[Any, ...], params: Params, projection: Any, batch: Batch) -> jax.Array:
    predictions = predict(*options, params, projection, Batch(*(array[0] for array in batch)))
    return jax.lax.all_gather(predictions, devices.AXIS, tiled=True)


@jax.jit
def _in_order(results: list[jax.Array], slot_of: jax.Array) -> jax.Array:
    return jnp.concatenate(results)[slot_of]


def _distinct(sequences: Sequences, reads: Reads) -> tuple[Reads, np.ndarray]:
    """Points reads at the first copy of their sequence, and drops repeats. Also maps old reads to new."""
    first: dict[bytes, int] = {}
    contents = np.split(np.stack([sequences.tokens, sequences.types], axis=1), sequences.starts[1:])
    twins = np.array([first.setdefault(content.tobytes(), at) for at, content in enumerate(contents)])
    table = np.stack([twins[reads.sequences], reads.positions, reads.labels], axis=1).astype(np.int32)
    table, origin = np.unique(table, axis=0, return_inverse=True)
    return Reads(*table.T), origin.reshape(-1)
