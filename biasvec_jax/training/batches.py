"""The batch of any step, as a pure function of the seed and the step."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from biasvec_jax import randomness, tuning
from biasvec_jax.data import packing
from biasvec_jax.data.packing import Batch, Reads, Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.training.problem import Problem

_PROBES = 32


class Batches:
    """Packs each step into [parts, devices, R, L], where R is a rung of a short ladder.

    The ladder is found from trial batches that do not depend on the seed, so the runs of a grid share their programs.
    All steps of a group are masked and laid out together, as NumPy's calls cost more than one step's data does.

    Attributes:
        at_once: the steps in a group, which is one dispatch.
    """

    def __init__(self, problem: Problem, num_devices: int) -> None:
        choices, recipe, sentences = tuning.current(), problem.recipe, problem.sentences
        self._problem, self._seed, self._size = problem, problem.seed, recipe.batch_size
        self._length = packing.row_length(sentences.lengths)
        self._slots_per_row = max(1, problem.objective.slots_per_row(problem.model, sentences, self._length))
        self._bits, self._num_devices = choices.shape_bits, num_devices

        trials = [self._trial(number) for number in range(_PROBES)]

        def usual_rows(parts: int) -> int:
            needs = [self._rows(self._lay_out(*trial, parts)) for trial in trials]
            return max(1, math.ceil(np.quantile(needs, choices.padded_share)))

        step_tokens = usual_rows(parts=1) * self._length
        self._parts = max(recipe.accumulate, math.ceil(step_tokens / (choices.part_tokens or step_tokens)))
        is_long = choices.unpadded_from is not None and problem.steps >= choices.unpadded_from
        self._least_rows = 1 if is_long else usual_rows(self._parts)
        self.at_once = int(np.clip(choices.tokens_at_once // step_tokens, 1, choices.steps_at_once))

    def examples(self, step: int) -> tuple[Sequences, Reads]:
        """One step's inputs and targets, unpacked."""
        return self._draw([self._indices(step)], self._keys([step]))[:2]

    def pack(self, steps: range) -> Batch:
        """Up to `at_once` steps, as [at_once, parts, devices, ...]. Empty ones fill the rest."""
        indices = [self._indices(step) for step in steps]
        indices += [indices[0][:0]] * (self.at_once - len(steps))
        keys = self._keys(range(steps.start, steps.start + self.at_once))
        layout = self._lay_out(*self._draw(indices, keys), self._parts)
        rows = packing.round_up(max(self._least_rows, self._rows(layout)), self._bits)
        batch, _ = layout.pack(packing.Shape(rows, self._length, rows * self._slots_per_row))
        leading = (self.at_once, self._parts, self._num_devices)
        return Batch(*(array.reshape(*leading, *array.shape[1:]) for array in batch))

    def _indices(self, step: int) -> np.ndarray:
        count = len(self._problem.sentences)
        epoch, within = divmod(step, math.ceil(count / self._size))
        return _order(self._seed, epoch, count)[within * self._size :][: self._size]

    def _keys(self, steps: Sequence[int]) -> np.ndarray:
        return randomness.fold("step", self._seed, np.array(steps))

    def _trial(self, number: int) -> tuple[Sequences, Reads, np.ndarray]:
        count = len(self._problem.sentences)
        indices = randomness.below(randomness.fold("probe", number, np.arange(min(self._size, count))), count)
        return self._draw([indices], randomness.fold("probe", np.array([number])))

    def _draw(self, indices: Sequence[np.ndarray], keys: np.ndarray) -> tuple[Sequences, Reads, np.ndarray]:
        """The examples of several steps, end to end, from each step's sentences and key. Also where each step ends."""
        sizes, joined = list(map(len, indices)), np.concatenate(indices)
        chosen = self._problem.sentences.take(joined)
        step_keys = np.repeat(np.repeat(keys, sizes), chosen.lengths)
        keyed = dataclasses.replace(chosen, keys=randomness.fold(step_keys, chosen.keys))
        inputs, reads = self._problem.objective.targets(self._problem.model, keyed, joined)
        if len(inputs) != len(chosen) or (inputs.lengths > chosen.lengths).any():
            raise BiasVecError("An objective's `targets` must give one input for each sentence, no longer than that.")
        return inputs, reads, np.cumsum(sizes)

    def _lay_out(self, sequences: Sequences, reads: Reads, ends: np.ndarray, parts: int) -> packing.Layout:
        # A sentence with no masked token adds nothing to the loss, so it gets no room.
        needed = np.flatnonzero(np.bincount(reads.sequences))
        shards = []
        for members in np.split(needed, np.searchsorted(needed, ends[:-1])):
            rows = packing.fill_rows(sequences.lengths, members, self._length)
            shards += packing.deal(rows, parts * self._num_devices)
        return packing.Layout(sequences, reads, shards)

    def _rows(self, layout: packing.Layout) -> int:
        return max(layout.most_rows, math.ceil(layout.most_reads / self._slots_per_row))


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return randomness.permutation(randomness.fold("order", seed, epoch), count)
