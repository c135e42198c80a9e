"""Show a model's gender bias and its repair: a short `biasvec debias` on small bundled data.

Only the model is downloaded. The training data is model-written, and is not StereoSet.
"""

import dataclasses
from pathlib import Path

from biasvec_jax.cli import common, debias
from biasvec_jax.settings import Grid, Recipe, Scoring

# Two CPU cores do these steps in about a minute.
_RECIPE = Recipe(max_steps=32, batch_size=16, learning_rate=4e-5, warmup_steps=3, weight_decay=0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    workdir: common.Workdir = "runs/demo"
    model: common.ModelName = Grid().models[0]
    overwrite: common.Overwrite = False
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import debiasing

    common.start_jax()
    out = Path(options.workdir) / f"{Path(options.model).name}-debiased"
    result = debiasing.debias(_grid(options.model), out, workdir=options.workdir, overwrite=options.overwrite)
    debias.show(result, out, options.format)


def _grid(model: str) -> Grid:
    from biasvec_jax.data.sources import BUNDLED

    return Grid(
        models=(model,),
        methods=("fair", "fair_random"),
        lambdas="auto",
        corpus="demo",
        recipe=_RECIPE,
        scoring=Scoring(metrics=("occupations", "agreement")),
        fit_corpus=str(BUNDLED / "demo_anchors.txt"),
        attribute_words=str(BUNDLED / "demo_group_words.json"),
    )
