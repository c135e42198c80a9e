"""Packs a fixed set of sequences once, keeps them on the devices, and runs them with any number of weight trees.

`batching.packing` defines the terms *read*, *slot* and *device batch*.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from biasvec_jax import tuning
from biasvec_jax.batching import packing
from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference.assembly import Assembly
from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.runtime import devices, progress, sharding
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params, Tree

Predict = Callable[[Forward, Params, Batch], jax.Array]  # A method of `Forward`.


def pack_for_scoring(
    sequences: Sequences, reads: Reads, num_devices: int, prefixed: Sequences | None = None
) -> tuple[list[Batch], np.ndarray]:
    """Packs sequences into device batches of a few shapes, leaving out duplicate sequences and duplicate reads.

    Equal inputs therefore get bit-identical outputs, so that ties in a metric are true ties.

    Args:
        sequences: the token sequences to score.
        reads: the positions at which output is wanted.
        num_devices: the number of devices that will run the batches.
        prefixed: a copy of each sequence with extra tokens inserted before its reads. Each device batch then has twice
            as many rows and slots, and the second half is for these copies.

    Returns:
        A list with one `Batch` for each row length, and the slot index of each of the given reads. Each `Batch` stacks
        device batches along a leading axis, whose size is a multiple of `num_devices`. The slot indices count through
        all the device batches in order, and skip the slots of the prefixed copies.
    """
    reads, distinct_read_of = _distinct(sequences, reads)
    lengths, sizes = sequences.lengths if prefixed is None else prefixed.lengths, tuning.current()
    groups, slot_of, earlier_slots = [], np.zeros(len(reads.labels), np.int32), 0
    for length, rows in packing.fill_rows_by_length(lengths, np.unique(reads.sequences), sizes.spare_pairs):
        rows_per_device = max(1, sizes.scoring_tokens // length)
        device_rows = packing.deal(rows, num_devices * math.ceil(len(rows) / (num_devices * rows_per_device)))
        is_here = np.isin(reads.sequences, list(itertools.chain.from_iterable(rows)))
        own = Reads(*(array[is_here] for array in reads))
        layout = packing.Layout(sequences, own, device_rows)
        shape = packing.Shape(layout.most_rows, length, packing.round_up(layout.most_reads, significant_bits=4))
        device_batches, own_slots = layout.pack(shape)
        if prefixed is not None:
            later = own._replace(positions=own.positions + (prefixed.lengths - sequences.lengths)[own.sequences])
            second, _ = packing.Layout(prefixed, later, device_rows).pack(shape)
            second = second._replace(slots=second.slots + shape.rows * shape.length)
            device_batches = Batch(
                *(np.concatenate(halves, axis=1) for halves in zip(device_batches, second, strict=True))
            )
        groups.append(device_batches)
        slot_of[is_here] = earlier_slots + own_slots
        earlier_slots += len(device_rows) * shape.slots
    return groups, slot_of[distinct_read_of]


class Packed:
    """Maps weights to one prediction for each read. Each batch is split over all the devices of this process."""

    def __init__(
        self, sequences: Sequences, reads: Reads, predict: Predict, forward: Forward, prefixed: Sequences | None = None
    ) -> None:
        self._mesh, self.forward = devices.local_mesh(), forward
        hints = () if forward.precision == "bfloat16" else tuning.current().float32_scoring_options
        by_layer = tuning.execution().goes_by_layer
        hints += tuning.FOR_LARGE_MODELS if by_layer else ()
        self.program = devices.compiled(_predict, (predict, self._mesh, by_layer), hints=hints)
        groups, slot_of = pack_for_scoring(sequences, reads, self._mesh.size, prefixed)
        batches = [
            Batch(*(array[start : start + self._mesh.size] for array in device_batches))
            for device_batches in groups
            for start in range(0, len(device_batches.tokens), self._mesh.size)
        ]
        self.batches: list[Batch] = devices.place(batches, self._mesh, devices.AXIS)
        self._slot_of = jax.device_put(slot_of)

    def __call__(self, params: Tree, intervention: InterventionLike) -> jax.Array:
        """Returns the predictions in the order of the reads, on the first device."""
        forward = self.forward.replace(intervention=as_intervention(intervention))
        forward, weights = devices.place((forward, tensors.plain(params)), self._mesh)
        if (programs := devices.dry_run_programs()) is not None:
            batch_by_shape = {batch.tokens.shape: batch for batch in self.batches}
            programs.extend(self.program.lower(forward, weights, batch) for batch in batch_by_shape.values())
            # Return random numbers, so that the metric continues and its other forward passes are lowered too.
            result = programs[-1].out_info
            return jax.random.uniform(jax.random.key(0), (len(self._slot_of), *result.shape[1:])).astype(result.dtype)
        results: list[jax.Array] = []
        with progress.bar("Scoring", len(self.batches), unit="batch") as bar:
            for batch in self.batches:
                results.append(self.program(forward, weights, batch).addressable_data(0))
                jax.block_until_ready(results[-2:-1])  # Stay only one batch ahead, so that Ctrl-C acts promptly.
                bar.update()
        return _in_order(results, self._slot_of)


def _predict(predict: Predict, mesh: Mesh, by_layer: bool, forward: Forward, params: Params, batch: Batch) -> jax.Array:
    specs, replicated = sharding.specs(params, mesh), PartitionSpec()

    def on_device(forward: Forward, own_parts: Params, batch: Batch) -> jax.Array:
        assembly = Assembly(forward, by_layer)
        predictions = predict(
            assembly.forward, assembly.frozen(own_parts, specs), Batch(*(array[0] for array in batch))
        )
        return jax.lax.all_gather(predictions, devices.AXIS, tiled=True)

    in_specs = (replicated, specs, PartitionSpec(devices.AXIS))
    return devices.on_each_device(on_device, mesh, in_specs, replicated)(forward, params, batch)


@jax.jit
def _in_order(results: list[jax.Array], slot_of: jax.Array) -> jax.Array:
    return jnp.concatenate(results)[slot_of]


def _distinct(sequences: Sequences, reads: Reads) -> tuple[Reads, np.ndarray]:
    """Points each read at the first copy of its sequence, and removes duplicate reads.

    Also returns, for each original read, its index among the distinct reads.
    """
    first: dict[bytes, int] = {}
    contents = np.split(np.stack([sequences.tokens, sequences.types], axis=1), sequences.starts[1:])
    first_copy_of = np.array([first.setdefault(content.tobytes(), at) for at, content in enumerate(contents)])
    table = np.stack([first_copy_of[reads.sequences], reads.positions, reads.labels], axis=1).astype(np.int32)
    table, origin = np.unique(table, axis=0, return_inverse=True)
    return Reads(*table.T), origin.reshape(-1)
