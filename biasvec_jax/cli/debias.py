"""Debias a model in one step: measure its bias, train an edit, search for λ, check its health, and export it.

The method depends on the kind of model. If no edit qualifies, nothing is exported and the exit status is 3.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from biasvec_jax.cli import common, flags
from biasvec_jax.settings import Budget, Execution, Recipe
from biasvec_jax.settings.choices import Precision
from biasvec_jax.settings.grid import FIT_CORPUS_HELP
from biasvec_jax.settings.groups import HEALTH_CORPUS_HELP, QUERIES_HELP
from biasvec_jax.storage.files import StrPath

if TYPE_CHECKING:
    from biasvec_jax.debiasing import Debiased

NOTHING_QUALIFIES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: common.ModelName
    out: Annotated[str, "The Hugging Face folder to write."]
    groups: Annotated[
        tuple[str, ...],
        "Out of gender, race, religion, nationality, sexuality, disability, age and names, or tables with the columns "
        "group and term. A masked or causal model takes one of the first three. Unset, gender for a language model, "
        "and otherwise all eight.",
    ] = ()
    texts: Annotated[
        str | None,
        "A file of texts like those that the model will meet, each with the slot {term} or with a term in it. For a "
        "masked or causal model, any text, on which its health is then judged.",
    ] = None
    queries: Annotated[str | None, QUERIES_HELP] = None
    seed: Annotated[int, "The seed of training."] = 0
    workdir: Annotated[str | None, "The folder for the results. Unset, the name of --out followed by -run."] = None
    fit_corpus: Annotated[str | None, f"{FIT_CORPUS_HELP} Unset, wikitext2."] = None
    health_corpus: Annotated[str | None, HEALTH_CORPUS_HELP] = None
    recipe: Recipe | Mapping[str, Any] | None = None
    scoring_precision: Annotated[Precision, "Of scoring's matrix products."] = "float32"
    budget: Budget = Budget()
    execution: Execution = Execution()
    data_dir: common.DataDir = None
    overwrite: common.Overwrite = False
    format: common.Format = "table"


def run(options: Options) -> int:
    from biasvec_jax import data, debiasing

    common.start_jax()
    grid = debiasing.grid_for(options.model, options.groups, options.texts, options.queries, options.seed)
    scoring = dataclasses.replace(
        grid.scoring,
        scoring_precision=options.scoring_precision,
        health_corpus=options.health_corpus or grid.scoring.health_corpus,
    )
    grid = dataclasses.replace(grid, recipe=options.recipe, fit_corpus=options.fit_corpus, scoring=scoring)
    given = {name: getattr(options, name) for name in ("workdir", "budget", "overwrite")}
    result = debiasing.debias(grid, options.out, sources=data.Sources(options.data_dir), **given)
    more = dataclasses.replace(grid, seeds=tuple(range(options.seed, options.seed + 3)))
    place = {"workdir": result.page.parent, "data_dir": options.data_dir}
    next_command = ["biasvec", "run", *flags.unparse(more, options.budget, options.execution, **place)]
    show(result, options.out, options.format, next_command)
    return 0 if result.out else NOTHING_QUALIFIES


def show(result: "Debiased", out: StrPath, form: str, next_command: Sequence[str] = ()) -> None:
    """Prints the verdict. If no edit qualifies, it suggests `next_command`, which extends the grid."""
    from biasvec_jax.reports import terminal

    ending, command = f"The debiased model, with its card, is in {out}", () if result.out else next_command
    if not result.out:
        ending = "Nothing was exported."
        if any(Path(out).expanduser().glob("*")):
            ending += f" {out} still holds an earlier export, which was made with other settings."
        if command:
            ending += " This command adds two seeds to the grid, and also takes other --lambdas and --methods:"
    common.print_results(result._report, form, lambda report: terminal.screen(report, ending, command))
