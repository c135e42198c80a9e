"""A method's default recipe that is settled only once the model and the flags are known."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from biasvec_jax.settings import Recipe

_LOW_RANK_RATE_FACTOR = 10  # LoRA's factors start small, and need a higher learning rate to move as far.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenRecipe(Recipe):
    """Remembers which values the user gave, so that `Method.at` can choose the others."""

    _given: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), repr=False)
    _defaults: Recipe = dataclasses.field(default=Recipe(), repr=False)

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(**dataclasses.asdict(recipe), _defaults=recipe)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(super().with_values(values), _given=(*self._given, *values.items()))

    def decisive(self) -> dict[str, object]:
        return {name: value for name, value in super().decisive().items() if not name.startswith("_")}


def settled(recipe: Recipe | None, defaults: Recipe) -> Recipe | None:
    """Completes an open recipe with `defaults`, at a higher learning rate for LoRA. Any other is kept as it is."""
    if not isinstance(recipe, OpenRecipe):
        return recipe
    # `dataclasses.replace` changes a value without going through `with_values`.
    unchanged = dataclasses.asdict(recipe._defaults)
    replaced = {name: getattr(recipe, name) for name, value in unchanged.items() if getattr(recipe, name) != value}
    given = dict(recipe._given) | replaced
    rate = defaults.learning_rate * (_LOW_RANK_RATE_FACTOR if given.get("lora_rank") else 1)
    return dataclasses.replace(defaults, learning_rate=rate).with_values(given)
