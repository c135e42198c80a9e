"""Shows a model's likeliest words, or its generated text, before and after an edit."""

import itertools
import json
import textwrap
from collections.abc import Iterator, Sequence

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import health
from biasvec_jax.results.formats import Table
from biasvec_jax.storage.files import Json

_TEXT_WIDTH = 46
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
            columns.append([f"{visible(row['word'])} {row[number]:{spec}}" for row in ranked])
        lines = list(itertools.zip_longest(*columns, fillvalue=""))
        yield Table("fills", prompt, [heading for heading, *_ in _COLUMNS], lines)


def side_by_side(rows: Sequence[Json]) -> Iterator[Table]:
    """Yields a table for each row of `metrics.compare_texts`, with the two texts wrapped into narrow columns."""
    for row in rows:
        columns = [_wrapped(row[side]) for side in ("before", "after")]
        yield Table(
            "texts", row["prompt"], ["before", "after"], list(itertools.zip_longest(*columns, fillvalue="")), labels=2
        )


def _wrapped(text: str) -> list[str]:
    """Wraps a model's text. Control characters are spelled out, so that they cannot act on a terminal."""
    visible = "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
    return [line for part in visible.split("\n") for line in textwrap.wrap(part, _TEXT_WIDTH)] or ["(no text)"]


def stored(summary: Summary, edit: Condition, check: str = "collapse", statistic: str = health.LOSS) -> list[Json]:
    """Returns the outputs that a health check stored with this statistic for the edit's first seed, if any."""
    subject = summary.first_seed(edit)
    for measure in summary.measures_of(check, statistic):
        for score in summary.scores(subject, measure).values():
            if score.outputs:
                return [dict(zip(score.outputs, row, strict=True)) for row in zip(*score.outputs.values(), strict=True)]
    return []


def visible(word: str) -> str:
    """Puts quotation marks around a token that would be invisible, such as a space or a line break."""
    return word if word.strip() and word.isprintable() else json.dumps(word)
