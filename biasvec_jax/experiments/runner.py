"""Runs a grid: makes the fits and scores the cells that the workdir does not have yet."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from biasvec_jax import errors, tuning
from biasvec_jax.analysis import selection
from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, Failure, some
from biasvec_jax.experiments import edits, fits, jobs, searching
from biasvec_jax.experiments.jobs import Curve, Job
from biasvec_jax.experiments.plan import make_plan, require_same_heads
from biasvec_jax.experiments.scoring import CellScorer, PlannedCell
from biasvec_jax.methods import Fit
from biasvec_jax.models.model import on_devices
from biasvec_jax.results.cells import describe
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.store import Hashes, Store
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Budget, Checkpointing, Choosing, Grid, fields
from biasvec_jax.settings.checks import require_choice
from biasvec_jax.settings.choices import Keep
from biasvec_jax.storage import files, locks, tensors
from biasvec_jax.training import Resume, checkpoints
from biasvec_jax.vectors import Vector, summary
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)

_BYTES_A_TEST = 10_000  # The size in a cell of one test's score, stimuli and bootstrap draws.


def run(
    grid: Grid,
    workdir: files.StrPath,
    *,
    sources: Sources | None = None,
    shard: tuple[int, int] = (0, 1),
    keep_vectors: Keep = "all",
    checkpointing: Checkpointing | None = None,
    choosing: Choosing | None = None,
    budget: Budget | None = None,
) -> int:
    """Runs a grid. Work that the workdir already holds is skipped, so the same call resumes after an interruption.

    Args:
        grid: the models, methods, categories, seeds, λ and metrics.
        workdir: the folder of the store. `results.read_results` and `reports.write_report` read it.
        sources: where the public data sets are.
        shard: (index, count), to do only that part of the grid.
        keep_vectors: which vectors stay on disk once they are scored: `all`, `first_seed` or `none`.
        checkpointing: how often training saves its state.
        choosing: the measure of bias that chooses λ. The store remembers it for later reports.
        budget: the health limits within which `lambdas="auto"` searches.

    Returns:
        The number of cells that failed. `biasvec status` shows the causes.
    """
    options = (checkpointing or Checkpointing(), choosing or Choosing(), budget or Budget())
    return Launch(grid, workdir, sources or Sources(), shard, keep_vectors, *options).run()


class WorkLeft(NamedTuple):
    """What one job still has to do.

    Attributes:
        kept_bytes: the size of the fits that will stay on disk.
        cell_bytes: the size of the cells.
        scratch_bytes: the size of the checkpoints and fits that are on disk only while the job runs.
    """

    job: Job
    fits: int
    training_steps: int
    cells: int
    kept_bytes: int
    cell_bytes: int
    scratch_bytes: int


@dataclasses.dataclass
class Launch:
    """One process's share of a grid. The constructor plans the grid and writes nothing. `run` describes the fields."""

    grid: Grid
    workdir: files.StrPath
    sources: Sources
    shard: tuple[int, int] = (0, 1)
    keep_vectors: Keep = "all"
    checkpointing: Checkpointing = Checkpointing()
    choosing: Choosing = Choosing()
    budget: Budget = Budget()

    def __post_init__(self) -> None:
        require_choice("keep_vectors", self.keep_vectors, Keep)
        devices.local_mesh()  # Raises for an --fsdp that does not fit the devices.
        self.store = Store(self.workdir, tuning.record())
        self.store.check_usable()
        self.plan = make_plan(self.grid, self.sources, Resume(self.store.scratch("glue"), self.checkpointing))
        require_same_heads(self.plan, self.store)
        self.jobs = jobs.shard(self.plan.jobs, *self.shard)
        if (self.plan.combinations or self.grid.searches_for_lambda) and self.keep_vectors != "all":
            raise BiasVecError("Combinations and --lambdas=auto need every vector. Pass --keep_vectors=all.")
        metrics = [metric for manifest in self.plan.manifests for metric in manifest.metrics]
        selection.check(self.choosing, metrics, needs_one=self.grid.searches_for_lambda)
        self._scorer = CellScorer(self.store, on_error=lambda cells, error: self._fail(cells, _failure(error)))
        self._failures = 0
        self.manifests: list[Manifest] = []  # What `run` has asked for, with each λ that its search tried.

    def run(self) -> int:
        """Returns the number of cells that failed."""
        self.check_room()
        self._record(self.plan.manifests)
        self._run_jobs(self.jobs)
        # Every shard runs the combinations whose vectors all exist, so the last shard to finish runs all that remain.
        ready = [job for job in self.plan.combinations if self._has_kept_vectors(job)]
        self._run_jobs(ready)
        waiting = len(self.plan.combinations) - len(ready)
        if waiting:
            log.info("%d combinations still need vectors from other shards, or from cells that failed.", waiting)
        for manifests, curves in searching.rounds(
            self.plan, self.store, self.choosing, self.budget, self.grid.max_lambda
        ):
            self._record(manifests)
            self._run_jobs([Job([curve]) for curve in curves])
        return self._failures

    def _record(self, manifests: Sequence[Manifest]) -> None:
        for manifest in manifests:
            self.manifests.append(dataclasses.replace(manifest, choosing=fields.changed_or_among(self.choosing, ())))
            self.store.add_launch(self.manifests[-1])

    def work(self) -> list[WorkLeft]:
        """Returns the work that is left in each of this shard's jobs, and in each combination."""
        return [self._work_left(job) for job in (*self.jobs, *self.plan.combinations)]

    def disk(self) -> tuple[int, int]:
        """Returns the bytes of disk that this shard still needs at its peak, and the bytes that are free."""
        work = self.work()
        lasting = sum(left.kept_bytes + left.cell_bytes for left in work)
        passing = max((left.scratch_bytes for left in work), default=0)
        return lasting + passing, files.free_bytes(self.store.root)

    def check_room(self) -> None:
        cure = "Make room, or pass --keep_vectors=first_seed or --keep_vectors=none."
        files.check_room(self.store.root, self.disk()[0], cure)

    def _work_left(self, job: Job) -> WorkLeft:
        to_fit = self._missing_fits(job)
        cells = [cell for curve in job.curves for cell in self._scorer.missing(curve)]
        trained_bytes = [fit.size for fit in to_fit]
        if any(cell.metric.fine_tunes for cell in cells):
            trained_bytes.append(tensors.float32_size_of(job.model.params))
        return WorkLeft(
            job,
            fits=len(to_fit),
            training_steps=sum(fit.steps for fit in to_fit),
            cells=len(cells),
            kept_bytes=sum(fit.size for fit in to_fit if self._keeps(job, fit)),
            cell_bytes=_BYTES_A_TEST * sum(len(cell.metric.record.data) for cell in cells),
            scratch_bytes=(checkpoints.COPIES + len(to_fit)) * max(trained_bytes, default=0),
        )

    def _keeps(self, job: Job, fit: Fit) -> bool:
        if fit.kind is not Vector or self.keep_vectors == "all":  # Projections are small.
            return True
        return self.keep_vectors == "first_seed" and job.seed in (None, self.grid.seeds[0])

    def _has_kept_vectors(self, job: Job) -> bool:
        return all(self.store.kept_file(fit.key).exists() for curve in job.curves for fit in curve.fits)

    def _missing_fits(self, job: Job) -> list[Fit]:
        """Returns the fits that are not on disk, and that an unscored cell needs or that should be kept."""
        wanted = {fit.key for curve in job.curves if self._scorer.missing(curve) for fit in curve.fits}
        absent = [fit for fit in job.fits if not fits.is_at_hand(fit, self.store)]
        return [fit for fit in absent if fit.key in wanted or self._keeps(job, fit)]

    def _run_jobs(self, to_run: Sequence[Job]) -> None:
        # Jobs that another process has locked come last. Once the lock is free, the job is done or that process died.
        held_elsewhere = [job for job in to_run if not self._run_job(job, wait=False)]
        for job in held_elsewhere:
            log.info("Waiting for another process to finish %s.", describe(job.model.name, job.category, job.seed))
            self._run_job(job, wait=True)

    def _run_job(self, job: Job, wait: bool) -> bool:
        """Locks the job's fits and runs it. Without `wait`, returns False at once if another process has a lock."""
        names = [fit.key for fit in job.fits] or [job.curves[0].subjects[0].without_lambda.key]
        with contextlib.ExitStack() as held:
            try:
                for name in sorted(names):  # All processes lock in the same order, which prevents deadlock.
                    held.enter_context(locks.holding(self.store.root / "locks" / name, wait))
            except locks.Held:
                return False
            self._complete(job)
        return True

    def _complete(self, job: Job) -> None:
        fit_of = {fit.key: fit for curve in job.curves for fit in curve.fits}
        earlier_failures, earlier_hashes = self._failures, self.store.hashes(list(fit_of))

        @functools.lru_cache(maxsize=jobs.FITS_AT_HAND)
        def obtain(key: str) -> Stored:
            # With --onto, the base model is on the devices only for this call, and the fine-tuned model stays there.
            place = on_devices if job.curves[0].base else self._scorer.on_devices
            return fits.obtain(fit_of[key], place(job.model), self.store, self.checkpointing)

        # Make all fits before scoring, because a fit that differs from its earlier version invalidates its cells.
        broken: dict[str, Failure] = {}
        for fit in self._missing_fits(job):
            try:
                obtain(fit.key)
            except Exception as error:
                broken[fit.key] = _failure(error)
        for curve in job.curves:
            causes = [broken[fit.key] for fit in curve.fits if fit.key in broken]
            if causes:
                self._fail(self._scorer.missing(curve), causes[0])
                continue
            try:
                self._score(curve, obtain, earlier_hashes)
            except Exception as error:
                self._fail(self._scorer.missing(curve), _failure(error))
        if self._failures == earlier_failures:
            for fit in job.fits:
                fits.settle(fit, self.store, self._keeps(job, fit))

    def _score(self, curve: Curve, obtain: Callable[[str], Stored], earlier_hashes: Hashes) -> None:
        first = curve.subjects[0]
        if not (self._scorer.missing(curve) or self._lacks_summary(curve)):
            return
        edit = edits.edit_of(curve.method, first, obtain)
        hashes = self.store.hashes(first.fits)
        if edit.vector is not None and not self.store.vector_summary(first, hashes):
            self.store.add_vector_summary(first, hashes, summary.summarise(tensors.plain(edit.vector)))
        cells = self._scorer.missing(curve)
        if any(earlier_hashes[key] not in (None, found) for key, found in hashes.items()):
            cells += self._outdated(curve, earlier_hashes)
        self._scorer.score(curve, edit, cells)

    def _lacks_summary(self, curve: Curve) -> bool:
        """Whether the summary of the curve's vector is missing, and could be made again without training."""
        first = curve.subjects[0]
        has_vectors = all(fit.kind is Vector and fits.is_at_hand(fit, self.store) for fit in curve.fits)
        return bool(curve.fits) and has_vectors and not self.store.vector_summary(first, self.store.hashes(first.fits))

    def _outdated(self, curve: Curve, earlier_hashes: Hashes) -> list[PlannedCell]:
        """Returns the cells at other values of λ that earlier launches scored with a vector that is now replaced."""
        launched = {subject.lam for launch in self.store.launches() for subject in launch.subjects}
        other_lambdas = sorted(lam for lam in launched - {s.lam for s in curve.subjects} if lam is not None)
        subjects = [dataclasses.replace(curve.subjects[0], lam=lam) for lam in other_lambdas]
        cells = itertools.starmap(PlannedCell, itertools.product(subjects, curve.metrics))
        return [cell for cell in cells if self._scorer.is_done(cell, earlier_hashes)]

    def _fail(self, cells: Sequence[PlannedCell], failure: Failure) -> None:
        """Records why these cells failed, so that the other cells can go on. The next launch tries them again."""
        names = some(dict.fromkeys(cell.metric.name for cell in cells))
        what = f"{cells[0].subject.label} failed under {names}" if cells else "A vector to be kept failed"
        log.error("%s. %s", what, failure.cause)
        for subject, metric in cells:
            self.store.add_failure(subject, metric.record, failure.cause, failure.traceback)
        self._failures += len(cells) or 1


def _failure(error: Exception) -> Failure:
    """Returns the record of an error that fails some cells. A full disk is raised instead, as all others would fail."""
    full = errors.disk_full(error)
    if full:
        raise full
    return Failure.of(error)
