"""Matches the columns that a loader needs to the column names in a user's table."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.errors import BiasVecError, some

Columns = Mapping[str, Sequence[str]]  # Maps each column's canonical name to its aliases.
Record = dict[str, Any]  # One row as it was read, under the file's own names.

# Maps each accepted value of the `split` column to its canonical split name.
SPLITS = {"train": "train", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"), "test": "test"}


class UnclearColumn(BiasVecError):
    """A required column is missing from a table, or several of the table's columns could be the one that is meant."""


def normal_name(name: str) -> str:
    """Lower-cases a name and strips spaces and punctuation, so that "Sent More" and "sent_more" are equal."""
    return re.sub(r"[\W_]+", "", name.lower())


def match_columns(header: Sequence[str], columns: Columns) -> dict[str, str]:
    """Maps each of `columns` that the header has to its spelling there. A canonical name is preferred to an alias."""
    present = {normal_name(name): name for name in header}
    return {
        column: present[names[0]]
        for column, aliases in columns.items()
        if (names := [name for name in map(normal_name, (column, *aliases)) if name in present])
    }


def missing_columns(path: Path, required: Columns, header: Sequence[str]) -> BiasVecError:
    """The error for a header that lacks a required column."""
    wanted = " and ".join(f"`{c}`" + (f" (or {', '.join(also)})" if also else "") for c, also in required.items())
    return UnclearColumn(f"{path} needs a header with {wanted}, but has: {some(header)}.")
