"""The device mesh, and the processes that share it."""

import collections
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from biasvec_jax import tuning
from biasvec_jax.errors import first_line

log = logging.getLogger(__name__)

AXIS = "data"


def data_mesh() -> Mesh:
    """Every device of every process. Training runs on it."""
    return Mesh(np.array(jax.devices()), (AXIS,))


def local_mesh() -> Mesh:
    """Every device of this process. Scoring runs on it."""
    return Mesh(np.array(jax.local_devices()), (AXIS,))


def place(tree: Any, mesh: Mesh, *axes: str | None) -> Any:
    """Puts arrays that every process holds whole on the mesh. With no `axes` they are replicated.

    One that is already there is not copied, and one on another device does not pass through the host.
    """
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def place_leaf(leaf: Any) -> jax.Array:
        if getattr(leaf, "sharding", None) == sharding:
            return leaf
        # Here `device_put` would gather every process's copy, to see that they are equal.
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place_leaf, tree)


def take_off_mesh(tree: Any, like: Any) -> Any:
    """Replicated arrays, moved to where their counterparts in `like` are, so that the two can be subtracted.

    A counterpart that is committed to no device, as those of `models.load` are, can meet arrays on any other. Only the
    host can make such an array, so among several devices the result passes through it. Grids commit their models.
    """

    def move(leaf: jax.Array, counterpart: Any) -> jax.Array:
        whole = leaf if leaf.is_fully_addressable else leaf.addressable_data(0)
        if getattr(counterpart, "committed", False):
            return jax.device_put(whole, counterpart.sharding)
        return whole.addressable_data(0) if jax.device_count() == 1 else jax.device_put(np.asarray(whole))

    return jax.tree.map(move, tree, like)


def on_each_device(
    function: Callable[..., Any],
    static: tuple[Any, ...],
    mesh: Mesh,
    in_specs: tuple[Any, ...],
    out_specs: PartitionSpec,
    donate: tuple[int, ...] = (),
    hints: tuning.XlaOptions = (),
) -> Any:
    """Compiles `function(*static, *arguments)` to run on each device's own share of the arguments.

    XLA is left no choice of partitioning, so the devices exchange only what `function` tells them to. Equal
    arguments give the same jitted function. `hints` are options for speed alone, used if this XLA knows them.
    """
    options = hints if hints and _are_known(hints) else ()
    if tuning.execution().deterministic:
        options += (("xla_gpu_deterministic_ops", True),)
    return _jitted(function, static, mesh, in_specs, out_specs, donate, options)


@functools.cache
def _are_known(options: tuning.XlaOptions) -> bool:
    """XLA's experimental options come and go between its releases."""
    try:
        jax.jit(lambda: None).lower().compile(dict(options))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        log.info("This XLA does not take %s (%s), which costs only speed.", options, first_line(error))
        return False
    return True


@functools.lru_cache(maxsize=128)  # A user's losses and optimisers are new in each run.
def _jitted(
    function: Callable[..., Any],
    static: tuple[Any, ...],
    mesh: Mesh,
    in_specs: tuple[Any, ...],
    out_specs: PartitionSpec,
    donate: tuple[int, ...],
    options: tuning.XlaOptions,
) -> Any:
    # With `check_vma`, JAX would add up a weight's gradient over the devices once for each use of it.
    mapped = jax.shard_map(
        functools.partial(function, *static), mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(mapped, donate_argnums=donate, compiler_options=dict(options))


def is_leader() -> bool:
    """Whether this is the one process that writes results."""
    return jax.process_index() == 0


def agree(*values: int) -> list[int]:
    """The largest of each value over all processes. Every process must call it at the same point, and waits there."""
    return Poll(lag=0).cast(*values)


class Poll:
    """`agree` for a loop that must not wait for its devices: a call is answered `lag` calls later.

    A process that is alone has its answer at once.
    """

    def __init__(self, lag: int) -> None:
        self._lag = lag
        self._pending: collections.deque[jax.Array] = collections.deque()

    def cast(self, *values: int) -> list[int]:
        """Zeros until the first answer is due."""
        if jax.process_count() == 1:
            return list(values)
        mesh = data_mesh()
        votes = place(np.tile(np.array(values, np.int32), (mesh.size, 1)), mesh, AXIS)
        self._pending.append(on_each_device(_largest, (), mesh, (PartitionSpec(AXIS),), PartitionSpec())(votes))
        return np.asarray(self._pending.popleft()).tolist() if len(self._pending) > self._lag else [0] * len(values)


def _largest(votes: jax.Array) -> jax.Array:
    return jax.lax.pmax(votes[0], AXIS)
