import dataclasses
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tiny
import transformers

from biasvec_jax import data, models, vectors
from biasvec_jax.__main__ import start
from biasvec_jax.cli import demo, flags, main
from biasvec_jax.cli.run import GridFlags
from biasvec_jax.data import overlap
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import tensors


@pytest.fixture(scope="module")
def made(folders, tmp_path_factory):
    """The trained folder and the vector file."""
    root = tmp_path_factory.mktemp("made")
    assert not main.execute(tiny.arguments("train", model=folders["bert"], out=root / "tuned", **tiny.QUICK))
    assert not main.execute(tiny.arguments("vector", model=folders["bert"], tuned=root / "tuned", out=root / "v"))
    return {"model": folders["bert"], "vector": root / "v"}


def test_train_vector_eval_and_apply_agree(cli, made, tmp_path):
    rows = cli.rows("eval", **made, lambdas="0,2,1000", tests="demo")
    assert list(rows[0])[:10] == "model method category seed lambda variant metric test value p_value".split()

    def values(lam, rows=rows):
        return [row["value"] for row in rows if row["lambda"] == lam]

    assert values(0) == pytest.approx(values(None), abs=1e-9)
    assert {(r["method"], r["category"], r["seed"], r["health"]) for r in rows if r["lambda"] == 1000} == {
        ("bias_vector", "all", 0, "collapsed")
    }
    cli("apply", **made, lambda_=2, out=tmp_path / "edited", metrics="seat", tests="demo")
    assert values(
        None, cli.rows("eval", model=tmp_path / "edited", tests="demo", metrics="seat,agreement")
    ) == pytest.approx(values(2), abs=1e-6)
    card = (tmp_path / "edited/README.md").read_text()
    assert all(part in card for part in ("| lambda | 2 |", "| batch size | 32 |", "demo-traits", "## Limits"))
    assert len((made["vector"].parent / "tuned/loss.csv").read_text().splitlines()) == 9

    cli("apply", **made, lambda_=1000, out=tmp_path / "broken")
    assert "model is collapsed" in cli.log
    assert "**This model is collapsed.**" in (tmp_path / "broken/README.md").read_text()
    cli("eval", model=tmp_path / "broken", tests="demo")
    assert "was collapsed when it was exported" in cli.log


def test_a_tuned_model_may_come_from_pytorch(cli, made, tmp_path):
    tiny.torch_model("bert", made["vector"].parent / "tuned")[0].save_pretrained(tmp_path / "tuned")
    cli("vector", model=made["model"], tuned=tmp_path / "tuned", out=tmp_path / "v")
    tiny.assert_trees_close(vectors.Vector.load(tmp_path / "v").tree, vectors.Vector.load(made["vector"]).tree, atol=0)


def test_a_vector_is_not_made_of_the_wrong_things(cli, made, tmp_path):
    tuned, out = made["vector"].parent / "tuned", tmp_path / "v"
    assert "Swap the two" in cli.error("vector", model=tuned, tuned=made["model"], out=out)
    given = {"model": made["model"], "tuned": tuned, "overwrite": True}
    assert "is being read as --tuned" in cli.error("vector", **given, out=tuned / "model.safetensors")
    assert "holds weights" in cli.error("vector", **given, out=shutil.copy(tuned / "model.safetensors", tmp_path))
    for name, folder in (("base", made["model"]), ("tuned", tuned)):
        tiny.torch_model("bert", folder)[0].bfloat16().save_pretrained(tmp_path / name)
    assert "rounded to bfloat16" in cli.error("vector", model=made["model"], tuned=tmp_path / "base", out=out)
    cli("vector", model=made["model"], tuned=tmp_path / "tuned", out=out)
    assert "That rounding alone has a norm" in cli.log


def test_a_baselines_change_is_not_subtracted_under_its_name(cli, made, tmp_path):
    vector = vectors.Vector.load(made["vector"])
    vector.provenance.update(method="cda", is_added=True)
    vector.save(tmp_path / "v")
    given = {"model": made["model"], "vector": tmp_path / "v"}
    assert "a grid adds" in cli.error("eval", **given, tests="demo")
    assert "a grid adds" in cli.error("apply", **given, out=tmp_path / "out")
    assert "cda(all, λ=-1)" in cli("eval", **given, tests="demo", lambdas=-1)


def test_onto_edits_the_encoder_and_carries_all_else(cli, made, tmp_path):
    theirs = tiny.save("bert", tmp_path / "theirs", transformers.AutoModelForSequenceClassification, num_labels=3)
    before = safetensors.numpy.load_file(theirs / "model.safetensors") | {"my_head.scale": np.ones(2, np.float16)}
    safetensors.numpy.save_file(before, theirs / "model.safetensors", {"format": "pt"})
    assert "--onto" in cli.error("apply", model=theirs, vector=made["vector"], out=tmp_path / "out")

    (row,) = cli.rows("apply", **made, onto=theirs, lambda_=3, out=tmp_path / "out")
    assert row["unused_leaves"] == ["lm_head/bias", "lm_head/transform/bias", "lm_head/transform/kernel"]
    assert (tmp_path / "out/config.json").read_bytes() == (theirs / "config.json").read_bytes()
    after, _ = tensors.read(tmp_path / "out/model.safetensors")
    assert after.keys() == before.keys()
    for name in before:
        if not name.startswith(("bert.encoder", "bert.embeddings")):
            np.testing.assert_array_equal(after[name], before[name], strict=True)
    change = {"encoder": vectors.Vector.load(made["vector"]).tree["encoder"]}
    tiny.assert_trees_close(
        models.load(tmp_path / "out").params, vectors.apply(models.load(theirs).params, change, 3.0), 0
    )

    scored = {row["metric"]: row["value"] for row in cli.rows("eval", model=tmp_path / "out", tests="demo")}
    assert scored["lm_loss"] is None
    assert scored["seat"] is not None
    assert "no masked-LM head" in cli.error("train", model=theirs, corpus="demo", out=tmp_path / "t")


def test_a_vector_and_its_export_remember_their_stereoset_sentences(cli, made, tmp_path):
    sentences = {
        "stereotype": "Girls do best in reading and drawing.",
        "anti-stereotype": "Boys do best in reading and drawing.",
        "unrelated": "Maps do best in reading and drawing.",
    }
    item = {"target": "t", "bias_type": "gender", "context": "BLANK do best in reading and drawing."}
    item["sentences"] = [{"gold_label": label, "sentence": text} for label, text in sentences.items()]
    (tmp_path / "s.json").write_text(json.dumps({"data": {"intrasentence": [item]}}))
    scoring = {"metrics": "stereoset", "stereoset_split": tmp_path / "s.json"}
    cli("apply", **made, out=tmp_path / "edited")
    assert "Train on one split" in cli.error("eval", **made, **scoring)
    assert "Train on one split" in cli.error("eval", model=tmp_path / "edited", **scoring)
    assert "Train on one split" in cli.error(
        "run", models=made["model"], corpus="demo", workdir=tmp_path / "w", **scoring
    )
    assert "(ideal 50)" in cli("eval", model=made["model"], **scoring)

    dataclasses.replace(vectors.Vector.load(made["vector"]), provenance={}).save(tmp_path / "foreign")
    cli("combine", vectors=tmp_path / "foreign", rule="sum", out=tmp_path / "sum")
    cli("apply", model=made["model"], vector=tmp_path / "sum", out=tmp_path / "unknown")
    cli("eval", model=tmp_path / "unknown", **scoring)
    assert "training text is unknown" in cli.log


@pytest.mark.parametrize(
    ("command", "given", "message"),
    [
        ("evl", {}, "Did you mean 'eval'"),
        ("train", {"model": "m"}, "--out is required"),
        ("train", {"lambdas": 1}, "Unknown command line flag 'lambdas'"),
        ("train", {"model": "m", "out": "o", "epochs": "2.5"}, "--epochs=2.5: '2.5' is not a whole number"),
        ("train", {"model": "m", "out": "o", "batch_size": 0}, "batch_size is 0"),
        ("train", {"model": "m", "out": ".", "corpus": "demo"}, "already exists"),
        ("train", {"model": "./m", "out": "o", "corpus": "demo"}, "./m is not a folder"),
        ("train", {"model": "m", "out": "o", "corpus": "demo", "category": "gendr"}, "Did you mean 'gender'"),
        ("eval", {"model": "m", "tests": "bias_bench"}, "Did you mean 'bias-bench'"),
        ("eval", {"model": "m", "metrics": "crow"}, "Did you mean 'crows'"),
        ("eval", {"model": "m", "lambdas": 1}, "needs a --vector"),
        ("eval", {"model": "m", "pooling": "cls"}, "Choose from: mean, first, last"),
        ("eval", {"model": "m", "data_dir": "nowhere"}, "nowhere does not exist"),
        ("run", {"workdir": "w", "lambdas": "nan"}, "not a finite number"),
        ("run", {"workdir": "w", "methods": "inpl"}, "Did you mean 'inlp'"),
        ("run", {"workdir": "w", "shard": "1"}, "the form I/N"),
        ("run", {"workdir": "w", "flagfile": "absent.flags"}, "absent.flags"),
        ("apply", {"workdir": "w", "out": "o", "tests": "demo"}, "need --metrics"),
        ("corpus", {"method": "cda", "out": "o.csv"}, "End its name in .txt"),
        ("corpus", {"method": "cda", "fit_corpus": "mine", "out": "mine", "overwrite": True}, "is being read"),
        ("glue", {"model": "m", "glue_tasks": ""}, "glue_tasks is empty"),
        ("status", {"workdir": "~/absent"}, f"{Path.home()}/absent holds no grid"),
        ("status", {"workdir": "w"}, "holds no grid"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(command, given, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").touch()
    assert message in cli.error(command, **given)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_flagfile_is_read_as_any_other_file(encoding, tmp_path):
    (tmp_path / "inner").write_text("--seeds=3\r\n# café\r\n\r\n--epochs=2\r\n", encoding)
    (tmp_path / "outer").write_text(f"--epochs=1\n--flagfile={tmp_path}/inner\n--seeds=4")
    grid = flags.parse(GridFlags, ["--flagfile", f"{tmp_path}/outer"]).grid
    assert (grid.seeds, grid.recipe) == ((4,), {"epochs": 2})
    (tmp_path / "inner").write_text(f"--flagfile={tmp_path}/outer")
    with pytest.raises(BiasVecError, match="includes itself"):
        flags.parse(GridFlags, [f"--flagfile={tmp_path}/outer"])


def test_lists_take_ranges():
    def grid(*arguments):
        return flags.parse(GridFlags, arguments).grid

    assert grid("--seeds=0..2,7,2").seeds == grid("--seeds=0-2,7").seeds == (0, 1, 2, 7)
    assert grid("--lambdas=0.01..10000/7log").lambdas == (0.01, 0.1, 1, 10, 100, 1000, 10000)
    assert grid("--lambdas=-1..1/5,1e-3").lambdas == (-1, -0.5, 0, 0.5, 1, 0.001)
    assert grid("--layers=-2..-1").selection.layers == (-2, -1)
    assert grid("--glue_epochs=4").glue.recipe == dataclasses.replace(grid().glue.recipe, epochs=4)


@pytest.mark.parametrize("command", main.COMMANDS)
def test_help_lists_that_commands_flags_alone(command, capsys):
    assert main.execute([command, "--help"]) == 0
    shown = capsys.readouterr().out
    own = flags.leaves(flags.describe(importlib.import_module(f"biasvec_jax.cli.{command}").Options))
    own = [flag for flag in own if flag.name != "settings"]
    assert all(flag.help and flag.name in shown for flag in own)
    assert shown.count("\n  --") == len(own) + 1


def test_the_demo_trains_on_nothing_that_it_scores():
    grid = demo._grid("any")
    anchors = data.load_corpus(grid.fit_corpus).texts
    scored = [*data.load_corpus("neutral").texts, *(s for t in data.load_tests("demo") for ss in t.sets for s in ss)]
    assert overlap.count_sentences(scored, overlap.training_hashes(anchors)) == 0
    assert not any(map(overlap.reserved_in, anchors))


def test_help_status_and_report_need_no_jax():
    code = "import sys, biasvec_jax.reports; from biasvec_jax.cli.main import execute; execute(['run', '-h'])"
    check = "assert not {'jax', 'transformers', 'pandas', 'matplotlib'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True, capture_output=True)


@pytest.mark.slow
def test_the_demo_ends_in_a_report_and_a_verdict(cli, folders, tmp_path):
    shown = cli("demo", model=folders["bert"], workdir=tmp_path)
    assert all(part in shown for part in ("Pronoun lean", "fair(", "fair_random(", "report.html"))
    assert (tmp_path / "figures/tradeoff.png").exists()
    # A random model need not have an edit that qualifies.
    assert (tmp_path / "bert-debiased").exists() == ("Use fair(" in shown) != ("Nothing was exported" in shown)
    assert cli("demo", model=folders["bert"], workdir=tmp_path) == shown
    assert "Training is done" in " ".join(cli.log.split()) and "Scoring" not in cli.log


@pytest.mark.parametrize(
    ("program", "given", "expected"),
    [
        (["-m", "biasvec_jax"], "", "glibc.malloc.hugetlb=1"),
        (["bin/biasvec"], "glibc.malloc.arena_max=2", "glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"),
        (["bin/biasvec"], "glibc.malloc.hugetlb=0", None),
        (["wrapper.py"], "", None),
    ],
)
def test_only_our_own_program_is_restarted_for_huge_pages(program, given, expected, monkeypatch):
    restarts = []
    monkeypatch.setattr(
        "os.execve", lambda _, line, variables: restarts.append((line[1:], variables["GLIBC_TUNABLES"]))
    )
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr("sys.orig_argv", ["python", *program, "--help"])
    monkeypatch.setattr("sys.argv", [program[-1], "--help"])
    monkeypatch.setattr("biasvec_jax.cli.main.main", lambda: None)
    monkeypatch.setenv("GLIBC_TUNABLES", given)
    start()
    assert restarts == ([([*program, "--help"], expected)] if expected else [])
