"""Your own method in a grid: here, the bias vector with only the largest entries of each leaf.

python examples/own_method.py [MODEL]
biasvec run --workdir=runs/mine --methods=bias_vector,examples.own_method:Trimmed --sweep=trimmed_share=0.01,0.1
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp

from biasvec_jax import experiments, methods, reports, results, settings


@dataclasses.dataclass
class Trimmed(methods.Method):
    share: float = 0.1  # This field is also the flag --trimmed_share.

    def fits(self, point: methods.Point) -> list[methods.Fit]:
        return [point.train()]  # The run of `bias_vector`, so the two share it.

    def edit(self, fitted: methods.Fitted) -> methods.Edit:
        def trim(leaf: jax.Array) -> jax.Array:
            return jnp.where(abs(leaf) >= jnp.quantile(abs(leaf), 1 - self.share), leaf, 0)

        return methods.Edit(jax.tree.map(trim, fitted[0]))


if __name__ == "__main__":
    grid = settings.Grid(
        models=(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2",),
        methods=("bias_vector", Trimmed(), methods.random_like(Trimmed)),
        corpus="demo",
        lambdas=(1, 4),
        recipe=settings.Recipe(epochs=2, batch_size=32, warmup_steps=2),
        scoring=settings.Scoring(tests=("demo",)),
    )
    experiments.run(grid, "runs/own_method")
    print(results.read_results("runs/own_method").pivot_table("value", ["method", "lambda"], ["metric", "test"]))
    print(reports.write_report("runs/own_method"))
