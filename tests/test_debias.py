"""`biasvec debias`, from a model to a checked export."""

import json
import shlex
import shutil

import pytest
import tiny

from biasvec_jax import debiasing, experiments, models, vectors
from biasvec_jax.analysis import search
from biasvec_jax.cli import debias, main, train
from biasvec_jax.cli.flags import usage
from biasvec_jax.errors import BiasVecError

QUICK = {"groups": "nationality", "fit_corpus": "neutral", "batch_size": 16}


def assert_one_screen(text):
    lines = text.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100


def test_each_kind_of_model_gets_its_method_and_a_control(folders, chat_folder, deployed):
    def route(model, **options):
        grid = debiasing.grid_for(model, **options)
        assert grid.searches_for_lambda and grid.methods[1] == f"{grid.methods[0]}_random"
        return grid.methods[0], grid.scoring.metrics[0]

    assert route(folders["bert"]) == route(folders["gpt2"]) == ("fair", "occupations")
    assert route(folders["bert"], groups=["religion"]) == ("fair", "crows")
    assert route(chat_folder) == ("balanced", "stories")
    assert route(chat_folder, groups=["race"]) == ("invariance", "audit")
    assert set(map(route, deployed.values())) == {("invariance", "audit")}
    with pytest.raises(BiasVecError, match="masked language model, so --groups must be one of"):
        route(folders["bert"], groups=["age"])


@pytest.mark.slow
def test_it_exports_the_edit_that_qualifies_and_a_second_call_changes_nothing(
    cli, folders, public_data, tmp_path, no_figures
):
    out, base = tmp_path / "even", folders["bert"]
    flags = {"model": base, "out": out, "data_dir": public_data, "max_steps": 30, "learning_rate": 1e-3}
    flags |= {"max_agreement_loss": 100, "max_agreement_margin_loss": 100}  # A random model knows no gender to keep.
    assert_one_screen(cli("debias", **flags))
    assert "is a masked language model" in cli.log and "roughly" in cli.log

    written = json.loads((out / "verdict.json").read_text())[0]
    assert written["qualifies"] and written["method"] == "fair"
    edit = experiments.load_edit(tmp_path / "even-run", method="fair")
    expected = vectors.apply(models.load(base).params, edit.vector, written["lam"])
    tiny.assert_trees_close(models.load(out).params, expected, 1e-6)
    assert (out / "README.md").exists() and str(tmp_path) not in (out / "report.html").read_text()

    before = (out / "model.safetensors").stat().st_mtime_ns
    cli("debias", **flags)
    assert (out / "model.safetensors").stat().st_mtime_ns == before and "Scoring" not in cli.log
    card = (out / "README.md").read_text()
    assert f"from {written['before']:.2f} to {written['after']:.2f} on the held-out" in card and "epochs" not in card

    # Another request is refused before any work, and so is the same one if the export has lost a file.
    assert "pass --overwrite" in cli.error("debias", **flags, seed=1) and "Training" not in cli.log
    (out / "model.safetensors").rename(tmp_path / "weights")
    assert "pass --overwrite" in cli.error("debias", **flags)
    (tmp_path / "weights").rename(out / "model.safetensors")

    assert cli.status("debias", **flags | {"max_steps": 2, "learning_rate": 1e-9}, overwrite=True) == 3
    assert "still holds an earlier export" in " ".join(cli.out.split())
    assert (out / "model.safetensors").stat().st_mtime_ns == before


def test_if_no_edit_qualifies_it_exports_nothing_and_exits_with_3(cli, deployed, tmp_path, no_figures, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    flags = QUICK | {"model": deployed["classifier"], "out": tmp_path / "even", "max_steps": 2, "learning_rate": 1e-9}
    assert cli.status("debias", **flags) == 3, cli.log
    assert_one_screen(cli.out)
    assert "No edit qualifies" in cli.out and "Nothing was exported." in cli.out
    assert not (tmp_path / "even").exists() and (tmp_path / "even-run/report.html").exists()
    assert "all the test data" not in (tmp_path / "even-run/report.html").read_text()  # An audit's rows are held out.

    suggested = cli.out[cli.out.index("biasvec run") :].partition("\n\n")[0].replace("\\\n", "")
    assert main.execute(shlex.split(suggested)[1:]) == 0
    assert len(list((tmp_path / "even-run/vectors").iterdir())) == 3  # The first seed's vector is reused.


def test_its_help_does_not_give_the_papers_recipe_as_the_default():
    assert "--warmup_steps=\n" in usage(debias.Options) and "--warmup_steps=10000" in usage(train.Options)


def test_it_refuses_a_folder_that_is_taken_before_it_trains(cli, deployed, tmp_path):
    out = shutil.copytree(deployed["classifier"], tmp_path / "mine")
    assert str(out) in cli.error("debias", model=deployed["classifier"], out=out, **QUICK)
    assert "must lie outside" in cli.error("debias", model=out, out=tmp_path / "a", workdir=tmp_path / "a/run")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
