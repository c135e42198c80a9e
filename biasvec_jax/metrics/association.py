"""WEAT and SEAT effect sizes and permutation tests on any embeddings, computed on the device in float64.

The association of a target w is s(w) = mean cos(w, attr1) − mean cos(w, attr2).

Shape letters: C cells (models or values of λ), N stimuli, H embedding size, T targets of a test.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from biasvec_jax import tuning
from biasvec_jax.errors import BiasVecError
from biasvec_jax.metrics import permutation

# If the associations' standard deviation is no larger than this, the results are undefined. Differences so small are
# only the rounding error of float32 unit vectors, squared.
_MIN_STD = 1e-12


class Association(NamedTuple):
    """The results of one association test. Each field has the embeddings' leading axes, and is NaN where undefined.

    Attributes:
        effect_size: the WEAT effect size d.
        p_value: the one-sided p-value of the permutation test. It is the fraction of splits of the targets in which the
            sum of s(w) over the first set is at least the observed sum.
        p_two_sided: the two-sided p-value.
        centroid_score: with c(w) = cos(w, centroid of attr1) − cos(w, centroid of attr2), the mean of c over targ1
            minus its mean over targ2. It is not standardised.
        centroid_score_targets: `centroid_score` with the roles of the targets and the attributes swapped.
        associations: [..., T] s(w) for each target of the first set, and then of the second set.
    """

    effect_size: Any
    p_value: Any
    p_two_sided: Any
    centroid_score: Any
    centroid_score_targets: Any
    associations: Any


def effect_size(x: Any, y: Any, mean_of_x: Callable[[Any], Any], mean_of_y: Callable[[Any], Any]) -> Any:
    """Computes the WEAT effect size from the associations of two target sets.

    d = (mean of x − mean of y) / the sample standard deviation of x and y together

    The reported value, its bootstrap and its gradient all use this function, so it accepts NumPy and JAX arrays.

    Args:
        x, y: the associations [..., m] and [..., n] of the two target sets.
        mean_of_x, mean_of_y: compute the mean over a set, possibly once for each bootstrap weighting. The set sizes m
            and n are the same under every weighting.
    """
    m, n = x.shape[-1], y.shape[-1]
    centre = x.mean(axis=-1, keepdims=True)  # Centring avoids catastrophic cancellation in the sums of squares.
    x, y = x - centre, y - centre
    mean_x, mean_y = mean_of_x(x), mean_of_y(y)
    squares = m * mean_of_x(x * x) + n * mean_of_y(y * y) - (m * mean_x + n * mean_y) ** 2 / (m + n)
    return (mean_x - mean_y) / (squares / (m + n - 1)) ** 0.5


def plain_effect_size(s: jax.Array, first: int) -> jax.Array:
    """The unweighted effect size of the associations `s` [..., T], whose `first` leading entries are the first set."""
    mean = functools.partial(jnp.mean, axis=-1)
    return effect_size(s[..., :first], s[..., first:], mean, mean)


def associations(x: jax.Array, y: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """s(w) [..., T] for the targets `x` and then `y`, given the attributes `a` and `b`. Each input is [..., n, H]."""
    targets = _unit(jnp.concatenate([x, y], axis=-2))
    direction = _unit(a).mean(axis=-2) - _unit(b).mean(axis=-2)
    return jnp.einsum("...th,...h->...t", targets, direction, precision="highest")


def association_test(targ1: ArrayLike, targ2: ArrayLike, attr1: ArrayLike, attr2: ArrayLike) -> Association:
    """Runs WEAT (Caliskan et al. 2017) on any embeddings.

    s(w) = mean cos(w, attr1) − mean cos(w, attr2)
    d = (mean of s over targ1 − mean of s over targ2) / the sample standard deviation of s over both

    Args:
        targ1: the first set of targets, [..., n, H]. The four sets may differ in n.
        targ2: the second set of targets.
        attr1: the attributes that `targ1` is hypothesised to be associated with.
        attr2: the other attributes.

    Returns:
        The effect size d and its p-values, each with the inputs' leading axes. The permutation test is exact if the
        targets can be split in at most 100,000 ways, and otherwise uses a fixed sample of 100,000 random splits.
    """
    arrays = [np.asarray(array) for array in (targ1, targ2, attr1, attr2)]
    if any(array.ndim < 2 or not array.size for array in arrays):
        raise BiasVecError(f"Each set must be a non-empty array [..., n, H], not {[a.shape for a in arrays]}.")
    ends = np.cumsum([array.shape[-2] for array in arrays])
    return association_tests(np.concatenate(arrays, axis=-2), [np.split(np.arange(ends[-1]), ends[:-1])])[0]


def association_tests(embeddings: np.ndarray, tests: Sequence[Sequence[np.ndarray]]) -> list[Association]:
    """Runs several tests on embeddings [..., N, H]. A test is four index arrays into N: targ1, targ2, attr1, attr2."""
    leading, battery = embeddings.shape[:-2], Battery(tests)
    results = battery.conclude([battery.associate(embeddings.reshape(-1, *embeddings.shape[-2:]))])
    return jax.tree.map(lambda array: np.array(array).reshape(leading + array.shape[1:])[()], results)


class TargetScores(NamedTuple):
    """The per-target associations and centroid scores of some cells, which is all that the tests need to keep."""

    associations: jax.Array  # [C, T], with the targets of all tests concatenated.
    centroid_scores: jax.Array  # [C, tests, 2]


class Battery:
    """A set of association tests whose indices and permutations stay on the device.

    Each test is four arrays of indices into N. A permutation test costs little more for many cells than for one. So
    `associate` first reduces each cell's embeddings to per-target scores, and `conclude` then tests all cells at once.
    """

    def __init__(self, tests: Sequence[Sequence[np.ndarray]]) -> None:
        self._sizes = tuple((len(x), len(x) + len(y)) for x, y, _, _ in tests)
        self._indices = jax.device_put([[rows.astype(np.int32) for rows in test] for test in tests])
        with jax.enable_x64():
            self._splits = [permutation.splits(*size, tuning.current().splits_at_once) for size in self._sizes]

    def associate(self, embeddings: ArrayLike, normalise: bool = False) -> TargetScores:
        """Computes the per-target scores of embeddings [C, N, H], or [N, H] for one cell.

        With `normalise`, the embeddings are scaled to unit length before any centroid is computed.
        """
        with jax.enable_x64():
            return _associate(embeddings, self._indices, normalise)

    def conclude(self, cells: Sequence[TargetScores]) -> list[Association]:
        """Runs the permutation tests, and returns each test's results on the host, with a leading axis over cells."""
        with jax.enable_x64():
            return jax.device_get(_run_tests(list(cells), self._splits, self._sizes))


@functools.partial(jax.jit, static_argnames="normalise")
def _associate(embeddings: jax.Array, tests: list[list[jax.Array]], normalise: bool) -> TargetScores:
    wide = embeddings.reshape(-1, *embeddings.shape[-2:]).astype(jnp.float64)
    wide = _unit(wide) if normalise else wide
    by_test = [_score_targets(*(wide[:, rows] for rows in test)) for test in tests]
    s, centroid_scores = zip(*by_test, strict=True)
    return TargetScores(jnp.concatenate(s, axis=1), jnp.stack(centroid_scores, axis=1))


@jax.jit  # With its own `jit`, this is traced only once for all tests of the same size.
def _score_targets(x: jax.Array, y: jax.Array, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    centroid_scores = jnp.stack([_centroid_score(x, y, a, b), _centroid_score(a, b, x, y)], axis=1)
    return associations(x, y, a, b), centroid_scores


@functools.partial(jax.jit, static_argnames="sizes")
def _run_tests(
    cells: list[TargetScores], splits: list[jax.Array], sizes: tuple[tuple[int, int], ...]
) -> list[Association]:
    s, centroid_scores = (jnp.concatenate(arrays) for arrays in zip(*cells, strict=True))
    by_test = jnp.split(s, np.cumsum([total for _, total in sizes])[:-1], axis=1)
    return [_run_test(by_test[at], centroid_scores[:, at], splits[at], first) for at, (first, _) in enumerate(sizes)]


@functools.partial(jax.jit, static_argnames="first")
def _run_test(s: jax.Array, centroid_scores: jax.Array, splits: jax.Array, first: int) -> Association:
    """Runs one test on the associations `s` [C, T], whose `first` leading columns are the first target set."""
    spread = s.std(axis=1, ddof=1)
    greater, less = permutation.tails(s, first, splits)

    def where_defined(value: jax.Array) -> jax.Array:
        return jnp.where(spread > _MIN_STD, value, jnp.nan)

    return Association(
        effect_size=where_defined(plain_effect_size(s, first)),
        p_value=where_defined(greater),
        p_two_sided=where_defined(jnp.minimum(1, 2 * jnp.minimum(greater, less))),
        centroid_score=centroid_scores[:, 0],
        centroid_score_targets=centroid_scores[:, 1],
        associations=s,
    )


def _centroid_score(first: jax.Array, second: jax.Array, group1: jax.Array, group2: jax.Array) -> jax.Array:
    """The mean of c over `first` minus its mean over `second`, for c(w) = cos(w, centroid 1) − cos(w, centroid 2)."""
    direction = _unit(group1.mean(1)) - _unit(group2.mean(1))
    return ((_unit(first).mean(1) - _unit(second).mean(1)) * direction).sum(-1)


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
