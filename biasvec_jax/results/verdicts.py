"""Which rules of `health` each subject of a study is held to, and what they say."""

import collections
from collections.abc import Iterable, Iterator

from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE, Cell, Subject
from biasvec_jax.settings import Budget

_CHECKS = ("collapse", "agreement", "task", "sts")


class Verdicts:
    """The health of the subjects of some cells."""

    def __init__(self, cells: Iterable[Cell], budget: Budget) -> None:
        self._budget = budget
        self._cells: dict[tuple[str, str], list[Cell]] = collections.defaultdict(list)  # By subject and metric.
        for cell in cells:
            if cell.metric.name in _CHECKS:
                self._cells[cell.subject.key, cell.metric.name].append(cell)

    def of(self, subject: Subject) -> str | None:
        """The worst verdict of the collapse check and of the others that a launch asked for. The base has none."""
        if subject.method == BASE:
            return None
        base, budget = Subject(subject.model), self._budget
        has_loss = self._values(base, "collapse").get(health.LOSS) is not None
        verdicts = list(self._abilities(subject, "task", health.ACCURACY, budget.max_accuracy_loss))
        if not has_loss and (subject.key, "task") not in self._cells:  # sts does not see a classifier's head.
            verdicts += self._abilities(subject, "sts", health.STS, budget.max_sts_loss)

        collapse = health.verdict(self._values(subject, "collapse"), self._values(base, "collapse"), budget)
        is_stood_in_for = collapse == health.UNCHECKED and not has_loss and verdicts
        if not is_stood_in_for:
            verdicts.append(collapse)
        if health.is_about_gender(subject.category) and (subject.key, "agreement") in self._cells:
            edited, before = self._values(subject, "agreement"), self._values(base, "agreement")
            verdicts.append(health.agreement_verdict(edited, before, budget))
        return health.worst(verdicts)

    def _values(self, subject: Subject, metric: str) -> health.Check:
        """Its values under that metric, by statistic. Empty until it is done."""
        cells = self._cells.get((subject.key, metric), ())
        return {score.metric: score.value for cell in cells for score in cell.scores or ()}

    def _abilities(self, subject: Subject, metric: str, statistic: str, limit: float) -> Iterator[str]:
        """A verdict for each of the metric's tests that gives the statistic. A table with no labels does not."""
        of_base = {cell.metric: cell for cell in self._cells.get((Subject(subject.model).key, metric), ())}
        for cell in self._cells.get((subject.key, metric), ()):
            base = of_base.get(cell.metric)
            if cell.scores is None or base is None or base.scores is None:
                yield health.UNCHECKED
                continue
            before = {score.test: score.value for score in base.scores if score.metric == statistic}
            for score in cell.scores:
                if score.metric == statistic:
                    yield health.ability_verdict(score.value, before.get(score.test), limit)
