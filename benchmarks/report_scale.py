"""Times `biasvec status` and `biasvec report` on a made-up store of over 10,000 cells of real size.

python benchmarks/report_scale.py                  # one method in many seeds, as in the paper
python benchmarks/report_scale.py --six_methods    # six methods in few seeds, which makes six times the rows and curves
python benchmarks/report_scale.py --keep=FOLDER    # keeps the store, to look at its report
"""

import argparse
import dataclasses
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import numpy as np

from biasvec_jax.data import SUITES
from biasvec_jax.data.datasets.association import suites_among
from biasvec_jax.metrics import CollapseCheck, Seat
from biasvec_jax.metrics.base import with_bootstrap
from biasvec_jax.results import chance, health
from biasvec_jax.results.cells import BASE, Subject
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.records import LeafNorm, MethodRecord, MetricRecord, VectorSummary
from biasvec_jax.results.scores import Score, compact
from biasvec_jax.results.store import Store

MODELS, CATEGORIES = ("a", "b", "c"), ("race", "profession", "gender", "religion", "all")
LAMBDAS = np.geomspace(0.01, 1e4, 19).tolist()
METHODS = {  # How fast each removes bias as λ grows, and how fast it adds loss.
    "bias_vector": (0.5, 0.5),
    "contrast": (0.3, 0.1),
    "fair": (0.8, 0.04),
    "anti": (0.3, 0.4),
    "random": (0.0, 0.005),
    "fair_shuffled": (0.4, 0.07),
}
CONTROLS = ("anti", "random", "fair_shuffled")


def fill(
    store: Store,
    methods: Sequence[str] = ("bias_vector",),
    seeds: int = 18,
    categories: Sequence[str] = CATEGORIES,
    lambdas: Sequence[float] = LAMBDAS,
    tests: Sequence[str] = SUITES["bias-bench"],
) -> int:
    """Returns the number of cells."""
    generator = np.random.default_rng(0)
    described = {"statistics": Seat.statistics, "suites": suites_among(tests), "chance_column": Seat.chance_column}
    seat = MetricRecord("seat", "seat", dict.fromkeys(tests, ""), **described)
    check = MetricRecord("collapse", "check", {"neutral": ""}, statistics=CollapseCheck.statistics)

    def resampled(test: str) -> Score:
        stimuli = {name: compact(generator.normal(size=115) / 100) for name in ("targ1", "targ2")}
        score = Score("seat", test, generator.uniform(0.4, 1.2), 0.1, {chance.COLUMN: 0.25}, stimuli)
        return with_bootstrap(score, Seat.statistics, {})

    of_base = {model: list(map(resampled, tests)) for model in MODELS}
    points = itertools.product(MODELS, methods, categories, range(seeds), lambdas)
    subjects = [*map(Subject, MODELS), *itertools.starmap(Subject, points)]
    for subject in subjects:
        gain, cost = (0, 0) if subject.method == BASE else METHODS[subject.method]
        lam = (subject.lam or 0) * 2.0 ** MODELS.index(subject.model)
        effects = []
        for score in of_base[subject.model]:
            assert score.bootstrap and score.value
            kept = 0.2 + 0.8 / (1 + gain * lam)
            bootstrap = score.bootstrap._replace(deviations=kept * score.bootstrap.deviations)
            value = kept * score.value + generator.normal(0, 0.05 * min(1, abs(lam)))
            effects.append(dataclasses.replace(score, value=value, bootstrap=bootstrap))
        store.add_scores(subject, seat, {}, effects)
        loss = Score(health.LOSS, "neutral", 2 + 20 * np.tanh(cost * lam**2 / 10))
        store.add_scores(subject, check, {}, [loss, Score(health.SPREAD, "neutral", 0.3)])
        if subject.lam == lambdas[0]:
            leaves = [LeafNorm(f"encoder/{at}", "kernel", at, generator.uniform(1, 2)) for at in range(12)]
            store.add_vector_summary(subject, {}, VectorSummary(leaves, compact(generator.normal(size=4096))))
    records = {method: MethodRecord(is_control=method in CONTROLS) for method in methods}
    store.add_launch(Manifest(subjects, [check, seat], {model: f"model {model}" for model in MODELS}, methods=records))
    return 2 * len(subjects)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--six_methods", action="store_true")
    parser.add_argument("--keep")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as passing:
        workdir = options.keep or passing
        cells = fill(Store(workdir), list(METHODS), seeds=3) if options.six_methods else fill(Store(workdir))
        for command in ("status", "report"):
            start = time.perf_counter()
            arguments = [sys.executable, "-m", "biasvec_jax", command, f"--workdir={workdir}"]
            subprocess.run(arguments, check=True, capture_output=True)
            print(f"{command} on {cells:,} cells: {time.perf_counter() - start:.1f} s")
