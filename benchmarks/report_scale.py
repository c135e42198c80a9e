"""Times `biasvec status` and `biasvec report` on a made-up store of over 10,000 cells of real size.

python benchmarks/report_scale.py
"""

import dataclasses
import itertools
import subprocess
import sys
import tempfile
import time

import numpy as np

from biasvec_jax.data import SUITES
from biasvec_jax.metrics import CollapseCheck, Seat
from biasvec_jax.metrics.base import with_bootstrap
from biasvec_jax.results import health
from biasvec_jax.results.cells import Subject
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score, compact
from biasvec_jax.results.store import Store

MODELS, CATEGORIES = ("a", "b", "c"), ("race", "profession", "gender", "religion", "all")
TESTS = SUITES["bias-bench"]
SEAT = MetricRecord("seat", "seat", dict.fromkeys(TESTS, ""), statistics=Seat.statistics)
CHECK = MetricRecord("collapse", "check", {"neutral": ""}, statistics=CollapseCheck.statistics)


def fill(store: Store) -> int:
    generator = np.random.default_rng(0)
    stimuli = {name: compact(generator.normal(size=115) / 100) for name in ("targ1", "targ2")}
    resampled = [with_bootstrap(Score("seat", test, 0, 0.1, {}, stimuli), Seat.statistics, {}) for test in TESTS]
    points = itertools.product(MODELS, ["bias_vector"], CATEGORIES, range(18), np.geomspace(0.01, 1e4, 19).tolist())
    subjects = [*map(Subject, MODELS), *itertools.starmap(Subject, points)]
    for subject in subjects:
        effects = [dataclasses.replace(score, value=generator.normal(0.5, 0.2)) for score in resampled]
        store.add_scores(subject, SEAT, {}, effects)
        loss = Score(health.LOSS, "neutral", 2 + 0.1 * (subject.lam or 0))
        store.add_scores(subject, CHECK, {}, [loss, Score(health.SPREAD, "neutral", 0.3)])
    store.add_launch(Manifest(subjects, [CHECK, SEAT], names={model: f"model {model}" for model in MODELS}))
    return 2 * len(subjects)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workdir:
        cells = fill(Store(workdir))
        for command in ("status", "report"):
            start = time.perf_counter()
            arguments = [sys.executable, "-m", "biasvec_jax", command, f"--workdir={workdir}"]
            subprocess.run(arguments, check=True, capture_output=True)
            print(f"{command} on {cells:,} cells: {time.perf_counter() - start:.1f} s")
