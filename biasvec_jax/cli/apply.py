"""Subtract λ times a vector, and export the model with its card.

The vector is a file (--model, --vector), or a cell of a grid (--workdir, with enough of --model, --method,
--category, --seed, --lambda, --merge and --variant to pick one).
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from biasvec_jax.cli import common
from biasvec_jax.cli.picking import Pick
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Budget, Execution, Grid, Scoring
from biasvec_jax.settings.choices import Dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Pick):
    out: Annotated[str, "The Hugging Face folder to write."]
    onto: Annotated[str | None, "A model fine-tuned from the base, such as a classifier, to edit instead."] = None
    again: Annotated[bool, "Edit --onto even if it already has this vector."] = False
    dtype: Annotated[Dtype, "The dtype of the saved weights. The edit's loss to rounding is reported."] = "float32"
    adapter: Annotated[bool, "Write a low-rank edit as a PEFT LoRA adapter, in place of the whole model."] = False
    scoring: Scoring = Scoring(metrics=())
    attribute_words: common.AttributeWords = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    budget: Budget = Budget()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    overwrite: common.Overwrite = False
    format: common.Format = "table"

    def __post_init__(self) -> None:
        others = dataclasses.replace(self.scoring, collapse_check=True, health_corpus=None)
        if others != Scoring(metrics=()) and not self.scoring.metrics:
            raise BiasVecError("--tests and the other flags of scoring need --metrics, as --metrics=seat.")


def run(options: Options) -> None:
    from biasvec_jax import data, experiments

    grid = Grid(scoring=options.scoring, attribute_words=options.attribute_words, settings=options.settings)
    scoring = common.loaded_scoring(grid, options.data_dir)
    common.start_jax()
    same = "workdir out vector onto again dtype adapter budget overwrite".split()
    arguments = options.columns | {name: getattr(options, name) for name in same}
    summary = experiments.export(**arguments, scoring=scoring, sources=data.Sources(options.data_dir))
    common.print_summary(summary, options.format)
