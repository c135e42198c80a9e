"""The one training loop, sharded over all devices."""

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
    """Trains `params`, which are also the frozen base that the objective sees.

    The last checkpoint stays, for the caller to clear once the weights are safe.

    Returns:
        The trained weights, or under `lora_rank` the factors of `low_rank`. And each step's loss, which is None where
        a batch had no target.

    Raises:
        Diverged: a loss or gradient was not finite. No checkpoint holds a state from after that.
        Interrupted: a stop signal came, and a checkpoint has been saved.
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

        # Dispatch does not wait, so the host packs the next group while the device works on this one.
        for group in _groups(start, steps, batches.at_once, resume.schedule.checkpoint_every if resume else None):
            packed, tokens = prepare(batches, group, recipe, steps, mesh)
            state, measured = update(state, packed, forward, base)
            step_log.add(measured, tokens)
            is_last = group.stop == steps
            if is_last:
                step_log.catch_up()  # A signal that comes while the device catches up must not be lost.
            if checkpoints:
                (stop,) = devices.agree(signals_seen[-1]) if is_last else stop_poll.cast(signals_seen[-1])
                if stop or (not is_last and checkpoints.is_due(group.stop)):
                    checkpoints.save(group.stop, (state, devices.place(step_log.catch_up().copy(), mesh)))
                if stop:
                    raise Interrupted(stop)
        curve = [None if math.isnan(loss) else loss for loss in step_log.catch_up().tolist()]
    return devices.take_off_mesh(state.params, like=factors or params), curve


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
