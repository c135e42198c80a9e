"""Warnings about a study's scores, which both the report and the model card show."""

from collections.abc import Iterator
from statistics import fmean

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.errors import some
from biasvec_jax.results.cells import BASE

LIMITS = (
    "The tests are in English and reflect stereotypes of the United States. A low score shows that these tests "
    "find little, not that a model is fair; scores also fall when a model is damaged."
)
_DEMO = "The demo corpus and tests are small and model-written. They are not StereoSet or SEAT."


def about_the_data(summary: Summary) -> list[str]:
    is_demo = any(measure.test.startswith("demo-") for measure in summary.effect_sizes)
    return [*[_DEMO] * is_demo, *summary.study.notices]


def about_precision(summary: Summary) -> Iterator[str]:
    """Yields a warning for each model with edits whose effect is too small to detect at the scoring precision.

    The rounding error and an edit's effect are both measured as the mean absolute change of the effect size d. The
    error affects both the base model's d and the edited model's, so an effect of up to twice the error may be only
    rounding.
    """
    for metric in summary.study.metrics:
        if not (precision := metric.settings.get("scoring_precision")):
            continue
        tests = {(metric.name, test, summary.study.score_variant(metric, test)) for test in metric.data}
        measures = [m for m in summary.effect_sizes if (m.metric, m.test, m.variant) in tests]
        for model in summary.models:
            base = Condition(model)
            errors = [one.mean for m in measures if (one := summary.pooled(base, m, "precision_error")).count]
            hidden = []
            for edit in summary.conditions_of(model):
                moves = [
                    abs(score.value - summary.pooled(base, measure).mean)
                    for subject in summary.conditions[edit]
                    for measure in measures
                    for score in summary.scores(subject, measure).values()
                    if score.value is not None and edit.method != BASE and edit.lam != 0
                ]
                hidden += [edit.label] if errors and moves and fmean(moves) <= 2 * fmean(errors) else []
            if hidden:
                yield (
                    f"Scoring in {precision} moves an effect size of {model} by {fmean(errors):.2g} on average, which "
                    f"can account for the whole effect of {some(hidden)}. Use --scoring_precision=float32 for such "
                    "edits."
                )
