"""Scores one model and some given edits of it without a grid, using a temporary store."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pandas

from biasvec_jax import tuning
from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.experiments import edits, loading
from biasvec_jax.experiments.health_checks import HealthChecks, HealthCorpus
from biasvec_jax.experiments.jobs import Curve, rectangles
from biasvec_jax.experiments.scoring import CellScorer
from biasvec_jax.inference.interventions import Projection, as_intervention
from biasvec_jax.methods import CONTROLS, METHODS, BiasVector, Edit, Fit, Method, Point
from biasvec_jax.methods.base import Base
from biasvec_jax.methods.inputs import Inputs
from biasvec_jax.metrics import Metric, Seat, score_word_vectors
from biasvec_jax.models import Model
from biasvec_jax.models.model import on_devices, read
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.records import MethodRecord
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Grid, Scoring
from biasvec_jax.settings.checks import require_an_edit, require_instance
from biasvec_jax.settings.choices import Merge
from biasvec_jax.storage import files, locks
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import Vector, fine_tuned
from biasvec_jax.vectors.storage import Stored, open_vector, training_text

ModelLike = Model | files.StrPath
VectorLike = Vector | Params | files.StrPath


class Results(pandas.DataFrame):
    """A DataFrame of result rows that also holds its `study`, which the functions of `analysis` need.

    A DataFrame that is derived from it, for example by filtering, has no `study`.
    """

    _metadata = ["study"]  # noqa: RUF012  This is how pandas lets a subclass have an attribute.
    study: Study


def evaluate(
    model: ModelLike,
    vector: VectorLike | None = None,
    lambdas: Sequence[float] = (),
    *,
    methods: Sequence[Any] = (),
    projection: Projection | files.StrPath | None = None,
    merge: Merge = "linear",
    onto: ModelLike | None = None,
    scoring: Scoring | None = None,
    budget: Budget | None = None,
    sources: Sources | None = None,
    keep_in: files.StrPath | None = None,
) -> Results:
    """Scores a model and its edits for bias and for health, as `biasvec eval` does.

    Args:
        model: a Hub id, a folder or a `Model`.
        vector: a vector file, a PEFT adapter, a `Vector` or a tree of arrays, made from `model`. The rows call a
            bare tree `given_vector`.
        lambdas: the multiples of the vector to subtract. By default 1, or a method's own if it has changed them.
        methods: methods that transform `vector` or need no training, such as `random` or your own.
        projection: a projection that was fitted to `model`, or its file.
        merge: `linear` or `slerp`.
        onto: a model that was fine-tuned from `model`, such as a classifier, to edit and score instead.
        scoring: the metrics and their data. By default, SEAT.
        budget: how much ability an edit may lose before the `health` column calls it damaged.
        sources: where the public data sets are.
        keep_in: a folder that keeps finished scores after an interruption, so that the same call resumes.

    Returns:
        A DataFrame with the columns of `results.read_results`. `analysis.changes` and `analysis.choose` accept it.

    Example:
        rows = experiments.evaluate(model, vector, [0.5, 1], scoring=settings.Scoring(metrics=("crows",)))
    """
    require_an_edit(vector, lambdas, methods, projection, merge, onto)
    require_instance("scoring", scoring, Scoring)
    require_instance("budget", budget, Budget)
    scoring, sources = scoring or Scoring(), sources or Sources()
    metrics = loading.load_metrics(Grid(scoring=scoring, merge=merge), sources)
    if not metrics:
        raise BiasVecError("There is nothing to measure. Name a metric in --metrics.")

    loaded, base = loading.load_methods(methods), as_model(model)

    def lambdas_of(method: Method) -> list[float]:
        own = () if method.lambdas == Method.lambdas else method.lambdas  # The paper's 1, 10 and 100 are for its grid.
        return list(dict.fromkeys(map(float, lambdas if len(lambdas) else own or [1.0])))

    held = None if vector is None else as_vector(vector, base, keep_norms=bool(loaded))._held()
    given = [of_method(base, method, held, lambdas_of(method)) for method in loaded]
    if held is not None and not loaded:
        given.append(of_vector(base, held, lambdas_of(BiasVector())))
    if projection is not None:
        given.append(of_projection(base, projection))
    given = [one.merged_by(merge) for one in given]
    own_text = HealthCorpus.named(scoring.health_corpus, sources)
    fine_tuned_model = None if onto is None else as_model(onto)
    study = score_edits(base, metrics, budget or Budget(), given, keep_in, fine_tuned_model, own_text)
    results = Results(study.frame())
    results.study = study
    return results


def as_model(model: ModelLike) -> Model:
    require_instance("model", model, Model | str | os.PathLike)
    return model if isinstance(model, Model) else read(os.fspath(model))


def as_vector(vector: VectorLike, model: Model, keep_norms: bool = False) -> Vector:
    if isinstance(vector, str | os.PathLike):
        return open_vector(vector, model, keep_norms)
    require_instance("vector (of an `Edit`, pass its `.vector`)", vector, Vector | dict)
    if isinstance(vector, Vector):
        return vector
    if differing := fine_tuned.differing_paths(model.params, vector):
        raise BiasVecError(f"The vector and {model.name} differ in the shape or presence of {some(differing)}.")
    return Vector(vector, model.name, model.fingerprint, {"method": "given_vector"})


class GivenEdit(NamedTuple):
    """An edit that the caller supplies, as opposed to one that a grid plans.

    Attributes:
        method: turns the edit and λ into weights.
        subjects: what identifies the edit in the result rows, for each λ.
        source: the vector or projection that the edit was made from, if any.
    """

    method: Method
    edit: Edit
    subjects: Sequence[Subject]
    source: Stored | None = None

    def merged_by(self, merge: Merge) -> "GivenEdit":
        return self._replace(subjects=[subject.merged_by(merge) for subject in self.subjects])


def of_vector(model: Model, vector: Vector, lambdas: Sequence[float | None], method: Method | None = None) -> GivenEdit:
    """Returns the edit that subtracts the vector, or applies it by `method`. Rows name the method that made it."""
    edits.require_subtractable(vector, lambdas)
    subjects = [_subject(model, vector, BiasVector.name, lam) for lam in lambdas]
    return GivenEdit(method or BiasVector(), Edit(vector.for_model(model)), subjects, vector)


def of_projection(model: Model, projection: Projection | files.StrPath) -> GivenEdit:
    """Returns the edit that applies the projection. Rows name the method that fitted it."""
    projection = projection if isinstance(projection, Projection) else Projection.load(projection)
    projection.for_model(model)
    subject = _subject(model, projection, "projection", None)
    return GivenEdit(Base(), Edit(intervention=as_intervention(projection)), [subject], projection)


def of_method(model: Model, method: Method, vector: Vector | None, lambdas: Sequence[float]) -> GivenEdit:
    """Returns the edit of a method that needs no training, or only the training run that produced `vector`.

    If `vector` has all its leaves, this is the edit that a grid with no leaf filter would make.
    """
    point = _PointWithoutGrid(method, model, vector)
    method = point.method
    fits = {fit.key: fit for fit in method.fits(point)}
    subject = Subject(model.identity, method.name, point.category, point.seed, None, method.recorded_settings())
    with_fits = dataclasses.replace(subject, fits=tuple(fits))
    edit = edits.edit_of(method, with_fits, lambda key: fits[key].make(on_devices(model), None))
    subjects = [dataclasses.replace(subject, lam=lam) for lam in lambdas] if method.has_lambda else [subject]
    return GivenEdit(method, edit, subjects, vector)


def score_edits(
    model: Model,
    metrics: Sequence[Metric],
    budget: Budget,
    given: Sequence[GivenEdit],
    keep_in: files.StrPath | None = None,
    onto: Model | None = None,
    health_corpus: HealthCorpus | None = None,
) -> Study:
    """Scores the base model and the given edits with every metric and the health checks. Any error is raised at once.

    Args:
        keep_in: a folder that keeps finished scores after an interruption or an error, so that the same call resumes.
        onto: a model that was fine-tuned from `model`, which is edited and scored in its place.
    """
    scored = onto or model
    if onto:
        fine_tuned.check(model, onto)
    text = training_text([one.source for one in given if isinstance(one.source, Vector)])
    trained_on = [*scored.provenance.get("trained_on", ()), *text["trained_on"]]
    for metric in metrics:
        for one in given:
            loading.require_compatible(one.method, metric, scored)
        metric.check(scored, trained_on)

    given = [GivenEdit(Base(), Edit(), [Subject(model.identity)]), *given]
    fitted = [metric.for_model(scored) for metric in metrics]
    curves = [Curve(model, one.method, one.subjects, (), fitted) for one in given]
    curves = [curve.onto(onto) for curve in curves] if onto else curves
    curves = HealthChecks(metrics, (), trained_on, text["is_english"], health_corpus).added_to(curves)
    manifests = [
        Manifest(
            subjects=subjects,
            metrics=[metric.record for metric in its_metrics],
            names={model.identity: model.name, scored.identity: scored.name},
            methods={one.subjects[0].method: _method_record(one) for one in given},
        )
        for subjects, its_metrics in rectangles(curves)
    ]
    with _store_folder(keep_in, manifests[0], given) as folder:
        store = Store(folder, tuning.record())
        for manifest in manifests:
            store.add_launch(manifest)
        scorer = CellScorer(store, on_error=_raise)
        for one, curve in zip(given, curves, strict=True):
            scorer.score(curve, one.edit, scorer.missing(curve))
        study = Study.load(folder, budget)
    keys = [metric.key for manifest in manifests for metric in manifest.metrics]
    return dataclasses.replace(study, cells=sorted(study.cells, key=lambda cell: keys.index(cell.metric.key)))


def evaluate_word_vectors(path: str, metrics: Sequence[Metric]) -> Study:
    """Scores a file of static word vectors with the `Seat` metrics among `metrics`. The others need a model."""
    subject = Subject(files.digest(path))
    cells = [Cell(subject, m.record, score_word_vectors(path, m.tests)) for m in metrics if isinstance(m, Seat)]
    return Study(cells, {subject.model: path})


class _PointWithoutGrid(Point):
    """A `Point` whose default training run returns the given vector. It refuses other training, and reads no data."""

    def __init__(self, method: Method, model: Model, vector: Vector | None) -> None:
        made = vector.provenance if vector else {}
        self._vector = vector
        super().__init__(method, model, made.get("category"), made.get("seed"), Inputs(Sources()))

    def train(self, *arguments: Any, **options: Any) -> Fit:
        vector = self._vector
        if arguments or options:
            self._refuse("a training run of its own")
        if vector is None:
            raise BiasVecError(f"{self.method.name} edits a bias vector. Give one as --vector, or use `biasvec run`.")
        vector.for_model(self.model)
        edits.require_subtractable(vector, [1])
        return dataclasses.replace(self.compute(lambda _: vector), make=lambda *_: vector)

    def read(self, field: str) -> NoReturn:
        self._refuse(f"its {field}")

    @property
    def _input_fields(self) -> list[str]:
        return []

    def _refuse(self, what: str) -> NoReturn:
        raise BiasVecError(f"{self.method.name} needs {what}, which only a grid has. Use `biasvec run`.")


def _subject(model: Model, source: Stored, unnamed: str, lam: float | None) -> Subject:
    made = source.provenance
    place = {"method": made.get("method", unnamed), "category": made.get("category"), "seed": made.get("seed")}
    return Subject.from_json({"model": model.identity, "lam": lam, "fits": ()} | place)


def _method_record(given: GivenEdit) -> MethodRecord:
    name = given.subjects[0].method
    if name == given.method.name:
        return loading.record_of(given.method)
    return loading.record_of(loading.load_method(name)) if name in METHODS | CONTROLS else MethodRecord()


@contextlib.contextmanager
def _store_folder(parent: files.StrPath | None, manifest: Manifest, given: Sequence[GivenEdit]) -> Iterator[Path]:
    """Yields a folder for the store, and deletes it when the block ends.

    A folder within `parent` is kept after an error. Its name is a hash of the work, so that the same call finds it
    again.
    """
    if parent is None:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
        return
    cells = [[subject.key for subject in manifest.subjects], [metric.key for metric in manifest.metrics]]
    folder = Path(parent).expanduser() / files.digest([cells, [one.source.fingerprint for one in given if one.source]])
    with locks.holding(Path(f"{folder}.lock")):
        yield folder
        files.remove(folder)


def _raise(_: object, error: Exception) -> NoReturn:
    raise error
