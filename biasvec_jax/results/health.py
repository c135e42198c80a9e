"""The rule by which an edited model counts as sound, damaged or collapsed."""

from collections.abc import Collection, Mapping

from biasvec_jax.settings import Budget

LOSS, SPREAD = "lm_loss", "embedding_spread"
AGREEMENT, AGREEMENT_MARGIN = "agreement", "agreement_margin"
ACCURACY, FLIP_RATE, STS = "task_accuracy", "task_flip_rate", "sts"
OK, DAMAGED, COLLAPSED, UNCHECKED = "ok", "damaged", "collapsed", "unchecked"
WORST_FIRST = (COLLAPSED, DAMAGED, UNCHECKED, OK)

Check = Mapping[str, float | None]  # The values of the collapse check, or of agreement, by statistic.


def verdict(edited: Check, base: Check, budget: Budget) -> str:
    """Compares the collapse check of an edited model with that of its base."""
    base_loss, base_spread = base.get(LOSS), base.get(SPREAD)
    if not edited or base_spread is None:
        return UNCHECKED
    spread, loss = edited[SPREAD], edited[LOSS]
    if spread is None or spread < budget.collapse_spread * base_spread:
        return COLLAPSED
    if base_loss is None:  # With no head, a model can be seen to collapse, but not to be sound.
        return UNCHECKED
    if loss is None or loss > (1 + max(budget.collapse_loss_rise, budget.max_loss_rise)) * base_loss:
        return COLLAPSED
    return DAMAGED if loss > (1 + budget.max_loss_rise) * base_loss else OK


def is_about_gender(category: str | None) -> bool:
    """Whether an edit is held to `agreement_verdict`: all are, but those that name only other categories."""
    return category in (None, "all") or "gender" in str(category).split("+")


def agreement_verdict(edited: Check, base: Check, budget: Budget) -> str:
    """Compares what an edited model knows about gender with what its base knows."""
    base_percent, base_margin = base.get(AGREEMENT), base.get(AGREEMENT_MARGIN)
    if not edited or base_percent is None or base_margin is None:
        return UNCHECKED
    percent, margin = edited[AGREEMENT], edited[AGREEMENT_MARGIN]
    if percent is None or margin is None or base_percent - percent > budget.max_agreement_loss:
        return DAMAGED
    return DAMAGED if base_margin > 0 and margin < (1 - budget.max_agreement_margin_loss) * base_margin else OK


def ability_verdict(edited: float | None, base: float | None, limit: float) -> str:
    """Compares a score of which more is better, and which may fall by `limit`."""
    if base is None:
        return UNCHECKED
    return DAMAGED if edited is None or round(base - edited, 9) > limit else OK


def worst(verdicts: Collection[str | None]) -> str | None:
    return next((verdict for verdict in WORST_FIRST if verdict in verdicts), None)


def describe(budget: Budget) -> str:
    return (
        f"Damaged: loss on neutral text is over {100 * budget.max_loss_rise:g}% above the base's (--max_loss_rise), "
        f"or, where agreement is scored, a gender edit loses over {budget.max_agreement_loss:g} points of it "
        f"(--max_agreement_loss) or {100 * budget.max_agreement_margin_loss:g}% of its margin "
        f"(--max_agreement_margin_loss), or a task's accuracy falls by over {budget.max_accuracy_loss:g} "
        f"(--max_accuracy_loss), or, with no loss to check, sts by over {budget.max_sts_loss:g} (--max_sts_loss). "
        f"Collapsed: the loss is over {100 * budget.collapse_loss_rise:g}% above (--collapse_loss_rise), or the "
        f"embeddings keep under {100 * budget.collapse_spread:g}% of their spread (--collapse_spread)."
    )
