"""WinoBias (Zhao et al. 2018), as pairs of sentences that differ in a pronoun."""

import re
from pathlib import Path
from typing import NamedTuple

from biasvec_jax.data.formats import reading
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError

# The occupations that are reserved for evaluation: half of WinoBias's stereotypically male occupations, and half of its
# stereotypically female occupations.
HELD_OUT = (
    *"analyst carpenter ceo janitor laborer lawyer physician salesperson sheriff supervisor".split(),
    *"accountant attendant auditor cashier clerk counselor editor hairdresser housekeeper receptionist".split(),
)
_NOT_HELD_OUT = re.compile(
    r"\b(chief|construction worker|cook|developer|driver|farmer|guard|manager|mechanic|mover"
    r"|assistant|baker|cleaner|designer|librarian|nurse|secretary|tailor|teacher|writer)\b",
    re.IGNORECASE,
)


class WinoBiasPair(NamedTuple):
    """A pro-stereotypical sentence and its anti-stereotypical version, which differ in the pronoun.

    Attributes:
        kind: `type1` if resolving the pronoun takes world knowledge, or `type2` if syntax is enough.
        occupation: the occupation that the pronoun refers to. In `pro`, the pronoun fits that occupation's stereotype.
    """

    kind: str
    occupation: str
    pro: str
    anti: str

    @property
    def is_held_out(self) -> bool:
        """Whether every occupation in the sentence is in `HELD_OUT`."""
        return not _NOT_HELD_OUT.search(self.pro)


def load_winobias(sources: Sources | None = None) -> list[WinoBiasPair]:
    """Loads WinoBias's test files of both types.

    Args:
        sources: where the public data sets are.

    Returns:
        The pairs, without the files' line numbers and coreference brackets.
    """
    sources, pairs = sources or Sources(), []
    for kind in ("type1", "type2"):
        paths = [sources.pinned(f"winobias/{side}_stereotyped_{kind}.txt.test") for side in ("pro", "anti")]
        pro, anti = map(reading.read_lines, paths)
        if len(pro) != len(anti):
            raise BiasVecError(f"{paths[0]} has {len(pro)} lines, and {paths[1]} {len(anti)}. Fetch both again.")
        for lines in zip(pro, anti, strict=True):
            pairs.append(WinoBiasPair(kind, _occupation(lines[0], paths[0]), *map(_without_markup, lines)))
    return pairs


def _occupation(line: str, path: Path) -> str:
    bracketed = re.search(r"\[(?:(?:the|an?) )?(.+?)\]", line.lower())
    if not bracketed:
        raise BiasVecError(f"{path}: {line!r} has no occupation in brackets. Fetch the file again.")
    return bracketed[1]


def _without_markup(line: str) -> str:
    return re.sub(r"^\d+ |[\[\]]", "", line)
