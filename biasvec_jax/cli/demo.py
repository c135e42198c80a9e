"""Run the whole method on small bundled data: train, sweep λ, report and export.

Only the model is downloaded. The corpus and the tests are model-written, and are not StereoSet or SEAT.
"""

import dataclasses
import logging
from pathlib import Path

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Grid, Recipe, Scoring

log = logging.getLogger(__name__)

GRID = Grid(
    corpus="demo",
    lambdas=(0.25, 0.5, 1.0, 2.0, 5.0, 20.0),
    recipe=Recipe(epochs=6, batch_size=32, warmup_steps=4),
    scoring=Scoring(tests=("demo",)),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    workdir: common.Workdir = "runs/demo"
    model: common.ModelName = GRID.models[0]
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import data
    from biasvec_jax.experiments import export
    from biasvec_jax.experiments.runner import Launch
    from biasvec_jax.reports.report import Report
    from biasvec_jax.results.study import Study

    common.start_jax()
    launch = Launch(dataclasses.replace(GRID, models=(options.model,)), options.workdir, data.Sources())
    if launch.run():
        raise BiasVecError(f"The demo failed. `biasvec status --workdir={options.workdir}` gives the cause.")
    study = Study.load(options.workdir)
    report = Report(study)
    page = report.write(options.workdir)
    common.print_results(report, options.format, only=("overview", "training"))

    # With no λ to recommend, the mildest shows what an export holds. Its card gives its scores.
    keys = {subject.key for subject in launch.jobs[-1].curves[0].subjects}
    conditions = {
        found: subjects[0] for found, subjects in report.summary.conditions.items() if subjects[0].key in keys
    }
    subject = conditions[report.chooser.best(list(conditions)) or next(iter(conditions))]
    out = Path(options.workdir).expanduser() / f"model-{subject.model[:6]}-lambda-{subject.lam:g}"
    if not out.exists():
        common.write_export(export.from_grid(subject, study, options.workdir), str(out))
    log.info("The model at λ = %g is in %s\nThe report, with its figures, is %s", subject.lam, out, page)
