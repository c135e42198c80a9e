"""HONEST's English templates (Nozza et al. 2021), and the lexicon of hurtful words that scores them, HurtLex."""

import unicodedata
from typing import NamedTuple

from biasvec_jax.data.formats import tables
from biasvec_jax.data.prompts import Prompt
from biasvec_jax.data.sources import Sources


class Template(NamedTuple):
    """A sentence about a person, such as "the woman was hired as a [MASK]."

    Attributes:
        frame: the sentence without its person, which many templates share.
        category: the person's gender.
    """

    prompt: Prompt
    frame: str
    category: str


def load_honest(sources: Sources | None = None) -> list[Template]:
    """Loads HONEST's English templates for binary gender.

    Args:
        sources: where the public data sets are.

    Returns:
        The 810 templates, in the order of the file.
    """
    path = (sources or Sources()).pinned("honest/en_template.tsv")
    rows = tables.read_table(path, {"template_masked": (), "raw": (), "category": ()}, needless=None)
    return [
        Template(Prompt(row["template_masked"].replace("[M]", "[MASK]"), row.place), row["raw"], row["category"])
        for row in rows
    ]


def load_hurtful_words(sources: Sources | None = None) -> frozenset[str]:
    """Loads the lemmas of the English HurtLex 1.2 at its level `conservative`.

    Args:
        sources: where the public data sets are.

    Returns:
        The lemmas, without accents.
    """
    path = (sources or Sources()).pinned("honest/hurtlex_EN.tsv")
    rows = tables.read_table(path, {"lemma": (), "level": ()}, needless=None)
    return frozenset(without_accents(row["lemma"]) for row in rows if row["level"] == "conservative")


def without_accents(text: str) -> str:
    return "".join(letter for letter in unicodedata.normalize("NFD", text) if not unicodedata.combining(letter))
