"""A score in each seed and each bootstrap draw, from which paired confidence intervals are computed.

Shape letters: S seeds, B bootstrap draws.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax.analysis.keys import Condition, Measure, Suite
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import statistics
from biasvec_jax.results.scores import Bootstrap, Score
from biasvec_jax.results.uncertainty import Estimate

Quantity = Measure | Suite  # A measure's value, or a suite's mean distance from the ideal.

# A repeated metric, such as GLUE, is resampled over its replicates instead of its stimuli.
_MEAN = statistics.Statistic("mean", lambda replicates, weights: weights.mean(replicates["value"]))


class Runs(NamedTuple):
    """The training seeds that a comparison uses, and the metric's replicates, such as GLUE's fine-tuning seeds."""

    seeds: tuple[int | None, ...]
    replicates: tuple[str, ...]


class _Resampled(NamedTuple):
    """One measure's values [S]. If it has a bootstrap, also its value in each draw [S, B] and the resampled units."""

    values: np.ndarray
    draws: np.ndarray | None = None
    units: np.ndarray | None = None


class Estimates:
    """Computes the estimates of one study. All use the same bootstrap draws, so their differences are paired."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.of = functools.cache(self._estimate)
        # The cache holds one condition's measures, which its suites share.
        self._resampled = functools.lru_cache(len(summary.measures))(self._resample)

    def common_runs(self, quantity: Quantity, *conditions: Condition) -> Runs:
        """Returns the seeds that were launched for all these conditions, and the replicates that are done in all."""
        summary, measures = self.summary, measures_in(quantity)
        planned = [summary.subjects(condition, measures) for condition in conditions]
        seeds = set.intersection(*({subject.seed for subject in subjects} for subjects in planned))
        if not summary.metric(measures[0]).replicate:
            return Runs(tuple(sorted(seeds, key=str)), ("",))
        base = summary.subjects(Condition(conditions[0].model), measures)
        done = [set(summary.scores(subject, measures[0])) for subjects in (base, *planned) for subject in subjects]
        return Runs(tuple(sorted(seeds, key=str)), tuple(sorted(set.intersection(*done))) if done else ())

    def bounds_of_change(self, quantity: Quantity, before: float | None = None) -> tuple[float, float]:
        """Returns the range within which the quantity can change, from the value `before` if that is given."""
        lowest, highest = self._bounds(quantity)
        if before is None:
            return lowest - highest, highest - lowest
        # A mean |d| rests on few words, so the base model's own score is noisy. If the interval were cut where the
        # edit's mean |d| reaches 0, its coverage would fall to 89% for an edit that removes all bias.
        is_mean_d = isinstance(quantity, Suite) and self.summary.metric(quantity.measures[0]).suites is not None
        return lowest - (highest if is_mean_d else before), highest - before

    def _bounds(self, quantity: Quantity) -> tuple[float, float]:
        measure = measures_in(quantity)[0]
        low, high = self.summary.description(measure).bounds
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        ideal = self.summary.ideal(measure)
        return (0, max(ideal - low, high - ideal)) if isinstance(quantity, Suite) else (low, high)

    def of_base(self, model: str, quantity: Quantity, runs: Runs) -> Estimate | None:
        return self.of(Condition(model), quantity, runs._replace(seeds=(None,)))

    def _estimate(self, condition: Condition, quantity: Quantity, runs: Runs) -> Estimate | None:
        """Returns the quantity over these runs of the condition, or None if any run lacks a value."""
        found = [self._resampled(condition, measure, runs) for measure in measures_in(quantity)]
        parts = [part for part in found if part]
        if len(parts) < len(found):
            return None
        ideal = self.summary.ideal(measures_in(quantity)[0])

        def size(values: np.ndarray) -> np.ndarray:
            return np.abs(values - ideal) if isinstance(quantity, Suite) else values

        values = np.mean([size(part.values) for part in parts], axis=0)
        draws = [size(part.draws).mean(axis=0) for part in parts if part.draws is not None]
        if not draws:
            return Estimate(values, None)
        units = np.unique(np.concatenate([part.units for part in parts if part.units is not None]))
        return Estimate(values, np.sum(draws, axis=0) / len(parts), freedom=len(units) - 1)

    def _resample(self, condition: Condition, measure: Measure, runs: Runs) -> _Resampled | None:
        if not (runs.seeds and runs.replicates):
            return None
        scores_of = {s.seed: self.summary.scores(s, measure) for s in self.summary.conditions.get(condition, [])}
        values, bootstraps = [], []
        for seed in runs.seeds:
            scores = [scores_of[seed][name] for name in runs.replicates if name in scores_of.get(seed, ())]
            defined = [score.value for score in scores if score.value is not None]
            if len(defined) < len(runs.replicates):
                return None
            values.append(sum(defined) / len(defined))
            bootstraps.append(self._bootstrap(measure, scores, runs.replicates))
        found = [bootstrap for bootstrap in bootstraps if bootstrap]
        if len(found) < len(bootstraps):
            return _Resampled(np.array(values))
        deviations = np.array([bootstrap.deviations for bootstrap in found])
        return _Resampled(np.array(values), np.array(values)[:, None] + deviations, found[0].units)

    def _bootstrap(self, measure: Measure, scores: Sequence[Score], replicates: Sequence[str]) -> Bootstrap | None:
        metric = self.summary.metric(measure)
        if metric.replicate:
            return statistics.bootstrap_of(_MEAN, measure.test, {"value": [s.value for s in scores]}, replicates)
        return scores[0].bootstrap


def measures_in(quantity: Quantity) -> Sequence[Measure]:
    return quantity.measures if isinstance(quantity, Suite) else [quantity]
