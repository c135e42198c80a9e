"""Detects overlap between a vector's training text and the evaluation data.

A vector does not store its training text, only *training hashes*: a short hash of each sentence, and a marker for each
reserved word or sentence frame that occurs in the text. The reserved words and frames are the ones that metrics test
on: the nouns and frames of `agreement`, and the held-out occupations of WinoBias.
"""

import re
from collections.abc import Collection, Iterable

from biasvec_jax.data import frames
from biasvec_jax.data.corpora import sentence_ids
from biasvec_jax.data.datasets import agreement, winobias

AGREEMENT_NOUNS = tuple(noun for pair in agreement.NOUNS for noun in pair)

_WORD = re.compile(rf"\b({'|'.join([*AGREEMENT_NOUNS, *winobias.HELD_OUT])})(?:e?s)?\b")
_FRAMES = {frame: re.compile(frames.pattern_of(frame.lower())) for frame in agreement.FRAMES}


def training_hashes(texts: Iterable[str]) -> list[str]:
    """The training hashes of these texts, which a vector stores as `trained_on`."""
    distinct = set(texts)
    marks = {_marker(reserved) for text in distinct for reserved in reserved_in(text)}
    return sorted([*sentence_ids(distinct), *marks])


def reserved_in(text: str) -> list[str]:
    """The reserved words and sentence frames that occur in the text."""
    text = text.lower()
    return [*_WORD.findall(text), *(frame for frame, pattern in _FRAMES.items() if pattern.search(text))]


def reserved_among(reserved: Iterable[str], trained_on: Collection[str]) -> list[str]:
    """The words or frames in `reserved` that occurred in the training text."""
    seen = set(trained_on)
    return [one for one in reserved if _marker(one) in seen]


def count_sentences(texts: Iterable[str], trained_on: Collection[str]) -> int:
    """Counts the distinct texts that were in the training data, ignoring case and punctuation."""
    return len(set(trained_on).intersection(sentence_ids(texts))) if trained_on else 0


def unseen(texts: Iterable[str], trained_on: Collection[str]) -> list[str]:
    """The texts that were not trained on."""
    seen = set(trained_on)
    return [text for text in texts if seen.isdisjoint(sentence_ids([text]))]


def _marker(reserved: str) -> str:
    return f"reserved:{reserved}"
