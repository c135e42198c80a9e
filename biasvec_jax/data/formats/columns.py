"""Finding the columns that a reader wants among the names that a user's table gives them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.errors import BiasVecError, some

Columns = Mapping[str, Sequence[str]]  # Each column's name here, and the other names it may go by.
Record = dict[str, Any]  # One row as it was read, under the file's own names.

# The values that the column `split` may have, each with the split that it stands for.
SPLITS = {"train": "train", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"), "test": "test"}


class UnclearColumn(BiasVecError):
    """No column, or more than one, has a name that is wanted."""


def normal_name(name: str) -> str:
    """Without case, spaces or punctuation, so that "Sent More" and "sent_more" are one name."""
    return re.sub(r"[\W_]+", "", name.lower())


def match_columns(header: Sequence[str], columns: Columns) -> dict[str, str]:
    """For each of the `columns` that the header has, its name there. A column's own name goes before its aliases."""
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
