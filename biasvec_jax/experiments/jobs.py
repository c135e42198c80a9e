"""Groups a grid's work into curves and jobs, and divides the jobs among shards."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence

from biasvec_jax.errors import BiasVecError
from biasvec_jax.methods import Fit, Method
from biasvec_jax.metrics import Metric
from biasvec_jax.metrics.base import distinct
from biasvec_jax.models import Model
from biasvec_jax.results.cells import BASE, MADE_ON, Subject

# How many of a job's fits stay on the devices. No method needs more at once, and each is as large as a model.
FITS_AT_HAND = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One edit at each value of λ, with the metrics to score it by. A method with no λ has a single subject.

    Attributes:
        model: the model that is scored.
        subjects: the edited model at each λ, as the store identifies it.
        base: if `model` is a fine-tuned model, the base model that the edit is made on.
        is_searched: whether a search for λ will add further subjects.
    """

    model: Model
    method: Method
    subjects: Sequence[Subject]
    fits: Sequence[Fit]
    metrics: Sequence[Metric]
    base: Model | None = None
    is_searched: bool = False

    @property
    def key(self) -> str:
        return self.subjects[0].without_lambda.key

    @property
    def is_base(self) -> bool:
        """Whether the curve scores the unedited model."""
        return self.subjects[0].method == BASE

    @property
    def is_combination(self) -> bool:
        """Whether the edit combines several seeds or categories. Its fits are then made for other curves."""
        return self.subjects[0].combination is not None

    @functools.cached_property
    def metric_keys(self) -> set[str]:
        return {metric.record.key for metric in self.metrics}

    def at(self, lambdas: Iterable[float]) -> "Curve":
        """Returns the same edit at other values of λ."""
        return dataclasses.replace(self, subjects=[dataclasses.replace(self.subjects[0], lam=lam) for lam in lambdas])

    def onto(self, fine_tuned: Model) -> "Curve":
        """Returns the curve that scores the same edit, or no edit, on a model that was fine-tuned from the base."""
        made_on = {} if self.is_base else {MADE_ON: self.model.identity}
        subjects = [
            dataclasses.replace(subject, model=fine_tuned.identity, settings=subject.settings | made_on)
            for subject in self.subjects
        ]
        return dataclasses.replace(self, model=fine_tuned, subjects=subjects, base=None if self.is_base else self.model)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Curves that share fits, and so are run by the same process. They have the same model, category and seed."""

    curves: Sequence[Curve]

    @property
    def model(self) -> Model:
        """The model that the job's fits are made on."""
        return self.curves[0].base or self.curves[0].model

    @property
    def category(self) -> str | None:
        return self.curves[0].subjects[0].category

    @property
    def seed(self) -> int | None:
        return self.curves[0].subjects[0].seed

    @property
    def fits(self) -> list[Fit]:
        """The fits that the job has to make. A combination makes none."""
        return list({fit.key: fit for curve in self.curves if not curve.is_combination for fit in curve.fits}.values())


def metrics_of(curves: Iterable[Curve]) -> list[Metric]:
    """Returns every metric that any of the curves has, once."""
    return distinct(metric for curve in curves for metric in curve.metrics)


def merged(curves: Iterable[Curve]) -> list[Curve]:
    """Returns each curve once, with the metrics of all its copies. Two points of a sweep can share a curve."""
    copies = collections.defaultdict(list)
    for curve in curves:
        copies[curve.subjects[0].key].append(curve)
    return [dataclasses.replace(same[0], metrics=metrics_of(same)) for same in copies.values()]


def rectangles(curves: Sequence[Curve]) -> list[tuple[list[Subject], list[Metric]]]:
    """Describes the curves' cells as a few pairs (subjects, metrics), in which every subject gets every metric."""
    by_curves = collections.defaultdict(list)
    for metric in metrics_of(curves):
        by_curves[tuple(curve for curve in curves if metric.record.key in curve.metric_keys)].append(metric)
    return [([subject for curve in some for subject in curve.subjects], own) for some, own in by_curves.items()]


def sharing_fits(curves: Sequence[Curve]) -> list[Job]:
    """Groups the curves into the smallest jobs such that no two jobs share a fit. The order is kept."""
    members: dict[int, list[int]] = {}  # The indices of each job's curves, keyed by the first of them.
    job_of_fit: dict[str, int] = {}
    for at, curve in enumerate(curves):
        touched = {job_of_fit[fit.key] for fit in curve.fits if fit.key in job_of_fit}
        joined = sorted([at, *(member for job in touched for member in members.pop(job))])
        members[joined[0]] = joined
        job_of_fit |= {fit.key: joined[0] for member in joined for fit in curves[member].fits}
    return [Job([curves[at] for at in members[first]]) for first in sorted(members)]


def shard(jobs: Sequence[Job], index: int, count: int) -> list[Job]:
    """Returns the jobs of shard `index` out of `count`. The split does not depend on which jobs are already done.

    Jobs are assigned in order of decreasing cost, each to the shard that has the least work so far.
    """
    if not 0 <= index < count:
        raise BiasVecError(f"There is no shard {index} of {count}: shards are numbered from 0.")
    job_costs, loads, mine = costs(jobs), [0] * count, []
    for at in sorted(range(len(jobs)), key=lambda at: -job_costs[at]):
        lightest = loads.index(min(loads))
        loads[lightest] += job_costs[at]
        if lightest == index:
            mine.append(at)
    return [jobs[at] for at in sorted(mine)]


def costs(jobs: Sequence[Job]) -> list[int]:
    """Estimates the number of multiplications in each job."""
    metrics = metrics_of(curve for job in jobs for curve in job.curves)
    words_of = {metric.record.key: metric.cost() for metric in metrics}

    def cost(job: Job) -> int:
        words = sum(fit.cost for fit in job.fits)
        for curve in job.curves:
            words += len(curve.subjects) * sum(words_of[key] for key in curve.metric_keys)
        return multiplications_per_word(job.model) * words

    return list(map(cost, jobs))


def multiplications_per_word(model: Model) -> int:
    config = model.config
    return len(config.blocks) * config.hidden_size * (4 * config.hidden_size + 2 * config.mlp_size)
