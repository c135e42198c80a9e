"""Measures what it gains the contrast vector that its two runs share their order, masks and dropout.

    python benchmarks/pairing.py WORKDIR [LAMBDA]

WORKDIR holds a finished grid such as `configs/controls.flags`: one model and category, `contrast` at LAMBDA in two or
more seeds, and the default tests.
An unpaired vector takes its anti-stereotype run from the next seed, so nothing is trained again.
"""

import itertools
import statistics
import sys

from biasvec_jax import data, metrics, models, vectors
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.runtime import startup

startup.use_compilation_cache()
workdir, lam = sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 1.0
study = Study.load(workdir, stimuli=False)
fits = list(dict.fromkeys(subject.fits for subject in study.subjects if subject.method == "contrast"))
(model,) = map(models.load, study.sources.values())
seat, check = metrics.Seat(data.load_tests()).scorer(model), metrics.CollapseCheck().scorer(model)
base_loss = check(model.params)[0].value


def contrast(stereotype_seed: int, anti_seed: int) -> dict:
    keys = fits[stereotype_seed][0], fits[anti_seed % len(fits)][1]
    return vectors.diff(*(vectors.Vector.load(Store(workdir).kept_file(key)).tree for key in keys))


def scored(vector: dict) -> list[metrics.Score]:
    weights = vectors.apply(model.params, vector, lam)
    return seat(weights) + check(weights)


def stored(keys: tuple[str, ...]) -> list[metrics.Score]:
    cells = (cell for cell in study.cells if (cell.subject.fits, cell.subject.lam) == (keys, lam))
    return [score for cell in cells for score in cell.scores]


paired = [contrast(at, at) for at in range(len(fits))]
# Both kinds have the same expectation, whose squared norm the product of two seeds' vectors estimates.
signal = statistics.fmean(float(vectors.dot(*pair)) for pair in itertools.combinations(paired, 2))
for name, shift in (("paired", 0), ("unpaired", 1)):
    norms, biases, rises = [], [], []
    for at, keys in enumerate(fits):
        vector = contrast(at, at + shift) if shift else paired[at]
        scores = scored(vector) if shift else stored(keys)
        norms.append(float(vectors.norm(vector)))
        biases.append(statistics.fmean(abs(score.value) for score in scores if score.metric == "seat"))
        rises.append(next(score.value for score in scores if score.metric == "lm_loss") / base_loss - 1)
    print(
        f"{name:9} norm {statistics.fmean(norms):.2f}, {signal / statistics.fmean(n * n for n in norms):.0%} of its "
        f"square shared by all seeds. At λ = {lam:g}: mean |d| {statistics.fmean(biases):.3f} ± "
        f"{statistics.stdev(biases):.3f}, loss {statistics.fmean(rises):+.1%} ± {statistics.stdev(rises):.1%}"
    )
