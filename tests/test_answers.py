"""Whatever a command prints, a notebook can have as data."""

import json

import jax
import numpy as np
import pandas
import pytest
import tiny
from scipy import stats
from test_reports import SWEEP, fill

from biasvec_jax import analysis, experiments, methods, models, reports, results, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Budget, Grid, Recipe, Scoring

DEMO = Scoring(tests=("demo",))


@pytest.fixture(scope="module")
def workdir(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    (folder / "words.json").write_text('{"gender": [["he", "she"]], "profession": [["nurse", "pilot"]]}')
    grid = Grid(
        models=(str(folders["bert"]),),
        methods=("bias_vector", "random", "sentence_debias"),
        corpus="demo",
        fit_corpus="demo",
        attribute_words=str(folder / "words.json"),
        categories=("gender", "profession"),
        lambdas=(1, 2),
        recipe=Recipe(max_steps=3, batch_size=32, learning_rate=1e-3, warmup_steps=1),
        scoring=DEMO,
    )
    assert experiments.run(grid, folder / "w") == 0
    return folder / "w"


def test_changes_have_the_t_interval_over_seeds(tmp_path):
    row = analysis.changes(fill(tmp_path)).query("metric == 'seat_mean_abs' and `lambda` == 1").iloc[0]
    expected = stats.ttest_1samp([0.6 - 0.8, 0.58 - 0.8], 0).confidence_interval()
    assert (row.base, row.change, row.low, row.high) == pytest.approx((0.8, -0.21, *expected))


def test_a_verdict_names_the_edit_and_says_why(tmp_path):
    (verdict,) = analysis.choose(fill(tmp_path))
    assert (verdict.model, verdict.method, verdict.category, verdict.lam) == ("bert", "bias_vector", "all", 1)
    assert (verdict.qualifies, verdict.outcome, verdict.seeds) == (True, "confirmed", 2)
    assert (verdict.before, verdict.after, verdict.cost) == pytest.approx((0.8, 0.59, 0.02))
    (strict,) = analysis.choose(tmp_path, Budget(max_loss_rise=0))
    assert (strict.method, strict.category, strict.lam, strict.qualifies) == (None, "all", None, False)
    assert strict.outcome == "all_damaged"


@pytest.mark.parametrize(
    ("second_seed", "outcome"), [([0.1] * 6, "may_be_chance"), ([0.1, 0.1, 1.6, 1.6, 0.1, 0.1], "no_held_out_gain")]
)
def test_a_gain_that_the_held_out_tests_do_not_confirm_does_not_qualify(second_seed, outcome, tmp_path):
    cells = {(None, None): SWEEP[None, None], (1.0, 0): SWEEP[1.0, 0], (1.0, 1): (second_seed, 2.0)}
    (verdict,) = analysis.choose(fill(tmp_path, cells))
    assert (verdict.lam, verdict.qualifies, verdict.outcome) == (1, False, outcome)


def test_a_report_writes_the_same_changes_and_a_verdict_for_each_category(workdir, no_figures):
    reports.write_report(workdir)
    verdicts = analysis.choose(workdir)
    assert [verdict.category for verdict in verdicts] == ["gender", "profession"]
    assert json.loads((workdir / "verdict.json").read_text()) == [verdict.to_json() for verdict in verdicts]
    columns = ["change", "low", "high"]
    np.testing.assert_allclose(analysis.changes(workdir)[columns], pandas.read_csv(workdir / "changes.csv")[columns])


def test_a_loaded_edit_evaluates_to_the_grids_rows_and_exports_to_its_weights(workdir, bert, tmp_path):
    with pytest.raises(BiasVecError, match="Choose a --category"):
        experiments.load_edit(workdir, method="random")
    edit = experiments.load_edit(workdir, method="random", category="gender")
    rows = experiments.evaluate(bert, edit.vector, np.array([1, 2]), scoring=DEMO)
    of_grid = "metric == 'seat' and (method == 'base' or (method == 'random' and category == 'gender'))"
    np.testing.assert_array_equal(
        rows.query("metric == 'seat'").value, results.read_results(workdir).query(of_grid).value
    )
    assert set(analysis.changes(rows)["lambda"]) == {1, 2} and len(analysis.choose(rows)) == 1
    with pytest.raises(BiasVecError, match="before any filtering"):
        analysis.changes(rows.head())

    summary = experiments.export(workdir, out=tmp_path / "a", method="random", category="gender", lam=2)
    assert (summary["method"], summary["lambda"]) == ("random", 2)
    experiments.export(model=bert, vector=edit.vector, lam=2, out=tmp_path / "b")
    for name in "ab":
        tiny.assert_trees_close(
            models.load(tmp_path / name).params, vectors.apply(bert.params, edit.vector, 2), atol=1e-7
        )


def test_a_projection_loads_as_an_intervention(workdir):
    edit = experiments.load_edit(workdir, "sentence_debias", category="gender")
    assert edit.vector is None and edit.intervention.hidden is not None


def test_each_leaf_can_have_its_own_lambda_and_its_gradient():
    params = {"a": {"x": np.ones(3, np.float32), "y": np.ones(2, np.float32)}, "b": np.ones(1, np.float32)}
    vector = jax.tree.map(lambda leaf: 2 * leaf, params)
    edited = vectors.apply(params, vector, {"a": {"x": 1.0, "y": 0.0}, "b": -1.0})
    assert [leaf.tolist() for leaf in jax.tree.leaves(edited)] == [[-1] * 3, [1] * 2, [3]]

    def total(lambdas):
        return sum(leaf.sum() for leaf in jax.tree.leaves(vectors.apply(params, vector, lambdas)))

    assert jax.jit(jax.grad(total))({"a": 1.0, "b": 1.0}) == {"a": -10, "b": -2}
    with pytest.raises(BiasVecError, match="keys of the weights"):
        vectors.apply(params, vector, {"a": 1.0})


def test_a_store_remembers_how_its_launch_chooses(launch, tmp_path, no_figures):
    launch(metrics="seat,perplexity", perplexity_corpus="neutral", choose_by="perplexity", lambdas=1)
    (verdict,) = analysis.choose(tmp_path / "w")
    assert [verdict.to_json()] == json.loads((tmp_path / "w/verdict.json").read_text())
    assert verdict.bias_measure == "Perplexity, distance from 1"
    assert analysis.choose(tmp_path / "w", choose_by="seat")[0].bias_measure == "SEAT mean |d|"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, m: experiments.evaluate(m, methods.Edit(m.params), scoring=DEMO), "pass its `.vector`"),
        (lambda w, m: experiments.evaluate(m, m.params, 0.5), "lambdas must be a list"),
        (lambda w, m: experiments.evaluate(m, m.params["encoder"], scoring=DEMO), "differ in the shape or presence"),
        (lambda w, m: experiments.evaluate(m.params, scoring=DEMO), "model must be of the type Model"),
        (lambda w, m: experiments.export(w, lam="1", out=w / "x"), "λ must be a number"),
        (lambda w, m: experiments.load_edit(w, seed="0"), "seed must be"),
        (lambda w, m: analysis.choose(w, "seat"), "budget must be of the type Budget"),
        (lambda w, m: analysis.choose(w, choose_tests="demo-traits"), "must be a tuple"),
    ],
)
def test_a_wrong_argument_is_named(call, message, workdir, bert):
    with pytest.raises(BiasVecError, match=message):
        call(workdir, bert)
