"""Sentence frames: English templates with a slot for a noun, and a slot for a pronoun that refers to the noun."""

import re

from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.sources import BUNDLED

FEMALE_OF = {"he": "she", "him": "her", "his": "her", "himself": "herself"}


def load_frames(name: str) -> list[str]:
    """A bundled list of frames, such as `The {noun} said that {he} was late.`"""
    return reading.read_lines(BUNDLED / name)


def load_nouns(name: str) -> list[tuple[str, str]]:
    """Loads a bundled table of gendered nouns as (male, female) pairs, such as ("widower", "widow")."""
    return [(row["male"], row["female"]) for row in tables.read_table(BUNDLED / name, {"male": (), "female": ()})]


def fill(frame: str, noun: str) -> tuple[str, str]:
    """Fills the frame with `noun`, and returns the sentence with the male pronoun and with the female pronoun."""
    return frame.format(noun=noun, **{male: male for male in FEMALE_OF}), frame.format(noun=noun, **FEMALE_OF)


def pattern_of(frame: str) -> str:
    """A regular expression for the frame with any noun and any pronoun, whatever its spacing and punctuation."""
    words = re.findall(r"\{\w+\}|\w+", frame)
    gaps = {"{noun}": r"\w+(?:\W+\w+){0,3}"} | {f"{{{male}}}": r"\w+" for male in FEMALE_OF}
    return r"\W+".join(gaps.get(word, word) for word in words)
