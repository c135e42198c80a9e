"""The ways to save memory change no result."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import sharded
import tiny
from test_processes import AS_ON_GPUS, has_checkpoint, job

from biasvec_jax import models, results, training, tuning, vectors
from biasvec_jax.inference import forward
from biasvec_jax.settings import Execution, Recipe
from biasvec_jax.storage import tensors

RECIPE = Recipe(epochs=2, batch_size=4, learning_rate=1e-3, warmup_steps=0)


def assert_same_training(ours, theirs, base):
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-5)
    kernels = [vectors.diff(run.params, base.params, vectors.kind("kernel", "embedding")) for run in (ours, theirs)]
    assert vectors.cosine(*kernels) > 0.9999


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mpnet", "albert"])
def test_computing_the_layers_again_gives_the_same_weights(family, loaded):
    plain = training.train(loaded[family], sharded.TEXTS[:8], RECIPE)
    with tuning.using(Execution(remat=True)):
        assert_same_training(training.train(loaded[family], sharded.TEXTS[:8], RECIPE), plain, loaded[family])


@pytest.mark.slow
def test_a_bfloat16_base_trains_as_it_does_in_float32(loaded, tmp_path):
    models.save(loaded["llama"], loaded["llama"].params, tmp_path / "m", dtype="bfloat16")
    whole = models.load(tmp_path / "m")
    with tuning.using(Execution(base_dtype="bfloat16")):
        half = training.train(models.load(tmp_path / "m"), tiny.SENTENCES, RECIPE)
    assert_same_training(half, training.train(whole, tiny.SENTENCES, RECIPE), whole)


def test_a_loss_in_chunks_has_the_same_gradient_and_never_holds_all_logits(loaded, monkeypatch):
    class Retraced(training.LanguageModelling):
        pass

    model = loaded["llama"]
    plain = training.train(model, tiny.SENTENCES, RECIPE)
    monkeypatch.setattr(forward, "LOGITS_AT_ONCE", 7 * model.config.vocab_size)
    shapes, at_labels = [], forward._at_labels
    monkeypatch.setattr(
        forward, "_at_labels", lambda logits, *given: shapes.append(logits.shape) or at_labels(logits, *given)
    )
    assert_same_training(training.train(model, tiny.SENTENCES, RECIPE, objective=Retraced()), plain, model)
    assert max(shapes) == (7, model.config.vocab_size)


def test_a_dry_run_estimates_at_least_what_training_must_hold(cli, bert, folders, tmp_path):
    flags = {"model": folders["bert"], "out": tmp_path / "t", "dry_run": True, **tiny.QUICK}
    (row,) = cli.rows("train", **flags)
    assert 5 * tensors.float32_size_of(bert.params) < row["estimated_gb_per_device"] * 1e9 < 1e8
    assert "--fsdp=3 must divide the number of devices" in cli.error("train", **flags, fsdp=3)


def run_script(devices, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, sharded.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def on_one_device(folders):
    return sharded.study(folders["llama"], fsdp=1)


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "fsdp"), [(1, 2), (2, 4)])
def test_four_devices_that_share_the_weights_give_one_devices_results(processes, fsdp, on_one_device, folders):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    places = [(coordinator, rank) for rank in range(2)] if processes == 2 else [()]
    for process in [run_script(4 // processes, folders["llama"], fsdp, *place) for place in places]:
        found = json.loads(tiny.finish(process)[0].splitlines()[-1])
        assert found["share"] == pytest.approx(1 / fsdp, abs=0.01)
        for name in ("own", "low_rank"):
            np.testing.assert_allclose(found[name], on_one_device[name], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_sharded_checkpoint_resumes_on_other_meshes(spawn, cli, bert, folders, tmp_path):
    flags = {"model": folders["bert"], **tiny.QUICK, "epochs": 10}
    cli("train", **flags, out=tmp_path / "straight")
    flags["out"] = tmp_path / "tuned"
    process = spawn("train", devices=4, fsdp=2, checkpoint_every=3, **AS_ON_GPUS, **flags)
    tiny.wait_for(lambda: has_checkpoint(tmp_path), process)
    process.send_signal(signal.SIGTERM)
    tiny.finish(process, 128 + signal.SIGTERM)
    for process in job(spawn, fsdp=4, **flags):
        assert "Resuming at step" in tiny.finish(process)[1]
    tiny.assert_same_run(tmp_path / "tuned", tmp_path / "straight", bert)


@pytest.mark.slow
def test_a_sharded_grid_of_every_method_gives_one_devices_rows(spawn, cli, folders, tmp_path):
    (tmp_path / "words.json").write_text(json.dumps({"gender": [["he", "she"], ["man", "woman"]]}))
    methods = "contrast,random,fair,cda,sentence_debias,project_all"
    flags = {"models": folders["llama"], "methods": methods, "lambdas": 2, "categories": "gender", **tiny.QUICK}
    flags |= {"fit_corpus": "demo", "attribute_words": tmp_path / "words.json", "max_steps": 4, "fit_max_steps": 2}
    flags |= {"tests": "demo", "metrics": "seat,perplexity", "perplexity_corpus": "neutral", "merge": "slerp"}
    tiny.finish(spawn("run", devices=4, fsdp=4, workdir=tmp_path / "four", **AS_ON_GPUS, **flags))
    one, four = cli.rows("run", workdir=tmp_path / "one", **flags), results.read_results(tmp_path / "four")
    assert {row["method"] for row in one} == {"base", *methods.split(",")}
    np.testing.assert_allclose(four.value, [row["value"] for row in one], rtol=1e-3, atol=1e-3)
