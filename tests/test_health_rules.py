"""Each health rule on both sides of its limit, and the hashes that keep a stale score from being reused."""

import pytest
from test_reports import SEAT, fill

from biasvec_jax import analysis, methods
from biasvec_jax.results.assessment import Assessor
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.results.store import Store
from biasvec_jax.settings import Budget

BASE, EDIT = Subject("m"), Subject("m", "bias_vector", "gender", 0, 1.0)


def health_with(*checks):
    """Each check is a metric's name, with the base's score and the edit's. The other checks pass."""
    passing = [("collapse", *[Score("lm_loss", "neutral", 2.0)] * 2), ("agreement", *[Score("agreement", "a", 99)] * 2)]
    cells = [
        Cell(subject, MetricRecord(name, str(at), {}), [score])
        for at, (name, *scores) in enumerate([*passing, *checks])
        for subject, score in zip((BASE, EDIT), scores, strict=True)
    ]
    return Assessor(cells, Budget()).of(EDIT).health


@pytest.mark.parametrize(
    ("metric", "statistic", "before", "within", "beyond", "expected"),
    [
        ("collapse", "lm_loss", 2, 2.19, 2.21, ("ok", "damaged")),
        ("collapse", "lm_loss", 2, 3.99, 4.01, ("damaged", "collapsed")),
        ("collapse", "embedding_spread", 0.4, 0.101, 0.099, ("ok", "collapsed")),
        ("own_text", "own_text_loss", 3, 3.29, 3.31, ("ok", "damaged")),
        ("agreement", "agreement", 99, 96, 95.9, ("ok", "damaged")),
        ("agreement", "agreement_margin", 3, 1.51, 1.49, ("ok", "damaged")),
        ("task", "task_accuracy", 0.9, 0.89, 0.889, ("ok", "damaged")),
        ("task", "task_accuracy", 0.9, 0.65, 0.649, ("damaged", "collapsed")),
        ("head", "head_fidelity", 1, 0.95, 0.949, ("ok", "damaged")),
    ],
)
def test_a_rule_changes_the_health_at_its_limit(metric, statistic, before, within, beyond, expected):
    pairs = [(Score(statistic, "t", before), Score(statistic, "t", after)) for after in (within, beyond)]
    assert tuple(health_with((metric, *pair)) for pair in pairs) == expected


@pytest.mark.parametrize(
    ("of_base", "of_edit", "expected"),
    [((False, False), (True, True), "collapsed"), ((False, False), (True, False), "ok"), ((True,), (True,), "ok")],
)
def test_fine_tuning_collapses_an_edit_only_if_every_run_fails_and_the_bases_do_not(of_base, of_edit, expected):
    runs = [
        ("glue", *(Score("glue_score", "cola", 0.0, details={"collapsed": one}) for one in pair))
        for pair in zip(of_base, of_edit, strict=True)
    ]
    assert health_with(*runs) == expected


def test_an_unchecked_edit_is_never_chosen(tmp_path):
    cells = fill(tmp_path, {(None, None): ([0.8] * 6, 2.0), (1.0, 0): ([0.6] * 6, 2.0)}).glob("cells/*/*.json")
    assert analysis.choose(tmp_path)[0].lam == 1
    for path in cells:
        if '"agreement"' in path.read_text():
            path.unlink()
    (verdict,) = analysis.choose(tmp_path)
    assert (verdict.lam, verdict.outcome) == (None, "unchecked")


def test_a_score_counts_only_for_the_vector_that_it_was_computed_with(tmp_path):
    store, subject = Store(tmp_path), Subject("m", "bias_vector", "all", 0, 1.0, {}, ("fit",))
    store.add_scores(subject, SEAT, {"fit": "first"}, [])
    assert [store.cell(subject, SEAT, {"fit": one}).state for one in ("first", "second")] == ["done", "pending"]


class Plain(methods.BiasVector):
    def __init__(self, share):
        super().__init__()
        self.share = share


def test_an_attribute_that_is_no_field_still_tells_two_instances_apart():
    assert Plain(0.1).recorded_settings() == Plain(0.1).recorded_settings() != Plain(0.2).recorded_settings()
