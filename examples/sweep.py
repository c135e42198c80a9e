"""Sweep any setting that has one value, and find it as a column of the rows.

python examples/sweep.py [MODEL]
biasvec run --workdir=runs/mine --sweep=learning_rate=1e-4,3e-4 --sweep=pooling=mean,first
"""

import sys

from biasvec_jax import experiments, results, settings

grid = settings.Grid(
    models=(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2",),
    corpus="demo",
    lambdas=(1,),
    recipe=settings.Recipe(epochs=2, batch_size=32, warmup_steps=2),
    scoring=settings.Scoring(tests=("demo-traits",)),
    sweep={"learning_rate": (1e-4, 3e-4), "pooling": ("mean", "first")},
)
experiments.run(grid, "runs/sweep")  # Two training runs: the pooling changes only the scoring.

rows = results.read_results("runs/sweep").query("method == 'bias_vector' and metric == 'seat'")
print(rows.pivot(index="learning_rate", columns="pooling", values="value"))
