"""Each example runs as a script, fits on a screen, and prints what it claims to."""

import re
import runpy
import struct
from pathlib import Path

import matplotlib
import nbformat
import numpy as np
import pandas
import pytest
import tensorboardX.proto.event_pb2

from biasvec_jax import results, vectors

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(folders, tmp_path, monkeypatch, capsys):
    """Runs an example on the tiny model, and returns the decimal numbers that it printed."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, str(folders["bert"])])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert not re.search(r"\b(nan|inf|None)\b", printed)
        return [float(number) for number in re.findall(r"-?\d+\.\d+", printed)]

    return run


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_it_fits_on_a_screen_and_has_a_test(path):
    assert len(path.read_text().splitlines()) <= 45
    assert f"test_{path.stem}" in globals()
    assert not re.search(r"biasvec_jax\.\w+ import|import biasvec_jax\.", path.read_text()), "it uses a private name"


@pytest.mark.slow
def test_own_objective(run):
    free, anchored = run("own_objective")
    assert 0 < anchored < 0.75 * free


def test_own_optimizer(run, tmp_path):
    first, last = run("own_optimizer")
    (path,) = (tmp_path / "runs/tensorboard").iterdir()
    records, series = path.read_bytes(), {}
    while records:  # Each is a length, its checksum, an event and its checksum.
        (size,) = struct.unpack("<Q", records[:8])
        event, records = tensorboardX.proto.event_pb2.Event.FromString(records[12 : 12 + size]), records[16 + size :]
        for value in event.summary.value:
            series.setdefault(value.tag, {})[event.step] = value.simple_value
    assert (series["loss"][1], series["loss"][20]) == pytest.approx((first, last), abs=1e-3)
    cosine = 1e-4 * (1 + np.cos(np.pi * np.arange(20) / 20)) / 2
    np.testing.assert_allclose(list(series["learning_rate"].values()), cosine, rtol=1e-4)
    assert list(series["gradient_norm"]) == list(range(1, 21))


def test_own_method(run, tmp_path):
    run("own_method")
    workdir = tmp_path / "runs/own_method"
    assert len(list(workdir.glob("vectors/*"))) == 1
    assert results.read_results(workdir).query("test == 'demo-traits'").value.nunique() == 1 + 3 * 2
    assert "trimmed(all, λ=4)" in (workdir / "tables/controls.md").read_text()


def test_own_metric(run, tmp_path):
    run("own_metric")
    workdir = tmp_path / "runs/own_metric"
    changes = pandas.read_csv(workdir / "changes.csv").query("metric == 'pronoun_gap'")
    assert list(changes.resampled) == ["jobs", "jobs"]
    assert (workdir / "figures/pronoun_gap-jobs.png").exists()
    assert "Pronoun gap in nats (ideal 0)" in (workdir / "report.html").read_text()


def test_gradient_of_bias(run):
    before, _, _, slope, after, _, cosine = run("gradient_of_bias")
    assert slope == pytest.approx((after - before) / 2, abs=2e-4) != 0
    assert np.sign(cosine) == -np.sign(slope)


def test_sweep(run):
    numbers = run("sweep")
    assert numbers[::3] == [1e-4, 3e-4]
    assert len(set(numbers)) == 6


def test_vector_as_pytree(run):
    norm, half, moved, cosine = run("vector_as_pytree")
    assert moved == pytest.approx(half * norm, abs=1e-4)
    assert 0.3 < cosine < 1


@pytest.mark.slow
def test_the_notebook_plots_what_the_librarys_own_arithmetic_gives(folders):
    notebook = nbformat.read(EXAMPLES / "lambda_sweep.ipynb", as_version=4)
    nbformat.validate(notebook)
    matplotlib.use("agg")
    names = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source.replace("google/bert_uncased_L-2_H-128_A-2", str(folders["bert"])), names)

    base = names["model"].params
    sweep = names["seat"].sweep(base, vectors.diff(names["tuned"].params, base), names["lambdas"])
    expected = [np.mean([abs(score.value) for score in scores]) for scores in sweep]
    np.testing.assert_allclose(names["left"].lines[0].get_xydata().T, [names["lambdas"], expected], atol=1e-4)
    assert len(set(expected)) == len(expected)
