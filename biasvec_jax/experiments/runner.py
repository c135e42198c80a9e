"""Does whatever a grid still lacks."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import filelock

from biasvec_jax import devices, files, tensors, tuning
from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, Failure
from biasvec_jax.experiments import fits
from biasvec_jax.experiments.fits import Fit
from biasvec_jax.experiments.methods import Edit, edit_of
from biasvec_jax.experiments.plan import Curve, Unit, make_plan
from biasvec_jax.experiments.resident import Resident
from biasvec_jax.files import Json
from biasvec_jax.metrics import Metric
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
        self.store = Store(self.workdir, tuning.record())
        self.store.check_usable()
        self.plan = make_plan(self.grid, self.sources, Resume(self.store.scratch("glue"), self.checkpointing))
        self.units = self.plan.shard(*self.shard)
        if self.plan.combinations and self.keep_vectors != "all":
            raise BiasVecError("Combinations need every vector. Pass --keep_vectors=all.")
        self._resident = Resident()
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
        obtain = functools.lru_cache(2)(lambda key: self._obtain(by_key[key], unit.model))
        # All fits come first: one that comes out differently than before changes what is left to score.
        broken: dict[str, Failure] = {}
        for fit in self._missing_fits(unit):
            try:
                obtain(fit.key)
            except Exception as error:
                broken[fit.key] = Failure.of(error)
        for curve in unit.curves:
            if causes := [broken[fit.key] for fit in curve.fits if fit.key in broken]:
                self._fail(self._todo(curve), causes[0])
                continue
            try:
                self._score(unit.model, curve, obtain, before)
            except Exception as error:
                self._fail(self._todo(curve), Failure.of(error))
        if self._failures == failures:
            for fit in unit.fits:
                fits.settle(fit, self.store, self._keeps(unit, fit))

    def _obtain(self, fit: Fit, model: Model) -> Stored:
        return fits.obtain(fit, self._resident.model(model), self.store, self.checkpointing)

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
        self._sweep(model, Edit(*devices.place((edit.vector, edit.projection), devices.local_mesh())), todo, hashes)

    def _sweep(self, model: Model, edit: Edit, todo: Todo, hashes: Hashes) -> None:
        """Measures each subject in turn. A scorer concludes once it has its fill of them, or at the end."""
        measured: dict[str, dict[Subject, Any]] = collections.defaultdict(dict)  # By the metric's key.

        def conclude(metric: Metric) -> None:
            cells = measured[metric.record["key"]]
            try:
                found = self._resident.scorer(model, metric).conclude(list(cells.values()))
                for subject, scores in zip(list(cells), found, strict=True):
                    self.store.add_scores(subject, metric.record, hashes, scores)
                    del cells[subject]
            except Exception as error:
                self._fail([(subject, [metric]) for subject in cells], Failure.of(error))
                cells.clear()

        try:
            for subject, metrics in todo:
                log.info("Scoring %s: %s", model.name, _name(subject))
                weights = edit.weights(self._resident.model(model), subject.lam)
                for metric in metrics:
                    try:
                        scorer = self._resident.scorer(model, metric)
                        measurement = scorer.measure(weights, edit.projection)
                    except Exception as error:
                        self._fail([(subject, [metric])], Failure.of(error))
                        continue
                    measured[metric.record["key"]][subject] = measurement
                    if len(measured[metric.record["key"]]) == scorer.at_once:
                        conclude(metric)
                del weights  # Or the next λ's would be made beside them.
        finally:  # A stop signal loses nothing that has been measured.
            for metric in self.plan.metrics:
                if measured[metric.record["key"]]:
                    conclude(metric)

    def _outdated(self, curve: Curve, before: Hashes) -> Todo:
        """The other values of λ at which earlier launches scored this curve, with a vector that is gone."""
        first, own = curve.subjects[0], {subject.lam for subject in curve.subjects}
        lambdas = {subject["lam"] for launch in self.store.launches() for subject in launch["subjects"]}
        others = [dataclasses.replace(first, lam=lam) for lam in sorted(lambdas - own - {None})]
        return self._cells(others, before, done=True)

    def _fail(self, todo: Todo, failure: Failure) -> None:
        """Records the cause, so that the other cells go on. The next launch tries again."""
        log.error("%s failed. %s", _name(todo[0][0]) if todo else "A vector to be kept", failure.cause)
        for subject, metrics in todo:
            for metric in metrics:
                self.store.add_failure(subject, metric.record, failure.cause, failure.traceback)
        self._failures += sum(len(metrics) for _, metrics in todo) or 1


def _name(subject: Subject) -> str:
    return describe(subject.method, subject.category, subject.seed, subject.lam)
