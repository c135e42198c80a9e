"""The flags by which `apply` and `inspect` are told of one edit: a vector file, or a cell of a grid."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import MERGE_HELP, Merge
from biasvec_jax.settings.checks import require_lambdas
from biasvec_jax.storage.files import Json

if TYPE_CHECKING:
    from biasvec_jax.experiments.exporting import Export


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pick:
    model: Annotated[str | None, f"The vector's base. {common.MODEL_HELP}"] = None
    vector: Annotated[str | None, "A vector file, or the folder of a PEFT LoRA adapter."] = None
    lambda_: Annotated[float | None, "The multiple of the vector to subtract. For a file, 1 if unset."] = None
    merge: Annotated[Merge | None, f"{MERGE_HELP} For a file, linear if unset."] = None
    workdir: Annotated[str | None, "Take a cell of this grid, in place of --vector."] = None
    method: Annotated[str | None, "The cell's method. Name your own as module:attribute."] = None
    category: Annotated[str | None, "The cell's category."] = None
    seed: Annotated[int | None, "The cell's seed."] = None
    variant: Annotated[str | None, "The cell's variant, as `biasvec status` shows it."] = None

    def __post_init__(self) -> None:
        require_lambdas(self.lambda_)
        if bool(self.workdir) == bool(self.vector) or (self.vector and not self.model):
            raise BiasVecError("Give either --model and --vector, or --workdir.")
        if self.vector and (self.method, self.category, self.seed, self.variant) != (None,) * 4:
            raise BiasVecError("--method, --category, --seed and --variant pick a cell of --workdir, not of --vector.")

    def columns(self, method_label: str | None) -> Json:
        """The values that the cell's rows must have, apart from the model. None matches anything."""
        return {
            "method": method_label,
            "category": self.category and self.category.lower(),
            "merge": self.merge,
            "variant": self.variant,
            "seed": self.seed,
            "lambda": self.lambda_,
        }

    def of_file(self) -> "Export":
        """The edit by `vector`. Its weights are still unread."""
        from biasvec_jax.experiments.exporting import Export
        from biasvec_jax.models.model import read
        from biasvec_jax.vectors.storage import open_vector

        model = read(str(self.model))
        vector = open_vector(str(self.vector), model)
        return Export(model, vector, 1.0 if self.lambda_ is None else self.lambda_, merge=self.merge or "linear")
