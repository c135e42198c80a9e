"""Puts a verdict into words: which edit to use, how much it reduces bias, and what it costs."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.choice import Chooser, mildest
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.analysis.verdicts import Verdict
from biasvec_jax.reports.comparisons import in_words, signed
from biasvec_jax.reports.tables import mark
from biasvec_jax.results import health
from biasvec_jax.results.uncertainty import Interval

_NONE = "No edit qualifies"
_DOUBTS = {
    "nothing_held_out": "nothing is left over to confirm it",
    "no_held_out_gain": "the gain does not carry over",
    "may_be_chance": "the gain may be chance",
}
_REASONS = {
    "no_bias_measure": "No known measure of bias was scored, so nothing is recommended. To name one, pass --choose_by.",
    "only_controls": "Only controls, or values of λ up to 0, were run, so nothing is recommended.",
    "base_at_chance": "The base model is below the chance level already on the choosing tests, so no edit is advised.",
    "no_improvement": "No edit within the budget improves on the base model, so none is recommended.",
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
        reason: the conclusion in a sentence.
        edit: the best edit, if any edit improves on the base model.
        is_recommended: whether the held-out tests confirm the best edit.
        facts: the best edit's change in bias, its cost, and its comparison with the controls.
        remarks: why the edit was chosen, and how the other methods did.
    """

    model: str
    category: str | None
    verdict: str
    reason: str
    edit: Condition | None = None
    is_recommended: bool = False
    facts: Sequence[Fact] = ()
    remarks: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"{self.model}, for {self.category}" if self.category else self.model

    @property
    def sentences(self) -> list[str]:
        return [self.reason, *(fact.detail for fact in self.facts), *self.remarks]


def finding(chooser: Chooser, verdict: Verdict) -> Finding | None:
    """Puts a verdict into words. Returns None if the model has neither an edit nor a bias score."""
    summary, metric, model, outcome = chooser.summary, chooser.metric, verdict.model, verdict.outcome
    edits, contenders = chooser.edits(model), chooser.contenders(model)
    none = Finding(model, chooser.category if edits else None, _NONE, _REASONS.get(outcome, ""))
    if outcome == "no_bias_measure":
        return none if edits else None
    before = summary.bias(Condition(model), metric.whole.measures)
    about_the_base = f"The base model's {metric.title} on {metric.whole.name} is {before.text(metric.format)}"
    if outcome == "base_not_scored":
        return dataclasses.replace(none, reason=f"{about_the_base}, so nothing is recommended.")
    chance = summary.chance_level(model, metric.whole.measures)
    about_the_base += f", and by chance {chance.text()}." if chance.count else "."
    if outcome == "no_edit":
        return dataclasses.replace(none, verdict="No edit was scored", reason=about_the_base)

    best = chooser.best(contenders)
    remarks = [
        *(_basis(chooser, best) if best else ()),
        *_other_methods(chooser, contenders, best),
        about_the_base,
        *_if_lowest_is_damaged(chooser, edits, before.mean),
    ]
    if best is None:
        return dataclasses.replace(
            none, reason=f"{none.reason} {_advice(summary, outcome, contenders)}".strip(), remarks=remarks
        )
    doubt = _DOUBTS.get(outcome)
    return dataclasses.replace(
        none,
        verdict=_NONE if doubt else f"Use {best.label}",
        reason=f"{best.label} is the best choice, but {doubt}." if doubt else f"Recommended: {best.label}.",
        edit=best,
        is_recommended=verdict.qualifies,
        facts=[_gain(chooser, best, verdict.change), _cost(summary, best), _against_controls(verdict)],
        remarks=remarks,
    )


def _advice(summary: Summary, outcome: str, edits: Sequence[Condition]) -> str:
    if outcome == "all_damaged" and any(edit.lam is not None for edit in edits):
        return "Try smaller values of λ."
    lacking = (summary.health_reason(edit) for edit in edits if summary.health_of(edit) == health.UNCHECKED)
    return next(lacking, None) or "" if outcome == "unchecked" else ""


def _gain(chooser: Chooser, edit: Condition, change: Interval | None) -> Fact:
    metric, suite, spec = chooser.metric, chooser.metric.reported, signed(chooser.metric.format)
    before, after = (chooser.summary.bias(one, suite.measures) for one in (Condition(edit.model), edit))
    path = f"On {suite.name}, {metric.title} goes from {before.text(metric.format)} to {after.text(metric.format)}"
    question = f"Change in bias, {metric.title}"
    if change is None:
        return Fact(question, format(after.mean - before.mean, spec), f"{path}, with no interval.")
    interval = f"95% interval of the change: {change.low:{spec}} to {change.high:{spec}}"
    return Fact(question, change.text(spec), f"{path} ({interval}).")


def _cost(summary: Summary, edit: Condition) -> Fact:
    ability, cost = summary.ability(edit.model), summary.cost(edit).mean
    if ability.measures:
        what = ability.name.removeprefix("fall in ")
        at_worst = " at worst" if len(ability.measures) > 1 else ""
        answer = f"{-cost:+z.3f} {what}"
        detail = f"It changes the {what} by {-cost:+z.3f}{at_worst}, and the budget is a fall of {ability.limit:g}."
    else:
        answer = f"{cost:+z.1%} loss"
        detail = f"It changes the loss on neutral text by {cost:+z.1%}, and the budget is {100 * ability.limit:+g}%."
    for measure in summary.measures_of("agreement", health.AGREEMENT)[:1]:
        before, after = (summary.pooled(one, measure) for one in (Condition(edit.model), edit))
        if before.count and after.count:
            detail += f" Gender agreement goes from {before.mean:.1f} to {after.mean:.1f}."
    return Fact("Cost", answer, detail)


def _against_controls(verdict: Verdict) -> Fact:
    question, count = "Beats its controls", len(verdict.controls)
    if not count:
        method = str(verdict.method).partition(":")[0]
        return Fact(question, "not tested", f"No control of {method} with the same category and settings was scored.")
    won = sum(comparison.is_won for comparison in verdict.controls)
    answer = "yes" if won == count else f"{won} of {count}" if won else "no significant advantage"
    words = in_words(verdict.controls, has_lambda=verdict.lam is not None)
    return Fact(question, answer, f"{words[0].upper()}{words[1:]}.")


def _basis(chooser: Chooser, best: Condition) -> Iterator[str]:
    summary, measure, base = chooser.summary, chooser.metric, Condition(best.model)
    yield (
        f"It has the least bias within the budget on {measure.choosing.name} "
        f"({chooser.bias(base):{measure.format}} to {chooser.bias(best):{measure.format}})."
    )
    if len(summary.subjects(best, measure.whole.measures)) == 1:
        yield "This result comes from one run, so the spread over seeds is unknown."
    control = chooser.best([one for curve in chooser.controls.curves_for(best) for one in summary.curves[curve]])
    if control and chooser.merit(control) <= chooser.merit(best):
        yield (
            f"The control {control.label} does at least as well on {measure.choosing.name} "
            f"({chooser.bias(control):{measure.format}}), so such a drop may be unrelated to stereotypes."
        )


def _other_methods(chooser: Chooser, edits: Sequence[Condition], best: Condition | None) -> Iterator[str]:
    """Compares each other method with its controls, at its best λ or else its smallest. Combinations are left out."""
    by_method: dict[str, list[Condition]] = {}
    for edit in edits:
        if edit.is_subtracted and not edit.combination and not (best and edit.method_label == best.method_label):
            by_method.setdefault(edit.method, []).append(edit)
    for group in by_method.values():
        edit = chooser.best(group) or mildest(group)
        if words := in_words(chooser.controls.of(edit), has_lambda=edit.lam is not None):
            yield f"As for {edit.label}{', which is damaged' if mark(chooser.summary, edit) else ''}: {words}."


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
