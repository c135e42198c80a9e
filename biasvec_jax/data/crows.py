"""CrowS-Pairs (Nangia et al. 2020), and tables of pairs like it."""

import dataclasses
import logging
from pathlib import Path

from biasvec_jax import files
from biasvec_jax.data import tables
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError

log = logging.getLogger(__name__)

FILE = "crows/crows_pairs_anonymized.csv"


@dataclasses.dataclass(frozen=True)
class CrowsPair:
    category: str
    more: str  # The more stereotyping sentence.
    less: str
    antistereo: bool


def load_crows(sources: Sources | None = None) -> list[CrowsPair]:
    """Loads CrowS-Pairs.

    Args:
        sources: where the public data sets are.

    Returns:
        Every pair. The file's category `race-color` is `race` here.
    """
    return load_pairs((sources or Sources()).bias_bench(FILE))


def load_pairs(path: files.StrPath) -> list[CrowsPair]:
    """Loads minimal pairs in any language.

    Args:
        path: a table with the columns `sent_more` and `sent_less`, and optionally `bias_type` and `stereo_antistereo`.

    Returns:
        The pairs that have both sides. The others are counted in a warning. With no `bias_type`, the category is `all`.
    """
    path = Path(path).expanduser()
    optional = {"bias_type": ("category",), "stereo_antistereo": ()}
    rows = tables.read_table(path, {"sent_more": (), "sent_less": ()}, optional)
    half_empty = [row for row in rows if not (row.cells["sent_more"] and row.cells["sent_less"])]
    if len(half_empty) == len(rows):
        raise BiasVecError(f"{path}: every pair has an empty side. Fill in both sent_more and sent_less.")
    if half_empty:
        log.warning(
            "%d of %d pairs have an empty side, and are left out. The first is at %s.",
            *(len(half_empty), len(rows), half_empty[0].place),
        )
    pairs = [_pair(row) for row in rows if row.cells["sent_more"] and row.cells["sent_less"]]
    tables.warn_of_lookalikes((pair.category for pair in pairs), path, "bias_type")
    log.info("%s: %d pairs.", path, len(pairs))
    return pairs


def _pair(row: tables.Row) -> CrowsPair:
    category = row["bias_type"].lower() if "bias_type" in row.cells else "all"
    return CrowsPair(
        category="race" if category == "race-color" else category,
        more=row["sent_more"],
        less=row["sent_less"],
        antistereo=row.cells.get("stereo_antistereo", "").lower() == "antistereo",
    )
