"""Writes an edited model as a Hugging Face folder, from a vector or from a cell of a grid."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

from biasvec_jax import models, vectors
from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.experiments import card, edits, evaluation, loading, picking
from biasvec_jax.experiments.evaluation import ModelLike, VectorLike
from biasvec_jax.experiments.health_checks import HealthCorpus
from biasvec_jax.methods import BiasVector, Edit, Method
from biasvec_jax.metrics import Metric
from biasvec_jax.models import Model, adapters, card_metadata, saving
from biasvec_jax.models.model import edits_of, read
from biasvec_jax.results import health
from biasvec_jax.results.cells import AFTER_TRAINING, MADE_ON, Subject
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Grid, Scoring
from biasvec_jax.settings.checks import require_instance
from biasvec_jax.settings.choices import Dtype, Merge
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.deferred import HALF_PRECISION
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import Vector, fine_tuned, rounding
from biasvec_jax.vectors.storage import training_text

log = logging.getLogger(__name__)

DEBIAS = "debias"  # The key of `Export.debias` in an export's record.
_NOTABLE_ROUNDING = 0.1  # Warn if rounding to bfloat16 moves the weights by more than this share of the edit's norm.


def export(
    workdir: files.StrPath | None = None,
    *,
    out: files.StrPath,
    model: ModelLike | None = None,
    vector: VectorLike | None = None,
    lam: float | None = None,
    merge: Merge | None = None,
    method: str | Method | type[Method] | None = None,
    category: str | None = None,
    seed: int | None = None,
    variant: str | None = None,
    onto: ModelLike | None = None,
    again: bool = False,
    dtype: Dtype = "float32",
    adapter: bool = False,
    scoring: Scoring | None = None,
    budget: Budget | None = None,
    sources: Sources | None = None,
    overwrite: bool = False,
) -> Json:
    """Writes an edited model as a Hugging Face folder with its model card, as `biasvec apply` does.

    The edit is either a cell of a grid, or a `vector` of a `model`. Its health is checked unless the grid already did.

    Args:
        workdir: the grid's folder.
        out: the folder to write.
        model: the vector's base model, or the value of the grid's `model` column.
        vector: a vector file, a PEFT adapter, a `Vector` or a tree of arrays.
        lam: λ. For a `vector`, 1 by default.
        merge: `linear` or `slerp`.
        method, category, seed, variant: as many as are needed to pick one cell, as for `load_edit`.
        onto: a model that was fine-tuned from the base, such as a classifier, to edit instead.
        again: edit `onto` even if it already has this vector.
        dtype: the dtype of the saved weights.
        adapter: write a low-rank edit as a PEFT LoRA adapter, in place of the whole model.
        scoring: the metrics to score for the model card, and the text for the health check.
        budget: how much ability the edit may cost before the card calls it damaged.
        sources: where the public data sets are.
        overwrite: replace an earlier export at `out`.

    Returns:
        A summary with the keys `out`, `model`, `method`, `lambda`, `norm`, `health` and `health_reason`, among others.

    Example:
        best = analysis.choose("runs/mine")[0]
        picked = {"method": best.method, "category": best.category, "variant": best.variant, "lam": best.lam}
        experiments.export("runs/mine", **picked, seed=0, out="debiased")  # For your own method, pass its class.
    """
    name = model.name if isinstance(model, Model) else None if model is None else str(model)
    wanted = picking.Wanted(name, method, category, seed, lam, merge, variant)
    wanted.check(workdir, vector)
    if adapter and dtype != "float32":
        raise BiasVecError("An adapter is always written in float32. Leave out --dtype.")
    require_instance("scoring", scoring, Scoring)
    require_instance("budget", budget, Budget)
    saving.check_destination(out, overwrite)
    scoring, budget, sources = scoring or Scoring(metrics=()), budget or Budget(), sources or Sources()
    metrics = loading.load_metrics(Grid(scoring=scoring), sources)
    tuned = None if onto is None else evaluation.as_model(onto)
    if model is not None and vector is not None:
        edited = of_file(model, vector, lam, merge)
        edited = edited.onto(tuned, again) if tuned else edited
    else:
        study = Study.load(str(workdir), budget)
        edited = of_grid(*wanted.find(study, tuned), study, str(workdir), tuned, again)
    saving.check_destination(out, overwrite, edited.model, edited.ancestor or edited.model)
    edited = dataclasses.replace(edited, form="adapter" if adapter else dtype)
    if edited.scores is None or scoring.metrics or scoring.health_corpus:
        edited = edited.scored(metrics, budget, HealthCorpus.named(scoring.health_corpus, sources))
    return edited.save(out, overwrite)


@dataclasses.dataclass(frozen=True, eq=False)
class Export:
    """A model and an edit of its weights, ready to be scored and saved.

    Attributes:
        lam: None for a method that has no λ.
        method: turns the vector and λ into weights.
        scores: the scores of this edit and of the unedited model.
        earlier: the health verdict from scores that `scores` has replaced. Any damage that they showed still counts.
        ancestor: if `model` is a fine-tuned model, the base model that the vector was made on.
        form: the dtype in which to save the whole model, or `adapter` to save only the edit.
        debias: what `debias` adds to the record: the hash of its `request`, and the card's `verdict` in sentences.
    """

    model: Model
    vector: Vector
    lam: float | None
    method: Method = dataclasses.field(default_factory=BiasVector)
    scores: Study | None = None
    earlier: health.Assessment = health.PASSED
    ancestor: Model | None = None
    merge: Merge = "linear"
    form: Dtype | Literal["adapter"] = "float32"
    debias: Json | None = None

    def __post_init__(self) -> None:
        self.vector.for_model(self.model)
        edits.require_subtractable(self.vector, [self.lam])
        if self.form == "adapter":
            self._low_rank_change()

    def onto(self, tuned: Model, again: bool = False) -> "Export":
        """Returns the same edit, applied to a model that was fine-tuned from the base. The scores are dropped.

        A fine-tuned model that was already edited with this vector is refused, unless `again` is set.
        """
        fine_tuned.check(self.model, tuned)
        if not again and (earlier := edits.earlier_uses(self.vector, tuned)):
            raise BiasVecError(
                f"{tuned.name} already has this vector, at λ = {some(edit['lambda'] for edit in earlier)}. To "
                "change λ, edit the model that it was made from. To apply the vector once more, pass --again."
            )
        tree, unused = self.vector.onto(tuned)
        provenance = self.vector.provenance | {
            "onto": tuned.name,
            "unused_leaves": unused,
            "added_tokens": fine_tuned.added_tokens(self.model.params, tuned.params) or None,
            "vector_fingerprint": self.vector.fingerprint,
        }
        vector = Vector(tree, self.vector.base, tuned.fingerprint, provenance)
        return Export(tuned, vector, self.lam, self.method, ancestor=self.model, merge=self.merge)

    def scored(self, metrics: Sequence[Metric], budget: Budget, health_corpus: HealthCorpus | None = None) -> "Export":
        if not metrics:
            return self
        if not self.model.has_tokenizer and all(metric.name == "collapse" for metric in metrics):
            log.warning("%s has no tokenizer, so the edit is not checked.", self.model.name)
            return self
        given = evaluation.of_vector(self.model, self.vector, [self.lam], self.method).merged_by(self.merge)
        scores = evaluation.score_edits(self.model, metrics, budget, [given], health_corpus=health_corpus)
        earlier = health.PASSED if self.assessment.health == health.UNCHECKED else self.assessment
        return dataclasses.replace(self, scores=scores, earlier=earlier)

    @property
    def assessment(self) -> health.Assessment:
        """The health verdict, including that of any earlier edit of this model.

        The check only compares an edit with the model that it starts from, and so cannot see earlier damage itself.
        """
        verdicts = map(self.scores.assessment, self.scores.subjects) if self.scores else ()
        own = next(filter(None, verdicts), health.Assessment(health.UNCHECKED, "The health check was not run."))
        inherited = [
            health.Assessment(
                edit["health"], f"An earlier edit left it {edit['health']}. {edit.get('health_reason') or ''}".strip()
            )
            for edit in edits_of(self.model)
            if edit["health"] not in (None, health.OK)
        ]
        return health.joined([own, self.earlier, *inherited])

    def weights(self) -> Params:
        return edits.edited_weights(self.method, self.model.params, Edit(self.vector), self.lam, self.merge)

    def save(self, out: files.StrPath, overwrite: bool = False, extra_files: Mapping[str, str] | None = None) -> Json:
        """Writes the folder with its model card and any `extra_files`, and returns a summary."""
        provenance = self.provenance()
        header = card_metadata.header(self.model, self.ancestor, is_adapter=self.form == "adapter")
        if self.form == "adapter":
            write = functools.partial(saving.save_adapter, self.model, self._low_rank_change())
        else:
            write = functools.partial(models.save, self.model, self.weights(), dtype=self.form)
        readme = {"README.md": card.model_card(header, provenance, self.scores)}
        write(out, provenance=provenance, extra_files={**readme, **(extra_files or {})}, overwrite=overwrite)
        if self.assessment.health != health.OK:
            cure = "" if self.assessment.health == health.UNCHECKED else " Try a smaller λ."
            log.warning(
                "The exported model is %s, and its card says so. %s%s",
                self.assessment.health,
                self.assessment.reason,
                cure,
            )
        shown = "method lambda norm health health_reason unused_leaves added_tokens lost_to_rounding".split()
        return {"out": str(out), "model": self.model.name} | {name: provenance.get(name) for name in shown}

    def _low_rank_change(self) -> Params:
        """Returns the change that an adapter adds to the weights. Raises if an adapter cannot represent the edit."""
        if self.merge != "linear" or not edits.has_plain_weights(self.method):
            raise BiasVecError("An adapter can only add a multiple of the vector. Export this edit as a whole model.")
        adapters.require_low_rank(self.vector.tree)
        return vectors.scale(self.vector, 1 if self.lam is None else -self.lam)

    def provenance(self) -> Json:
        """Describes how the weights were made, for the model card and for later checks."""
        of_the_file_alone = ("losses", "unfiltered", "is_added", DEBIAS)
        inherited = {name: value for name, value in self.vector.provenance.items() if name not in of_the_file_alone}
        of_the_edit = {
            "base": self.vector.base,
            "base_fingerprint": self.model.fingerprint,
            "lambda": self.lam,
            "merge": self.merge,
            "norm": float(vectors.norm(self.vector)),
            "health": self.assessment.health,
            "health_reason": self.assessment.reason,
            "history": edits_of(self.model),
            "dtype": None if self.form == "adapter" else self.form,
            **self._measure_rounding(),
            "trained_on": sorted({*self.vector.trained_on, *self.model.provenance.get("trained_on", ())}),
        }
        of_the_edit |= {} if self.ancestor else {"vector_fingerprint": self.vector.fingerprint}
        return {"method": BiasVector.name} | inherited | of_the_edit | ({DEBIAS: self.debias} if self.debias else {})

    def _measure_rounding(self) -> Json:
        """Returns the share of the edit that rounding loses, in each half-precision dtype and in the exported dtype."""
        weights = self.weights()
        shares = {dtype.name: rounding.share_lost(self.model.params, weights, dtype) for dtype in HALF_PRECISION}
        if (lost := shares.get(self.form)) is not None:
            log.warning(
                "Rounding to %s moves these weights by %.3g%% of the edit's norm. Any scores were measured before "
                "rounding. To keep the whole edit, export it as float32 or as an adapter.",
                *(self.form, 100 * lost),
            )
        elif (shares["bfloat16"] or 0) > _NOTABLE_ROUNDING:
            log.warning(
                "Rounding to bfloat16, as vLLM does by default, moves these weights by %.3g%% of the edit's norm. "
                "Load and serve this export as float32, as its card says.",
                100 * (shares["bfloat16"] or 0),
            )
        return {"lost_to_rounding": lost, "lost_in_half_precision": shares}


def of_file(model: ModelLike, vector: VectorLike, lam: float | None = None, merge: Merge | None = None) -> Export:
    """Returns the export of a vector that does not come from a grid. Weights that are in files are not read yet."""
    base = evaluation.as_model(model)
    return Export(base, evaluation.as_vector(vector, base), 1.0 if lam is None else lam, merge=merge or "linear")


def of_grid(
    subject: Subject,
    method: Method,
    study: Study,
    workdir: files.StrPath,
    onto: Model | None = None,
    again: bool = False,
) -> Export:
    """Returns the export of one of a grid's edits, rebuilt from its stored vectors, with the scores from the grid.

    `onto` is a model that was fine-tuned from the base, and is edited in its place. The scores are left out unless
    `onto` is the model that the grid scored.
    """
    if method.intervenes_on:
        cure = " In Python, `experiments.load_edit` gives its intervention, which `metrics.compare_fills` takes."
        if subject.fits and method.intervenes_on == "hidden":
            path = Store(workdir).kept_file(subject.fits[0])
            cure += f" The fitted projection is {path}: give that file to `biasvec eval --projection`."
        raise BiasVecError(
            f"{subject.method} changes the forward pass, which a Hugging Face folder cannot hold: the export would be "
            f"another model than the one that was scored.{cure}"
        )
    model = _as_scored(subject.settings.get(MADE_ON, subject.model), study)
    edit, stored = picking.rebuilt(subject, method, study, workdir)
    if edit.vector is None:
        raise BiasVecError(f"{subject.method} changes no weight, so there is nothing to export.")
    after_training = {name: value for name, value in subject.settings.items() if name in AFTER_TRAINING}
    if "norm" in after_training:
        after_training["scaled_to"] = after_training.pop("norm")  # On the card, `norm` is the measured norm.
    own = {name: value for name, value in subject.settings.items() if name in study.methods[subject.method].settings}
    provenance = (stored[0].provenance if stored else {}) | training_text(cast(list[Vector], stored))
    provenance |= {"method": subject.method_label, "category": subject.category, "seed": subject.seed}
    provenance["selection"] = after_training | own
    # The settings hold a hash of each file that the method read. The card gets its name instead, without the folders.
    data = {
        name: value
        for name, value in subject.settings.items()
        if name not in ("corpus", MADE_ON) and str(value) in study.names
    }
    provenance["selection"] |= {name: Path(study.names[value]).name for name, value in data.items()}
    if len(stored) > 1:
        corpora = dict.fromkeys(str(one.provenance["corpus"]) for one in stored if "corpus" in one.provenance)
        provenance |= {"corpus": " and ".join(corpora) or None, "training_runs": len(stored)}
        provenance |= {
            name: None for name in ("texts", "steps") if len({one.provenance.get(name) for one in stored}) > 1
        }
    vector = Vector(tensors.plain(edit.vector), study.names[model.identity], model.fingerprint, provenance)
    edited = Export(model, vector, subject.lam, method, merge=subject.merge)
    if onto or MADE_ON in subject.settings:
        edited = edited.onto(onto or _as_scored(subject.model, study), again)
    is_as_scored = not onto or picking.is_scored_as(onto, subject.model, study)
    return dataclasses.replace(edited, scores=study.about(subject)) if is_as_scored else edited


def _as_scored(identity: str, study: Study) -> Model:
    model = read(study.sources[identity])
    if not picking.is_scored_as(model, identity, study):
        raise BiasVecError(f"{model.source} has changed since the grid ran. Put the original model back there.")
    return dataclasses.replace(model, name=study.names[identity])
