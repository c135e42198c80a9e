"""What goes wrong through nobody's fault gets a clear message, and loses nothing."""

import contextlib
import resource
import shutil
import signal
import threading
import types

import huggingface_hub
import jax
import pytest
import tiny

from biasvec_jax import signals
from biasvec_jax.errors import Interrupted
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
