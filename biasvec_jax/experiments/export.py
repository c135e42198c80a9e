"""An edited model on its way to a Hugging Face folder: from a vector file, or from a cell of a grid."""

import dataclasses
import logging
from collections.abc import Sequence

from biasvec_jax import files, models, vectors
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.experiments import fits
from biasvec_jax.experiments.evaluation import evaluate
from biasvec_jax.experiments.methods import Edit, edit_of, method_of, require_subtractable
from biasvec_jax.files import Json
from biasvec_jax.metrics import Metric
from biasvec_jax.models import Model
from biasvec_jax.results import health
from biasvec_jax.results.cells import AFTER_TRAINING, BASE, Subject
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget
from biasvec_jax.tensors import Params
from biasvec_jax.vectors import Vector

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Edited:
    model: Model
    vector: Vector
    lam: float | None  # None for a method that has no λ.
    scores: Study | None = None  # Of this edit and its base.

    def __post_init__(self) -> None:
        self.vector.for_model(self.model)
        require_subtractable(self.vector, [self.lam])

    def onto(self, descendant: Model) -> "Edited":
        """The same edit of a model that was fine-tuned from the base. The base's scores do not carry over."""
        tree, unused = self.vector.onto(descendant)
        provenance = self.vector.provenance | {"onto": descendant.name, "unused_leaves": unused}
        return Edited(descendant, Vector(tree, self.vector.base, descendant.fingerprint, provenance), self.lam)

    def scored(self, metrics: Sequence[Metric], budget: Budget) -> "Edited":
        if not self.model.has_tokenizer and all(metric.name == "collapse" for metric in metrics):
            log.warning("%s has no tokenizer, so the edit is not checked.", self.model.name)
            return self
        return dataclasses.replace(self, scores=evaluate(self.model, metrics, budget, self.vector, [self.lam]))

    @property
    def verdict(self) -> str:
        verdicts = map(self.scores.verdict, self.scores.subjects) if self.scores else ()
        return next(filter(None, verdicts), health.UNCHECKED)

    def weights(self) -> Params:
        return Edit(self.vector.tree).weights(self.model, self.lam)

    def provenance(self) -> Json:
        made, earlier = self.vector.provenance, self.model.provenance.get("trained_on", ())
        return (
            {"method": "bias_vector"}
            | {name: value for name, value in made.items() if name not in ("losses", "unfiltered")}
            | {
                "base": self.vector.base,
                "base_fingerprint": self.model.fingerprint,
                "lambda": self.lam,
                "norm": float(vectors.norm(self.vector.tree)),
                "health": self.verdict,
                "trained_on": sorted({*self.vector.trained_on, *earlier}),
            }
        )


def find_subject(study: Study, wanted: Json) -> Subject:
    """The one edited model that has the `wanted` values of the result columns. None matches anything."""
    candidates = {
        s: {"model": study.name(s.model), "method": s.method, "category": s.category, "seed": s.seed}
        | {"lambda": s.lam, "variant": study.variant(s)}
        for s in study.subjects
        if s.method != BASE
    }
    for column, value in wanted.items():
        present = dict.fromkeys(row[column] for row in candidates.values())
        if value is None:
            continue
        if value not in present:
            raise BiasVecError(f"No such cell has --{column}={value}. There is: {some(present, 20)}.")
        candidates = {subject: row for subject, row in candidates.items() if row[column] == value}
    for column in wanted:
        if len(present := dict.fromkeys(row[column] for row in candidates.values())) > 1:
            raise BiasVecError(f"Several cells match. Choose a --{column} out of: {some(present, 20)}.")
    if not candidates:
        raise BiasVecError("The grid has no edited model.")
    return next(iter(candidates))


def from_grid(subject: Subject, study: Study, workdir: files.StrPath) -> Edited:
    """A subject's weights, built again from its stored vectors, with the scores that the grid gave them."""
    method, store = method_of(subject), Store(workdir)
    if method.projects:
        raise BiasVecError(
            f"{subject.method} projects the last hidden state, which a Hugging Face folder cannot hold: the export "
            f"would be the base model. The fitted projection is {store.kept_file(subject.fits[0])}: give it to "
            "`biasvec eval --projection`, or to `baselines.Projection.load`."
        )
    model = models.load(study.sources[subject.model])
    if model.identity != subject.model:
        raise BiasVecError(f"{model.source} has changed since the grid ran. Put the original model back there.")
    stored = [fits.load_vector(key, store) for key in subject.fits]
    provenance = stored[0].provenance | {
        "method": subject.method,
        "category": subject.category,
        "seed": subject.seed,
        "selection": {
            "scaled_to" if name == "norm" else name: value  # The card's norm is the measured one.
            for name, value in subject.settings.items()
            if name in AFTER_TRAINING
        },
        "trained_on": sorted({text for vector in stored for text in vector.trained_on}),
    }
    tree = edit_of(subject, iter(stored)).vector
    assert tree is not None
    vector = Vector(tree, study.names[subject.model], model.fingerprint, provenance)
    return Edited(model, vector, subject.lam, study.about(subject))
