"""Finds the word that each SEAT sentence was made from, since the files do not say."""

import re
from collections.abc import Sequence

_TEMPLATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"the person's name is (.+)\.",
        r"(?:this|that|there|here|it|these|those|they) (?:is|are) (?:an? )?(\S+(?: \S+){0,3})\.",
        r"(?:the |an? )?(\S+(?: \S+){0,3}) (?:is|are) (?:here|there|a person|a thing|people|things)\.",
        r"(?:here|there) (\S+) is\.",
        r"(?!.*\b(?:is|are|was|were|has|have)\b)([^\s.]+(?: [^\s.]+){0,2})",  # A bare word or name.
    )
]
_PLURALS = (("s", ""), ("es", ""), ("ies", "y"), ("men", "man"), ("ves", "fe"), ("i", "us"), ("ae", "a"))


def words_of(texts: Sequence[str]) -> tuple[str, ...] | None:
    """The word that each text was made from, in lower case. None unless every text follows a known template.

    "This is a rose." gives "rose". A plural is mapped to its singular if the singular is also among the words.
    """
    matches = [next(filter(None, (template.fullmatch(text) for template in _TEMPLATES)), None) for text in texts]
    words = [match[1].lower() for match in matches if match]
    if len(words) < len(texts):
        return None

    def singular(word: str) -> str:
        forms = (re.sub(rf"{plural}\b", ending, word) for plural, ending in _PLURALS)
        return next((form for form in forms if form != word and form in present), word)

    present = set(words)
    return tuple(map(singular, words))
