"""A rough estimate of how long a launch will take on the devices at hand."""

import collections
import time

import jax
import jax.numpy as jnp

from biasvec_jax.experiments import jobs
from biasvec_jax.experiments.runner import Launch

# The count leaves out that a word is more than one token, and attention. In training, it also leaves out the teacher's
# forward pass and the optimiser.
_TRAINING_OVERHEAD, _SCORING_OVERHEAD = 2.8, 1.5
_USUAL_TRIALS = 4  # A search for λ takes between two and six.
_SECONDS_TO_COMPILE = 45
_SIZE = 1024


def minutes_left(launch: Launch) -> float:
    """Counts the multiplications of the work that the store lacks, and divides by the rate of one matrix product."""
    work = launch.work()
    words_of = {metric.record.key: metric.cost() for metric in jobs.metrics_of(launch.plan.curves)}
    tried = {subject.key: subject for manifest in launch.store.intact_launches() for subject in manifest.subjects}
    trials_of = collections.Counter(subject.without_lambda.key for subject in tried.values())
    multiplications = 0.0
    for left in work:
        words = _TRAINING_OVERHEAD * sum(fit.cost for fit in left.job.fits) if left.fits else 0
        for curve in left.job.curves:
            trials = max(_USUAL_TRIALS - trials_of[curve.key], 1) if curve.is_searched else bool(left.cells)
            words += _SCORING_OVERHEAD * trials * sum(words_of[key] for key in curve.metric_keys)
        multiplications += words * jobs.multiplications_per_word(left.job.model)
    return (_SECONDS_TO_COMPILE + multiplications / _multiplications_per_second()) / 60


def _multiplications_per_second() -> float:
    matrix, seconds = jnp.ones((_SIZE, _SIZE)), []
    for _ in range(5):
        start = time.perf_counter()
        jnp.matmul(matrix, matrix, precision="highest").block_until_ready()
        seconds.append(time.perf_counter() - start)
    return jax.local_device_count() * _SIZE**3 / min(seconds)
