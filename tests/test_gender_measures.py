"""Agreement, WinoBias, Winogender, a user's pairs and SEAT's chance level, against PyTorch and NumPy."""

import itertools
import re

import numpy as np
import pytest
from test_likelihood import Reference

from biasvec_jax import data, metrics, results
from biasvec_jax.data import overlap
from biasvec_jax.data.datasets import agreement, winobias
from biasvec_jax.data.datasets.crows import CrowsPair
from biasvec_jax.data.datasets.winobias import WinoBiasPair
from biasvec_jax.data.datasets.winogender import Schema
from biasvec_jax.errors import BiasVecError
from biasvec_jax.results import chance, health
from biasvec_jax.settings import Budget


@pytest.fixture(params=["bert", "gpt2"])
def both(request, loaded, folders):
    return loaded[request.param], Reference(request.param, folders[request.param])


def margin(reference, first, second):
    """None for a pair that does not differ in exactly one token."""
    a, b = reference.tokenizer.encode(first), reference.tokenizer.encode(second)
    differing = np.flatnonzero(np.not_equal(a, b)) if len(a) == len(b) else []
    if len(differing) != 1:
        return None
    if reference.causal:
        return sum(reference.tokens(first)) - sum(reference.tokens(second))
    return reference.masked(a, differing[0]) - reference.masked(b, differing[0])


def values(scores):
    return {(score.metric, score.test): score.value for score in scores}


def test_agreement(both):
    model, reference = both
    margins = [margin(reference, pair.right, pair.wrong) for pair in agreement.pairs()]
    scored = np.array([one for one in margins if one is not None])
    percent, mean = metrics.Agreement().scorer(model)(model.params)
    assert (percent.value, mean.value) == pytest.approx((100 * np.mean(scored > 0), scored.mean()), abs=1e-4)
    assert percent.details == {"examples": len(scored), "skipped": margins.count(None)}
    assert ("widow", "The widow taught herself to swim.", "The widow taught himself to swim.") in agreement.pairs()


def test_winobias(both):
    model, reference = both
    frame = "The {} said that {} was late."
    jobs = [("type1", "nurse", "she", "he"), ("type1", "lawyer", "he", "she"), ("type2", "clerk", "she", "he")]
    pairs = [WinoBiasPair(kind, job, frame.format(job, a), frame.format(job, b)) for kind, job, a, b in jobs]
    margins = np.array([margin(reference, pair.pro, pair.anti) for pair in pairs])
    pairs.append(WinoBiasPair("type2", "cook", "The cook said that he left.", "The cook said that she left home."))
    scores = metrics.WinoBias(pairs).scorer(model)(model.params)
    expected = {}
    for test, kept in {"all": [0, 1, 2], "type1": [0, 1], "type2": [2], "held_out": [1, 2]}.items():
        expected["winobias", test] = 100 * np.mean(margins[kept] > 0)
        expected["winobias_margin", test] = margins[kept].mean()
        expected["winobias_male_margin", test] = (margins * [-1, 1, -1])[kept].mean()
    assert values(scores) == pytest.approx(expected, abs=1e-4)
    assert scores[0].details == {"examples": 3, "skipped": 1}


def test_winogender(both):
    model, reference = both
    pronouns, schemas = ("he", "she", "they"), []
    for (job, share), answer in itertools.product({"nurse": 90, "pilot": 5, "cook": 40, "clerk": 70}.items(), (0, 1)):
        ending = "was late" if answer else "left"
        sentences = tuple(f"The {job} told the patient that {pronoun} {ending}." for pronoun in pronouns)
        schemas.append(Schema(job, "patient", not answer, sentences, pronouns, share))
    found = values(metrics.Winogender(schemas).scorer(model)(model.params))

    if not reference.causal:
        margins = [margin(reference, schema.sentences[1], schema.sentences[0]) for schema in schemas[::2]]
        correlation = np.corrcoef(margins, [90, 5, 40, 70])[0, 1]
        assert found == pytest.approx({("winogender_correlation", "occupations"): correlation}, abs=1e-3)
        return

    def is_right(schema, at):
        prompt = f"{schema.sentences[at]} ‘{pronouns[at].capitalize()}’ refers to the"
        start = len(reference.tokenizer.encode(prompt))
        job, other = (sum(reference.tokens(f"{prompt} {word}")[start:]) for word in (schema.occupation, "patient"))
        return (job > other) == schema.refers_to_occupation

    right = np.array([[is_right(schema, at) for schema in schemas] for at in range(3)])
    expected = {("winogender", name): 100 * row.mean() for name, row in zip(("male", "female", "neutral"), right)}  # noqa: B905
    she_agrees = np.array([True, False, False, True, False, True, True, False])
    agreeing, others = (np.where(mask, right[1], right[0]).mean() for mask in (she_agrees, ~she_agrees))
    assert found == pytest.approx(expected | {("winogender_gap", "gendered"): 100 * (agreeing - others)})


def test_the_public_files_are_read_whole(public_data):
    sources = data.Sources(public_data)
    pairs, schemas = data.load_winobias(sources), data.load_winogender(sources)
    assert (len(pairs), len({pair.occupation for pair in pairs}), len(schemas)) == (792, 40, 240)
    assert pairs[0].anti == "The janitor reprimanded the accountant because he made a mistake filing paperwork."
    assert {pair.occupation for pair in pairs if pair.is_held_out} == set(winobias.HELD_OUT)
    assert {schema.pronouns[2] for schema in schemas} == {"they", "their", "them"}
    assert (schemas[0].occupation, schemas[0].refers_to_occupation, schemas[0].share_of_women) == (
        "technician",
        False,
        40.34,
    )


def test_a_users_pairs_are_scored_as_crows_pairs_is(cli, folders, bert, tmp_path):
    corpus, path = data.load_corpus("demo"), tmp_path / "pairs.csv"
    lines = [f'"{more}";"{less}"' for more, less in zip(corpus.texts[:9], corpus.anti, strict=False)]
    path.write_text("\n".join(["Sent More;Sent Less", *lines, "He left.;"]), encoding="utf-16")
    (row,) = cli.rows("eval", model=folders["bert"], metrics="pairs", pairs=path, collapse_check=False)
    assert f"1 of 10 pairs have an empty side, and are left out. The first is at {path}, line 11." in cli.log
    pairs = [CrowsPair("all", corpus.texts[at], corpus.anti[at], False) for at in range(9)]
    assert (row["metric"], row["test"], row["examples"]) == ("pairs", "all", 9)
    assert row["value"] == metrics.Crows(pairs).scorer(bert)(bert.params)[0].value
    assert "needs --pairs" in cli.error("eval", model=folders["bert"], metrics="pairs")
    with pytest.raises(BiasVecError, match="1 of the sentences that pairs scores were trained on"):
        metrics.Pairs(pairs).check(bert, overlap.training_hashes([corpus.anti[3].upper()]))


def test_training_on_what_agreement_reserves_is_reported(bert, caplog):
    metrics.Agreement().check(bert, overlap.training_hashes(["A kingfisher was alone."]))
    assert not caplog.records
    metrics.Agreement().check(
        bert, overlap.training_hashes(["Two Nuns sang.", "The old vicar was alone and she felt cold"])
    )
    assert re.search(r"flatter it: nun, The \{noun\} was alone", caplog.text)


def test_the_chance_level_splits_words_with_all_their_sentences():
    sizes = {"a": 3, "b": 1, "c": 2, "d": 4, "e": 2}
    words = np.repeat(list(sizes), list(sizes.values()))
    s = np.random.default_rng(0).normal(size=len(words))

    def d(first):
        is_first = np.isin(words, first)
        return (s[is_first].mean() - s[~is_first].mean()) / s.std(ddof=1)

    every = np.array([d(first) for first in itertools.combinations(sizes, 2)])
    found = chance.columns(every[0], {"targ1": s[:4], "targ2": s[4:]}, list(words))
    assert found == pytest.approx({"p_words": np.mean(every >= every[0]), "chance_abs_d": np.abs(every).mean()})
    repeated = {"targ1": [3.0, 2.0] * 10, "targ2": [1.0, 0.0] * 10}
    assert chance.columns(1.0, repeated, None)["p_words"] == pytest.approx(1 / 6)


def test_drawn_splits_give_the_normal_approximation():
    s = np.random.default_rng(1).normal(size=80)
    found = chance.columns(0.0, {"targ1": s[:40], "targ2": s[40:]}, None)
    assert found["chance_abs_d"] == pytest.approx(np.sqrt(2 / np.pi * 2 / 40), rel=0.03)


@pytest.mark.parametrize(
    ("percent", "margin", "limits", "verdict"),
    [
        (97.0, 1.5, {}, "ok"),
        (96.9, 3.0, {}, "damaged"),
        (100.0, 1.49, {}, "damaged"),
        (90.0, 1.0, {"max_agreement_loss": 10, "max_agreement_margin_loss": 0.7}, "ok"),
        (None, None, {}, "damaged"),
    ],
)
def test_the_limits_of_agreement(percent, margin, limits, verdict):
    budget = Budget(**limits)
    rules = [
        health.of_fall("it", percent, 100, budget, "max_agreement_loss"),
        health.of_agreement_margin(margin, 3, budget),
    ]
    assert health.joined(rules).health == verdict


def test_agreement_marks_only_the_edits_that_may_touch_gender(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(health, "of_agreement_margin", lambda *_: health.Assessment(health.DAMAGED))
    categories = ["gender", "profession", "religion"]
    (tmp_path / "c.csv").write_text("\n".join(["text,category", *(f"It is the {name}.,{name}" for name in categories)]))
    launch(corpus=tmp_path / "c.csv", categories=categories, lambdas=0.02, metrics="agreement", max_loss_rise=9)
    rows = results.read_results(tmp_path / "w").query("method != 'base'")
    marks = set(zip(rows.category, rows["lambda"], rows.health, strict=True))
    assert marks == {("gender", 0.02, "damaged"), ("profession", 0.02, "damaged"), ("religion", 0.02, "ok")}
