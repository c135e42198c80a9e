"""Makes, stores and loads fits: the vectors and projections that a grid's methods train or compute."""

import logging
from pathlib import Path
from typing import TypeVar

from biasvec_jax import errors, vectors
from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.methods import Fit, Projection
from biasvec_jax.models import Model
from biasvec_jax.results.cells import describe
from biasvec_jax.results.records import FitRecord
from biasvec_jax.results.store import Store
from biasvec_jax.settings import Checkpointing
from biasvec_jax.storage import files, tensors
from biasvec_jax.training import Resume
from biasvec_jax.vectors.storage import Stored, Vector

log = logging.getLogger(__name__)

_Kind = TypeVar("_Kind", bound=Stored)


def is_at_hand(fit: Fit, store: Store) -> bool:
    """Whether the fit's file exists and is not truncated."""
    path = store.fit_file(fit.key)
    return path is not None and tensors.peek(path) is not None


def obtain(fit: Fit, model: Model, store: Store, schedule: Checkpointing) -> Stored:
    """Loads the fit, or makes and saves it. The store's record of the fit is updated to match the returned arrays."""
    stored = _load(fit, store) or _make(fit, model, store, schedule)
    recorded = store.fit(fit.key)
    if recorded and recorded.hash == stored.fingerprint:
        return stored
    if recorded:
        log.warning(
            "%s came out differently this time, so its old scores no longer count. This launch scores it again with "
            "its own methods and metrics. `biasvec status` shows any cells that other launches must repeat.",
            describe(fit.method, fit.category, fit.seed),
        )
    provenance = {name: value for name, value in stored.provenance.items() if name != "trained_on"}
    norm = float(vectors.norm(vectors.select(stored, ~vectors.kind("norm")))) if isinstance(stored, Vector) else None
    store.add_fit(fit.key, FitRecord(stored.KIND, stored.fingerprint, provenance, norm))
    return stored


def _load(fit: Fit, store: Store) -> Stored | None:
    path = store.fit_file(fit.key)
    if path is None:
        return None
    try:
        return _read(fit.kind, path, store, cure="It is made again.")
    except Damaged as error:
        log.warning("%s", error)
        return None


def _read(kind: type[_Kind], path: Path, store: Store, cure: str) -> _Kind:
    """Loads a fit onto the devices. A damaged file is set aside. An error of the device leaves the file in place."""
    try:
        with errors.parsing(path):
            stored = kind._open(path)
    except Damaged as error:
        raise Damaged(f"{path} is damaged or cut off, and is set aside as {store.set_aside(path)}. {cure}") from error
    return stored._held()


def _make(fit: Fit, model: Model, store: Store, schedule: Checkpointing) -> Stored:
    resume = Resume(store.scratch(fit.key) / "checkpoints", schedule)
    stored = fit.make(model, resume)
    if not isinstance(stored, fit.kind):
        raise BiasVecError(f"{fit.method} computed a {stored.KIND}, but declared a {fit.kind.KIND} in `point.compute`.")
    stored.provenance.update(method=fit.method, category=fit.category, seed=fit.seed)
    stored.save(store.scratch_file(fit.key))
    resume.clear()
    return stored


def settle(fit: Fit, store: Store, keep: bool) -> None:
    """Keeps or deletes a fit once all its cells are scored. A fit that an earlier launch kept is never deleted."""
    if keep and store.scratch_file(fit.key).exists():
        store.kept_file(fit.key).parent.mkdir(exist_ok=True)
        store.scratch_file(fit.key).replace(store.kept_file(fit.key))
    files.remove(store.scratch(fit.key))


def load_as_scored(key: str, store: Store) -> Stored:
    """Returns a stored vector or projection, after checking that the store's cells were scored with it."""
    path = store.fit_file(key)
    if path is None:
        raise BiasVecError(
            f"The vector {store.kept_file(key)} was not kept, or is not trained yet. "
            "Repeat the launch with --keep_vectors=all."
        )
    record = store.fit(key)
    kind: type[Stored] = Projection if record and record.kind == Projection.KIND else Vector
    stored = _read(kind, path, store, cure="Repeat the launch, which makes it again.")
    if not record or stored.fingerprint != record.hash:
        raise BiasVecError(f"{path} is not the {kind.KIND} that was scored. Repeat the launch.")
    return stored
