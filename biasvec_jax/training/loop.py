"""The one training loop, sharded over all devices."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from biasvec_jax import devices, progress, signals, tuning
from biasvec_jax.errors import Diverged, Interrupted
from biasvec_jax.inference.predictors import ProjectionMatrix
from biasvec_jax.settings import Recipe
from biasvec_jax.tensors import Params
from biasvec_jax.training import step as step_lib
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.checkpoints import Checkpoints, Resume
from biasvec_jax.training.objectives import Objective

log = logging.getLogger(__name__)


def warn_of_long_warmup(recipe: Recipe, steps: int) -> None:
    if recipe.warmup_steps >= steps:
        log.warning(
            "The warm-up of %d steps outlasts the run of %d, so the learning rate peaks at %.2g, not %.2g.",
            *(recipe.warmup_steps, steps, recipe.peak_rate(steps), recipe.learning_rate),
        )


def fit(
    objective: Objective,
    params: Params,
    recipe: Recipe,
    seed: int,
    projection: ProjectionMatrix = None,
    resume: Resume | None = None,
) -> tuple[Params, list[float | None]]:
    """Trained weights, and each step's loss: None where a batch had no target.

    The last checkpoint stays, for the caller to clear once the weights are safe.

    Raises:
        Diverged: a loss or gradient was not finite. No checkpoint holds a state from after that.
        Interrupted: a stop signal came, and a checkpoint has been saved.
    """
    steps = recipe.steps(len(objective.sequences))
    warn_of_long_warmup(recipe, steps)
    mesh = devices.data_mesh()
    batches = Batches(objective, recipe, seed, mesh.size)
    update = step_lib.updater(objective.network, mesh)
    projection = devices.place(projection, mesh)
    state, losses = step_lib.initial_state(params, mesh), devices.place(np.zeros(steps, np.float32), mesh)
    ahead = tuning.current().groups_ahead

    with contextlib.ExitStack() as stack:
        start, checkpoints, stops = 0, None, [0]
        if resume:
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(resume, devices.Poll(ahead))))
            start, (state, losses) = checkpoints.restore((state, losses))
            stack.enter_context(signals.handled_by(stops.append))
        if start:
            log.info("Resuming at step %d of %d.", start, steps)
        curve = stack.enter_context(contextlib.closing(_Curve(np.array(losses), start, ahead)))
        stop_poll = devices.Poll(ahead)

        # Dispatch does not wait, so the host packs the next group while the device works on this one.
        for group in _groups(start, steps, batches.at_once, resume.schedule.checkpoint_every if resume else None):
            packed, tokens = prepare(batches, group, recipe, steps, mesh)
            state, group_losses = update(state, packed, projection)
            curve.add(group_losses, tokens)
            if is_last := group.stop == steps:
                curve.settle()  # A signal that comes while the device catches up must not be lost.
            if checkpoints:
                (stop,) = devices.agree(stops[-1]) if is_last else stop_poll.cast(stops[-1])
                if stop or (not is_last and checkpoints.is_due(group.stop)):
                    checkpoints.save(group.stop, (state, devices.place(curve.settle().copy(), mesh)))
                if stop:
                    raise Interrupted(stop)
        values = curve.settle().tolist()
    return devices.take_off_mesh(state.params, like=params), [None if math.isnan(value) else value for value in values]


def prepare(batches: Batches, group: range, recipe: Recipe, steps: int, mesh: Mesh) -> tuple[step_lib.Steps, list[int]]:
    """A group out of a run of `steps`, on the mesh, and the number of tokens in each of its steps."""
    packed, rates = batches.pack(group), np.zeros(batches.at_once, np.float32)
    rates[: len(group)] = [recipe.rate(step, steps) for step in group]
    tokens = (packed.segments[: len(group)] >= 0).reshape(len(group), -1).sum(axis=1).tolist()
    numbers = devices.place((rates, np.array(recipe.weight_decay, np.float32), np.array(len(group), np.int32)), mesh)
    return step_lib.Steps(devices.place(packed, mesh, *step_lib.BATCH_AXES), *numbers), tokens


def _groups(start: int, stop: int, size: int, checkpoint_every: int | None) -> Iterator[range]:
    """They end at multiples of `size` and at checkpoints, so a resumed run has the groups that it would have had."""
    while start < stop:
        end = min(stop, *(start - start % every + every for every in (size, checkpoint_every or size)))
        yield range(start, end)
        start = end


class _Curve:
    """Collects losses a few steps late, so that the device never waits, and shows the progress."""

    def __init__(self, losses: np.ndarray, start: int, ahead: int) -> None:
        self._losses, self._step, self._ahead = losses, start, ahead
        self._pending: collections.deque[tuple[jax.Array, list[int]]] = collections.deque()
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)
        self._bar = progress.bar("Training", len(losses), initial=start, unit="step")

    def add(self, losses: jax.Array, tokens: list[int]) -> None:
        self._pending.append((losses, tokens))
        self.settle(leave=self._ahead)

    def settle(self, leave: int = 0) -> np.ndarray:
        while len(self._pending) > leave:
            losses, tokens = self._pending.popleft()
            for value, count in zip(np.asarray(losses).tolist(), tokens, strict=False):
                if not math.isfinite(value):
                    raise Diverged(
                        f"The loss or its gradient is not finite at step {self._step + 1}. Lower the learning rate."
                    )
                self._losses[self._step] = value if count else np.nan
                self._step += 1
            self._recent.append((time.monotonic(), sum(tokens)))
            times, counts = zip(*self._recent, strict=True)
            speed = sum(counts[1:]) / max(times[-1] - times[0], 1e-9)
            self._bar.set_postfix_str(f"loss {value:.3f}, {speed:,.0f} tokens/s", refresh=False)
            self._bar.update(len(tokens))
        return self._losses

    def close(self) -> None:
        self._bar.close()
