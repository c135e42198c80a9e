"""Builds the training batch of any step, as a pure function of the seed and the step number."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax import tuning
from biasvec_jax.batching import packing
from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import randomness
from biasvec_jax.training.problem import Problem

_NUM_TRIAL_BATCHES = 32


class _Plan(NamedTuple):
    """The sizes for packing steps into rows of one length.

    Attributes:
        tokens: the number of tokens, including padding, that a typical step has on each device.
        parts: the number of micro-batches in a step, for gradient accumulation.
        least_rows: a micro-batch with fewer rows is padded to this number.
        usual_slots: a smaller number of slots than the rows allow, which a micro-batch gets if its reads fit.
    """

    length: int
    slots_per_row: int
    tokens: int = 0
    parts: int = 1
    least_rows: int = 1
    usual_slots: int = 0

    def rows_for(self, layout: packing.Layout) -> int:
        return max(self.least_rows, layout.most_rows, math.ceil(layout.most_reads / self.slots_per_row))


class Batches:
    """Packs each step into arrays [parts, devices, R rows, L tokens], where the parts are the micro-batches.

    R and L are rounded up to a few sizes, which limits compilation. The sizes are estimated from trial batches that do
    not depend on the seed, so the runs of a grid share their compiled programs. All steps of a group are masked and
    packed together, because NumPy's overhead per call exceeds the work for a single step.

    Attributes:
        at_once: the number of steps in a group. A group is run by one call of the compiled program.
    """

    def __init__(self, problem: Problem, num_devices: int) -> None:
        self._problem, self._seed, self._size = problem, problem.seed, problem.recipe.batch_size
        self._tuning, self._num_devices = tuning.current(), num_devices
        # A group of short sentences gets shorter rows than the corpus's longest text needs.
        lengths = problem.sentences.lengths
        self._plans = [self._plan(packing.row_length(lengths))]
        while len(short := lengths[lengths <= self._plans[-1].length // 4]) and self._plans[-1].length >= 256:
            self._plans.append(self._plan(packing.row_length(short)))
        most_steps = self._tuning.tokens_at_once // self._plans[0].tokens
        self.at_once = int(np.clip(most_steps, 1, self._tuning.steps_at_once))

    def examples(self, step: int) -> tuple[Sequences, Reads]:
        """Returns one step's inputs and targets, before packing."""
        return self._draw([self._indices(step)], self._keys([step]))[:2]

    def pack(self, steps: range) -> Batch:
        """Packs up to `at_once` steps into arrays [at_once, parts, devices, ...], padded with empty steps."""
        indices = [self._indices(step) for step in steps]
        indices += [indices[0][:0]] * (self.at_once - len(steps))
        keys = self._keys(range(steps.start, steps.start + self.at_once))
        inputs, reads, ends = self._draw(indices, keys)
        plan = next(plan for plan in reversed(self._plans) if plan.length >= inputs.lengths.max())
        layout = self._lay_out(inputs, reads, ends, plan)
        rows = packing.round_up(plan.rows_for(layout), self._tuning.shape_bits)
        slots = rows * plan.slots_per_row
        # A smaller saving would not repay compiling another program.
        if layout.most_reads <= plan.usual_slots <= 0.85 * slots:
            slots = plan.usual_slots
        batch, _ = layout.pack(packing.Shape(rows, plan.length, slots))
        leading = (self.at_once, plan.parts, self._num_devices)
        return Batch(*(array.reshape(*leading, *array.shape[1:]) for array in batch))

    def _plan(self, length: int) -> _Plan:
        """Estimates the batch sizes for rows of this length, from trial batches of the sentences that fit such rows."""
        problem, device_tuning = self._problem, self._tuning
        plan = _Plan(length, max(1, problem.objective.slots_per_row(problem.model, problem.sentences, length)))
        fitting = np.flatnonzero(problem.sentences.lengths <= length)
        trials = [self._trial(number, fitting) for number in range(_NUM_TRIAL_BATCHES)]

        def usual_rows_and_most_reads(plan: _Plan) -> tuple[int, int]:
            layouts = [self._lay_out(*trial, plan) for trial in trials]
            rows = np.quantile(list(map(plan.rows_for, layouts)), device_tuning.padded_share)
            return math.ceil(rows), max(layout.most_reads for layout in layouts)

        rows, _ = usual_rows_and_most_reads(plan)
        small_parts = min(rows, math.ceil(rows * length / (device_tuning.part_tokens or rows * length)))
        plan = plan._replace(tokens=rows * length, parts=max(problem.recipe.accumulate, small_parts))
        rows, reads = usual_rows_and_most_reads(plan)
        is_long = device_tuning.unpadded_from is not None and problem.steps >= device_tuning.unpadded_from
        # Add a margin: a run has many more batches than there are trials, so its fullest batch will have more reads.
        usual_slots = packing.round_up(reads + math.ceil(3 * math.sqrt(reads)), significant_bits=4)
        return plan._replace(least_rows=1 if is_long else rows, usual_slots=usual_slots)

    def _indices(self, step: int) -> np.ndarray:
        count = len(self._problem.sentences)
        epoch, within = divmod(step, math.ceil(count / self._size))
        return _order(self._seed, epoch, count)[within * self._size :][: self._size]

    def _keys(self, steps: Sequence[int]) -> np.ndarray:
        return randomness.fold("step", self._seed, np.array(steps))

    def _trial(self, number: int, candidates: np.ndarray) -> tuple[Sequences, Reads, np.ndarray]:
        count = len(candidates)
        indices = randomness.below(randomness.fold("probe", number, np.arange(min(self._size, count))), count)
        return self._draw([candidates[indices]], randomness.fold("probe", np.array([number])))

    def _draw(self, indices: Sequence[np.ndarray], keys: np.ndarray) -> tuple[Sequences, Reads, np.ndarray]:
        """Returns the concatenated inputs and reads of several steps, and the sentence index at which each step ends.

        `indices` has the sentences of each step, and `keys` has each step's random key.
        """
        sizes, joined = list(map(len, indices)), np.concatenate(indices)
        chosen = self._problem.sentences.take(joined)
        step_keys = np.repeat(np.repeat(keys, sizes), chosen.lengths)
        keyed = dataclasses.replace(chosen, keys=randomness.fold(step_keys, chosen.keys))
        inputs, reads = self._problem.objective.targets(self._problem.model, keyed, joined)
        if len(inputs) != len(chosen) or (inputs.lengths > chosen.lengths).any():
            raise BiasVecError(
                "An objective's `targets` must return one input for each sentence, and no input may be longer than "
                "its sentence."
            )
        return inputs, reads, np.cumsum(sizes)

    def _lay_out(self, sequences: Sequences, reads: Reads, ends: np.ndarray, plan: _Plan) -> packing.Layout:
        # A sentence with no reads, such as one with no masked token, adds nothing to the loss, so it is not packed.
        needed = np.flatnonzero(np.bincount(reads.sequences))
        device_rows = []
        for members in np.split(needed, np.searchsorted(needed, ends[:-1])):
            rows = packing.fill_rows(sequences.lengths, members, plan.length)
            device_rows += packing.deal(rows, plan.parts * self._num_devices)
        return packing.Layout(sequences, reads, device_rows)


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return randomness.permutation(randomness.fold("order", seed, epoch), count)
