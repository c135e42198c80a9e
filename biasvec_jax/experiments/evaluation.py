"""Scoring one model, and edits of it, without a store."""

import logging
from collections.abc import Sequence

from biasvec_jax import devices, files
from biasvec_jax.baselines import Projection
from biasvec_jax.experiments.methods import multiple, require_subtractable
from biasvec_jax.metrics import Metric, Seat, score_word_vectors
from biasvec_jax.models import Model
from biasvec_jax.models.model import on_devices
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget
from biasvec_jax.vectors import Vector

log = logging.getLogger(__name__)


def evaluate(
    model: Model,
    metrics: Sequence[Metric],
    budget: Budget,
    vector: Vector | None = None,
    lambdas: Sequence[float | None] = (),
    projection: Projection | None = None,
) -> Study:
    """The base, the vector at each λ, and the projection, under every metric."""
    trained_on = [*model.provenance.get("trained_on", ()), *(vector.trained_on if vector else ())]
    if vector:
        require_subtractable(vector, lambdas)
    for metric in metrics:
        metric.check(model, trained_on)
    tree = vector.for_model(model) if vector else None
    matrix = projection.for_model(model)["matrix"] if projection else None
    model, (tree, matrix) = on_devices(model), devices.place((tree, matrix), devices.local_mesh())

    def subject(method: str, made: Vector | Projection, lam: float | None = None) -> Subject:
        known = made.provenance
        return Subject(model.identity, known.get("method", method), known.get("category"), known.get("seed"), lam)

    cells = []
    for metric in metrics:
        log.info("Scoring %s: %s", model.name, metric.name)
        scorer = metric.scorer(model)
        cells.append(Cell(Subject(model.identity), metric.record, scorer(model.params)))
        if vector and tree:
            for lam, scores in zip(
                lambdas, scorer.sweep(model.params, tree, list(map(multiple, lambdas))), strict=True
            ):
                cells.append(Cell(subject("bias_vector", vector, lam), metric.record, scores))
        if projection:
            cells.append(Cell(subject("projection", projection), metric.record, scorer(model.params, matrix)))
    return Study(cells, {model.identity: model.name}, budget)


def evaluate_word_vectors(path: str, metrics: Sequence[Metric]) -> Study:
    """Static word vectors, under those of the metrics that need nothing but embeddings."""
    subject = Subject(files.digest(path))
    cells = [Cell(subject, m.record, score_word_vectors(path, m.tests)) for m in metrics if isinstance(m, Seat)]
    return Study(cells, {subject.model: path})
