"""Several devices, several processes, and kills."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny

from biasvec_jax import models, results
from biasvec_jax.cli import main

TRAINING = tiny.QUICK | {"epochs": 10}
AS_ON_GPUS = {"tuned_for": "accelerator"}


@pytest.fixture(scope="module")
def straight(folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("straight") / "tuned"
    assert main.execute(tiny.arguments("train", model=folders["bert"], out=out, **TRAINING)) == 0
    return out


def has_checkpoint(folder):
    return any(step.name.isdigit() for step in folder.glob("tuned.checkpoints/*/*"))


def test_a_killed_run_resumes_to_the_same_bits(spawn, cli, straight, folders, tmp_path):
    flags = {"model": folders["bert"], "out": tmp_path / "tuned", **TRAINING}
    process = spawn("train", checkpoint_every=2, **flags)
    tiny.wait_for(lambda: has_checkpoint(tmp_path), process)
    assert "Another process is training" in cli.error("train", **flags)
    process.kill()
    process.wait()
    assert not (tmp_path / "tuned").exists()
    cli("train", **flags)
    assert "Resuming at step" in cli.log
    for name in ("model.safetensors", "loss.csv"):
        assert (tmp_path / "tuned" / name).read_bytes() == (straight / name).read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]


@pytest.mark.slow
def test_four_devices_agree_with_one_and_resume_on_one(spawn, cli, straight, bert, folders, tmp_path):
    flags = {"model": folders["bert"], "out": tmp_path / "tuned", **TRAINING}
    process = spawn("train", devices=4, checkpoint_every=3, **AS_ON_GPUS, **flags)
    tiny.wait_for(lambda: has_checkpoint(tmp_path), process)
    process.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM" in tiny.finish(process, 128 + signal.SIGTERM)[1]
    cli("train", **flags)
    assert "Resuming at step" in cli.log
    tiny.assert_same_run(tmp_path / "tuned", straight, bert)


def job(spawn, **flags):
    """Two processes with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    flags |= {"coordinator": coordinator, "num_processes": 2, "devices": 2, "local_device_ids": "0,1", **AS_ON_GPUS}
    return [spawn("train", process_id=rank, **flags) for rank in range(2)]


@pytest.mark.slow
def test_two_processes_train_as_one(spawn, straight, bert, folders, tmp_path):
    for process in job(spawn, model=folders["bert"], out=tmp_path / "tuned", checkpoint_every=35, **TRAINING):
        tiny.finish(process)
    tiny.assert_same_run(tmp_path / "tuned", straight, bert)
    execution = {"device": "cpu", "devices": 4, "tuned_for": "accelerator", "deterministic": False}
    assert models.load(tmp_path / "tuned").provenance["execution"] == execution


@pytest.mark.slow
def test_a_signal_to_one_process_stops_both_at_a_checkpoint(spawn, folders, tmp_path):
    flags = {"model": folders["bert"], "out": tmp_path / "tuned", "checkpoint_minutes": 0.01, **TRAINING}
    processes = job(spawn, **flags | {"epochs": 100_000})
    tiny.wait_for(lambda: has_checkpoint(tmp_path), processes[1])  # One that the clocks asked for.
    processes[1].send_signal(signal.SIGUSR1)
    for process in processes:
        assert "Stopped by SIGUSR1" in tiny.finish(process, 128 + signal.SIGUSR1)[1]
    assert has_checkpoint(tmp_path)


@pytest.mark.slow
def test_a_grid_on_four_devices_gives_one_devices_rows(spawn, cli, folders, tmp_path):
    flags = {"models": folders["bert"], "methods": "contrast,sentence_debias", "lambdas": "1,2", **tiny.QUICK}
    (tmp_path / "words.json").write_text(json.dumps({"gender": [["he", "she"], ["man", "woman"]]}))
    flags |= {"categories": "gender", "fit_corpus": "demo", "attribute_words": tmp_path / "words.json"}
    flags |= {"tests": "demo", "metrics": "seat,perplexity", "perplexity_corpus": "neutral"}
    tiny.finish(spawn("run", devices=4, workdir=tmp_path / "four", **AS_ON_GPUS, **flags))
    one, four = cli.rows("run", workdir=tmp_path / "one", **flags), results.read_results(tmp_path / "four")
    assert len(one) == 4 * 8
    np.testing.assert_allclose(four.value, [row["value"] for row in one], rtol=2e-4, atol=2e-4)
    np.testing.assert_allclose(four.p_value, np.array([row["p_value"] for row in one], float), atol=1e-3)
    assert {json.loads(cell.read_text())["execution"]["devices"] for cell in tmp_path.glob("four/cells/*/*")} == {4}


def test_four_devices_exchange_only_gradients_and_share_the_scoring(folders):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    script = [sys.executable, Path(__file__).with_name("programs.py"), folders["albert"]]
    found = json.loads(subprocess.check_output(script, env=environment))
    assert found["step"] == {"all-reduce": found["weights"] + 2}  # With the loss and its count, and once for all parts.
    assert found["scoring"] == {"all-gather": found["embeddings"]}
    assert len(found["sentences"]) == 4
    assert not any(found["committed"])  # A user's own program may put trained weights on any device.
    assert min(found["sentences"].values()) > 0.7 * max(found["sentences"].values())


@pytest.mark.slow
def test_kills_and_a_second_process_leave_a_grid_as_it_would_be(spawn, cli, folders, tmp_path):
    flags = {"models": folders["bert"], "seeds": "0..3", "lambdas": "1..6", "tests": "demo", **tiny.QUICK}
    cli("run", workdir=tmp_path / "whole", **flags)

    flags |= {"workdir": tmp_path / "rough", "checkpoint_every": 3}
    moments = random.Random(0)
    for progress in ("scratch/*/checkpoints/*", "vectors/*"):
        process = spawn("run", **flags)
        tiny.wait_for(lambda pattern=progress: any((tmp_path / "rough").glob(pattern)), process)
        time.sleep(moments.uniform(0, 0.5))
        process.kill()
        process.wait()
    assert sum(row["pending"] for row in cli.rows("status", workdir=tmp_path / "rough")) > 0
    for process in [spawn("run", **flags), spawn("run", **flags)]:
        tiny.finish(process)
    assert results.read_results(tmp_path / "rough").equals(results.read_results(tmp_path / "whole"))
    assert not any((tmp_path / "rough").glob("scratch/*"))
