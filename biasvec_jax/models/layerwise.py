"""Layer-by-layer execution, in which a device holds the full weights and the activations of one layer at a time.

A weight that a loss function sees may be assembled from smaller parts: gathered from several devices, upcast from
bfloat16, or summed with a LoRA product. The loss function gets plain arrays, and may do anything with them. When a
layer is given one of those same array objects, it assembles the weight again from the parts, just before it is needed
and in the cheapest form that the layer's matrix products accept. If nothing else reads the first copy, XLA removes it
as dead code.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.tensors import Params

# A function that assembles a weight from its trained and frozen parts, which are pytrees. The third argument is the
# precision of the layer that will use the weight, or None if the result must be an exact, plain array.
Make = Callable[[Any, Any, Precision | None], Any]


class _Source(NamedTuple):
    make: Make
    trained: Any
    frozen: Any  # The frozen parts get no gradient.


class Layerwise:
    """Records how each weight of one traced forward pass was assembled, so that a layer can assemble it again.

    Args:
        one_at_a_time: whether each layer waits for the previous layer to finish, and is rematerialised (computed again)
            in the backward pass.
    """

    def __init__(self, one_at_a_time: bool) -> None:
        self._one_at_a_time = one_at_a_time
        # Keyed by `id(array)`. The array is stored too, because Python may reuse the id of a freed object.
        self._made: dict[int, tuple[jax.Array, _Source]] = {}

    def weight(self, make: Make, trained: Any, frozen: Any) -> jax.Array:
        """Returns the weight as a plain array, and records how to assemble it again."""
        array = make(trained, frozen, None)
        self._made[id(array)] = array, _Source(make, trained, frozen)
        return array

    def run(self, layer: Callable[..., Any], weights: Params, precision: Precision, x: jax.Array, *others: Any) -> Any:
        """Returns `layer(weights, x, *others)`. `precision` is the precision of the layer's matrix products."""
        leaves, structure = jax.tree.flatten(weights)
        makes, trained, frozen = zip(*map(self._source, leaves), strict=True)

        def apply_from_parts(trained: Any, frozen: Any, x: jax.Array, others: Any) -> Any:
            made = [make(*parts, precision) for make, *parts in zip(makes, trained, frozen, strict=True)]
            return layer(jax.tree.unflatten(structure, made), x, *others)

        def forward(trained: Any, frozen: Any, x: jax.Array, others: Any) -> tuple[Any, Any]:
            ready, (late_trained, late_frozen) = _in_order(x, (trained, frozen))
            return apply_from_parts(late_trained, late_frozen, ready, others), (trained, frozen, x, others)

        def backward(inputs: Any, cotangent: Any) -> Any:
            cotangent, (trained, frozen, x) = _in_order(cotangent, inputs[:3])
            _, pull_back = jax.vjp(
                lambda trained, *rest: apply_from_parts(trained, frozen, *rest), trained, x, inputs[3]
            )
            trained_grad, x_grad, others_grad = pull_back(cotangent)
            trained_grad, x_grad = _in_order(trained_grad, x_grad)
            return trained_grad, None, x_grad, others_grad

        if not self._one_at_a_time:
            return apply_from_parts(trained, frozen, x, others)
        rematerialised = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        rematerialised.defvjp(forward, backward)
        return rematerialised(trained, frozen, x, others)

    def _source(self, leaf: jax.Array) -> _Source:
        return self._made[id(leaf)][1] if id(leaf) in self._made else _Source(lambda array, *_: array, leaf, None)


def _in_order(earlier: Any, later: Any) -> tuple[Any, Any]:
    """Returns both trees unchanged, but stops XLA from using `later` until it has computed `earlier`.

    Without this barrier, XLA would assemble the weights of every layer at the start of the pass.
    """
    return jax.lax.platform_dependent((earlier, later), cpu=_in_order_on_cpu, default=jax.lax.optimization_barrier)


def _in_order_on_cpu(trees: tuple[Any, Any]) -> tuple[Any, Any]:
    """Orders the two trees with an artificial data dependency, which costs a copy.

    XLA's CPU backend removes optimisation barriers before it schedules the work, so a barrier has no effect there.
    """
    earlier, later = trees
    # XLA cannot fold 0 × x away, since x might be NaN.
    always_false = sum(0 * leaf.reshape(-1)[0] for leaf in jax.tree.leaves(earlier)) > 0

    def delayed(leaf: jax.Array) -> jax.Array:
        # Use bitwise operations: for arithmetic, the CPU backend would upcast bfloat16 ahead of time.
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}")
        return (bits | jnp.asarray(always_false, bits.dtype)).view(leaf.dtype)

    return earlier, jax.tree.map(delayed, later)
