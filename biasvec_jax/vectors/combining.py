"""Rules that make one vector of several. Each is pure and works under `jit`. λ is applied afterwards."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import randomness
from biasvec_jax.settings.choices import Rule
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.vectors import algebra, leafwise

_DEPENDENT = 1e-10  # A residual with less than this share of its vector's squared norm is rounding noise.


def mean(vectors: Sequence[Tree]) -> Params:
    """Averages vectors.

    Args:
        vectors: trees of one structure.

    Returns:
        (V₁ + … + Vₙ) / n.
    """
    return algebra.scale(algebra.add(*vectors), 1 / len(vectors))


def consensus(vectors: Sequence[Tree]) -> Params:
    """Keeps what several vectors agree on.

    Args:
        vectors: trees of one structure.

    Returns:
        Their mean at the entries where all have the same sign, and zero elsewhere.
    """

    def merge(*leaves: jax.Array) -> jax.Array:
        stacked = jnp.stack(leaves)
        return jnp.where((stacked > 0).all(0) | (stacked < 0).all(0), stacked.mean(0), 0)

    return leafwise.map_leaves(merge, *vectors)


def ties(vectors: Sequence[Tree], density: float = 0.2) -> Params:
    """Merges vectors by TIES (Yadav et al. 2023): trim each, elect a sign, and average what agrees with it.

    Args:
        vectors: trees of one structure.
        density: the share of its non-zero entries that each vector keeps, the largest first.

    Returns:
        At each entry, the mean of the kept values that have the sign of their sum.
    """

    def merge(*leaves: jax.Array) -> jax.Array:
        stacked = jnp.stack(leaves)
        agrees = jnp.sign(stacked) * jnp.sign(stacked.sum(0)) > 0
        return jnp.where(agrees, stacked, 0).sum(0) / jnp.maximum(agrees.sum(0), 1)

    return jax.tree.map(merge, *(_largest(tensors.dense(vector), density) for vector in vectors))


def dare(vectors: Sequence[Tree], density: float = 0.2, seed: int = 0) -> Params:
    """Merges vectors by DARE (Yu et al. 2024): drop entries at random, rescale the rest, and add.

    Args:
        vectors: trees of one structure.
        density: the probability p with which an entry is kept.
        seed: decides which entries those are.

    Returns:
        Σᵢ mᵢ ⊙ Vᵢ / p, where mᵢ is 1 at the kept entries.
    """

    def thin(number: int, path: str, leaf: jax.Array) -> jax.Array:
        bits = randomness.fold("dare", seed, number, path, jnp.arange(leaf.size).reshape(leaf.shape))
        return jnp.where(randomness.chance(bits, density), leaf / density, 0)

    flat = [tensors.flatten(tensors.dense(vector)) for vector in vectors]
    merged = {path: sum(thin(number, path, leaves[path]) for number, leaves in enumerate(flat)) for path in flat[0]}
    return tensors.unflatten(merged)


def orthogonal(vectors: Sequence[Tree]) -> Params:
    """Adds vectors so that what they share counts once.

    Args:
        vectors: trees of one structure. Their order matters.

    Returns:
        The sum of their Gram–Schmidt residuals: each whole vector, less its components along the earlier ones.
    """
    residuals: list[Params] = []
    for vector in vectors:
        residual = vector
        for earlier in residuals:
            size = algebra.dot(earlier, earlier)
            residual = algebra.apply(residual, earlier, algebra.dot(residual, earlier) / jnp.where(size > 0, size, 1))
        is_new = algebra.dot(residual, residual) > _DEPENDENT * algebra.dot(vector, vector)
        residuals.append(algebra.scale(residual, is_new))
    return algebra.add(*residuals)


def by_rule(rule: Rule, vectors: Sequence[Tree], density: float, seed: int) -> Params:
    """Combines vectors by the rule of that name. Only `ties` and `dare` use the density, and only `dare` the seed."""
    return {
        "sum": lambda: algebra.add(*vectors),
        "mean": lambda: mean(vectors),
        "ties": lambda: ties(vectors, density),
        "dare": lambda: dare(vectors, density, seed),
        "consensus": lambda: consensus(vectors),
        "orthogonal": lambda: orthogonal(vectors),
    }[rule]()


def with_norm(vector: Params, norm: float | None, name: str) -> Params:
    """The vector at this norm, or as it is for None. `name` is for the error."""
    if norm is None:
        return vector
    size = float(algebra.norm(vector))
    if not size:
        raise BiasVecError(f"{name} is all zero, so it cannot be scaled to --norm.")
    return algebra.scale(vector, norm / size)


@jax.jit
def _largest(vector: Params, density: float) -> Params:
    """Zeroes all but the largest entries of the whole vector. Those that tie with the last one kept stay too."""
    wanted = jnp.maximum(1, jnp.round(density * _count(vector, jnp.int32(1))))

    def try_bit(step: int, threshold: jax.Array) -> jax.Array:
        raised = threshold | (1 << (30 - step))
        return jnp.where(_count(vector, raised) >= wanted, raised, threshold)

    # Positive floats order as their bits do, so 31 counts find the threshold that a sort of 10⁸ entries would.
    threshold = jax.lax.fori_loop(0, 31, try_bit, jnp.int32(0))
    return jax.tree.map(lambda leaf: jnp.where(_magnitude(leaf) >= threshold, leaf, 0), vector)


def _count(vector: Params, threshold: jax.Array) -> jax.Array:
    """The number of entries whose magnitude reaches the threshold, rounded once to float32.

    A large tree has more than int32 can hold, so the upper and lower halves of the leaves' counts are added apart.
    """
    counts = jnp.stack([(_magnitude(leaf) >= threshold).sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(vector)])
    upper, lower = (half.sum() for half in jnp.divmod(counts, 2**16))
    return (upper + lower // 2**16).astype(jnp.float32) * 2**16 + lower % 2**16


def _magnitude(leaf: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.abs(leaf), jnp.int32)
