"""The training loop that every objective uses, run in parallel on all devices."""

import contextlib
import logging
import math
from collections.abc import Iterator

import numpy as np
from jax.sharding import Mesh

from biasvec_jax import tuning
from biasvec_jax.errors import Interrupted
from biasvec_jax.runtime import devices, signals
from biasvec_jax.settings import Recipe
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import low_rank
from biasvec_jax.training import step as step_lib
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.checkpoints import Checkpoints, Resume
from biasvec_jax.training.problem import Problem
from biasvec_jax.training.step_log import OnStep, StepLog

log = logging.getLogger(__name__)


def warn_of_long_warmup(recipe: Recipe, steps: int) -> None:
    if recipe.warmup_steps >= steps:
        log.warning(
            "The warm-up of %d steps outlasts the run of %d, so the learning rate peaks at %.2g, not %.2g.",
            *(recipe.warmup_steps, steps, recipe.peak_rate(steps), recipe.learning_rate),
        )


def fit(
    problem: Problem, params: Params, resume: Resume | None = None, on_step: OnStep | None = None
) -> tuple[Params, list[float | None]]:
    """Trains a copy of `params`. The objective also receives the original `params` as the frozen base.

    The last checkpoint is left on disk. The caller should clear it once the trained weights are saved.

    Returns:
        The trained weights and the loss of each step. With `lora_rank`, the weights are LoRA factors (see `low_rank`).
        A step's loss is None if its batch had no target.

    Raises:
        Diverged: a loss or gradient was not finite. No checkpoint is saved after that step.
        Interrupted: a stop signal arrived, and a checkpoint has been saved.
    """
    recipe, steps, mesh = problem.recipe, problem.steps, devices.data_mesh()
    if problem.optimizer is None:
        warn_of_long_warmup(recipe, steps)
    batches = Batches(problem, mesh.size)
    update = step_lib.updater(problem.objective, mesh, problem.optimizer, bool(recipe.lora_rank))
    forward, base = devices.place((problem.forward, params), mesh)
    factors = low_rank.initial_factors(params, recipe.lora_rank, problem.seed) if recipe.lora_rank else None
    state = step_lib.initial_state(factors or base, mesh, problem.optimizer)
    losses = devices.place(np.zeros(steps, np.float32), mesh)
    ahead = tuning.current().groups_ahead

    with contextlib.ExitStack() as stack:
        start, checkpoints = 0, None
        signals_seen = [0]
        if resume:
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(resume, devices.Poll(ahead))))
            start, (state, losses) = checkpoints.restore((state, losses))
            stack.enter_context(signals.handled_by(signals_seen.append))
        if start:
            log.info("Resuming at step %d of %d.", start, steps)
        step_log = stack.enter_context(contextlib.closing(StepLog(np.array(losses), start, ahead, on_step)))
        stop_poll = devices.Poll(ahead)

        # Dispatch is asynchronous, so the host packs the next group of steps while the device computes the current one.
        for group in _groups(start, steps, batches.at_once, resume.schedule.checkpoint_every if resume else None):
            packed, tokens = prepare(batches, group, recipe, steps, mesh)
            state, measured = update(state, packed, forward, base)
            step_log.add(measured, tokens)
            is_last = group.stop == steps
            if is_last:
                step_log.catch_up()  # Wait for the device now, so that a signal that arrives meanwhile is seen below.
            if checkpoints:
                (stop,) = devices.agree(signals_seen[-1]) if is_last else stop_poll.cast(signals_seen[-1])
                if stop or (not is_last and checkpoints.is_due(group.stop)):
                    checkpoints.save(group.stop, (state, devices.place(step_log.catch_up().copy(), mesh)))
                if stop:
                    raise Interrupted(stop)
        curve = [None if math.isnan(loss) else loss for loss in step_log.catch_up().tolist()]
    return devices.take_off_mesh(state.params, like=factors or params), curve


def prepare(batches: Batches, group: range, recipe: Recipe, steps: int, mesh: Mesh) -> tuple[step_lib.Steps, list[int]]:
    """Packs the steps in `group` and places them on the mesh. Also returns the number of tokens in each step.

    `steps` is the length of the whole run, which the learning-rate schedule needs.
    """
    packed, rates = batches.pack(group), np.zeros(batches.at_once, np.float32)
    rates[: len(group)] = [recipe.rate(step, steps) for step in group]
    tokens = (packed.segments[: len(group)] >= 0).reshape(len(group), -1).sum(axis=1).tolist()
    numbers = devices.place((rates, np.array(recipe.weight_decay, np.float32), np.array(len(group), np.int32)), mesh)
    return step_lib.Steps(devices.place(packed, mesh, *step_lib.BATCH_AXES), *numbers), tokens


def _groups(start: int, stop: int, size: int, checkpoint_every: int | None) -> Iterator[range]:
    """Yields the groups of steps that are dispatched together.

    Groups end at multiples of `size` and at checkpoints, so a resumed run has the same groups as an uninterrupted run.
    """
    while start < stop:
        end = min(stop, *(start - start % every + every for every in (size, checkpoint_every or size)))
        yield range(start, end)
        start = end
