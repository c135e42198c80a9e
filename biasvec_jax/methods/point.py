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
from biasvec_jax.settings import Fitting, Grid, Recipe, extensions, fields
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import LanguageModelling, Objective, Resume
from biasvec_jax.training.language import PROTOCOL_VERSION, Run
from biasvec_jax.vectors.storage import Stored, Vector

if TYPE_CHECKING:
    from biasvec_jax.methods.base import Method

_WORDS_A_SENTENCE = 30
_OF_THE_OPTIMIZER = ("learning_rate", "warmup_steps", "weight_decay")  # The fields of a recipe that another replaces.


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
    """One method at one model, category and seed of a grid.

    It notes each input and setting that the method reads, and those become part of the results' identity. So a method
    cannot forget to declare one, and it must read them all in `fits`.

    Attributes:
        model: the base. While a grid is planned, its weights are unread: `np.asarray` reads one.
        category, seed: None for a method that has none.
    """

    def __init__(
        self, method: "Method", model: Model, category: str | None, seed: int | None, grid: Grid, inputs: Inputs
    ) -> None:
        self.model, self.category, self.seed = model, category, seed
        self._method, self._grid, self._inputs = method, grid, inputs
        self._read: Json = {}
        self._texts_read: dict[str, Sequence[str]] = {}
        self._computed = self._optimizers = 0  # They tell apart several results of one method.
        self._is_closed = False

    @property
    def corpus(self) -> Corpus:
        """The sentences of `--corpus` that are in this category."""
        corpus = self._input("corpus").only(self.category or "all")
        self._texts_read["corpus"] = corpus.texts
        return corpus

    @property
    def fit_corpus(self) -> Corpus:
        """The baselines' text, `--fit_corpus`."""
        corpus = self._input("fit_corpus")
        self._texts_read["fit_corpus"] = corpus.texts
        return corpus

    @property
    def group_words(self) -> WordTuples:
        """This category's tuples of counterparts, as (he, she), from `--attribute_words`."""
        listed = self._input("attribute_words")
        if self.category not in listed:
            raise unknown("category of group words", str(self.category), listed)
        return listed[self.category]

    @property
    def neutral_words(self) -> list[str]:
        """The words that should lean to no group, `--neutral_words`."""
        return self._input("neutral_words")

    @property
    def neutral_forms(self) -> dict[str, str]:
        """What stands for each group word in neutral text, `--neutral_forms`."""
        return self._input("neutral_forms")

    @property
    def fair_roles(self) -> list[str]:
        """The nouns for people that should suggest neither pronoun, `--fair_roles`."""
        return self._input("fair_roles")

    @property
    def fair_extra_corpus(self) -> Corpus | None:
        """All of `--fair_extra_corpus`, if one is named."""
        if not self._grid.fitting.fair_extra_corpus:
            return None
        corpus = self._input("fair_extra_corpus")
        self._texts_read["fair_extra_corpus"] = corpus.texts
        return corpus

    @property
    def recipe(self) -> Recipe:
        """The grid's recipe: `--epochs`, `--learning_rate` and so on."""
        self._note(self._grid.recipe.decisive())
        return self._grid.recipe

    @property
    def fit_recipe(self) -> Recipe:
        """The baselines' recipe: `--fit_epochs`, `--fit_learning_rate` and so on."""
        recipe = self._grid.fitting.recipe
        self._note({f"fit_{name}": value for name, value in recipe.decisive().items()})
        return recipe

    def setting(self, name: str) -> Any:
        """Returns the number of `settings.Fitting` that has this `name`, such as `fit_tuples`."""
        numbers = [flag.name for flag in fields.describe(Fitting) if flag.kind in (int, float, int | None)]
        if name not in numbers:
            raise BiasVecError(f"{unknown('setting', name, numbers)} Those of training are in `point.recipe`.")
        value = getattr(self._grid.fitting, name)
        self._note({name: value})
        return value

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
            objective: as for `training.train`.
            optimizer: the same. Build it from the method's attributes and this point, which alone tell two apart.
            dropout: the same.
            paired_with: the same.
            shared_as: a name for the run, under which other methods can share it. By default, the method's.

        Returns:
            A fit whose result is the `Vector` θ_trained − θ, with every leaf, LayerNorm's too.
        """
        if all(given is None for given in (corpus, recipe, objective, optimizer, dropout, paired_with, shared_as)):
            shared_as = "bias_vector"
        texts = as_corpus(self.corpus if corpus is None else corpus)
        objective = objective or LanguageModelling()
        recipe = recipe or (self._recipe_without_optimizer() if optimizer else self.recipe)
        run = Run(self.model, texts, recipe, self.seed or 0, dropout, paired_with, objective, optimizer)
        marks = {"unfiltered": True} | ({} if shared_as else self._marks)

        def make(model: Model, resume: Resume | None) -> Vector:
            trained = dataclasses.replace(run, model=model).train(resume)
            tree = trained.low_rank or vectors.diff(trained.params, model.params, vectors.EVERYTHING)
            provenance = trained.provenance | {"losses": trained.losses} | marks
            return Vector(tree, model.name, model.fingerprint, provenance)

        name = shared_as or self._method.name
        key: list[object] = [run.key, name, self.category]  # Two categories with equal texts must not share a folder.
        if optimizer:
            key.append([self._method.name, self._read | extensions.all_settings(self._method), self._optimizers])
            self._optimizers += 1
        elif not shared_as and self._method.version != 1:
            key.append(self._method.version)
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
        """Asks for a result that needs no training. It is made again when anything that was read so far changes.

        Args:
            make: computes it from the base, whose weights are then on the devices. It may return a bare tree.
            kind: `vectors.Vector` or `baselines.Projection`.
            sentences: about how many it embeds, to balance shards with.

        Returns:
            A fit whose result is of that kind.
        """

        def make_stored(model: Model, _: Resume | None) -> Stored:
            made = make(own_copy(model))
            stored = made if isinstance(made, Stored) else kind(made, model.name, model.fingerprint)
            if isinstance(stored, Vector):
                stored.provenance.update(self._marks)
            return stored

        place = (self._method.name, self.category, self.seed)
        key = [PROTOCOL_VERSION, self.model.identity, place, self._read | extensions.all_settings(self._method)]
        if self._computed:
            key.append(self._computed)
        self._computed += 1
        size = (
            4 * self.model.config.hidden_size**2 if kind is Projection else tensors.float32_size_of(self.model.params)
        )
        return Fit(
            key=files.digest(key),
            method=self._method.name,
            category=self.category,
            seed=self.seed,
            kind=kind,
            make=make_stored,
            size=size,
            cost=sentences * _WORDS_A_SENTENCE,
            trained_on=[text for texts in self._texts_read.values() for text in texts],
        )

    @property
    def _marks(self) -> Json:
        """What a vector's file has to say of this method, so that `--vector` does not apply it backwards."""
        return {} if self._method.has_lambda else {"is_added": True}

    def _recipe_without_optimizer(self) -> Recipe:
        """The grid's recipe, less the settings that play no part beside another optimiser."""
        recipe = dataclasses.replace(self._grid.recipe, **{name: getattr(Recipe, name) for name in _OF_THE_OPTIMIZER})
        self._note({name: value for name, value in recipe.decisive().items() if name not in _OF_THE_OPTIMIZER})
        return recipe

    def _input(self, setting: str) -> Any:
        found = self._inputs.get(self._grid, setting)
        self._note({setting: found.hash})
        return found.content

    def _note(self, settings: Json) -> None:
        if self._is_closed:
            raise BiasVecError(
                f"{self._method.name} reads {next(iter(settings))} after its `fits` has returned, where a change to it "
                "would not be noticed. Read it in `fits`, and hand the value to the function that needs it."
            )
        self._read |= settings


def planned_as(point: Point, method: "Method") -> Point:
    """Makes the point ask for its fits in another method's name, so that the two share them."""
    point._method = method
    return point


def close(point: Point) -> Json:
    """Returns the inputs and settings that were read at the point, and refuses any further reading."""
    point._is_closed = True
    return point._read
