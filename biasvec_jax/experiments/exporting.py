"""An edited model on its way to a Hugging Face folder: from a vector file, or from a cell of a grid."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from biasvec_jax import models, vectors
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.experiments import edits, evaluation, fits, history, loading
from biasvec_jax.experiments.health_checks import HealthCorpus
from biasvec_jax.methods import BiasVector, Edit, Method, random
from biasvec_jax.metrics import Metric
from biasvec_jax.models import Model, adapters, saving
from biasvec_jax.models.model import digest_of_heads, edits_of, read
from biasvec_jax.results import health
from biasvec_jax.results.cells import AFTER_TRAINING, BASE, COMBINATIONS, MADE_ON, Subject
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Dtype, Merge, extensions
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.deferred import HALF_PRECISION
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import Vector, fine_tuned, rounding, summary

log = logging.getLogger(__name__)

_NOTABLE_ROUNDING = 0.1  # Of an edit's norm.
_ROUNDING = 1e-2  # The share by which another device may change a vector's sketch.


@dataclasses.dataclass(frozen=True, eq=False)
class Export:
    """A model and an edit of its weights.

    Attributes:
        lam: None for a method that has no λ.
        method: says how the vector and λ become weights.
        scores: of this edit and its base.
        earlier: the verdict of scores that these have replaced. Damage that those showed still stands.
        ancestor: the model that the vector was made on, where `model` is a descendant of that.
        form: the dtype of the whole model's weights, or `adapter` for the edit alone.
    """

    model: Model
    vector: Vector
    lam: float | None
    method: Method = dataclasses.field(default_factory=BiasVector)
    scores: Study | None = None
    earlier: health.Verdict = health.PASSED
    ancestor: Model | None = None
    merge: Merge = "linear"
    form: Dtype | Literal["adapter"] = "float32"

    def __post_init__(self) -> None:
        self.vector.for_model(self.model)
        edits.require_subtractable(self.vector, [self.lam])
        if self.form == "adapter":
            self._low_rank_change()

    def onto(self, descendant: Model, again: bool = False) -> "Export":
        """The same edit of a model that was fine-tuned from the base. The base's scores do not carry over.

        A descendant that already has this vector is refused, unless it is wanted `again`.
        """
        fine_tuned.check(self.model, descendant)
        if not again and (earlier := history.edits_with(self.vector, descendant)):
            raise BiasVecError(
                f"{descendant.name} already has this vector, at λ = {some(edit['lambda'] for edit in earlier)}. To "
                "change λ, edit the model that it was made from. To apply the vector once more, pass --again."
            )
        tree, unused = self.vector.onto(descendant)
        provenance = self.vector.provenance | {
            "onto": descendant.name,
            "unused_leaves": unused,
            "added_tokens": fine_tuned.added_tokens(self.model.params, descendant.params) or None,
            "vector_fingerprint": self.vector.fingerprint,
        }
        vector = Vector(tree, self.vector.base, descendant.fingerprint, provenance)
        return Export(descendant, vector, self.lam, self.method, ancestor=self.model, merge=self.merge)

    def scored(self, metrics: Sequence[Metric], budget: Budget, health_corpus: HealthCorpus | None = None) -> "Export":
        if not metrics:
            return self
        if not self.model.has_tokenizer and all(metric.name == "collapse" for metric in metrics):
            log.warning("%s has no tokenizer, so the edit is not checked.", self.model.name)
            return self
        given = evaluation.of_vector(self.model, self.vector, [self.lam], self.method).merged_by(self.merge)
        scores = evaluation.evaluate(self.model, metrics, budget, [given], health_corpus=health_corpus)
        earlier = health.PASSED if self.verdict.health == health.UNCHECKED else self.verdict
        return dataclasses.replace(self, scores=scores, earlier=earlier)

    @property
    def verdict(self) -> health.Verdict:
        """An edit is checked against the model that it starts from, so the damage of earlier ones stays marked."""
        verdicts = map(self.scores.verdict_with_reason, self.scores.subjects) if self.scores else ()
        own = next(filter(None, verdicts), health.Verdict(health.UNCHECKED, "The health check was not run."))
        inherited = [
            health.Verdict(
                edit["health"], f"An earlier edit left it {edit['health']}. {edit.get('health_reason') or ''}".strip()
            )
            for edit in edits_of(self.model)
            if edit["health"] not in (None, health.OK)
        ]
        return health.joined([own, self.earlier, *inherited])

    def weights(self) -> Params:
        return edits.edited_weights(self.method, self.model.params, Edit(self.vector), self.lam, self.merge)

    def save(self, out: files.StrPath, provenance: Json, card: str, overwrite: bool) -> None:
        """Writes the folder, in this export's `form`."""
        notes = {"README.md": card}
        if self.form == "adapter":
            write = functools.partial(saving.save_adapter, self.model, self._low_rank_change())
        else:
            write = functools.partial(models.save, self.model, self.weights(), dtype=self.form)
        write(out, provenance=provenance, extra_files=notes, overwrite=overwrite)

    def _low_rank_change(self) -> Params:
        """What an adapter adds. An edit that none can hold is refused."""
        if self.merge != "linear" or not edits.has_plain_weights(self.method):
            raise BiasVecError("An adapter can only add a multiple of the vector. Export this edit as a whole model.")
        adapters.require_low_rank(self.vector.tree)
        return vectors.scale(self.vector, 1 if self.lam is None else -self.lam)

    def provenance(self) -> Json:
        """How the weights were made, for their card and for later checks."""
        of_the_file_alone = ("losses", "unfiltered", "is_added")
        inherited = {name: value for name, value in self.vector.provenance.items() if name not in of_the_file_alone}
        of_the_edit = {
            "base": self.vector.base,
            "base_fingerprint": self.model.fingerprint,
            "lambda": self.lam,
            "merge": self.merge,
            "norm": float(vectors.norm(self.vector)),
            "health": self.verdict.health,
            "health_reason": self.verdict.reason,
            "history": edits_of(self.model),
            "dtype": None if self.form == "adapter" else self.form,
            **self._measure_rounding(),
            "trained_on": sorted({*self.vector.trained_on, *self.model.provenance.get("trained_on", ())}),
        }
        of_the_edit |= {} if self.ancestor else {"vector_fingerprint": self.vector.fingerprint}
        return {"method": BiasVector.name} | inherited | of_the_edit

    def _measure_rounding(self) -> Json:
        """The share of the edit that each half precision would lose, and that its own dtype does lose."""
        weights = self.weights()
        shares = {dtype.name: rounding.share_lost(self.model.params, weights, dtype) for dtype in HALF_PRECISION}
        if (lost := shares.get(self.form)) is not None:
            log.warning(
                "Rounding to %s moves these weights by %.3g%% of the edit's norm. Any scores are of the edit before "
                "that. Float32 or an adapter keeps it whole.",
                *(self.form, 100 * lost),
            )
        elif (shares["bfloat16"] or 0) > _NOTABLE_ROUNDING:
            log.warning(
                "Rounding to bfloat16, as vLLM does by default, moves these weights by %.3g%% of the edit's norm. "
                "Load and serve this export as float32, as its card says.",
                100 * (shares["bfloat16"] or 0),
            )
        return {"lost_to_rounding": lost, "lost_in_half_precision": shares}


def named_method(study: Study, given: str | None) -> tuple[str | None, Method | None]:
    """What `--method` means: a value of the rows' `method` column, and the user's own method if it names one.

    That is written `module:attribute`, with any combination after a further colon.
    """
    if given is None or ":" not in given or any(subject.method_label == given for subject in study.subjects):
        return given, None
    module, attribute, *combination = given.split(":", 2)
    if module in study.methods and attribute in map(str, COMBINATIONS):  # One that the grid lacks.
        return given, None
    method = loading.load_method(f"{module}:{attribute}")
    return ":".join([method.name, *combination]), method


def find_subject(study: Study, wanted: Json, onto: Model | None = None) -> Subject:
    """The one edited model that has the `wanted` values of the result columns. None matches anything.

    With `onto`, the edits that were scored on that descendant come first, then those that were scored on their base.
    `model` then names the base.
    """
    subjects = [subject for subject in study.subjects if subject.method != BASE]
    if onto:
        on_descendant = [one for one in subjects if MADE_ON in one.settings and _is_scored_as(onto, one.model, study)]
        subjects = on_descendant or [one for one in subjects if MADE_ON not in one.settings] or subjects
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
        if value not in present:
            raise BiasVecError(f"No such cell has --{column}={value}. There is: {some(present, 20)}.")
        candidates = {subject: row for subject, row in candidates.items() if row[column] == value}
    for column in wanted:
        present = dict.fromkeys(row[column] for row in candidates.values())
        if len(present) > 1:
            raise BiasVecError(f"Several cells match. Choose a --{column} out of: {some(present, 20)}.")
    if not candidates:
        raise BiasVecError("The grid has no edited model.")
    return next(iter(candidates))


def from_grid(
    subject: Subject,
    study: Study,
    workdir: files.StrPath,
    own_method: Method | None = None,
    onto: Model | None = None,
    again: bool = False,
) -> Export:
    """A subject's weights, built again from its stored vectors, with the scores that the grid gave them.

    `onto` is a descendant of the base to edit. Unless it is the model that was scored, the scores are left out.
    """
    method, store = _method_of(subject, study, own_method), Store(workdir)
    if method.intervenes_on:
        cure = ""
        if subject.fits and method.intervenes_on == "hidden":
            cure = (
                f" The fitted projection is {store.kept_file(subject.fits[0])}: give it to "
                "`biasvec eval --projection`, or to `baselines.Projection.load`."
            )
        raise BiasVecError(
            f"{subject.method} changes the forward pass, which a Hugging Face folder cannot hold: the export would be "
            f"another model than the one that was scored.{cure}"
        )
    model = _as_scored(subject.settings.get(MADE_ON, subject.model), study)

    stored = {key: fits.load_vector(key, store) for key in subject.fits}
    tree = edits.edit_of(method, subject, stored.__getitem__).vector
    if tree is None:
        raise BiasVecError(f"{subject.method} changes no weight, so there is nothing to export.")
    if not random.is_built_in(method):
        _require_as_scored(tensors.plain(tree), subject, study)
    after_training = {name: value for name, value in subject.settings.items() if name in AFTER_TRAINING}
    if "norm" in after_training:
        after_training["scaled_to"] = after_training.pop("norm")  # The card's norm is the measured one.
    provenance = (stored[subject.fits[0]].provenance if stored else {}) | {
        "method": subject.method_label,
        "category": subject.category,
        "seed": subject.seed,
        "selection": after_training | extensions.all_settings(method),
        "is_english": all(vector.provenance.get("is_english", True) for vector in stored.values()),
        "trained_on": sorted({text for vector in stored.values() for text in vector.trained_on}),
    }
    vector = Vector(tensors.plain(tree), study.names[model.identity], model.fingerprint, provenance)
    edited = Export(model, vector, subject.lam, method, merge=subject.merge)
    if onto or MADE_ON in subject.settings:
        edited = edited.onto(onto or _as_scored(subject.model, study), again)
    is_as_scored = not onto or _is_scored_as(onto, subject.model, study)
    return dataclasses.replace(edited, scores=study.about(subject)) if is_as_scored else edited


def _as_scored(identity: str, study: Study) -> Model:
    model = read(study.sources[identity])
    if not _is_scored_as(model, identity, study):
        raise BiasVecError(f"{model.source} has changed since the grid ran. Put the original model back there.")
    return dataclasses.replace(model, name=study.names[identity])


def _is_scored_as(model: Model, identity: str, study: Study) -> bool:
    return model.identity == identity and (
        identity not in study.heads or study.heads[identity] == digest_of_heads(model)
    )


def _require_as_scored(tree: Params, subject: Subject, study: Study) -> None:
    """Refuses a vector that a user's method now builds in another way, for a reason that its hash missed."""
    scored = study.vector_summaries.get(subject.without_lambda.key)
    if scored is None:
        return
    then, now = (np.array(one.sketch, float) for one in (scored, summary.summarise(tree)))
    if np.linalg.norm(now - then) > _ROUNDING * np.linalg.norm(then):
        raise BiasVecError(
            f"{subject.method} now gives another vector than the one that was scored. Put its code back, or raise its "
            "`version` and run the grid again."
        )


def _method_of(subject: Subject, study: Study, own_method: Method | None) -> Method:
    """The method with the settings that the subject was scored with. A store never names code to be run."""
    if study.methods[subject.method].is_built_in:
        return loading.load_method(subject.method)
    if own_method is None:
        raise BiasVecError(f"{subject.method} is your own method. Name it as the grid did: --method=MODULE:ATTRIBUTE.")
    method = random.with_settings(own_method, subject.settings)
    scored = {name: value for name, value in subject.settings.items() if name in study.methods[method.name].settings}
    # Release 487b138 did not hash code. For its results, the vector itself is compared.
    now = extensions.all_settings(method).items()
    comparable = {name: value for name, value in now if name in scored or not name.endswith(extensions.CODE)}
    if files.digest(scored) != files.digest(comparable):
        raise BiasVecError(
            f"{method.name} now has other code, other settings or another version than it was scored with ({scored}). "
            "Put those back, or run the grid again."
        )
    return method
