"""Builds an edit from stored fits: calls the method's `edit`, then filters, rescales and combines the vectors."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax

from biasvec_jax import vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import as_intervention
from biasvec_jax.methods import Edit, Fitted, FixedMethod, Method
from biasvec_jax.models import Model
from biasvec_jax.models.model import edits_of
from biasvec_jax.results.cells import Subject
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Selection
from biasvec_jax.settings.choices import Merge
from biasvec_jax.storage import tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import combining, filters, spherical
from biasvec_jax.vectors.storage import Stored, Vector

log = logging.getLogger(__name__)


def edit_of(method: Method, subject: Subject, load: Callable[[str], Stored]) -> Edit:
    """Returns the subject's edit. `load` returns a fit by its key, and is called only when that fit is needed."""
    if subject.combination is None:
        return _own_edit(method, subject, load)

    rule, over = subject.combination
    combined = subject.settings[f"combined_{over}"]
    fits_a_part = len(subject.fits) // len(combined)
    parts = []
    for number, value in enumerate(combined):
        place = {"seed" if over == "seeds" else "category": value}
        part = dataclasses.replace(subject, fits=subject.fits[number * fits_a_part :][:fits_a_part], **place)
        edit = _own_edit(method, part, load)
        if edit.intervention is not None:
            raise BiasVecError(f"Only vectors can be combined, and {method.name} changes the forward pass.")
        parts.append(cast(Params, edit.vector))
    return Edit(combining.by_rule(rule, parts, subject.settings.get("density", 1.0), subject.seed or 0))


def _own_edit(method: Method, subject: Subject, load: Callable[[str], Stored]) -> Edit:
    """Returns the method's edit for a single category and seed."""

    def own_copy(key: str) -> Stored:
        """Loads a fit into new dicts, because other methods share the fit and this method may modify what it gets."""
        stored = load(key)
        takes_low_rank = method.takes_low_rank or type(method).edit is Method.edit
        tree = tensors.own_copy(stored) if takes_low_rank else tensors.dense(stored)
        return dataclasses.replace(stored, tree=tree, provenance=dict(stored.provenance))

    edit = method.edit(Fitted(map(own_copy, subject.fits), subject.category, subject.seed))
    return _filtered(_checked(edit, method), method, subject)


def _checked(edit: Edit, method: Method) -> Edit:
    """Checks that the edit is of the kind that the method declares, and returns it with its vector as a plain tree."""
    if not isinstance(edit, Edit):
        raise BiasVecError(f"`edit` of {method.name} must return a `methods.Edit`, not a {type(edit).__name__}.")
    intervention = as_intervention(edit.intervention)
    changed = "log_probs" if intervention.log_probs else "hidden" if intervention.hidden else None
    if changed != method.intervenes_on:
        raise BiasVecError(f"The edit of {method.name} needs `intervenes_on = {changed!r}` in its class.")
    if method.has_lambda and edit.vector is None:
        raise BiasVecError(
            f"{method.name} has a λ, but its edit has no vector, so every λ would score the same. Subclass "
            "`FixedMethod`, make the strength an attribute, and vary that with --sweep."
        )
    return Edit(edit.vector and tensors.plain(edit.vector), intervention if changed else None)


def edited_weights(method: Method, base: Params, edit: Edit, lam: float | None, merge: Merge = "linear") -> Params:
    """Returns the edited weights at one λ. SLERP interpolates from the base to the method's weights at λ = 1."""
    if edit.vector is None:
        return base
    if merge == "linear" or lam is None:
        trees = [tensors.plain(base), tensors.plain(edit.vector)]
        if not has_plain_weights(method):  # A custom `weights` gets dense float32 JAX arrays, in dicts it may modify.
            trees = [tensors.dense(devices.hold(tree)) for tree in trees]
        return method.weights(trees[0], trees[1], lam)
    whole = edit.vector
    if _weights_rule(method) is not Method.weights:  # Otherwise use V itself: θ − (θ − V) would round a small V.
        whole = vectors.diff(base, edited_weights(method, base, edit, 1.0), vectors.EVERYTHING)
    arcs, leaves = int(spherical.count_arcs(base, whole)), len(jax.tree.leaves(base))
    log.info(
        "SLERP moves %d tensors along an arc. The other %d turn too little, and are interpolated linearly.",
        *(arcs, leaves - arcs),
    )
    return vectors.slerp(base, whole, lam)


def has_plain_weights(method: Method) -> bool:
    """Whether the method's weights are θ − λV or θ + V, and not computed by a `weights` of its own."""
    return _weights_rule(method) in (Method.weights, FixedMethod.weights)


def _weights_rule(method: Method) -> object:
    return getattr(method.weights, "__func__", None)


def require_subtractable(vector: Vector, lambdas: Sequence[float | None]) -> None:
    """Refuses to subtract the change that a baseline such as `cda` made, because that change is meant to be added.

    The result would be the opposite of the baseline, but would be scored under the baseline's name.
    """
    name = vector.provenance.get("method", "")
    if vector.provenance.get("is_added") and any(lam is not None and lam > 0 for lam in lambdas):
        raise BiasVecError(
            f"This vector is the change that {name} made, which a grid adds and does not subtract. Use it with a λ of "
            f"-1, or export it with `biasvec apply --workdir=WORKDIR --method={name}`."
        )


def earlier_uses(vector: Vector, model: Model) -> list[Json]:
    """Returns the edits in an exported model's history that used this vector.

    An edit with no recorded hash of its vector is matched by the vector's base model and norm.
    """

    def is_same(edit: Json) -> bool:
        if edit["vector_fingerprint"]:
            return edit["vector_fingerprint"] == vector.fingerprint
        norms = (float(vectors.norm(tree)) for tree in (vector, {"encoder": vector["encoder"]}))
        return edit["base"] == vector.base and any(math.isclose(edit["norm"], norm, rel_tol=1e-5) for norm in norms)

    return list(filter(is_same, edits_of(model)))


def _filtered(edit: Edit, method: Method, subject: Subject) -> Edit:
    """Returns the edit with only the selected leaves of its vector, rescaled to `--norm` if that is set."""
    if edit.vector is None or not method.has_lambda:
        return edit
    names = [field.name for field in dataclasses.fields(Selection) if field.name in subject.settings]
    selection = Selection(**{name: subject.settings[name] for name in names})
    tree = vectors.select(edit.vector, filters.from_selection(selection, tensors.plain(edit.vector)))
    tree = combining.with_norm(tree, subject.settings.get("norm"), subject.without_lambda.label)
    return dataclasses.replace(edit, vector=tree)
