"""The points of `--sweep`: every combination of the values that it gives some settings."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.experiments import loading
from biasvec_jax.settings import Grid, fields, parsing
from biasvec_jax.storage.files import Json


def points(grid: Grid) -> list[Json]:
    """Returns the swept settings' values at each point. With no sweep there is one point, and it is empty.

    The values in `grid.sweep` may still be text, as the flag gives them.
    """
    flags = {flag.name: flag for flag in fields.leaves(fields.describe(Grid))}
    if grid.sweep.keys() - flags.keys():
        flags = loading.built_in_flags() | loading.flags_of(grid.methods, grid.scoring.metrics) | flags
    scalars = [
        name for name, flag in flags.items() if parsing.is_parsable(flag.kind) and not parsing.is_list(flag.kind)
    ]
    for name in grid.sweep.keys() - set(scalars):
        if name in flags:
            raise BiasVecError(
                f"--sweep takes a setting with one value, and --{name} is a list. Give the values to --{name} instead."
            )
        unused = loading.built_in_flags().keys() - loading.flags_of(grid.methods, grid.scoring.metrics).keys()
        of_launch = [one for one in scalars if one not in unused]
        raise BiasVecError(
            f"{unknown('setting for --sweep', name, of_launch)} In your own class, only annotated fields are settings."
        )
    axes = {name: _typed(name, values, parsing.item_type(flags[name].kind)) for name, values in grid.sweep.items()}
    grid.require_within_limit(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def grid_at(grid: Grid, point: Json) -> Grid:
    """Returns the grid with the point's values in place of its own."""
    changes = fields.changes(grid, fields.describe(Grid), point)
    changes |= {"settings": dict(grid.settings) | point, "sweep": {}}
    return dataclasses.replace(grid, **changes)


def _typed(name: str, values: Sequence[Any], kind: Any) -> list[Any]:
    """Returns the distinct values, with strings parsed as the flag would parse them, including ranges."""
    typed = []
    for value in values:
        try:
            if isinstance(value, str):
                typed += parsing.expand(value, kind)
            else:
                value = value.item() if hasattr(value, "item") else value  # Converts a NumPy scalar.
                typed.append(float(value) if kind is float and value is not None else value)
        except (ValueError, BiasVecError) as error:
            raise BiasVecError(f"--sweep={name}={value}: {error}") from error
    return list(dict.fromkeys(typed))
