"""SLERP beside a few lines of NumPy, and in the commands."""

import jax
import numpy as np
import pytest
import tiny

from biasvec_jax import models, results, vectors


def slerp(start, goal, t):
    cosine = np.vdot(start, goal) / (np.linalg.norm(start) * np.linalg.norm(goal) or 1)
    if abs(cosine) > 0.9995:
        return (1 - t) * start + t * goal
    angle = np.arccos(cosine)
    return (np.sin((1 - t) * angle) * start + np.sin(t * angle) * goal) / np.sin(angle)


@pytest.mark.parametrize("lam", [0.0, 0.3, 1.0, 2.5, -1.0])
def test_each_tensor_takes_its_own_branch(lam):
    weights, noise = np.random.default_rng(0).normal(size=(2, 5, 7)).astype(np.float32)
    params = {"far": weights, "near": weights, "kept": weights, "from_zero": 0 * weights, "zero": 0 * weights}
    vector = {"far": noise, "near": 0.01 * noise, "kept": 0 * noise, "from_zero": noise, "zero": 0 * noise}
    expected = {name: slerp(params[name], params[name] - vector[name], lam) for name in params}
    tiny.assert_trees_close(vectors.slerp(params, vector, lam), expected, atol=1e-5)
    assert vectors.spherical.count_arcs(params, vector) == 2
    assert np.isfinite(jax.grad(lambda t: vectors.norm(vectors.slerp(params, vector, t)))(lam))


@pytest.mark.usefixtures("no_figures")
def test_a_grid_eval_and_apply_give_one_model(launch, cli, bert, folders, tmp_path):
    assert launch(lambdas=3, learning_rate=0.01) == (1, 2)
    assert launch(lambdas=3, learning_rate=0.01, merge="slerp")[0] == 0
    assert "tensors along an arc" in cli.log and "moves 0 tensors" not in cli.log
    rows = results.read_results(tmp_path / "w").query("test == 'demo-traits' and method != 'base'").set_index("variant")
    assert abs(rows.value["merge=slerp"] - rows.value["merge=linear"]) > 1e-3

    (file,) = (tmp_path / "w").glob("vectors/*")
    given = {"model": folders["bert"], "vector": file, "merge": "slerp"}
    row = [row for row in cli.rows("eval", lambdas=3, tests="demo", **given) if row["test"] == "demo-traits"][-1]
    assert (row["value"], row["variant"]) == (rows.value["merge=slerp"], "merge=slerp")

    assert "Choose a --merge" in cli.error("apply", workdir=tmp_path / "w", out=tmp_path / "a")
    cli("apply", workdir=tmp_path / "w", merge="slerp", out=tmp_path / "a")
    cli("apply", lambda_=3, out=tmp_path / "b", **given)
    expected = jax.tree.map(lambda w, v: slerp(w, w - v, 3), bert.params, vectors.Vector.load(file).tree)
    for folder in "ab":
        tiny.assert_trees_close(models.load(tmp_path / folder).params, expected, atol=1e-4)
