"""Subtract λ times a vector, and export the model with its card.

The vector is a file (--model, --vector), or a cell of a grid (--workdir, with enough of --model, --method,
--category, --seed, --lambda, --merge and --variant to pick one).
"""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.cli.picking import Pick
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Budget, Dtype, Execution, Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Pick):
    out: Annotated[str, "The Hugging Face folder to write."]
    onto: Annotated[str | None, "Edit this fine-tuned descendant of the base, such as a classifier, instead."] = None
    again: Annotated[bool, "Edit --onto even if it already has this vector."] = False
    dtype: Annotated[Dtype, "Of the written weights. What half precision loses of the edit is measured."] = "float32"
    adapter: Annotated[bool, "Write a low-rank edit as a PEFT LoRA adapter, in place of the whole model."] = False
    scoring: Scoring = Scoring(metrics=())
    attribute_words: common.AttributeWords = None
    budget: Budget = Budget()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    overwrite: common.Overwrite = False
    format: common.Format = "table"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter and self.dtype != "float32":
            raise BiasVecError("An adapter is always written in float32. Leave out --dtype.")
        others = dataclasses.replace(self.scoring, collapse_check=True, health_corpus=None)
        if others != Scoring(metrics=()) and not self.scoring.metrics:
            raise BiasVecError("--tests and the other flags of scoring need --metrics, as --metrics=seat.")


def run(options: Options) -> None:
    from biasvec_jax.experiments import exporting
    from biasvec_jax.models.model import read
    from biasvec_jax.models.saving import check_destination
    from biasvec_jax.results.study import Study

    check_destination(options.out, options.overwrite)
    metrics = common.load_metrics(options.scoring, options.data_dir, options.attribute_words)
    common.start_jax()
    onto = read(options.onto) if options.onto else None
    if options.workdir:
        study = Study.load(options.workdir, options.budget)
        method_label, own_method = exporting.named_method(study, options.method)
        wanted = {"model": options.model} | options.columns(method_label)
        subject = exporting.find_subject(study, wanted, onto)
        edited = exporting.from_grid(subject, study, options.workdir, own_method, onto, options.again)
    else:
        edited = options.of_file()
        edited = edited.onto(onto, options.again) if onto else edited
    check_destination(options.out, options.overwrite, edited.model, edited.ancestor or edited.model)
    edited = dataclasses.replace(edited, form="adapter" if options.adapter else options.dtype)
    if edited.scores is None or options.scoring.metrics or options.scoring.health_corpus:
        edited = edited.scored(metrics, options.budget, common.health_corpus(options.scoring, options.data_dir))
    common.print_summary(common.write_export(edited, options.out, options.overwrite), options.format)
