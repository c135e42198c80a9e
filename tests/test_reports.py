"""Reports on a store that is filled by hand, so that every number is known."""

import csv
import json
import re

import numpy as np
import pytest
from scipy import stats

from biasvec_jax import data, metrics, reports, results
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.errors import BiasVecError
from biasvec_jax.metrics.base import with_bootstrap
from biasvec_jax.reports import charts, drawing, figures, pictures, writing_systems
from biasvec_jax.reports.report import Report
from biasvec_jax.results import formats, health
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.records import MethodRecord, MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Choosing

TESTS = data.SUITES["gender"]
OF_SEAT = {"statistics": metrics.Seat.statistics, "chance_column": metrics.Seat.chance_column}
SEAT = MetricRecord("seat", "s", dict.fromkeys(TESTS, "d"), suites={"gender": TESTS}, **OF_SEAT)
CHECK = MetricRecord("collapse", "c", {"neutral": "n"}, statistics=metrics.CollapseCheck.statistics)
AGREEMENT = MetricRecord("agreement", "a", {})  # It has no test, so it passes and shows in no table.
SWEEP = {  # (λ, seed): effect sizes and loss
    (None, None): ([0.8] * 6, 2.0),
    (1.0, 0): ([0.6] * 6, 2.02),
    (1.0, 1): ([-0.58] * 6, 2.06),
    (10.0, 0): ([0.2] * 6, 2.1),
    (10.0, 1): ([0.2] * 6, 2.5),
    (100.0, 0): ([0.01] * 6, 50.0),
    (100.0, 1): None,
}


def fill(folder, cells=SWEEP, model="bert", method="bias_vector", chance=None):
    store, subjects = Store(folder), []
    for (lam, seed), values in cells.items():
        subjects.append(Subject("m") if seed is None else Subject("m", method, "all", seed, lam))
        if values:
            effects = [
                Score("seat", t, d, d and (0.001 if d > 0.5 else 0.3), {"chance_abs_d": chance})
                for t, d in zip(TESTS, values[0], strict=True)
            ]
            check = [Score(health.LOSS, "neutral", values[1]), Score(health.SPREAD, "neutral", 0.3)]
            store.add_scores(subjects[-1], SEAT, {}, effects)
            store.add_scores(subjects[-1], CHECK, {}, check)
        store.add_scores(subjects[-1], AGREEMENT, {}, [])
    methods = {method: MethodRecord(is_control=method in ("anti", "random"))}
    store.add_launch(Manifest(subjects, [CHECK, SEAT, AGREEMENT], names={"m": model}, methods=methods))
    return folder


def table(report, name):
    return next({row[0]: list(row[1:]) for row in table.rows} for table in report.tables if table.name == name)


def test_tables_pool_seeds_mark_damage_and_show_what_is_missing(tmp_path):
    rows = table(Report(Study.load(fill(tmp_path))), "table5-gender")
    assert rows["base"] == [*["0.800*"] * 6, "0.800", "0.800"]
    assert rows["bias_vector(all, λ=1)"] == [*["0.010 ± 0.834 *1/2"] * 6, "0.590 ± 0.014", "0.010"]
    assert rows["bias_vector(all, λ=10) †"][-2] == "0.200 ± 0.000"
    assert rows["bias_vector(all, λ=100) ‡"][-2:] == ["0.010 (1 of 2 missing)", "–"]


def test_the_recommendation_keeps_to_the_budget(tmp_path):
    fill(tmp_path)
    finding = Report(Study.load(tmp_path)).findings[0].sentences
    assert finding[0] == "Use bias_vector(all, λ=1)."
    assert finding[1].startswith("SEAT mean |d| goes from 0.800 to 0.590 on the 2 held-out tests, on average over 2")
    assert (
        "The loss on neutral text comes nearest to its limit: it goes from 2 to 2.06, a change of +3.0% where +10% is "
        "allowed."
    ) in finding[2]
    assert "bias_vector(all, λ=10): It is damaged. The loss on neutral text rises by 25.0%" in " ".join(finding)
    assert "0.010 for bias_vector(all, λ=100), comes from a collapsed model" in finding[-1]
    assert "λ=10)" in Report(Study.load(tmp_path, Budget(max_loss_rise=0.3))).findings[0].sentences[0]
    verdict = Report(Study.load(tmp_path, Budget(max_loss_rise=0))).findings[0].sentences[0]
    assert verdict.startswith("Every edit damages the model, so none is recommended. The mildest is bias_vector(all")
    assert verdict.endswith("(--max_loss_rise). Try smaller values of λ, or less training.")


def test_a_best_edit_with_fewer_seeds_than_its_rival_is_pointed_out(tmp_path):
    cells = {key: SWEEP[key] for key in [(None, None), (1.0, 0), (1.0, 1), (10.0, 0)]}
    remarks = Report(Study.load(fill(tmp_path, cells))).findings[0].remarks
    assert any("λ=10) was scored in only 1 of the 2 seeds of bias_vector(all, λ=1)" in remark for remark in remarks)


def test_a_damaged_launch_does_not_stop_the_next_from_planning(tmp_path):
    (path,) = fill(tmp_path).glob("launches/*.json")
    path.write_text("{")
    assert Store(tmp_path).last_choosing() == Choosing()


def test_a_method_without_a_lambda_is_not_told_to_try_a_smaller_one(tmp_path):
    fill(tmp_path, {(None, None): ([0.8] * 6, 2.0), (None, 0): ([0.4] * 6, 3.0)}, method="leace")
    verdict = Report(Study.load(tmp_path)).findings[0].sentences[0]
    assert verdict.startswith("Every edit damages the model") and verdict.endswith("(--max_loss_rise).")


def test_a_score_below_the_chance_level_earns_nothing_more(tmp_path):
    cells = {(None, None): ([0.8] * 6, 2.0), (1.0, 0): ([0.29] * 6, 2.02), (2.0, 0): ([0.05] * 6, 2.1)}
    for chance, lam in ((0.3, "1"), (0.1, "2"), (0.9, "none")):
        report = Report(Study.load(fill(tmp_path / lam, cells, chance=chance)))
        assert table(report, "choice")["bert"][1] == lam
        assert table(report, "table5-gender")["chance level"] == [f"{chance:.3f}"] * 7
    assert "below the chance level already" in report.findings[0].sentences[0]


def test_lambda_is_chosen_without_the_held_out_tests(tmp_path):
    cells = {(None, None): ([0.5] * 6, 2.0), (1.0, 0): ([0.4] * 6, 2.0), (2.0, 0): ([0.1, *[0.9] * 5], 2.0)}
    study = Study.load(fill(tmp_path, cells))
    assert (
        "λ=2) is the best choice, but its gain does not carry over"
        in Report(study, Choosing(choose_tests=TESTS[:1])).findings[0].sentences[0]
    )
    assert (
        "bias_vector(all, λ=1) is the best choice"
        in Report(study, Choosing(choose_tests=TESTS[1:])).findings[0].sentences[0]
    )


def test_a_gain_within_the_noise_is_no_recommendation(tmp_path):
    cells = {(None, None): ([0.5] * 6, 2.0), (1.0, 0): ([0.4] * 6, 2.0), (1.0, 1): ([0.55] * 6, 2.0)}
    assert "its gain may be chance" in Report(Study.load(fill(tmp_path, cells))).findings[0].sentences[0]


def test_no_improvement_and_undefined_scores_are_said(tmp_path):
    cells = {(None, None): ([0.5] * 6, 2.0), (1.0, 0): ([0.6] * 6, 2.0), (2.0, 0): ([None, *[0.0] * 5], 2.0)}
    report = Report(Study.load(fill(tmp_path, cells)))
    assert report.findings[0].sentences[0].startswith("No healthy edit improves on the base")
    assert table(report, "overview")["bias_vector(all, λ=2)"][0] == "undefined"


@pytest.mark.parametrize(
    ("loss", "spread", "base_loss", "verdict"),
    [
        (2.19, 0.3, 2.0, "ok"),
        (2.21, 0.3, 2.0, "damaged"),
        (4.1, 0.3, 2.0, "collapsed"),
        (None, 0.3, 2.0, "collapsed"),
        (2.0, 0.07, 2.0, "collapsed"),
        (None, 0.3, None, "unchecked"),
    ],
)
def test_the_health_rule(loss, spread, base_loss, verdict):
    edit, cells = Subject("m", "cda", "race"), []
    for subject, values in {edit: (loss, spread), Subject("m"): (base_loss, 0.3)}.items():
        scores = [
            Score(name, "neutral", value) for name, value in zip((health.LOSS, health.SPREAD), values, strict=True)
        ]
        cells.append(Cell(subject, CHECK, scores))
    found = Study(cells, {"m": "bert"}).assessment(edit)
    assert (found.health, found.reason is None) == (verdict, verdict == "ok")
    if verdict == "damaged":
        assert (
            found.reason
            == "The loss on neutral text rises by 10.5%, from 2.000 to 2.210; the limit is 10% (--max_loss_rise)."
        )


@pytest.mark.filterwarnings("error:Glyph")
def test_a_label_in_any_script_is_drawn_with_no_boxes():
    unassigned, in_another_font = "\U000e0fff", "\U0001d49c"  # Matplotlib's STIX fonts have the second.
    names = [f"性别 {unassigned}", f"род {in_another_font}"]
    chart = charts.HeatMap("名", "title", names, ["a"], np.ones((2, 1)), "g", "名")
    readable, fonts = writing_systems.made_readable(chart)
    assert readable.rows[0].endswith("[U+E0FFF]")
    assert (readable.rows[1], bool(fonts)) == (names[1], True)
    assert pictures.render(chart).png.startswith(b"\x89PNG")


def test_the_files_hold_every_row_and_keep_a_users_text_as_text(cli, tmp_path):
    name = "=<script>$\\x_1|&%$"
    page = reports.write_report(fill(tmp_path, model=name)).read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page.index("Use bias_vector(all, λ=1)") < page.index("<table") < page.index("1 of 2 missing")
    assert page.count("<figure>") == len(list(tmp_path.glob("figures/*.pdf"))) == 2
    assert (
        r"=\textless{}script\textgreater{}\$\textbackslash{}x\_1\textbar{}\&\%\$"
        in (tmp_path / "tables/overview.tex").read_text()
    )
    assert r"=\<script\>\$\\x\_1\|\&%\$" in (tmp_path / "tables/overview.md").read_text()

    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    frame = results.read_results(tmp_path)
    assert len(rows) == len(frame) == 6 * 8
    assert {row["model"] for row in rows} == {f"'{name}"}
    assert [float(row["value"]) for row in rows] == list(frame.value)
    assert set(frame.model) == {name}


def test_a_control_is_never_recommended_but_is_named_when_it_does_as_well(tmp_path):
    fill(tmp_path)
    fill(tmp_path, {(1.0, 0): ([0.1] * 6, 2.0)}, method="random")
    finding = " ".join(Report(Study.load(tmp_path)).findings[0].sentences)
    assert finding.startswith("Use bias_vector(all, λ=1)")
    assert "The control random(all, λ=1) does at least as well" in finding


def test_a_report_removes_its_own_outdated_files_only(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "all_figures", lambda *_: [])
    store, pending = Store(fill(tmp_path)), Subject("m", "bias_vector", "all", 1, 100.0)
    store.add_failure(pending, SEAT, "It broke.", "")
    assert "It broke." in reports.write_report(tmp_path).read_text()
    (tmp_path / "tables/mine.md").touch()
    store.add_scores(pending, SEAT, {}, [])
    reports.write_report(tmp_path)
    assert not (tmp_path / "tables/failures.md").exists()
    assert (tmp_path / "tables/mine.md").exists()


def test_a_grid_will_not_overwrite_someones_verdict_file(tmp_path):
    (tmp_path / "verdict.json").touch()
    with pytest.raises(BiasVecError, match=r"has a verdict\.json"):
        Store(tmp_path).check_usable()


def test_json_has_nulls_and_no_nan():
    assert json.loads(formats.as_json([{"value": None}])) == [{"value": None}]
    with pytest.raises(ValueError, match="not JSON compliant"):
        formats.as_json([{"value": float("nan")}])


def test_controls_with_other_seeds_and_collapsed_or_negative_edits_are_not_compared(tmp_path):
    def seeds(lam, d, loss, count=3):
        return {(lam, seed): ([d + 0.01 * seed * lam] * 6, loss) for seed in range(count)}

    fill(tmp_path, {(None, None): ([0.8] * 6, 2.0)} | seeds(1.0, 0.6, 2.1) | seeds(-1.0, 0.9, 2.1) | seeds(9.0, 0, 30))
    fill(tmp_path, seeds(1.0, 0.8, 2.02) | seeds(4.0, 0.1, 2.2, count=2), method="random")
    (row,) = next(table.rows for table in Report(Study.load(tmp_path)).tables if table.name == "controls")
    assert (row[1], row[-1]) == ("bias_vector(all, λ=1)", "+1.0% (its most)")


def test_fine_tuning_is_compared_on_the_seeds_that_both_sides_have():
    def cell(subject, seed, value):
        metric = MetricRecord("glue", str(seed), {"rte": ""}, replicate={"glue_seed": seed})
        return Cell(subject, metric, [Score("glue_score", "rte", value, details={"glue_seed": seed})])

    cells = [cell(Subject("m"), 0, 0.7), cell(Subject("m"), 1, 0.5)]
    cells += [cell(Subject("m", "cda", "gender", seed), 0, 0.69 + seed / 100) for seed in range(3)]
    (row,) = Report(Study(cells, {"m": "bert"})).changes.rows()
    assert (row["base"], row["change"], row["resampled"]) == (0.7, pytest.approx(0), "seeds")


def test_a_control_is_compared_at_equal_lambda_and_at_equal_loss(tmp_path):
    def curve(points):
        return {(lam, seed): ([d + 0.002 * (seed - 1) * d] * 6, loss) for lam, d, loss in points for seed in range(3)}

    fill(tmp_path, {(None, None): ([0.8] * 6, 2.0)} | curve([(1.0, 0.6, 2.08)]))
    fill(tmp_path, curve([(1.0, 0.7, 2.02), (3.0, 0.3, 2.18)]), method="anti")  # Halfway, it loses 4% and has 0.5.
    fill(tmp_path, curve([(1.0, 0.79, 2.02)]), method="random")  # It loses 1% at most, where the vector has 0.7.
    report = Report(Study.load(tmp_path))
    anti, random = report.choosers[0].controls.of(Condition("bert", "bias_vector", "all", "", 1.0))
    assert (anti.at_lambda.value, anti.at_loss.value, anti.loss_rise) == pytest.approx((-0.1, 0.1, 0.04))
    assert (random.at_loss.value, random.loss_rise, random.falls_short) == pytest.approx((-0.09, 0.01, True))
    finding = " ".join(report.findings[0].sentences)
    assert "At equal λ it beats anti and random;" in finding
    assert report.findings[0].facts[-1][:2] == ("Against its controls", "better than 1 of 2")
    assert "at equal cost it beats random (up to that control's cost of +1.0%), and loses to anti." in finding
    note = next(table.note for table in report.tables if table.name == "change-seat")
    assert "The words behind the sentences of sent-weat6," in note


def test_every_statistic_is_compared_with_the_controls():
    metric = MetricRecord("crows", "c", {"gender": ""}, statistics=metrics.Crows.statistics)
    values = {"fair": [51.0, 52.0, 54.0], "fair_random": [57.0, 56.0, 58.0]}
    cells = [Cell(Subject("m"), metric, [Score("crows", "gender", 57.0)])]
    for method, of_seeds in values.items():
        subjects = [Subject("m", method, "gender", seed, 1.0) for seed in range(3)]
        cells += [Cell(s, metric, [Score("crows", "gender", of_seeds[s.seed])]) for s in subjects]
    report = Report(Study(cells, {"m": "bert"}, methods={"fair_random": MethodRecord(is_control=True)}))
    low, high = stats.ttest_rel(*values.values()).confidence_interval()
    assert table(report, "controls-crows") == {
        "bert": ["fair(gender, λ=1)", "fair_random", f"-4.67 [{low:.2f}, {high:.2f}]"]
    }


def crows_study(wins, loss=2.0):
    """`wins` has, for each subject, whether the stereotype wins each pair of each test."""
    tests = next(iter(wins.values()))
    metric = MetricRecord("crows", "crows", dict.fromkeys(tests, ""), statistics=metrics.Crows.statistics)
    cells = []
    for subject, by_test in wins.items():
        scores = [
            Score("crows", test, 100 * won.mean(), stimuli={"more": won * 1.0, "less": won * 0 + 0.5})
            for test, won in by_test.items()
        ]
        stored = [Score.from_json(with_bootstrap(score, metric.statistics, {}).to_json()) for score in scores]
        check = [Score(health.LOSS, "neutral", loss), Score(health.SPREAD, "neutral", 0.3)]
        cells += [Cell(subject, metric, stored), Cell(subject, CHECK, check), Cell(subject, AGREEMENT, [])]
    return Study(cells, {"m": "bert"})


def held_out_pairs(count):
    """Found from outside: those whose win alone moves the held-out value."""

    def moves(at):
        score = Score("crows", "gender", 0, stimuli={"more": np.arange(count) == at, "less": np.zeros(count)})
        halves = with_bootstrap(score, metrics.Crows.statistics, {}).bootstrap.halves
        assert (halves.choosing > 0) != (halves.held_out > 0)
        return halves.held_out > 0

    return np.array(list(map(moves, range(count))))


def test_any_metric_chooses_on_one_half_of_its_stimuli_and_reports_on_the_other():
    is_held_out, coin = held_out_pairs(200), np.random.default_rng(0).random(200)
    assert 80 < is_held_out.sum() < 120
    base, edited = coin < 0.9, np.where(is_held_out, coin < 0.7, coin < 0.5)
    decoy = np.where(is_held_out, coin < 0.5, coin < 0.6)  # It is better on the whole, and on the held-out half.
    edits = {Subject("m", "fair", "gender", 0, lam): {"gender": won} for lam, won in ((1.0, edited), (2.0, decoy))}
    study = crows_study({Subject("m"): {"gender": base}} | edits)
    report = Report(study, Choosing(choose_by="crows"))
    assert report.findings[0].verdict == "Use fair(gender, λ=1)"

    expected = stats.ttest_rel(100.0 * edited[is_held_out], 100.0 * base[is_held_out]).confidence_interval()
    gain = report.findings[0].facts[0]
    before, after = map(float, gain.answer.split("→"))
    ends = list(map(float, re.findall(r" ([-+]\d+\.\d+)", gain.detail)))
    assert after - before == pytest.approx(sum(expected) / 2, abs=0.02)
    assert ends == pytest.approx(expected, abs=0.6)
    with pytest.raises(BiasVecError, match="crows"):
        Report(study, Choosing(choose_by="crow"))


def test_each_category_can_have_its_own_choice_on_its_own_tests():
    coin = np.random.default_rng(0).random(200)
    shares = {
        ("gender", 1.0): (0.5, 0.9),
        ("gender", 2.0): (0.7, 0.5),
        ("race", 1.0): (0.9, 0.9),
        ("race", 2.0): (1, 0.5),
    }
    wins = {Subject("m"): {"gender": coin < 0.9, "race": coin < 0.9}}
    for (category, lam), (gender, race) in shares.items():
        wins[Subject("m", "fair", category, 0, lam)] = {"gender": coin < gender, "race": coin < race}
    study = crows_study(wins)
    assert [found.edit.label for found in Report(study, Choosing(choose_per_category=False)).findings] == [
        "fair(gender, λ=2)"
    ]
    findings = Report(study).findings
    assert [found.verdict for found in findings] == ["Use fair(gender, λ=1)", "Use fair(race, λ=2)"]


@pytest.mark.parametrize(("before", "after", "effect"), [(0.8, 0.55, "better"), (0.5, 0.34, "worse")])
def test_a_change_is_better_or_worse_by_its_distance_from_the_ideal(before, after, effect):
    share = np.linspace(0, 1, 400, endpoint=False)
    wins = {Subject("m"): {"gender": share < before}, Subject("m", "fair", "gender", 0, 1.0): {"gender": share < after}}
    report = Report(crows_study(wins))
    assert [row["effect"] for row in report.changes.rows()] == [effect]
    assert table(report, "change-crows")["fair(gender, λ=1)"][0].endswith(f"] {effect}")


def test_an_interval_stays_within_the_range_of_its_measure():
    wins = {Subject("m"): {"gender": np.arange(10) < 6}}
    wins |= {Subject("m", "fair", "gender", seed, 1.0): {"gender": np.arange(10) < n} for seed, n in enumerate((1, 9))}
    row = Report(crows_study(wins)).changes.rows()[0]
    assert (row["base"] + row["low"], row["base"] + row["high"], row["effect"]) == (0, 100, None)


def test_a_test_too_small_to_halve_confirms_nothing():
    wins = {
        Subject("m"): {"gender": np.ones(2, bool)},
        Subject("m", "fair", "gender", 0, 1.0): {"gender": np.eye(2)[0] > 0},
    }
    (found,) = Report(crows_study(wins)).findings
    assert not found.is_recommended and "no stimuli are left over" in found.reason


def test_the_figures_show_the_stored_numbers_with_one_colour_for_a_method_and_dashed_controls(tmp_path):
    fill(tmp_path, {(1.0, 0): ([0.7] * 6, 2.0), (10.0, 0): ([0.75] * 6, 2.1)}, method="random")
    charts = list(figures.all_figures(Report(Study.load(fill(tmp_path))).choosers, []))
    assert charts[0].name == "tradeoff"
    paths = {line.get_linestyle(): line for line in drawing.draw(charts[0]).axes[0].lines if len(line.get_xdata()) > 2}
    np.testing.assert_allclose(paths["-"].get_xydata(), [[0, 0.8], [2, 0.59], [15, 0.2], [2400, 0.01]])
    np.testing.assert_allclose(paths["--"].get_xydata(), [[0, 0.8], [0, 0.7], [5, 0.75]])
    looks = {line.look for chart in charts for panel in chart.panels for line in panel.lines}
    assert len(looks) == len({look.colour for look in looks}) == 2

    panel = charts[1].panels[0]
    points = panel.lines[0].points
    assert points[0].interval == pytest.approx(stats.ttest_1samp([0.6, 0.58], 0).confidence_interval())
    assert [point.is_damaged for point in points] == [False, True, True]
    assert panel.y.low > 0.4 and not panel.shows(points[-1]), "the collapsed model must not set the axes"


def test_a_folder_of_tests_is_a_suite_with_its_own_average(cli, folders, tmp_path):
    tests = data.load_tests("demo")
    for language, own in {"de": tests[:2], "fr": tests[1:3]}.items():
        (tmp_path / language).mkdir()
        for name, test in zip(("work", "home"), own, strict=True):
            sets = dict(zip(("targ1", "targ2", "attr1", "attr2"), test.sets, strict=True))
            (tmp_path / language / f"{name}.json").write_text(json.dumps(sets))
    flags = {"model": folders["bert"], "tests": [tmp_path / "de", tmp_path / "fr"], "choose_tests": "de"}
    effects = {row["test"]: abs(row["value"]) for row in cli.rows("eval", **flags) if row["metric"] == "seat"}
    assert list(effects) == ["de/home", "de/work", "fr/home", "fr/work"]
    header, _, base = cli("eval", **flags).splitlines()[1:4]
    assert re.search(r"\|d\| \(de\) +SEAT mean \|d\| \(fr\)", header)
    assert base.split()[2:4] == [f"{(effects[f'{one}/home'] + effects[f'{one}/work']) / 2:.3f}" for one in ("de", "fr")]
