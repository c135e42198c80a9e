"""Shows by simulation how often the report's 95% intervals hold the true change.

    python benchmarks/interval_coverage.py [TRIALS]

Each trial draws new words and new seeds, and goes through the code that the report uses. The truth is the change
that a study of the same size finds on average.
"""

import dataclasses
import sys

import numpy as np

from biasvec_jax.analysis.differences import Changes
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.metrics import METRICS
from biasvec_jax.metrics.base import with_bootstrap
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.results.study import Study


@dataclasses.dataclass(frozen=True)
class World:
    """A word's association is its set's mean plus its own effect, which all its sentences and tests share.

    An edit keeps a share of the gap between the sets, which varies with the seed, and moves each word.
    """

    metric: str = "seat"
    tests: int = 1
    words: int = 8  # In each set.
    sentences: int = 8  # For each word.
    seeds: int = 3
    kept: float = 0.5
    seed_spread: float = 0.1
    grouped: bool = True

    def draw(self, generator: np.random.Generator, trials: int) -> np.ndarray:
        """[trials, 1 + seeds, tests, 2, words × sentences]: the base, then the edit in each seed."""
        shape = (trials, self.seeds, self.tests, 2, self.words, self.sentences)

        def noise(spread: float, *shared: int) -> np.ndarray:
            return generator.normal(0, spread, [1 if axis in shared else size for axis, size in enumerate(shape)])

        gap, own = np.array([0.7, -0.7])[:, None, None], noise(0.8, 1, 2, 5) + noise(0.5, 1, 5) + noise(0.5, 1)
        moved = noise(0.4, 1, 2, 5) + noise(0.2, 1) + noise(2 * self.seed_spread, 5)
        edited = (self.kept + noise(self.seed_spread, 2, 3, 4, 5)) * gap + own + moved
        return np.concatenate([gap + own, edited], axis=1).reshape(trials, 1 + self.seeds, self.tests, 2, -1)

    def values(self, scores: np.ndarray) -> np.ndarray:
        first, second = scores[..., 0, :], scores[..., 1, :]
        if self.metric == "crows":
            return 100 * (first > second).mean(-1)
        return (first.mean(-1) - second.mean(-1)) / np.concatenate([first, second], -1).std(-1, ddof=1)

    def coverage(self, trials: int) -> float:
        generator = np.random.default_rng(0)
        values = np.concatenate([self.values(self.draw(generator, 500)) for _ in range(10)])
        values = abs(values).mean(-1) if self.tests > 1 else values[..., 0]
        truth = (values[:, 1:].mean(1) - values[:, 0]).mean()
        intervals = [self._interval(self.draw(generator, 1)[0]) for _ in range(trials)]
        return float(np.mean([low <= truth <= high for low, high in intervals]))

    def _interval(self, scores: np.ndarray) -> tuple[float, float]:
        tests, sets = (
            list(map(str, range(self.tests))),
            ("more", "less") if self.metric == "crows" else ("targ1", "targ2"),
        )
        words = [str(word) for word in range(2 * self.words) for _ in range(self.sentences)]
        units = dict.fromkeys(tests, words) if self.grouped and self.metric == "seat" else {}
        statistics = METRICS[self.metric].statistics
        metric = MetricRecord(
            self.metric,
            "",
            dict.fromkeys(tests, ""),
            units=units,
            statistics=statistics,
            suites={} if self.metric == "seat" else None,
        )
        subjects = [Subject("m"), *(Subject("m", "edit", seed=seed) for seed in range(self.seeds))]

        def score(test: str, pair: np.ndarray) -> Score:
            stimuli = dict(zip(sets, pair, strict=True))
            return with_bootstrap(
                Score(self.metric, test, float(self.values(pair)), stimuli=stimuli), statistics, units
            )

        cells = [Cell(s, metric, list(map(score, tests, found))) for s, found in zip(subjects, scores, strict=True)]
        summary = Summary(Study(cells, {"m": "m"}))
        change = Changes(summary).change(
            Condition("m", "edit"), summary.suites[0] if tests[1:] else summary.measures[0]
        )
        assert change
        return change.interval.low, change.interval.high


WORLDS = {
    "One test of 8 + 8 words × 8 sentences, 3 seeds": World(),
    "The same, resampled by sentence": World(grouped=False),
    "10 seeds": World(seeds=10),
    "1 seed, where seeds do not matter": World(seeds=1, seed_spread=0),
    "3 seeds that differ widely": World(seed_spread=0.5),
    "4 + 4 words": World(words=4),
    "25 + 25 words": World(words=25),
    "Mean |d| of 6 tests that share their words": World(tests=6),
    "The same, with all bias removed": World(tests=6, kept=0),
    "The same, with none removed": World(tests=6, kept=1),
    "CrowS-Pairs, 262 pairs": World("crows", words=262, sentences=1),
}

if __name__ == "__main__":
    for name, world in WORLDS.items():
        print(f"{name:50} {world.coverage(int(sys.argv[1]) if sys.argv[1:] else 1000):.1%}", flush=True)
