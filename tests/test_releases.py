"""The second promise: what a release stored still opens. `releases/pin.py` pins one."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas
import peft
import pytest
import tiny

from biasvec_jax import methods, models, results, vectors
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.cli import main
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments import runner
from biasvec_jax.models.config import Config
from biasvec_jax.reports import figures
from biasvec_jax.results import health, upgrades
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Recipe
from biasvec_jax.storage import versions

PINNED = Path(__file__).with_name("releases")
RELEASES = sorted(path.name.removesuffix("-manual.tar.xz") for path in PINNED.glob("*-manual.tar.xz"))
# The health checks that a launch now adds unasked, and that earlier releases did not.
NEW_CHECKS = ["agreement", "agreement_margin", "own_text_loss", "head_recall"]


def only(release):
    return pytest.mark.parametrize("commands", [release], indirect=True)


@pytest.fixture(params=RELEASES)
def commands(request, tmp_path, monkeypatch):
    """Enters a copy of what a release stored, and returns the commands that made it."""
    with tarfile.open(PINNED / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "all_figures", lambda *_: [])
    return json.loads(Path("commands.json").read_text())


def stored():
    return {path: path.read_bytes() for kind in ("cells", "fits", "vectors") for path in files_in(f"store/{kind}")}


def in_order(changes):
    return changes.sort_values(["method", "category", "variant", "metric", "test"], ignore_index=True)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def test_the_store_opens_whole(commands, cli):
    expected = json.loads(Path("rows.json").read_text())
    old_changes = pandas.read_csv("store/changes.csv")
    rows = cli.rows("report", workdir="store")
    assert "damaged or cut off" not in cli.log
    assert [{name: row[name] for name in expected[0]} | {"health": None} for row in rows] == [
        row | {"health": None} for row in expected
    ]
    for now, then in zip(rows, expected, strict=True):  # A verdict may only become stricter.
        assert health.worst([now["health"], then["health"]]) == now["health"]
    assert len({row["method"] for row in rows}) >= 16
    assert all(row["chance_abs_d"] > 0 for row in rows if (row["method"], row["metric"]) == ("base", "seat"))
    assert {row["metric"].partition("_")[0] for row in rows} >= {"seat", "crows", "stereoset", "perplexity", "glue"}
    changes = pandas.read_csv("store/changes.csv")
    assert len(changes) > 20
    now, then = in_order(changes), in_order(old_changes)
    same = then.columns.drop(["health", "low", "high"])
    pandas.testing.assert_frame_equal(now[same], then[same], rtol=1e-3, atol=1e-5)
    for end, sign in (("low", 1), ("high", -1)):  # An interval may now be cut at the end of its measure's range.
        is_same = np.isclose(now[end], then[end], rtol=1e-3, atol=1e-5)
        assert (is_same | (sign * (now[end] - then[end]) > 0)).all() and is_same.mean() > 0.6
    assert "not finite" in cli("status", workdir="store")

    study, model = Study.load("store"), models.load("model")
    assert len(study.vector_summaries) == len(files_in("store/outlines"))
    assert len(study.fits) == len(files_in("store/vectors"))
    for key, record in study.fits.items():
        kind = {"vector": vectors.Vector, "projection": methods.Projection}[record.kind]
        assert kind.load(f"store/vectors/{key}.safetensors").for_model(model)


def test_its_launches_score_only_the_checks_that_it_lacks_and_users_code(commands, cli):
    before = stored()
    for name in commands.keys() - {"inlp", "failure", "train"}:
        assert main.execute([*commands[name], "--shard=0/2"]) == main.execute([*commands[name], "--shard=1/2"]) == 0
    after = stored()
    assert before.items() < after.items()
    added = {
        json.loads(after[path])["metric"]["name"] if "cells" in path.parts else path for path in after.keys() - before
    }
    assert {"agreement"} <= added <= {"agreement", "own_text", "head", "pronoun_gap"}
    assert not any(
        "was not scored" in (row["health_reason"] or "")
        for row in cli.rows("report", workdir="store")
        if row["method"] == "bias_vector" and row["value"]
    )
    cli("apply", workdir="store", method="contrast", out="from-store")
    assert models.load("from-store").provenance["method"] == "contrast"


@pytest.mark.slow
def test_computed_again_its_cells_have_the_same_values(commands):
    assert main.execute([*commands["metrics"], "--workdir=again"]) == 0
    columns = ["method", "metric", "test"]
    again = results.read_results("again").set_index(columns)
    old = results.read_results("store").query("model == 'model'")
    old = old[~old.variant.str.contains("layers=-1|lora_rank=2", na=False)].set_index(columns)
    again = again[again.index.isin(old.index) | ~again.index.isin(NEW_CHECKS, level="metric")]
    assert len(again) > 15
    assert again.value.to_dict() == pytest.approx(old.value[again.index].to_dict(), rel=1e-4, abs=1e-4, nan_ok=True)


@only("c56eda7")
def test_inlp_on_whole_sentences_stays_as_a_variant_of_its_own(commands):
    before = stored()
    assert main.execute(commands["inlp"]) == 0
    assert "inlp fits on whole sentences" in Path("store/report.html").read_text()
    assert before.items() < stored().items()
    rows = results.read_results("store").query("method == 'inlp' and metric == 'seat'")
    assert [variant.split()[-1] for variant in rows.variant] == ["inlp_sentences=whole", "inlp_sentences=cut"]
    assert rows.value.nunique() == 2


def test_its_vector_and_export_are_what_this_code_makes(commands, cli):
    model, vector, export = models.load("model"), vectors.Vector.load("vector.safetensors"), models.load("export")
    tiny.assert_trees_close(vector.for_model(model), vectors.diff(models.load("tuned").params, model.params), atol=0)
    tiny.assert_trees_close(export.params, vectors.apply(model.params, vector.tree, 1.0), atol=1e-7)
    assert (export.provenance["lambda"], export.provenance["base_fingerprint"]) == (1, model.fingerprint)
    assert export.provenance["trained_on"] == vector.trained_on != []


@only("487b138")
def test_its_low_rank_vector_is_the_change_that_peft_makes_of_its_adapter(commands):
    model, vector = models.load("model"), vectors.Vector.load("low_rank.safetensors")
    assert vector["encoder"]["layer_0"]["mlp"]["up"]["kernel"].rank == 2
    peft.PeftModel.from_pretrained(tiny.torch_model("bert", "model")[0], "adapter").merge_and_unload().save_pretrained(
        "merged"
    )
    adapted = vectors.apply(model.params, vector.for_model(model), -1.0)
    tiny.assert_trees_close(adapted["encoder"], models.load("merged").params["encoder"], atol=1e-6)


@only("487b138")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["fair", "low_rank", "classifier", "own_metric"])
def test_what_it_was_the_first_to_store_has_the_same_values_when_computed_again(name, commands):
    assert main.execute([*commands[name], "--workdir=again"]) == 0
    again, old = ({path.name for path in files_in(folder)} for folder in ("again/fits", "store/fits"))
    assert set() < again <= old, "a launch would train its vectors again"
    columns = ["model", "method", "metric", "test"]
    rows = (
        results.read_results("again")
        .merge(results.read_results("store"), on=columns, how="left")
        .dropna(subset="value_x")
        .query("value_y.notna() or metric not in @NEW_CHECKS")
    )
    assert len(rows) >= 6
    assert (rows.value_x - rows.value_y).abs().groupby([rows[column] for column in columns]).min().lt(1e-3).all()


def test_its_checkpoint_resumes_to_its_weights(commands, cli):
    assert main.execute([*commands["train"], "--out=stopped"]) == 0
    assert "Resuming at step" in cli._caplog.text
    tiny.assert_same_run(Path("stopped"), Path("tuned"), models.load("model"))


def test_a_later_field_counts_only_where_it_is_not_its_default(bert):
    fields = [("rank", int, 0), ("targets", list, dataclasses.field(default_factory=list))]
    later = dataclasses.make_dataclass("Later", fields, bases=(Recipe,), frozen=True, kw_only=True)
    assert later().decisive() == Recipe().decisive()
    assert later(rank=8).decisive() == Recipe().decisive() | {"rank": 8}

    config = dataclasses.make_dataclass("Later", [("rotary", bool, False)], bases=(Config,), frozen=True, kw_only=True)
    same, other = (dataclasses.replace(bert, config=config(**vars(bert.config), rotary=r)) for r in (False, True))
    assert same.identity == bert.identity != other.identity


def test_rows_that_lack_a_setting_are_not_pooled_with_those_that_have_it(commands, monkeypatch):
    shutil.rmtree("store")
    monkeypatch.setattr(runner.Launch, "_run_jobs", lambda *_: None)
    launch = [*commands["controls"], "--methods=bias_vector,random,cda"]
    assert main.execute(launch) == 0
    assert main.execute([*launch, "--methods=bias_vector", "--lora_rank=2"]) == 0
    conditions = Summary(Study.load("store")).conditions
    seeds = {(condition.method, condition.variant): len(subjects) for condition, subjects in conditions.items()}
    variants = [
        ("bias_vector", "lora_rank=full"),
        ("bias_vector", "lora_rank=2"),
        ("random", "lora_rank=full"),
        ("cda", ""),
    ]
    assert seeds == dict.fromkeys([("base", ""), *variants], 1)


def test_each_kind_of_file_has_its_own_version(monkeypatch):
    old_trial, old_fit = versions.stamp("trial", {"x": 1}), versions.stamp("fit", {"x": 1})
    with monkeypatch.context() as later:
        later.setitem(versions.FORMAT_VERSIONS, "trial", 2)
        later.setitem(upgrades.STEPS, "trial", [lambda record, _: {"y": record["x"]}])
        new_trial = versions.stamp("trial", {"y": 1})
        assert upgrades.read("trial", old_trial, "old") == upgrades.read("trial", new_trial, "new") == {"y": 1}
        assert versions.stamp("fit", {"x": 1}) == old_fit
    with pytest.raises(BiasVecError, match="new has format version 2, and this release reads up to 1"):
        upgrades.read("trial", new_trial, "new")


def test_every_older_version_has_its_upgrade():
    kinds = versions.FORMAT_VERSIONS.keys() - {"tokenizer"}  # A cached tokenizer is built again.
    assert {kind: 1 + len(upgrades.STEPS.get(kind, ())) for kind in kinds}.items() <= versions.FORMAT_VERSIONS.items()
