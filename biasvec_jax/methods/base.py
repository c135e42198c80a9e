"""What every method offers."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

from biasvec_jax import vectors
from biasvec_jax.inference.interventions import InterventionLike, Projection
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.settings import MethodDefaults
from biasvec_jax.settings.extensions import Extension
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


class Method(Extension, abc.ABC):
    """What is fitted, and how that and λ become an edited model. It knows nothing of the store or of metrics.

    A grid calls `fits` while it plans, makes each fit once and stores it, calls `edit` on the results, and then
    `weights` for each λ. Between the last two it applies `--kinds`, `--layers`, `--paths`, `--norm` and combinations.

    Attributes:
        categories: it runs for each category of the corpus, for each that has group words, or with None just once.
        seeded: whether it runs for each seed.
        has_lambda: whether it runs for each λ. If not, subclass `FixedMethod`.
        is_control: a control is there to be compared with, and is never recommended.
        control_of: the names of the methods that a control is compared with. One that names none is compared with the
            method that it is a subclass of.
        own_defaults: its corpus, categories, values of λ and recipe, wherever the grid gives none.
        intervenes_on: what the `intervention` of its edits changes. A metric that cannot see that is refused.
        takes_low_rank: whether `edit` uses only the functions of `vectors`, and so can be given low-rank vectors as
            they are. If not, it gets them multiplied out.
    """

    categories: ClassVar[Literal["corpus", "group_words"] | None] = "corpus"
    seeded: ClassVar[bool] = True
    has_lambda: ClassVar[bool] = True
    is_control: ClassVar[bool] = False
    control_of: ClassVar[Sequence[str]] = ()
    own_defaults: ClassVar[MethodDefaults | None] = None
    intervenes_on: ClassVar[Literal["hidden", "log_probs"] | None] = None
    takes_low_rank: ClassVar[bool] = False

    @abc.abstractmethod
    def fits(self, point: Point) -> Sequence[Fit]:
        """Says what has to be trained or computed. It does none of that work itself.

        Args:
            point: the model, category and seed, and the grid's data.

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
        """Makes the edited weights. By default, θ − λV.

        Args:
            base: the pretrained weights θ.
            vector: the edit's vector V.
            lam: λ, or None if the method has none.

        Returns:
            Weights with the structure of `base`.
        """
        return vectors.apply(base, vector, lam)


class FixedMethod(Method):
    """A method with no λ. Its vector is the change that it makes, so its weights are θ + V."""

    has_lambda = False

    def weights(self, base: Params, vector: Params, lam: Any) -> Params:
        return vectors.apply(base, vector, -1.0)


class Base(FixedMethod):
    """The pretrained model, with which every edit is compared."""

    categories = None
    seeded = False

    def fits(self, point: Point) -> Sequence[Fit]:
        return []

    def edit(self, fitted: Fitted) -> Edit:
        return Edit()
