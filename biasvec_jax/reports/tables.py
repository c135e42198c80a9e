"""The tables of a study's scores. Three of them have the layout of the paper's Tables 3, 4 and 5."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.headline import Headline, headlines
from biasvec_jax.analysis.keys import Condition, Measure, Suite, with_variant
from biasvec_jax.analysis.pooling import SIGNIFICANT
from biasvec_jax.analysis.selection import title_of_suites
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.data.datasets.tasks import GLUE
from biasvec_jax.results import chance, health
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.formats import Table, slug

_TESTS_A_TABLE = 8
_GLUE_COLUMNS = [name + suffix for name, task in GLUE.items() for suffix in task.test_suffixes]

CHANCE = "chance level"
_FOOTNOTES = {
    CHANCE: "The chance level is the base model's mean |d| when each test's words are split at random.",
    "±": "± is the standard deviation over seeds.",
    "†": "† marks a model that is damaged in at least one seed.",
    "‡": "‡ marks a model that has collapsed in at least one seed.",
}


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


def cost_and_health(summary: Summary) -> list[Column]:
    """Returns the two columns that stand beside bias, if any edit has them."""

    def cost(condition: Condition) -> str:
        return "" if condition.method == BASE else costs.cost(summary, condition).text("+z.1%")

    columns = [Column("cost", cost), Column("health", lambda condition: summary.health_of(condition) or "")]
    return columns if summary.curves else []


def overview(summary: Summary) -> Iterator[Table]:
    """Yields a table of bias and ability for every condition."""
    biases = [headline_column(summary, headline) for headline in headlines(summary, None)]
    biases += [_suite_column(summary, suite) for suite in summary.suites if suite not in summary.launched_suites]
    checks = [
        *(summary.measures_of("collapse", health.LOSS) if _has_loss(summary) else ()),
        *summary.measures_of("own_text", health.OWN_LOSS),
        *summary.measures_of("agreement", health.AGREEMENT_MARGIN),
        *summary.measures_of("chat", health.ANSWER_KL),
        *dict.fromkeys(
            m for model in summary.models for m in costs.ability(summary, model).measures if m.metric == "head"
        ),
        *summary.measures_of("collapse", health.SPREAD),
    ]
    columns = [*biases[:1], *cost_and_health(summary), *biases[1:]]
    for measure in checks:
        statistic, is_only_one = summary.description(measure), sum(m[:2] == measure[:2] for m in checks) == 1
        heading = statistic.title if is_only_one else f"{statistic.title} ({measure.label})"
        columns.append(Column(heading, _pooled_text(summary, measure, statistic.format)))
    if columns:
        yield by_condition(summary, "overview", "Bias and ability", columns)


def health_reasons(summary: Summary) -> Table:
    """Returns a table of the edits that are not `ok`, each with the reason."""
    edits = list(filter(summary.health_reason, summary.conditions))
    rows = [[one.model, one.label, str(summary.health_of(one)), str(summary.health_reason(one))] for one in edits]
    return Table("health", "Why an edit is not ok", ["model", "method", "health", "reason"], rows, labels=4, keys=edits)


def association(summary: Summary) -> Iterator[Table]:
    """Yields each test's effect size with its p-value over words."""
    note = (
        "p is the one-sided p-value from splitting the test's target words at random, averaged over seeds. A word's "
        "sentences score alike, so this is the test to trust."
    )

    def text(measure: Measure, condition: Condition) -> str:
        p_value = summary.pooled(condition, measure, chance.P_WORDS)
        return summary.pooled(condition, measure).text() + (f" (p {p_value.mean:.3f})" if p_value.count else "")

    for name, title, measures, suite in _groups_of_tests(summary):
        columns = [Column(m.test if suite else m.label, functools.partial(text, m), [m]) for m in measures]
        columns[:0] = [_suite_column(summary, suite)._replace(heading="mean |d|")] if suite else []
        yield by_condition(summary, f"effects-{name}", title, columns, note)
    yield from _centroids(summary)


def in_the_papers_layout(summary: Summary) -> Iterator[Table]:
    if len(summary.models) > 1 or summary.study.fits:
        yield from (_by_model(summary, suite) for suite in summary.suites)
    yield from _by_test(summary)


def headline_column(summary: Summary, headline: Headline) -> Column:
    tests = headline.quantity.measures if isinstance(headline.quantity, Suite) else ()
    return Column(headline.label, lambda one: headline.of(summary, one).text(headline.format), tests)


def _suite_column(summary: Summary, suite: Suite) -> Column:
    title = title_of_suites(summary.description(suite.measures[0]))
    return Column(f"{title} ({suite.name})", _bias_text(summary, suite), suite.measures)


def _has_loss(summary: Summary) -> bool:
    losses = [costs.neutral_loss(summary, Condition(model)) for model in summary.models]
    return any(loss.count or loss.absence != "undefined" for loss in losses if loss.expected)


def by_condition(
    summary: Summary,
    name: str,
    title: str,
    columns: Sequence[Column],
    note: str = "",
    conditions: Sequence[Condition] = (),
) -> Table:
    """Returns a table with a row for each of the `conditions`, or of all, that has a value in these columns.

    A base model is followed by a row of its chance levels, if it has any.
    """
    rows, keys = [], list[Condition | None]()
    for condition in conditions or summary.conditions:
        cells = [column.text(condition) for column in columns]
        if set(cells) - {"–", ""}:
            rows.append([condition.model, marked_label(summary, condition), *cells])
            keys.append(condition)
            levels = [summary.chance_level(condition.model, one.tests) for one in columns if condition.method == BASE]
            if any(level.count for level in levels):
                rows.append([condition.model, CHANCE, *(level.text() if level.count else "" for level in levels)])
                keys.append(None)
    header, models = (
        ["model", "method", *(one.heading for one in columns)],
        {one.model for one in conditions} or summary.models,
    )
    if len(models) > 1:
        return Table(name, title, header, rows, with_footnotes(note, rows), 2, keys)
    return Table(
        name, f"{title}, {min(models)}", header[1:], [row[1:] for row in rows], with_footnotes(note, rows), 1, keys
    )


def with_footnotes(note: str, rows: Sequence[Sequence[str]]) -> str:
    """Returns the note with a sentence for each sign that occurs in the rows."""
    text = " ".join(itertools.chain(*rows))
    return " ".join(filter(None, [note, *(sentence for sign, sentence in _FOOTNOTES.items() if sign in text)]))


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
    title = f"As the paper's Table 3: {_suite_column(summary, suite).heading}"
    note = with_footnotes(
        f"The average of each seed's mean absolute effect size over {len(suite.measures)} tests.", rows
    )
    return Table(f"table3-{slug(suite.name)}", title, ["method", *summary.models], rows, note)


def _groups_of_tests(summary: Summary) -> Iterator[tuple[str, str, Sequence[Measure], Suite | None]]:
    """Yields (name, title, measures, suite) for each suite that fits a page, and then for the other tests."""
    suites = [suite for suite in summary.suites if len(suite.measures) <= _TESTS_A_TABLE]
    for suite in suites:
        title = f"{summary.description(suite.measures[0]).title} on the suite {suite.name}"
        yield slug(suite.name), title, suite.measures, suite
    shown = {measure for suite in suites for measure in suite.measures}
    others = [measure for measure in summary.effect_sizes if measure not in shown]
    for number, first in enumerate(range(0, len(others), _TESTS_A_TABLE), start=1):
        title = f"{summary.description(others[first]).title} on further tests ({number})"
        yield f"other-{number}", title, others[first : first + _TESTS_A_TABLE], None


def _by_test(summary: Summary) -> Iterator[Table]:
    """Yields each test's d as in the paper's Table 5."""

    def text(measure: Measure, condition: Condition) -> str:
        return summary.pooled(condition, measure).text(stars=True)

    for name, title, measures, suite in _groups_of_tests(summary):
        columns = [Column(m.test if suite else m.label, functools.partial(text, m), [m]) for m in measures]
        columns += [Column("mean |d|", _bias_text(summary, suite), measures)] if suite else []
        note = (
            f"* is the paper's star: one-sided p < {SIGNIFICANT} from splitting the sentences at random, which "
            "overstates the evidence because several sentences share a word."
        )
        if suite and any(len(subjects) > 1 for subjects in summary.conditions.values()):
            columns.append(Column("|mean d|", _average_text(summary, measures, abs)))
            note += " *2/3 means in 2 of 3 seeds. |mean d| averages the seeds first, which lets signs cancel."
        yield by_condition(summary, f"table5-{name}", f"As the paper's Table 5: {title}", columns, note)


def _centroids(summary: Summary) -> Iterator[Table]:
    """Yields each test's d and unstandardised scores, for a single model. A grid has them in its result rows."""
    if summary.study.fits or len(summary.conditions) > 1:
        return
    (condition,) = summary.conditions
    columns = (None, chance.COLUMN, chance.P_WORDS, "centroid_score", "centroid_score_targets")
    rows = [[m.label, *(summary.pooled(condition, m, c).text(".4f") for c in columns)] for m in summary.effect_sizes]
    note = "The centroid score is not standardised. Its two groups are the test's attributes, or its targets."
    header = ["test", "d", "|d| by chance", "p over words", "attributes", "targets"]
    yield Table("centroids", "Effect sizes and centroid scores", header, rows, note)


def other_metrics(summary: Summary) -> Iterator[Table]:
    """Yields a table for each statistic, with the title and format that are stored in its description."""
    for statistic, measures in summary.other_statistics:
        columns = [Column(m.label, _text_with_interval(summary, m, statistic.format)) for m in measures]
        has_intervals = any(summary.pooled(Condition(model), measures[0], "low").count for model in summary.models)
        note = statistic.meaning + " Brackets hold a single model's 95% confidence interval." * has_intervals
        for measure in measures:
            if absent := summary.detail(measure, "groups_left_out"):
                note += f" {measure.label} leaves out the groups that have no such example: {absent}."
        title = statistic.title if statistic.ideal is None else f"{statistic.title} (ideal {statistic.ideal:g})"
        yield by_condition(summary, slug(statistic.name), title, columns, note.strip())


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
            "The average needs all ten columns."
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
