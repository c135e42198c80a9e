"""Running a network so that a device holds the whole weights and the activations of only one layer at a time.

A weight that a loss sees may be made of smaller parts: gathered from shards, widened from bfloat16, or summed with a
low-rank product. The loss gets plain arrays, and may do anything with them. A layer that is given one of those very
arrays makes it again from its parts, just before it is needed, and XLA drops the first copy if nothing else reads it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from biasvec_jax.tensors import Params


class _Source(NamedTuple):
    """A weight is `make(trained, frozen)`. Both are pytrees, and only the first gets a gradient."""

    make: Callable[[Any, Any], jax.Array]
    trained: Any
    frozen: Any


class Layerwise:
    """Knows how the weights of one traced pass were made."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[jax.Array, _Source]] = {}  # An id is safe only while its array is kept.

    def weight(self, make: Callable[[Any, Any], jax.Array], trained: Any, frozen: Any) -> jax.Array:
        """Returns `make(trained, frozen)`, and notes how to make it again."""
        array = make(trained, frozen)
        self._made[id(array)] = array, _Source(make, trained, frozen)
        return array

    def run(self, layer: Callable[..., jax.Array], weights: Params, x: jax.Array, *others: Any) -> jax.Array:
        """Returns `layer(weights, x, *others)`. Its gradient computes it again, and keeps only `x` until then."""
        leaves, structure = jax.tree.flatten(weights)
        makes, trained, frozen = zip(*map(self._source, leaves), strict=True)

        def of_parts(trained: Any, frozen: Any, x: jax.Array, others: Any) -> jax.Array:
            made = [make(*parts) for make, *parts in zip(makes, trained, frozen, strict=True)]
            return layer(jax.tree.unflatten(structure, made), x, *others)

        def forward(trained: Any, frozen: Any, x: jax.Array, others: Any) -> tuple[jax.Array, Any]:
            late_trained, late_frozen = _after(x, (trained, frozen))
            return of_parts(late_trained, late_frozen, x, others), (trained, frozen, x, others)

        def backward(inputs: Any, cotangent: jax.Array) -> Any:
            trained, frozen, x = _after(cotangent, inputs[:3])
            _, pull_back = jax.vjp(lambda trained, *rest: of_parts(trained, frozen, *rest), trained, x, inputs[3])
            of_trained, of_x, of_others = pull_back(cotangent)
            return of_trained, None, _after(of_trained, of_x), of_others

        in_turn = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        in_turn.defvjp(forward, backward)
        return in_turn(trained, frozen, x, others)

    def _source(self, leaf: jax.Array) -> _Source:
        return self._made[id(leaf)][1] if id(leaf) in self._made else _Source(lambda array, _: array, leaf, None)


def _after(earlier: Any, later: Any) -> Any:
    """The arrays of `later`, which XLA cannot start on until it has those of `earlier`.

    It would else make every layer's weights at the outset. An optimisation barrier does not serve, as the CPU backend
    removes those before it orders the work.
    """
    # XLA cannot fold 0 × x away, since x might be NaN.
    never = sum(0 * leaf.reshape(-1)[0] for leaf in jax.tree.leaves(earlier)) > 0

    def waiting(leaf: jax.Array) -> jax.Array:
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}")  # For arithmetic, a CPU would widen bfloat16 beforehand.
        return (bits | jnp.asarray(never, bits.dtype)).view(leaf.dtype)

    return jax.tree.map(waiting, later)
