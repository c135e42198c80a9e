"""Flags and output that several commands share."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Grid, Scoring
from biasvec_jax.settings.checks import require_an_edit
from biasvec_jax.settings.choices import Gpu, Merge
from biasvec_jax.settings.grid import ATTRIBUTE_WORDS_HELP, LAMBDAS_HELP, MERGE_HELP, ONTO_HELP
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

if TYPE_CHECKING:
    from biasvec_jax.metrics import Metric
    from biasvec_jax.reports.report import Report
    from biasvec_jax.results.study import Study
    from biasvec_jax.training import Resume

log = logging.getLogger(__name__)

MODEL_HELP = "A Hub id, with an optional @revision, or a folder."

ModelName = Annotated[str, MODEL_HELP]
Workdir = Annotated[str, "The folder that holds the grid's results."]
DataDir = Annotated[str | None, "Where to look for data sets before $BIASVEC_DATA_DIR and the per-user cache."]
Overwrite = Annotated[bool, "Replace --out if it exists."]
AttributeWords = Annotated[str | None, f"For the metric task. {ATTRIBUTE_WORDS_HELP}"]
DryRunGpu = Annotated[
    Gpu | None,
    "With --dry_run: compile for this GPU (h100, a100 with 80 GB, or a6000), and say whether the work fits in its "
    "memory. The GPU need not be present. This needs the package extra gpu-compiler.",
]
Format = Annotated[Literal["table", "json", "csv"], "How results are printed on standard output."]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edits:
    """The flags of `eval` and `glue` that name the edits to score, in addition to the unedited model."""

    vector: Annotated[str | None, "A vector file made from --model."] = None
    lambdas: Annotated[tuple[float, ...], f"{LAMBDAS_HELP} By default, 1."] = ()
    projection: Annotated[str | None, "A projection file that a grid fitted to --model."] = None
    methods: Annotated[
        tuple[str, ...], "Methods that transform --vector or need no training, such as random or your module:attribute."
    ] = ()
    merge: Annotated[Merge, MERGE_HELP] = "linear"
    onto: Annotated[str | None, ONTO_HELP] = None

    def __post_init__(self) -> None:
        require_an_edit(**vars(self))

    def arguments(self, settings: Mapping[str, Any]) -> Json:
        """Returns the keyword arguments for `experiments.evaluate`, with `settings` applied to the methods."""
        from biasvec_jax.experiments import loading

        return vars(self) | {"methods": [method.with_values(settings) for method in loading.load_methods(self.methods)]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictions:
    """The flags with which `eval` and `run` save a classifier's predictions."""

    predictions: Annotated[str | None, "A CSV file to write, with the prediction for each example of --tasks."] = None
    overwrite: Annotated[bool, "Replace --predictions if it exists."] = False

    def check(self, scoring: Scoring) -> None:
        if self.predictions:
            if "task" not in scoring.metrics:
                raise BiasVecError("--predictions needs --metrics=task.")
            files.check_output(self.predictions, self.overwrite)

    def write(self, study: "Study", metrics: Iterable["Metric"]) -> None:
        from biasvec_jax.experiments import predictions
        from biasvec_jax.results import formats

        if self.predictions:
            files.write(self.predictions, formats.as_csv(predictions.rows(study, metrics)), self.overwrite)


def loaded_scoring(grid: Grid, data_dir: str | None, resume: "Resume | None" = None) -> Scoring:
    """Returns the grid's scoring with its metrics loaded, so that mistakes are reported before a model is read."""
    from biasvec_jax import data
    from biasvec_jax.experiments import loading

    if "glue" in grid.scoring.metrics and not resume:
        raise BiasVecError("glue is a metric of `biasvec run`. For one model, use `biasvec glue`.")
    metrics = loading.load_metrics(grid, data.Sources(data_dir), resume)
    asked = tuple(metric for metric in metrics if metric.name != "collapse" or "collapse" in grid.scoring.metrics)
    return Scoring(metrics=asked, collapse_check=grid.scoring.collapse_check, health_corpus=grid.scoring.health_corpus)


def print_rows(rows: Sequence[Json], form: str, as_table: Callable[[], str], columns: Sequence[str] = ()) -> None:
    from biasvec_jax.results import formats

    if form == "table":
        sys.stdout.write(as_table())
    else:
        sys.stdout.write(formats.as_json(rows) if form == "json" else formats.as_csv(rows, columns))


def print_results(report: "Report", form: str, as_table: Callable[["Report"], str] | None = None) -> None:
    """Prints every row, or for the format `table` what `as_table` makes of the report. By default, all its tables."""
    from biasvec_jax.results.study import COLUMNS

    print_rows(
        [] if form == "table" else report.study.rows(),
        form,
        lambda: as_table(report) if as_table else report.text(),
        COLUMNS,
    )
    for warning in report.precision_warnings:
        log.warning("%s", warning)


def print_summary(row: Json, form: str) -> None:
    """Prints a one-row summary of what a command made."""
    from biasvec_jax.results import formats

    lines = [f"{name:{max(map(len, row))}}  {formats.plain(v)}\n" for name, v in row.items() if v is not None]
    print_rows([row], form, lambda: "".join(lines))


def require_dry_run_for(gpu: Gpu | None, dry_run: bool) -> None:
    if gpu and not dry_run:
        raise BiasVecError(f"--gpu={gpu} needs --dry_run. A real launch uses the devices that it finds.")


def start_jax() -> None:
    from biasvec_jax.runtime import startup

    startup.shorten_plugin_errors()
    startup.use_compilation_cache()
    startup.require_platform()
