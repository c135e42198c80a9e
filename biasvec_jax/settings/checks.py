"""Checks of the values that users give as settings or arguments. Each refuses a bad one by its name."""

import math
import typing
from collections.abc import Collection, Sized
from typing import Any, Literal

from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings import fields, parsing

_LARGEST_FLOAT32 = 3.4028234e38


def require_some(**lists: Sized | None) -> None:
    """Refuses an empty list. None stands for unset, and passes."""
    for name, values in lists.items():
        if values is not None and not len(values):
            raise BiasVecError(f"{name} is empty, and must name at least one.")


def require_choice(name: str, value: object, kind: Any) -> None:
    """If `kind` is a `Literal`, or an optional one, refuses a value that is not among its choices."""
    kind = kind if value is None else parsing.without_none(kind)
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        raise unknown(f"value of {name}", str(value), typing.get_args(kind))


def require_types(settings: object) -> None:
    """Checks settings that were made in Python as the parser checks flags: choices are known, and lists are lists."""
    for name, (kind, _) in fields.declared(type(settings)).items():
        value = getattr(settings, name)
        if isinstance(value, str) and value in parsing.keywords_of(kind):
            continue
        if not parsing.is_list(kind) or (value is None and parsing.without_none(kind) is not kind):
            require_choice(name, value, kind)
        elif isinstance(value, str) or not isinstance(value, Collection):
            raise BiasVecError(f"{name} is {value!r}, and must be a tuple, as ({value!r},).")
        else:
            for item in value:
                require_choice(name, item, parsing.item_type(kind))


def require_instance(name: str, value: object, kind: Any) -> None:
    """Refuses a value that is neither None nor of this class."""
    if value is not None and not isinstance(value, kind):
        wanted = " or ".join(one.__name__ for one in typing.get_args(kind) or [kind])
        raise BiasVecError(f"{name} must be of the type {wanted}, not {type(value).__name__}: {value!r:.60}")


def require_seeds(*seeds: int) -> None:
    """Refuses a seed that does not fit in 32 bits."""
    for seed in seeds:
        if not 0 <= seed < 2**32:
            raise BiasVecError(f"The seed is {seed}, and must lie between 0 and {2**32 - 1}.")


def require_lambdas(*lambdas: float | None) -> None:
    """Refuses a λ that is not finite in float32."""
    for lam in lambdas:
        if lam is not None and not hasattr(lam, "__float__"):
            raise BiasVecError(f"λ must be a number, not {lam!r:.60}. Only `vectors.apply` takes a tree of λ.")
        if lam is not None and not abs(lam) <= _LARGEST_FLOAT32:
            raise BiasVecError(f"λ is {lam:g}, which is beyond float32's {_LARGEST_FLOAT32:.2g}.")


def require_at_least(least: float, **values: float | None) -> None:
    """Refuses a value below `least`, or not finite. None stands for unset, and passes."""
    for name, value in values.items():
        if value is not None and not least <= value < math.inf:
            raise BiasVecError(f"{name} is {value}, and must be a finite number of at least {least}.")


def require_an_edit(
    vector: object, lambdas: Collection[float], methods: Sized, projection: object, merge: str, onto: object
) -> None:
    """Refuses the arguments of `experiments.evaluate` that say how to apply an edit, if no edit is given."""
    for name, values in (("lambdas", lambdas), ("methods", methods)):
        if isinstance(values, str) or not isinstance(values, Collection):
            raise BiasVecError(f"{name} must be a list, as [{values!r:.60}].")
    require_lambdas(*lambdas)
    has_vector = vector is not None or len(methods)
    if onto is not None and not has_vector and projection is None:
        raise BiasVecError("--onto needs an edit of --model, such as a --vector. To score it alone, make it --model.")
    if (len(lambdas) or merge != "linear") and not has_vector:
        raise BiasVecError(f"--{'lambdas' if len(lambdas) else 'merge'} needs a --vector.")
