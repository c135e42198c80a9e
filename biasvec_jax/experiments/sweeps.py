"""The points of `--sweep`: every combination of the values that it gives some settings."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings import Grid, PartialRecipe, extensions, fields
from biasvec_jax.storage.files import Json

Settings = TypeVar("Settings")


def points(grid: Grid, load_extensions: Callable[[], Sequence[extensions.Extension]]) -> list[Json]:
    """The swept settings' values at each point. With no sweep there is one point, and it is empty.

    Args:
        grid: the values in its `sweep` may still be text, as a flag gives them.
        load_extensions: gives the grid's methods and metrics. It is called only for a name that is no flag.
    """
    kinds = {flag.name: flag.kind for flag in fields.leaves(fields.describe(Grid))}
    if grid.sweep.keys() - kinds.keys():
        for extension in load_extensions():
            for name, value in extensions.scalar_settings(extension).items():
                kinds.setdefault(name, _kind_like(value, grid.sweep.get(name, ())))

    scalars = [name for name, kind in kinds.items() if typing.get_origin(kind) not in (tuple, Mapping)]
    axes = {}
    for name, values in grid.sweep.items():
        if name in kinds and name not in scalars:
            raise BiasVecError(f"--sweep takes a setting with one value, and --{name} is a list. Give it there.")
        if name not in kinds:
            raise unknown("setting for --sweep", name, scalars)
        axes[name] = _typed(name, values, kinds[name])
    grid.require_within_limit(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def grid_at(grid: Grid, point: Json) -> Grid:
    """The grid with the point's values in place of its own."""
    return _replaced(grid, fields.describe(Grid), point | {"sweep": {}})


def _replaced(settings: Settings, flags: Sequence[fields.Flag], values: Json) -> Settings:
    changes: Json = {}
    for flag in flags:
        if flag.members:
            changes[flag.field] = _replaced(getattr(settings, flag.field), flag.members, values)
        elif flag.name in values:
            changes[flag.field] = values[flag.name]
    if isinstance(settings, PartialRecipe):
        changes["given"] = settings.given | changes.keys()
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def _typed(name: str, values: Sequence[Any], kind: Any) -> list[Any]:
    """The distinct values, with text read as the flag would read it, ranges included."""
    kind = next(part for part in (*typing.get_args(kind), kind) if not isinstance(part, str))  # Without `| None`.
    typed = []
    for value in values:
        try:
            if isinstance(value, str):
                typed += fields.expand(value, kind)
            else:
                value = value.item() if hasattr(value, "item") else value  # A number of NumPy's.
                typed.append(float(value) if kind is float and value is not None else value)
        except (ValueError, BiasVecError) as error:
            raise BiasVecError(f"--sweep={name}={value}: {error}") from error
    return list(dict.fromkeys(typed))


def _kind_like(default: Any, values: Sequence[Any]) -> type:
    """The type of an attribute, which may have no annotation. A whole or unset default may stand for any number."""
    if isinstance(default, bool | float | str):
        return type(default)
    for kind in (int, float):
        try:
            for value in values:
                fields.expand(str(value), kind)
        except ValueError:
            continue
        return kind
    return str if default is None else float
