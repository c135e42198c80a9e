"""Fine-tune a model, and the model less λ times a vector, on GLUE or on your own labelled file.

After a kill, the same command keeps the runs that had ended, and resumes the one that it was in.
"""

import dataclasses
from typing import Annotated

from biasvec_jax import files
from biasvec_jax.cli import common
from biasvec_jax.settings import Budget, Checkpointing, Execution, FineTuning, Prefix, Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: common.ModelName
    edits: common.Edits = common.Edits()
    glue: Annotated[FineTuning, Prefix("glue_")] = FineTuning()
    checkpointing: Checkpointing = Checkpointing()
    checkpoint_dir: Annotated[str | None, "Where checkpoints go. Unset, the per-user cache."] = None
    budget: Budget = Budget()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import data, metrics, training
    from biasvec_jax.experiments import inputs
    from biasvec_jax.reports.report import Report

    resume = training.Resume(options.checkpoint_dir or files.cache_dir() / "checkpoints", options.checkpointing)
    scoring = Scoring(metrics=("glue",), collapse_check=options.edits != common.Edits())
    ended: list[training.Resume] = []  # There is no store, so their scores stay on disk until all are printed.
    measured = [
        dataclasses.replace(metric, release=ended.append) if isinstance(metric, metrics.Glue) else metric
        for metric in inputs.load_metrics(scoring, data.Sources(options.data_dir), options.glue, resume)
    ]
    common.start_jax()
    common.print_results(Report(options.edits.evaluate(options.model, measured, options.budget)), options.format)
    for finished in ended:
        finished.clear()
