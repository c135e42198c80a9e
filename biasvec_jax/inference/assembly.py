"""Assembles full float32 weights inside `shard_map`, from the parts that each device holds."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from biasvec_jax.inference.forward import Forward
from biasvec_jax.models.layers import AdaptedKernel
from biasvec_jax.models.layerwise import Layerwise
from biasvec_jax.runtime import sharding
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import LowRank
from biasvec_jax.storage.tensors import Params


class Assembly:
    """Assembles the weights for one forward pass.

    Each method takes this device's parts of a weight tree and the tree's `sharding.specs`, and returns full weights.

    Attributes:
        forward: the forward pass to call with the assembled weights. With `by_layer`, it assembles each layer's weights
            only when it reaches that layer.
    """

    def __init__(self, forward: Forward, by_layer: bool) -> None:
        self._layerwise = Layerwise(one_at_a_time=by_layer)
        self.forward = forward.replace(_layerwise=self._layerwise)

    def trained(self, parts: Params, specs: Any) -> Params:
        def whole(part: jax.Array, spec: PartitionSpec) -> jax.Array:
            return self._layerwise.weight(lambda own, _, precision: sharding.gather(own, spec, precision), part, None)

        return jax.tree.map(whole, parts, specs)

    def frozen(self, parts: Params, specs: Any) -> Params:
        def whole(part: jax.Array, spec: PartitionSpec) -> jax.Array:
            return self._layerwise.weight(lambda _, own, precision: sharding.gather(own, spec, precision), None, part)

        return jax.tree.map(whole, parts, specs)

    def adapted(self, factors: Params, factor_specs: Any, base: Params, base_specs: Any) -> Params:
        """Returns the frozen base weights plus the products of the LoRA factors (see `training.low_rank`)."""
        parts = tensors.flatten(factors | {"base": base})
        specs = tensors.flatten(factor_specs | {"base": base_specs})

        def whole(path: str) -> jax.Array:
            down, up, kernel = (f"{name}/{path}" for name in ("down", "up", "base"))

            def make(own: tuple[jax.Array, jax.Array], frozen: jax.Array, precision: Precision | None) -> Any:
                unchanged = sharding.gather(frozen, specs[kernel], precision)
                lora_factors = sharding.gather(own[0], specs[down]), sharding.gather(own[1], specs[up])
                return (
                    AdaptedKernel(unchanged, *lora_factors) if precision else unchanged + LowRank(*lora_factors).array()
                )

            return self._layerwise.weight(make, (parts[down], parts[up]), parts[kernel])

        adapted = {path: whole(path) for path in tensors.flatten(factors["down"])}
        return tensors.unflatten(tensors.flatten(self.frozen(base, base_specs)) | adapted)
