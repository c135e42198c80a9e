"""Rules for merging several vectors into one. Each is pure and works under `jit`. λ is applied after merging."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import randomness
from biasvec_jax.settings.choices import Rule
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.vectors import algebra, leafwise

_MIN_RESIDUAL = 1e-10  # A residual with less than this fraction of its vector's squared norm is only rounding error.


def mean(vectors: Sequence[Tree]) -> Params:
    """Averages vectors that have the same structure.

    V = (V₁ + … + Vₙ) / n
    """
    return algebra.scale(algebra.add(*vectors), 1 / len(vectors))


def consensus(vectors: Sequence[Tree]) -> Params:
    """Averages vectors at the entries where all of them have the same sign, and gives zero at the other entries.

    For example, [1, 2, −3] and [3, −2, −1] give [2, 0, −2]. The vectors must have the same structure.
    """

    def merge(*leaves: jax.Array) -> jax.Array:
        stacked = jnp.stack(leaves)
        return jnp.where((stacked > 0).all(0) | (stacked < 0).all(0), stacked.mean(0), 0)

    return leafwise.map_leaves(merge, *vectors)


def ties(vectors: Sequence[Tree], density: float = 0.2) -> Params:
    """Merges vectors with TIES (Yadav et al. 2023).

    Each vector is trimmed to its largest entries by magnitude. At each entry, the sign of the trimmed vectors' sum is
    elected, and the values with that sign are averaged.

    Args:
        vectors: trees with the same structure.
        density: the fraction of its non-zero entries that each vector keeps. 0.2 keeps the largest 20%, counted over
            the whole vector and not per leaf.

    Returns:
        The merged vector.
    """

    def merge(*leaves: jax.Array) -> jax.Array:
        stacked = jnp.stack(leaves)
        agrees = jnp.sign(stacked) * jnp.sign(stacked.sum(0)) > 0
        return jnp.where(agrees, stacked, 0).sum(0) / jnp.maximum(agrees.sum(0), 1)

    return jax.tree.map(merge, *(_keep_largest(tensors.dense(vector), density) for vector in vectors))


def dare(vectors: Sequence[Tree], density: float = 0.2, seed: int = 0) -> Params:
    """Merges vectors with DARE (Yu et al. 2024): drops entries at random, rescales the rest, and adds the vectors.

    V = Σᵢ mᵢ ⊙ Vᵢ / p, where the random mask mᵢ is 1 at the entries that are kept

    Args:
        vectors: trees with the same structure.
        density: the probability p that an entry is kept.
        seed: the random seed of the masks.

    Returns:
        The merged vector.
    """

    def drop_and_rescale(number: int, path: str, leaf: jax.Array) -> jax.Array:
        bits = randomness.fold("dare", seed, number, path, jnp.arange(leaf.size).reshape(leaf.shape))
        return jnp.where(randomness.chance(bits, density), leaf / density, 0)

    flat = [tensors.flatten(tensors.dense(vector)) for vector in vectors]
    merged = {
        path: sum(drop_and_rescale(number, path, leaves[path]) for number, leaves in enumerate(flat))
        for path in flat[0]
    }
    return tensors.unflatten(merged)


def orthogonal(vectors: Sequence[Tree]) -> Params:
    """Adds vectors after Gram–Schmidt orthogonalisation, so that a direction that they share is counted only once.

    V = Σᵢ Rᵢ, where Rᵢ is Vᵢ minus its projections onto R₁, …, Rᵢ₋₁

    The projections are over the whole tree, not per leaf.

    Args:
        vectors: trees with the same structure. The order matters: the first vector is kept in full, and each later
            vector adds only its component orthogonal to the earlier vectors.

    Returns:
        The merged vector.
    """
    residuals: list[Params] = []
    for vector in vectors:
        residual = vector
        for earlier in residuals:
            size = algebra.dot(earlier, earlier)
            residual = algebra.apply(residual, earlier, algebra.dot(residual, earlier) / jnp.where(size > 0, size, 1))
        is_new = algebra.dot(residual, residual) > _MIN_RESIDUAL * algebra.dot(vector, vector)
        residuals.append(algebra.scale(residual, is_new))
    return algebra.add(*residuals)


def by_rule(rule: Rule, vectors: Sequence[Tree], density: float, seed: int) -> Params:
    """Merges vectors with the named rule. Only `ties` and `dare` use `density`, and only `dare` uses `seed`."""
    return {
        "sum": lambda: algebra.add(*vectors),
        "mean": lambda: mean(vectors),
        "ties": lambda: ties(vectors, density),
        "dare": lambda: dare(vectors, density, seed),
        "consensus": lambda: consensus(vectors),
        "orthogonal": lambda: orthogonal(vectors),
    }[rule]()


def with_norm(vector: Params, norm: float | None, name: str) -> Params:
    """Rescales a vector to the given norm, or returns it unchanged if `norm` is None. `name` is used in the error."""
    if norm is None:
        return vector
    size = float(algebra.norm(vector))
    if not size:
        raise BiasVecError(f"{name} is all zero, so it cannot be scaled to --norm.")
    return algebra.scale(vector, norm / size)


@jax.jit
def _keep_largest(vector: Params, density: float) -> Params:
    """Zeroes all but the largest entries of the whole vector. Entries that tie with the smallest kept one are kept."""
    wanted = jnp.maximum(1, jnp.round(density * _count(vector, jnp.int32(1))))

    def try_bit(step: int, threshold: jax.Array) -> jax.Array:
        raised = threshold | (1 << (30 - step))
        return jnp.where(_count(vector, raised) >= wanted, raised, threshold)

    # Positive floats are ordered like their bit patterns, so the threshold can be found bit by bit with 31 counts,
    # instead of by sorting 10⁸ entries.
    threshold = jax.lax.fori_loop(0, 31, try_bit, jnp.int32(0))
    return jax.tree.map(lambda leaf: jnp.where(_magnitude_bits(leaf) >= threshold, leaf, 0), vector)


def _count(vector: Params, threshold: jax.Array) -> jax.Array:
    """Counts the entries whose magnitude is at least the threshold. The total is rounded to float32 only once.

    A large tree has more entries than int32 can count, so the upper and lower 16 bits of the per-leaf counts are summed
    separately.
    """
    counts = jnp.stack([(_magnitude_bits(leaf) >= threshold).sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(vector)])
    upper, lower = (half.sum() for half in jnp.divmod(counts, 2**16))
    return (upper + lower // 2**16).astype(jnp.float32) * 2**16 + lower % 2**16


def _magnitude_bits(leaf: jax.Array) -> jax.Array:
    """The bit pattern of each |entry| as an int32, which is ordered in the same way as the magnitudes."""
    return jax.lax.bitcast_convert_type(jnp.abs(leaf), jnp.int32)
