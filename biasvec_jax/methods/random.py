"""The control that any method can have: a random vector of the size of its own."""

from collections.abc import Sequence
from typing import Any

from biasvec_jax import vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.methods.base import Edit, Fitted, Method
from biasvec_jax.methods.point import Fit, Point, planned_as
from biasvec_jax.runtime import randomness
from biasvec_jax.settings import extensions
from biasvec_jax.storage.files import Json


def random_like(method: Method | type[Method], name: str | None = None) -> Method:
    """Makes a method's matched control: a random vector with the norm that the method's vector has in each leaf.

    The control shares the method's training runs, settings and values of λ, and is compared with no other method.

    Args:
        method: a method that changes weights, or its class.
        name: what results call the control. By default, the method's name followed by `_random`.

    Returns:
        A method to put into `Grid.methods`. On the command line, `NAME_random` stands for it.

    Example:
        grid = Grid(methods=(BiasVector, random_like(BiasVector)))
    """
    owner = extensions.instantiate(method)
    if owner.intervenes_on or owner.is_control:
        what = "is a control itself" if owner.is_control else "changes the forward pass"
        raise BiasVecError(f"{owner.name} {what}, so no random vector is like it.")
    return RandomLike(owner, name or f"{owner.name}_random")


class RandomLike(Method):
    """It is seeded by the seed and the category. With one direction for all, a combination would be no control."""

    owner: Method
    is_control = True

    def __init__(self, owner: Method, name: str) -> None:
        self.owner, self.name = owner, name
        inherited = ("categories", "seeded", "has_lambda", "own_defaults", "weights")
        vars(self).update({attribute: getattr(owner, attribute) for attribute in inherited})
        vars(self).update(
            control_of=(owner.name,), takes_low_rank=owner.takes_low_rank or type(owner).edit is Method.edit
        )

    @property
    def settings(self) -> Json:
        return extensions.all_settings(self.owner)

    def fits(self, point: Point) -> Sequence[Fit]:
        return self.owner.fits(planned_as(point, self.owner))

    def edit(self, fitted: Fitted) -> Edit:
        vector: Any = self.owner.edit(fitted).vector
        return Edit(vectors.random_like(vector, int(randomness.fold(fitted.seed or 0, str(fitted.category)))))


def with_settings(method: Method, settings: Json) -> Method:
    """`extensions.with_settings`, which for a random control changes the method that it belongs to."""
    if isinstance(method, RandomLike):
        return RandomLike(extensions.with_settings(method.owner, settings), method.name)
    return extensions.with_settings(method, settings)


def is_built_in(method: Method) -> bool:
    """Whether its name alone loads it."""
    return extensions.is_built_in(method.owner if isinstance(method, RandomLike) else method)
