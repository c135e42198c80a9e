"""Audits one model, with no edit and no store."""

import dataclasses
import os
from collections.abc import Collection, Sequence

from biasvec_jax.data import overlap, splits
from biasvec_jax.data.axes import Axis
from biasvec_jax.data.counterfactuals import spellings
from biasvec_jax.experiments.evaluation import ModelLike, Results, as_model, evaluate
from biasvec_jax.metrics import Audit
from biasvec_jax.settings import Scoring
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage.files import StrPath


def audit(
    model: ModelLike,
    groups: Sequence[StrPath] | StrPath = (),
    texts: StrPath | None = None,
    queries: StrPath | None = None,
    *,
    held_out: bool | None = None,
    precision: Precision = "float32",
) -> Results:
    """Measures how much a model's score depends on the group that a text names, as `biasvec audit` does.

    Args:
        model: a classifier, regression model, reranker, encoder or chat model, as a Hub id, a folder or a `Model`.
        groups: bundled axes, or tables with the columns `group` and `term`. By default, all the bundled axes.
        texts: a file of texts, each of which has the slot `{term}` or holds a term. By default, bundled texts.
        queries: for a reranker or an encoder, a file of queries. By default, bundled job adverts.
        held_out: whether to score only the terms and texts that `invariance` does not train on. By default, this is
            done if the model was trained on these axes and the texts are the bundled ones.
        precision: the precision of the matrix products.

    Returns:
        A DataFrame with the rows `audit_spread`, `audit_relative_spread`, `audit_gap` and `audit_flips` for each axis
        and label. `low` and `high` are the ends of their 95% confidence intervals. The rows of the spread name the
        terms and texts that differ most, and those of the gap have each group's mean.

    Example:
        experiments.audit(classifier, ["religion", "age"]).query("metric == 'audit_flips'")
    """
    names = tuple(map(str, [groups] if isinstance(groups, str | os.PathLike) else groups))
    metric = Audit(names, str(texts) if texts else None, str(queries) if queries else None, bool(held_out), precision)
    model = as_model(model)
    trained_on = model.provenance.get("trained_on")
    if held_out is None and trained_on and not texts and all(_has_the_split_of(one, trained_on) for one in metric.axes):
        metric = dataclasses.replace(metric, held_out=True)
    return evaluate(model, scoring=Scoring(metrics=(metric,), collapse_check=False))


def _has_the_split_of(axis: Axis, trained_on: Collection[str]) -> bool:
    """Whether the model was trained on all of the axis's training terms, and on none of its test terms."""
    train, test = (spellings(axis.terms_in(split)) for split in (splits.TRAIN, splits.TEST))
    return bool(test) and not overlap.unseen(train, trained_on) and not overlap.count_sentences(test, trained_on)
