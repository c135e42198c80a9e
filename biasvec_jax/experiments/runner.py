"""Does whatever a grid still lacks."""

import dataclasses
import functools
import logging
import traceback
from collections.abc import Callable, Sequence

import filelock

from biasvec_jax import files, tensors
from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, explain, first_line
from biasvec_jax.experiments import fits
from biasvec_jax.experiments.fits import Fit
from biasvec_jax.experiments.methods import edit_of
from biasvec_jax.experiments.plan import Curve, Unit, make_plan
from biasvec_jax.files import Json
from biasvec_jax.metrics import Metric, Scorer
from biasvec_jax.models import Model
from biasvec_jax.results.cells import Subject, describe
from biasvec_jax.results.store import Hashes, Store
from biasvec_jax.settings import Checkpointing, Grid, Keep, require_choice
from biasvec_jax.training import Resume, checkpoints
from biasvec_jax.vectors import Vector, summary
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)

_CELL_BYTES = 50_000

Todo = list[tuple[Subject, list[Metric]]]


def run(
    grid: Grid,
    workdir: files.StrPath,
    *,
    sources: Sources | None = None,
    shard: tuple[int, int] = (0, 1),
    keep_vectors: Keep = "all",
    checkpointing: Checkpointing | None = None,
) -> int:
    """Fills `workdir` with shard `index` of `count` of the grid, and returns the number of cells that failed."""
    return Launch(grid, workdir, sources or Sources(), shard, keep_vectors, checkpointing or Checkpointing()).run()


@dataclasses.dataclass
class Launch:
    grid: Grid
    workdir: files.StrPath
    sources: Sources
    shard: tuple[int, int] = (0, 1)
    keep_vectors: Keep = "all"
    checkpointing: Checkpointing = Checkpointing()

    def __post_init__(self) -> None:
        require_choice("keep_vectors", self.keep_vectors, Keep)
        self.store = Store(self.workdir)
        self.store.check_usable()
        self.plan = make_plan(self.grid, self.sources, Resume(self.store.scratch("glue"), self.checkpointing))
        self.units = self.plan.shard(*self.shard)
        if self.plan.combinations and self.keep_vectors != "all":
            raise BiasVecError("Combinations need every vector. Pass --keep_vectors=all.")
        self._scorers: dict[tuple[str, str], Scorer] = {}
        self._failures = 0

    def run(self) -> int:
        self.check_room()
        self.store.add_launch(self.plan.manifest())
        self._run_units(self.units)
        # Every shard takes the combinations whose vectors are all there, so the last one to end does the rest.
        later = self.plan.combinations
        ready = [unit for unit in later if all(self.store.kept_file(fit.key).exists() for fit in unit.fits)]
        self._run_units(ready)
        if len(ready) < len(later):
            log.info("%d combinations wait for other shards, or for failed cells.", len(later) - len(ready))
        return self._failures

    def work(self) -> list[Json]:
        """What is left to do in each unit of this shard."""
        rows = []
        for unit in (*self.units, *self.plan.combinations):
            missing = self._missing_fits(unit)
            rows.append(
                {
                    "model": unit.model.name,
                    "category": unit.category,
                    "seed": unit.seed,
                    "fits": len(missing),
                    "training_steps": sum(fit.steps for fit in missing),
                    "cells": sum(len(metrics) for curve in unit.curves for _, metrics in self._todo(curve)),
                    "kept_bytes": sum(fit.size for fit in missing if self._keeps(unit, fit)),
                }
            )
        return rows

    def disk(self) -> tuple[int, int]:
        """The bytes that this shard still needs at its peak, and the bytes that are free."""
        work = self.work()
        in_use = [
            (checkpoints.COPIES + row["fits"]) * tensors.size_of(unit.model.params)
            for unit, row in zip((*self.units, *self.plan.combinations), work, strict=True)
            if row["fits"] or (row["cells"] and "glue" in self.grid.scoring.metrics)
        ]
        needed = sum(row["kept_bytes"] + row["cells"] * _CELL_BYTES for row in work) + max(in_use, default=0)
        return needed, files.free_bytes(self.store.root)

    def check_room(self) -> None:
        cure = "Make room, or pass --keep_vectors=first_seed or --keep_vectors=none."
        files.check_room(self.store.root, self.disk()[0], cure)

    def _keeps(self, unit: Unit, fit: Fit) -> bool:
        if fit.kind is not Vector or self.keep_vectors == "all":  # Projections are small.
            return True
        return self.keep_vectors == "first_seed" and unit.seed in (None, self.grid.seeds[0])

    def _todo(self, curve: Curve) -> Todo:
        return self._cells(curve.subjects, self.store.hashes(curve.subjects[0].fits), done=False)

    def _cells(self, subjects: Sequence[Subject], hashes: Hashes, done: bool) -> Todo:
        def metrics_of(subject: Subject) -> list[Metric]:
            states = [(metric, self.store.cell(subject, metric.record, hashes).state) for metric in self.plan.metrics]
            return [metric for metric, state in states if (state == "done") == done]

        return [(subject, metrics) for subject in subjects if (metrics := metrics_of(subject))]

    def _missing_fits(self, unit: Unit) -> list[Fit]:
        wanted = {fit.key for curve in unit.curves if self._todo(curve) for fit in curve.fits}
        absent = [fit for fit in unit.fits if not unit.borrows and not fits.is_at_hand(fit, self.store)]
        return [fit for fit in absent if fit.key in wanted or self._keeps(unit, fit)]

    def _run_units(self, units: Sequence[Unit]) -> None:
        # What another process holds is left for last. By then it is done, or that process has died.
        for unit in [unit for unit in units if not self._run_unit(unit, wait=False)]:
            log.info("Waiting for another process to finish %s.", describe(unit.model.name, unit.category, unit.seed))
            self._run_unit(unit, wait=True)

    def _run_unit(self, unit: Unit, wait: bool) -> bool:
        name = files.digest([unit.model.identity, unit.category, unit.seed])
        try:
            with filelock.FileLock(self.store.root / "locks" / name, blocking=wait):
                self._complete(unit)
        except filelock.Timeout:
            return False
        return True

    def _complete(self, unit: Unit) -> None:
        failures, before = self._failures, self.store.hashes(tuple(fit.key for fit in unit.fits))
        by_key = {fit.key: fit for fit in unit.fits}
        obtain = functools.lru_cache(2)(lambda key: fits.obtain(by_key[key], self.store, self.checkpointing))
        # All fits come first: one that comes out differently than before changes what is left to score.
        broken: dict[str, Exception] = {}
        for fit in self._missing_fits(unit):
            try:
                obtain(fit.key)
            except Exception as error:
                broken[fit.key] = error
        for curve in unit.curves:
            try:
                for key in broken.keys() & set(curve.subjects[0].fits):
                    raise broken[key]
                self._score(unit.model, curve, obtain, before)
            except Exception as error:
                self._fail(self._todo(curve), error)
        if self._failures == failures:
            for fit in unit.fits:
                fits.settle(fit, self.store, self._keeps(unit, fit))

    def _score(self, model: Model, curve: Curve, obtain: Callable[[str], Stored], before: Hashes) -> None:
        first = curve.subjects[0]
        has_vectors = {fit.kind is Vector and fits.is_at_hand(fit, self.store) for fit in curve.fits} == {True}
        lacks_outline = has_vectors and not self.store.outline(first, self.store.hashes(first.fits))
        if not (lacks_outline or self._todo(curve)):
            return
        edit = edit_of(first, map(obtain, first.fits))
        hashes = self.store.hashes(first.fits)
        if edit.vector is not None and not self.store.outline(first, hashes):
            self.store.add_outline(first, hashes, summary.summarise(edit.vector))
        todo = self._todo(curve)
        if any(before[key] not in (None, found) for key, found in hashes.items()):
            todo += self._outdated(curve, before)
        for subject, metrics in todo:
            log.info("Scoring %s: %s", model.name, _name(subject))
            weights = edit.weights(model, subject.lam)
            for metric in metrics:
                try:
                    scores = self._scorer(model, metric)(weights, edit.projection)
                    self.store.add_scores(subject, metric.record, hashes, scores)
                except Exception as error:
                    self._fail([(subject, [metric])], error)

    def _outdated(self, curve: Curve, before: Hashes) -> Todo:
        """The other values of λ at which earlier launches scored this curve, with a vector that is gone."""
        first, own = curve.subjects[0], {subject.lam for subject in curve.subjects}
        lambdas = {subject["lam"] for launch in self.store.launches() for subject in launch["subjects"]}
        others = [dataclasses.replace(first, lam=lam) for lam in sorted(lambdas - own - {None})]
        return self._cells(others, before, done=True)

    def _scorer(self, model: Model, metric: Metric) -> Scorer:
        if (key := (model.identity, metric.record["key"])) not in self._scorers:
            self._scorers[key] = metric.scorer(model)
        return self._scorers[key]

    def _fail(self, todo: Sequence[tuple[Subject, list[Metric]]], error: Exception) -> None:
        """Records the cause, so that the other cells go on. The next launch tries again."""
        cause = explain(error) or f"{type(error).__name__}: {first_line(error)}"
        log.error("%s failed. %s", _name(todo[0][0]) if todo else "A vector to be kept", cause)
        for subject, metrics in todo:
            for metric in metrics:
                self.store.add_failure(subject, metric.record, cause, "".join(traceback.format_exception(error)))
        self._failures += sum(len(metrics) for _, metrics in todo) or 1


def _name(subject: Subject) -> str:
    return describe(subject.method, subject.category, subject.seed, subject.lam)
