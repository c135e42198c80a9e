"""Take the difference between a trained model and its base."""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.settings import Selection


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[str, f"The base model. {common.MODEL_HELP}"]
    tuned: Annotated[str, "The same model after more training, by `biasvec train` or by PyTorch, or a LoRA adapter."]
    out: Annotated[str, "The vector file to write, in safetensors format."]
    selection: Selection = Selection()
    overwrite: common.Overwrite = False
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import vectors
    from biasvec_jax.models import adapters
    from biasvec_jax.models.model import read
    from biasvec_jax.vectors import filters, storage

    vectors.Vector.check_destination(options.out, options.overwrite)
    base = read(options.model)
    where = filters.from_selection(options.selection, base.params)
    if adapters.is_adapter(options.tuned):
        vector = storage.of_adapter(base, options.tuned, where)
    else:
        vector = vectors.Vector.between(base, read(options.tuned), where)
    vector.provenance["selection"] = dataclasses.asdict(options.selection)
    vector.save(options.out, options.overwrite)
    chosen = [where.accepts(leaf) for leaf in filters.leaves(base.params)]
    summary = {
        "out": options.out,
        "base_fingerprint": vector.base_fingerprint,
        "leaves": sum(chosen),
        "leaves_left_out": chosen.count(False),
        "norm": float(vectors.norm(vector.tree)),
        "peak_learning_rate": vector.provenance.get("peak_learning_rate"),
    }
    common.print_summary(summary, options.format)
