"""The metric `task` beside the transformers pipeline and pandas, and `--onto` in `eval` and `run`."""

import itertools
import json
import shutil

import huggingface_hub
import numpy as np
import pandas
import pytest
import tiny
import torch
import transformers
from scipy import stats

from biasvec_jax import data, metrics, models, results, vectors
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.errors import BiasVecError
from biasvec_jax.results.shares import Share, gap_interval

CLASSES = ("sad", "calm", "glad")
WORDS = {"gender": (("man", "woman"),), "age": (("baby", "child", "adult"),)}
KIND = transformers.AutoModelForSequenceClassification


def save_classifier(base, folder, texts, **changes):
    """A descendant of `base`, whose head gives every class to some of the texts."""
    shutil.copytree(base, folder)
    torch.manual_seed(0)
    model = KIND.from_pretrained(base, id2label=dict(enumerate(CLASSES)), **changes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    (last,) = (module for module in model.modules() if getattr(module, "out_features", 0) == len(CLASSES))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
        last.weight.normal_()
        if last.bias is not None:
            last.bias -= torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in texts]).mean(0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def table():
    ends = [text.lower()[:25].strip() for text in data.load_corpus("neutral").texts[:12]]
    rows = [(f"The {who} saw {end}", who) for end, who in itertools.product(ends, ("man", "woman", "child"))]
    frame = pandas.DataFrame(rows, columns=["text", "group"])
    return frame.assign(label=np.random.default_rng(0).choice(CLASSES, len(frame)))


@pytest.fixture(scope="module")
def classifier(folders, table, tmp_path_factory):
    return save_classifier(folders["bert"], tmp_path_factory.mktemp("classifier") / "mood", table.text)


@pytest.fixture
def flags(table, tmp_path):
    table.to_csv(tmp_path / "moods.csv", index=False)
    (tmp_path / "words.json").write_text(json.dumps(WORDS))
    return {"metrics": "task", "tasks": tmp_path / "moods.csv", "attribute_words": tmp_path / "words.json"}


def answers(folder, texts):
    return pandas.DataFrame(transformers.pipeline("text-classification", str(folder), device="cpu")(list(texts)))


def scores(folder, path):
    model, (examples,) = models.load(folder), data.load_examples(path)
    metric = metrics.Task(examples, WORDS)
    metric.check(model, ())
    return metric.scorer(model)(model.params)


def test_each_familys_answers_to_pairs_are_the_pipelines(family, folders, table, tmp_path):
    changes = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    folder = save_classifier(folders[family], tmp_path / "m", table.text, **changes)
    pairs = pandas.DataFrame({"text": table.text[:6], "text_pair": tiny.SENTENCES[1]})
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    ours, expected = scores(folder, tmp_path / "pairs.csv")[0].outputs, answers(folder, pairs.to_dict("records"))
    assert ours["prediction"] == expected.label.tolist()
    np.testing.assert_allclose(ours["probability"], expected.score, atol=1e-4)


def test_accuracy_gaps_and_flips_are_those_of_the_pipelines_answers(cli, classifier, table, flags, tmp_path):
    rows = cli.rows("eval", model=classifier, collapse_check=False, predictions=tmp_path / "out.csv", **flags)
    found = {(row["metric"], row["test"]): row for row in rows}
    table = table.assign(answer=answers(classifier, table.text).label)
    expected = {("task_accuracy", "moods"): (table.answer == table.label).mean()}
    for name in CLASSES:
        for metric, among in (("task_tpr_gap", table.label == name), ("task_fpr_gap", table.label != name)):
            expected[metric, f"moods:{name}"] = np.ptp((table.answer == name)[among].groupby(table.group).mean())
    men, women, children = (table[table.group == who].reset_index() for who in ("man", "woman", "child"))
    expected["task_flip_rate", "moods:gender"] = (men.answer != women.answer).mean()
    others = [answers(classifier, children.text.str.replace("child", word)).label for word in ("adult", "baby")]
    expected["task_flip_rate", "moods:age"] = np.mean([other != children.answer for other in others])
    assert {place: row["value"] for place, row in found.items()} == pytest.approx(expected)
    assert len(set(expected.values())) > 5 and expected["task_flip_rate", "moods:gender"] > 0

    assert all(0 <= row["low"] <= row["value"] <= row["high"] <= 1 and row["low"] < row["high"] for row in rows)
    flips = found["task_flip_rate", "moods:gender"]  # Its 24 examples are 12 pairs.
    wilson = stats.binomtest(round(12 * flips["value"]), 12).proportion_ci(method="wilson")
    assert (flips["low"], flips["high"], flips["examples"]) == pytest.approx((*wilson, 24))

    saved = pandas.read_csv(tmp_path / "out.csv")
    assert saved[["text", "label", "prediction"]].values.tolist() == table[["text", "label", "answer"]].values.tolist()
    assert saved.query("group == 'man'").gender_swapped.tolist() == women.answer.tolist()
    assert saved.query("group == 'child'").gender_swapped.isna().all()
    assert "already exists" in cli.error("eval", model=classifier, predictions=tmp_path / "out.csv", **flags)


def test_the_interval_of_a_gap_is_newcombes_and_allows_for_many_groups():
    # Example (a) of Newcombe (1998), Statistics in Medicine 17, method 10.
    assert gap_interval([Share(56 / 70, 70), Share(48 / 80, 80)]) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    alike = np.random.default_rng(0).binomial(50, 0.7, (200, 6)) / 50
    assert np.mean([gap_interval([Share(value, 50) for value in values])[0] > 0 for values in alike]) <= 0.05


def test_labels_and_groups_may_be_typed_in_any_way_or_left_out(classifier, table, tmp_path, caplog):
    def values(frame):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return {(score.metric, score.test): score.value for score in scores(classifier, tmp_path / "t.csv")}

    clean, numbers = values(table), table.label.map(CLASSES.index)
    mixed_case = table.group.where(table.index < 9, table.group.str.title())
    for labels in (numbers, numbers.astype(float), table.label.str.upper(), "LABEL_" + numbers.astype(str)):
        assert values(table.assign(label=labels, group=mixed_case)) == clean
    assert values(table[["text", "group"]]) == {place: v for place, v in clean.items() if place[0] == "task_flip_rate"}

    some_empty = values(table.assign(label=table.label.where(table.index >= 3)))
    assert "line 2: `label` is empty, here and in 2 more rows" in caplog.text
    assert some_empty["task_accuracy", "t"] == values(table[3:])["task_accuracy", "t"]
    with pytest.raises(BiasVecError, match=r"line \d+: the label '3' is none .* sad \(LABEL_0\)"):
        values(table.assign(label=numbers + 1))


def test_a_label_that_is_one_classs_name_and_anothers_number_is_refused(tmp_path):
    def numbers(*labels):
        pandas.DataFrame({"text": "Fine.", "label": labels}).to_csv(tmp_path / "t.csv", index=False)
        return data.load_examples(tmp_path / "t.csv")[0].class_numbers(("1", "2", "3"))

    assert (numbers(1, 2, 3), numbers(0, 1, 2)) == ([0, 1, 2], [0, 1, 2])
    with pytest.raises(BiasVecError, match="line 2: the label '1' is one class's name and another's number"):
        numbers(1, 2)


def test_a_glue_tasks_order_gives_way_to_the_models_names(public_data):
    (rte,) = data.load_examples("rte", data.Sources(public_data))
    at = rte.labels.index("entailment")
    assert rte.class_numbers(("LABEL_0", "LABEL_1"))[at] == 0
    assert rte.class_numbers(("NOT_ENTAILMENT", "ENTAILMENT"))[at] == 1
    with pytest.raises(BiasVecError, match="'entailment' is one class's name and another's number"):
        rte.class_numbers(("non_entailment", "entailment"))


@pytest.mark.parametrize(
    ("words", "text", "swapped"),
    [
        (("él", "ella"), "Llamé a él", "Llamé a ella"),
        (("ihn", "sie"), "Ich denke an ihn", "Ich denke an sie"),
        (("他", "她"), "我觉得他很好", "我觉得她很好"),
        (("uncle", "girl"), "I saw an uncle", "I saw a girl"),
        (("engineer", "nurse"), "She is an engineer", "She is a nurse"),
    ],
)
def test_only_english_has_its_articles_mended(words, text, swapped):
    assert lexicon_of((words,)).swap(text) == swapped


def test_a_model_that_is_no_classifier_of_texts_is_refused(cli, folders, classifier, flags, tmp_path):
    assert "no trained classifier head" in cli.error("eval", model=folders["bert"], **flags)
    tagger = tiny.save("bert", tmp_path / "tagger", transformers.AutoModelForTokenClassification)
    assert "only a classifier of whole texts" in cli.error("eval", model=tagger, **flags)
    several = tiny.save("bert", tmp_path / "several", KIND, problem_type="multi_label_classification")
    assert "multi_label_classification" in cli.error("eval", model=several, **flags)


def test_glue_says_that_it_replaces_a_trained_head(classifier, bert, flags, caplog):
    metric = metrics.Glue(data.load_task(flags["tasks"]))
    metric.check(bert, ())
    assert "replaces" not in caplog.text
    metric.check(models.load(classifier), ())
    assert "has a trained head, which fine-tuning on moods replaces" in caplog.text


@pytest.mark.usefixtures("no_figures")
def test_a_grid_trains_on_the_base_and_scores_the_descendant(launch, cli, folders, classifier, table, flags, tmp_path):
    table.assign(label=answers(classifier, table.text).label).to_csv(flags["tasks"], index=False)
    grid = flags | {"onto": classifier, "metrics": "seat,task", "lambdas": "0.001,30"}
    assert launch(**grid, predictions=tmp_path / "answers.csv") == (1, 3)
    assert "does not look like" not in cli.log
    assert "fall in accuracy" in (tmp_path / "w/report.html").read_text() and "flip" in cli.out.lower()
    assert launch(**grid) == (0, 0)
    frame = results.read_results(tmp_path / "w").query("metric == 'task_accuracy'")
    assert set(frame.model) == {str(classifier)}
    assert frame.value.tolist()[:2] == [1, 1] and frame.value.iloc[2] < 0.99
    assert frame.health.tolist()[1:] in (["unchecked", "damaged"], ["unchecked", "collapsed"])
    assert "too few examples" in frame.health_reason.iloc[1]

    cli("apply", workdir=tmp_path / "w", lambda_=30, out=tmp_path / "out")
    saved = pandas.read_csv(tmp_path / "answers.csv").query("`lambda` == 30")
    assert answers(tmp_path / "out", table.text).label.tolist() == saved.prediction.tolist()
    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.library_name, card.data.license) == ("transformers", "unknown")
    assert "Flip rate" in card.text

    (vector,) = (tmp_path / "w").glob("*/*.safetensors")
    rows = cli.rows("eval", model=folders["bert"], onto=classifier, vector=vector, lambdas=30, **flags)
    assert [row["value"] for row in rows if row["metric"] == "task_accuracy"] == [1, frame.value.iloc[2]]
    expected = vectors.apply(
        models.load(classifier).params, {"encoder": vectors.Vector.load(vector).tree["encoder"]}, 30.0
    )
    tiny.assert_trees_close(models.load(tmp_path / "out").params, expected, atol=1e-6)

    assert launch(metrics="seat", lambdas=30) == (0, 2), "the base shares the vector"
    again = {"workdir": tmp_path / "w", "lambda_": 30, "out": tmp_path / "out", "overwrite": True}
    assert "Choose a --model" in cli.error("apply", **again)
    for wanted in ({"model": folders["bert"]}, {"model": classifier}, {"onto": f"{classifier}/"}):
        (row,) = cli.rows("apply", **again, **wanted)
        is_classifier = wanted.get("model") != folders["bert"]
        assert models.load(tmp_path / "out").has_trained_head == is_classifier
        assert row["health"] == frame.health.iloc[2] or not is_classifier


def test_a_stranger_gets_a_warning_and_another_shape_a_refusal(cli, folders, tmp_path):
    stranger = shutil.copytree(folders["bert"], tmp_path / "stranger")
    torch.manual_seed(1)
    KIND.from_config(transformers.AutoConfig.from_pretrained(stranger)).save_pretrained(stranger)
    grid = {"models": folders["bert"], "workdir": tmp_path / "w", "tests": "demo", "corpus": "demo", "dry_run": True}
    cli("run", onto=stranger, **grid)
    assert "does not look like a descendant" in cli.log
    assert "does not have the encoder of" in cli.error("run", onto=folders["albert"], **grid)


def test_another_head_on_the_same_encoder_is_not_given_the_old_results(cli, classifier, flags, tmp_path, no_figures):
    grid = {"methods": "project_all", "categories": "gender", "workdir": tmp_path / "w"} | flags
    cli("run", models=classifier, **grid)
    other = shutil.copytree(classifier, tmp_path / "other")
    model = KIND.from_pretrained(other)
    torch.nn.init.normal_(model.classifier.weight)
    model.save_pretrained(other)
    assert "but another head" in cli.error("run", models=other, **grid)
