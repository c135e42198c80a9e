"""The compiled part of training: a group of updates, with each device on its own share of every batch."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from biasvec_jax import devices, extensions, files
from biasvec_jax.data.packing import Batch
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Forward
from biasvec_jax.tensors import Params
from biasvec_jax.training import optimizers
from biasvec_jax.training.objectives import Objective

Optimizer: TypeAlias = optax.GradientTransformation | None  # None is the recipe's.


class State(NamedTuple):
    params: Params
    optimizer: Any


class Steps(NamedTuple):
    """Consecutive steps, padded to a fixed number K so that a short last group compiles nothing.

    Rates are arguments, not a schedule, so that runs of different lengths and recipes share one program.
    """

    batches: Any  # A `Batch` of [K, parts, devices, ...].
    rates: Any  # [K]
    weight_decay: Any
    taken: Any  # How many of the K are real.


class Measured(NamedTuple):
    """What is seen of each step of a group. Each is [K]."""

    loss: Any
    rate: Any  # NaN where the optimiser does not tell.
    gradient_norm: Any


@dataclasses.dataclass(frozen=True)
class _Loss:
    """An objective's loss as a static argument of the compiled step, which losses with one `key` share."""

    key: Hashable
    at_slots: Callable[[Forward, Params, Batch, Params], jax.Array] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, objective: Objective) -> "_Loss":
        if extensions.is_built_in(objective):
            return cls((type(objective), files.digest(extensions.all_settings(objective))), objective.loss)
        # A user's loss may read a global or a private attribute that has changed since, so each run traces it anew.
        return cls(object(), objective.loss)


_WHOLE = PartitionSpec()
BATCH_AXES = (None, None, devices.AXIS)


def initial_state(params: Params, mesh: Mesh, optimizer: Optimizer = None) -> State:
    """A copy of `params` on every device, with a fresh optimiser state. Updates overwrite it, and not `params`."""
    return devices.on_each_device(_fresh_state, (optimizer,), mesh, (_WHOLE,), _WHOLE)(devices.place(params, mesh))


def updater(objective: Objective, mesh: Mesh, optimizer: Optimizer = None) -> Any:
    """The jitted function from a `State`, `Steps`, a `Forward` and the base to the next `State` and `Measured`.

    The given state is donated.
    """
    steps = Steps(PartitionSpec(*BATCH_AXES), _WHOLE, _WHOLE, _WHOLE)
    static = (_Loss.of(objective), optimizer)
    return devices.on_each_device(_update, static, mesh, (_WHOLE, steps, _WHOLE, _WHOLE), _WHOLE, donate=(0,))


def _fresh_state(optimizer: Optimizer, params: Params) -> State:
    optimizer = optimizer or optimizers.clipped_adamw(0.0, 0.0)
    # Some optimisers keep the weights themselves in their state, and one buffer cannot be donated twice.
    return jax.tree.map(jnp.copy, State(params, optimizer.init(params)))


def _update(
    loss: _Loss, optimizer: Optimizer, state: State, steps: Steps, forward: Forward, base: Params
) -> tuple[State, Measured]:
    def take_step(at: Any, carried: tuple[State, Measured]) -> tuple[State, Measured]:
        state, measured = carried
        batch = jax.tree.map(lambda array: array[at, :, 0], steps.batches)
        mean_loss = _mean_loss(loss, forward, batch, base)
        value, gradient = mean_loss.value_and_gradient(state.params)

        rule = optimizer or optimizers.clipped_adamw(steps.rates[at], steps.weight_decay)
        extras = {"value": value, "grad": gradient, "value_fn": mean_loss.value}  # For line searches and plateaus.
        updates, optimizer_state = optax.with_extra_args_support(rule).update(
            gradient, state.optimizer, state.params, **extras
        )
        params: Any = optax.apply_updates(state.params, updates)

        rate = optimizers.injected_rate(optimizer_state) if optimizer else steps.rates[at]
        seen = Measured(value, rate, optax.tree.norm(gradient))
        measured = jax.tree.map(lambda column, number: column.at[at].set(number), measured, seen)
        return State(params, optimizer_state), measured

    start = state, Measured(*jnp.zeros((3, len(steps.rates))))
    return take_step(0, start) if len(steps.rates) == 1 else jax.lax.fori_loop(0, steps.taken, take_step, start)


class _MeanLoss(NamedTuple):
    """The loss of a whole step, over all its parts and devices, as functions of the weights."""

    value: Callable[[Params], jax.Array]
    value_and_gradient: Callable[[Params], tuple[jax.Array, Params]]


def _mean_loss(loss: _Loss, forward: Forward, batch: Batch, base: Params) -> _MeanLoss:
    """`batch` is this device's share, with a leading axis of parts that are computed one after another."""
    count = jnp.maximum(jax.lax.psum(batch.used.sum(), devices.AXIS), 1)

    @jax.value_and_grad
    def of_part(params: Params, part: Batch) -> jax.Array:
        losses = loss.at_slots(forward, params, part, base)
        if jnp.shape(losses) != part.used.shape:
            raise BiasVecError(
                f"A loss must have the shape {part.used.shape} of the slots, not {jnp.shape(losses)}. Do not take "
                "their mean: some slots are padding. To penalise the weights, add that number to each slot's loss."
            )
        return jnp.where(part.used, losses, 0).sum() / count

    def value_and_gradient(params: Params) -> tuple[jax.Array, Params]:
        def add_part(total: Any, part: Batch) -> tuple[Any, None]:
            return optax.tree.add(total, of_part(params, part)), None

        if len(batch.used) == 1:
            own = of_part(params, jax.tree.map(lambda array: array[0], batch))
        else:
            own, _ = jax.lax.scan(add_part, (0.0, optax.tree.zeros_like(params)), batch)
        return jax.lax.psum(own, devices.AXIS)  # The one large exchange of a step.

    # An optimiser that differentiates the value itself must get the gradient of all devices, not of its own.
    value = jax.custom_vjp(lambda params: value_and_gradient(params)[0])
    value.defvjp(value_and_gradient, lambda gradient, cotangent: (optax.tree.scale(cotangent, gradient),))
    return _MeanLoss(value, value_and_gradient)
