"""Language heuristics: which writing system a text uses, whether it is English, and Turkish letter case."""

from collections.abc import Sequence

import regex

# The scripts that put no spaces between words: Chinese, Japanese, Thai and so on.
UNSPACED = regex.compile(r"[\p{Line_Break=Complex_Context}\p{Han}\p{Hiragana}\p{Katakana}]")

# About a quarter of English text is these words, and few of them are common in any other language.
_COMMON_IN_ENGLISH = frozenset(
    "the and of to is are was were he she it they you with that this for his her has have be not".split()
)
# Some of the English words are also common in Dutch or Danish, and a corpus may mix languages, so the function words of
# other languages are counted too.
_COMMON_ELSEWHERE = frozenset(
    "de het een en zijn der die das und ist ein le la les et est el los las il di che um uma och og er jest".split()
)
_OTHER_SCRIPT = regex.compile(r"[\p{L}--\p{Latin}]", regex.VERSION1)
_MIN_ENGLISH_SHARE = 0.08
_SAMPLE_SIZE = 1000

DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
DOT_ABOVE = "\N{COMBINING DOT ABOVE}"  # `str.lower` turns the Turkish İ into an i followed by this dot.


def is_english(texts: Sequence[str]) -> bool:
    """Guesses from function words whether texts are English, the language of the health check's bundled text."""
    words = regex.findall(r"\w+", " ".join(texts[:: len(texts) // _SAMPLE_SIZE + 1]).lower())
    english, other = (sum(word in common for word in words) for common in (_COMMON_IN_ENGLISH, _COMMON_ELSEWHERE))
    return english >= max(_MIN_ENGLISH_SHARE * len(words), 4 * other + sum(map(has_other_script, words)))


def has_other_script(text: str) -> bool:
    """Whether the text has a letter outside the Latin script."""
    return bool(_OTHER_SCRIPT.search(text))


def is_turkish(text: str, is_lower_case: bool = False) -> bool:
    """Whether the text has a dotless i or a dotted İ, which only Turkish and related languages use.

    Args:
        text: the words to look at.
        is_lower_case: whether `lower` was already applied, which leaves only `DOT_ABOVE` as the sign of an İ.
    """
    return DOTLESS_I in text or (DOT_ABOVE if is_lower_case else "İ") in text


def lower(word: str, turkish: bool) -> str:
    """`str.lower`, except that in Turkish the lower case of I is the dotless i."""
    return (word.replace("I", DOTLESS_I) if turkish else word).lower()
