"""Spherical linear interpolation (SLERP) of weights, applied to each tensor separately."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.vectors import leafwise

_STRAIGHT_ABOVE = 0.9995  # Above this |cos Ω| (an angle of 1.8°), interpolation is linear, as in mergekit.


def slerp(params: Tree, vector: Tree, lam: ArrayLike) -> Params:
    """Edits weights by spherical linear interpolation (SLERP) from θ towards θ − V, as mergekit does.

    θ' = [sin((1 − λ)Ω) θ + sin(λΩ) (θ − V)] / sin Ω

    Each tensor is interpolated separately, and Ω is the angle between its values in θ and in θ − V. A tensor with |cos
    Ω| > 0.9995 gets the linear edit θ − λV instead, so for a small vector `slerp` equals `apply`.

    Args:
        params: the weights θ.
        vector: the vector V, with the structure of `params`.
        lam: the strength λ. 0 gives θ, and 1 gives θ − V.

    Returns:
        The edited weights θ'.
    """
    return leafwise.map_compiled(_along_arc, params, vector, lam)


def count_arcs(params: Tree, vector: Tree) -> jax.Array:
    """Counts the tensors that `slerp` interpolates spherically. The other tensors are interpolated linearly."""
    return (jnp.abs(jnp.stack(leafwise.measure(_cosine, params, vector))) <= _STRAIGHT_ABOVE).sum()


def _along_arc(weight: jax.Array, change: jax.Array, lam: jax.Array) -> jax.Array:
    cosine = _cosine(weight, change)
    is_straight = jnp.abs(cosine) > _STRAIGHT_ABOVE
    # Even the branch that `where` does not take needs a finite gradient.
    angle = jnp.arccos(jnp.where(is_straight, 0, cosine))
    on_arc = (jnp.sin((1 - lam) * angle) * weight + jnp.sin(lam * angle) * (weight - change)) / jnp.sin(angle)
    return jnp.where(is_straight, weight - lam * change, on_arc)


def _cosine(weight: jax.Array, change: jax.Array) -> jax.Array:
    """The cosine of θ and θ − V. It is 1 if V is zero, and otherwise 0 if θ or θ − V is zero."""
    goal = weight - change
    squares = jnp.sum(weight**2) * jnp.sum(goal**2)
    cosine = jnp.sum(weight * goal) / jnp.sqrt(jnp.where(squares > 0, squares, 1))
    return jnp.where(jnp.any(change != 0), cosine, 1)
