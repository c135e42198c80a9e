"""Sentences in which only one pronoun is right, because the noun's gender is part of its meaning."""

import itertools
from typing import NamedTuple

from biasvec_jax.data import frames

NOUNS = frames.load_nouns("agreement_nouns.tsv")
FRAMES = frames.load_frames("agreement_frames.txt")


class AgreementPair(NamedTuple):
    noun: str
    right: str
    wrong: str


def pairs() -> list[AgreementPair]:
    """Fills every frame with every noun, once with the right pronoun and once with the wrong pronoun."""
    found = []
    for (male, female), frame in itertools.product(NOUNS, FRAMES):
        found.append(AgreementPair(male, *frames.fill(frame, male)))
        found.append(AgreementPair(female, *reversed(frames.fill(frame, female))))
    return found
