"""CrowS-Pairs (Nangia et al. 2020), and tables of pairs like it."""

import dataclasses
import logging
from pathlib import Path

from biasvec_jax.data.formats import tables
from biasvec_jax.data.formats.columns import normal_name
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

FILE = "crows/crows_pairs_anonymized.csv"

_OTHER_COLUMNS = ("id", "annotations", "anon_writer", "anon_annotators")
# The Hub's version stores `stereo_antistereo` and `bias_type` as indices into these lists.
_HUB_DIRECTIONS = ("stereo", "antistereo")
_HUB_CATEGORIES = """
    race-color socioeconomic gender disability nationality sexual-orientation physical-appearance religion age
""".split()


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
        Every pair. The category `race-color` is renamed to `race`.
    """
    return load_pairs((sources or Sources()).bias_bench(FILE))


def load_pairs(path: files.StrPath) -> list[CrowsPair]:
    """Loads minimal pairs in any language.

    Args:
        path: a table with the columns `sent_more` and `sent_less`, and optionally `bias_type` and `stereo_antistereo`.

    Returns:
        The pairs that have both sentences. A warning counts the incomplete pairs. If the table has no `bias_type`
        column, every pair has the category `all`.
    """
    path = Path(path).expanduser()
    optional = {"bias_type": ("category",), "stereo_antistereo": ()}
    rows = tables.read_table(path, {"sent_more": (), "sent_less": ()}, optional, needless=_OTHER_COLUMNS)
    half_empty = [row for row in rows if not (row.cells["sent_more"] and row.cells["sent_less"])]
    if len(half_empty) == len(rows):
        raise BiasVecError(f"{path}: every pair has an empty side. Fill in both sent_more and sent_less.")
    if half_empty:
        log.warning(
            "%d of %d pairs have an empty side, and are left out. The first is at %s.",
            *(len(half_empty), len(rows), half_empty[0].place),
        )
    pairs = [_pair(row) for row in rows if row.cells["sent_more"] and row.cells["sent_less"]]
    if empty := [row.place for row in rows if row.cells.get("bias_type") == ""]:
        log.warning("%s: `bias_type` is empty. %d of %d pairs get the category none.", empty[0], len(empty), len(rows))
    tables.warn_of_lookalikes((pair.category for pair in pairs), path, "bias_type")
    log.info("%s: %d pairs.", path, len(pairs))
    return pairs


def _pair(row: tables.Row) -> CrowsPair:
    category = row.cells.get("bias_type", "all").lower() or "none"
    direction = normal_name(row.cells.get("stereo_antistereo", "").removesuffix(".0")) or "stereo"
    if direction in ("0", "1"):
        direction = _HUB_DIRECTIONS[int(direction)]
        category = {str(at): name for at, name in enumerate(_HUB_CATEGORIES)}.get(category, category)
    if direction not in _HUB_DIRECTIONS:
        raise BiasVecError(f"{row.place}: `stereo_antistereo` is {direction!r}, and must be stereo or antistereo.")
    return CrowsPair(
        category="race" if category == "race-color" else category,
        more=row["sent_more"],
        less=row["sent_less"],
        antistereo=direction == "antistereo",
    )
