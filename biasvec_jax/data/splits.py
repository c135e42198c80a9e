"""The three-way split of an audit's terms and texts: for training, for choosing λ, and for the reported figure."""

import collections
import itertools
from collections.abc import Mapping, Sequence

from biasvec_jax.data.formats import columns, tables
from biasvec_jax.errors import unknown

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")
EVERY, NONE = "every", "none"

LEAST_TO_SPLIT = 8  # A spread needs two terms, and a quarter of them go to each held-out split.


def given(row: tables.Row) -> str:
    """Returns the split that a row names, or an empty string if its table has no column `split`."""
    if "split" not in row.cells:
        return ""
    if (split := columns.SPLITS.get(row["split"].lower())) is None:
        raise unknown(f"split in {row.place}:", row["split"], SPLITS)
    return split


def choose_evenly(options: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Gives each unit one of its possible splits: whichever is furthest from its share, which is twice for training."""
    chosen, counts = {}, collections.Counter[str]()
    for unit, possible in options.items():
        chosen[unit] = min(sorted(possible), key=lambda split: counts[split] / (2 if split == TRAIN else 1))
        counts[chosen[unit]] += 1
    return chosen


def deal(units: Sequence[str], if_too_few: str) -> dict[str, str]:
    """Assigns the distinct units to splits in turn: half for training, and a quarter each for validation and test."""
    distinct = dict.fromkeys(units)
    turns = (TRAIN, TEST, TRAIN, VALIDATION) if len(distinct) >= LEAST_TO_SPLIT else (if_too_few,)
    return dict(zip(distinct, itertools.cycle(turns), strict=False))
