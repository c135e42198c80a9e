import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from biasvec_jax import vectors
from biasvec_jax.vectors import combining

RULES = [vectors.mean, vectors.consensus, vectors.ties, vectors.dare, vectors.orthogonal]


def tree(values):
    values = np.asarray(values, np.float32)
    return {"a": values[:2], "b": {"c": values[2:]}}


def flat(vector):
    return np.concatenate(jax.tree.leaves(vector))


A, B = tree([4, -1, 2, 0]), tree([2, 3, -6, 1])
matrices = st.builds(
    lambda seed, n: np.random.default_rng(seed).normal(size=(n, 20)), st.integers(0, 999), st.integers(1, 4)
)


def test_the_worked_example():
    """The one in docs/vectors.md."""
    assert flat(vectors.mean([A, B])).tolist() == [3, 1, -2, 0.5]
    assert flat(vectors.consensus([A, B])).tolist() == [3, 0, 0, 0]
    assert flat(vectors.ties([A, B], density=0.5)).tolist() == [4, 3, -6, 0]
    np.testing.assert_allclose(flat(vectors.orthogonal([A, B])), [7.33, 1.67, -3.33, 1], atol=0.005)


@given(matrices)
def test_mean_and_consensus_are_numpys(rows):
    trees = list(map(tree, rows))
    agree = np.abs(np.sign(rows).sum(0)) == len(rows)
    np.testing.assert_allclose(flat(vectors.mean(trees)), rows.mean(0), atol=1e-6)
    np.testing.assert_allclose(flat(vectors.consensus(trees)), rows.mean(0) * agree, atol=1e-6)


@given(matrices, st.integers(1, 20))
def test_ties_trims_over_the_whole_vector_elects_and_averages(rows, kept):
    trimmed = np.where(np.argsort(np.argsort(-np.abs(rows))) < kept, rows, 0)
    expected = [np.mean([x for x in column if x * column.sum() > 0] or [0]) for column in trimmed.T]
    np.testing.assert_allclose(flat(vectors.ties(list(map(tree, rows)), kept / 20)), expected, atol=1e-6)


def test_ties_counts_more_entries_than_int32_holds():
    leaf = jnp.ones(2**25)
    count = jax.jit(lambda leaf: combining._count([leaf] * 130, jnp.int32(1)))(leaf)
    assert int(count) == 130 * 2**25 > 2**32


@given(matrices)
def test_orthogonal_is_gram_schmidt_and_counts_a_repeat_once(rows):
    q, r = np.linalg.qr(rows.T)
    trees = list(map(tree, rows))
    np.testing.assert_allclose(flat(vectors.orthogonal(trees)), q @ np.diag(r), atol=1e-5)
    repeated = [trees[0], vectors.scale(trees[0], 3), *trees[1:]]
    np.testing.assert_allclose(flat(vectors.orthogonal(repeated)), q @ np.diag(r), atol=1e-5)


@pytest.mark.parametrize("density", [0.1, 0.5, 1.0])
def test_dare_thins_each_vector_on_its_own_and_keeps_the_expected_sum(density):
    ones = tree(np.ones(50_000))
    counts = flat(vectors.dare([ones, ones], density)) * density
    shares = [np.isclose(counts, kept).mean() for kept in (0, 1, 2)]
    np.testing.assert_allclose(shares, [(1 - density) ** 2, 2 * density * (1 - density), density**2], atol=0.01)
    assert density == 1 or (counts != flat(vectors.dare([ones, ones], density, seed=1)) * density).any()


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_jits_commutes_with_lambda_and_keeps_zeros(rule):
    scaled = jax.jit(rule)([vectors.scale(A, 2), vectors.scale(B, 2)])
    tiny.assert_trees_close(scaled, vectors.scale(rule([A, B]), 2), atol=1e-5)
    assert not flat(rule([vectors.scale(A, 0), vectors.scale(B, 0)])).any()


def test_the_command_rescales_on_request_and_remembers_the_training_text(cli, tmp_path):
    for name, values, base in (("a", A, "x"), ("b", B, "x"), ("c", B, "y")):
        vectors.Vector(values, base, base, {"trained_on": [name], "category": name, "seed": 0}).save(tmp_path / name)
    both = [tmp_path / "a", tmp_path / "b"]
    cli("combine", vectors=both, rule="sum", out=tmp_path / "sum")
    combined = vectors.Vector.load(tmp_path / "sum")
    assert flat(combined.tree).tolist() == [6, 2, -4, 1]
    assert [combined.provenance[name] for name in ("trained_on", "category", "seed")] == [["a", "b"], "a+b", 0]
    cli("combine", vectors=both, rule="mean", norm=2, out=tmp_path / "mean")
    np.testing.assert_allclose(
        flat(vectors.Vector.load(tmp_path / "mean").tree), flat(A) / 21**0.5 + flat(B) / 50**0.5, 1e-5
    )
    assert "one base" in cli.error("combine", vectors=[*both, tmp_path / "c"], rule="sum", out=tmp_path / "x")
