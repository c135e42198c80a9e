"""Which part of each leaf a device holds under `--fsdp`. The layers know nothing of it.

A mesh is [copies, shards]. The devices of a row share one copy of the weights, and every device has its own sentences.
"""

import fnmatch
import functools
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.deferred import BFLOAT16, widened

COPIES, SHARDS = "copies", "shards"

# The axes along which a matrix may be split, by its path. The first that the shards divide is taken, and all other
# leaves are whole on every device. An optimiser's state ends in its weight's path, and so is split in the same way.
RULES = {"*/kernel": (0, 1), "*/embedding": (0, 1)}


def specs(tree: Any, mesh: Mesh) -> Any:
    """Returns a `PartitionSpec` for each leaf."""
    shards = mesh.shape[SHARDS]

    def spec(keys: jax.tree_util.KeyPath, leaf: Any) -> PartitionSpec:
        if shards == 1 or len(getattr(leaf, "shape", ())) != 2:
            return PartitionSpec()
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        allowed = [axis for pattern, axes in RULES.items() if fnmatch.fnmatchcase(path, pattern) for axis in axes]
        even = [axis for axis in allowed if leaf.shape[axis] % shards == 0]
        return PartitionSpec(*[None] * even[0], SHARDS) if even else PartitionSpec()

    return jax.tree.map_with_path(spec, tree)


def shardings(tree: Any, mesh: Mesh) -> Any:
    """Returns a `NamedSharding` for each leaf."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(tree, mesh))


def gather(part: jax.Array, spec: PartitionSpec, for_products: Precision | None = None) -> jax.Array:
    """Within `shard_map`: a whole float32 leaf, from this device's part. Its gradient is summed over a row.

    A matrix that only bfloat16 products will read is rounded before it is sent, which halves the traffic.
    """
    if SHARDS not in spec:
        return widened(part)
    if for_products == "bfloat16":
        return _gather_rounded(spec.index(SHARDS), widened(part))
    return widened(jax.lax.all_gather(part, SHARDS, axis=spec.index(SHARDS), tiled=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather_rounded(axis: int, part: jax.Array) -> jax.Array:
    """The gradient is still summed in float32."""
    return widened(jax.lax.all_gather(part.astype(BFLOAT16), SHARDS, axis=axis, tiled=True))


_gather_rounded.defvjp(
    lambda axis, part: (_gather_rounded(axis, part), None),
    lambda axis, _, cotangent: (jax.lax.psum_scatter(cotangent, SHARDS, scatter_dimension=axis, tiled=True),),
)


def sum_gradients(gradient: Any, their_specs: Any) -> Any:
    """Within `shard_map`: the sum over all devices, of a gradient that was taken through `gather`."""

    def total(leaf: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.psum(leaf, COPIES if SHARDS in spec else (COPIES, SHARDS))

    return jax.tree.map(total, gradient, their_specs)
