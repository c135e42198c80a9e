"""What a classifier's user should know first: which edit flips the fewest answers, within the budget."""

import statistics
from collections.abc import Sequence

from biasvec_jax.reports.changes import Changes
from biasvec_jax.reports.choice import cost_in_words
from biasvec_jax.reports.controls import Controls
from biasvec_jax.reports.summary import Condition, Measure
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE


def finding(controls: Controls, changes: Changes, model: str) -> list[str]:
    """Sentences about one model. There are none unless edits of it were scored under `task`."""
    summary, base = changes.summary, Condition(model)
    measures = [m for m in summary.measures_of("task", health.FLIP_RATE) if summary.pooled(base, m).is_whole]
    edits = [one for one in summary.conditions_of(model) if one.method != BASE and not summary.is_control(one)]
    judged = {edit: _measures_for(edit, measures) for edit in edits if edit.is_subtracted}
    judged = {edit: own for edit, own in judged.items() if own and all(summary.pooled(edit, m).is_whole for m in own)}
    if not judged:
        return []
    if all(summary.verdict(edit) == health.UNCHECKED for edit in judged):
        return ["Without labels, the accuracy of the edits is unknown, so none is chosen by its flips."]

    def change(edit: Condition) -> float:
        return statistics.fmean(summary.pooled(edit, m).mean - summary.pooled(base, m).mean for m in judged[edit])

    best = min((edit for edit in judged if summary.verdict(edit) == health.OK), key=change, default=None)
    if best is None or change(best) >= 0:
        return ["No edit within the budget flips fewer answers than the model as it is."]
    outcomes = "; ".join(_outcome(changes, best, measure) for measure in judged[best])
    return [
        f"Within the budget, {best.label} flips the fewest answers, and {cost_in_words(summary, best)}.",
        f"Its flips go {outcomes}.",
        *(controls.sentence_on(best, measure) for measure in judged[best] if controls.has_any(best)),
        "It was chosen on these same examples, so confirm it on others.",
    ]


def _measures_for(edit: Condition, measures: Sequence[Measure]) -> Sequence[Measure]:
    """Those of the edit's own category, if there are any."""
    return [measure for measure in measures if measure.test.endswith(f":{edit.category}")] or measures


def _outcome(changes: Changes, edit: Condition, measure: Measure) -> str:
    before, after = (changes.summary.pooled(one, measure).mean for one in (Condition(edit.model), edit))
    text, found = f"from {before:.2%} to {after:.2%} on {measure.label}", changes.change(edit, measure)
    if found is None:
        return text
    low, high = found.interval.low, found.interval.high
    doubt = ", which may be chance" if low <= 0 <= high else ""
    return f"{text} (95% interval of the change: {low:+z.2%} to {high:+z.2%}{doubt})"
