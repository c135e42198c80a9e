"""The slow part of a method: a vector or a projection that is made once, stored, and used by many cells."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

from biasvec_jax import files, tensors, vectors
from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.metrics.base import words
from biasvec_jax.models import Model
from biasvec_jax.results.cells import describe
from biasvec_jax.results.store import Store
from biasvec_jax.settings import Checkpointing
from biasvec_jax.training import Resume
from biasvec_jax.training.language import Run
from biasvec_jax.vectors.storage import Stored, Vector

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    key: str  # A hash of all that decides it.
    method: str  # The method that it would be if it were used alone.
    category: str | None
    seed: int | None
    kind: type[Stored]
    make: Callable[[Model, Resume], Stored]  # It gets the base with its weights on the devices.
    size: int  # Bytes on disk.
    cost: int = 0  # In the unit of `Metric.cost`.
    steps: int = 0
    trained_on: Sequence[str] = ()

    @property
    def label(self) -> str:
        return describe(self.method, self.category, self.seed)


def of_run(run: Run, method: str, category: str | None) -> Fit:
    """The vector of a training run. It holds every leaf, so that any selection can share the run."""

    def make(model: Model, resume: Resume) -> Vector:
        trained = dataclasses.replace(run, model=model).train(resume)
        tree = vectors.diff(trained.params, model.params, vectors.EVERYTHING)
        return Vector(
            tree, model.name, model.fingerprint, trained.provenance | {"losses": trained.losses, "unfiltered": True}
        )

    cost = 3 * words(*run.corpus.texts) * run.steps * min(run.recipe.batch_size, len(run.corpus)) // len(run.corpus)
    key = files.digest([run.key, method, category])  # Units with equal texts must not share a folder.
    size = tensors.size_of(run.model.params)
    return Fit(key, method, category, run.seed, Vector, make, size, cost, run.steps, run.corpus.texts)


def is_at_hand(fit: Fit, store: Store) -> bool:
    """Whether its file is there, and not cut off."""
    path = store.fit_file(fit.key)
    return path is not None and tensors.peek(path) is not None


def obtain(fit: Fit, model: Model, store: Store, schedule: Checkpointing) -> Stored:
    """Loads the fit, or makes and saves it. Afterwards the store's record describes these very arrays."""
    stored = None
    if path := store.fit_file(fit.key):
        try:
            stored = fit.kind._load_whole(path)
        except Damaged:
            log.warning("%s is damaged or cut off. Making it again.", path)
            files.remove(path)
    if stored is None:
        resume = Resume(store.scratch(fit.key) / "checkpoints", schedule)
        stored = fit.make(model, resume)
        stored.provenance.update(method=fit.method, category=fit.category)
        stored.save(store.scratch_file(fit.key))
        resume.clear()

    known, found = store.hashes((fit.key,))[fit.key], stored.fingerprint
    if known != found:
        if known:
            log.warning(
                "%s came out differently this time, so its old cells do not count. Those of this launch's methods "
                "and metrics are scored again; `biasvec status` shows any that other launches must repeat.",
                fit.label,
            )
        provenance = {name: value for name, value in stored.provenance.items() if name != "trained_on"}
        record: files.Json = {"kind": stored.KIND, "hash": found, "provenance": provenance}
        if isinstance(stored, Vector):
            record["norm"] = float(vectors.norm(vectors.select(stored.tree, ~vectors.kind("norm"))))
        store.add_fit(fit.key, record)
    return stored


def settle(fit: Fit, store: Store, keep: bool) -> None:
    """Keeps or drops a fit that no cell waits for. One that an earlier launch kept stays."""
    if keep and store.scratch_file(fit.key).exists():
        store.kept_file(fit.key).parent.mkdir(exist_ok=True)
        store.scratch_file(fit.key).replace(store.kept_file(fit.key))
    files.remove(store.scratch(fit.key))


def load_vector(key: str, store: Store) -> Vector:
    """A stored vector, as the store's cells were scored with it."""
    if not (path := store.fit_file(key)):
        raise BiasVecError(
            f"The vector {store.kept_file(key)} was not kept, or is not trained yet. "
            "Repeat the launch with --keep_vectors=all."
        )
    vector = Vector._load_whole(path)
    if vector.fingerprint != store.hashes((key,))[key]:
        raise BiasVecError(f"{path} is not the vector that was scored. Repeat the launch.")
    return vector
