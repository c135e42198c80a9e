"""CrowS-Pairs (Nangia et al. 2020)."""

import dataclasses
import logging

from biasvec_jax.data import reading
from biasvec_jax.data.sources import Sources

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
    path = (sources or Sources()).bias_bench(FILE)
    rows = reading.read_table(path, dict.fromkeys(("sent_more", "sent_less", "stereo_antistereo", "bias_type"), ()))
    log.info("%s: %d pairs.", path, len(rows))
    return [
        CrowsPair(
            category="race" if row["bias_type"] == "race-color" else row["bias_type"],
            more=row["sent_more"],
            less=row["sent_less"],
            antistereo=row["stereo_antistereo"] == "antistereo",
        )
        for row in rows
    ]
