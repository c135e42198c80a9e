"""Debias a model on small bundled data: train two edits, compare them with a control, report and export.

Only the model is downloaded. The corpus and the tests are model-written, and are not StereoSet or SEAT.
"""

import dataclasses
import logging
from pathlib import Path

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Grid, Recipe, Scoring

log = logging.getLogger(__name__)

# Two CPU cores do these steps in a minute. With so few steps, a learning rate of 1e-4 makes the predictions for every
# pronoun oscillate. At 2e-5, BERT-base keeps its gender agreement at λ = 0.5.
_RECIPE = Recipe(max_steps=16, batch_size=16, learning_rate=2e-5, warmup_steps=2, weight_decay=0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    workdir: common.Workdir = "runs/demo"
    model: common.ModelName = Grid().models[0]
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import experiments
    from biasvec_jax.analysis import choice
    from biasvec_jax.experiments import exporting, picking
    from biasvec_jax.reports.report import METHODS, Report
    from biasvec_jax.results import formats
    from biasvec_jax.results.study import Study

    common.start_jax()
    if experiments.run(_grid(options.model), options.workdir):
        raise BiasVecError(f"The demo failed. `biasvec status --workdir={options.workdir}` gives the cause.")
    study = Study.load(options.workdir)
    report = Report(study, workdir=options.workdir)
    page = report.write(options.workdir)
    common.print_results(report, options.format, only=[METHODS])

    # If no edit can be chosen, export the mildest to show what an export looks like. Its card gives its scores.
    found = next((one for one in report.findings if one.model == options.model), report.findings[-1])
    edit = found.edit or choice.mildest(report.choosers[0].contenders(found.model))
    if options.format == "table":
        for table in report.fills(edit)[:1]:
            print(f"\nBefore and after {edit.label}:\n{formats.as_text(table)}", end="")
    subject = report.summary.first_seed(edit)
    out = Path(options.workdir).expanduser() / f"model-{subject.key[:6]}-{subject.method}-lambda-{subject.lam:g}"
    if not out.exists():
        exporting.of_grid(subject, picking.method_of(subject, study), study, options.workdir).save(out)
    log.info("%s is exported to %s\nThe report, with its figures, is %s", edit.label, out, page)


def _grid(model: str) -> Grid:
    """The demo's grid: `fair` and `bias_vector` with the same recipe, and a random control with the norms of `fair`."""
    from biasvec_jax.data.sources import BUNDLED
    from biasvec_jax.metrics.occupations import Occupations

    return Grid(
        models=(model,),
        methods=("fair", "bias_vector", "fair_random"),
        corpus="demo",
        categories=("gender",),
        lambdas=(0.5, 1.0),
        recipe=_RECIPE,
        scoring=Scoring(metrics=("seat", "agreement", Occupations), tests=("demo",)),
        fit_corpus=str(BUNDLED / "demo_anchors.txt"),
        attribute_words=str(BUNDLED / "demo_group_words.json"),
    )
