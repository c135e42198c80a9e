"""How a grid's work is grouped, and shared out among shards."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from biasvec_jax.errors import BiasVecError
from biasvec_jax.methods import Fit, Method
from biasvec_jax.metrics import Metric
from biasvec_jax.metrics.base import key_of
from biasvec_jax.models import Model
from biasvec_jax.results.cells import BASE, MADE_ON, Subject

FITS_AT_HAND = 2  # Of a job, on the devices. No method needs more at once, and each takes a model's memory.


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One edit at each λ, under some metrics. A method with no λ has a curve of one subject.

    Attributes:
        model: the one that is scored.
        base: the one that the edit is made on, where `model` is a descendant of that.
    """

    model: Model
    method: Method
    subjects: Sequence[Subject]
    fits: Sequence[Fit]
    metrics: Sequence[Metric]
    base: Model | None = None

    @property
    def is_combination(self) -> bool:
        """Its fits then belong to other curves."""
        return self.subjects[0].combination is not None

    def onto(self, descendant: Model) -> "Curve":
        """The same edit, scored on a descendant of its base. The base's own curve becomes the descendant's."""
        is_edit = self.subjects[0].method != BASE
        made_on = {MADE_ON: self.model.identity} if is_edit else {}
        subjects = [
            dataclasses.replace(subject, model=descendant.identity, settings=subject.settings | made_on)
            for subject in self.subjects
        ]
        return dataclasses.replace(self, model=descendant, subjects=subjects, base=self.model if is_edit else None)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Curves that share fits, so that one process does them all. They have one model, category and seed."""

    curves: Sequence[Curve]

    @property
    def model(self) -> Model:
        """The one that its fits are made on."""
        return self.curves[0].base or self.curves[0].model

    @property
    def category(self) -> str | None:
        return self.curves[0].subjects[0].category

    @property
    def seed(self) -> int | None:
        return self.curves[0].subjects[0].seed

    @property
    def fits(self) -> list[Fit]:
        """Those that it has to make. A combination has none."""
        return list({fit.key: fit for curve in self.curves if not curve.is_combination for fit in curve.fits}.values())


def merged(curves: Iterable[Curve]) -> list[Curve]:
    """Each curve once, with the metrics of all its copies. Two points of a sweep can have curves in common."""
    distinct: dict[str, Curve] = {}
    for curve in curves:
        earlier = distinct.get(curve.subjects[0].key, curve)
        metrics = {key_of(metric): metric for metric in (*earlier.metrics, *curve.metrics)}
        distinct[curve.subjects[0].key] = dataclasses.replace(earlier, metrics=list(metrics.values()))
    return list(distinct.values())


def rectangles(curves: Sequence[Curve]) -> list[tuple[list[Subject], list[Metric]]]:
    """The cells of these curves, as a few lists of subjects that each get all of a list of metrics."""
    metrics = {key_of(metric): metric for curve in curves for metric in curve.metrics}
    by_curves: dict[tuple[Curve, ...], list[Metric]] = {}
    for key, metric in metrics.items():
        by_curves.setdefault(tuple(curve for curve in curves if key in map(key_of, curve.metrics)), []).append(metric)
    return [([subject for curve in some for subject in curve.subjects], own) for some, own in by_curves.items()]


def sharing_fits(curves: Sequence[Curve]) -> list[Job]:
    """Groups curves into as many jobs as there can be with no fit in two of them. The order is kept."""
    members: dict[int, list[int]] = {}  # By the job's first curve.
    job_of_fit: dict[str, int] = {}
    for at, curve in enumerate(curves):
        touched = {job_of_fit[fit.key] for fit in curve.fits if fit.key in job_of_fit}
        joined = sorted([at, *(member for job in touched for member in members.pop(job))])
        members[joined[0]] = joined
        job_of_fit |= {fit.key: joined[0] for member in joined for fit in curves[member].fits}
    return [Job([curves[at] for at in members[first]]) for first in sorted(members)]


def shard(jobs: Sequence[Job], index: int, count: int) -> list[Job]:
    """A fixed part of the whole grid, whatever is done: the costliest job goes to the lightest shard, and so on."""
    if not 0 <= index < count:
        raise BiasVecError(f"There is no shard {index} of {count}: they count from 0.")
    job_costs, loads, mine = costs(jobs), [0] * count, []
    for at in sorted(range(len(jobs)), key=lambda at: -job_costs[at]):
        lightest = loads.index(min(loads))
        loads[lightest] += job_costs[at]
        if lightest == index:
            mine.append(at)
    return [jobs[at] for at in sorted(mine)]


def costs(jobs: Sequence[Job]) -> list[int]:
    """Roughly each job's multiplications."""
    metrics = {key_of(metric): metric for job in jobs for curve in job.curves for metric in curve.metrics}
    words_of = functools.cache(lambda key: metrics[key].cost())

    def cost(job: Job) -> int:
        config = job.model.config
        per_word = len(config.blocks) * config.hidden_size * (4 * config.hidden_size + 2 * config.mlp_size)
        words = sum(fit.cost for fit in job.fits)
        for curve in job.curves:
            words += len(curve.subjects) * sum(words_of(key_of(metric)) for metric in curve.metrics)
        return per_word * words

    return list(map(cost, jobs))
