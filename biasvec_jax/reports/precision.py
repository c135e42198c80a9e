"""Finds the edits that are too small to be seen at the precision at which they were scored."""

import statistics
from collections.abc import Iterator

from biasvec_jax.errors import some
from biasvec_jax.reports.summary import Arm, Summary
from biasvec_jax.results.cells import BASE


def warnings(summary: Summary) -> Iterator[str]:
    """A sentence for each model and launched list of tests with such edits.

    The error and an edit's effect are both mean absolute changes of d. The base's d and the edit's each carry the
    error, so an effect of up to twice its size may be nothing else.
    """
    for metric in summary.study.metrics:
        if metric["name"] != "seat" or not (precision := metric["settings"].get("scoring_precision")):
            continue
        tests = {(test, summary.study.score_variant(metric, test)) for test in metric["data"]}
        measures = [m for m in summary.planned("seat", "seat") if (m.test, m.variant) in tests]
        for model in summary.models:
            errors = [error for m in measures for error in summary.stat(Arm(model), m, "precision_error").values]
            if not errors:
                continue
            error, base = statistics.fmean(errors), {m: summary.stat(Arm(model), m).values for m in measures}
            hidden = []
            for arm in summary.arms_of(model):
                moves = [abs(d - before) for m in measures for d in summary.stat(arm, m).values for before in base[m]]
                if arm.method != BASE and arm.lam != 0 and moves and statistics.fmean(moves) <= 2 * error:
                    hidden.append(arm.label)
            if hidden:
                yield (
                    f"Scoring in {precision} moves an effect size of {model} by {error:.2g} on average, which can "
                    f"account for the whole effect of {some(hidden)}. Use --scoring_precision=float32 for such edits."
                )
