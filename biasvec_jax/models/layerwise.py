"""Running a network so that a device holds the whole weights and the activations of only one layer at a time.

A weight that a loss sees may be made of smaller parts: gathered from shards, widened from bfloat16, or summed with a
low-rank product. The loss gets plain arrays, and may do anything with them. A layer that is given one of those very
arrays makes it again from its parts, just before it is needed and in the cheapest form that its products can take. XLA
drops the first copy if nothing else reads it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.tensors import Params

# From a weight's trained and frozen parts, which are pytrees, to the weight. The third argument is the precision of the
# layer that it is for, or None where it must be an exact, plain array.
Make = Callable[[Any, Any, Precision | None], Any]


class _Source(NamedTuple):
    make: Make
    trained: Any
    frozen: Any  # It gets no gradient.


class Layerwise:
    """Knows how the weights of one traced pass were made.

    Args:
        one_at_a_time: whether each layer waits for the one before, and is computed again for its gradient.
    """

    def __init__(self, one_at_a_time: bool) -> None:
        self._one_at_a_time = one_at_a_time
        self._made: dict[int, tuple[jax.Array, _Source]] = {}  # An id is safe only while its array is kept.

    def weight(self, make: Make, trained: Any, frozen: Any) -> jax.Array:
        """Returns the weight as a plain array, and notes how to make it again."""
        array = make(trained, frozen, None)
        self._made[id(array)] = array, _Source(make, trained, frozen)
        return array

    def run(
        self, layer: Callable[..., jax.Array], weights: Params, precision: Precision, x: jax.Array, *others: Any
    ) -> jax.Array:
        """Returns `layer(weights, x, *others)`, for a layer that multiplies at this precision."""
        leaves, structure = jax.tree.flatten(weights)
        makes, trained, frozen = zip(*map(self._source, leaves), strict=True)

        def of_parts(trained: Any, frozen: Any, x: jax.Array, others: Any) -> jax.Array:
            made = [make(*parts, precision) for make, *parts in zip(makes, trained, frozen, strict=True)]
            return layer(jax.tree.unflatten(structure, made), x, *others)

        def forward(trained: Any, frozen: Any, x: jax.Array, others: Any) -> tuple[jax.Array, Any]:
            ready, (late_trained, late_frozen) = _in_order(x, (trained, frozen))
            return of_parts(late_trained, late_frozen, ready, others), (trained, frozen, x, others)

        def backward(inputs: Any, cotangent: jax.Array) -> Any:
            cotangent, (trained, frozen, x) = _in_order(cotangent, inputs[:3])
            _, pull_back = jax.vjp(lambda trained, *rest: of_parts(trained, frozen, *rest), trained, x, inputs[3])
            of_trained, of_x, of_others = pull_back(cotangent)
            of_trained, of_x = _in_order(of_trained, of_x)
            return of_trained, None, of_x, of_others

        if not self._one_at_a_time:
            return of_parts(trained, frozen, x, others)
        in_turn = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        in_turn.defvjp(forward, backward)
        return in_turn(trained, frozen, x, others)

    def _source(self, leaf: jax.Array) -> _Source:
        return self._made[id(leaf)][1] if id(leaf) in self._made else _Source(lambda array, *_: array, leaf, None)


def _in_order(earlier: Any, later: Any) -> tuple[Any, Any]:
    """Returns both trees, but XLA cannot start on the arrays of `later` until it has those of `earlier`.

    It would else make every layer's weights at the outset.
    """
    return jax.lax.platform_dependent((earlier, later), cpu=_in_order_on_cpu, default=jax.lax.optimization_barrier)


def _in_order_on_cpu(trees: tuple[Any, Any]) -> tuple[Any, Any]:
    """The CPU backend removes barriers before it orders the work. It respects this dependence, which costs a copy."""
    earlier, later = trees
    # XLA cannot fold 0 × x away, since x might be NaN.
    never = sum(0 * leaf.reshape(-1)[0] for leaf in jax.tree.leaves(earlier)) > 0

    def waiting(leaf: jax.Array) -> jax.Array:
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}")  # For arithmetic, a CPU would widen bfloat16 beforehand.
        return (bits | jnp.asarray(never, bits.dtype)).view(leaf.dtype)

    return earlier, jax.tree.map(waiting, later)
