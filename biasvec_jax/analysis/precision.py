"""Finds the edits that are too small to be seen at the precision at which they were scored."""

import math
import statistics
from collections.abc import Iterator, Sequence

from biasvec_jax.analysis.keys import Condition, Measure
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.errors import some
from biasvec_jax.results.cells import BASE


def warnings(summary: Summary) -> Iterator[str]:
    """A sentence for each model and launched list of tests with such edits.

    The error and an edit's effect are both mean absolute changes of d. The base's d and the edit's each carry the
    error, so an effect of up to twice its size may be nothing else.
    """
    for metric in summary.study.metrics:
        precision = metric.settings.get("scoring_precision")
        if metric.name != "seat" or not precision:
            continue
        tests = {(test, summary.study.score_variant(metric, test)) for test in metric.data}
        measures = [m for m in summary.measures_of("seat", "seat") if (m.test, m.variant) in tests]
        for model in summary.models:
            errors = [
                error for m in measures for error in summary.pooled(Condition(model), m, "precision_error").values
            ]
            if not errors:
                continue
            error = statistics.fmean(errors)
            edits = [edit for edit in summary.conditions_of(model) if edit.method != BASE and edit.lam != 0]
            hidden = [edit.label for edit in edits if _mean_move(summary, edit, measures) <= 2 * error]
            if hidden:
                yield (
                    f"Scoring in {precision} moves an effect size of {model} by {error:.2g} on average, which can "
                    f"account for the whole effect of {some(hidden)}. Use --scoring_precision=float32 for such edits."
                )


def _mean_move(summary: Summary, edit: Condition, measures: Sequence[Measure]) -> float:
    """The mean absolute change of d from the base, or infinity if nothing is scored yet."""
    moves = []
    for measure in measures:
        for before in summary.pooled(Condition(edit.model), measure).values:
            moves += [abs(after - before) for after in summary.pooled(edit, measure).values]
    return statistics.fmean(moves) if moves else math.inf
