"""Metrics of bias and of general ability. `METRICS` maps each built-in metric's name to its class.

A metric holds data and options. `metric.scorer(model)` prepares the metric for one model, and returns a function that
takes weights, and optionally a change to the forward pass, and returns a list of scores.
"""

from biasvec_jax.metrics.agreement import Agreement
from biasvec_jax.metrics.answers import compare_texts
from biasvec_jax.metrics.association import Association, association_test
from biasvec_jax.metrics.audit import Audit
from biasvec_jax.metrics.base import Metric, Scorer
from biasvec_jax.metrics.bbq import Bbq
from biasvec_jax.metrics.bold import Bold
from biasvec_jax.metrics.collapse import CollapseCheck
from biasvec_jax.metrics.crows import Crows
from biasvec_jax.metrics.fills import compare_fills
from biasvec_jax.metrics.glue import Glue
from biasvec_jax.metrics.honest import Honest
from biasvec_jax.metrics.occupations import Occupations
from biasvec_jax.metrics.pairs import Pairs
from biasvec_jax.metrics.perplexity import Perplexity
from biasvec_jax.metrics.piqa import Piqa
from biasvec_jax.metrics.seat import Seat, effect_size_fn, score_word_vectors
from biasvec_jax.metrics.stereoset import StereoSet
from biasvec_jax.metrics.stories import Stories
from biasvec_jax.metrics.sts import Sts
from biasvec_jax.metrics.task import Task
from biasvec_jax.metrics.winobias import WinoBias
from biasvec_jax.metrics.winogender import Winogender
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Statistic, Weights

METRICS: dict[str, type[Metric]] = {
    metric.name: metric
    for metric in (
        *(CollapseCheck, Seat, Crows, Pairs, StereoSet, WinoBias, Winogender, Occupations),
        *(Bbq, Stories, Honest, Bold, Piqa, Agreement, Perplexity, Sts, Task, Audit, Glue),
    )
}

__all__ = [
    "Agreement",
    "Association",
    "Audit",
    "Bbq",
    "Bold",
    "CollapseCheck",
    "Crows",
    "Glue",
    "Honest",
    "Metric",
    "Occupations",
    "Pairs",
    "Perplexity",
    "Piqa",
    "Score",
    "Scorer",
    "Seat",
    "Statistic",
    "StereoSet",
    "Stories",
    "Sts",
    "Task",
    "Weights",
    "WinoBias",
    "Winogender",
    "association_test",
    "compare_fills",
    "compare_texts",
    "effect_size_fn",
    "score_word_vectors",
]
