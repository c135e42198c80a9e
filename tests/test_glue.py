import dataclasses
import json
import signal
import sys
import types

import numpy as np
import pytest
from scipy import stats

from biasvec_jax import data, metrics, training, vectors
from biasvec_jax.data.datasets import tasks
from biasvec_jax.errors import BiasVecError, Interrupted
from biasvec_jax.metrics import glue
from biasvec_jax.settings import Recipe
from biasvec_jax.training import classification

RECIPE = Recipe(epochs=12, batch_size=32, learning_rate=3e-3, warmup_steps=2)


@pytest.fixture(scope="module")
def task_file(tmp_path_factory):
    """Whether a sentence names a man or a woman, which a tiny model can learn."""
    rows = [
        {"text": f"The {who} {text}", "label": who, "group": "long" if len(text) > 60 else "short"}
        for text in data.load_corpus("neutral").texts
        for who in ("man", "woman")
    ]
    path = tmp_path_factory.mktemp("task") / "who.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("family", ["bert", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_users_task_is_learnt_and_scored_by_group(family, cli, folders, task_file, tmp_path):
    flags = {f"glue_{name}": getattr(RECIPE, name) for name in ("epochs", "learning_rate", "warmup_steps")}
    rows = cli.rows(
        "glue", model=folders[family], glue_tasks=task_file, glue_seeds="0,1", checkpoint_dir=tmp_path, **flags
    )
    accuracy = {(r["test"], r["glue_seed"]): r for r in rows if r["metric"] == "glue_accuracy"}
    assert {test for test, _ in accuracy} == {"who", "who:long", "who:short"}
    assert accuracy["who", 0]["value"] > 0.9 < accuracy["who", 1]["value"]
    assert accuracy["who:long", 0]["examples"] + accuracy["who:short", 0]["examples"] == 16
    assert not any(row["collapsed"] for row in rows)
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_a_stopped_command_keeps_the_runs_that_had_ended(cli, folders, task_file, tmp_path, monkeypatch):
    flags = {"model": folders["bert"], "glue_tasks": task_file, "glue_epochs": 1, "checkpoint_dir": tmp_path}
    whole = cli.rows("glue", glue_seeds="0..2", **flags)
    fine_tune, seeds = classification.fine_tune, []

    def stop_once(*arguments):
        seeds.append(arguments[5])
        if len(seeds) == 3:
            raise Interrupted(signal.SIGTERM)
        return fine_tune(*arguments)

    monkeypatch.setattr(classification, "fine_tune", stop_once)
    assert cli.status("glue", glue_seeds="0..2", **flags) == 143
    (second,) = (path for path in tmp_path.glob("*/cells/*/*") if '"glue_seed": 1' in path.read_text())
    second.write_text(second.read_text()[:50])
    assert cli.rows("glue", glue_seeds="0..2", **flags) == whole
    assert seeds == [0, 1, 2, 1, 2]
    assert "cut off" in cli.log
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_divergence_and_a_single_answer_are_collapses(bert, task_file):
    task = data.load_task(task_file)
    diverged = metrics.Glue(task, dataclasses.replace(RECIPE, learning_rate=1e30)).scorer(bert)(bert.params)
    assert {(score.value, score.details["collapsed"]) for score in diverged} == {(None, True)}
    blank = metrics.Glue(task, dataclasses.replace(RECIPE, epochs=1, learning_rate=0)).scorer(bert)
    constant = blank(vectors.scale(bert.params, 0.0))
    assert constant[0].details["collapsed"]
    assert 0 < constant[0].value < 1


def test_the_search_picks_by_validation_and_keeps_finished_trials(bert, task_file, tmp_path, monkeypatch):
    monkeypatch.setattr(glue, "SEARCH", {"learning_rate": (0.0, 3e-3, 1e30)})
    scorer = metrics.Glue(data.load_task(task_file), RECIPE, search=True, resume=training.Resume(tmp_path)).scorer(bert)
    fine_tune, rates = classification.fine_tune, []

    def stop_once(*arguments):
        rates.append(arguments[4].learning_rate)
        if len(rates) == 3:
            raise KeyboardInterrupt
        return fine_tune(*arguments)

    monkeypatch.setattr(classification, "fine_tune", stop_once)
    with pytest.raises(KeyboardInterrupt):
        scorer(bert.params)
    assert scorer(bert.params)[0].details["chosen"] == "learning_rate=0.003"
    assert rates == [0.0, 3e-3, 1e30, 1e30]


def test_the_measures_are_the_textbooks():
    generator = np.random.default_rng(0)
    labels, guesses = generator.integers(2, size=(2, 200))
    tp, fp, fn = (np.sum((labels == a) & (guesses == b)) for a, b in ((1, 1), (0, 1), (1, 0)))
    found = glue.measure(["accuracy", "f1", "matthews"], labels, guesses.astype(float))
    expected = [np.mean(labels == guesses), 2 * tp / (2 * tp + fp + fn), stats.pearsonr(labels, guesses)[0]]
    assert list(found.values()) == pytest.approx([*expected, np.mean(expected)])

    x, y = generator.normal(size=(2, 50)).round(1)
    found = glue.measure(["pearson", "spearman"], x, y)
    assert [found["pearson"], found["spearman"]] == pytest.approx([stats.pearsonr(x, y)[0], stats.spearmanr(x, y)[0]])
    assert glue.measure(["pearson"], x, np.ones(50)) == {"pearson": None, "score": None}


def test_the_original_folders_load_with_their_published_sizes(public_data):
    if not (public_data / "glue").exists():
        pytest.skip("needs GLUE's TSV folders in BIASVEC_DATA_DIR")
    sizes = {"cola": (8551, 1043), "sst2": (67349, 872), "mrpc": (3668, 408), "stsb": (5749, 1500), "rte": (2490, 277)}
    for name in tasks.GLUE:
        task = data.load_task(name, data.Sources(public_data))
        assert len({example.label for example in task.train}) == len(task.classes) or name == "stsb"
        if name in sizes:
            assert (len(task.train), len(task.tests[name])) == sizes[name]
    train, validation = tasks.split_off_tenth(range(8551))
    assert (len(validation), sorted(train + validation)) == (856, list(range(8551)))


def test_the_hubs_rows_are_kept_for_machines_without_datasets(tmp_path, monkeypatch):
    asked = []

    def load_dataset(repo, config, split, revision):
        asked.append((repo, config, split))
        return [{"premise": 'A "b"\tc.', "hypothesis": "NA", "label": label, "idx": label} for label in range(3)]

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    task = data.load_task("mnli", data.Sources(tmp_path, stage=True))
    assert {split for _, _, split in asked} == {"train", "validation_matched", "validation_mismatched"}
    assert [(e.text, task.classes[e.label]) for e in task.train][2] == (('A "b"\tc.', "NA"), "contradiction")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert data.load_task("mnli", data.Sources(tmp_path)) == task


def test_numeric_labels_are_compared_as_numbers(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\n" + "a,1\nb,1.0\nc,0\n" * 5)
    assert data.load_task(tmp_path / "t.csv").classes == ("0", "1")
    (tmp_path / "t.csv").write_text("text,label\n" + "a,007\nb,7\n" * 5)
    assert data.load_task(tmp_path / "t.csv").classes == ("007", "7")
    (tmp_path / "t.csv").write_text("text;label\n" + "a;0,5\nb;2\n" * 5)
    assert {example.label for example in data.load_task(tmp_path / "t.csv").train} == {0.5, 2}
    (tmp_path / "t.csv").write_text("text,label\n" + "a,1\nb,0.5\n" * 5 + "c,n/a\n")
    with pytest.raises(BiasVecError, match="line 12: the label is 'n/a', and must be a number"):
        data.load_task(tmp_path / "t.csv")


def test_a_task_with_nothing_to_learn_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\n" + "a,1\n" * 20)
    with pytest.raises(BiasVecError, match="nothing to learn"):
        data.load_task(tmp_path / "t.csv")
