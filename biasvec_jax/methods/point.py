"""What a method is given while a grid is planned, and the fits that it asks for there."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import optax

from biasvec_jax import vectors
from biasvec_jax.data.corpora import Corpus, as_corpus, count_words
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods.inputs import Inputs
from biasvec_jax.models import Model
from biasvec_jax.models.model import own_copy
from biasvec_jax.settings import Recipe, extensions
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import LanguageModelling, Objective, Resume
from biasvec_jax.training.language import PROTOCOL_VERSION, Run
from biasvec_jax.vectors.storage import Stored, Vector

if TYPE_CHECKING:
    from biasvec_jax.methods.base import Method

_WORDS_A_SENTENCE = 30
_DECLARATIONS = {
    "fit_corpus": '`fit_corpus: methods.FitCorpus = "wikitext2"`',
    "attribute_words": "`attribute_words: methods.GroupWords = None`",
}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """The slow part of a method: a vector or a projection that is made once and stored. A `Point` makes these.

    Attributes:
        key: a hash of all that decides it. Methods whose fits have the same key share the work.
        method, category, seed: what reports call it.
        kind: the class of its result.
        make: does the work, given the base on the devices and a place for checkpoints.
        size: its bytes on disk.
        cost: in the unit of `Metric.cost`.
        steps: of training.
        trained_on: the texts that it may learn from, which no metric may score.
        run: the training, if it is one, whose memory `--dry_run` estimates.
    """

    key: str
    method: str
    category: str | None
    seed: int | None
    kind: type[Stored]
    make: Callable[[Model, Resume | None], Stored]
    size: int
    cost: int = 0
    steps: int = 0
    trained_on: Sequence[str] = ()
    run: Run | None = None


class Point:
    """One method at one model, category and seed of a grid, with the data that the method's fields name.

    Attributes:
        model: the base. While a grid is planned, its weights are still on disk: `np.asarray` reads one of them.
        category, seed: None for a method that has none.
        method: the method, with the fields that depend on this point filled in.
    """

    def __init__(self, method: "Method", model: Model, category: str | None, seed: int | None, inputs: Inputs) -> None:
        self.method, self.model, self.category, self.seed = method, model, category, seed
        self._inputs = inputs
        self._computed = self._optimizers = 0  # They tell apart several fits of one method.
        self.method = method.at(self)

    def read(self, field: str) -> Any:
        """Returns the data that a field of the method names. The field's `Setting` has the function that loads it."""
        if field not in self._input_fields:
            raise BiasVecError(
                f"{self.method.name} reads `{field}`, which is not among its fields, so a change to that data would "
                f"not be noticed. Add the field {_DECLARATIONS.get(field, f'`{field}`')} to its dataclass."
            )
        return self._inputs.get(self.method.settings_owner, field).content

    @property
    def corpus(self) -> Corpus:
        """The sentences of the method's `corpus` that are in this category."""
        return self.read("corpus").only(self.category or "all")

    @property
    def fit_corpus(self) -> Corpus:
        """The general text that the method's field `fit_corpus` names."""
        return self.read("fit_corpus")

    @property
    def group_words(self) -> WordTuples:
        """This category's tuples of counterparts, such as (he, she), from the method's field `attribute_words`."""
        listed = self.read("attribute_words")
        if self.category not in listed:
            raise unknown("category of group words", str(self.category), listed)
        return listed[self.category]

    @property
    def recipe(self) -> Recipe:
        """The method's recipe."""
        if (recipe := self.method.settings_owner.recipe) is None:
            raise BiasVecError(f"{self.method.name} sets `recipe` to None, so it must pass one to `point.train`.")
        return recipe

    @property
    def settings(self) -> Json:
        """The settings that identify the method's results here, with a hash of each input."""
        inputs = {field: self._inputs.get(self.method.settings_owner, field) for field in self._input_fields}
        return self.method.recorded_settings({field: one.hash for field, one in inputs.items() if one.content})

    @property
    def _input_fields(self) -> list[str]:
        return [name for name, field in extensions.fields_of(self.method.settings_owner).items() if field.setting.read]

    def train(
        self,
        corpus: Corpus | Sequence[str] | None = None,
        recipe: Recipe | None = None,
        *,
        objective: Objective | None = None,
        optimizer: optax.GradientTransformation | None = None,
        dropout: tuple[float, float] | None = None,
        paired_with: Sequence[str] | None = None,
        shared_as: str | None = None,
    ) -> Fit:
        """Asks for a training run with this point's seed. With no arguments, it is the run of `bias_vector`.

        Args:
            corpus: by default, `self.corpus`.
            recipe: by default, `self.recipe`.
            objective, dropout, paired_with: as for `training.train`.
            optimizer: as for `training.train`. Build it from the method's fields, which are what tells two apart.
            shared_as: a name for the run, under which other methods can share it. By default, the method's.

        Returns:
            A fit whose result is the `Vector` θ_trained − θ, with every leaf, LayerNorm's too.
        """
        if all(given is None for given in (corpus, recipe, objective, optimizer, dropout, paired_with, shared_as)):
            shared_as = "bias_vector"
        texts = as_corpus(self.corpus if corpus is None else corpus)
        objective = objective or LanguageModelling()
        recipe = recipe or self.recipe
        run = Run(self.model, texts, recipe, self.seed or 0, dropout, paired_with, objective, optimizer)
        marks = {"unfiltered": True} | ({} if shared_as else self._marks)

        def make(model: Model, resume: Resume | None) -> Vector:
            trained = dataclasses.replace(run, model=model).train(resume)
            tree = trained.low_rank or vectors.diff(trained.params, model.params, vectors.EVERYTHING)
            provenance = trained.provenance | {"losses": trained.losses} | marks
            return Vector(tree, model.name, model.fingerprint, provenance)

        name = shared_as or self.method.name
        key: list[object] = [run.key, name, self.category]  # Two categories with equal texts must not share a folder.
        if optimizer:
            key.append([self.method.name, self.settings, self._optimizers])
            self._optimizers += 1
        elif not shared_as and self.method.version != 1:
            key.append(self.method.version)
        words_a_step = count_words(*texts.texts) * min(run.recipe.batch_size, len(texts)) // len(texts)
        return Fit(
            key=files.digest(key),
            method=name,
            category=self.category,
            seed=run.seed,
            kind=Vector,
            make=make,
            size=run.size,
            cost=3 * run.steps * words_a_step,  # The backward pass costs two forward ones.
            steps=run.steps,
            trained_on=texts.texts,
            run=run,
        )

    def compute(
        self, make: Callable[[Model], Stored | Params], kind: type[Stored] = Vector, *, sentences: int = 0
    ) -> Fit:
        """Asks for a result that needs no training. It is made again when any setting of the method changes.

        Args:
            make: computes it from the base, whose weights are then on the devices. It may return a bare tree.
            kind: `vectors.Vector` or `methods.Projection`.
            sentences: roughly how many sentences it embeds. The grid balances its shards by that.

        Returns:
            A fit whose result is of that kind.
        """

        def make_stored(model: Model, _: Resume | None) -> Stored:
            made = make(own_copy(model))
            stored = made if isinstance(made, Stored) else kind(made, model.name, model.fingerprint)
            if isinstance(stored, Vector):
                stored.provenance.update(self._marks)
            return stored

        place = (self.method.name, self.category, self.seed)
        key = [PROTOCOL_VERSION, self.model.identity, place, self.settings]
        if self._computed:
            key.append(self._computed)
        self._computed += 1
        inputs = [self.corpus if field == "corpus" else self.read(field) for field in self._input_fields]
        size = (
            4 * self.model.config.hidden_size**2 if kind is Projection else tensors.float32_size_of(self.model.params)
        )
        return Fit(
            key=files.digest(key),
            method=self.method.name,
            category=self.category,
            seed=self.seed,
            kind=kind,
            make=make_stored,
            size=size,
            cost=sentences * _WORDS_A_SENTENCE,
            trained_on=[text for found in inputs if isinstance(found, Corpus) for text in found.texts],
        )

    @property
    def _marks(self) -> Json:
        """What a vector's file has to say of this method, so that `--vector` does not apply it backwards."""
        return {} if self.method.has_lambda else {"is_added": True}
