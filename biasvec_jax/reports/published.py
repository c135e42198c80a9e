"""Compares a study with the paper's Tables 3 and 5, where it uses the paper's models, tests and training recipe."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.keys import Condition, Measure, with_variant
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.data.datasets.association import SUITES
from biasvec_jax.reports.tables import CHANCE, mark
from biasvec_jax.results.cells import BASE, describe
from biasvec_jax.results.formats import Table, slug
from biasvec_jax.results.uncertainty import Pooled
from biasvec_jax.settings import Recipe, Selection
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

PUBLISHED: Json = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))

_CORPORA, _BATCH_SIZES = ("stereoset", "stereoset:dev"), (128, 512)  # Both interpretations of the recipe.
_TABLE_3_SUITES = ("sent-weat", "all")
_NOTE = (
    "The paper's figures are means of ten seeds. The health column is about our models: if a model is damaged (†) or "
    "collapsed (‡), its lower bias is no improvement. The paper's text specifies all of StereoSet and a batch size of "
    "128; the dev split and a batch size of 512 are inferred from its numbers."
)


@dataclasses.dataclass(frozen=True)
class _Row:
    """A condition, with the `name` of the matching row in the paper and the `label` to print."""

    condition: Condition
    name: str
    label: str


def tables(summary: Summary) -> Iterator[Table]:
    """Yields the comparisons for each of the paper's models, which are recognised by their weights and tokenizer."""
    for identity, paper in PUBLISHED["models"].items():
        if identity in summary.study.names:
            model = summary.study.name(identity)
            rows = [row for condition in summary.conditions_of(model) if (row := _row(summary, condition))]
            for measures in _scorings(summary, "gender"):
                yield from _table_5(summary, _scored(summary, rows, paper["table5"], measures), paper, measures)
            yield from _table_3(summary, rows, paper)


def _row(summary: Summary, condition: Condition) -> _Row | None:
    """Returns None for a condition whose settings differ from those of the paper's experiment."""
    name, settings = (
        describe(condition.method_label, condition.category, None, condition.lam),
        summary.conditions[condition][0].settings,
    )
    label = condition.label
    if condition.method == "inlp" and "inlp_sentences" not in settings:
        return None
    if condition.method == "bias_vector":
        corpus, batch_size = summary.study.spell(settings.get("corpus")), settings.get("batch_size")
        expected = Recipe().decisive() | Selection().decisive()
        free = dict.fromkeys(("corpus", "batch_size", "precision", "fitting_protocol"))
        is_papers = files.digest(settings | free) == files.digest(expected | {"norm": None} | free)
        if not (is_papers and corpus in _CORPORA and batch_size in _BATCH_SIZES):
            return None
        label = label if condition.variant else f"{name} on {corpus}, batch {batch_size}"
    return _Row(condition, name, f"{label} {mark(summary, condition)}".strip())


def _scorings(summary: Summary, suite: str) -> list[tuple[Measure, ...]]:
    """Returns the suite's measures for each variant that uses the published tests and the paper's mean pooling."""
    study, tests = summary.study, SUITES[suite]
    found = [
        tuple(
            Measure(metric.name, metric.statistics[0].name, test, study.score_variant(metric, test)) for test in tests
        )
        for metric in study.metrics
        if metric.settings.get("pooling") == "mean"
        and files.digest([metric.data.get(test) for test in tests]) == PUBLISHED["suites"][suite]
    ]
    return list(dict.fromkeys(found))


def _scored(summary: Summary, rows: Sequence[_Row], table: Json, measures: Sequence[Measure]) -> list[_Row]:
    """Returns the rows that are in the paper's table and were launched with these measures, if any is an edit."""
    found = [row for row in rows if row.name in table and summary.subjects(row.condition, measures)]
    return found if any(row.condition.method != BASE for row in found) else []


def _table_5(summary: Summary, rows: Sequence[_Row], paper: Json, measures: Sequence[Measure]) -> Iterator[Table]:
    lines = []
    for row in rows:
        ours, theirs = [summary.pooled(row.condition, measure) for measure in measures], paper["table5"][row.name]
        means = [abs(pooled.mean) for pooled in ours if pooled.is_whole]
        ours.append(Pooled(statistics.fmean(means), 1, 1) if len(means) == len(ours) else Pooled())
        theirs = [*theirs, statistics.fmean(map(abs, theirs))]
        lines += [
            [row.label, "ours", *map(_mean, ours), *_health(summary, row.condition, measures)],
            ["", "paper", *(f"{value:.3f}" for value in theirs), "", "", ""],
            ["", "difference", *map(_difference, ours, theirs), "", "", ""],
        ]
    if lines:
        model, tests = rows[0].condition.model, [*([measure] for measure in measures), measures]
        lines.append([CHANCE, "ours", *(summary.chance_level(model, some).text() for some in tests), "", "", ""])
        subject = with_variant(model, measures[0].variant)
        header = ["method", "", *(m.test for m in measures), "|mean d|", "seeds", "loss change", "health"]
        note = (
            f"{_NOTE} |mean d| averages the seeds first, as the paper does, and is computed from the row's cells. The "
            "paper's baselines were fitted on far more text than the default here."
        )
        yield Table(slug(f"paper-table5 {subject}"), f"Beside the paper's Table 5, {subject}", header, lines, note, 2)


def _table_3(summary: Summary, rows: Sequence[_Row], paper: Json) -> Iterator[Table]:
    scorings = [(suite, measures) for suite in _TABLE_3_SUITES for measures in _scorings(summary, suite)]
    shown = {row: measures for _, measures in scorings for row in _scored(summary, rows, paper["table3"], measures)}
    lines = []
    for row in (row for row in rows if row in shown):
        theirs = paper["table3"][row.name]
        ours = [summary.bias(row.condition, measures) for _, measures in scorings]
        cells = [text for pooled in ours for text in (_mean(pooled), _difference(pooled, theirs))]
        lines.append([row.label, f"{theirs:.3f}", *cells, *_health(summary, row.condition, shown[row])])
    if lines:
        model = rows[0].condition.model
        levels = [text for _, measures in scorings for text in (summary.chance_level(model, measures).text(), "")]
        lines.append([CHANCE, "", *levels, "", "", ""])
        headings = [with_variant(f"ours, {suite}", measures[0].variant) for suite, measures in scorings]
        columns = [text for heading in headings for text in (heading, "difference")]
        header = ["method", "paper", *columns, "seeds", "loss change", "health"]
        note = f"Mean |d|. The paper names no suite, and its rows seem to mix these two suites. {_NOTE}"
        yield Table(slug(f"paper-table3 {model}"), f"Beside the paper's Table 3, {model}", header, lines, note)


def _mean(pooled: Pooled) -> str:
    return f"{pooled.mean:.3f}" if pooled.is_whole else pooled.absence if pooled.expected else "–"


def _difference(pooled: Pooled, published: float) -> str:
    return f"{pooled.mean - published:+z.3f}" if pooled.is_whole else "–"


def _health(summary: Summary, condition: Condition, measures: Sequence[Measure]) -> list[str]:
    if condition.method == BASE:
        return ["", "", ""]
    rise = costs.loss_rise(summary, condition)
    change = f"{rise.mean:+z.1%}" if rise.count else "–"
    return [str(len(summary.subjects(condition, measures))), change, str(summary.health_of(condition))]
