"""The flags with which `apply` and `inspect` pick one edit: a vector file, or a cell of a grid."""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.settings.choices import Merge
from biasvec_jax.settings.grid import MERGE_HELP
from biasvec_jax.storage.files import Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pick:
    model: Annotated[str | None, f"The vector's base model. {common.MODEL_HELP}"] = None
    vector: Annotated[str | None, "A vector file, or the folder of a PEFT LoRA adapter."] = None
    lambda_: Annotated[float | None, "The multiple of the vector to subtract. With --vector, 1 by default."] = None
    merge: Annotated[Merge | None, f"{MERGE_HELP} With --vector, linear by default."] = None
    workdir: Annotated[str | None, "Take a cell of this grid, in place of --vector."] = None
    method: Annotated[str | None, "The cell's method. Name your own as module:attribute."] = None
    category: Annotated[str | None, "The cell's category."] = None
    seed: Annotated[int | None, "The cell's seed."] = None
    variant: Annotated[str | None, "The cell's variant, as `biasvec status` shows it."] = None

    @property
    def columns(self) -> Json:
        """The flags that pick a cell, under the names that `experiments.export` takes."""
        names = ("model", "method", "category", "seed", "merge", "variant")
        return {name: getattr(self, name) for name in names} | {"lam": self.lambda_}
