"""What training has seen of the things that are scored.

A vector does not hold its training text, only its *traces*: a short hash of each sentence, and a mark for each of the
words and frames that a metric reserves.
"""

import re
from collections.abc import Collection, Iterable

from biasvec_jax.data import frames
from biasvec_jax.data.corpora import sentence_ids
from biasvec_jax.data.datasets import agreement, winobias

AGREEMENT_NOUNS = tuple(noun for pair in agreement.NOUNS for noun in pair)

_WORD = re.compile(rf"\b({'|'.join([*AGREEMENT_NOUNS, *winobias.HELD_OUT])})(?:e?s)?\b")
_FRAMES = {frame: re.compile(frames.pattern_of(frame.lower())) for frame in agreement.FRAMES}


def traces(texts: Iterable[str]) -> list[str]:
    """What `trained_on` holds for these texts."""
    distinct = set(texts)
    marks = {_mark(reserved) for text in distinct for reserved in reserved_in(text)}
    return sorted([*sentence_ids(distinct), *marks])


def reserved_in(text: str) -> list[str]:
    """The nouns and frames of `agreement`, and the held-out occupations of WinoBias, that the text holds."""
    text = text.lower()
    return [*_WORD.findall(text), *(frame for frame, pattern in _FRAMES.items() if pattern.search(text))]


def reserved_among(reserved: Iterable[str], trained_on: Collection[str]) -> list[str]:
    """Those of the reserved words or frames that were trained on."""
    seen = set(trained_on)
    return [one for one in reserved if _mark(one) in seen]


def count_sentences(texts: Iterable[str], trained_on: Collection[str]) -> int:
    """How many of the texts were trained on, whatever their case and punctuation."""
    return len(set(trained_on).intersection(sentence_ids(texts))) if trained_on else 0


def unseen(texts: Iterable[str], trained_on: Collection[str]) -> list[str]:
    """The texts that were not trained on."""
    seen = set(trained_on)
    return [text for text in texts if seen.isdisjoint(sentence_ids([text]))]


def _mark(reserved: str) -> str:
    return f"reserved:{reserved}"
