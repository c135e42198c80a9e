"""The device mesh, and the processes that share it."""

import collections
import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from biasvec_jax import tuning
from biasvec_jax.errors import BiasVecError, first_line
from biasvec_jax.runtime import sharding
from biasvec_jax.storage import deferred
from biasvec_jax.storage.deferred import LowRank, Unread

log = logging.getLogger(__name__)

AXIS = (sharding.COPIES, sharding.SHARDS)  # A batch is split over both mesh axes.


class _DryRun(NamedTuple):
    stand_ins: Sequence[Any] | None
    programs: list[jax.stages.Lowered]


_dry_run: contextvars.ContextVar[_DryRun | None] = contextvars.ContextVar("dry_run", default=None)


@contextlib.contextmanager
def dry_run(stand_ins: Sequence[Any] | None = None) -> Iterator[list[jax.stages.Lowered]]:
    """Starts a dry run, in which programs are lowered but not executed.

    Within the block, `place` moves no arrays, and returns only shapes with shardings.

    Args:
        stand_ins: devices to build meshes from, instead of the real devices.

    Yields:
        A list that collects the lowered forward passes that the block would have run.
    """
    dry = _DryRun(stand_ins, [])
    token = _dry_run.set(dry)
    try:
        yield dry.programs
    finally:
        _dry_run.reset(token)


def dry_run_programs() -> list[jax.stages.Lowered] | None:
    """The list that `dry_run` has yielded, or None outside a dry run."""
    dry = _dry_run.get()
    return dry.programs if dry else None


def data_mesh() -> Mesh:
    """Returns the mesh of all devices of all processes, which training runs on."""
    return _mesh(jax.devices())


def local_mesh() -> Mesh:
    """Returns the mesh of this process's devices, which scoring runs on.

    If `--fsdp` shards the weights across processes, this is `data_mesh`, and all the processes must score together.
    """
    return data_mesh() if jax.local_device_count() % tuning.execution().fsdp else _mesh(jax.local_devices())


def _mesh(members: Sequence[Any]) -> Mesh:
    fsdp, dry = tuning.execution().fsdp, _dry_run.get()
    members = dry.stand_ins if dry and dry.stand_ins else members
    if len(members) % fsdp:
        raise BiasVecError(f"--fsdp={fsdp} must divide the number of devices, which is {len(members)}.")
    return Mesh(np.array(members).reshape(-1, fsdp), AXIS)


def place(tree: Any, mesh: Mesh, *axes: Any) -> Any:
    """Puts a tree of arrays on the mesh, sharded along `axes` if they are given, and otherwise by `sharding.RULES`.

    Every process must hold the full arrays. An array that is already in place is not copied, and an array on another
    device does not pass through the host. `Unread` leaves are read one at a time.
    """

    def place_leaf(leaf: Any, wanted: NamedSharding) -> Any:
        if isinstance(leaf, LowRank):
            return LowRank(*place((leaf.down, leaf.up), mesh))
        if getattr(leaf, "sharding", None) == wanted:
            return leaf
        whole = leaf.array() if isinstance(leaf, Unread) else leaf
        if wanted.is_fully_addressable:
            return jax.block_until_ready(jax.device_put(whole, wanted))
        # Across processes, `device_put` would gather every process's copy to check that the copies are equal.
        return jax.make_array_from_callback(whole.shape, wanted, whole.__getitem__)

    if axes:
        shardings = jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec(*axes)), tree)
    else:
        shardings = sharding.shardings(tree, mesh)
    if _dry_run.get():
        return jax.tree.map(lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at), tree, shardings)
    if not mesh.is_multi_process and not deferred.any_in(tree):
        return jax.device_put(tree, shardings)
    return jax.tree.map(place_leaf, tree, shardings)


def hold(tree: Any) -> Any:
    """Loads weights one leaf at a time, onto the default device or, with `--fsdp`, sharded over the mesh."""
    if tuning.execution().fsdp > 1:
        return place(tree, local_mesh())

    def hold_leaf(leaf: Any) -> Any:
        if isinstance(leaf, LowRank):
            return LowRank(hold_leaf(leaf.down), hold_leaf(leaf.up))
        if isinstance(leaf, jax.Array):
            return leaf
        return jax.block_until_ready(jax.device_put(np.asarray(leaf)))

    return jax.tree.map(hold_leaf, tree)


def take_off_mesh(tree: Any, like: Any) -> Any:
    """Moves each array from the mesh to the location of its counterpart in `like`, so that the two can be subtracted.

    If the counterpart is not committed to a device, as with the weights from `models.load`, the result is uncommitted
    too, so it can be combined with arrays on any device. An uncommitted array can only be created from the host, so
    with several devices the data passes through the host. Grids avoid that by committing their models.

    If the counterpart is `Unread`, it has no location, and the result only has to be readable by the leader process.
    """

    def move(leaf: jax.Array, counterpart: Any) -> Any:
        if getattr(counterpart, "sharding", None) == leaf.sharding:
            return leaf
        if isinstance(counterpart, Unread):
            readable = _in_this_process(leaf)
            return np.asarray(readable) if is_leader() and readable is not leaf else leaf
        if getattr(counterpart, "committed", False):
            return jax.device_put(_in_this_process(leaf), counterpart.sharding)
        if jax.device_count() == 1:
            return leaf.addressable_data(0)
        return jax.device_put(np.asarray(_in_this_process(leaf)))

    return jax.tree.map(move, tree, like)


def _in_this_process(leaf: Any) -> jax.Array:
    """Returns an array that this process can read. If it spans processes, all of them must call this to gather it."""
    if leaf.is_fully_addressable:
        return leaf
    return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec())).addressable_data(0)


def on_each_device(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Wraps `function` in `shard_map`, so that each device runs it on its own part of the arguments.

    XLA makes no partitioning decisions, so the only communication is the collectives that `function` calls.
    """
    # With `check_vma`, JAX would sum a weight's gradient across the devices separately for each use of the weight.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def compiled(
    function: Callable[..., Any], static: tuple[Any, ...], donate: tuple[int, ...] = (), hints: tuning.XlaOptions = ()
) -> Any:
    """Jits `function(*static, *arguments)`. Calls with equal arguments return the same jitted function.

    `hints` are XLA options that affect only speed. They are dropped if the installed XLA does not support them.
    """
    options = hints if hints and _are_known(hints) else ()
    if tuning.execution().deterministic:
        options += (("xla_gpu_deterministic_ops", True),)
    return _jitted(function, static, donate, options)


@functools.cache
def _are_known(options: tuning.XlaOptions) -> bool:
    """Whether the installed XLA accepts these options. Experimental options change between its releases."""
    try:
        jax.jit(lambda: None).lower().compile(dict[str, Any](options))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        log.info(
            "This version of XLA does not accept the options %s (%s). Only speed is affected.",
            options,
            first_line(error),
        )
        return False
    return True


@functools.lru_cache(maxsize=128)  # Bounded, because a user's losses and optimisers are new objects in each run.
def _jitted(
    function: Callable[..., Any], static: tuple[Any, ...], donate: tuple[int, ...], options: tuning.XlaOptions
) -> Any:
    return jax.jit(functools.partial(function, *static), donate_argnums=donate, compiler_options=dict(options))


def is_leader() -> bool:
    """Whether this is the one process that writes results."""
    return jax.process_index() == 0


def agree(*values: int) -> list[int]:
    """Returns the maximum of each value over all processes.

    This is a blocking collective, so every process must call it at the same point.
    """
    return Poll(lag=0).cast(*values)


class Poll:
    """A non-blocking `agree`, for a loop that must not wait for its devices. Each result arrives `lag` calls later.

    In a single-process job, the result is returned immediately.
    """

    def __init__(self, lag: int) -> None:
        self._lag = lag
        self._pending: collections.deque[jax.Array] = collections.deque()

    def cast(self, *values: int) -> list[int]:
        """Submits this process's values, and returns the maxima from `lag` calls ago, or zeros until there are any."""
        if jax.process_count() == 1:
            return list(values)
        mesh = data_mesh()
        votes = place(np.tile(np.array(values, np.int32), (mesh.size, 1)), mesh, AXIS)
        self._pending.append(compiled(_largest, (mesh,))(votes))
        return np.asarray(self._pending.popleft()).tolist() if len(self._pending) > self._lag else [0] * len(values)


def _largest(mesh: Mesh, votes: jax.Array) -> jax.Array:
    return on_each_device(lambda own: jax.lax.pmax(own[0], AXIS), mesh, PartitionSpec(AXIS), PartitionSpec())(votes)
