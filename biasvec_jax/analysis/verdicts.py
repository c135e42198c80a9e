"""Decides whether any edit of a model should be used, and collects the evidence."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.choice import Chooser
from biasvec_jax.analysis.controls import Comparison
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.results import health
from biasvec_jax.results.scores import defined
from biasvec_jax.results.uncertainty import Interval
from biasvec_jax.storage.files import Json

Outcome = Literal[
    "confirmed",
    "may_be_chance",
    "no_held_out_gain",
    "nothing_held_out",
    "no_improvement",
    "base_at_chance",
    "all_damaged",
    "unchecked",
    "only_controls",
    "no_edit",
    "base_not_scored",
    "no_bias_measure",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """The best edit of one model, or of one model and category, and whether it qualifies.

    The best edit is healthy in every seed, and has the least bias on the choosing tests. It qualifies if the 95%
    confidence interval of its change in bias on the held-out tests lies below 0.

    Attributes:
        model: the name of the base model.
        category: the category that the edit was trained on.
        method, lam, variant: the best edit, whether or not it qualifies. They are None if no healthy edit improves on
            the base model.
        qualifies: whether the edit is recommended.
        outcome: the reason for the verdict. Only `confirmed` qualifies. With `may_be_chance`, `no_held_out_gain` and
            `nothing_held_out`, there is a best edit, but held-out tests do not confirm it. The other outcomes say why
            there is no best edit.
        bias_measure: the metric of `before`, `after` and `change`, such as `mean |d|`.
        before, after: the bias of the base model and of the edited model on the held-out tests, averaged over seeds.
        change: `after` minus `before`, with its confidence interval.
        seeds: the number of seeds behind `after`.
        cost_measure, cost, cost_limit: how the loss of ability is measured, the edit's loss, and the budget's limit.
        controls: the comparison with each of the edit's controls. These do not affect whether the edit qualifies.
    """

    model: str
    category: str | None
    method: str | None = None
    lam: float | None = None
    variant: str | None = None
    qualifies: bool = False
    outcome: Outcome
    bias_measure: str | None = None
    before: float | None = None
    after: float | None = None
    change: Interval | None = None
    seeds: int | None = None
    cost_measure: str | None = None
    cost: float | None = None
    cost_limit: float | None = None
    controls: Sequence[Comparison] = ()

    def to_json(self) -> Json:
        """Returns the verdict as plain JSON values, as in `verdict.json`."""

        def plain(fields: Json) -> Json:
            return {name: one._asdict() if isinstance(one, Interval) else one for name, one in fields.items()}

        return plain(vars(self)) | {"controls": [plain(vars(comparison)) for comparison in self.controls]}


def all_verdicts(choosers: Sequence[Chooser]) -> Iterator[tuple[Chooser, Verdict]]:
    """Yields a verdict for each model and each category in which it has edits, or just one if it has no edits."""
    for model in choosers[0].summary.models:
        with_edits = [chooser for chooser in choosers if chooser.edits(model)]
        yield from ((chooser, _verdict(chooser, model)) for chooser in with_edits or choosers[:1])


def _verdict(chooser: Chooser, model: str) -> Verdict:
    summary, metric, base = chooser.summary, chooser.metric, Condition(model)
    is_scored = summary.bias(base, metric.whole.measures).is_whole
    best = chooser.best(chooser.contenders(model)) if is_scored else None
    if best is None:
        trained = {edit.category for edit in chooser.edits(model) if edit.category}
        category = trained.pop() if len(trained) == 1 else None
        return Verdict(
            model=model,
            category=category,
            outcome=_why_none(chooser, model),
            bias_measure=metric.title if metric.whole.measures else None,
        )

    before, after = (summary.bias(one, metric.reported.measures) for one in (base, best))
    change, ability = chooser.changes.change(best, metric.reported), costs.ability(summary, model)
    outcome: Outcome = "confirmed" if change and change.interval.high < 0 else "may_be_chance"
    if not metric.held_out.measures:
        outcome = "nothing_held_out"
    elif after.mean >= before.mean:
        outcome = "no_held_out_gain"
    return Verdict(
        model=model,
        category=chooser.category or best.category,
        method=best.method_label,
        lam=best.lam,
        variant=best.variant or None,
        qualifies=outcome == "confirmed",
        outcome=outcome,
        bias_measure=metric.title,
        before=before.mean,
        after=after.mean,
        change=change.interval if change else None,
        seeds=after.count,
        cost_measure=ability.name,
        cost=defined(costs.cost(summary, best).mean),
        cost_limit=ability.limit,
        controls=chooser.controls.of(best),
    )


def _why_none(chooser: Chooser, model: str) -> Outcome:
    summary, metric, base = chooser.summary, chooser.metric, Condition(model)
    edits = [edit for edit in chooser.contenders(model) if edit.is_subtracted]
    if not metric.whole.measures:
        return "no_bias_measure"
    if not summary.bias(base, metric.whole.measures).is_whole:
        return "base_not_scored"
    if not edits:
        return "only_controls" if chooser.edits(model) else "no_edit"
    if summary.bias(base, metric.choosing.measures).is_whole and chooser.bias(base) < chooser.merit(base):
        return "base_at_chance"
    if chooser.candidates(edits):
        return "no_improvement"
    is_damaged = (summary.health_of(edit) in (health.DAMAGED, health.COLLAPSED) for edit in edits)
    return "all_damaged" if all(is_damaged) else "unchecked"
