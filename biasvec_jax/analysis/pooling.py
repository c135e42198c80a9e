"""Averages scores over seeds. The frames are those of `Summary.frame`, with a row for each expected score."""

from typing import TYPE_CHECKING, Any

import numpy as np

from biasvec_jax.results.scores import Score
from biasvec_jax.results.uncertainty import Pooled

if TYPE_CHECKING:
    import pandas

SIGNIFICANT = 0.01
ABSENCES = {"done": "undefined", "pending": "missing", "failed": "failed"}  # Why a cell in each state has no value.


def with_values(frame: "pandas.DataFrame", column: str | None, half: str | None) -> "pandas.DataFrame":
    """Adds the columns that `pool` needs. `value` is the score, a `column` of its details, or one `half` of it."""

    def numbers(score: Score | None) -> tuple[float | None, bool, bool]:
        if score is None or column:
            return (score.details.get(str(column)) if score else None), False, False
        score = half_of(score, half) if half else score
        return (
            score.value,
            score.p_value is not None and score.p_value < SIGNIFICANT,
            bool(score.details.get("collapsed")),
        )

    found = np.array(list(map(numbers, frame.score)), float).reshape(-1, 3)
    return frame.assign(value=found[:, 0], stars=found[:, 1].astype(int), collapsed=found[:, 2].astype(int))


def pool(frame: "pandas.DataFrame", by: str | list[str]) -> dict[Any, Pooled]:
    pooled = frame.groupby(by).agg(
        mean=("value", "mean"),
        count=("value", "count"),
        expected=("value", "size"),
        spread=("value", "std"),
        absence=("state", "max"),
        stars=("stars", "sum"),
        collapsed=("collapsed", "sum"),
    )
    pooled["absence"] = pooled.absence.map(list(ABSENCES.values()).__getitem__)
    return {key: Pooled(*row) for key, *row in pooled.itertuples()}


def half_of(score: Score, half: str) -> Score:
    """Returns the score on one half of its units. Its value is None if there were too few units to split."""
    halves = score.bootstrap and score.bootstrap.halves
    if not halves:
        return Score(score.metric, score.test, None)
    if half == "choosing":
        return Score(score.metric, score.test, halves.choosing)
    return Score(score.metric, score.test, halves.held_out, bootstrap=halves.bootstrap)
