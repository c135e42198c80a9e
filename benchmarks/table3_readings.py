"""Averages a grid's SEAT effect sizes in three ways, to see which of them gives the paper's Table 3.

python benchmarks/table3_readings.py WORKDIR
"""

import sys

import pandas

from biasvec_jax import data, results


def readings(rows: pandas.DataFrame) -> pandas.Series:
    """Returns the three averages of one edit's rows, and how far its seeds agree."""
    by_seed = rows.pivot(index="test", columns="seed", values="value")
    correlations, seeds = by_seed.corr().to_numpy(), len(by_seed.columns)
    return pandas.Series(
        {
            "mean |d|": by_seed.abs().mean().mean(),
            "seeds averaged first": by_seed.mean(axis=1).abs().mean(),
            "signed mean": by_seed.mean().mean(),
            "correlation of seeds": (correlations.sum() - seeds) / (seeds**2 - seeds) if seeds > 1 else None,
        }
    )


def main(workdir: str) -> None:
    edits = results.read_results(workdir).query("metric == 'seat' and method == 'bias_vector'")
    for suite in ("all", "sent-weat"):
        table = edits[edits.test.isin(data.SUITES[suite])].groupby(["model", "category", "lambda"]).apply(readings)
        print(f"The suite {suite}\n{table.round(3).to_string()}\n")


if __name__ == "__main__":
    main(sys.argv[1])
