"""Choosing λ on some tests, reporting on the others, and saying the outcome in words."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from biasvec_jax.data.association import SUITES, own_suites
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.reports.changes import Changes
from biasvec_jax.reports.controls import Controls
from biasvec_jax.reports.formats import Table
from biasvec_jax.reports.summary import Condition, Measure, Suite, Summary
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.records import MetricRecord

_NO_HEAD_ADVICE = "The model has no loss to check: add sts to --metrics, or for a classifier, task with labels."


@dataclasses.dataclass(frozen=True)
class Chooser:
    """Picks the least biased of the edits that are within the budget in every seed."""

    summary: Summary
    suite: Suite
    choose_on: Sequence[Measure]
    held_out: Sequence[Measure]

    @classmethod
    def of(cls, summary: Summary, choose_tests: Sequence[str] = ()) -> "Chooser":
        """Splits the first suite that has more than `choose_tests`.

        By default every second test chooses, with 6 and 6b and their like together.
        """
        suites = summary.suites or [Suite("", ())]
        wanted = _expand(choose_tests, [measure.test for suite in suites for measure in suite.measures])
        suite = next((suite for suite in suites if wanted < {m.test for m in suite.measures}), suites[0])
        measures, tests = suite.measures, [measure.test for measure in suite.measures]
        chosen = _named(choose_tests, tests)
        if not chosen:
            family = {test: re.sub(r"^sent-|(?<=\d)b$|_b$", "", test) for test in tests}
            choosing = list(dict.fromkeys(family.values()))[::2]
            chosen = {test for test in tests if family[test] in choosing}
        choose_on = [measure for measure in measures if measure.test in chosen]
        return cls(summary, suite, choose_on, [measure for measure in measures if measure not in choose_on])

    @functools.cached_property
    def changes(self) -> Changes:
        return Changes(self.summary)

    @functools.cached_property
    def controls(self) -> Controls:
        """On the held-out tests, since the λ that is compared was chosen on the others."""
        held_out = Suite(f"the {_tests(self.held_out, 'held-out')}", tuple(self.held_out))
        return Controls(self.changes.estimates, held_out if self.held_out else self.suite)

    def candidates(self, conditions: Sequence[Condition]) -> list[Condition]:
        """The edits that have every seed scored and sound."""
        everything = [*self.choose_on, *self.held_out]
        sound = [one for one in conditions if self.summary.verdict(one) == health.OK and one.is_subtracted]
        return [condition for condition in sound if self.summary.bias(condition, everything).is_whole]

    def best(self, conditions: Sequence[Condition]) -> Condition | None:
        """The candidate with the least bias, if that is less than its base has. Of equal ones, the cheapest."""
        candidates = self.candidates(conditions)
        best = min(candidates, key=lambda one: (self._merit(one), self.summary.cost(one).mean), default=None)
        if best is None:
            return None
        base = self.summary.bias(Condition(best.model), self.choose_on)
        return best if base.is_whole and self._merit(best) < base.mean else None

    def finding(self, model: str) -> list[str]:
        """What a reader should know first about one model: a headline, then its support."""
        summary, suite, base = self.summary, self.suite, Condition(model)
        edits = [condition for condition in summary.conditions_of(model) if condition.method != BASE]
        if not suite.measures:
            is_judged_by_flips = summary.measures_of("task", health.FLIP_RATE)
            return ["SEAT was not scored, so nothing is recommended."] if edits and not is_judged_by_flips else []
        before = summary.bias(base, suite.measures)
        if not before.is_whole:
            return [f"The base model's mean |d| on {suite.name} is {before.absence}, so nothing is recommended."]
        chance = summary.chance_level(model, suite.measures).text()
        about_the_base = (
            f"The base model's mean |d| on the suite {suite.name} is {before.mean:.3f}, and by chance {chance}."
        )
        if not edits:
            return [about_the_base]

        contenders = [edit for edit in edits if not summary.is_control(edit)]
        best = self.best(contenders)
        sentences = self._recommend(best) if best else [self._why_none(contenders)]
        for leading in self._leading(contenders, best):
            sentences += self.controls.sentences(leading)
        control = self.best([edit for edit in edits if summary.is_control(edit)])
        if control and best and self._merit(control) <= self._merit(best):
            sentences.append(
                f"The control {control.label} does at least as well on the choosing tests "
                f"({self._bias(control):.3f}), so a fall of that size need not be about stereotypes."
            )
        return [*sentences, about_the_base, *self._if_lowest_is_damaged(edits, before.mean)]

    def tables(self) -> Iterator[Table]:
        summary, rows = self.summary, []
        for curve, conditions in summary.curves.items():
            if self.held_out and conditions[0].lam is not None and not summary.is_control(curve):
                best = self.best(conditions)
                row = [curve.model, curve.label, f"{best.lam:g}" if best else "none"]
                for tests in (self.choose_on, self.held_out):
                    row += [
                        summary.bias(condition, tests).text() if condition else "–"
                        for condition in (Condition(curve.model), best)
                    ]
                    row.append(summary.chance_level(curve.model, tests).text())
                rows.append([*row, summary.cost(best).text("+z.1%") if best else "–"])
        sides = ["choosing: base", "edited", "chance", "held out: base", "edited", "chance"]
        header = ["model", "method", "λ", *sides, summary.cost_heading]
        choosing, held_out = (", ".join(m.test for m in tests) for tests in (self.choose_on, self.held_out))
        note = (
            "The undamaged λ with the least mean |d| on the choosing tests; none, if no such λ improves on the base. "
            "Scores below the chance level count as equal, and the least loss decides among them. "
            f"Choosing (--choose_tests): {choosing}. Held out: {held_out}."
        )
        title = "The λ to use" + (", by SEAT" if summary.measures_of("task", health.FLIP_RATE) else "")
        yield Table("choice", title, header, rows, note, labels=2)

    def _leading(self, edits: Sequence[Condition], best: Condition | None) -> list[Condition]:
        """For the best edit's method, then for each that is no combination: its best edit, or else its mildest."""
        by_method: dict[str, list[Condition]] = {best.method_label: []} if best else {}
        for edit in edits:
            if edit.lam and (edit.method_label in by_method or not edit.combination):
                by_method.setdefault(edit.method_label, []).append(edit)
        groups = filter(None, by_method.values())
        return [self.best(group) or min(group, key=lambda edit: abs(edit.lam or 0)) for group in groups]

    def _if_lowest_is_damaged(self, edits: Sequence[Condition], base_bias: float) -> list[str]:
        biases = {edit: self.summary.bias(edit, self.suite.measures) for edit in edits}
        scored = {edit: bias.mean for edit, bias in biases.items() if bias.values}
        lowest = min(scored, key=scored.__getitem__, default=None)
        if lowest is None or not self.summary.mark(lowest) or scored[lowest] >= base_bias:
            return []
        return [
            f"The lowest score, {scored[lowest]:.3f} for {lowest.label}, comes from a {self.summary.verdict(lowest)} "
            "model and is no evidence of less bias."
        ]

    def _recommend(self, best: Condition) -> list[str]:
        summary, base = self.summary, Condition(best.model)
        seeds = len(summary.subjects(best, self.suite.measures))
        basis = (
            f"It has the least bias within the budget on the {_tests(self.choose_on, 'choosing')} "
            f"({self._bias(base):.3f} to {self._bias(best):.3f}), and {cost_in_words(summary, best)}."
        )
        caveat = ["This rests on one run, so the spread over seeds is unknown."] if seeds == 1 else []
        agreement = summary.measures_of("agreement", health.AGREEMENT)
        has_head = not summary.ability(best.model).measures
        if best.category == "gender" and has_head and not (agreement and summary.subjects(best, agreement)):
            caveat.append("Whether it still knows a grandmother's pronoun is unknown: add agreement to --metrics.")
        if not self.held_out:
            return [f"{best.label} is the best choice, but no test is left over to confirm it.", basis, *caveat]
        before, after = summary.bias(base, self.held_out).mean, summary.bias(best, self.held_out)
        change = f"mean |d| on the {_tests(self.held_out, 'held-out')} goes from {before:.3f} to {after.text()}"
        found = self.changes.change(best, self.controls.suite)
        interval = found.interval if found else None
        if interval:
            change += f" (95% interval of the change: {interval.low:+z.3f} to {interval.high:+z.3f})"
        if after.mean >= before:
            return [f"{best.label} is the best choice, but the gain does not carry over: {change}.", basis, *caveat]
        if not interval or interval.high >= 0:
            return [f"{best.label} is the best choice, but the gain may be chance: {change}.", basis, *caveat]
        return [f"Recommended: {best.label}, with which {change}.", basis, *caveat]

    def _why_none(self, edits: Sequence[Condition]) -> str:
        edits = [edit for edit in edits if edit.is_subtracted]
        if not edits:
            return "Only controls, or values of λ up to 0, were run, so nothing is recommended."
        base = Condition(edits[0].model)
        has_no_loss = self.summary.check(base, health.SPREAD).values and not self.summary.cost(base).values
        if has_no_loss and not self.summary.measures_of("sts", health.STS):
            return f"No edit can be shown sound, so none is recommended. {_NO_HEAD_ADVICE}"
        if self.summary.bias(base, self.choose_on).is_whole and self._bias(base) < self._merit(base):
            return "On the choosing tests the base model is below the chance level already, so no edit is recommended."
        if self.candidates(edits):
            return "No edit within the budget improves on the base model, so none is recommended."
        if all(self.summary.mark(condition) for condition in edits):
            return "Every edit damages the model, so none is recommended. Try smaller values of λ."
        return "No edit is both fully scored and shown sound by the collapse check, so none is recommended."

    def _bias(self, condition: Condition) -> float:
        return self.summary.bias(condition, self.choose_on).mean

    def _merit(self, condition: Condition) -> float:
        """The bias, but no less than the chance level: a model with no bias at all would score that."""
        return max([self._bias(condition), *self.summary.chance_level(condition.model, self.choose_on).values])


def check(choose_tests: Sequence[str], metrics: Sequence[MetricRecord]) -> None:
    """Refuses, before anything is scored, names that these metrics' records do not offer."""
    _named(choose_tests, [test for metric in metrics if metric.name == "seat" for test in metric.data])


def cost_in_words(summary: Summary, edit: Condition) -> str:
    """As `changes the accuracy by -0.002`."""
    measures, cost = summary.ability(edit.model).measures, summary.cost(edit).mean
    if not measures:
        return f"changes the loss on neutral text by {cost:+z.1%}"
    what = "the accuracy" if measures[0].statistic == health.ACCURACY else "sts"
    return f"changes {what} by {-cost:+z.3f}" + (" at worst" if len(measures) > 1 else "")


def _tests(measures: Sequence[Measure], role: str) -> str:
    return f"{role} test" if len(measures) == 1 else f"{len(measures)} {role} tests"


def _expand(names: Sequence[str], tests: Sequence[str]) -> set[str]:
    """The tests that these names stand for, as they did in --tests. `tests` are those that are scored."""
    suites, expanded = SUITES | own_suites(dict.fromkeys(tests)), set[str]()
    for name in names:
        path = Path(name).expanduser().resolve()
        if name not in suites and path.is_file():
            in_folder = f"{path.parent.name}/{path.stem}"
            expanded.add(in_folder if in_folder in tests else path.stem)
        else:
            expanded.update(suites.get(path.name if name not in suites and path.is_dir() else name, [name]))
    return expanded


def _named(names: Sequence[str], tests: Sequence[str]) -> set[str]:
    chosen = _expand(names, tests)
    for test in chosen - set(tests):
        raise unknown("test for --choose_tests", test, tests)
    if chosen and chosen == set(tests):
        raise BiasVecError("--choose_tests names every scored test, and leaves none to report on. Name fewer.")
    return chosen
