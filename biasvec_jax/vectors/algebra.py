"""Arithmetic on weight trees.

Every function is pure, and works under `jit`, `grad` and `vmap`. Each takes nested dicts or a `Vector`, and returns
nested dicts. It computes in float32, and what is linear leaves a low-rank vector in that form.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from biasvec_jax.errors import BiasVecError, first_line
from biasvec_jax.storage.deferred import LowRank, Unread, widened
from biasvec_jax.storage.tensors import Params, Tree, plain
from biasvec_jax.vectors import leafwise
from biasvec_jax.vectors.filters import NOT_NORM, Filter
from biasvec_jax.vectors.leafwise import map_leaves


def diff(tuned: Tree, base: Tree, where: Filter = NOT_NORM) -> Params:
    """Returns the change that training made: the bias vector of Shirafuji et al. (2025).

    V = θ_tuned − θ

    Args:
        tuned: the weights after training.
        base: the weights before it.
        where: the leaves to keep. By default, all but LayerNorm's.

    Returns:
        V, with zeros at the leaves that are left out.
    """
    return select(map_leaves(_subtract, tuned, base, is_linear=True), where)


def apply(params: Tree, vector: Tree, lam: ArrayLike | Params) -> Params:
    """Subtracts a multiple of a vector from weights. One compiled program serves every λ and every vector.

    θ' = θ − λV

    Args:
        params: the weights θ.
        vector: V, with the structure of `params`.
        lam: λ. A negative one adds the vector. It may also be a tree with a λ for each leaf, or for whole subtrees, as
            `{"encoder": 1.0, "lm_head": 0.0}`. `jax.grad` then gives the effect of each leaf's λ.

    Returns:
        The edited weights θ'.

    Example:
        lambdas = jax.tree.map(lambda _: 1.0, model.params)
        slopes = jax.grad(lambda lambdas: bias(vectors.apply(model.params, vector, lambdas)))(lambdas)
    """
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(lam)):
        return leafwise.map_compiled(_subtract_multiple, params, vector, lam)
    try:
        of_each_leaf = jax.tree.map(lambda one, part: jax.tree.map(lambda _: one, part), plain(lam), plain(params))
    except ValueError as error:
        raise BiasVecError(f"A tree of λ must have the keys of the weights: {first_line(error)}") from error
    return leafwise.map_leaves(_compiled_subtract_multiple, params, vector, of_each_leaf)


def select(vector: Tree, where: Filter) -> Params:
    """Keeps some leaves of a vector, and sets the others to zero.

    Args:
        vector: a tree of weights.
        where: the leaves to keep. It must accept at least one.

    Returns:
        A tree of the same structure, so that nothing compiles again.
    """
    mask = where.mask(vector)
    if not any(jax.tree.leaves(mask)):
        raise BiasVecError("The filter accepts no leaf, so the vector would be zero. Check its layers and paths.")
    return jax.tree.map(lambda leaf, keep: leaf if keep else _zeros_like(leaf), plain(vector), mask)


def scale(vector: Tree, factor: ArrayLike) -> Params:
    """Multiplies a vector by a number.

    Args:
        vector: V.
        factor: a scalar c.

    Returns:
        cV.
    """
    return map_leaves(lambda leaf: leaf * factor, vector, is_linear=True)


def add(first: Tree, *others: Tree) -> Params:
    """Adds trees leaf by leaf.

    Args:
        first: weights or a vector.
        *others: trees of the same structure.

    Returns:
        Their sum.
    """
    return map_leaves(lambda leaf, *rest: sum(rest, leaf), first, *others, is_linear=True)


def dot(a: Tree, b: Tree) -> jax.Array:
    """Returns the inner product of two trees, over all their leaves together.

    a · b = Σᵢ aᵢ bᵢ

    Args:
        a: a tree of weights.
        b: another of the same structure.

    Returns:
        A scalar.
    """
    return jnp.sum(jnp.stack(leafwise.measure(_inner_product, a, b)))


def norm(vector: Tree) -> jax.Array:
    """Returns the Euclidean norm of a tree, over all its leaves together.

    ‖V‖ = √(V · V)

    Args:
        vector: V.

    Returns:
        A scalar.
    """
    return jnp.sqrt(dot(vector, vector))


def cosine(a: Tree, b: Tree) -> jax.Array:
    """Returns the cosine of the angle between two trees.

    cos = a · b / (‖a‖ ‖b‖)

    Args:
        a: a tree of weights.
        b: another of the same structure.

    Returns:
        A scalar from −1 to 1, or NaN if either tree is zero.
    """
    return dot(a, b) / (norm(a) * norm(b))


def random_like(vector: Tree, seed: int) -> Params:
    """Returns a random direction of the same size as a vector, to serve as its control.

    Args:
        vector: gives each leaf's shape and norm.
        seed: decides the direction.

    Returns:
        Gaussian noise, scaled so that each leaf has the norm that it has in `vector`. A leaf of low rank gets two
        Gaussian factors.
    """
    leaves, structure = jax.tree.flatten(plain(vector))
    keys = jax.random.split(jax.random.key(seed), len(leaves))
    return jax.tree.unflatten(structure, map(_random_leaf, keys, leaves))


def _random_leaf(key: jax.Array, leaf: Any) -> Any:
    if not isinstance(leaf, LowRank):
        return _noise_like(key, widened(leaf))
    down_key, up_key = jax.random.split(key)
    noise = LowRank(jax.random.normal(down_key, leaf.down.shape), jax.random.normal(up_key, leaf.up.shape))
    return noise * (jnp.linalg.norm(leaf.array()) / jnp.linalg.norm(noise.array()))


@jax.jit
def _noise_like(key: jax.Array, leaf: jax.Array) -> jax.Array:
    # Adding 0 × leaf changes no number. It makes XLA shard the noise as the leaf is sharded, and not draw it whole.
    noise = jax.random.normal(key, leaf.shape, leaf.dtype) + 0 * leaf
    return noise * jnp.sqrt(jnp.sum(leaf**2) / jnp.sum(noise**2))


def _zeros_like(leaf: Any) -> Any:
    if isinstance(leaf, Unread):
        return Unread.zeros(leaf.shape)
    return leaf * 0 if isinstance(leaf, LowRank) else jnp.zeros_like(leaf)


def _subtract(first: Any, second: Any) -> Any:
    return first - second if isinstance(first, LowRank) else jnp.subtract(first, second)


def _subtract_multiple(weight: jax.Array, change: jax.Array, lam: ArrayLike) -> jax.Array:
    return weight - lam * change


_compiled_subtract_multiple = jax.jit(_subtract_multiple)


def _inner_product(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.sum(first * second)
