"""Flags and output that several commands share."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from biasvec_jax import tuning
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import (
    ATTRIBUTE_WORDS_HELP,
    LAMBDAS_HELP,
    MERGE_HELP,
    ONTO_HELP,
    Budget,
    Execution,
    Fitting,
    Gpu,
    Grid,
    Merge,
    Scoring,
    require_lambdas,
)
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json, StrPath

if TYPE_CHECKING:
    from biasvec_jax.experiments.exporting import Export
    from biasvec_jax.experiments.health_checks import HealthCorpus
    from biasvec_jax.metrics import Metric
    from biasvec_jax.reports.report import Report
    from biasvec_jax.results.study import Study

log = logging.getLogger(__name__)

MODEL_HELP = "A Hub id, with an optional @revision, or a folder."

ModelName = Annotated[str, MODEL_HELP]
Workdir = Annotated[str, "The folder that holds the grid's results."]
DataDir = Annotated[str | None, "Where to look for data sets before $BIASVEC_DATA_DIR and the per-user cache."]
Overwrite = Annotated[bool, "Replace --out if it exists."]
AttributeWords = Annotated[str | None, f"For the metric task. {ATTRIBUTE_WORDS_HELP}"]
DryRunGpu = Annotated[
    Gpu | None,
    "With --dry_run: compile for this GPU, h100, a100 (80 GB) or a6000, which need not be there, and say whether the "
    "work fits. It needs the extra gpu-compiler.",
]
Format = Annotated[Literal["table", "json", "csv"], "How results are printed on standard output."]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edits:
    """What `eval` and `glue` score beside the model itself."""

    vector: Annotated[str | None, "A vector file made from --model."] = None
    lambdas: Annotated[tuple[float, ...], f"{LAMBDAS_HELP} Unset, 1."] = ()
    projection: Annotated[str | None, "A projection file that a grid fitted to --model."] = None
    methods: Annotated[
        tuple[str, ...], "Methods that edit --vector or need no training, as random or your own module:attribute."
    ] = ()
    merge: Annotated[Merge, MERGE_HELP] = "linear"
    onto: Annotated[str | None, ONTO_HELP] = None

    def __post_init__(self) -> None:
        require_lambdas(*self.lambdas)
        if self.onto and not (self.vector or self.methods or self.projection):
            raise BiasVecError(
                "--onto needs an edit of --model, such as a --vector. To score it alone, make it --model."
            )
        if (self.lambdas or self.merge != "linear") and not (self.vector or self.methods):
            raise BiasVecError(f"--{'lambdas' if self.lambdas else 'merge'} needs a --vector.")

    def evaluate(
        self,
        name: str,
        metrics: Sequence["Metric"],
        budget: Budget,
        keep_in: StrPath | None = None,
        health_corpus: "HealthCorpus | None" = None,
    ) -> "Study":
        """Scores the model of that name, and these edits of it."""
        from biasvec_jax import baselines
        from biasvec_jax.experiments import evaluation, loading
        from biasvec_jax.models.model import read
        from biasvec_jax.vectors.storage import open_vector

        methods = loading.load_methods(self.methods)
        model, lambdas = read(name), self.lambdas or (1.0,)
        # A method sees LayerNorm's leaves too.
        vector = open_vector(self.vector, model, keep_norms=bool(methods))._held() if self.vector else None
        projection = baselines.Projection.load(self.projection) if self.projection else None

        given = [evaluation.of_method(model, method, vector, lambdas) for method in methods]
        if vector and not methods:
            given.append(evaluation.of_vector(model, vector, lambdas))
        if projection:
            given.append(evaluation.of_projection(model, projection))
        given = [one.merged_by(self.merge) for one in given]
        onto = read(self.onto) if self.onto else None
        return evaluation.evaluate(model, metrics, budget, given, keep_in, onto, health_corpus)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictions:
    """Where `eval` and `run` save what a classifier answered."""

    predictions: Annotated[str | None, "A CSV file to write, with the answer to each example of --tasks."] = None
    overwrite: Annotated[bool, "Replace --predictions if it exists."] = False

    def check(self, scoring: Scoring) -> None:
        if self.predictions:
            if "task" not in scoring.metrics:
                raise BiasVecError("--predictions needs --metrics=task.")
            files.check_output(self.predictions, self.overwrite)

    def write(self, study: "Study", metrics: Iterable["Metric"]) -> None:
        from biasvec_jax.experiments import predictions
        from biasvec_jax.reports import formats

        if self.predictions:
            files.write(self.predictions, formats.as_csv(predictions.rows(study, metrics)), self.overwrite)


def load_metrics(scoring: Scoring, data_dir: str | None, attribute_words: str | None = None) -> list["Metric"]:
    """The metrics of a command that does not fine-tune."""
    from biasvec_jax import data
    from biasvec_jax.experiments import loading

    if "glue" in scoring.metrics:
        raise BiasVecError("glue is a metric of `biasvec run`. For one model, use `biasvec glue`.")
    return loading.load_metrics(
        Grid(scoring=scoring, fitting=Fitting(attribute_words=attribute_words)), data.Sources(data_dir)
    )


def health_corpus(scoring: Scoring, data_dir: str | None) -> "HealthCorpus | None":
    from biasvec_jax import data
    from biasvec_jax.experiments.health_checks import HealthCorpus

    return HealthCorpus.named(scoring.health_corpus, data.Sources(data_dir))


def print_rows(rows: Sequence[Json], form: str, as_table: Callable[[], str], columns: Sequence[str] = ()) -> None:
    from biasvec_jax.reports import formats

    if form == "table":
        sys.stdout.write(as_table())
    else:
        sys.stdout.write(formats.as_json(rows) if form == "json" else formats.as_csv(rows, columns))


def print_results(report: "Report", form: str, only: Sequence[str] = ()) -> None:
    from biasvec_jax.results.study import COLUMNS

    print_rows([] if form == "table" else report.study.rows(), form, lambda: report.text(only), COLUMNS)
    for warning in report.precision_warnings:
        log.warning("%s", warning)


def print_summary(row: Json, form: str) -> None:
    """What a command made, as one row."""
    from biasvec_jax.reports import formats

    lines = [f"{name:{max(map(len, row))}}  {formats.plain(v)}\n" for name, v in row.items() if v is not None]
    print_rows([row], form, lambda: "".join(lines))


def write_export(edited: "Export", out: str, overwrite: bool = False) -> Json:
    """Saves an edited model with its card, and returns a summary."""
    from biasvec_jax.models import card_metadata
    from biasvec_jax.reports import card

    provenance = edited.provenance()
    header = card_metadata.header(edited.model, edited.ancestor, is_adapter=edited.form == "adapter")
    edited.save(out, provenance, card.model_card(header, provenance, edited.scores), overwrite)
    if edited.verdict.health != "ok":
        cure = "" if edited.verdict.health == "unchecked" else " Try a smaller λ."
        log.warning("The exported model is %s, and its card says so. %s%s", *edited.verdict, cure)
    shown = ("method", "lambda", "norm", "health", "health_reason", "unused_leaves", "added_tokens", "lost_to_rounding")
    return {"out": out, "model": edited.model.name} | {name: provenance.get(name) for name in shown}


def executing(options: object) -> contextlib.AbstractContextManager[None]:
    """Puts a command's `Execution` flags in force, if it has them."""
    return tuning.using(getattr(options, "execution", Execution()))


def require_dry_run_for(gpu: Gpu | None, dry_run: bool) -> None:
    if gpu and not dry_run:
        raise BiasVecError(f"--gpu={gpu} needs --dry_run. A real launch uses the devices that it finds.")


def start_jax() -> None:
    from biasvec_jax.runtime import startup

    startup.shorten_plugin_errors()
    startup.use_compilation_cache()
    startup.require_platform()
