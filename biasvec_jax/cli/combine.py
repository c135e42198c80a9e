"""Combine several vectors that were made from the same base model into one."""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Execution
from biasvec_jax.settings.checks import require_seeds, require_some
from biasvec_jax.settings.choices import Rule
from biasvec_jax.settings.groups import Merging


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    vectors: Annotated[
        list[str], "The vector files. A file that is named twice counts twice. For --rule=orthogonal, order matters."
    ]
    rule: Annotated[Rule, "How the vectors are combined."]
    out: Annotated[str, "The vector file to write."]
    merging: Merging = Merging()
    seed: Annotated[int, "Decides which entries --rule=dare keeps."] = 0
    execution: Execution = Execution()
    overwrite: common.Overwrite = False
    format: common.Format = "table"

    def __post_init__(self) -> None:
        require_some(vectors=self.vectors)
        require_seeds(self.seed)


def run(options: Options) -> None:
    from biasvec_jax import vectors
    from biasvec_jax.experiments.edits import require_subtractable
    from biasvec_jax.vectors import combining, storage

    vectors.Vector.check_destination(options.out, options.overwrite)
    is_entrywise = options.rule in ("sum", "mean", "consensus")  # These rules load one tensor at a time.
    parts = [storage.open_vector(path) if is_entrywise else vectors.Vector.load(path) for path in options.vectors]
    for path, part in zip(options.vectors, parts, strict=True):
        require_subtractable(part, [1])
        if part.base_fingerprint != parts[0].base_fingerprint:
            raise BiasVecError(
                f"{path} was made from {part.base}, and {options.vectors[0]} from other weights ({parts[0].base}). "
                "Only vectors of one base can be combined."
            )
    norms = [float(vectors.norm(part.tree)) for part in parts]
    norm, density = options.merging.norm, options.merging.density
    trees = [combining.with_norm(part.tree, norm, path) for path, part in zip(options.vectors, parts, strict=True)]
    tree = combining.by_rule(options.rule, trees, density, options.seed)

    recipe = {"rule": options.rule, "vectors": options.vectors, "scaled_to": norm}
    recipe |= {"density": density} if options.rule in ("ties", "dare") else {}
    recipe |= {"seed": options.seed} if options.rule == "dare" else {}
    vectors.Vector.of_parts(tree, parts, recipe).save(options.out, options.overwrite)
    summary = {"out": options.out, "norms_given": norms, "norm": float(vectors.norm(tree))}
    common.print_summary(summary, options.format)
