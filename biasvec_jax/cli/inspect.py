"""Show what an edit does to your prompts: the likeliest words before and after, and those that moved most.

The edit is a file (--model, --vector), or a cell of a grid (--workdir). With --workdir alone it is the report's best
choice. To pick another, give enough of --model, --method, --category, --seed, --lambda, --merge and --variant.
"""

import dataclasses
import logging
from typing import TYPE_CHECKING, Annotated

from biasvec_jax.cli import common
from biasvec_jax.cli.picking import Pick
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.settings import Budget, Execution
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.settings.choosing import Choosing

if TYPE_CHECKING:
    from biasvec_jax.experiments.exporting import Export
    from biasvec_jax.results.cells import Subject
    from biasvec_jax.results.study import Study

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Pick):
    prompts: Annotated[str, "A text file with a prompt on each line. For a masked model, each has one [MASK]."]
    top: Annotated[int, "How many words to show in each column."] = 5
    budget: Budget = Budget()
    choosing: Choosing = Choosing()
    execution: Execution = Execution()
    format: common.Format = "table"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, top=self.top)


def run(options: Options) -> None:
    from biasvec_jax import metrics
    from biasvec_jax.data import prompts
    from biasvec_jax.reports import fills, formats

    prompts.load(options.prompts)  # A file that cannot be read is refused before a model is loaded.
    common.start_jax()
    edited = _of_grid(options, options.workdir) if options.workdir else options.of_file()
    rows = metrics.compare_fills(edited.model, edited.weights(), options.prompts, options.top)
    common.print_rows(rows, options.format, lambda: "\n".join(map(formats.as_text, fills.tables(rows))))


def _of_grid(options: Options, workdir: str) -> "Export":
    from biasvec_jax.experiments import exporting
    from biasvec_jax.methods import METHODS
    from biasvec_jax.results.study import Study

    study = Study.load(workdir, options.budget)
    method_label, own_method = exporting.named_method(study, options.method)
    wanted = options.columns(method_label)
    is_picked = any(value is not None for value in wanted.values())
    subject = exporting.find_subject(study, {"model": options.model} | wanted) if is_picked else _best(study, options)
    method = own_method or METHODS.get(subject.method)
    if method and method.intervenes_on:
        raise BiasVecError(
            f"{subject.method} changes the forward pass, and this command inspects only weights. In Python, pass its "
            "intervention to `metrics.compare_fills`."
        )
    log.info("Inspecting %s: %s", study.name(subject.model), subject.label)
    return exporting.from_grid(subject, study, workdir, own_method)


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
