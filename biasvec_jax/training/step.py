"""The compiled training step: runs a group of updates, with each device computing its own part of every batch.

With gradient accumulation, each step's batch is also split into micro-batches, which the code calls *parts*.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from biasvec_jax import tuning
from biasvec_jax.batching.packing import Batch
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Forward
from biasvec_jax.inference.assembly import Assembly
from biasvec_jax.runtime import devices, sharding
from biasvec_jax.settings import identity
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import optimizers
from biasvec_jax.training.objectives import Objective

Optimizer: TypeAlias = optax.GradientTransformation | None  # None means the recipe's AdamW.


class State(NamedTuple):
    params: Params
    optimizer: Any


class Steps(NamedTuple):
    """The inputs of consecutive steps, padded to a fixed number K so that a short last group needs no recompilation.

    The learning rates are arguments, not a compiled schedule, so that runs with different lengths and recipes share one
    program.
    """

    batches: Any  # A `Batch` of [K, parts, devices, ...].
    rates: Any  # [K]
    weight_decay: Any
    taken: Any  # How many of the K steps are real, and not padding.


class Measured(NamedTuple):
    """The measurements of each step in a group. Every field has the shape [K]."""

    loss: Any
    rate: Any  # The learning rate, or NaN if the optimiser does not expose it.
    gradient_norm: Any


@dataclasses.dataclass(frozen=True)
class _Loss:
    """An objective's loss, as a static argument of the compiled step. Losses with equal `key`s share one program."""

    key: Hashable
    at_slots: Callable[[Forward, Params, Batch, Params], jax.Array] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, objective: Objective) -> "_Loss":
        if objective.is_built_in:
            return cls((type(objective), files.digest(identity.settings_of(objective))), objective.loss)
        # A user's loss may read a global or a private attribute that changes between runs, so every run traces it
        # again.
        return cls(object(), objective.loss)


class _Setup(NamedTuple):
    """The static arguments of the compiled step."""

    loss: _Loss
    optimizer: Optimizer
    mesh: Mesh
    is_low_rank: bool
    remat: bool


BATCH_AXES = (None, None, devices.AXIS)


def initial_state(params: Params, mesh: Mesh, optimizer: Optimizer = None) -> State:
    """Returns a float32 copy of `params` on the mesh, with a fresh optimiser state.

    Updates overwrite the copy in place, and leave `params` unchanged.
    """
    return devices.compiled(fresh_state, (optimizer, mesh))(devices.place(params, mesh))


def updater(objective: Objective, mesh: Mesh, optimizer: Optimizer = None, is_low_rank: bool = False) -> Any:
    """Returns the jitted update function: `(State, Steps, Forward, base weights) -> (State, Measured)`.

    The input state's buffers are donated. With `is_low_rank`, the state's `params` are LoRA factors (see `low_rank`).
    """
    remat = tuning.execution().goes_by_layer
    setup = _Setup(_Loss.of(objective), optimizer, mesh, is_low_rank, remat)
    hints = tuning.FOR_LARGE_MODELS if remat or is_low_rank else ()
    return devices.compiled(_update, (setup,), donate=(0,), hints=hints)


def fresh_state(optimizer: Optimizer, mesh: Mesh, params: Params) -> State:
    optimizer, params = optimizer or optimizers.clipped_adamw(0.0, 0.0), tensors.dense(params)
    # Some optimisers keep the weights themselves in their state, and one buffer cannot be donated twice.
    return _sharded(jax.tree.map(jnp.copy, State(params, optimizer.init(params))), mesh)


def _sharded(tree: Any, mesh: Mesh) -> Any:
    return jax.lax.with_sharding_constraint(tree, sharding.shardings(tree, mesh))


def _update(setup: _Setup, state: State, steps: Steps, forward: Forward, base: Params) -> tuple[State, Measured]:
    """Runs a group of steps.

    The optimiser runs outside `shard_map` and sees whole arrays, so its norms and products are correct under any
    sharding.
    """
    optimizer = setup.optimizer

    def take_step(at: Any, carried: tuple[State, Measured]) -> tuple[State, Measured]:
        state, measured = carried
        batch = jax.tree.map(lambda array: array[at], steps.batches)
        mean_loss = _mean_loss(setup, forward, batch, base)
        value, gradient = mean_loss.value_and_gradient(state.params)

        transformation = optimizer or optimizers.clipped_adamw(steps.rates[at], steps.weight_decay)
        # optax's line searches and reduce-on-plateau schedules need these extra arguments.
        extras = {"value": value, "grad": gradient, "value_fn": mean_loss.value}
        updates, optimizer_state = optax.with_extra_args_support(transformation).update(
            gradient, state.optimizer, state.params, **extras
        )
        params: Any = optax.apply_updates(state.params, updates)

        rate = optimizers.injected_rate(optimizer_state) if optimizer else steps.rates[at]
        step_measured = Measured(value, rate, optax.tree.norm(gradient))
        measured = jax.tree.map(lambda column, number: column.at[at].set(number), measured, step_measured)
        return _sharded((State(params, optimizer_state), measured), setup.mesh)

    start = state, Measured(*jnp.zeros((3, len(steps.rates))))
    return take_step(0, start) if len(steps.rates) == 1 else jax.lax.fori_loop(0, steps.taken, take_step, start)


class _MeanLoss(NamedTuple):
    """The mean loss of a whole step, over all micro-batches and devices, as functions of the weights."""

    value: Callable[[Params], jax.Array]
    value_and_gradient: Callable[[Params], tuple[jax.Array, Params]]


def _mean_loss(setup: _Setup, forward: Forward, batch: Batch, base: Params) -> _MeanLoss:
    """Returns the loss functions for one step, whose `batch` has the shape [parts, devices, ...]."""

    def value_and_gradient(params: Params) -> tuple[jax.Array, Params]:
        specs, replicated = sharding.specs((params, base), setup.mesh), PartitionSpec()
        on_device = functools.partial(_device_value_and_gradient, setup, specs)
        in_specs = (*specs, replicated, PartitionSpec(None, devices.AXIS))
        return devices.on_each_device(on_device, setup.mesh, in_specs, (replicated, specs[0]))(
            params, base, forward, batch
        )

    value = jax.custom_vjp(lambda params: value_and_gradient(params)[0])
    value.defvjp(value_and_gradient, lambda gradient, cotangent: (optax.tree.scale(cotangent, gradient),))
    return _MeanLoss(value, value_and_gradient)


def _device_value_and_gradient(
    setup: _Setup, specs: tuple[Any, Any], params: Params, base: Params, forward: Forward, batch: Batch
) -> tuple[jax.Array, Params]:
    """Computes the loss and gradient on one device, accumulating over micro-batches, and sums them across devices."""
    batch = jax.tree.map(lambda array: array[:, 0], batch)
    count = jnp.maximum(jax.lax.psum(batch.used.sum(), devices.AXIS), 1)

    @jax.value_and_grad
    def part_value_and_gradient(params: Params, part: Batch) -> jax.Array:
        assembly = Assembly(forward, by_layer=setup.remat)
        if setup.is_low_rank:
            weights = assembly.adapted(params, specs[0], base, specs[1])
        else:
            weights = assembly.trained(params, specs[0])
        losses = setup.loss.at_slots(assembly.forward, weights, part, assembly.frozen(base, specs[1]))
        if jnp.shape(losses) != part.used.shape:
            raise BiasVecError(
                f"A loss must have the shape {part.used.shape}, with one value for each slot, not "
                f"{jnp.shape(losses)}. Do not take their mean: some slots are padding. To penalise the weights, add "
                "the penalty to each slot's loss."
            )
        return jnp.where(part.used, losses, 0).sum() / count

    def add_part(total: Any, part: Batch) -> tuple[Any, None]:
        return optax.tree.add(total, part_value_and_gradient(params, part)), None

    if len(batch.used) == 1:
        own = part_value_and_gradient(params, jax.tree.map(lambda array: array[0], batch))
    else:
        own, _ = jax.lax.scan(add_part, (0.0, optax.tree.zeros_like(params)), batch)
    # Without --fsdp, this is the only large communication between devices in a step.
    return sharding.sum_gradients(own, (PartitionSpec(), specs[0]))
