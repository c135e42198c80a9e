"""SLERP: from weights towards others along an arc, each tensor by itself."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.vectors import leafwise

_STRAIGHT_ABOVE = 0.9995  # For |cos Ω|, as in mergekit. That is an angle of 1.8°.


def slerp(params: Tree, vector: Tree, lam: ArrayLike) -> Params:
    """Moves weights towards θ − V along an arc, as mergekit does. Ω is the angle between a tensor's two values.

    θ' = [sin((1 − λ)Ω) θ + sin(λΩ) (θ − V)] / sin Ω

    Where |cos Ω| > 0.9995 it is θ − λV, so for a small vector it is `apply`.

    Args:
        params: the weights θ.
        vector: V, with the structure of `params`.
        lam: λ.

    Returns:
        The edited weights θ'.
    """
    return leafwise.map_compiled(_along_arc, params, vector, lam)


def count_arcs(params: Tree, vector: Tree) -> jax.Array:
    """How many tensors `slerp` moves along an arc. The others take a straight line."""
    return (jnp.abs(jnp.stack(leafwise.measure(_cosine, params, vector))) <= _STRAIGHT_ABOVE).sum()


def _along_arc(weight: jax.Array, change: jax.Array, lam: jax.Array) -> jax.Array:
    cosine = _cosine(weight, change)
    is_straight = jnp.abs(cosine) > _STRAIGHT_ABOVE
    angle = jnp.arccos(jnp.where(is_straight, 0, cosine))  # The branch that is not taken must have a gradient.
    on_arc = (jnp.sin((1 - lam) * angle) * weight + jnp.sin(lam * angle) * (weight - change)) / jnp.sin(angle)
    return jnp.where(is_straight, weight - lam * change, on_arc)


def _cosine(weight: jax.Array, change: jax.Array) -> jax.Array:
    """That of θ and θ − V. A tensor of zeros is at right angles to any other, unless it stays as it is."""
    goal = weight - change
    squares = jnp.sum(weight**2) * jnp.sum(goal**2)
    cosine = jnp.sum(weight * goal) / jnp.sqrt(jnp.where(squares > 0, squares, 1))
    return jnp.where(jnp.any(change != 0), cosine, 1)
