"""Show what an edit does to your prompts: the likeliest words before and after, and those that moved most.

The edit is a file (--model, --vector), or a cell of a grid (--workdir). With --workdir alone it is the report's best
choice. To pick another, give enough of --model, --method, --category, --seed, --lambda, --merge and --variant.
"""

import dataclasses
import logging
from typing import TYPE_CHECKING, Annotated

from biasvec_jax.choosing import Choosing
from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.settings import MERGE_HELP, Budget, Merge, require_at_least, require_lambdas

if TYPE_CHECKING:
    from biasvec_jax.experiments.export import Export
    from biasvec_jax.results.cells import Subject
    from biasvec_jax.results.study import Study

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    prompts: Annotated[str, "A text file with a prompt on each line. For a masked model, each has one [MASK]."]
    model: Annotated[str | None, f"The vector's base. {common.MODEL_HELP}"] = None
    vector: Annotated[str | None, "A vector file."] = None
    lambda_: Annotated[float | None, "The multiple of the vector to subtract. For a file, 1 if unset."] = None
    merge: Annotated[Merge | None, f"{MERGE_HELP} For a file, linear if unset."] = None
    workdir: Annotated[str | None, "Inspect a cell of this grid."] = None
    method: Annotated[str | None, "The cell's method. Name your own as module:attribute."] = None
    category: Annotated[str | None, "The cell's category."] = None
    seed: Annotated[int | None, "The cell's seed."] = None
    variant: Annotated[str | None, "The cell's variant, as `biasvec status` shows it."] = None
    top: Annotated[int, "How many words to show in each column."] = 5
    budget: Budget = Budget()
    choosing: Choosing = Choosing()
    format: common.Format = "table"

    def __post_init__(self) -> None:
        require_lambdas(self.lambda_)
        require_at_least(1, top=self.top)
        if bool(self.workdir) == bool(self.vector) or (self.vector and not self.model):
            raise BiasVecError("Give either --model and --vector, or --workdir.")
        if self.vector and (self.method, self.category, self.seed, self.variant) != (None,) * 4:
            raise BiasVecError("--method, --category, --seed and --variant pick a cell of --workdir, not of --vector.")


def run(options: Options) -> None:
    from biasvec_jax import metrics
    from biasvec_jax.data import prompts
    from biasvec_jax.reports import fills, formats

    prompts.load(options.prompts)  # A file that cannot be read is refused before a model is loaded.
    common.start_jax()
    edited = _of_grid(options, options.workdir) if options.workdir else _of_file(options)
    rows = metrics.compare_fills(edited.model, edited.weights(), options.prompts, options.top)
    common.print_rows(rows, options.format, lambda: "\n".join(map(formats.as_text, fills.tables(rows))))


def _of_file(options: Options) -> "Export":
    from biasvec_jax import models, vectors
    from biasvec_jax.experiments.export import Export

    model, vector = models.load(str(options.model)), vectors.Vector.load(str(options.vector))
    return Export(model, vector, 1.0 if options.lambda_ is None else options.lambda_, merge=options.merge or "linear")


def _of_grid(options: Options, workdir: str) -> "Export":
    from biasvec_jax.experiments import export
    from biasvec_jax.methods import METHODS
    from biasvec_jax.results.study import Study

    study = Study.load(workdir, options.budget)
    method_label, own_method = export.named_method(study, options.method)
    wanted = {
        "method": method_label,
        "category": options.category and options.category.lower(),
        "merge": options.merge,
        "variant": options.variant,
        "seed": options.seed,
        "lambda": options.lambda_,
    }
    is_picked = any(value is not None for value in wanted.values())
    subject = export.find_subject(study, {"model": options.model} | wanted) if is_picked else _best(study, options)
    method = own_method or METHODS.get(subject.method)
    if method and method.intervenes_on:
        raise BiasVecError(
            f"{subject.method} changes the forward pass, and this command inspects only weights. In Python, pass its "
            "intervention to `metrics.compare_fills`."
        )
    log.info("Inspecting %s: %s", study.name(subject.model), subject.label)
    return export.from_grid(subject, study, workdir, own_method)


def _best(study: "Study", options: Options) -> "Subject":
    """The first seed of the report's best choice."""
    from biasvec_jax.reports.report import Report

    report = Report(study, options.choosing)
    findings = [found for found in report.findings if options.model in (None, found.model)]
    if len(findings) != 1:
        titles = some(found.title for found in report.findings) or "none"
        raise BiasVecError(f"Pick a --model, or a cell by --method and --lambda. The report has choices for: {titles}.")
    (found,) = findings
    if found.edit is None:
        raise BiasVecError(f"{found.reason} Pick a cell by --method, --lambda and the like.")
    if not found.is_recommended:
        log.warning("%s", found.reason)
    return report.summary.first_seed(found.edit)
