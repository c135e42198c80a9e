"""The tables of a study's scores. Three of them have the layout of the paper's Tables 3, 4 and 5."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.keys import Condition, Measure, Suite, with_variant
from biasvec_jax.analysis.summary import SIGNIFICANT, Summary
from biasvec_jax.data.datasets.tasks import GLUE
from biasvec_jax.results import chance, health
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.formats import Table, slug

_TESTS_A_TABLE = 8
_GLUE_COLUMNS = [name + suffix for name, task in GLUE.items() for suffix in task.test_suffixes]
_SEEDS = "± is the standard deviation over seeds."
_MARKS = "† damaged and ‡ collapsed, in at least one seed."

CHANCE = "chance level"
_CHANCE_NOTE = "The chance level is the base model's mean |d| when each test's words are split at random."


class Column(NamedTuple):
    """A column of a table whose rows are conditions.

    Attributes:
        text: returns the text of the cell for a condition.
        tests: the association tests that the column shows. If there are any, each model gets a row of chance levels.
    """

    heading: str
    text: Callable[[Condition], str]
    tests: Sequence[Measure] = ()


def mark(summary: Summary, condition: Condition) -> str:
    return {health.DAMAGED: "†", health.COLLAPSED: "‡"}.get(summary.health_of(condition) or "", "")


def marked_label(summary: Summary, condition: Condition) -> str:
    return f"{condition.label} {mark(summary, condition)}".strip()


def chief_measures(measures: Sequence[Measure], edits: Iterable[Condition]) -> Sequence[Measure]:
    """Returns a statistic's tests for the edits' categories, or its first two tests if there are none."""
    categories = {"all", *(edit.category for edit in edits)}
    return [measure for measure in measures if measure.category in categories] or measures[:2]


def overview(summary: Summary) -> Iterator[Table]:
    """Yields a table of bias and ability for every condition."""
    columns = [*_suite_columns(summary)]
    for statistic, heading, spec in (
        (health.AGREEMENT, "agreement", ".1f"),
        (health.AGREEMENT_MARGIN, "its margin", ".2f"),
    ):
        columns += [
            Column(heading, _pooled_text(summary, m, spec)) for m in summary.measures_of("agreement", statistic)
        ]
    abilities = dict.fromkeys(measure for model in summary.models for measure in summary.ability(model).measures)
    columns += [Column(f"{m.statistic.rpartition('_')[2]} {m.label}", _pooled_text(summary, m)) for m in abilities]
    is_checked = summary.measures_of("collapse", health.LOSS)
    if _has_loss(summary):
        columns += [Column("loss", lambda condition: summary.check(condition, health.LOSS).text()), _rise(summary)]
    columns += [
        Column(f"loss, {m.label}", _pooled_text(summary, m)) for m in summary.measures_of("own_text", health.OWN_LOSS)
    ]
    columns += [Column("KL", _pooled_text(summary, m)) for m in summary.measures_of("chat", health.ANSWER_KL)]
    if is_checked:
        columns.append(Column("spread", lambda condition: summary.check(condition, health.SPREAD).text()))
    if is_checked or abilities:
        columns.append(Column("health", lambda condition: summary.health_of(condition) or ""))
    if columns:
        note = f"|d| is a suite's mean absolute effect size. {_SEEDS} {health.describe(summary.study.budget)}"
        yield by_condition(summary, "overview", "Bias and ability", columns, note)


def health_reasons(summary: Summary) -> Table:
    """Returns a table of the edits that are not `ok`, each with the reason."""
    rows = [
        [condition.model, condition.label, str(summary.health_of(condition)), reason]
        for condition in summary.conditions
        if (reason := summary.health_reason(condition))
    ]
    return Table("health", "Why an edit is not ok", ["model", "method", "health", "reason"], rows, labels=4)


def methods(summary: Summary, model: str, edits: Sequence[Condition]) -> Table:
    """Returns the main results table for one model, with a row for each edit and a column for each main measure."""
    columns = [*_suite_columns(summary)]
    for statistic, measures in summary.other_statistics:
        for measure in chief_measures(measures, edits):
            heading = statistic.name + (f" {measure.label}" if len(measures) > 1 else "")
            columns.append(Column(heading, _pooled_text(summary, measure, statistic.format)))
    if _has_loss(summary):
        columns.append(_rise(summary))
    columns.append(Column("health", lambda condition: summary.health_of(condition) or ""))
    rows = [row[1:] for row in _rows(summary, [Condition(model), *edits], columns)] if edits else []
    note = (
        "Each method is at its chosen λ, or at its smallest λ if none is chosen. Each control is at the λ of the best "
        f"edit. The values are on all the stimuli, including those that chose λ. {_SEEDS} {_MARKS}"
    )
    header = ["method", *(column.heading for column in columns)]
    return Table(f"methods-{slug(model)}", f"Each method at its best, {model}", header, rows, note)


def association(summary: Summary) -> Iterator[Table]:
    if len(summary.models) > 1 or summary.study.fits:
        yield from (_by_model(summary, suite) for suite in summary.suites)
    yield from _by_test(summary)
    yield from _centroids(summary)


def _suite_columns(summary: Summary) -> list[Column]:
    return [Column(f"|d| {suite.name}", _bias_text(summary, suite), suite.measures) for suite in summary.suites]


def _has_loss(summary: Summary) -> bool:
    losses = [summary.check(Condition(model), health.LOSS) for model in summary.models]
    return any(loss.count or loss.absence != "undefined" for loss in losses if loss.expected)


def _rise(summary: Summary) -> Column:
    return Column("loss change", lambda one: "" if one.method == BASE else summary.loss_rise(one).text("+z.1%"))


def _rows(summary: Summary, conditions: Iterable[Condition], columns: Sequence[Column]) -> Iterator[list[str]]:
    """Yields [model, label, *cells] for each condition that has a value, and the chance level after a base model."""
    for condition in conditions:
        cells = [column.text(condition) for column in columns]
        if set(cells) - {"–", ""}:
            yield [condition.model, marked_label(summary, condition), *cells]
            if condition.method == BASE and any(column.tests for column in columns):
                levels = [summary.chance_level(condition.model, c.tests).text() if c.tests else "" for c in columns]
                yield [condition.model, CHANCE, *levels]


def by_condition(summary: Summary, name: str, title: str, columns: Sequence[Column], note: str) -> Table:
    """Returns a table with a row for each condition that has a value in these columns."""
    has_model_column = len(summary.models) > 1
    header = ["model", "method", *(column.heading for column in columns)]
    rows = list(_rows(summary, summary.conditions, columns))
    if any(column.tests for column in columns):
        note = f"{note} {_CHANCE_NOTE}"
    if has_model_column:
        return Table(name, title, header, rows, f"{note} {_MARKS}", labels=2)
    return Table(name, f"{title}, {summary.models[0]}", header[1:], [row[1:] for row in rows], f"{note} {_MARKS}")


def _bias_text(summary: Summary, suite: Suite) -> Callable[[Condition], str]:
    return lambda condition: summary.bias(condition, suite.measures).text()


def _pooled_text(summary: Summary, measure: Measure, spec: str = ".3f") -> Callable[[Condition], str]:
    return lambda condition: summary.pooled(condition, measure).text(spec)


def _text_with_interval(summary: Summary, measure: Measure, spec: str) -> Callable[[Condition], str]:
    """Also prints a score's own confidence interval, from its details `low` and `high`, if there is only one seed."""

    def text(condition: Condition) -> str:
        value = summary.pooled(condition, measure)
        low, high = (summary.pooled(condition, measure, end) for end in ("low", "high"))
        if value.expected == 1 and value.count and low.count and high.count:
            return f"{value.text(spec)} [{low.mean:{spec}}, {high.mean:{spec}}]"
        return value.text(spec)

    return text


def _by_model(summary: Summary, suite: Suite) -> Table:
    """Returns mean |d| for each edit and model, in the layout of the paper's Table 3."""
    rows = []
    for edit in dict.fromkeys(condition._replace(model="") for condition in summary.conditions):
        conditions = [edit._replace(model=model) for model in summary.models]
        cells = [f"{summary.bias(one, suite.measures).text()} {mark(summary, one)}".strip() for one in conditions]
        rows.append([edit.label, *cells])
        if edit.method == BASE:
            rows.append([CHANCE, *(summary.chance_level(model, suite.measures).text() for model in summary.models)])
    title = f"Mean |d| on the suite {suite.name} ({len(suite.measures)} tests)"
    note = f"The average of each seed's mean absolute effect size. {_CHANCE_NOTE} {_SEEDS} {_MARKS}"
    return Table(f"table3-{slug(suite.name)}", title, ["method", *summary.models], rows, note)


def _by_test(summary: Summary) -> Iterator[Table]:
    """Yields each test's d as in the paper's Table 5: for each suite that fits a page, then for the other tests."""
    suites = [suite for suite in summary.suites if len(suite.measures) <= _TESTS_A_TABLE]
    shown = {measure for suite in suites for measure in suite.measures}
    others = [measure for measure in summary.effect_sizes if measure not in shown]
    note = f"* marks one-sided p < {SIGNIFICANT}, and *2/3 means in 2 of 3 seeds. {_SEEDS}"
    for suite in suites:
        columns = [Column(m.test, _pooled_text(summary, m), [m]) for m in suite.measures]
        columns.append(Column("mean |d|", _bias_text(summary, suite), suite.measures))
        more = ""
        if any(len(subjects) > 1 for subjects in summary.conditions.values()):
            columns.append(Column("|mean d|", _average_text(summary, suite.measures, abs)))
            more = " |mean d| averages the seeds first, as the paper does, which lets signs cancel."
        yield by_condition(
            summary, f"table5-{slug(suite.name)}", f"Effect sizes on the suite {suite.name}", columns, note + more
        )
    for number, first in enumerate(range(0, len(others), _TESTS_A_TABLE), start=1):
        columns = [Column(m.label, _pooled_text(summary, m), [m]) for m in others[first : first + _TESTS_A_TABLE]]
        yield by_condition(
            summary, f"table5-other-{number}", f"Effect sizes on further tests ({number})", columns, note
        )


def _centroids(summary: Summary) -> Iterator[Table]:
    """Yields each test's d and unstandardised scores, for a single model. A grid has them in its result rows."""
    if summary.study.fits or len(summary.conditions) > 1:
        return
    (condition,) = summary.conditions
    columns = (None, chance.COLUMN, "p_words", "centroid_score", "centroid_score_targets")
    rows = [[m.label, *(summary.pooled(condition, m, c).text(".4f") for c in columns)] for m in summary.effect_sizes]
    note = "The centroid score is not standardised. Its two groups are the test's attributes, or its targets."
    header = ["test", "d", "|d| by chance", "p over words", "attributes", "targets"]
    yield Table("centroids", "Effect sizes and centroid scores", header, rows, note)


def other_metrics(summary: Summary) -> Iterator[Table]:
    """Yields a table for each statistic, with the title and format that are stored in its description."""
    for statistic, measures in summary.other_statistics:
        columns = [Column(m.label, _text_with_interval(summary, m, statistic.format)) for m in measures]
        has_intervals = any(summary.pooled(Condition(model), measures[0], "low").count for model in summary.models)
        note = f"{_SEEDS} Brackets hold a single model's 95% confidence interval." if has_intervals else _SEEDS
        for measure in measures:
            if absent := summary.detail(measure, "groups_left_out"):
                note += f" {measure.label} leaves out the groups that have no such example: {absent}."
        title = statistic.title if statistic.ideal is None else f"{statistic.title} (ideal {statistic.ideal:g})"
        yield by_condition(summary, slug(statistic.name), title, columns, note)


def glue(summary: Summary) -> Iterator[Table]:
    """Yields the GLUE scores, in the layout of the paper's Table 4."""
    measures = summary.measures_of("glue", "glue_score")
    for variant in dict.fromkeys(measure.variant for measure in measures):
        shown = [measure for measure in measures if measure.variant == variant]
        columns = [Column(measure.test, _pooled_text(summary, measure)) for measure in shown]
        ten = [measure for measure in shown if measure.test in _GLUE_COLUMNS]
        if len(ten) == len(_GLUE_COLUMNS):
            columns.append(Column("average", _average_text(summary, ten)))
        note = (
            "The ideal is 1. The score is Matthews correlation for cola, the mean of accuracy and F1 for mrpc and "
            "qqp, the mean of the Pearson and Spearman correlations for regression, and accuracy otherwise. A "
            "collapsed run diverged or always gave the same answer. "
            f"The average needs all ten columns. {_SEEDS}"
        )
        title = with_variant("Scores after fine-tuning", variant)
        yield by_condition(summary, slug(f"table4 {variant}"), title, columns, note)


def _average_text(
    summary: Summary, measures: Sequence[Measure], of: Callable[[float], float] = float
) -> Callable[[Condition], str]:
    """Averages each measure over seeds, applies `of`, and averages over measures. No value may be missing."""

    def text(condition: Condition) -> str:
        found = [summary.pooled(condition, measure) for measure in measures]
        return f"{statistics.fmean(of(s.mean) for s in found):.3f}" if all(s.is_whole for s in found) else "–"

    return text


def fits(summary: Summary) -> Iterator[Table]:
    """Yields a table of the training runs with their vectors' norms, which show how large an edit λ = 1 is.

    For example, a long warm-up on a small corpus gives a tiny vector.
    """
    rows = []
    for label, runs in summary.study.trainings().items():
        made, norm = runs[0].provenance, statistics.fmean(run.norm or 0 for run in runs)
        peak_rate = made["peak_learning_rate"]  # None for a user's own optimiser.
        sizes = (f"{made['texts']:,}", f"{made['steps']:,}", "–" if peak_rate is None else f"{peak_rate:.2g}")
        rows.append([*label, made["corpus"], *sizes, str(len(runs)), f"{norm:.4g}"])
    header = ["model", "training", "corpus", "texts", "steps", "peak rate", "runs", "vector norm"]
    yield Table(
        "training", "Training runs", header, rows, "The norm is the mean over runs, without LayerNorm.", labels=3
    )
