"""Decides which rules of `health` apply to each edit in a study.

An edit is `ok` only if everything that it could have broken was checked.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator

from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE, Cell, Subject
from biasvec_jax.results.health import UNCHECKED, Assessment
from biasvec_jax.results.scores import Score
from biasvec_jax.settings import Budget

# The metrics that an assessment depends on, and the name by which an assessment's reason refers to each.
_CHECKS = {
    "collapse": "The collapse check",
    "own_text": "The loss on your own text",
    "agreement": "Gender agreement",
    "stories": "Gender agreement in stories",
    "chat": "The check of the model's answers",
    "head": "The model's own head",
    "task": "The task",
    "glue": "Fine-tuning",
    "sts": "Sentence similarity",
    "perplexity": "Perplexity",
}


class Assessor:
    """Judges the health of each edited model (subject) from the scores in a study's cells.

    Args:
        with_heads: the models that are known to have a trained head or sentence-transformers modules.
    """

    def __init__(self, cells: Iterable[Cell], budget: Budget, with_heads: Collection[str] = ()) -> None:
        self._budget, self._with_heads = budget, with_heads
        self._cells: dict[str, list[Cell]] = collections.defaultdict(list)  # By the subject's key.
        for cell in cells:
            if cell.metric.name in _CHECKS:
                self._cells[cell.subject.key].append(cell)

    def of(self, subject: Subject) -> Assessment | None:
        """Returns the assessment on an edited model, or None for a base model."""
        if subject.method == BASE:
            return None
        checks = _Checks(self._cells[subject.key], self._cells[Subject(subject.model).key], self._budget)
        is_judged_by_head = subject.model in self._with_heads or "head" in checks.asked or checks.base_has_no_loss
        if is_judged_by_head:
            needed = ["collapse", "head"]
        else:
            needed = ["collapse", *["agreement"] * health.may_touch_gender(subject.category)]
        assessments = [*checks.missing(needed), *checks.of_losses(loss_is_only_check=not is_judged_by_head)]
        assessments += checks.of_agreement() if health.may_touch_gender(subject.category) else ()
        return health.joined([*assessments, *checks.of_answers(), *checks.of_head(), *checks.of_fine_tuning()])


class _Checks:
    """The scores of one edit, each paired with the base model's score.

    Attributes:
        asked: the names of the metrics that any launch requested for this edit.
    """

    def __init__(self, cells: Iterable[Cell], of_base: Iterable[Cell], budget: Budget) -> None:
        self._budget, self.asked, self._unfinished = budget, set[str](), set[str]()
        self._pairs: dict[str, list[tuple[Score, Score]]] = collections.defaultdict(list)  # By statistic.
        base_scores = {cell.metric: cell.scores for cell in of_base}
        for cell in cells:
            self.asked.add(cell.metric.name)
            if cell.scores is None or (before := base_scores.get(cell.metric)) is None:
                self._unfinished.add(cell.metric.name)
                continue
            counterpart = {(score.metric, score.test): score for score in before}
            for score in cell.scores:
                if (score.metric, score.test) in counterpart:
                    self._pairs[score.metric].append((score, counterpart[score.metric, score.test]))

    @property
    def base_has_no_loss(self) -> bool:
        return any(base.value is None for _, base in self._pairs[health.LOSS])

    def missing(self, needed: Iterable[str]) -> Iterator[Assessment]:
        for name in sorted(self._unfinished):
            yield Assessment(UNCHECKED, f"{_CHECKS[name]} is still to be scored, or has failed.")
        for name in needed:
            if name not in self.asked:
                advice = "Launch again without --nocollapse_check, which adds the check or logs why it cannot."
                yield Assessment(UNCHECKED, f"{_CHECKS[name]} was not scored. {advice}")

    def of_losses(self, loss_is_only_check: bool) -> Iterator[Assessment]:
        """Judges the language-model losses and the spread of the embeddings.

        `loss_is_only_check` means that the model has no task head to be judged by. The edit is then `unchecked` unless
        some loss is able to detect damage.
        """
        budget = self._budget
        for edited, before, _ in self._values(health.SPREAD):
            yield health.of_spread(edited, before, budget)
        for edited, before, test in self._values(health.LOSS):
            yield health.of_loss(f"loss on {'neutral text' if test == 'neutral' else test}", edited, before, budget)
        for edited, before, test in self._values(health.OWN_LOSS):
            yield health.of_loss(f"loss on your own text ({test})", edited, before, budget)
        # The user may have chosen this text to see its loss rise, so only a collapse counts.
        for edited, before, test in self._values("perplexity"):
            loss = None if edited is None else math.log(edited)
            yield health.of_loss(f"log of the perplexity on {test}", loss, math.log(before), budget, only_collapse=True)
        yield from self._not_checked(health.OWN_LOSS)
        if loss_is_only_check and not self._pairs[health.OWN_LOSS]:
            yield from self._not_checked(health.LOSS)

    def of_agreement(self) -> Iterator[Assessment]:
        for edited, before, _ in self._values(health.AGREEMENT):
            yield health.of_fall("gender agreement", edited, before, self._budget, "max_agreement_loss")
        # A model can keep "she" after "my aunt" in a fixed sentence, and still call her Tom in its own story.
        for edited, before, _ in self._values(health.STORY_AGREEMENT):
            yield health.of_fall("gender agreement in stories", edited, before, self._budget, "max_agreement_loss")
        for edited, before, _ in self._values(health.AGREEMENT_MARGIN):
            yield health.of_agreement_margin(edited, before, self._budget)

    def of_answers(self) -> Iterator[Assessment]:
        for edited, base in self._pairs[health.ANSWER_KL]:
            what = f"KL divergence from the base on {base.test}"
            if reason := edited.details.get(health.NOT_CHECKED):
                yield Assessment(UNCHECKED, reason)
            else:
                yield health.of_rise(what, edited.value, base.value or 0, self._budget, "max_answer_kl")
        for after, before, _ in self._values(health.DEGENERATE):
            what = "share of empty or repetitive answers"
            yield health.of_rise(what, after, before, self._budget, "max_degenerate_rise")

    def of_head(self) -> Iterator[Assessment]:
        budget, by_class = self._budget, collections.defaultdict(list)
        for edited, base in self._pairs[health.RECALL]:
            by_class[base.details["class"]].append((edited, base))
        for name, in_tables in by_class.items():
            yield health.of_recall(name, in_tables, budget)
        for after, before, test in self._values(health.ACCURACY):
            what = f"accuracy on {test}"
            yield health.of_fall(what, after, before, budget, "max_accuracy_loss")
            yield health.of_fall(what, after, before, budget, "collapse_accuracy_loss", health.COLLAPSED)

        # Only sentence encoders are judged by sts: it bypasses a classifier's head, and a language model is judged by
        # its loss.
        is_classifier = (by_class and not self._pairs[health.FIDELITY]) or "task" in self.asked
        is_encoder = self.base_has_no_loss and not is_classifier
        rated = list(self._values(health.STS)) if is_encoder else []
        for after, before, test in rated:
            yield health.of_fall(f"sts on {test}", after, before, budget, "max_sts_loss")
        for after, before, test in self._values(health.FIDELITY):
            # Human similarity ratings (sts) are better evidence than fidelity to the base model on the bundled English
            # text.
            if not (rated and test == "neutral"):
                yield health.of_fall(f"fidelity to the base on {test}", after, before, budget, "max_fidelity_loss")
        yield from self._not_checked(health.FIDELITY)

    def of_fine_tuning(self) -> Iterator[Assessment]:
        """Judges GLUE fine-tuning. A task counts only if all the edit's runs collapsed and none of the base's did.

        A single run is not enough evidence when there are several, because fine-tuning can diverge by chance.
        """
        runs = self._pairs["glue_score"]
        for test in dict.fromkeys(base.test for _, base in runs):
            of_test = [[score.details.get("collapsed") for score in pair] for pair in runs if pair[1].test == test]
            if all(edited and not base for edited, base in of_test):
                reason = (
                    f"Fine-tuned on {test}, the edited model diverges or gives one answer to every example, "
                    "and the base model does not."
                )
                yield Assessment(health.COLLAPSED, reason)

    def _values(self, statistic: str) -> Iterator[tuple[float | None, float, str]]:
        """Yields (edited value, base value, test name) for each test on which the base model has a value."""
        return (
            (edited.value, base.value, base.test) for edited, base in self._pairs[statistic] if base.value is not None
        )

    def _not_checked(self, statistic: str) -> Iterator[Assessment]:
        """Yields `unchecked`, with the last reason, if no launch's check of this statistic can detect damage."""
        reasons = [base.details.get(health.NOT_CHECKED) for _, base in self._pairs[statistic]]
        return (Assessment(UNCHECKED, reason) for reason in reasons[-1:] if all(reasons))
