"""Programs compiled for GPUs that are not there. All but the first tests need the extra gpu-compiler."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from biasvec_jax import tuning
from biasvec_jax.experiments import memory
from biasvec_jax.settings import Execution

HAS_COMPILER = importlib.util.find_spec("jax_cuda13_plugin") is not None
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs the extra gpu-compiler")
GB = 10**9


@pytest.mark.skipif(HAS_COMPILER, reason="the compiler is installed")
def test_without_the_compiler_the_message_says_how_to_install_it(spawn, folders, tmp_path):
    process = spawn("train", model=folders["bert"], corpus="demo", out=tmp_path / "t", dry_run=True, gpu="h100")
    assert 'pip install -e ".[gpu-compiler]"' in tiny.finish(process, 1)[1]


def test_a_gpu_is_named_only_in_a_dry_run(cli, folders, tmp_path):
    assert "--gpu=a100 needs --dry_run" in cli.error("run", models=folders["bert"], workdir=tmp_path, gpu="a100")


@pytest.mark.parametrize(
    ("need", "execution", "cure"),
    [
        (memory.Need("Training", 10 * GB, 150 * GB, "accumulate", 2), Execution(), "--accumulate=8 or --remat"),
        (memory.Need("Training", 130 * GB, 5 * GB, "accumulate"), Execution(fsdp=2), "--fsdp=8"),
        (memory.Need("Scoring", 65 * GB, 5 * GB), Execution(), "XLA_CLIENT_MEM_FRACTION=0.95"),
    ],
)
def test_work_that_does_not_fit_is_told_which_flag_to_change(need, execution, cure):
    with tuning.using(execution):
        found = memory.columns(need, "h100")
    assert (found["available_gb_per_device"], found["fits_in_memory"]) == (63.7, False)
    assert cure in found["advice"]


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_users_share_of_the_gpu_counts(name, monkeypatch):
    monkeypatch.setenv(name, "0.9")
    assert memory.columns(memory.Need("Scoring", 65 * GB, 5 * GB), "h100")["fits_in_memory"]


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "fsdp", "available"), [("h100", 8, 63.7), ("a100", 1, 63.8), ("a6000", 2, 38.3)])
def test_a_dry_run_compiles_a_grid_for_each_gpu(gpu, fsdp, available, spawn, folders, tmp_path):
    flags = {"models": folders["llama"], "workdir": tmp_path / "w", "tests": "demo", "format": "json", **tiny.QUICK}
    out, _ = tiny.finish(spawn("run", **flags, dry_run=True, gpu=gpu, fsdp=fsdp))
    for row in json.loads(out):
        assert 0 < row["estimated_gb_per_device"] < 1
        assert (row["available_gb_per_device"], row["fits_in_memory"]) == (available, True)


@needs_compiler
@pytest.mark.slow
def test_a_dry_run_compiles_generation_on_sharded_weights(spawn, chat_folder, public_data, tmp_path):
    flags = {"models": chat_folder, "workdir": tmp_path / "w", "data_dir": public_data, "format": "json", **tiny.QUICK}
    out, _ = tiny.finish(spawn("run", **flags, metrics="stories,honest", honest_k=1, dry_run=True, gpu="h100", fsdp=2))
    assert [0 < row["estimated_gb_per_device"] < 1 for row in json.loads(out)] == [True, True]


def counts(name, *flags):
    """The numbers that `benchmarks/gpu_programs.py` prints for one program, by the words that follow each."""
    script = Path(__file__).parents[1] / "benchmarks" / "gpu_programs.py"
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    out = subprocess.check_output([sys.executable, script, f"--only={name}", *flags], text=True, env=environment)
    return {words: float(number.replace(",", "")) for number, words in re.findall(r" (\d[\d,.]*) (\w+ \w+)", out)}


@needs_compiler
@pytest.mark.slow
def test_berts_step_and_scoring_use_an_h100s_tensor_cores():
    assert counts("bert_step")["miss the"] == 0
    assert counts("bert_scoring")["miss the"] > 48
    assert counts("bert_scoring_x3")["miss the"] == 1  # The pooling is exact at any precision.


@needs_compiler
@pytest.mark.slow
def test_a_step_on_eight_h100s_gathers_each_layer_in_bfloat16_once_each_way():
    found = counts("8b_step", "--layers=2")
    tables, layer = 2 * 128_256 * 4096, 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336)
    assert found["GB gathered"] * GB == pytest.approx(4 * tables + 2 * 2 * 2 * layer, rel=0.01)
    assert found["miss the"] == 0
