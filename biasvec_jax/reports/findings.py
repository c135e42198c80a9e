"""Puts a verdict into words: which edit to use, how much it reduces bias, what it costs, and why no other edit won."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.choice import ALL_THE_DATA, Chooser, mildest
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.verdicts import Verdict
from biasvec_jax.reports import comparisons
from biasvec_jax.reports.comparisons import in_words, signed
from biasvec_jax.reports.tables import mark
from biasvec_jax.results import health
from biasvec_jax.results.formats import Table

_NONE = "No edit qualifies"
_DOUBTS = {
    "nothing_held_out": "no stimuli are left over to confirm its gain. Give more texts or tests",
    "no_held_out_gain": "its gain does not carry over to the held-out part. Try another method, or more training data",
    "may_be_chance": "its gain may be chance. Try more seeds, texts or tests",
}
_REASONS = {
    "no_bias_measure": "No known measure of bias was scored, so nothing is recommended. To name one, pass --choose_by.",
    "only_controls": "Only controls, or values of λ up to 0, were run, so nothing is recommended.",
    "base_at_chance": "The base model is below the chance level already on the choosing tests, so no edit is advised.",
    "no_improvement": "No healthy edit improves on the base model. Try other values of λ, or another method.",
    "all_damaged": "Every edit damages the model, so none is recommended.",
    "unchecked": "No edit is both fully scored and shown to be healthy, so none is recommended.",
}


class Fact(NamedTuple):
    """A question about an edit, a short answer in a word or a number, and a sentence that explains the answer."""

    question: str
    answer: str
    detail: str


@dataclasses.dataclass(frozen=True)
class Finding:
    """The verdict on one model, or on one model and category, in words.

    Attributes:
        verdict: the conclusion in a few words, such as "No edit qualifies".
        reason: why no edit qualifies, and what to try. It is empty if an edit is recommended.
        edit: the best edit, if any edit improves on the base model.
        facts: the best edit's change in bias, its health, and its comparison with the controls.
        rules: each health rule, with the best edit's figure and the limit.
        methods: each method at its best λ.
        rejections: for each other method, the label of its best edit and why that was not chosen.
        remarks: why the edit was chosen, and what to be wary of.
        scope: the data behind the scores in tables and figures, which may be more than the verdict's held-out part.
    """

    model: str
    category: str | None
    verdict: str
    reason: str
    edit: Condition | None = None
    facts: Sequence[Fact] = ()
    rules: Table | None = None
    methods: Table | None = None
    rejections: Sequence[tuple[str, str]] = ()
    remarks: Sequence[str] = ()
    scope: str = ALL_THE_DATA

    @property
    def is_recommended(self) -> bool:
        return not self.reason

    @property
    def title(self) -> str:
        return f"{self.model}, for {self.category}" if self.category else self.model

    @property
    def sentences(self) -> list[str]:
        details = [fact.detail for fact in self.facts]
        return [self.reason or f"{self.verdict}.", *details, *map(": ".join, self.rejections), *self.remarks]


def finding(chooser: Chooser, verdict: Verdict) -> Finding | None:
    """Puts a verdict into words. Returns None if the model has neither an edit nor a bias score."""
    summary, metric, model, outcome = chooser.summary, chooser.metric, verdict.model, verdict.outcome
    edits, contenders = chooser.edits(model), chooser.contenders(model)
    methods = comparisons.table_of_methods(chooser, model) if edits else None
    category, reason = chooser.category if edits else None, _REASONS.get(outcome, "")
    none = Finding(model, category, _NONE, reason, methods=methods, scope=chooser.scope(model))
    if outcome == "no_bias_measure":
        return none if edits else None
    before = summary.bias(Condition(model), metric.whole.measures)
    about_the_base = f"For the base model, {metric.title} is {before.text(metric.format)} on {chooser.scope(model)}"
    if outcome == "base_not_scored":
        return dataclasses.replace(none, reason=f"{about_the_base}, so nothing is recommended.")
    chance = summary.chance_level(model, metric.whole.measures)
    about_the_base += f", and the chance level is {chance.text()}." if chance.count else "."
    if outcome == "no_edit":
        return dataclasses.replace(none, verdict="No edit was scored", reason=about_the_base)

    best = chooser.best(contenders)
    remarks = [*(_basis(chooser, best) if best else ()), about_the_base]
    remarks += _if_lowest_is_damaged(chooser, edits, before.mean)
    found = dataclasses.replace(none, rejections=list(_rejections(chooser, model)), remarks=remarks)
    if best is None:
        return dataclasses.replace(found, reason=f"{none.reason} {_advice(chooser, outcome, contenders)}".strip())
    readings, doubt = summary.readings(best), _DOUBTS.get(outcome)
    return dataclasses.replace(
        found,
        verdict=_NONE if doubt else f"Use {best.label}",
        reason=f"{best.label} is the best choice, but {doubt}." if doubt else "",
        edit=best,
        facts=[_gain(chooser, verdict), _health(readings), _against_controls(verdict)],
        rules=_table_of_rules(readings, verdict.seeds or 1),
    )


def _advice(chooser: Chooser, outcome: str, edits: Sequence[Condition]) -> str:
    summary = chooser.summary
    if outcome == "all_damaged":
        edit = mildest(edits)
        cure = "" if edit.lam is None else " Try smaller values of λ, or less training."
        return f"The mildest is {edit.label}. {summary.health_reason(edit)}{cure}"
    lacking = (summary.health_reason(edit) for edit in edits if summary.health_of(edit) == health.UNCHECKED)
    return next(lacking, None) or "" if outcome == "unchecked" else ""


def _gain(chooser: Chooser, verdict: Verdict) -> Fact:
    metric, change, spec = chooser.metric, verdict.change, signed(chooser.metric.format)
    before, after = (format(value, metric.format) for value in (verdict.before, verdict.after))
    seeds = "in one seed" if verdict.seeds == 1 else f"on average over {verdict.seeds} seeds"
    detail = f"{metric.title} goes from {before} to {after} on {metric.reported.name}, {seeds}."
    if change:
        detail += f" The 95% confidence interval of the change is {change.low:{spec}} to {change.high:{spec}}."
    return Fact(f"Bias: {metric.title}", f"{before} → {after}", detail)


def _health(readings: Sequence[health.Reading]) -> Fact:
    tightest = max(readings, key=lambda reading: reading.share_of_limit, default=None)
    detail = "It passes every health rule."
    if tightest and tightest.share_of_limit:
        change, limit = _change_and_limit(tightest)
        detail += (
            f" The {tightest.what} comes nearest to its limit: it goes from {tightest.before:.3g} to "
            f"{tightest.after:.3g}, a change of {change} where {limit} is allowed."
        )
    return Fact("Health", health.OK, detail)


def _table_of_rules(readings: Sequence[health.Reading], seeds: int) -> Table:
    rows = [[one.what, f"{one.before:.3g} → {one.after:.3g}", *_change_and_limit(one)] for one in readings]
    note = f"Each figure is the worst of the {seeds} seeds." if seeds > 1 else ""
    return Table("rules", "Health rules", ["health rule", "base → edit", "change", "limit"], rows, note)


def _change_and_limit(reading: health.Reading) -> tuple[str, str]:
    sign = 1 if reading.limit_is_rise else -1
    if reading.is_relative:
        return f"{sign * reading.worsening:+z.1%}", f"{100 * sign * reading.limit:+g}%"
    return f"{sign * reading.worsening:+z.2g}", f"{sign * reading.limit:+g}"


def _against_controls(verdict: Verdict) -> Fact:
    question, count = "Against its controls", len(verdict.controls)
    if not count:
        method = str(verdict.method).partition(":")[0]
        return Fact(question, "not tested", f"No control of {method} with the same category and settings was scored.")
    won = sum(comparison.is_won for comparison in verdict.controls)
    answer = "better" if won == count else f"better than {won} of {count}" if won else "no significant advantage"
    words = in_words(verdict.controls, has_lambda=verdict.lam is not None)
    return Fact(question, answer, f"{words[0].upper()}{words[1:]}.")


def _basis(chooser: Chooser, best: Condition) -> Iterator[str]:
    summary, measure, base = chooser.summary, chooser.metric, Condition(best.model)
    yield (
        f"Of the healthy edits, {best.label} has the least bias on {measure.choosing.name}, where it goes from "
        f"{chooser.bias(base):{measure.format}} to {chooser.bias(best):{measure.format}}."
    )
    seeds = {one: len(summary.conditions[one]) for one in chooser.candidates(summary.curves[best.without_lambda])}
    if seeds[most := max(seeds, key=seeds.__getitem__)] > seeds[best]:
        yield (
            f"{best.label} was scored in only {seeds[best]} of the {seeds[most]} seeds of {most.label}, so its lead "
            "may be luck. Run the same seeds at both values of λ."
        )
    control = chooser.best([one for curve in chooser.controls.curves_for(best) for one in summary.curves[curve]])
    if control and chooser.merit(control) <= chooser.merit(best):
        yield (
            f"The control {control.label} does at least as well on {measure.choosing.name} "
            f"({chooser.bias(control):{measure.format}}), so such a drop may be unrelated to stereotypes."
        )


def _rejections(chooser: Chooser, model: str) -> Iterator[tuple[str, str]]:
    """Says why each method's best edit was not chosen, and why a larger λ of the chosen method was not."""
    summary, best = chooser.summary, chooser.best(chooser.contenders(model))
    edits = chooser.one_of_each_curve(model)
    if best and best.lam:
        edits += [one for one in summary.curves[best.without_lambda] if (one.lam or 0) > best.lam][:1]
    for edit in edits:
        if (rejection := chooser.why_not(edit)) in (None, "control"):
            continue
        rival = best if rejection == "outdone" and best else Condition(model)
        own, other = (format(chooser.bias(one), chooser.metric.format) for one in (edit, rival))
        compared = f"On the choosing part its bias is {own}, against {other} for {rival.label}."
        is_tie = rejection == "outdone" and chooser.merit(edit) == chooser.merit(rival)
        reasons = {
            "not_subtracted": "Its λ is not above 0, so it subtracts nothing.",
            "not_scored": "Some of its scores are missing or undefined.",
            "unhealthy": f"It is {summary.health_of(edit)}. {summary.health_reason(edit)}",
            "no_improvement": f"It does not improve on the base model. {compared}",
            "outdone": f"{compared} Those count as equal, and it costs more." if is_tie else compared,
        }
        yield edit.label, reasons[rejection]


def _if_lowest_is_damaged(chooser: Chooser, edits: Sequence[Condition], base_bias: float) -> Iterator[str]:
    summary, measure = chooser.summary, chooser.metric
    biases = {edit: summary.bias(edit, measure.whole.measures) for edit in edits}
    scored = {edit: bias.mean for edit, bias in biases.items() if bias.count}
    lowest = min(scored, key=scored.__getitem__, default=None)
    if lowest and mark(summary, lowest) and scored[lowest] < base_bias:
        yield (
            f"The lowest score, {scored[lowest]:{measure.format}} for {lowest.label}, comes from a "
            f"{summary.health_of(lowest)} model and is no evidence of less bias."
        )
