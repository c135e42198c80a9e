"""Show what an edit does to your prompts: the likeliest words before and after, and those that moved most.

With --generate=N, it shows instead the N tokens that a causal model writes, before and after, side by side.

The edit is a file (--model, --vector), or a cell of a grid (--workdir). By default it is the report's best choice for
the --model and --category. To pick another, give enough of --method, --seed, --lambda, --merge and --variant.
"""

import dataclasses
import logging
from typing import TYPE_CHECKING, Annotated

from biasvec_jax.cli import common
from biasvec_jax.cli.picking import Pick
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.settings import Budget, Choosing, Execution
from biasvec_jax.settings.checks import require_at_least

if TYPE_CHECKING:
    from biasvec_jax.experiments.exporting import Export
    from biasvec_jax.results.cells import Subject
    from biasvec_jax.results.study import Study

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Pick):
    prompts: Annotated[str, "A text file with a prompt on each line. For a masked model, each has one [MASK]."]
    top: Annotated[int, "How many words to show in each column."] = 5
    generate: Annotated[int | None, "Show this many tokens of greedy text. A chat model gets its template."] = None
    use_template: Annotated[bool, "With --generate, use the model's chat template if it has one."] = True
    budget: Budget = Budget()
    choosing: Choosing = Choosing()
    execution: Execution = Execution()
    format: common.Format = "table"

    def __post_init__(self) -> None:
        require_at_least(1, top=self.top, generate=self.generate)


def run(options: Options) -> None:
    from biasvec_jax import metrics
    from biasvec_jax.data import prompts
    from biasvec_jax.reports import fills
    from biasvec_jax.results import formats

    prompts.load(options.prompts)  # A file that cannot be read is refused before a model is loaded.
    common.start_jax()
    edited = _edited(options)
    given = edited.model, edited.weights(), options.prompts
    if options.generate:
        rows = metrics.compare_texts(*given, options.generate, use_template=None if options.use_template else False)
        tables = fills.side_by_side(rows)
    else:
        rows = metrics.compare_fills(*given, options.top)
        tables = fills.tables(rows)
    common.print_rows(rows, options.format, lambda: "\n".join(map(formats.as_text, tables)))


def _edited(options: Options) -> "Export":
    from biasvec_jax.experiments import exporting, picking
    from biasvec_jax.results.study import Study

    wanted = picking.Wanted(**options.columns)
    wanted.check(options.workdir, options.vector)
    if options.workdir is None:
        return exporting.of_file(str(options.model), str(options.vector), options.lambda_, options.merge)
    study = Study.load(options.workdir, options.budget)
    if wanted == picking.Wanted(options.model, category=options.category):
        subject = _best(study, options)
        method = picking.method_of(subject, study)
    else:
        subject, method = wanted.find(study)
    log.info("Inspecting %s: %s", study.name(subject.model), subject.label)
    return exporting.of_grid(subject, method, study, options.workdir)


def _best(study: "Study", options: Options) -> "Subject":
    """Returns the edit that the report chooses, at its first seed."""
    from biasvec_jax.reports.report import Report

    report = Report(study, options.choosing)
    findings = [found for found in report.findings if options.model in (None, found.model)]
    if options.category:
        findings = [
            one for one in findings if options.category.lower() == (one.category or (one.edit and one.edit.category))
        ]
    if len(findings) != 1:
        titles = some(found.title for found in report.findings) or "none"
        raise BiasVecError(
            f"Pick a --model or --category, or a cell by --method and --lambda. The report has choices for: {titles}."
        )
    (found,) = findings
    if found.edit is None:
        raise BiasVecError(f"{found.reason} Pick a cell by --method, --lambda and the like.")
    if not found.is_recommended:
        log.warning("%s", found.reason)
    return report.summary.first_seed(found.edit)
