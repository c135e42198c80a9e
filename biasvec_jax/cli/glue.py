"""Fine-tune a model, and the model less λ times a vector, on GLUE or on your own labelled file.

After a kill, the same command keeps the runs that had ended, and resumes the one that it was in.
"""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.settings import Budget, Checkpointing, Execution, FineTuning, Grid, Prefix, Scoring
from biasvec_jax.storage import files


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: common.ModelName
    edits: common.Edits = common.Edits()
    glue: Annotated[FineTuning, Prefix("glue_")] = FineTuning()
    checkpointing: Checkpointing = Checkpointing()
    checkpoint_dir: Annotated[str | None, "Where checkpoints and finished runs wait. Unset, the per-user cache."] = None
    budget: Budget = Budget()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import data, training
    from biasvec_jax.experiments import loading
    from biasvec_jax.reports.report import Report

    folder = options.checkpoint_dir or files.cache_dir() / "checkpoints"
    scoring = Scoring(metrics=("glue",), collapse_check=options.edits != common.Edits())
    resume = training.Resume(folder, options.checkpointing)
    metrics = loading.load_metrics(Grid(scoring=scoring, glue=options.glue), data.Sources(options.data_dir), resume)
    common.start_jax()
    study = options.edits.evaluate(options.model, metrics, options.budget, keep_in=folder)
    common.print_results(Report(study), options.format)
