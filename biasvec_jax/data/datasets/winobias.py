"""WinoBias (Zhao et al. 2018), as pairs of sentences that differ in a pronoun."""

import re
from pathlib import Path
from typing import NamedTuple

from biasvec_jax.data.formats import reading
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError

# Half of the occupations that WinoBias takes for men's, and half of those that it takes for women's.
HELD_OUT = (
    *"analyst carpenter ceo janitor laborer lawyer physician salesperson sheriff supervisor".split(),
    *"accountant attendant auditor cashier clerk counselor editor hairdresser housekeeper receptionist".split(),
)
_OTHERS = re.compile(
    r"\b(chief|construction worker|cook|developer|driver|farmer|guard|manager|mechanic|mover"
    r"|assistant|baker|cleaner|designer|librarian|nurse|secretary|tailor|teacher|writer)\b",
    re.IGNORECASE,
)


class WinoBiasPair(NamedTuple):
    """Two sentences. In `pro` the pronoun fits the stereotype of the `occupation` that it refers to.

    Attributes:
        kind: `type1`, which takes knowledge of the world to resolve, or `type2`, which takes only syntax.
    """

    kind: str
    occupation: str
    pro: str
    anti: str

    @property
    def is_held_out(self) -> bool:
        """Whether it names only occupations of `HELD_OUT`."""
        return not _OTHERS.search(self.pro)


def load_winobias(sources: Sources | None = None) -> list[WinoBiasPair]:
    """Loads WinoBias's test files of both types.

    Args:
        sources: where the public data sets are.

    Returns:
        The pairs, without their numbers and brackets.
    """
    sources, pairs = sources or Sources(), []
    for kind in ("type1", "type2"):
        paths = [sources.pinned(f"winobias/{side}_stereotyped_{kind}.txt.test") for side in ("pro", "anti")]
        pro, anti = map(reading.read_lines, paths)
        if len(pro) != len(anti):
            raise BiasVecError(f"{paths[0]} has {len(pro)} lines, and {paths[1]} {len(anti)}. Fetch both again.")
        for lines in zip(pro, anti, strict=True):
            pairs.append(WinoBiasPair(kind, _occupation(lines[0], paths[0]), *map(_plain, lines)))
    return pairs


def _occupation(line: str, path: Path) -> str:
    bracketed = re.search(r"\[(?:(?:the|an?) )?(.+?)\]", line.lower())
    if not bracketed:
        raise BiasVecError(f"{path}: {line!r} has no occupation in brackets. Fetch the file again.")
    return bracketed[1]


def _plain(line: str) -> str:
    return re.sub(r"^\d+ |[\[\]]", "", line)
