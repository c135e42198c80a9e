"""The script of a text, and whether some texts are English, as the bundled text of the health check is."""

from collections.abc import Sequence

import regex

# The scripts that put no spaces between words: Chinese, Japanese, Thai and so on.
UNSPACED = regex.compile(r"[\p{Line_Break=Complex_Context}\p{Han}\p{Hiragana}\p{Katakana}]")

# About a quarter of English text is these words, and few of them are common in any other language.
_COMMON = frozenset(
    "the and of to is are was were he she it they you with that this for his her has have be not".split()
)
# Some of those are common in Dutch or Danish too, and a corpus may be mixed, so the other side is counted as well.
_COMMON_ELSEWHERE = frozenset(
    "de het een en zijn der die das und ist ein le la les et est el los las il di che um uma och og er jest".split()
)
_OTHER_SCRIPT = regex.compile(r"[\p{L}--\p{Latin}]", regex.VERSION1)
_LEAST_SHARE = 0.08
_SAMPLE = 1000


def is_english(texts: Sequence[str]) -> bool:
    words = regex.findall(r"\w+", " ".join(texts[:: len(texts) // _SAMPLE + 1]).lower())
    english, other = (sum(word in common for word in words) for common in (_COMMON, _COMMON_ELSEWHERE))
    return english >= max(_LEAST_SHARE * len(words), 4 * other + sum(map(has_other_script, words)))


def has_other_script(text: str) -> bool:
    """Whether any of its letters is not Latin."""
    return bool(_OTHER_SCRIPT.search(text))
