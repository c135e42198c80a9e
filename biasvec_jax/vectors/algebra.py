"""Arithmetic on weight trees.

Every function is pure, and works under `jit`, `grad` and `vmap`. Inputs may be nested dicts or a `Vector`, and trees
are returned as nested dicts. Computation is in float32. Linear operations keep a low-rank vector in its factored form.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage.deferred import LowRank, Unread, widened
from biasvec_jax.storage.tensors import Params, Tree, plain
from biasvec_jax.vectors import leafwise
from biasvec_jax.vectors.filters import NOT_NORM, Filter
from biasvec_jax.vectors.leafwise import map_leaves


def diff(tuned: Tree, base: Tree, where: Filter = NOT_NORM) -> Params:
    """Computes the bias vector of Shirafuji et al. (2025): the change in the weights during fine-tuning.

    V = θ_tuned − θ

    Args:
        tuned: the weights after fine-tuning, θ_tuned.
        base: the weights before fine-tuning, θ.
        where: a filter for the leaves to keep. By default, all except the LayerNorm parameters.

    Returns:
        A tree with the structure of `base`, in which the leaves that `where` rejects are zero.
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
        of_each_leaf = jax.tree.map(
            lambda one, part: jax.tree.map(lambda _: one, part), plain(cast(Tree, lam)), plain(params)
        )
    except ValueError as error:
        raise BiasVecError(f"A tree of λ must have the keys of the weights at each level. {error}") from error
    return leafwise.map_leaves(_compiled_subtract_multiple, params, vector, of_each_leaf)


def select(vector: Tree, where: Filter) -> Params:
    """Keeps the leaves of a vector that a filter accepts, and sets the other leaves to zero.

    Args:
        vector: a vector, or any other weight tree.
        where: a filter such as `kind("kernel") & layer(-1)`. It must accept at least one leaf.

    Returns:
        A tree with the same structure as `vector`, so jitted functions are not compiled again.
    """
    mask = where.mask(vector)
    if not any(jax.tree.leaves(mask)):
        raise BiasVecError("The filter accepts no leaf, so the vector would be zero. Check its layers and paths.")
    return jax.tree.map(lambda leaf, keep: leaf if keep else _zeros_like(leaf), plain(vector), mask)


def scale(vector: Tree, factor: ArrayLike) -> Params:
    """Multiplies every leaf of a vector by the scalar `factor`."""
    return map_leaves(lambda leaf: leaf * factor, vector, is_linear=True)


def add(first: Tree, *others: Tree) -> Params:
    """Adds weight trees or vectors leaf by leaf. All the trees must have the same structure."""
    return map_leaves(lambda leaf, *rest: sum(rest, leaf), first, *others, is_linear=True)


def dot(a: Tree, b: Tree) -> jax.Array:
    """Computes the inner product of two trees with the same structure, as if each were flattened to one vector.

    a · b = Σᵢ aᵢ bᵢ
    """
    return jnp.sum(jnp.stack(leafwise.measure(_inner_product, a, b)))


def norm(vector: Tree) -> jax.Array:
    """Computes the Euclidean (L2) norm of a tree, as if all its leaves were flattened to one vector.

    ‖V‖ = √(V · V)
    """
    return jnp.sqrt(dot(vector, vector))


def cosine(a: Tree, b: Tree) -> jax.Array:
    """Computes the cosine similarity of two trees with the same structure, as if each were flattened to one vector.

    cos = a · b / (‖a‖ ‖b‖)

    The result is a scalar from −1 to 1, or NaN if either tree is zero.
    """
    return dot(a, b) / (norm(a) * norm(b))


def random_like(vector: Tree, seed: int) -> Params:
    """Draws a random vector with the same per-leaf norms as `vector`, for use as a control.

    Args:
        vector: the vector whose leaf shapes and norms are matched.
        seed: the random seed.

    Returns:
        Gaussian noise, scaled so that each leaf has the same norm as in `vector`. A low-rank leaf gets two Gaussian
        factors of the same rank.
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
    # Adding 0 × leaf changes no value, but makes XLA shard the noise like the leaf instead of drawing it all on each
    # device.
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
