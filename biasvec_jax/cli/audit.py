"""Show where a classifier, a reranker, an encoder or a chat model treats groups differently.

Each text is scored once for each term of an axis, such as religion. No labels are needed.
"""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.settings import Execution
from biasvec_jax.settings.choices import Precision
from biasvec_jax.settings.groups import GROUPS_HELP, QUERIES_HELP, TEXTS_HELP


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: common.ModelName
    groups: Annotated[tuple[str, ...], GROUPS_HELP] = ()
    texts: Annotated[str | None, TEXTS_HELP] = None
    queries: Annotated[str | None, QUERIES_HELP] = None
    held_out: Annotated[
        bool | None,
        "Score only the terms and texts that the method invariance does not train on, as a grid does. Unset, this is "
        "done if the model was trained on these axes, and --texts is not given.",
    ] = None
    scoring_precision: Annotated[Precision, "Of the matrix products."] = "float32"
    execution: Execution = Execution()
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import experiments
    from biasvec_jax.reports import audit

    common.start_jax()
    arguments = {name: getattr(options, name) for name in ("groups", "texts", "queries", "held_out")}
    rows = experiments.audit(options.model, **arguments, precision=options.scoring_precision).study.rows()
    common.print_rows(rows, options.format, lambda: audit.screen(rows))
