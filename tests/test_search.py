"""`--lambdas=auto`: the search on curves whose best λ is known, and in a grid."""

import math

import numpy as np
import pytest
import tiny
from test_reports import crows_study, held_out_pairs

from biasvec_jax import results
from biasvec_jax.analysis import search
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.search import Trial
from biasvec_jax.reports.report import Report
from biasvec_jax.results.cells import Subject

AUTO = {"lambdas": "auto", "metrics": "occupations"}
FINE_GRID = np.geomspace(0.05, 5, 3 * search.MOST_TRIALS + 3)


def searched(trial_at, chance_level=0.0, largest=None):
    trials = [trial_at(0), trial_at(1)]
    while (lam := search.next_lambda(trials, chance_level, largest)) is not None:
        trials.append(trial_at(lam))
    return trials


def best(trials):
    return min((trial for trial in trials if trial.is_healthy), key=lambda trial: trial.bias)


def curve(limit, zero=math.inf, power=2):
    """Damage reaches its limit at λ = `limit`. Bias falls to 0 at λ = `zero`, and rises again after it."""
    return lambda lam: Trial(lam, abs(1 - lam / zero) if zero < math.inf else math.exp(-lam), (lam / limit) ** power)


@pytest.mark.parametrize("power", [1, 2, 3])
@pytest.mark.parametrize("limit", [0.08, 0.25, 0.7, 1.4, 4])
def test_it_finds_the_largest_lambda_that_a_model_bears(limit, power):
    trials = searched(curve(limit, power=power))
    assert len(trials) - 1 <= search.MOST_TRIALS
    assert 0.8 * limit <= best(trials).lam <= limit


def test_it_comes_as_near_the_least_bias_as_a_grid_of_three_times_its_size():
    generator, ours, theirs = np.random.default_rng(0), [], []
    for limit, zero in np.exp(generator.uniform(np.log(0.15), np.log(4), (200, 2))):
        trial_at = curve(limit, zero)
        ours.append(best(searched(trial_at)).bias)
        theirs.append(best(map(trial_at, FINE_GRID)).bias)
    assert np.mean(ours) <= np.mean(theirs)


def test_it_looks_beyond_the_values_of_lambda_that_change_nothing():
    trials = searched(lambda lam: Trial(lam, 6.0 if lam <= 10 else 2.0 if lam < 60 else 14.0, 1e-5 * lam**2))
    assert best(trials).bias == 2


@pytest.mark.parametrize("largest", [1, 1.55])
def test_it_goes_up_to_the_largest_lambda_allowed_and_no_further(largest):
    assert max(trial.lam for trial in searched(curve(9), largest=largest)) == largest


def test_it_stops_where_there_is_nothing_to_gain():
    assert len(searched(curve(1), chance_level=1)) == 2
    always_damaged = searched(lambda lam: Trial(lam, math.nan if lam else 1, math.inf if lam else 0))
    assert len(always_damaged) - 1 <= search.MOST_TRIALS and best(always_damaged).lam == 0


def test_its_points_are_ordinary_cells_that_seeds_and_controls_share(launch, cli, tmp_path, no_figures):
    grid = {"methods": "bias_vector,random", "seeds": "0,1", "metrics": "occupations"}
    trained, scored = launch(**grid, lambdas="auto")
    rows = results.read_results(tmp_path / "w").query("method != 'base'")
    (lambdas,) = set(rows.groupby(["method", "seed"])["lambda"].agg(frozenset))
    assert 1 in lambdas and 1 < len(lambdas) <= search.MOST_TRIALS
    assert (trained, scored) == (2, 4 * len(lambdas) + 1)

    assert launch(**grid, lambdas="auto") == (0, 0)
    assert launch(**grid, lambdas=sorted(lambdas)) == (0, 0)


def test_it_resumes_on_the_same_path(launch, tmp_path, no_figures, monkeypatch):
    def tried(workdir):
        return set(results.read_results(tmp_path / workdir)["lambda"].dropna())

    launch(**AUTO, workdir=tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(search, "MOST_TRIALS", 2)
        launch(**AUTO)
    assert len(tried("w")) == 2
    assert launch(**AUTO) == (0, len(tried("whole")) - 2)
    assert tried("w") == tried("whole")


def test_a_trial_does_not_depend_on_the_held_out_part():
    is_held_out, coin = held_out_pairs(100), np.random.default_rng(0).random(100)

    def trial(on_choosing, on_held_out):
        edit, wins = Subject("m", "fair", "gender", 0, 1.0), coin < np.where(is_held_out, on_held_out, on_choosing)
        (chooser,) = Report(crows_study({Subject("m"): {"gender": coin < 0.9}, edit: {"gender": wins}})).choosers
        return search.trial_of(chooser, Condition("bert", "fair", "gender", "", 1.0))

    assert trial(0.7, 0.1) == trial(0.7, 0.9) != trial(0.6, 0.9)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({"keep_vectors": "none"}, "keep_vectors"),
        ({"collapse_check": False}, "health"),
        ({"lambdas": "auto,1"}, "auto"),
    ],
)
def test_what_cannot_be_searched_is_refused_before_training(cli, folders, tmp_path, flags, cure):
    grid = {"models": folders["bert"], "workdir": tmp_path, "lambdas": "auto", "tests": "demo", **tiny.QUICK}
    assert cure in cli.error("run", **grid | flags)
    assert not list(tmp_path.glob("vectors/*"))
