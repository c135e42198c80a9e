"""Arithmetic on weight trees. Every function is pure, and works under `jit` and `vmap`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from biasvec_jax.errors import BiasVecError
from biasvec_jax.tensors import Params
from biasvec_jax.vectors.filters import NOT_NORM, Filter


def diff(tuned: Params, base: Params, where: Filter = NOT_NORM) -> Params:
    """The bias vector V = θ_tuned − θ (Shirafuji et al. 2025), with zeros at the leaves left out."""
    return select(jax.tree.map(jnp.subtract, tuned, base), where)


@jax.jit
def apply(params: Params, vector: Params, lam: ArrayLike) -> Params:
    """θ − λV. One compiled program serves every λ and every vector."""
    return jax.tree.map(lambda weight, change: weight - lam * change, params, vector)


def select(vector: Params, where: Filter) -> Params:
    """Zeroes the leaves that `where` rejects. The tree keeps its structure, so nothing recompiles."""
    if not any(jax.tree.leaves(mask := where.mask(vector))):
        raise BiasVecError("The filter accepts no leaf, so the vector would be zero. Check its layers and paths.")
    return jax.tree.map(lambda leaf, keep: leaf if keep else jnp.zeros_like(leaf), vector, mask)


def scale(vector: Params, factor: ArrayLike) -> Params:
    return jax.tree.map(lambda leaf: factor * leaf, vector)


def add(first: Params, *others: Params) -> Params:
    return jax.tree.map(lambda leaf, *rest: sum(rest, leaf), first, *others)


@jax.jit
def dot(a: Params, b: Params) -> jax.Array:
    """The inner product over all leaves together."""
    return jnp.sum(jnp.stack(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y), a, b))))


def norm(vector: Params) -> jax.Array:
    """The Euclidean norm over all leaves together."""
    return jnp.sqrt(dot(vector, vector))


def cosine(a: Params, b: Params) -> jax.Array:
    return dot(a, b) / (norm(a) * norm(b))


def random_like(vector: Params, seed: int) -> Params:
    """A control: a Gaussian direction with the same norm as `vector` in each leaf."""
    leaves, structure = jax.tree.flatten(vector)
    keys = jax.random.split(jax.random.key(seed), len(leaves))
    return jax.tree.unflatten(structure, map(_random_leaf, keys, leaves))


@jax.jit
def _random_leaf(key: jax.Array, leaf: jax.Array) -> jax.Array:
    noise = jax.random.normal(key, leaf.shape, leaf.dtype)
    return noise * jnp.sqrt(jnp.sum(leaf**2) / jnp.sum(noise**2))
