"""Verdicts that need no flag, each method's own defaults and controls, and results that depend on a user's code."""

import importlib
import shutil
import subprocess
import sys

import numpy as np
import pandas
import pytest
import tiny
import torch
import transformers
from test_classifiers import KIND

from biasvec_jax import data, methods, metrics, results, vectors
from biasvec_jax.experiments import evaluation
from biasvec_jax.reports.report import Report
from biasvec_jax.results.health import may_touch_gender
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, identity

pytestmark = pytest.mark.usefixtures("no_figures")

NEUTRAL = data.load_corpus("neutral").texts
MANY = [f"{first} {second}" for first in NEUTRAL[:25] for second in NEUTRAL[25:45]]
GERMAN = [
    "der hund lief schnell nach hause",
    "wir tranken tee im garten",
    "ein altes buch liegt hier",
    "es regnete lange",
]


def vector_file(model, path, change):
    """A vector that adds `change(params)`, which assigns to a tree of zeros."""
    tree = vectors.scale(model.params, 0.0)
    change(tree)
    vectors.Vector(vectors.scale(tree, -1.0), model.name, model.fingerprint).save(path)
    return path


def verdicts(rows):
    return {row["lambda"]: (row["health"], row["health_reason"]) for row in rows if row["method"] != "base"}


def save_head(base, folder, rare_share, **config):
    """A model whose last logit is high for that share of `MANY`. Returns its logits as a function of a folder."""
    shutil.copytree(base, folder)
    torch.manual_seed(0)
    network, tokenizer = KIND.from_pretrained(base, **config).eval(), transformers.AutoTokenizer.from_pretrained(base)
    inputs = tokenizer(MANY, padding=True, return_tensors="pt")
    with torch.no_grad():
        network.classifier.weight.normal_()
        logits = network(**inputs).logits
        network.classifier.bias -= logits.median(0).values
        margins = logits[:, -1] - (logits[:, 0] if "problem_type" not in config and logits.shape[1] > 1 else 0)
        network.classifier.bias[-1] -= margins.quantile(1 - rare_share) - margins.median()
    network.save_pretrained(folder)
    return lambda other: KIND.from_pretrained(other).eval()(**inputs).logits.detach().numpy()


@pytest.fixture
def noise(bert, tmp_path):
    vectors.Vector(vectors.random_like(bert.params, 0), bert.name, bert.fingerprint).save(tmp_path / "noise")
    return {"model": bert.name, "vector": tmp_path / "noise", "tests": "demo"}


@pytest.mark.parametrize("config", [{}, {"problem_type": "multi_label_classification"}], ids=["single", "multi"])
def test_a_head_is_judged_by_each_class_with_the_bases_answers_as_labels(config, noise, cli, folders, tmp_path):
    logits = save_head(folders["bert"], tmp_path / "rare", 0.06, **config)
    (tmp_path / "own.txt").write_text("\n".join(MANY))
    rows = cli.rows("eval", **noise, onto=tmp_path / "rare", lambdas="0.00001,0.03", health_corpus=tmp_path / "own.txt")
    cli(
        "apply",
        model=noise["model"],
        vector=noise["vector"],
        onto=tmp_path / "rare",
        lambda_=0.03,
        out=tmp_path / "out",
        health_corpus=tmp_path / "own.txt",
    )

    before, after = (z[:, 1] > (0 if config else z[:, 0]) for z in map(logits, (tmp_path / "rare", tmp_path / "out")))
    (ours,) = (row["value"] for row in rows if (row["lambda"], row["test"]) == (0.03, "own.txt:LABEL_1"))
    assert ours == pytest.approx(after[before].mean())
    found = verdicts(rows)
    assert found[0.00001] == ("ok", None)
    assert found[0.03][0] == "damaged" and "the limit is 0.05 (--max_recall_loss)" in found[0.03][1]
    assert "max\\_recall\\_loss" in (tmp_path / "out/README.md").read_text()


def test_a_head_with_too_few_examples_of_a_class_is_unchecked_whatever_sts_says(noise, cli, folders, tmp_path):
    save_head(folders["bert"], tmp_path / "rare", 0.01)
    pandas.DataFrame({"sentence1": NEUTRAL[:9], "sentence2": NEUTRAL[9:18], "score": range(9)}).to_csv(
        tmp_path / "s.csv"
    )
    rows = cli.rows(
        "eval", **noise, onto=tmp_path / "rare", lambdas=1e-6, metrics="seat,sts", sts_pairs=tmp_path / "s.csv"
    )
    ((health, reason),) = verdicts(rows).values()
    assert health == "unchecked" and "too few examples" in reason


def test_a_regression_is_checked_only_on_its_own_input(noise, cli, folders, tmp_path):
    save_head(folders["bert"], tmp_path / "score", 0.5, num_labels=1)
    flags = noise | {"onto": tmp_path / "score", "lambdas": "0.00001,0.1"}
    assert verdicts(cli.rows("eval", **flags))[0.00001][0] == "unchecked"
    pandas.DataFrame({"text": NEUTRAL[:30], "text_pair": NEUTRAL[30:60]}).to_csv(tmp_path / "own.csv")
    found = verdicts(cli.rows("eval", **flags, health_corpus=tmp_path / "own.csv"))
    assert [health for health, _ in found.values()] == ["ok", "damaged"]


def test_an_edit_that_may_touch_gender_is_checked_for_agreement_unasked(launch, bert, tmp_path):
    pandas.DataFrame({"text": NEUTRAL[:4], "category": ["sex", "sex", "race", "race"]}).to_csv(tmp_path / "c.csv")
    launch(corpus=tmp_path / "c.csv", categories="sex,race", lambdas=1)
    rows = results.read_results(tmp_path / "w").query("method != 'base'")
    assert set(rows.query("metric == 'agreement'").category) == {"sex"}

    study = Study.load(tmp_path / "w")
    lacking = Study(
        [cell for cell in study.cells if cell.metric.name != "agreement"], study.names, Budget(max_loss_rise=9)
    )
    found = {s.category: lacking.assessment(s) for s in study.subjects if s.category}
    assert found["race"].health == "ok"
    assert found["sex"].health == "unchecked" and "agreement was not scored" in found["sex"].reason


@pytest.mark.parametrize(
    "given_as", [{"metrics": "perplexity", "perplexity_corpus": 0}, {"health_corpus": 0}], ids=list
)
def test_damage_to_the_users_text_alone_decides_the_verdict(given_as, cli, bert, tmp_path):
    (tmp_path / "own.txt").write_text("\n".join(["The the the the the zq zq zq zq zq."] * 3))

    def forget_a_letter(tree):
        tree["lm_head"]["bias"] = tree["lm_head"]["bias"].at[bert.tokenizer.pieces("zq")[-1]].set(-50)

    flags = {name: value or tmp_path / "own.txt" for name, value in given_as.items()}
    flags |= {"model": bert.name, "vector": vector_file(bert, tmp_path / "v", forget_a_letter), "tests": "demo"}
    ((health, reason),) = verdicts(cli.rows("eval", **flags)).values()
    assert health == "collapsed" and "your own text (own.txt)" in reason


def test_a_users_metric_can_offer_text_for_the_health_check(bert):
    class Offering(metrics.Metric):
        health_texts = property(lambda self: {"mine": tiny.SENTENCES})
        fallback_health_texts = property(lambda self: {"unused": tiny.SENTENCES})

        def scorer(self, model):
            return lambda params, intervention: []

    nothing = vectors.Vector(vectors.scale(bert.params, 0), bert.name, bert.fingerprint)
    asked = [metrics.CollapseCheck(), Offering()]
    study = evaluation.score_edits(bert, asked, Budget(), [evaluation.of_vector(bert, nothing, [1])])
    assert {row["test"] for row in study.rows() if row["metric"] == "own_text_loss"} == {"mine"}


def test_training_text_that_is_not_english_needs_other_such_text(launch, cli, tmp_path):
    (tmp_path / "de.txt").write_text("\n".join(GERMAN[:2]))
    launch(corpus=tmp_path / "de.txt", lambdas=0.001)
    assert "not English" in results.read_results(tmp_path / "w").health_reason.dropna().iloc[0]
    launch(status=1, corpus=tmp_path / "de.txt", health_corpus=tmp_path / "de.txt")
    assert "Every text of" in cli.log
    (tmp_path / "en.txt").write_text("\n".join(MANY[:9]))
    launch(corpus=tmp_path / "de.txt", lambdas=0.001, metrics="perplexity", perplexity_corpus=tmp_path / "en.txt")
    assert "not English" in results.read_results(tmp_path / "w").health_reason.dropna().iloc[0]

    (tmp_path / "more.txt").write_text("\n".join(GERMAN))
    assert launch(corpus=tmp_path / "de.txt", lambdas=0.001, health_corpus=tmp_path / "more.txt") == (0, 2)
    (row,) = results.read_results(tmp_path / "w").query("test == 'more.txt' and method != 'base'").itertuples()
    assert row.metric == "own_text_loss" and row.value > 0 and "not English" not in str(row.health_reason)


def test_a_combination_needs_every_check_that_one_of_its_parts_does(bert):
    made = ({"category": "race"}, {"is_english": False})
    parts = [vectors.Vector(bert.params, bert.name, bert.fingerprint, provenance) for provenance in made]
    combined = vectors.Vector.of_parts(bert.params, parts, {}).provenance
    assert may_touch_gender(combined["category"]) and not combined["is_english"]


def test_no_output_replaces_a_file_within_an_input(cli, tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("He left.\nOwls hunt.")
    flags = {"method": "remove", "category": "gender", "fit_corpus": tmp_path / "texts", "overwrite": True}
    assert "would replace a file of" in cli.error("corpus", **flags, out=tmp_path / "texts/a.txt")


def test_a_base_at_chance_cannot_show_that_an_edit_is_healthy(loaded):
    model = loaded["gpt2"]
    nothing = vectors.Vector(vectors.scale(model.params, 0.0), model.name, model.fingerprint)
    study = evaluation.score_edits(
        model, [metrics.CollapseCheck()], Budget(), [evaluation.of_vector(model, nothing, [1])]
    )
    assert "no better than chance" in study.assessment(study.subjects[-1]).reason


@pytest.mark.slow
def test_one_launch_has_no_variants_and_each_control_has_its_own_method(cli, folders, tmp_path):
    (tmp_path / "words.json").write_text('{"gender": [["he", "she"]], "profession": [["nurse", "pilot"]]}')
    names = "bias_vector,contrast,contrast_random,fair,fair_random,cda,continued"
    flags = {"models": folders["bert"], "workdir": tmp_path / "w", "methods": names, "tests": "demo", "corpus": "demo"}
    flags |= {"fit_corpus": "demo", "attribute_words": tmp_path / "words.json", "categories": "gender,profession"}
    rows = cli.rows("run", **flags, max_steps=2, fit_max_steps=2)
    assert {row["variant"] for row in rows} == {None}
    assert {row["lambda"] for row in rows if row["method"] == "fair"} == {0.35, 0.7, 1, 1.4}

    report = Report(Study.load(tmp_path / "w"))
    compared = {
        (one.method, control.method)
        for one in report.summary.conditions
        for control in report.choosers[0].controls.curves_for(one)
    }
    assert compared == {("contrast", "contrast_random"), ("fair", "fair_random"), ("cda", "continued")}


OWN = '''
import numpy as np
from biasvec_jax import methods, metrics, vectors
from helpers_of_mine import level

WORDS, CALLS = ["he"], []


class Size(metrics.Metric):
    """{doc}"""

    statistics = (metrics.Statistic("size", lambda found, weights: weights.mean(found["x"]) + {offset}),)

    def scorer(self, model):
        CALLS.append(model.name)
        return lambda params, _: self.scores("t", {{"x": np.full(4, level() * len(WORDS + {words}))}})


class Halved(methods.BiasVector):
    def edit(self, fitted):
        return methods.Edit(vectors.scale(fitted[0], {share}))
'''


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Writes the user's two files with some changes, and imports them anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(level=1, **changes):
        (tmp_path / "helpers_of_mine.py").write_text(f"LEVEL = {level}\ndef level():\n    return LEVEL\n")
        (tmp_path / "code_of_mine.py").write_text(
            OWN.format(**{"doc": "A", "offset": 0, "words": [], "share": 0.5} | changes)
        )
        for name in ("helpers_of_mine", "code_of_mine"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return importlib.import_module("code_of_mine")

    return load


def test_every_change_of_a_users_code_counts_and_nothing_else_does(own_module):
    first = own_module()
    before = identity.settings_of(first.Size())
    first.CALLS.append(1)
    assert identity.settings_of(first.Size()) == before
    assert identity.settings_of(own_module(doc="Other\n\nwords", share=0.1).Size()) == before
    for change in ({"level": 2}, {"offset": 1}, {"words": ["she"]}):
        assert identity.settings_of(own_module(**change).Size()) != before


WAYS_TO_USE_A_NUMBER = {
    "vmap": ("@jax.vmap\ndef f(x): return x * N", "f"),
    "grad": ("@jax.jit\n@jax.value_and_grad\ndef f(x): return x * N", "f"),
    "checkpoint": ("f = jax.checkpoint(lambda x: x * N)", "f"),
    "optimizer": ("f = optax.chain(optax.clip(1), optax.adamw(N / 1000))", "f"),
    "schedule": ("f = optax.linear_schedule(1, 0, N)", "f"),
    "special": ("class f:\n    def __getitem__(self, at): return N", "f()[0]"),
    "submodule": ("import kit.util", "kit.util.f()"),
    "late": ("", "from kit.late import g; g()"),
}


def test_a_users_code_counts_however_it_is_reached_and_is_the_same_in_each_process(tmp_path):
    def hashes(number):
        (tmp_path / "kit").mkdir(exist_ok=True)
        (tmp_path / "kit/util.py").write_text(f"def f(): return {number}")
        (tmp_path / "kit/late.py").write_text(f"def g(): return {number}")
        for name, (definition, use) in WAYS_TO_USE_A_NUMBER.items():
            lines = [
                "import jax, optax",
                definition.replace("N", str(number)),
                "class Mine:",
                f"    def run(self): {use}",
            ]
            (tmp_path / f"way_{name}.py").write_text("\n".join(lines))
        code = (
            "import sys; from biasvec_jax.settings import identity\n"
            "for n in sys.argv[1:]: print(identity.code_hash([__import__('way_' + n).Mine]))"
        )
        command = [sys.executable, "-B", "-c", code, *WAYS_TO_USE_A_NUMBER]
        lines = subprocess.check_output(command, cwd=tmp_path, text=True).split()
        return dict(zip(WAYS_TO_USE_A_NUMBER, lines, strict=True))

    first = hashes(1)
    assert hashes(1) == first
    assert not hashes(2).items() & first.items()


def test_an_edited_metric_is_scored_again_and_a_users_method_has_its_random_control(own_module, launch, tmp_path):
    flags = {"metrics": "code_of_mine:Size", "methods": "code_of_mine:Halved,halved_random", "lambdas": 1}
    own_module()
    assert launch(**flags) == (1, 3)
    assert launch(**flags) == (0, 0)
    own_module(level=5)
    assert launch(**flags) == (0, 3)
    assert set(results.read_results(tmp_path / "w").query("metric == 'size'").value) == {1, 5}

    study = Study.load(tmp_path / "w")
    edit, control = (study.vector_summaries[s.without_lambda.key] for s in study.subjects[1:])
    np.testing.assert_allclose(*([leaf.norm for leaf in one.leaves] for one in (edit, control)), rtol=1e-4)
    assert methods.random_like(own_module().Halved).control_of == ("halved",)
