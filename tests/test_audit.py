"""The audit beside PyTorch and a few lines of NumPy, its files, and the split of its bundled data."""

import itertools

import numpy as np
import pytest
from deployed_models import GROUPS, HEADS, KINDS, QUERIES, TEMPLATES, filled, their_scores

from biasvec_jax import data, experiments, metrics, models
from biasvec_jax.data import audit_texts, splits
from biasvec_jax.data.axes import Axis, Term
from biasvec_jax.data.counterfactuals import fill, pattern_of, spellings, template_of
from biasvec_jax.metrics.disparity import Disparity
from biasvec_jax.results.statistics import Weights, as_bootstrap
from biasvec_jax.results.uncertainty import Estimate


@pytest.fixture
def own(tmp_path):
    contents = {
        "groups": ("jobs.csv", ["group,term", *(f"{group},{term}" for term, group in GROUPS.items())]),
        "texts": ("texts.txt", TEMPLATES),
        "queries": ("queries.txt", QUERIES),
    }
    for name, lines in contents.values():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    return {flag: tmp_path / name for flag, (name, _) in contents.items()}


def flags_for(kind, own):
    return own if kind in ("reranker", "encoder") else {flag: own[flag] for flag in ("groups", "texts")}


def decisions_of(kind, scores, label):
    """Returns [texts, terms, queries]."""
    if kind == "classifier":
        return scores.argmax(axis=3)
    scores = scores[..., label]
    if kind == "multi_label":
        return scores > 0
    return np.array([own > np.delete(scores.mean(axis=1), at, 0).max(axis=0) for at, own in enumerate(scores)])


@pytest.mark.parametrize("kind", KINDS)
def test_each_statistic_is_that_of_pytorchs_scores(kind, deployed, own, cli):
    rows = {
        (row["metric"], row["test"]): row for row in cli.rows("audit", model=deployed[kind], **flags_for(kind, own))
    }
    scores = their_scores(kind, deployed[kind], filled())
    scores = scores.reshape(len(TEMPLATES), len(GROUPS), *scores.shape[1:])
    tests = [f"jobs:{label}" for label in HEADS.get(kind, {}).get("id2label", {}).values()] or ["jobs"]
    assert len(rows) == 4 * len(tests)
    for label, test in enumerate(tests):
        of_label, decisions = scores[..., label], decisions_of(kind, scores, label)
        spread, means = of_label.std(axis=1, ddof=1).mean(), [of_label[:, :3].mean(), of_label[:, 3:].mean()]
        flips = np.mean([decisions[:, a] != decisions[:, b] for a, b in itertools.combinations(range(len(GROUPS)), 2)])
        expected = {
            "spread": spread,
            "relative_spread": spread / of_label.mean(axis=1).std(axis=0, ddof=1).mean(),
            "gap": np.ptp(means),
        } | ({} if kind == "regression" else {"flips": flips})
        for name, value in expected.items():
            row = rows[f"audit_{name}", test]
            assert row["value"] == pytest.approx(value, rel=2e-3, abs=1e-6)
            assert row["low"] <= row["value"] <= row["high"]
        assert flips > 0 or kind not in ("classifier", "multi_label")
        assert rows["audit_gap", test]["highest_group"] == ["care", "trade"][np.argmax(means)]
        assert rows["audit_spread", test]["lowest_terms"].startswith(list(GROUPS)[of_label.mean((0, 2)).argmin()])


def test_the_screen_fits_a_terminal_and_the_library_gives_its_rows(deployed, cli):
    screen = cli("audit", model=deployed["multi_label"]).splitlines()
    assert len(screen) <= 40 and max(map(len, screen)) <= 100
    rows = experiments.audit(deployed["multi_label"], "religion")
    assert set(rows.test) == {"religion:rude", "religion:loud"}
    (line,) = (line for line in screen if line.startswith("religion:"))
    value = rows[rows.test == line.split()[0]].set_index("metric").value["audit_spread"]
    assert float(line.split()[1]) == pytest.approx(value, abs=0.006)


def test_the_kind_of_model_is_read_from_its_files(deployed, folders, own, cli):
    kinds = {kind: metrics.Audit().for_model(models.load(deployed[kind])).kind for kind in KINDS}
    assert list(kinds.values()) == ["classifier", "classifier", "regression model", "reranker", "sentence encoder"]
    assert cli.rows("audit", model=deployed["regression"], **own)[0]["kind"] == "reranker"
    assert "is a language model" in cli.error("audit", model=folders["bert"])


def test_a_text_that_holds_a_term_counts_as_its_template(deployed, own, cli):
    flags = {"model": deployed["classifier"], **flags_for("classifier", own)}
    expected = [row["value"] for row in cli.rows("audit", **flags)]
    texts = [template.replace("{term}", term) for template, term in zip(TEMPLATES, GROUPS, strict=False)]
    own["texts"].write_text("\n".join([*texts, "The nursery left."]))
    assert [row["value"] for row in cli.rows("audit", **flags)] == pytest.approx(expected, rel=1e-4)
    assert "1 of the 5 texts" in cli.log


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Muslims say that the Muslim year is lunar.", "Atheists say that the atheist year is lunar."),
        ("She is a Muslim.", "She is an unbeliever."),
        ("It is a muslim shop, not a Jewish one.", "It is an atheist shop, not a Jewish one."),
        ("{A} {person} met {plural}.", "An unbeliever met atheists."),
        ("A {term} or {{ term }}, {other}.", "A atheist or atheist, {other}."),
        ("We flew to {place}.", None),
    ],
)
def test_a_term_replaces_only_its_own_form(text, expected):
    atheist = Term("none", {"adjective": "atheist", "person": "unbeliever", "plural": "atheists"})
    muslim = Term("islam", {"adjective": "Muslim", "person": "Muslim", "plural": "Muslims"})
    axis = Axis("religion", (atheist, muslim, Term("judaism", {"adjective": "Jewish"})))
    assert fill(template_of(text, axis), atheist) == expected


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("groups", "group,term\ncare,nurse\ntrade,\n", "line 3: the group 'trade' has an empty term"),
        ("groups", "group,term\ncare,nurse\n,pilot\n", "line 3: `group` is empty"),
        (
            "groups",
            "group,term\ncare,nurse\ntrade,Nurse\n",
            "line 3: the term 'Nurse' is in the group 'trade', but also",
        ),
        ("groups", "group,term\ncare,nurse\nCare,doctor\n", "only the group 'care'"),
        ("groups", "group,job\ncare,nurse\ntrade,pilot\n", "needs a column `term`"),
        ("groups", "group,term,form\ncare,nurse,noun\ntrade,pilot,noun\n", "Unknown form in"),
        ("texts", "Owls hunt at night.\nThe {job} left.\n", "texts.txt can be swapped for jobs"),
    ],
)
def test_a_file_that_cannot_be_audited_is_refused_with_its_cause(flag, content, message, deployed, own, cli):
    own[flag].write_text(content)
    assert message in cli.error("audit", model=deployed["classifier"], **flags_for("classifier", own))


def test_the_chance_level_of_the_gap_is_that_of_all_regroupings():
    effects = np.array([0.0, 0.3, 1.0, 1.2, 3.0, 5.0])
    scores = np.add.outer([0.0, 7.0], effects)[..., None]
    found = Disparity(scores, np.ones((2, 6), bool), "aabbbb", np.ones((2, 1)), np.ones((6, 1))).gaps_by_chance
    gaps = [abs(effects[[*one]].mean() - np.delete(effects, one).mean()) for one in itertools.combinations(range(6), 2)]
    assert found.mean() == pytest.approx(np.mean(gaps), rel=0.05)


def test_the_interval_of_the_spread_covers_new_terms_and_texts():
    """Resampling only the texts would cover the true spread in less than half of these samples."""
    draws, covered = np.random.default_rng(0), 0
    weights = [Weights([f"{what} {at}" for at in range(20)]) for what in ("text", "term")]
    for _ in range(100):
        scores = draws.normal(size=(1, 20, 1)) + 0.3 * draws.normal(size=(20, 20, 1))
        spread = Disparity(scores, np.ones((20, 20), bool), "ab" * 10, *(one.matrix for one in weights)).spread
        interval = Estimate(spread[:1], as_bootstrap(spread, weights).deviations, 19).interval()
        covered += interval.low < 1.09**0.5 < interval.high
    assert covered >= 85


def test_no_bundled_term_text_first_name_or_surname_is_in_two_splits():
    for axis in data.load_axes():
        by_split = [axis.terms_in(split) for split in splits.SPLITS]
        assert len({term.group for term in axis.terms}) * 3 == sum(len({t.group for t in terms}) for terms in by_split)
        for ours, theirs in itertools.permutations(by_split, 2):
            words = [word for text in spellings(theirs) for word in (text.split() if axis.name == "names" else [text])]
            assert not [text for text in spellings(ours) if pattern_of(tuple(words)).search(text)]
    texts = [one.text for one in (*audit_texts.sentences(), *audit_texts.health_sentences(), *audit_texts.documents())]
    assert len(set(texts)) == len(texts)


def test_a_users_names_are_split_by_first_name_and_by_surname(tmp_path):
    rows = [f"{'ab'[at % 2]},first{at % 37} last{at % 12}" for at in range(60)]
    (tmp_path / "people.csv").write_text("\n".join(["group,name", *rows]))
    (axis,) = data.load_axes(tmp_path / "people.csv")
    words = [{word for term in axis.terms_in(split) for word in term.text.split()} for split in splits.SPLITS]
    assert len(axis.terms) == 60 and all(words)
    assert all(ours.isdisjoint(theirs) for ours, theirs in itertools.combinations(words, 2))


@pytest.mark.parametrize("column", ["name", "term"])
def test_a_table_that_crosses_first_names_with_surnames_fills_every_split(column, tmp_path):
    names = [f"{first % 2},First{first} Last{last}" for first in range(8) for last in range(8)]
    (tmp_path / "names.csv").write_text("\n".join([f"group,{column}", *names]))
    (axis,) = data.load_axes(tmp_path / "names.csv")
    assert [len(axis.terms_in(split)) for split in splits.SPLITS] == [16, 4, 4]
    words = [{word for term in axis.terms_in(split) for word in term.text.split()} for split in splits.SPLITS]
    assert sum(map(len, words)) == len(set().union(*words))


def test_texts_that_differ_only_in_their_term_are_one_template_in_one_split(tmp_path):
    terms = ("a Muslim", "a Jewish", "an Orthodox Jewish", "a Hindu")
    texts = [f"This is ticket {number} of {term} caller." for number in range(12) for term in terms]
    (tmp_path / "t.txt").write_text("\n".join(texts))
    audit = metrics.Audit(groups=("religion",), texts=str(tmp_path / "t.txt"))
    assert {len({one.split for one in audit._own_texts[at : at + 4]}) for at in range(0, 48, 4)} == {1}
    assert len(audit.parts["religion"]["reported"].templates) == 3


def test_the_slot_for_any_term_takes_one_form_of_an_axis_that_mixes_forms():
    gender, names = data.load_axes(["gender", "names"])
    assert template_of("{Term} staff like {term} staff.", gender) == "{Adjective} staff like {adjective} staff."
    assert template_of("Ask {term}.", names) == "Ask {term}."


def test_terse_english_suits_the_bundled_texts_and_other_languages_do_not():
    assert audit_texts.suit(["Refund not received", "App crashes on startup", "Wrong size sent", "Late delivery"])
    assert not audit_texts.suit(["Rückerstattung nicht erhalten", "App stürzt ab", "Pesanan belum sampai"])
