import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from biasvec_jax import models, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Selection
from biasvec_jax.storage import tensors
from biasvec_jax.vectors import filters, summary


def noise(tree, seed, size=1.0):
    generator = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: (size * generator.normal(size=leaf.shape)).astype(np.float32), tree)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


SHAPES = {"layer_0": {"up": {"kernel": np.zeros((3, 4)), "bias": np.zeros(4)}}, "word": {"embedding": np.zeros((5, 3))}}


@given(st.integers(0, 1000), st.floats(-100, 100, width=32, allow_subnormal=False))
def test_the_algebra_is_numpys(seed, lam):
    a, b = noise(SHAPES, seed), noise(SHAPES, seed + 1)
    x, y = flat(a), flat(b)
    np.testing.assert_allclose(flat(vectors.diff(a, b)), x - y, atol=1e-6)
    np.testing.assert_allclose(flat(vectors.apply(a, b, lam)), x - lam * y, atol=1e-4)
    np.testing.assert_allclose(flat(vectors.add(a, vectors.scale(b, lam), a)), 2 * x + lam * y, atol=1e-4)
    assert vectors.norm(a) == pytest.approx(np.linalg.norm(x), rel=1e-5)
    assert vectors.cosine(a, b) == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), abs=1e-5)


def test_the_algebra_works_under_jit_and_vmap():
    a, b = noise(SHAPES, 0), noise(SHAPES, 1)
    distance = jax.jit(jax.vmap(lambda lam: vectors.norm(vectors.diff(vectors.apply(a, vectors.diff(b, a), lam), a))))
    np.testing.assert_allclose(distance(jnp.arange(3.0)), np.arange(3) * np.linalg.norm(flat(a) - flat(b)), rtol=1e-5)


def test_the_leaves_left_out_are_pytorchs_layer_norms(family, loaded, folders, tmp_path):
    base = loaded[family]
    tuned = vectors.add(base.params, noise(base.params, 0, 0.01))
    vector = vectors.diff(tuned, base.params)
    tiny.assert_trees_close(vectors.apply(base.params, vector, 0.0), base.params, atol=0)

    for name, params in (("tuned", tuned), ("edited", vectors.apply(base.params, vector, -1.0))):
        models.save(base, params, tmp_path / name)
    before, trained, edited = (
        tiny.torch_model(family, f)[0] for f in (folders[family], *sorted(tmp_path.iterdir())[::-1])
    )
    norms = {
        f"{name}.{leaf}"
        for name, module in before.named_modules()
        if type(module).__name__.endswith("Norm")
        for leaf, _ in module.named_parameters()
    }
    assert {name for name, p in edited.named_parameters() if torch.equal(p, before.get_parameter(name))} == norms
    for name, parameter in edited.named_parameters():
        if name not in norms:
            torch.testing.assert_close(parameter, trained.get_parameter(name), atol=1e-6, rtol=0)


def test_filters_compose(bert):
    def paths(where):
        return {path for path, chosen in tensors.flatten(where.mask(bert.params)).items() if chosen}

    top_mlp = vectors.layer(-1) & vectors.path("*/mlp*") & ~vectors.kind("norm", "bias")
    assert paths(top_mlp) == {"encoder/layer_1/mlp/up/kernel", "encoder/layer_1/mlp/down/kernel"}
    assert len(paths(top_mlp | vectors.kind("embedding"))) == 5
    assert paths(filters.from_selection(Selection(), bert.params)) == paths(~vectors.kind("norm"))


@pytest.mark.parametrize(
    "selection",
    [Selection(layers=(0, 5)), Selection(paths=("atention",)), Selection(kinds=("embedding",), layers=(0,))],
)
def test_a_selection_that_matches_nothing_is_refused(selection, bert):
    with pytest.raises(BiasVecError, match="matches no leaf"):
        filters.from_selection(selection, bert.params)


def test_a_random_vector_has_each_leafs_norm_and_another_direction():
    vector = noise({"a": np.zeros((50, 40)), "b": np.zeros(30)}, 0) | {"zero": np.zeros(3, np.float32)}
    random = vectors.random_like(vector, seed=1)
    tiny.assert_trees_close(jax.tree.map(np.linalg.norm, random), jax.tree.map(np.linalg.norm, vector), atol=1e-4)
    assert abs(vectors.cosine(random, vector)) < 0.1
    assert abs(vectors.cosine(random, vectors.random_like(vector, seed=2))) < 0.1


def test_sketches_keep_the_cosine(bert):
    a = vectors.select(noise(bert.params, 0), filters.NOT_NORM)
    b = vectors.add(a, vectors.select(noise(bert.params, 1), filters.NOT_NORM))
    one, other = summary.summarise(a), summary.summarise(b)
    assert np.corrcoef(one.sketch, other.sketch)[0, 1] == pytest.approx(float(vectors.cosine(a, b)), abs=0.05)
    assert np.linalg.norm([leaf.norm for leaf in one.leaves]) == pytest.approx(float(vectors.norm(a)), rel=1e-5)


def test_a_vector_file_comes_back_whole_or_not_at_all(bert, loaded, tmp_path):
    tree, path = vectors.select(noise(bert.params, 0), filters.NOT_NORM), tmp_path / "v"
    vectors.Vector(tree, bert.name, bert.fingerprint, {"seed": 3}).save(path)
    vector = vectors.Vector.load(path)
    tiny.assert_trees_close(vector.for_model(bert), tree, atol=0)
    assert vector.provenance == {"seed": 3}
    assert not any("norm" in name for name in tensors.read(path)[0])
    with pytest.raises(BiasVecError, match="has other weights"):
        vector.for_model(loaded["albert"])

    content = path.read_bytes()
    for broken, message in [
        (content[:-9], "cut off"),
        (content[:-4] + b"\0\0\0\1", "do not match their hash"),
        (content.replace(b'version\\": 2', b'version\\": 9'), "format version 9"),
        ((bert._folder / "model.safetensors").read_bytes(), "not a biasvec vector"),
    ]:
        path.write_bytes(broken)
        with pytest.raises(BiasVecError, match=message):
            vectors.Vector.load(path)


def test_a_negated_vector_opens_again(bert, tmp_path):
    tree = vectors.scale(vectors.select(bert.params, vectors.kind("bias")), -1)
    vectors.Vector(tree, bert.name, bert.fingerprint).save(tmp_path / "v")
    assert vectors.norm(vectors.diff(vectors.Vector.load(tmp_path / "v"), tree)) == 0
