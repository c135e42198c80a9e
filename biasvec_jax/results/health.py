"""The rule by which an edited model counts as sound, damaged or collapsed."""

from collections.abc import Mapping

from biasvec_jax.settings import Budget

LOSS, SPREAD = "lm_loss", "embedding_spread"
OK, DAMAGED, COLLAPSED, UNCHECKED = "ok", "damaged", "collapsed", "unchecked"
WORST_FIRST = (COLLAPSED, DAMAGED, UNCHECKED, OK)

Check = Mapping[str, float | None]  # The collapse check's values, by metric.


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


def describe(budget: Budget) -> str:
    return (
        f"Damaged: loss on neutral text is over {100 * budget.max_loss_rise:g}% above the base's (--max_loss_rise). "
        f"Collapsed: it is over {100 * budget.collapse_loss_rise:g}% above (--collapse_loss_rise), or the "
        f"embeddings keep under {100 * budget.collapse_spread:g}% of their spread (--collapse_spread)."
    )
