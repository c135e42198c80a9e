"""What goes wrong through nobody's fault gets a clear message, and loses nothing."""

import contextlib
import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import threading
import types

import huggingface_hub
import jax
import pytest
import tiny

from biasvec_jax import errors, results
from biasvec_jax.errors import Interrupted
from biasvec_jax.experiments import fits
from biasvec_jax.results.store import Store
from biasvec_jax.runtime import devices, signals
from biasvec_jax.training import loop


@pytest.fixture
def train(folders, tmp_path):
    return {"model": folders["bert"], "out": tmp_path / "out", "checkpoint_every": 2, **tiny.QUICK}


@contextlib.contextmanager
def at_step(number, happen):
    prepare, calls = loop.prepare, []

    def unlucky(*arguments):
        calls.append(None)
        if len(calls) == number:
            happen()
        return prepare(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "prepare", unlucky)
        yield


def test_too_little_disk_is_seen_before_training(cli, train, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    assert "GB is free. Make room" in cli.error("train", **train)
    assert not any(tmp_path.iterdir())


def test_a_schedule_that_hardly_trains_is_seen_before_training(cli, train, tmp_path):
    cli("train", **train | {"warmup_steps": 100, "dry_run": True})
    assert "warm-up of 100 steps outlasts the run of 8" in cli.log
    assert "no weight would change" in cli.error("train", **train | {"max_steps": 1})
    cli("train", **train | {"max_steps": 1, "warmup_steps": 0, "dry_run": True})
    assert not any(tmp_path.iterdir())


def test_a_checkpoint_that_cannot_be_written_leaves_the_one_before(cli, train):
    with at_step(3, lambda: signal.raise_signal(signal.SIGTERM)):
        assert cli.status("train", **train) == 128 + signal.SIGTERM
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with at_step(1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))):
            message = cli.error("train", **train)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write a checkpoint" in message
    cli("train", **train)
    assert "Resuming at step 3 of 8" in cli.log


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_and_a_quota_have_one_message(code):
    words = os.strerror(code)
    from_safetensors = OSError(f"Error while serializing: I/O error: {words} (os error {code})")
    from_tensorstore = ValueError(f"RESOURCE_EXHAUSTED: Error writing local file [OS error {code}: {words}]")
    wrapped = RuntimeError("The save has failed.")
    wrapped.__cause__ = OSError(code, words)
    for error in (OSError(code, words), from_safetensors, from_tensorstore, wrapped):
        assert errors.explain(error).startswith(f"Cannot write the output: {words}. Make room on that disk, or")
        assert str(errors.cannot_write("f", error)).startswith(f"Cannot write f: {words}. Make room on that disk, or")


@pytest.mark.usefixtures("no_figures")
def test_a_quota_ends_a_launch_at_once_and_costs_no_cell(launch, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("biasvec_jax.storage.tensors.write", refusing(errno.EDQUOT))
        assert launch(status=1, seeds="0,1")[0] == 1
    assert cli.log.count("Make room on that disk") == 1
    assert "failed" not in cli.log
    assert launch(seeds="0,1")[0] == 2


def test_a_file_system_without_locks_is_refused(launch, cli, train, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    assert "its file system has no `flock`" in cli.error("train", **train)
    assert launch(status=1) == (0, 0)
    assert "its file system has no `flock`" in cli.log


@pytest.mark.usefixtures("no_figures")
def test_a_workdir_whose_name_looks_like_a_pattern_resumes(launch, cli, tmp_path):
    odd, plain = tmp_path / "run [1] *? #%20", tmp_path / "plain"
    with at_step(3, lambda: signal.raise_signal(signal.SIGTERM)):
        launch(status=128 + signal.SIGTERM, workdir=odd)
    launch(workdir=odd)
    assert "Resuming at step 3 of 8" in cli.log
    launch(workdir=plain)
    assert results.read_results(odd).value.tolist() == results.read_results(plain).value.tolist()


@pytest.mark.usefixtures("no_figures")
def test_damage_in_a_store_is_named_set_aside_and_made_again(launch, cli, tmp_path):
    store = tmp_path / "w"
    launch()
    values = results.read_results(store).value.tolist()
    for path in list(store.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7Mac OS X")
    assert launch() == (0, 0)

    def without_checksum(text):  # As earlier releases wrote it.
        return json.dumps({key: value for key, value in json.loads(text).items() if key != "crc32"})

    cell = next(store.glob("cells/[!.]*/[!.]*"))
    for damage in (
        lambda text: without_checksum(text).replace('"scores"', '"scoreS"'),
        lambda text: without_checksum(text).replace('"value"', '"valuE"'),
        lambda text: text.replace('"format"', '"formaT"'),
        lambda text: text.replace('"version"', '"versioN"'),
        lambda text: text.replace("0.", "1.", 1),
    ):
        damaged = damage(cell.read_text())
        cell.write_text(damaged)
        assert launch() == (0, 1)
        assert f"{cell} is damaged" in cli.log
        assert damaged in [path.read_text() for path in store.glob("damaged/*")]
    assert results.read_results(store).value.tolist() == values

    (vector,) = store.glob("vectors/[!.]*")
    whole = vector.read_bytes()
    vector.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert f"{vector} is damaged" in cli.error("apply", workdir=store, lambda_=1, out=tmp_path / "out")
    assert launch() == (1, 0)
    vector.write_bytes(whole.replace(b"zeros", b"zeroS"))
    assert launch(lambdas="1,2,3") == (1, 1)
    assert vector.read_bytes() == whole
    assert len(list(store.glob("damaged/*.safetensors"))) == 2


@pytest.mark.usefixtures("no_figures")
def test_a_vector_that_the_device_refuses_is_not_taken_for_damaged(launch, tmp_path, monkeypatch):
    def refuse(tree):
        raise ValueError("RESOURCE_EXHAUSTED")

    launch()
    (vector,) = tmp_path.glob("w/vectors/*")
    monkeypatch.setattr(devices, "hold", refuse)
    with pytest.raises(ValueError, match="RESOURCE_EXHAUSTED"):
        fits.load_as_scored(vector.stem, Store(tmp_path / "w"))
    assert vector.exists()


def test_a_signal_that_lands_in_a_finaliser_is_not_lost():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted) as stop, signals.interrupting():
        Garbage()
        threading.Event().wait(60)
    assert stop.value.signal == signal.SIGTERM


def test_a_cut_off_checkpoint_is_named(cli, train, tmp_path):
    with at_step(3, lambda: signal.raise_signal(signal.SIGINT)):
        assert cli.status("train", **train) == 128 + signal.SIGINT
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert "Delete that folder to train from the start" in cli.error("train", **train)


def test_too_little_device_memory_names_the_cure(cli, train, folders, tmp_path):
    def run_out():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9000 bytes.")

    with at_step(1, run_out):
        assert "--accumulate" in cli.error("train", **train)
    with at_step(1, run_out):
        cli.error("run", models=folders["bert"], workdir=tmp_path / "w", tests="demo", lambdas=1, **tiny.QUICK)
    assert "--accumulate" in cli("status", workdir=tmp_path / "w")


def test_no_network_names_the_cure(cli, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "biasvec fetch --models=lab/absent" in cli.error("eval", model="lab/absent", tests="demo")
    assert "is not on this machine" in cli.error("eval", model="lab/absent", tests="gender")
