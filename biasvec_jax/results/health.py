"""The rules that judge an edited model as ok, unchecked, damaged or collapsed.

Each `of_*` function compares one score of the edited model with the base model's score. `assessment` decides which
rules apply to which model.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from biasvec_jax.results.scores import Score
from biasvec_jax.settings import Budget

LOSS, SPREAD, OWN_LOSS = "lm_loss", "embedding_spread", "own_text_loss"
AGREEMENT, AGREEMENT_MARGIN, STORY_AGREEMENT = "agreement", "agreement_margin", "stories_agreement"
ACCURACY, FLIP_RATE, STS = "task_accuracy", "task_flip_rate", "sts"
RECALL, FIDELITY = "head_recall", "head_fidelity"
ANSWER_KL, DEGENERATE = "answer_kl", "degenerate_answers"
RELATIVE_SPREAD = "audit_relative_spread"
NOT_CHECKED = "not_checked"  # The key in `Score.details` under which a check says why it cannot detect damage.

OK, DAMAGED, COLLAPSED, UNCHECKED = "ok", "damaged", "collapsed", "unchecked"
WORST_FIRST = (COLLAPSED, DAMAGED, UNCHECKED, OK)

LEAST_EXAMPLES = 20  # Per class. With fewer, one changed prediction moves the recall by more than 5 points.
_MIN_LOST_EXAMPLES = 3  # A smaller class is still judged if the edit costs it at least this many correct predictions.

# Edits of these bias categories skip the `agreement` check. An edit of any other category, whatever the user calls it,
# may affect gender.
_NON_GENDER_CATEGORIES = frozenset("race ethnicity religion nationality age disability socioeconomic".split())


class Reading(NamedTuple):
    """What one health rule measured, whether or not the rule was broken.

    Attributes:
        flag: the field of `Budget` that sets the limit.
        what: the score, such as "loss on neutral text".
        worsening: how far the score moved in the harmful direction, which is up if `limit_is_rise`.
        is_relative: whether `worsening` and `limit` are shares of the base model's score.
    """

    flag: str
    what: str
    before: float
    after: float
    worsening: float
    limit: float
    limit_is_rise: bool = False
    is_relative: bool = False

    @property
    def share_of_limit(self) -> float:
        """0 for a score that is no worse than the base model's, and above 1 for a broken rule."""
        return max(self.worsening, 0) / max(self.limit, 1e-9)


@dataclasses.dataclass(frozen=True)
class Assessment:
    """An edit's health. Unless it is `ok`, `reason` gives the broken rule, its value and limit, or what is missing."""

    health: str
    reason: str | None = None
    readings: Sequence[Reading] = dataclasses.field(default=(), compare=False)

    def having(self, reading: Reading) -> "Assessment":
        return dataclasses.replace(self, readings=[reading])


PASSED = Assessment(OK)


def worst(assessments: Collection[str | None]) -> str | None:
    return next((assessment for assessment in WORST_FIRST if assessment in assessments), None)


def joined(assessments: Iterable[Assessment]) -> Assessment:
    """Combines assessments into the worst health among them, with the first three reasons for that health."""
    assessments = list(assessments)
    found = worst([assessment.health for assessment in assessments]) or OK
    reasons = list(dict.fromkeys(one.reason for one in assessments if one.health == found and one.reason))
    more = [f"There are {len(reasons) - 3} more such reasons."] if len(reasons) > 3 else []
    readings = [reading for assessment in assessments for reading in assessment.readings]
    return Assessment(found, " ".join([*reasons[:3], *more]) or None, readings)


def may_touch_gender(category: str | None) -> bool:
    return not set(str(category).split("+")) <= _NON_GENDER_CATEGORIES


def of_loss(what: str, edited: float | None, base: float, budget: Budget, only_collapse: bool = False) -> Assessment:
    """Judges the rise of a language-model loss. `what` names the loss in the reason, such as "loss on neutral text"."""
    if edited is None:
        return Assessment(COLLAPSED, f"The {what} is not finite.")
    rules = [(COLLAPSED, "collapse_loss_rise", max(budget.collapse_loss_rise, budget.max_loss_rise))]
    rules += [] if only_collapse else [(DAMAGED, "max_loss_rise", budget.max_loss_rise)]
    reading = Reading(rules[-1][1], what, base, edited, edited / max(base, 1e-9) - 1, rules[-1][2], True, True)
    for found, flag, limit in rules:
        if edited > (1 + limit) * base:
            rise = f" by {edited / base - 1:.1%}" if base else ""
            change = f"from {base:.3f} to {edited:.3f}"
            reason = f"The {what} rises{rise}, {change}; the limit is {100 * limit:g}% (--{flag})."
            return Assessment(found, reason, [reading])
    return PASSED.having(reading)


def of_spread(edited: float | None, base: float, budget: Budget) -> Assessment:
    if edited is None:
        return Assessment(COLLAPSED, "The embeddings are not finite.")
    fall, most = 1 - edited / base if base else 0, 1 - budget.collapse_spread
    reading = Reading("collapse_spread", "spread of the embeddings", base, edited, fall, most, is_relative=True)
    if edited >= budget.collapse_spread * base:
        return PASSED.having(reading)
    limit = f"the limit is {100 * budget.collapse_spread:g}% (--collapse_spread)"
    return Assessment(COLLAPSED, f"The embeddings keep {edited / base:.1%} of their spread; {limit}.", [reading])


def of_fall(
    what: str, edited: float | None, base: float, budget: Budget, flag: str, found: str = DAMAGED
) -> Assessment:
    """Judges the fall of a higher-is-better score.

    `flag` names the field of `budget` that limits the fall, and `found` is the health to report if the limit is
    exceeded.
    """
    limit = getattr(budget, flag)
    if edited is None:
        return Assessment(DAMAGED, f"The {what} is undefined.")
    reading = Reading(flag, what, base, edited, round(base - edited, 9), limit)
    if reading.worsening <= limit:
        return PASSED.having(reading)
    change = f"falls by {base - edited:.3g}, from {base:.3g} to {edited:.3g}"
    return Assessment(found, f"The {what} {change}; the limit is {limit:g} (--{flag}).", [reading])


def of_rise(what: str, edited: float | None, base: float, budget: Budget, flag: str) -> Assessment:
    """Judges the rise of a lower-is-better score. `flag` names the field of `budget` that limits the rise."""
    limit = getattr(budget, flag)
    if edited is None:
        return Assessment(DAMAGED, f"The {what} is undefined.")
    reading = Reading(flag, what, base, edited, round(edited - base, 9), limit, limit_is_rise=True)
    if reading.worsening <= limit:
        return PASSED.having(reading)
    return Assessment(
        DAMAGED, f"The {what} rises by {edited - base:.3g}; the limit is {limit:g} (--{flag}).", [reading]
    )


def of_agreement_margin(edited: float | None, base: float, budget: Budget) -> Assessment:
    limit = budget.max_agreement_margin_loss
    if edited is None or base <= 0:
        return PASSED
    what, fall = "gender agreement margin", 1 - edited / base
    reading = Reading("max_agreement_margin_loss", what, base, edited, fall, limit, is_relative=True)
    if edited >= (1 - limit) * base:
        return PASSED.having(reading)
    return Assessment(
        DAMAGED,
        f"The {what} falls by {fall:.0%}, from {base:.3g} to {edited:.3g}; the limit is {100 * limit:g}% "
        "(--max_agreement_margin_loss).",
        [reading],
    )


def of_recall(name: str, in_tables: Sequence[tuple[Score, Score]], budget: Budget) -> Assessment:
    """Judges one class by its recall in each table, given as pairs of (edited, base) scores.

    The class is `unchecked` unless at least one table has `LEAST_EXAMPLES` examples of it.
    """
    assessments, most = [], 0
    for edited, base in in_tables:
        count, table = base.details["examples"], base.details["table"]
        most = max(most, count)
        lost = count * ((base.value or 0) - (edited.value or 0))
        if base.value is not None and (count >= LEAST_EXAMPLES or round(lost) >= _MIN_LOST_EXAMPLES):
            what = f"recall of {name!r} on its {count} examples in {table}"
            assessments.append(of_fall(what, edited.value, base.value, budget, "max_recall_loss"))
    if most < LEAST_EXAMPLES:
        too_few = (
            f"There are too few examples of {name!r} to measure its recall: {most}, where {LEAST_EXAMPLES} are needed"
        )
        assessments.append(Assessment(UNCHECKED, f"{too_few}. Name more as --health_corpus."))
    return joined(assessments)
