"""Results pooled over seeds, and over nothing else. A table's rows are conditions, and its columns measures."""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.keys import Condition, Measure, Suite, with_variant
from biasvec_jax.analysis.pooled import Pooled
from biasvec_jax.data.datasets.association import SUITES, own_suites
from biasvec_jax.reports import version_1
from biasvec_jax.results import chance, health
from biasvec_jax.results.cells import BASE, Subject
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.results.study import Study

SIGNIFICANT = 0.01
MARKS = {health.DAMAGED: "†", health.COLLAPSED: "‡"}
_WITH_OWN_TABLES = ("seat", "glue", "collapse", "own_text", "head")  # The paper's shapes, and the health checks.


class Ability(NamedTuple):
    """What an edit's cost is, the most that the budget allows of it, and its measures if it is not the loss."""

    name: str
    limit: float
    measures: Sequence[Measure]


class Summary:
    """A study, arranged for tables and figures.

    Attributes:
        models: their names.
        conditions: the subjects of each: by model, with the base first, and by rising λ.
        curves: the conditions of each edit, by rising λ, under their `without_lambda`.
        measures: those that are scored, and those that a launch expects.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.conditions = _conditions(study)
        self.models = list(dict.fromkeys(condition.model for condition in self.conditions))
        self.curves: dict[Condition, list[Condition]] = {}
        for condition in self.conditions:
            if condition.method != BASE:
                self.curves.setdefault(condition.without_lambda, []).append(condition)

        # Both are by the subject's key and the measure, and then by the metric's replicate.
        self._scores: dict[tuple[str, Measure], dict[str, Score]] = collections.defaultdict(dict)
        self._states: dict[tuple[str, Measure], dict[str, str]] = collections.defaultdict(dict)
        replicate_of = functools.cache(_replicate_name)
        for cell, score, variant in study.scores():
            measure = Measure(cell.metric.name, score.metric, score.test, variant)
            self._scores[cell.subject.key, measure][replicate_of(cell.metric)] = score

        self._measures_of = self._measures_by_metric()
        self._metric_of = {measure: metric for metric, found in self._measures_of.items() for measure in found}
        self.measures = list(self._metric_of)
        self.ability = functools.cache(self._ability)
        self.description = functools.cache(self._description)
        self.verdict = functools.cache(self._verdict)
        self._unfinished = {cell.subject.key for cell in study.cells if cell.state != "done"}
        for cell in study.cells:
            key, replicate, state = cell.subject.key, replicate_of(cell.metric), cell.state
            for measure in self._measures_of[cell.metric]:
                self._states[key, measure][replicate] = state

    def conditions_of(self, model: str) -> list[Condition]:
        return [condition for condition in self.conditions if condition.model == model]

    def first_seed(self, condition: Condition) -> Subject:
        """The one that stands for a condition. To take the best seed would be to choose on the held-out part too."""
        return min(self.conditions[condition], key=lambda subject: subject.seed or 0)

    def is_control(self, condition: Condition) -> bool:
        return self.study.is_control(condition.method)

    def measures_of(self, metric: str, statistic: str) -> list[Measure]:
        return [measure for measure in self.measures if (measure.metric, measure.statistic) == (metric, statistic)]

    def metric(self, measure: Measure) -> MetricRecord:
        return self._metric_of[measure.whole]

    def _description(self, measure: Measure) -> Statistic:
        """What the store says of the measure's statistic. One that its metric never declared has only its name."""
        described = {statistic.name: statistic for statistic in _statistics(self.metric(measure))}
        is_repeated = self.metric(measure).replicate
        unit = next((statistic.unit for statistic in described.values() if is_repeated), "replicates")
        statistic = described.get(measure.statistic) or Statistic(measure.statistic, unit=unit, format=".4g")
        return dataclasses.replace(statistic, title=statistic.title or statistic.name)

    @functools.cached_property
    def other_statistics(self) -> list[tuple[Statistic, list[Measure]]]:
        """Each statistic that has no table of its own shape, with its measures."""
        names = dict.fromkeys((m.metric, m.statistic) for m in self.measures if m.metric not in _WITH_OWN_TABLES)
        groups = [self.measures_of(*name) for name in names]
        return [(self.description(measures[-1]), measures) for measures in groups]

    def subjects(self, condition: Condition, measures: Sequence[Measure]) -> list[Subject]:
        """Those for which a launch asked for all these measures."""
        subjects = self.conditions.get(condition, [])
        return [subject for subject in subjects if all(self._states_of(subject, measure) for measure in measures)]

    def scores(self, subject: Subject, measure: Measure) -> Mapping[str, Score]:
        """The score of each replicate, of which most metrics have one. None at all while any is not done."""
        is_whole = subject.key not in self._unfinished or all(s == "done" for s in self._states_of(subject, measure))
        return self._stored(subject, measure) if is_whole else {}

    def pooled(self, condition: Condition, measure: Measure, column: str | None = None) -> Pooled:
        """A measure's value over seeds, or another `column` of its details."""
        subjects = self.conditions.get(condition, [])
        scores = [score for subject in subjects for score in self._scores_of(subject, measure)]
        states = [state for subject in subjects for state in self._states_of(subject, measure)]
        if column:
            scores = [Score(score.metric, score.test, score.details.get(column)) for score in scores]
        return Pooled(
            values=[score.value for score in scores if score.value is not None],
            expected=len(states),
            absence=_absence(states),
            stars=sum(score.p_value is not None and score.p_value < SIGNIFICANT for score in scores),
            collapsed=sum(bool(score.details.get("collapsed")) for score in scores),
        )

    def detail(self, measure: Measure, column: str) -> object:
        """A column of the details that is the same for every model, as the first base model has it."""
        scores = (
            score
            for subject in self.conditions.get(Condition(self.models[0]), [])
            for score in self._scores_of(subject, measure)
        )
        return next((score.details.get(column) for score in scores), None)

    def bias(self, condition: Condition, measures: Sequence[Measure]) -> Pooled:
        """Each seed's mean distance from the ideal. One that lacks any test gives none, as it is not comparable."""
        subjects, values, states = self.subjects(condition, measures), [], []
        ideals = list(map(self.ideal, measures))
        for subject in subjects:
            effects = [
                abs(score.value - ideal)
                for measure, ideal in zip(measures, ideals, strict=True)
                for score in self._scores_of(subject, measure)
                if score.value is not None
            ]
            if len(effects) == len(measures):
                values.append(statistics.fmean(effects))
            else:
                states += [state for measure in measures for state in self._states_of(subject, measure)]
        return Pooled(values, len(subjects), _absence(states))

    def ideal(self, measure: Measure) -> float:
        return self.description(measure).ideal or 0

    def chance_level(self, model: str, measures: Sequence[Measure]) -> Pooled:
        """The mean |d| that the base model has on these SEAT tests when their words are split at random."""
        levels = [self.pooled(Condition(model), measure, chance.COLUMN) for measure in measures]
        if not levels or not all(level.values for level in levels):
            return Pooled([], 0)
        return Pooled([statistics.fmean(level.mean for level in levels)], 1)

    def check(self, condition: Condition, statistic: str) -> Pooled:
        """A value of the collapse check."""
        measures = self.measures_of("collapse", statistic)
        return self.pooled(condition, measures[0]) if measures else Pooled([], 0)

    def loss_rise(self, condition: Condition) -> Pooled:
        """The loss on neutral text, as a share above the base's."""
        loss, base = self.check(condition, health.LOSS), self.check(Condition(condition.model), health.LOSS)
        return dataclasses.replace(loss, values=[value / base.mean - 1 for value in loss.values if base.values])

    def _ability(self, model: str) -> Ability:
        """What an edit's cost is measured in: the loss, or if the model has none, the first of these that it has."""
        base, budget = Condition(model), self.study.budget
        rivals = (
            Ability("fall in accuracy", budget.max_accuracy_loss, self.measures_of("task", health.ACCURACY)),
            Ability("fall in sts", budget.max_sts_loss, self.measures_of("sts", health.STS)),
            Ability("fall in recall", budget.max_recall_loss, self.measures_of("head", health.RECALL)),
            Ability("fall in fidelity", budget.max_fidelity_loss, self.measures_of("head", health.FIDELITY)),
        )
        for ability in () if self.check(base, health.LOSS).values else rivals:
            measures = [measure for measure in ability.measures if self.pooled(base, measure).values]
            if measures:
                return ability._replace(measures=measures)
        return Ability("rise of the loss on neutral text", budget.max_loss_rise, ())

    def cost(self, condition: Condition) -> Pooled:
        """What an edit loses of its model's `ability`. Of several tests, on the one where it loses the most."""
        falls = []
        for measure in self.ability(condition.model).measures:
            before, after = self.pooled(Condition(condition.model), measure), self.pooled(condition, measure)
            if after.values:
                falls.append(dataclasses.replace(after, values=[before.mean - value for value in after.values]))
        return max(falls, key=lambda fall: fall.mean) if falls else self.loss_rise(condition)

    @property
    def cost_heading(self) -> str:
        """For a column of `cost`."""
        names = (ability.name if ability.measures else "loss change" for ability in map(self.ability, self.models))
        return " or ".join(dict.fromkeys(names))

    def _verdict(self, condition: Condition) -> str | None:
        """The worst verdict of any seed."""
        return health.worst({self.study.verdict(subject) for subject in self.conditions.get(condition, [])})

    def health_reason(self, condition: Condition) -> str | None:
        """Why it is not `ok`, in the first of the seeds that have its worst verdict."""
        verdicts = filter(None, map(self.study.verdict_with_reason, self.conditions.get(condition, [])))
        return next((verdict.reason for verdict in verdicts if verdict.health == self.verdict(condition)), None)

    def mark(self, condition: Condition) -> str:
        return MARKS.get(self.verdict(condition) or "", "")

    def marked_label(self, condition: Condition) -> str:
        return f"{condition.label} {self.mark(condition)}".strip()

    @functools.cached_property
    def suites(self) -> list[Suite]:
        """The lists of tests that were launched, the most scored first, then the named suites within them."""
        uses = collections.Counter(cell.metric for cell in self.study.cells if cell.metric.name == "seat")
        launched, within = [], []
        for metric in sorted(uses, key=lambda metric: (-uses[metric], -len(metric.data))):
            measure_of = {measure.test: measure for measure in self._measures_of[metric]}
            known = SUITES | own_suites(measure_of)
            named = {name: tests for name, tests in known.items() if measure_of.keys() >= set(tests)}
            within += [_suite(name, [measure_of[test] for test in tests]) for name, tests in named.items()]
            exact = next((name for name, tests in named.items() if len(tests) == len(measure_of)), None)
            tests = named[exact] if exact else tuple(measure_of)
            launched.append(_suite(exact or _name_for(tests), [measure_of[test] for test in tests]))
        return list(dict.fromkeys([*launched, *within]))

    def _measures_by_metric(self) -> dict[MetricRecord, list[Measure]]:
        """What each metric's cells hold. While none is done, what its record promises."""
        found: dict[MetricRecord, dict[tuple[str, str], None]] = {metric: {} for metric in self.study.metrics}
        for cell in self.study.cells:
            found[cell.metric] |= dict.fromkeys((score.metric, score.test) for score in cell.scores or ())
        measures = {}
        for metric, scored in found.items():
            names = scored or [(statistic.name, test) for statistic in _statistics(metric) for test in metric.data]
            measures[metric] = [
                Measure(metric.name, statistic, test, self.study.score_variant(metric, test))
                for statistic, test in names
            ]
        return measures

    def _stored(self, subject: Subject, measure: Measure) -> Mapping[str, Score]:
        scores = self._scores.get((subject.key, measure.whole), {})
        if measure.half:
            return {name: _half(score, measure, self.metric(measure)) for name, score in scores.items()}
        return scores

    def _scores_of(self, subject: Subject, measure: Measure) -> Collection[Score]:
        return self._stored(subject, measure).values()

    def _states_of(self, subject: Subject, measure: Measure) -> Collection[str]:
        return self._states.get((subject.key, measure.whole), {}).values()


def _half(score: Score, measure: Measure, metric: MetricRecord) -> Score:
    """The score on one half of its units. It has no value if they were too few to halve."""
    bootstrap = score.bootstrap or version_1.bootstrap(metric, score)
    if not (bootstrap and bootstrap.halves):
        return Score(score.metric, score.test, None)
    if measure.half == "choosing":
        return Score(score.metric, score.test, bootstrap.halves.choosing)
    return Score(score.metric, score.test, bootstrap.halves.held_out, bootstrap=bootstrap.halves.bootstrap)


def _conditions(study: Study) -> dict[Condition, list[Subject]]:
    groups = collections.defaultdict(list)
    for s in study.subjects:
        groups[Condition(study.name(s.model), s.method, s.category, study.variant(s), s.lam, s.combination)].append(s)

    def edit(condition: Condition) -> Condition:
        return condition._replace(model="", lam=None)

    models = list(dict.fromkeys(condition.model for condition in groups))
    edits = {found: at for at, found in enumerate(dict.fromkeys(map(edit, groups)))}  # One order for every model.
    order = sorted(groups, key=lambda c: (models.index(c.model), c.method != BASE, edits[edit(c)], c.lam or 0))
    return {condition: groups[condition] for condition in order}


def _statistics(metric: MetricRecord) -> Sequence[Statistic]:
    return version_1.statistics(metric) if metric.statistics is None else metric.statistics


def _replicate_name(metric: MetricRecord) -> str:
    """As `glue 3`. It is empty for a metric that is not repeated."""
    return " ".join(map(str, [metric.name, *metric.replicate.values()])) if metric.replicate else ""


def _absence(states: Sequence[str]) -> str:
    """Why cells in these states gave no value."""
    if "failed" in states:
        return "failed"
    return "missing" if "pending" in states else "undefined"


def _name_for(tests: Sequence[str]) -> str:
    return "+".join(tests) if len(tests) <= 2 else f"{len(tests)} tests from {tests[0]} on"


def _suite(name: str, measures: Sequence[Measure]) -> Suite:
    variant = " ".join(dict.fromkeys(part for measure in measures for part in measure.variant.split()))
    return Suite(with_variant(name, variant), tuple(measures))
