"""Controls: what an edit must beat before its effect is credited to the method. Each is a function of a method."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from biasvec_jax import vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.methods.base import Edit, Fitted, Method
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.runtime import randomness
from biasvec_jax.settings import extensions, identity
from biasvec_jax.storage.files import Json

FitsFunction = Callable[[Any, Point], Sequence[Fit]]
EditFunction = Callable[[Any, Fitted], Edit]


def control(
    method: Method | type[Method],
    name: str,
    *,
    fits: FitsFunction | None = None,
    edit: EditFunction | None = None,
    description: str = "",
) -> Method:
    """Makes a control of a method, by replacing its `fits`, its `edit`, or both.

    The control has the method's fields, so the method's flags set both. It is compared with no other method, and it is
    never recommended.

    Args:
        method: a method, or its class.
        name: what results call the control.
        fits: takes the method and a `Point`. By default, the control shares the method's training runs.
        edit: takes the method and the `Fitted` results. By default, the method's own `edit`.
        description: a sentence with which a report introduces the control.

    Example:
        def flipped(method, fitted):
            return Edit(vectors.scale(method.edit(fitted).vector, -1))

        grid = Grid(methods=(BiasVector, control(BiasVector, "flipped", edit=flipped)))
    """
    owner = extensions.instantiate(method)
    if owner.is_control:
        raise BiasVecError(f"{owner.name} is a control itself, so it cannot have one.")
    return Control(owner, name, fits, edit, description)


def random_like(method: Method | type[Method], name: str | None = None) -> Method:
    """Makes a method's matched control: a random vector with the norm that the method's vector has in each leaf.

    Args:
        method: a method that changes weights, or its class.
        name: what results call the control. By default, the method's name followed by `_random`, which also stands
            for this control on the command line.

    Example:
        grid = Grid(methods=(BiasVector, random_like(BiasVector)))
    """
    if method.intervenes_on:
        raise BiasVecError(f"{method.name} changes the forward pass, so no random vector is like it.")
    description = f"A random vector of the same size as the vector of {method.name}."
    return control(method, name or f"{method.name}_random", edit=_random_direction, description=description)


def _random_direction(method: Method, fitted: Fitted) -> Edit:
    """Each seed and category has its own direction. If they shared one, their combination would be no control."""
    vector: Any = method.edit(fitted).vector
    return Edit(vectors.random_like(vector, int(randomness.fold(fitted.seed or 0, str(fitted.category)))))


class Control(Method):
    """What `control` returns."""

    is_control = True

    def __init__(
        self, owner: Method, name: str, fits: FitsFunction | None, edit: EditFunction | None, description: str
    ) -> None:
        self.name, self._fits, self._edit, self._description = name, fits, edit, description
        self._users_code = [function for function in (fits, edit) if function and _is_users(function)]
        takes_low_rank = not self._users_code and (owner.takes_low_rank or type(owner).edit is Method.edit)
        vars(self).update(control_of=(owner.name,), takes_low_rank=takes_low_rank, **_inherited_from(owner))

    @property
    def settings_owner(self) -> Method:
        return vars(self)["_owner"]

    @property
    def description(self) -> str:
        return self._description

    @property
    def is_built_in(self) -> bool:
        return self.settings_owner.is_built_in and not self._users_code

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return self._of(self.settings_owner.with_values(values))

    def at(self, point: Point) -> Self:
        return self._of(self.settings_owner.at(point))

    def recorded_settings(self, input_hashes: Mapping[str, str] | None = None) -> Json:
        functions = [getattr(one, "func", one) for one in self._users_code]
        code = {self.name + identity.CODE: identity.code_hash(functions, self._users_code)} if functions else {}
        return self.settings_owner.recorded_settings(input_hashes) | code

    def fits(self, point: Point) -> Sequence[Fit]:
        if self._fits:
            return self._fits(self.settings_owner, point)
        of_owner = copy.copy(point)
        of_owner.method = self.settings_owner  # The fits are asked for in the method's name, so the two share them.
        return self.settings_owner.fits(of_owner)

    def edit(self, fitted: Fitted) -> Edit:
        return self._edit(self.settings_owner, fitted) if self._edit else self.settings_owner.edit(fitted)

    def _of(self, owner: Method) -> Self:
        changed = copy.copy(self)
        vars(changed).update(_inherited_from(owner))
        return changed


def _inherited_from(owner: Method) -> Json:
    names = ("categories", "lambdas", "seeded", "intervenes_on", "can_generate", "weights")
    return {"_owner": owner} | {name: getattr(owner, name) for name in names}


def _is_users(function: Any) -> bool:
    return extensions.is_users(getattr(function, "func", function))
