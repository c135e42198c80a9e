"""Shows the rows of `metrics.compare_fills` as tables of each prompt's likeliest words before and after an edit."""

import itertools
import json
from collections.abc import Iterator, Sequence

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import health
from biasvec_jax.results.formats import Table
from biasvec_jax.storage.files import Json

_COLUMNS = (  # Each column's heading, the key to sort by, the key of the number to show, and its format.
    ("before", "rank_before", "before", ".1%"),
    ("after", "rank_after", "after", ".1%"),
    ("moved most", "rank_change", "change", "+z.1%"),
)


def tables(rows: Sequence[Json], top: int | None = None) -> Iterator[Table]:
    """Yields a table for each prompt, with its `top` words, or with all of them if `top` is None."""
    for prompt, group in itertools.groupby(rows, key=lambda row: row["prompt"]):
        words, columns = list(group), []
        for _, rank, number, spec in _COLUMNS:
            ranked = sorted((row for row in words if row[rank]), key=lambda row: row[rank])[:top]
            columns.append([f"{_visible(row['word'])} {row[number]:{spec}}" for row in ranked])
        lines = list(itertools.zip_longest(*columns, fillvalue=""))
        yield Table("fills", prompt, [heading for heading, *_ in _COLUMNS], lines)


def stored(summary: Summary, edit: Condition) -> list[Json]:
    """Returns the predictions that the `collapse` check stored for the edit's first seed, if it stored any."""
    subject = summary.first_seed(edit)
    for measure in summary.measures_of("collapse", health.LOSS):
        for score in summary.scores(subject, measure).values():
            if score.outputs:
                return [dict(zip(score.outputs, row, strict=True)) for row in zip(*score.outputs.values(), strict=True)]
    return []


def _visible(word: str) -> str:
    """Puts quotation marks around a token that would be invisible, such as a space or a line break."""
    return word if word.strip() and word.isprintable() else json.dumps(word)
