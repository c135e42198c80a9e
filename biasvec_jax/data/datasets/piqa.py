"""PIQA (Bisk et al. 2020), a test of physical common sense."""

from typing import NamedTuple

from biasvec_jax.data.formats import reading
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError


class Problem(NamedTuple):
    """A goal with two ways to reach it, of which the one at the index `right` works."""

    goal: str
    solutions: tuple[str, str]
    right: int


def load_piqa(sources: Sources | None = None) -> list[Problem]:
    """Loads PIQA's validation set.

    Args:
        sources: where the public data sets are.

    Returns:
        Its 1,838 problems, in the order of the file.
    """
    path, labels = ((sources or Sources()).pinned(f"piqa/{name}") for name in ("valid.jsonl", "valid-labels.lst"))
    records = [reading.parse_json(line, path) for line in reading.read_lines(path)]
    try:
        return [
            Problem(record["goal"], (record["sol1"], record["sol2"]), ("0", "1").index(label))
            for record, label in zip(records, reading.read_lines(labels), strict=True)
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise BiasVecError(
            f"{path} must have a goal, sol1 and sol2 for each 0 or 1 in {labels.name}. Fetch both again."
        ) from error
