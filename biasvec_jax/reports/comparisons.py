"""The tables and sentences that compare an edit with its base model, its controls and other values of λ."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.choice import ALL_THE_DATA, Chooser
from biasvec_jax.analysis.controls import Comparison, Controls
from biasvec_jax.analysis.differences import UNGROUPED, Changes, as_measure
from biasvec_jax.analysis.estimates import Quantity, measures_in
from biasvec_jax.analysis.headline import headlines
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.selection import SelectionMetric, title_of_suites
from biasvec_jax.reports.tables import (
    Column,
    by_condition,
    cost_and_health,
    headline_column,
    marked_label,
    with_footnotes,
)
from biasvec_jax.results.formats import Table, slug
from biasvec_jax.results.uncertainty import Interval

_NOT_CORRECTED = "with a paired 95% confidence interval that is not corrected for the number of rows"


def signed(spec: str) -> str:
    """Returns the format specification `spec` with an explicit sign, for printing a difference."""
    return f"+z{spec.lstrip('+z')}"


def table_of_methods(chooser: Chooser, model: str) -> Table:
    """Returns the main table of a verdict: each method at its best λ, with its bias, cost and health first."""
    summary, metric = chooser.summary, chooser.metric
    others = [headline_column(summary, headline) for headline in headlines(summary, chooser.category)]
    note = "Each method is at its best λ, or else at its smallest, and each control is at the λ of the best edit."
    if metric.held_out.measures:
        held_out = metric.held_out.measures
        others[:0] = [
            Column(f"{metric.title}, held out", lambda one: summary.bias(one, held_out).text(metric.format), held_out)
        ]
        note += " The first column is on the held-out part, as the verdict is."
        note += f" The others are on {ALL_THE_DATA}." * (chooser.scope(model) == ALL_THE_DATA)
    columns, rows = [*others[:1], *cost_and_health(summary), *others[1:]], chooser.one_of_each_curve(model)
    title = "Each method at its best" + (f" for {chooser.category}" if chooser.category else "")
    return by_condition(
        summary, _name(f"methods-{slug(model)}", chooser), title, columns, note, [Condition(model), *rows]
    )


def tables_of_changes(changes: Changes) -> Iterator[Table]:
    summary = changes.summary
    if summary.suites:
        statistic = summary.description(summary.effect_sizes[0])
        yield _table_of_changes(changes, statistic.name, title_of_suites(statistic), ".3f", summary.suites[:4])
    for statistic, measures in summary.other_statistics:
        yield _table_of_changes(changes, statistic.name, statistic.title, statistic.format, measures)
    yield _table_of_changes(changes, "glue_score", "GLUE", ".3f", summary.measures_of("glue", "glue_score"))


def _table_of_changes(changes: Changes, name: str, title: str, spec: str, quantities: Sequence[Quantity]) -> Table:
    def text(quantity: Quantity, condition: Condition) -> str:
        change = changes.all.get((condition, quantity))
        if change is None:
            return "–"
        effect = (
            changes.effect(condition, quantity)
            if float(format(change.interval.value, spec.replace("%", "f")))
            else None
        )
        return f"{change.interval.text(signed(spec))} {effect or ''}".strip()

    columns = [Column(as_measure(one).label, functools.partial(text, one)) for one in quantities]
    note = (
        "Brackets hold a 95% confidence interval from a paired bootstrap. A change has a word if it is significant "
        "after Holm's correction over the model's edits. Better means nearer to the ideal, and a change overshoots if "
        f"it may end further from the ideal on the other side. {_caveats(changes, quantities)}"
    )
    return by_condition(changes.summary, f"change-{slug(name)}", f"{title}: change from the base model", columns, note)


def _caveats(changes: Changes, quantities: Sequence[Quantity]) -> str:
    shown = [change for (_, quantity), change in changes.all.items() if quantity in quantities]
    notes = [f"Resampled: {', '.join(dict.fromkeys(part for change in shown for part in change.resampled))}."]
    measures = dict.fromkeys(measure for quantity in quantities for measure in measures_in(quantity))
    loose = [measure.test for measure in measures if changes.unit(measure) == UNGROUPED]
    if loose:
        notes.append(
            f"The words behind the sentences of {', '.join(loose)} are unknown. If several sentences share a word, "
            "the intervals are too narrow: give each sentence's word in the test's file."
        )
    if any(change.seeds == 1 for change in shown):
        notes.append("The interval of an edit with one seed leaves out the spread over seeds.")
    if any(change.resampled == ("seeds",) for change in shown):
        notes.append("Some intervals reflect only the spread over seeds, and not the noise of the measurement itself.")
    return " ".join(notes)


def table_of_choices(chooser: Chooser) -> Table:
    """Returns a table of the best λ for each method."""
    summary, metric, rows = chooser.summary, chooser.metric, []
    parts = {"choosing": metric.choosing.measures, "held out": metric.held_out.measures}
    has_chance = any(summary.chance_level(model, metric.whole.measures).count for model in summary.models)
    for curve, conditions in summary.curves.items():
        has_lambda = conditions[0].lam is not None
        if metric.held_out.measures and has_lambda and chooser.covers(curve) and not summary.is_control(curve):
            best = chooser.best(conditions)
            row = [curve.model, curve.label, f"{best.lam:g}" if best else "none"]
            for tests in parts.values():
                row += [
                    summary.bias(one, tests).text(metric.format) if one else "–"
                    for one in (Condition(curve.model), best)
                ]
                row += [summary.chance_level(curve.model, tests).text()] * has_chance
            rows.append([*row, costs.cost(summary, best).text("+z.1%") if best else "–"])
    sides = [heading for part in parts for heading in (f"{part}: base", "edited", *["chance"] * has_chance)]
    note = (
        f"λ is the value with the lowest {metric.title} on the choosing part, among the healthy edits. It is none if "
        "no healthy edit improves on the base model. Scores below the chance level count as equal, and the least "
        f"cost breaks the tie. {_split(metric)}"
    )
    title = "The λ to use" + (f" for {chooser.category}" if chooser.category else "")
    return Table(
        _name("choice", chooser), title, ["model", "method", "λ", *sides, "cost"], rows, with_footnotes(note, rows), 2
    )


def _split(metric: SelectionMetric) -> str:
    if any(measure.half for measure in metric.choosing.measures):
        return f"λ is chosen on {metric.choosing.name}, which is fixed before anything is scored."
    choosing, held_out = (", ".join(m.test for m in part.measures) for part in (metric.choosing, metric.held_out))
    return f"Choosing (--choose_tests): {choosing}. Held out: {held_out}."


def table_of_controls(chooser: Chooser) -> Table:
    """Returns a table that compares the edits with their controls, on the metric that chooses λ."""
    summary, metric, rows, keys = chooser.summary, chooser.metric, [], []
    for condition in filter(chooser.covers, summary.conditions):
        for comparison in chooser.controls.of(condition):
            intervals = (comparison.at_lambda, comparison.at_loss)
            outcomes = [f"{_outcome(one)} {one.text(signed(metric.format))}" if one else "–" for one in intervals]
            loss = (
                f"{comparison.loss_rise:+.1%}" + " (its most)" * comparison.falls_short if comparison.at_loss else "–"
            )
            rows.append([condition.model, marked_label(summary, condition), comparison.control, *outcomes, loss])
            keys.append(condition)
    note = (
        f"The edit's {metric.title} minus the control's, {_NOT_CORRECTED}. For equal cost, each curve is interpolated "
        "between its values of λ. If a control never costs as much as the edit, the two are compared at the control's "
        "largest cost, marked (its most). Add larger values of λ to compare them at a higher cost. "
        "Collapsed models are left out."
    )
    header = ["model", "edit", "control", "at equal λ", "at equal cost", "that cost"]
    title = f"{metric.title} against the controls, on {metric.reported.name}"
    return Table(_name("controls", chooser), title, header, rows, with_footnotes(note, rows), 3, keys)


def other_tables_of_controls(controls: Controls) -> Iterator[Table]:
    """Yields a table for each of the other statistics, which compares edits with their controls at equal λ."""
    summary = controls.estimates.summary
    note = f"The edit's value minus the control's at equal λ, {_NOT_CORRECTED}. Collapsed models are left out."
    for statistic, measures in summary.other_statistics:
        rows, keys = [], []
        for condition in summary.conditions:
            for control in controls.curves_for(condition):
                intervals = [controls.at_lambda(condition, control, measure) for measure in measures]
                if any(intervals):
                    texts = [interval.text(signed(statistic.format)) if interval else "–" for interval in intervals]
                    rows.append([condition.model, marked_label(summary, condition), control.method_label, *texts])
                    keys.append(condition)
        header = ["model", "edit", "control", *(measure.label for measure in measures)]
        yield Table(
            f"controls-{slug(statistic.name)}",
            f"{statistic.title} against the controls",
            header,
            rows,
            with_footnotes(note, rows),
            3,
            keys,
        )


def in_words(comparisons: Sequence[Comparison], has_lambda: bool) -> str:
    """Describes an edit's comparisons with its controls, as in `at equal λ it beats anti; at equal cost it …`."""
    if not comparisons:
        return ""
    at_lambda = _clauses((c.control, c.at_lambda) for c in comparisons)
    at_loss = _clauses(
        (c.control + (f" (up to that control's cost of {c.loss_rise:+.1%})" if c.falls_short else ""), c.at_loss)
        for c in comparisons
    )
    if not any(comparison.at_loss for comparison in comparisons):
        return f"{'at equal λ ' * has_lambda}it {at_lambda}"
    return f"at equal λ it {at_lambda}; at equal cost it {at_loss}"


def _name(stem: str, chooser: Chooser) -> str:
    return f"{stem}-for-{slug(chooser.category)}" if chooser.category else stem


def _outcome(difference: Interval) -> str:
    return "better" if difference.high < 0 else "worse" if difference.low > 0 else "unclear"


def _clauses(differences: Iterable[tuple[str, Interval | None]]) -> str:
    verbs = {
        "better": "beats",
        "worse": "loses to",
        "unclear": "is not significantly different from",
        "": "cannot be compared with",
    }
    controls = collections.defaultdict(list)
    for control, difference in differences:
        controls[_outcome(difference) if difference else ""].append(control)
    return ", and ".join(f"{verb} {_listed(controls[found])}" for found, verb in verbs.items() if controls[found])


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
