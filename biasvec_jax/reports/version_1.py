"""Stores of version 1 hold neither descriptions nor bootstraps. Their metrics were all built in, so ours are asked.

That brings in JAX, and costs such a report a second or two.
"""

from collections.abc import Sequence

from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Bootstrap, Score
from biasvec_jax.results.statistics import Statistic

_METRICS = ("collapse", "seat", "crows", "stereoset", "perplexity", "glue")


def statistics(metric: MetricRecord) -> Sequence[Statistic]:
    """Those of a metric whose record does not describe them."""
    if metric.name not in _METRICS:
        return ()
    from biasvec_jax.metrics import METRICS

    return METRICS[metric.name].statistics


def bootstrap(metric: MetricRecord, score: Score) -> Bootstrap | None:
    """That of a score which has only its stimuli."""
    if metric.name not in _METRICS or metric.replicate or not score.stimuli:
        return None
    from biasvec_jax.metrics.base import with_bootstrap

    return with_bootstrap(score, statistics(metric), metric.units).bootstrap
