"""The interface of a method."""

import abc
import dataclasses
import inspect
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from biasvec_jax import vectors
from biasvec_jax.inference.interventions import InterventionLike, Projection
from biasvec_jax.methods.inputs import FitCorpus, read_corpus
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.settings import Recipe, Setting, extensions, grid, identity
from biasvec_jax.settings.extensions import Extension
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params, Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """What a method does to its base, at every λ.

    Attributes:
        vector: a tree that `Method.weights` turns into weights. With none, the weights stay as they are.
        intervention: a change to the forward pass.
    """

    vector: Tree | None = None
    intervention: InterventionLike = None


class Fitted(list[Any]):
    """The results of a method's `fits` at one point, in order: each a `Vector` or a `Projection`.

    Attributes:
        category, seed: those of the point.
    """

    def __init__(self, results: Iterable[Any], category: str | None, seed: int | None) -> None:
        super().__init__(results)
        self.category, self.seed = category, seed


@typing.dataclass_transform(kw_only_default=True)
class _InheritsFields(Extension):
    """Lets `@dataclasses.dataclass` on a subclass see the fields of its bases, as keyword-only fields.

    `Method` cannot simply be a dataclass, because Python would then allow only frozen subclasses, or only mutable ones.
    """

    def __init_subclass__(cls) -> None:
        own, inherited = inspect.get_annotations(cls), dict[str, Any]()
        for base in filter(lambda base: issubclass(base, Extension), cls.__bases__):
            for name, field in extensions.fields_of(base).items():
                if name not in own and (name in vars(cls) or name not in getattr(base, "__dataclass_fields__", ())):
                    inherited[name] = ClassVar[None] if vars(cls).get(name, ...) is None else field.kind
        cls.__annotations__ = own | {"_": dataclasses.KW_ONLY} | inherited


class Method(_InheritsFields, abc.ABC):
    """A way to edit a model: what is trained or fitted, and how the result and λ become an edited model.

    A grid calls `fits` while it plans, makes each fit once and stores it, calls `edit` on the results, and then
    `weights` for each λ. Between the last two it applies `--kinds`, `--layers`, `--paths`, `--norm` and combinations.

    Make your subclass a dataclass. It inherits the four fields below, and can give them other defaults. It drops one
    that it has no use for by setting it to None, with no annotation. With `categories = None`, it runs only once.

    Attributes:
        seeded: whether it runs for each seed.
        is_control: a control is there to be compared with, and is never recommended. See `methods.control`.
        control_of: the names of the methods that a control is compared with. By default, the one that it subclasses.
        intervenes_on: what the `intervention` of its edits changes. A metric that cannot see that change is refused.
        can_generate: False if that intervention has a `prefix`. A metric that generates text is then refused.
        takes_low_rank: whether `edit` uses only the functions of `vectors`, and so can be given low-rank vectors as
            they are. If not, it gets them multiplied out.
    """

    corpus: Annotated[str | None, Setting(grid.CORPUS_HELP, shared="corpus", read=read_corpus)] = "stereoset"
    recipe: Annotated[Recipe | None, Setting(shared="")] = Recipe()
    categories: Annotated[
        tuple[str, ...] | None, Setting(grid.CATEGORIES_HELP, shared="categories", counts="never")
    ] = ("all",)
    lambdas: Annotated[tuple[float, ...] | None, Setting(grid.LAMBDAS_HELP, shared="lambdas", counts="never")] = (
        *(1.0, 10.0, 100.0),
    )

    seeded: ClassVar[bool] = True
    is_control: ClassVar[bool] = False
    control_of: ClassVar[Sequence[str]] = ()
    intervenes_on: ClassVar[Literal["hidden", "log_probs"] | None] = None
    can_generate: ClassVar[bool] = True
    takes_low_rank: ClassVar[bool] = False

    @property
    def has_lambda(self) -> bool:
        """Whether it runs for each λ. For a method without one, subclass `FixedMethod`."""
        return self.lambdas is not None

    @property
    def settings_owner(self) -> "Method":
        """The method whose fields it runs with. That is itself or, for a control, the method that it belongs to."""
        return self

    def at(self, point: Point) -> Self:
        """Returns the method with the fields that depend on the `point` filled in. By default there are none."""
        return self

    def recorded_settings(self, input_hashes: Mapping[str, str] | None = None) -> Json:
        """Returns the settings that identify its results, given a hash of the data that each of its fields names."""
        return identity.settings_of(self, input_hashes)

    @abc.abstractmethod
    def fits(self, point: Point) -> Sequence[Fit]:
        """Says what has to be trained or computed, without doing that work.

        Args:
            point: the model, category and seed, and the data that the method's fields name.

        Returns:
            Any number of results of `point.train` and `point.compute`.
        """

    def edit(self, fitted: Fitted) -> Edit:
        """Makes the edit. By default that is the one fit as it is.

        Args:
            fitted: a list of the results of `fits`, which also has the point's `category` and `seed`.

        Returns:
            A vector, a change to the forward pass, or both.
        """
        (only,) = fitted
        return Edit(intervention=only) if isinstance(only, Projection) else Edit(vector=only)

    def weights(self, base: Params, vector: Params, lam: Any) -> Params:
        """Returns the edited weights, by default θ − λV. `lam` is None for a method that has no λ."""
        return vectors.apply(base, vector, lam)


class FixedMethod(Method):
    """A method with no λ. Its vector is the change that it makes, so its weights are θ + V."""

    lambdas = None

    def weights(self, base: Params, vector: Params, lam: Any) -> Params:
        return vectors.apply(base, vector, -1.0)


@dataclasses.dataclass(kw_only=True)
class Baseline(FixedMethod):
    """A method with no λ that learns from general text, as the paper's baselines do.

    The shared flags of its recipe start with `fit_`, as in `--fit_epochs`, so `--epochs` does not change it.
    """

    corpus = None
    fit_corpus: FitCorpus = "wikitext2"
    recipe: Annotated[Recipe | None, Setting(shared="fit_")] = Recipe(
        epochs=3, batch_size=64, learning_rate=5e-5, warmup_steps=0, weight_decay=0.0, max_length=128
    )
    categories: tuple[str, ...] | None = ("gender",)


class Base(FixedMethod):
    """The pretrained model, with which every edit is compared."""

    corpus = recipe = categories = None
    seeded = False

    def fits(self, point: Point) -> Sequence[Fit]:
        return []

    def edit(self, fitted: Fitted) -> Edit:
        return Edit()
