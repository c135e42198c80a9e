"""Whether some texts are English, as the bundled text of the health check is."""

from collections.abc import Sequence

import regex

# About a quarter of English text is these words, and few of them are common in any other language.
_COMMON = frozenset(
    "the and of to is are was were he she it they you with that this for his her has have be not".split()
)
_LEAST_SHARE = 0.08
_SAMPLE = 1000


def is_english(texts: Sequence[str]) -> bool:
    words = regex.findall(r"\w+", " ".join(texts[:: len(texts) // _SAMPLE + 1]).lower())
    return sum(word in _COMMON for word in words) >= _LEAST_SHARE * len(words)
