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

AXIS = (sharding.COPIES, sharding.SHARDS)  # A batch is split over both.


class _DryRun(NamedTuple):
    stand_ins: Sequence[Any] | None
    programs: list[jax.stages.Lowered]


_dry_run: contextvars.ContextVar[_DryRun | None] = contextvars.ContextVar("dry_run", default=None)


@contextlib.contextmanager
def dry_run(stand_ins: Sequence[Any] | None = None) -> Iterator[list[jax.stages.Lowered]]:
    """Within the block, programs can be lowered but not run: `place` gives shapes with shardings, and moves no array.

    Args:
        stand_ins: the devices that meshes are made of, in place of those at hand.

    Yields:
        A list that gets the forward passes which the block would have run.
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
    """Every device of every process. Training runs on it."""
    return _mesh(jax.devices())


def local_mesh() -> Mesh:
    """Every device of this process. Scoring runs on it.

    Where one copy of the weights spans processes, it is `data_mesh`, and all of them must score together.
    """
    return data_mesh() if jax.local_device_count() % tuning.execution().fsdp else _mesh(jax.local_devices())


def _mesh(members: Sequence[Any]) -> Mesh:
    fsdp, dry = tuning.execution().fsdp, _dry_run.get()
    members = dry.stand_ins if dry and dry.stand_ins else members
    if len(members) % fsdp:
        raise BiasVecError(f"--fsdp={fsdp} must divide the number of devices, which is {len(members)}.")
    return Mesh(np.array(members).reshape(-1, fsdp), AXIS)


def place(tree: Any, mesh: Mesh, *axes: Any) -> Any:
    """Puts arrays that every process holds whole on the mesh: split along `axes`, or else by `sharding.RULES`.

    One that is already there is not copied, and one on another device does not pass through the host. Unread ones are
    read in turn.
    """

    def place_leaf(leaf: Any, wanted: NamedSharding) -> Any:
        if isinstance(leaf, LowRank):
            return LowRank(*place((leaf.down, leaf.up), mesh))
        if getattr(leaf, "sharding", None) == wanted:
            return leaf
        whole = leaf.array() if isinstance(leaf, Unread) else leaf
        if wanted.is_fully_addressable:
            return jax.block_until_ready(jax.device_put(whole, wanted))
        # Here `device_put` would gather every process's copy, to see that they are equal.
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
    """Reads weights for a user, a leaf at a time: onto the default device, or under `--fsdp` over the mesh."""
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
    """Arrays of the mesh, moved to where their counterparts in `like` are, so that the two can be subtracted.

    A counterpart that is committed to no device, as those of `models.load` are, can meet arrays on any other. Only the
    host can make such an array, so among several devices the result passes through it. Grids commit their models.
    One that is unread is nowhere, and asks only for an array that the leader can read.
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
    """An array that spans processes is gathered, for which all of them must call this."""
    if leaf.is_fully_addressable:
        return leaf
    return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec())).addressable_data(0)


def on_each_device(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Makes `function` run on each device's own share of its arguments.

    XLA is left no choice of partitioning, so the devices exchange only what `function` tells them to.
    """
    # With `check_vma`, JAX would add up a weight's gradient over the devices once for each use of it.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def compiled(
    function: Callable[..., Any], static: tuple[Any, ...], donate: tuple[int, ...] = (), hints: tuning.XlaOptions = ()
) -> Any:
    """Jits `function(*static, *arguments)`. Equal arguments give the same jitted function.

    `hints` are options for speed alone, used if this XLA knows them.
    """
    options = hints if hints and _are_known(hints) else ()
    if tuning.execution().deterministic:
        options += (("xla_gpu_deterministic_ops", True),)
    return _jitted(function, static, donate, options)


@functools.cache
def _are_known(options: tuning.XlaOptions) -> bool:
    """XLA's experimental options come and go between its releases."""
    try:
        jax.jit(lambda: None).lower().compile(dict[str, Any](options))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        log.info("This XLA does not take %s (%s), which costs only speed.", options, first_line(error))
        return False
    return True


@functools.lru_cache(maxsize=128)  # A user's losses and optimisers are new in each run.
def _jitted(
    function: Callable[..., Any], static: tuple[Any, ...], donate: tuple[int, ...], options: tuning.XlaOptions
) -> Any:
    return jax.jit(functools.partial(function, *static), donate_argnums=donate, compiler_options=dict(options))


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
        self._pending.append(compiled(_largest, (mesh,))(votes))
        return np.asarray(self._pending.popleft()).tolist() if len(self._pending) > self._lag else [0] * len(values)


def _largest(mesh: Mesh, votes: jax.Array) -> jax.Array:
    return on_each_device(lambda own: jax.lax.pmax(own[0], AXIS), mesh, PartitionSpec(AXIS), PartitionSpec())(votes)
