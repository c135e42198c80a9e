"""Scores edits and stores the results. The commands `eval`, `glue`, `apply` and `run` all score through here."""

import collections
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments import edits
from biasvec_jax.experiments.jobs import Curve
from biasvec_jax.methods import Edit
from biasvec_jax.metrics import Metric, Score, Scorer
from biasvec_jax.metrics.base import scorer_of, with_bootstrap
from biasvec_jax.models import Model
from biasvec_jax.models.model import on_devices
from biasvec_jax.results.cells import Subject
from biasvec_jax.results.store import Hashes, Store
from biasvec_jax.runtime import devices
from biasvec_jax.storage import tensors
from biasvec_jax.vectors import Vector, fine_tuned

log = logging.getLogger(__name__)


class PlannedCell(NamedTuple):
    subject: Subject
    metric: Metric


class CellScorer:
    """Scores cells into a store. One model and its packed tests stay on the devices until another model is needed.

    Args:
        store: receives each cell as soon as it is scored.
        on_error: called inside the `except` block with the cells that failed and the error. It may raise the error.
    """

    def __init__(self, store: Store, on_error: Callable[[Sequence[PlannedCell], Exception], None]) -> None:
        self._store, self._on_error = store, on_error
        self._model: Model | None = None
        self._scorers: dict[str, Scorer] = {}

    def on_devices(self, model: Model) -> Model:
        """Returns the model with its weights on the devices, where they replace those of the previous model."""
        if self._model is None or self._model.identity != model.identity:
            self._model, self._scorers = None, {}  # Free the previous model's memory first.
            self._model = on_devices(model)
        return self._model

    def missing(self, curve: Curve) -> list[PlannedCell]:
        """Returns the curve's cells that have not been scored with the fits that are now in the store."""
        hashes = self._store.hashes(curve.subjects[0].fits)
        cells = itertools.starmap(PlannedCell, itertools.product(curve.subjects, curve.metrics))
        return [cell for cell in cells if not self.is_done(cell, hashes)]

    def is_done(self, cell: PlannedCell, hashes: Hashes) -> bool:
        return self._store.cell(cell.subject, cell.metric.record, hashes).state == "done"

    def score(self, curve: Curve, edit: Edit, cells: Sequence[PlannedCell]) -> None:
        """Builds the edited weights for each λ in turn, and measures them with each metric.

        A scorer's `conclude` is called whenever it has `at_once` measurements, and for any that remain at the end.
        """
        model, hashes = self.on_devices(curve.model), self._store.hashes(curve.subjects[0].fits)
        vector = edit.vector
        if curve.base and vector:
            if edits.earlier_uses(Vector(tensors.plain(vector), curve.base.name, curve.base.fingerprint), model):
                raise BiasVecError(
                    f"{model.name} already has this vector, and would get it twice. To score it as it is, make it "
                    "--model. To try another λ, name the model that it was made from as --onto."
                )
            vector = fine_tuned.fitted_onto(vector, model)
        edit = Edit(*devices.place((vector, edit.intervention), devices.local_mesh()))
        waiting: dict[str, list[tuple[PlannedCell, Any]]] = collections.defaultdict(list)  # By the metric's key.
        try:
            for subject, its_cells in itertools.groupby(cells, key=lambda cell: cell.subject):
                log.info("Scoring %s: %s", model.name, subject.label)
                weights = edits.edited_weights(curve.method, model.params, edit, subject.lam, subject.merge)
                for cell in its_cells:
                    measurements = waiting[cell.metric.record.key]
                    try:
                        scorer = self._scorer(model, cell.metric)
                        measurements.append((cell, scorer.measure(tensors.own_copy(weights), edit.intervention)))
                    except Exception as error:
                        self._on_error([cell], error)
                        continue
                    if len(measurements) == scorer.at_once:
                        self._conclude(model, measurements, hashes)
                del weights  # Free them before the next λ's weights are built.
        finally:  # Store what has been measured, even after a stop signal.
            for measurements in filter(None, waiting.values()):
                self._conclude(model, measurements, hashes)

    def _conclude(self, model: Model, measurements: list[tuple[PlannedCell, Any]], hashes: Hashes) -> None:
        """Stores the scores of one metric's measurements, and removes each from the list once it is stored."""
        metric = measurements[0][0].metric
        try:
            concluded = self._scorer(model, metric).conclude([measured for _, measured in measurements])
            for (cell, _), scores in zip(list(measurements), concluded, strict=True):
                self._store.add_scores(cell.subject, metric.record, hashes, _ready_to_store(scores, metric))
                del measurements[0]
        except Exception as error:
            lost = [cell for cell, _ in measurements]
            measurements.clear()
            self._on_error(lost, error)

    def _scorer(self, model: Model, metric: Metric) -> Scorer:
        key = metric.record.key
        if key not in self._scorers:
            self._scorers[key] = scorer_of(metric, model)
        return self._scorers[key]


def _ready_to_store(scores: Sequence[Score], metric: Metric) -> list[Score]:
    if not isinstance(scores, Sequence) or not all(isinstance(score, Score) for score in scores):
        raise BiasVecError(f"The scorer of {metric.name} must return a list of `Score`, as `Metric.scores` does.")
    places = collections.Counter((score.metric, score.test) for score in scores)
    for (name, test), count in places.items():
        if count > 1:
            raise BiasVecError(
                f"The scorer of {metric.name} gives {count} scores of {name} on {test}, and must give one."
            )
    return [with_bootstrap(score, metric.statistics, metric.record.units) for score in scores]
