"""Run a grid of models, methods, categories, seeds and λ, and write its report.

Run it again to do only what is missing or has failed.
"""

import dataclasses
import logging
import re
from typing import TYPE_CHECKING, Annotated, Any

from biasvec_jax.cli import common, report
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Budget, Checkpointing, Choosing, Execution, Grid
from biasvec_jax.settings.choices import Gpu, Keep

if TYPE_CHECKING:
    from biasvec_jax.experiments.runner import Launch

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridFlags:
    """The flags that a grid's flagfile may hold."""

    grid: Grid = Grid()
    keep_vectors: Annotated[Keep, "Which vectors to keep after scoring. A new λ or an export needs the vector."] = "all"
    checkpointing: Checkpointing = Checkpointing()
    budget: Budget = Budget()
    choosing: Choosing = Choosing()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    format: common.Format = "table"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(GridFlags):
    workdir: common.Workdir
    shard: Annotated[str, "I/N runs part I of N, counting from 0. After all parts, run `biasvec report`."] = "0/1"
    dry_run: Annotated[bool, "Only list the remaining work, with the disk space and memory that it needs."] = False
    gpu: common.DryRunGpu = None
    report_only: Annotated[bool, "Only write the report, using this grid's budget and --choose flags."] = False
    saved: common.Predictions = common.Predictions()

    def __post_init__(self) -> None:
        common.require_dry_run_for(self.gpu, self.dry_run)
        if not re.fullmatch(r"\d+/\d+", self.shard):
            raise BiasVecError(f"--shard={self.shard} must have the form I/N, as 0/4.")
        if self.saved.predictions and (self.report_only or not self.shard.endswith("/1")):
            raise BiasVecError(
                "--predictions needs the whole grid. Once all shards have ended, run it with no --shard."
            )


def run(options: Options) -> None:
    reporting = report.Options(
        workdir=options.workdir, budget=options.budget, choosing=options.choosing, format=options.format
    )
    if options.report_only:
        report.run(reporting)
        return

    from biasvec_jax import data
    from biasvec_jax.experiments import memory
    from biasvec_jax.experiments.runner import Launch
    from biasvec_jax.results.study import Study

    options.saved.check(options.grid.scoring)
    if options.dry_run:
        memory.start_for(options.gpu)
    common.start_jax()
    index, count = map(int, options.shard.split("/"))
    sources = data.Sources(options.data_dir)
    launch = Launch(
        options.grid,
        options.workdir,
        sources,
        (index, count),
        options.keep_vectors,
        options.checkpointing,
        options.choosing,
        options.budget,
    )
    if options.dry_run:
        _print_work(launch, options.gpu, options.format)
        launch.check_room()
        return
    failures = launch.run()
    if options.saved.predictions:
        metrics = [metric for job in launch.jobs for curve in job.curves for metric in curve.metrics]
        options.saved.write(Study.load(options.workdir, options.budget), metrics)
    if count == 1:
        report.run(reporting)
    else:
        log.info("Shard %s has ended. `biasvec report` reports on all shards.", options.shard)
    if failures:
        raise BiasVecError(
            f"{failures} cells failed. `biasvec status` gives the causes, and the next launch tries again."
        )


def _print_work(launch: "Launch", gpu: Gpu | None, form: str) -> None:
    from biasvec_jax.analysis import search
    from biasvec_jax.experiments import memory
    from biasvec_jax.results import formats

    work = launch.work()
    with memory.compiling_for(gpu):
        needs = memory.of_jobs([left.job for left in work if left.fits or left.cells])
    estimates = {model: memory.columns(need, gpu) for model, need in needs.items()}
    no_estimate = dict.fromkeys(next(iter(estimates.values()), ["estimated_gb_per_device"]))
    counted = ("fits", "training_steps", "cells", "kept_bytes")
    by_place: dict[tuple[object, ...], dict[str, Any]] = {}
    for left in work:
        place = {"model": left.job.model.name, "category": left.job.category, "seed": left.job.seed}
        row = by_place.setdefault(tuple(place.values()), place | dict.fromkeys(counted, 0))
        for column in counted:
            row[column] += getattr(left, column)
        row |= estimates.get(left.job.model.identity, no_estimate)
    rows, (needed, free) = list(by_place.values()), launch.disk()
    fits, steps, cells = (sum(row[column] for row in rows) for column in ("fits", "training_steps", "cells"))
    total = (
        f"{fits:,} vectors or projections to fit, in {steps:,} training steps, and {cells:,} cells to score. "
        f"That needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB is free."
    )
    if launch.grid.searches_for_lambda:
        total += f" The cells are those of the first λ, and the search tries up to {search.MOST_TRIALS}."
    advice = {f" For {row['model']}: {row['advice']}": None for row in rows if row.get("advice")}
    shown = [{column: value for column, value in row.items() if column != "advice"} for row in rows]
    table = formats.of_rows("Work left", shown, total + "".join(advice), labels=2)
    common.print_rows(rows, form, lambda: formats.as_text(table))
