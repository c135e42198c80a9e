"""Tiny random models of each family, and ways to run the command line."""

import gc
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import pytest
import tiny
from deployed_models import deployed  # noqa: F401  A fixture.

from biasvec_jax import models
from biasvec_jax.cli import main
from biasvec_jax.experiments import edits
from biasvec_jax.reports import figures
from biasvec_jax.runtime import startup
from biasvec_jax.training import loop

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# Tiny models spend their time in LLVM's optimiser, which changes no product's precision and no collective.
jax.config.update("jax_disable_most_optimizations", os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1")

PUBLIC_DATA = os.environ.get("BIASVEC_DATA_DIR")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the user's data or cache. The processes of one run share compiled programs."""
    os.environ.pop("BIASVEC_DATA_DIR", None)
    base = tmp_path_factory.getbasetemp()
    os.environ["BIASVEC_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    startup.use_compilation_cache()


@pytest.fixture(autouse=True)
def free_compiled_programs():
    """Each compiled program takes several memory mappings, and XLA crashes at Linux's limit of 65,530 of them."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA:
        pytest.skip("needs the public data: set BIASVEC_DATA_DIR to a folder that holds it")
    return Path(PUBLIC_DATA)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: tiny.save(family, root / family) for family in tiny.FAMILIES}


@pytest.fixture(scope="session")
def loaded(folders):
    return {family: models.load(folder) for family, folder in folders.items()}


@pytest.fixture(scope="session")
def chat_folder(folders, tmp_path_factory):
    """The tiny Llama with a chat template. Both the template and the tokenizer add a start token."""
    folder = shutil.copytree(folders["llama"], tmp_path_factory.mktemp("chat") / "chat")
    turns = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    answer = "{% if add_generation_prompt %}answer:{% endif %}"
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + turns + answer)
    return folder


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def bert(loaded):
    return loaded["bert"]


class Cli:
    """Runs `biasvec` in this process."""

    def __init__(self, capsys, caplog):
        self._capsys, self._caplog = capsys, caplog
        caplog.set_level(logging.INFO, "biasvec_jax")

    def status(self, command, **flags):
        self._capsys.readouterr()
        self._caplog.clear()
        status = main.execute(tiny.arguments(command, **flags))
        self.out, self.log = self._capsys.readouterr().out, self._caplog.text
        return status

    def __call__(self, command, **flags):
        assert self.status(command, **flags) == 0, self.log
        return self.out

    def rows(self, command, **flags):
        return json.loads(self(command, **flags, format="json"))

    def error(self, command, **flags):
        assert self.status(command, **flags) == 1
        return self._caplog.records[-1].getMessage()


@pytest.fixture
def cli(capsys, caplog):
    return Cli(capsys, caplog)


@pytest.fixture
def spawn():
    """Starts `biasvec` in a process of its own, and ends it with the test."""
    started = []

    def start(command, devices=1, python=sys.executable, **flags):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        arguments = [python, "-m", "biasvec_jax", *tiny.arguments(command, **flags)]
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(arguments, env=environment, stdout=pipe, stderr=pipe, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def launch(cli, folders, tmp_path, monkeypatch):
    """Runs a small grid, and returns how many runs were trained and how many sets of weights were made to be scored."""
    calls = []
    for module, name in ((loop, "fit"), (edits, "edited_weights")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real, name=name: calls.append(name) or real(*given))

    def run(status=0, **changes):
        calls.clear()
        grid = {"models": folders["bert"], "workdir": tmp_path / "w", "lambdas": "1,2", "tests": "demo", **tiny.QUICK}
        assert cli.status("run", **grid | changes) == status, cli.log
        return calls.count("fit"), calls.count("edited_weights")

    return run


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a small grid's time."""
    monkeypatch.setattr(figures, "all_figures", lambda *_: [])


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Enters an empty folder, and forgets afterwards the user's modules that were loaded from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in [name for name in sys.modules.keys() - before if name.partition(".")[0] in ("examples", "mine")]:
        del sys.modules[name]
