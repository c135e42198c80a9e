"""Runs a grid, writes its report, and exports the edit if one qualifies."""

import dataclasses
import logging
import math
import textwrap
from pathlib import Path

from biasvec_jax.analysis import Verdict, search
from biasvec_jax.data import Sources
from biasvec_jax.debiasing import routes, timing
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments import exporting
from biasvec_jax.experiments.runner import Launch
from biasvec_jax.models import saving
from biasvec_jax.models.model import WRITTEN, read, record_in
from biasvec_jax.reports.report import PAGE, VERDICTS, Report
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Grid
from biasvec_jax.storage import files

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Debiased:
    """The result of `debias`.

    Attributes:
        verdict: the best edit, whether it qualifies, and the evidence.
        out: the exported folder, or None if no edit qualifies.
        page: the path of the report.
    """

    verdict: Verdict
    out: Path | None
    page: Path
    _report: Report = dataclasses.field(repr=False)


def debias(
    grid: Grid,
    out: files.StrPath,
    *,
    workdir: files.StrPath | None = None,
    budget: Budget | None = None,
    sources: Sources | None = None,
    overwrite: bool = False,
) -> Debiased:
    """Trains an edit, searches for its λ, and exports it if it is healthy and held-out data confirms its gain.

    The same call resumes after an interruption.

    Args:
        grid: usually that of `grid_for`. It must have one model and one category.
        out: the Hugging Face folder to write, with a model card and a copy of the report.
        workdir: the folder for the grid's results. By default, the name of `out` followed by `-run`.
        budget: how much ability the edit may cost.
        sources: where the public data sets are.
        overwrite: replace an earlier export at `out`.

    Returns:
        The verdict, and the paths of the export and the report.

    Example:
        result = debiasing.debias(debiasing.grid_for("unitary/toxic-bert", groups=["religion"]), "even-filter")
    """
    if len(grid.models) > 1 or len(grid.categories or ()) > 1:
        raise BiasVecError("debias exports one model. For several models or categories, run the grid and `apply`.")
    out, budget = Path(out).expanduser(), budget or Budget()
    workdir = Path(workdir).expanduser() if workdir else Path(f"{out}-run")
    earlier_request = _request_behind(out) if (workdir / VERDICTS).exists() else None
    saving.check_destination(out, overwrite or bool(earlier_request))
    if files.real(workdir).is_relative_to(files.real(out)):
        raise BiasVecError(f"--workdir={workdir} must lie outside --out={out}, which will hold only the export.")
    model = read(grid.models[0])
    log.info("%s is a %s. Preparing its data.", model.name, routes.kind_of(model, bool(grid.scoring.queries)))
    launch = Launch(grid, workdir, sources or Sources(), budget=budget, choosing=Store(workdir).last_choosing())
    request = _request_of(launch)
    # A command that has already finished is repeated without touching its export.
    is_repeated = request == earlier_request and not overwrite
    saving.check_destination(out, overwrite or is_repeated, model)
    log.info("%s", textwrap.fill(_announcement(launch), 100, break_on_hyphens=False))
    if failures := launch.run():
        raise BiasVecError(
            f"{failures} cells failed, so nothing is exported. `biasvec status --workdir={workdir}` gives the causes."
        )
    # Other settings may have been tried in this workdir, and their edits are not what was asked for now.
    report = Report(Study.of_launches(launch.store, launch.manifests, budget), workdir=workdir)
    page, (_, verdict), finding = report.write(), report.verdicts[0], report.findings[0]
    if not (finding.edit and verdict.qualifies):
        return Debiased(verdict, None, page, report)

    copies = {name: (workdir / name).read_text(encoding="utf-8") for name in (PAGE, VERDICTS)}
    if not is_repeated or (out / VERDICTS).read_text(encoding="utf-8") != copies[VERDICTS]:
        subject = report.summary.first_seed(finding.edit)
        method = next(curve.method for curve in launch.plan.curves if curve.key == subject.without_lambda.key)
        evidence = [*(fact.detail for fact in finding.facts), f"The scores below are on {finding.scope}."]
        export = exporting.of_grid(subject, method, report.study, workdir)
        dataclasses.replace(export, debias={"request": request, "verdict": evidence}).save(out, overwrite, copies)
    return Debiased(verdict, out, page, report)


def _request_of(launch: Launch) -> str:
    """Returns a hash of everything that decides which edit is exported."""
    cells = [[[subject.key for subject in curve.subjects], sorted(curve.metric_keys)] for curve in launch.plan.curves]
    limits = [dataclasses.asdict(launch.budget), dataclasses.asdict(launch.choosing), launch.grid.max_lambda]
    return files.digest([cells, limits])


def _request_behind(out: Path) -> str | None:
    """Returns the hash of the request that wrote `out`, or None if `out` is not a complete export of `debias`."""
    record = record_in(out)
    is_complete = all((out / name).exists() for name in record.get(WRITTEN, ()))
    return record.get(exporting.DEBIAS, {}).get("request") if is_complete else None


def _announcement(launch: Launch) -> str:
    grid = launch.grid
    methods = [curve.method for curve in launch.plan.curves if not curve.is_base]
    edits = {method.name: method.description for method in methods if not method.is_control}
    controls = dict.fromkeys(method.name for method in methods if method.is_control)
    steps, minutes = sum(left.training_steps for left in launch.work()), math.ceil(timing.minutes_left(launch))
    sentences = [
        *(f"The method `{name}` {about[:1].lower()}{about[1:]}" for name, about in edits.items()),
        f"This command will measure the bias, train for {steps:,} steps," if steps else "Training is done. This will",
        f"try up to {search.MOST_TRIALS} values of λ" if grid.searches_for_lambda else "score each λ",
        *(f"beside the control `{name}`," for name in controls),
        "and export the best healthy edit if held-out data confirms its gain.",
        f"That takes roughly {minutes} minute{'s' * (minutes > 1)} here.",
        f"If it is stopped, the same command resumes from {launch.workdir}.",
    ]
    return " ".join(sentences)
