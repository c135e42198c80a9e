"""What a process sets up before it computes."""

import os
import subprocess
import sys

import jax
import pytest

from biasvec_jax.errors import BiasVecError
from biasvec_jax.runtime import startup

COMPILE = """
import jax
from biasvec_jax.runtime import startup
startup.use_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from biasvec_jax.storage import files
triple = jax.jit(lambda x: 3 * x)
for run in ("first", "damaged", "mended"):
    print(run, triple(2), flush=True)
    jax.clear_caches()
    if run == "first":
        for entry in (files.cache_dir() / "compiled").iterdir():
            entry.write_bytes(entry.read_bytes()[:50])
"""


def test_a_damaged_program_in_the_cache_is_compiled_once_more(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION")}
    command = [sys.executable, "-W", "always::UserWarning", "-c", COMPILE]
    done = subprocess.run(command, env=environment | {"BIASVEC_CACHE_DIR": tmp_path}, capture_output=True, text=True)
    assert done.stdout == "first 6\ndamaged 6\nmended 6\n", done.stderr
    assert done.stderr.count("Error reading persistent compilation cache entry") == 1


@pytest.mark.parametrize(("variables", "is_cached"), [({}, False), ({"JAX_ENABLE_COMPILATION_CACHE": "true"}, True)])
def test_a_job_of_several_processes_keeps_no_program_unless_asked(variables, is_cached, tmp_path):
    script = (
        "import jax; from biasvec_jax.runtime import startup; jax.distributed.is_initialized = lambda: True\n"
        "startup.use_compilation_cache(); jax.jit(lambda x: 3 * x)(2)"
    )
    own_cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | own_cache | variables, check=True)
    assert any(tmp_path.iterdir()) == is_cached


def test_shards_share_no_autotune_cache():
    from jax._src import compiler

    assert jax.config.jax_compilation_cache_dir
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    assert not options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_a_node_without_its_gpu_does_not_use_its_cpu(launch, cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": "cuda,cpu"})
    assert launch(status=1) == (0, 0)
    assert "JAX_PLATFORMS asks for cuda" in cli.log
    assert "JAX_PLATFORMS asks for cuda" in cli.error("train", model=folders["bert"], corpus="demo", out=tmp_path / "o")


@pytest.mark.parametrize(
    ("coordinator", "variable", "expected"),
    [("node1:99", "", "node1:99"), ("node1:99", "0.0.0.0:99", "0.0.0.0:99"), (None, "", None)],
)
def test_the_coordinators_bind_address_can_be_set(coordinator, variable, expected, monkeypatch):
    def initialize(*_, coordinator_bind_address, **__):
        raise ValueError(f"bound to {coordinator_bind_address}")

    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", variable)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with pytest.raises(BiasVecError, match=f"bound to {expected}"):
        startup.join_cluster(coordinator, 2, 0)
