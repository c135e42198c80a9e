"""Updates of AdamW, as the Hugging Face Trainer makes them."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from biasvec_jax import devices, vectors
from biasvec_jax.data.packing import Batch
from biasvec_jax.tensors import Params

MAX_GRADIENT_NORM = 1.0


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


_WHOLE = PartitionSpec()
BATCH_AXES = (None, None, devices.AXIS)


def initial_state(params: Params, mesh: Mesh) -> State:
    """A copy of `params` on every device, with Adam's moments at zero. Updates overwrite it, and not `params`."""
    return devices.on_each_device(_fresh_state, (), mesh, (_WHOLE,), _WHOLE)(devices.place(params, mesh))


def updater(network: nn.Module, mesh: Mesh) -> Any:
    """The jitted function from a `State`, `Steps` and a projection to the next state and each step's mean loss [K].

    A loss is NaN if its gradient is not finite. The given state is donated.
    """
    steps = Steps(PartitionSpec(*BATCH_AXES), _WHOLE, _WHOLE, _WHOLE)
    return devices.on_each_device(_update, (network,), mesh, (_WHOLE, steps, _WHOLE), _WHOLE, donate=(0,))


def _fresh_state(params: Params) -> State:
    return State(jax.tree.map(jnp.copy, params), _optimizer(0.0, 0.0).init(params))


def _update(network: nn.Module, state: State, steps: Steps, projection: jax.Array | None) -> tuple[State, jax.Array]:
    def take_step(at: Any, carried: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, losses = carried
        batch = jax.tree.map(lambda array: array[at, :, 0], steps.batches)
        state, loss = _step(network, state, batch, projection, steps.rates[at], steps.weight_decay)
        return state, losses.at[at].set(loss)

    start = state, jnp.zeros(len(steps.rates))
    return take_step(0, start) if len(steps.rates) == 1 else jax.lax.fori_loop(0, steps.taken, take_step, start)


def _step(
    network: nn.Module, state: State, batch: Batch, projection: jax.Array | None, rate: float, weight_decay: float
) -> tuple[State, jax.Array]:
    """`batch` is this device's share, with a leading axis of parts whose gradients are added up."""
    count = jnp.maximum(jax.lax.psum(batch.used.sum(), devices.AXIS), 1)

    @jax.value_and_grad
    def loss_and_gradient(params: Params, part: Batch) -> jax.Array:
        logits = jnp.asarray(network.apply({"params": params}, part, projection, train=True))
        return jnp.where(part.used, _losses(logits, part.labels), 0).sum() / count

    def add_part(total: Any, part: Batch) -> tuple[Any, None]:
        return optax.tree.add(total, loss_and_gradient(state.params, part)), None

    if len(batch.used) == 1:
        own = loss_and_gradient(state.params, jax.tree.map(lambda array: array[0], batch))
    else:
        own, _ = jax.lax.scan(add_part, (0.0, optax.tree.zeros_like(state.params)), batch)
    loss, gradient = jax.lax.psum(own, devices.AXIS)  # The one large exchange of a step.

    norm = optax.tree.norm(gradient)
    gradient = optax.tree.scale(jnp.minimum(1, MAX_GRADIENT_NORM / (norm + 1e-6)), gradient)
    updates, optimizer = _optimizer(rate, weight_decay).update(gradient, state.optimizer, state.params)
    params: Any = optax.apply_updates(state.params, updates)
    return State(params, optimizer), jnp.where(jnp.isfinite(norm), loss, jnp.nan)


def _optimizer(rate: float, weight_decay: float) -> optax.GradientTransformation:
    decayed: Any = vectors.kind("kernel", "embedding").mask
    return optax.adamw(rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=weight_decay, mask=decayed)


def _losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if jnp.issubdtype(labels.dtype, jnp.floating):
        return jnp.square(logits[:, 0] - labels)
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, labels))
