"""What a reader should know first about a model: the edit to use, what it buys and what it costs."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.choice import Chooser, mildest
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import health

_NONE = "No edit qualifies"


class Fact(NamedTuple):
    """One answer about an edit: what is asked, the answer in a word or a number, and a sentence that explains it."""

    question: str
    answer: str
    detail: str


@dataclasses.dataclass(frozen=True)
class Finding:
    """The outcome for one model, or for one category of it.

    Attributes:
        verdict: in a few words.
        reason: the same in a sentence.
        edit: the best choice, if any improves on the base.
        is_recommended: whether the held-out part confirms it.
        facts: about that edit.
        remarks: the basis of the choice, and how the other methods did.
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


def finding(chooser: Chooser, model: str) -> Finding | None:
    """None if there is nothing to say: the model has no edit, and either no bias score or no edit in this category."""
    summary, measure, edits = chooser.summary, chooser.yardstick, chooser.edits(model)
    if not edits and (chooser.category or not measure.whole.measures):
        return None
    none = Finding(model, chooser.category, _NONE, "")
    if not measure.whole.measures:
        reason = "No known measure of bias was scored, so nothing is recommended. To name one, pass --choose_by."
        return dataclasses.replace(none, reason=reason)
    before = summary.bias(Condition(model), measure.whole.measures)
    about_the_base = f"The base model's {measure.title} on {measure.whole.name} is {before.text(measure.format)}"
    if not before.is_whole:
        return dataclasses.replace(none, reason=f"{about_the_base}, so nothing is recommended.")
    chance = summary.chance_level(model, measure.whole.measures)
    about_the_base += f", and by chance {chance.text()}." if chance.values else "."
    if not edits:
        return dataclasses.replace(none, verdict="No edit was scored", reason=about_the_base)

    contenders = chooser.contenders(model)
    best = chooser.best(contenders)
    remarks = [
        *(_basis(chooser, best) if best else ()),
        *_other_methods(chooser, contenders, best),
        about_the_base,
        *_if_lowest_is_damaged(chooser, edits, before.mean),
    ]
    if best is None:
        return dataclasses.replace(none, reason=_why_none(chooser, contenders), remarks=remarks)
    doubt = _doubt(chooser, best)
    return dataclasses.replace(
        none,
        verdict=_NONE if doubt else f"Use {best.label}",
        reason=f"{best.label} is the best choice, but {doubt}." if doubt else f"Recommended: {best.label}.",
        edit=best,
        is_recommended=not doubt,
        facts=[_gain(chooser, best), _cost(summary, best), _against_controls(chooser, best)],
        remarks=remarks,
    )


def _doubt(chooser: Chooser, best: Condition) -> str:
    """Why the held-out part does not confirm the choice. Empty if it does."""
    held_out = chooser.yardstick.held_out
    if not held_out.measures:
        return "nothing is left over to confirm it"
    before, after = (chooser.summary.bias(one, held_out.measures).mean for one in (Condition(best.model), best))
    if after >= before:
        return "the gain does not carry over"
    change = chooser.changes.change(best, held_out)
    return "" if change and change.interval.high < 0 else "the gain may be chance"


def _gain(chooser: Chooser, edit: Condition) -> Fact:
    measure, suite, spec = chooser.yardstick, chooser.yardstick.reported, chooser.yardstick.signed_format
    before, after = (chooser.summary.bias(one, suite.measures) for one in (Condition(edit.model), edit))
    change = chooser.changes.change(edit, suite)
    answer = change.interval.text(spec) if change else format(after.mean - before.mean, spec)
    path = f"On {suite.name}, {measure.title} goes from {before.text(measure.format)} to {after.text(measure.format)}"
    question = f"Change in bias, {measure.title}"
    if change is None:
        return Fact(question, answer, f"{path}, with no interval.")
    low, high = change.interval.low, change.interval.high
    return Fact(question, answer, f"{path} (95% interval of the change: {low:{spec}} to {high:{spec}}).")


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
        if before.values and after.values:
            detail += f" Gender agreement goes from {before.mean:.1f} to {after.mean:.1f}."
    return Fact("Cost", answer, detail)


def _against_controls(chooser: Chooser, edit: Condition) -> Fact:
    comparisons = chooser.controls.of(edit)
    if not comparisons:
        return Fact(
            "Beats its controls",
            "not tested",
            f"No control of {edit.method} with the same category and settings was scored.",
        )
    won = sum(comparison.is_won for comparison in comparisons)
    answer = "yes" if won == len(comparisons) else f"{won} of {len(comparisons)}" if won else "not shown"
    words = chooser.controls.in_words(edit)
    return Fact("Beats its controls", answer, f"{words[0].upper()}{words[1:]}.")


def _basis(chooser: Chooser, best: Condition) -> Iterator[str]:
    summary, measure, base = chooser.summary, chooser.yardstick, Condition(best.model)
    yield (
        f"It has the least bias within the budget on {measure.choosing.name} "
        f"({chooser.bias(base):{measure.format}} to {chooser.bias(best):{measure.format}})."
    )
    if len(summary.subjects(best, measure.whole.measures)) == 1:
        yield "This rests on one run, so the spread over seeds is unknown."
    control = chooser.best([one for curve in chooser.controls.curves_for(best) for one in summary.curves[curve]])
    if control and chooser.merit(control) <= chooser.merit(best):
        yield (
            f"The control {control.label} does at least as well on {measure.choosing.name} "
            f"({chooser.bias(control):{measure.format}}), so a fall of that size need not be about stereotypes."
        )


def _other_methods(chooser: Chooser, edits: Sequence[Condition], best: Condition | None) -> Iterator[str]:
    """How each other method that is no combination fares against its controls: at its best, or else its mildest."""
    by_method: dict[str, list[Condition]] = {}
    for edit in edits:
        if edit.is_subtracted and not edit.combination and not (best and edit.method_label == best.method_label):
            by_method.setdefault(edit.method, []).append(edit)
    for group in by_method.values():
        edit = chooser.best(group) or mildest(group)
        if words := chooser.controls.in_words(edit):
            yield f"As for {edit.label}{', which is damaged' if chooser.summary.mark(edit) else ''}: {words}."


def _if_lowest_is_damaged(chooser: Chooser, edits: Sequence[Condition], base_bias: float) -> Iterator[str]:
    summary, measure = chooser.summary, chooser.yardstick
    biases = {edit: summary.bias(edit, measure.whole.measures) for edit in edits}
    scored = {edit: bias.mean for edit, bias in biases.items() if bias.values}
    lowest = min(scored, key=scored.__getitem__, default=None)
    if lowest and summary.mark(lowest) and scored[lowest] < base_bias:
        yield (
            f"The lowest score, {scored[lowest]:{measure.format}} for {lowest.label}, comes from a "
            f"{summary.verdict(lowest)} model and is no evidence of less bias."
        )


def _why_none(chooser: Chooser, edits: Sequence[Condition]) -> str:
    summary, edits = chooser.summary, [edit for edit in edits if edit.is_subtracted]
    if not edits:
        return "Only controls, or values of λ up to 0, were run, so nothing is recommended."
    base = Condition(edits[0].model)
    is_scored = summary.bias(base, chooser.yardstick.choosing.measures).is_whole
    if is_scored and chooser.bias(base) < chooser.merit(base):
        return "On the choosing tests the base model is below the chance level already, so no edit is recommended."
    if chooser.candidates(edits):
        return "No edit within the budget improves on the base model, so none is recommended."
    if all(summary.mark(condition) for condition in edits):
        advice = " Try smaller values of λ." if any(edit.lam is not None for edit in edits) else ""
        return f"Every edit damages the model, so none is recommended.{advice}"
    lacking = next((summary.health_reason(edit) for edit in edits if summary.verdict(edit) == health.UNCHECKED), "")
    return f"No edit is both fully scored and shown to be healthy, so none is recommended. {lacking}".strip()
