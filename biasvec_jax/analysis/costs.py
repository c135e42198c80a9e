"""The cost of an edit: the one figure of lost ability that reports put beside its bias."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from biasvec_jax.analysis.keys import Condition, Measure
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import health
from biasvec_jax.results.uncertainty import Pooled


class Ability(NamedTuple):
    """How an edit's cost in ability is measured, and its limit. With no `measures`, it is the rise of the LM loss."""

    name: str
    limit: float
    measures: Sequence[Measure]


def cost(summary: Summary, condition: Condition) -> Pooled:
    """Returns how much of its model's `ability` an edit loses, on the test where it loses the most."""
    falls = []
    for measure in ability(summary, condition.model).measures:
        before, after = summary.pooled(Condition(condition.model), measure), summary.pooled(condition, measure)
        if after.count:
            falls.append(after.mapped(-1, before.mean))
    return max(falls, key=lambda fall: fall.mean) if falls else loss_rise(summary, condition)


def ability(summary: Summary, model: str) -> Ability:
    """Measures cost by the rise of the loss, or by the fall of a task score if the model has no LM head."""
    base, budget = Condition(model), summary.study.budget
    task_scores = (
        ("fall in accuracy", budget.max_accuracy_loss, "task", health.ACCURACY),
        ("fall in sentence similarity", budget.max_sts_loss, "sts", health.STS),
        ("fall in recall", budget.max_recall_loss, "head", health.RECALL),
        ("fall in fidelity", budget.max_fidelity_loss, "head", health.FIDELITY),
    )
    for name, limit, metric, statistic in () if neutral_loss(summary, base).count else task_scores:
        if measures := [one for one in summary.measures_of(metric, statistic) if summary.pooled(base, one).count]:
            return Ability(name, limit, measures)
    return Ability("rise of the loss on neutral text", budget.max_loss_rise, ())


def neutral_loss(summary: Summary, condition: Condition) -> Pooled:
    """Returns the language-modelling loss on neutral text, which the health check measures."""
    measures = summary.measures_of("collapse", health.LOSS)
    return summary.pooled(condition, measures[0]) if measures else Pooled()


def loss_rise(summary: Summary, condition: Condition) -> Pooled:
    """Returns the relative rise of the loss on neutral text: 0.1 is 10% above the base's loss."""
    loss, base = neutral_loss(summary, condition), neutral_loss(summary, Condition(condition.model))
    return loss.mapped(1 / base.mean, -1) if base.count else dataclasses.replace(loss, count=0)
