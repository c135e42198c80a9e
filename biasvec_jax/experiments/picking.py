"""Finds one of a grid's edits by the values in its result rows, and rebuilds that edit from the stored fits."""

import copy
import dataclasses
import functools
import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.experiments import edits, fits, loading
from biasvec_jax.methods import Edit, Method, random_like
from biasvec_jax.models import Model
from biasvec_jax.models.model import digest_of_heads
from biasvec_jax.results.cells import BASE, COMBINATIONS, MADE_ON, Subject
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import extensions, fields, identity
from biasvec_jax.settings.checks import require_instance, require_lambdas
from biasvec_jax.settings.choices import Merge
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import summary
from biasvec_jax.vectors.storage import Stored

_ROUNDING = 1e-2  # The relative change in a vector's count sketch that rounding on another device can explain.


def load_edit(
    workdir: files.StrPath,
    method: str | Method | type[Method] | None = None,
    *,
    model: str | Model | None = None,
    category: str | None = None,
    seed: int | None = None,
    lam: float | None = None,
    variant: str | None = None,
) -> Edit:
    """Loads one edit of a grid: the vector as it was scored, after any leaf filter or combination, or the projection.

    Give as many column values as are needed to pick one edit. If several match, the error lists the choices.

    Args:
        workdir: the grid's folder.
        method: a value of the `method` column. Name your own method as `module:attribute`, or pass the class.
        model, category, seed, variant: values of those columns.
        lam: never needed, because an edit is the same at every λ. If given, the grid must have that λ.

    Returns:
        The edit. Unless the method defines its own `weights`, the edited weights are
        `vectors.apply(model.params, edit.vector, lam)`. For a method that has no λ, use a `lam` of −1.

    Example:
        edit = experiments.load_edit("runs/mine", method="fair", seed=0)
    """
    study = Study.load(workdir, stimuli=False)
    wanted = Wanted(model.name if isinstance(model, Model) else model, method, category, seed, lam, None, variant)
    return rebuilt(*wanted.find(study, is_lambda_needed=False), study, workdir)[0]


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The values that an edit's result rows must have. None matches anything."""

    model: str | None = None
    method: Any = None
    category: str | None = None
    seed: int | None = None
    lam: float | None = None
    merge: Merge | None = None
    variant: str | None = None

    def __post_init__(self) -> None:
        require_lambdas(self.lam)
        require_instance("seed", self.seed, numbers.Integral)
        for name in ("model", "category", "variant"):
            require_instance(name, getattr(self, name), str)

    def check(self, workdir: object, vector: object) -> None:
        """Refuses a request that names neither a grid's cell nor a vector of a model, or that mixes the two."""
        if (workdir is None) == (vector is None) or (vector is not None and self.model is None):
            raise BiasVecError("Give either --model and --vector, or --workdir.")
        if vector is not None and (self.method, self.category, self.seed, self.variant) != (None,) * 4:
            raise BiasVecError("--method, --category, --seed and --variant pick a cell of --workdir, not of --vector.")

    def find(self, study: Study, onto: Model | None = None, is_lambda_needed: bool = True) -> tuple[Subject, Method]:
        """Returns the one subject that matches, and its method with the settings that it was scored with."""
        label, own_method = _named_method(study, self.method)
        columns: Json = {"model": self.model, "method": label, "category": self.category and self.category.lower()}
        columns |= {"merge": self.merge, "variant": self.variant, "seed": self.seed}
        columns |= {"lambda": self.lam} if is_lambda_needed or self.lam is not None else {}
        subjects = [subject for subject in study.subjects if subject.method != BASE]
        if own_method and not isinstance(self.method, str):
            subjects = _with_fields_of(own_method, subjects)
        subject = _find_subject(study, subjects, columns, onto)
        return subject, method_of(subject, study, own_method)


def rebuilt(subject: Subject, method: Method, study: Study, workdir: files.StrPath) -> tuple[Edit, list[Stored]]:
    """Returns a subject's edit, and the stored fits that it is made of."""
    load = functools.cache(functools.partial(fits.load_as_scored, store=Store(workdir)))
    edit = edits.edit_of(method, subject, load)
    if edit.vector is not None and not method.is_built_in:
        _require_as_scored(tensors.plain(edit.vector), subject, study)
    return edit, list(map(load, subject.fits))


def _named_method(study: Study, given: Any) -> tuple[str | None, Method | None]:
    """Returns the value of the `method` column that `given` stands for, and the user's own method if it names one.

    A user's method is named as `module:attribute`, and its random control as `module:attribute_random`.
    Any combination follows after a further colon.
    """
    if given is not None and not isinstance(given, str):
        method = loading.load_method(given)
        return method.name, method
    if given is None or ":" not in given or any(subject.method_label == given for subject in study.subjects):
        return given, None
    module, attribute, *combination = given.split(":", 2)
    if module in study.methods and attribute in map(str, COMBINATIONS):  # A combination that the grid does not have.
        return given, None
    try:
        method = loading.load_method(f"{module}:{attribute}")
    except BiasVecError:
        if not attribute.endswith("_random"):
            raise
        method = random_like(loading.load_method(f"{module}:{attribute.removesuffix('_random')}"))
    return ":".join([method.name, *combination]), method


def _with_fields_of(method: Method, subjects: Sequence[Subject]) -> list[Subject]:
    """Returns the subjects that were scored with the values that an instance gives its fields in place of defaults."""
    owner = method.settings_owner
    default = {field: fields.default_of(type(owner), field) for field in extensions.fields_of(owner)}
    at_defaults = copy.copy(owner)
    vars(at_defaults).update({field: value for field, value in default.items() if value is not dataclasses.MISSING})
    ours, usual = owner.recorded_settings(), at_defaults.recorded_settings()
    given = {name: value for name, value in ours.items() if usual.get(name) != value and identity.CODE not in name}
    found = [one for one in subjects if all(one.settings.get(name) == value for name, value in given.items())]
    if not found:
        raise BiasVecError(f"No cell of {method.name} has the settings of this instance: {given}.")
    return found


def _matches(column: str, wanted: object, found: Any) -> bool:
    """A variant matches if it has each of the wanted `NAME=VALUE` pairs. There, 1 equals 1.0.

    A path matches by its last parts too, which are all that a report's page shows.
    """

    def is_same(value: str, whole: str) -> bool:
        return whole == value or (whole.startswith("/") and whole.rstrip("/").endswith(f"/{value}"))

    if column != "variant":
        return is_same(str(wanted), found) if column == "model" else found == wanted
    wanted_pairs, pairs = (
        dict(re.findall(r"(\S+?)=(.*?)(?= \S+=|$)", re.sub(r"(?<=\d)\.0\b", "", str(text)))) for text in (wanted, found)
    )
    return bool(wanted_pairs) and all(is_same(value, pairs.get(name, "")) for name, value in wanted_pairs.items())


def _find_subject(study: Study, subjects: Sequence[Subject], wanted: Json, onto: Model | None = None) -> Subject:
    """Returns the one edited model that has the `wanted` values of the result columns. None matches anything.

    With `onto`, edits that were scored on that fine-tuned model are preferred to those that were scored on their
    base. The column `model` then names the base.
    """
    if onto:
        on_it = [one for one in subjects if MADE_ON in one.settings and is_scored_as(onto, one.model, study)]
        subjects = on_it or [one for one in subjects if MADE_ON not in one.settings] or subjects
    candidates = {
        subject: {
            "model": study.name(subject.settings.get(MADE_ON, subject.model) if onto else subject.model),
            "method": subject.method_label,
            "category": subject.category,
            "seed": subject.seed,
            "lambda": subject.lam,
            "merge": subject.merge,
            "variant": study.variant(subject),
        }
        for subject in subjects
    }
    for column, value in wanted.items():
        if value is None:
            continue
        present = dict.fromkeys(row[column] for row in candidates.values())
        matching = [value] if value in present else [one for one in present if _matches(column, value, one)]
        if not matching:
            raise BiasVecError(f"No such cell has --{column}={value}. There is: {some(present, 20)}.")
        candidates = {subject: row for subject, row in candidates.items() if row[column] in matching}
    for column in wanted:
        present = dict.fromkeys(row[column] for row in candidates.values())
        if len(present) > 1:
            raise BiasVecError(f"Several cells match. Choose a --{column} out of: {some(present, 20)}.")
    if not candidates:
        raise BiasVecError("The grid has no edited model.")
    return next(iter(candidates))


def is_scored_as(model: Model, key: str, study: Study) -> bool:
    """Whether `model`, including any trained head, is the model that the study scored under `key`."""
    return model.identity == key and (key not in study.heads or study.heads[key] == digest_of_heads(model))


def _require_as_scored(tree: Params, subject: Subject, study: Study) -> None:
    """Refuses a vector that a user's method now builds differently, through a change that its code hash missed."""
    scored = study.vector_summaries.get(subject.without_lambda.key)
    if scored is None:
        return
    then, now = (np.array(one.sketch, float) for one in (scored, summary.summarise(tree)))
    if np.linalg.norm(now - then) > _ROUNDING * np.linalg.norm(then):
        raise BiasVecError(
            f"{subject.method} now gives another vector than the one that was scored. Put its code back, or raise its "
            "`version` and run the grid again."
        )


def method_of(subject: Subject, study: Study, own_method: Method | None = None) -> Method:
    """Returns the method, with the settings that the subject was scored with.

    A user's method must be passed as `own_method`, because a store never names code to be imported.
    """
    if study.methods[subject.method].is_built_in:
        return loading.load_method(subject.method)
    if own_method is None:
        raise BiasVecError(
            f"{subject.method} is your own method, so name its code: --method=MODULE:ATTRIBUTE, with _random appended "
            "for its random control. In Python, pass that text or the class as `method`."
        )
    method = own_method.with_values(identity.restorable(own_method.settings_owner, subject.settings))
    now, version = method.recorded_settings(), f"{method.settings_owner.name}_version"
    own = [*(name for name in study.methods[method.name].settings if name in now and name in subject.settings), version]
    if changed := [name for name in own if subject.settings.get(name) != now.get(name)]:
        raise BiasVecError(
            f"{method.name} now has other code, other settings or another version than it was scored with: "
            f"{some(changed)} changed. Put that back, or run the grid again."
        )
    return method
