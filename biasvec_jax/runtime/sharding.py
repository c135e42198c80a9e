"""How the weights are sharded under `--fsdp` (fully sharded data parallelism). The layer code is unaware of this.

The mesh has the shape [copies, shards]. The devices in one row of the mesh together hold one copy of the weights, and
every device processes its own sentences.
"""

import fnmatch
import functools
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.deferred import BFLOAT16, widened

COPIES, SHARDS = "copies", "shards"

# The axes along which a matrix may be sharded, by the pattern of its path. The first axis whose size is divisible by
# the number of shards is used. All other leaves are replicated on every device. The paths of an optimiser's state end
# with the weight's path, so the state is sharded like the weight.
RULES = {"*/kernel": (0, 1), "*/embedding": (0, 1)}


def specs(tree: Any, mesh: Mesh) -> Any:
    """Returns a `PartitionSpec` for each leaf."""
    shards = mesh.shape[SHARDS]

    def spec(keys: jax.tree_util.KeyPath, leaf: Any) -> PartitionSpec:
        if shards == 1 or len(getattr(leaf, "shape", ())) != 2:
            return PartitionSpec()
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        allowed = [axis for pattern, axes in RULES.items() if fnmatch.fnmatchcase(path, pattern) for axis in axes]
        divisible = [axis for axis in allowed if leaf.shape[axis] % shards == 0]
        return PartitionSpec(*[None] * divisible[0], SHARDS) if divisible else PartitionSpec()

    return jax.tree.map_with_path(spec, tree)


def shardings(tree: Any, mesh: Mesh) -> Any:
    """Returns a `NamedSharding` for each leaf."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(tree, mesh))


def gather(part: jax.Array, spec: PartitionSpec, for_products: Precision | None = None) -> jax.Array:
    """Inside `shard_map`, gathers a full float32 weight from each device's part.

    In the backward pass, the gradient is summed over the devices that share this copy of the weights. A matrix that
    only bfloat16 products will read is rounded before it is sent, which halves the communication.
    """
    if SHARDS not in spec:
        return widened(part)
    if for_products == "bfloat16":
        return _gather_rounded(spec.index(SHARDS), widened(part))
    return widened(jax.lax.all_gather(part, SHARDS, axis=spec.index(SHARDS), tiled=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather_rounded(axis: int, part: jax.Array) -> jax.Array:
    """Gathers a weight in bfloat16. Its gradient is still summed in float32."""
    return widened(jax.lax.all_gather(part.astype(BFLOAT16), SHARDS, axis=axis, tiled=True))


_gather_rounded.defvjp(
    lambda axis, part: (_gather_rounded(axis, part), None),
    lambda axis, _, cotangent: (jax.lax.psum_scatter(cotangent, SHARDS, scatter_dimension=axis, tiled=True),),
)


def sum_gradients(gradient: Any, their_specs: Any) -> Any:
    """Inside `shard_map`, completes the sum over all devices of a gradient that was taken through `gather`."""

    def total(leaf: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.psum(leaf, COPIES if SHARDS in spec else (COPIES, SHARDS))

    return jax.tree.map(total, gradient, their_specs)
