"""Fine-tune a model on GLUE or your own labelled file, before and after subtracting λ times a vector.

After an interruption, the same command keeps the finished runs and resumes the unfinished one.
"""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.settings import Budget, Checkpointing, Execution, FineTuning, Grid, Scoring, Setting
from biasvec_jax.storage import files


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: common.ModelName
    edits: common.Edits = common.Edits()
    glue: Annotated[FineTuning, Setting(prefix="glue_")] = FineTuning()
    checkpointing: Checkpointing = Checkpointing()
    checkpoint_dir: Annotated[str | None, "Where to keep unfinished work. By default, the per-user cache."] = None
    budget: Budget = Budget()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import data, experiments, training
    from biasvec_jax.reports.report import Report

    folder = options.checkpoint_dir or files.cache_dir() / "checkpoints"
    grid = Grid(scoring=Scoring(metrics=("glue",), collapse_check=options.edits != common.Edits()), glue=options.glue)
    scoring = common.loaded_scoring(grid, options.data_dir, training.Resume(folder, options.checkpointing))
    common.start_jax()
    edits, sources = options.edits.arguments({}), data.Sources(options.data_dir)
    rows = experiments.evaluate(
        options.model, **edits, scoring=scoring, budget=options.budget, sources=sources, keep_in=folder
    )
    common.print_results(Report(rows.study), options.format)
