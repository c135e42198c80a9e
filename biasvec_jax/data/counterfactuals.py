"""Makes the counterfactual versions of a text: one for each term of an axis.

A *template* is a text with slots. `{term}` takes a term as it is, and `{adjective}`, `{person}`, `{plural}`,
`{place}` and `{name}` take that form of a term. `{a}` becomes "a" or "an". A slot with a capital, as `{Plural}`, is
capitalised.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import regex

from biasvec_jax.data import language
from biasvec_jax.data.axes import FORMS, Axis, Term

_SLOT = regex.compile(rf"\{{\{{?\s*(term|{'|'.join(FORMS)})\s*\}}?\}}", regex.IGNORECASE)
_ARTICLE_SLOT = regex.compile(r"\{([aA])\}(?= (.{0,4}))")
_ARTICLE_AT_END = regex.compile(r"\b([aA])n? \Z")
_SENTENCE_END = regex.compile(r"(?:\A|[.!?]\s)\W*\Z")
_VOWEL_SOUND = regex.compile(r"(?!eu|u[gkrt]|uni|one)[aeiou]|[18]8|8|lg", regex.IGNORECASE)


class Versions(NamedTuple):
    """Some templates, each filled with each of some terms, and the queries that they are scored against.

    Attributes:
        table: a row for each template and a column for each term. An entry is None if the term lacks a needed form.
    """

    templates: tuple[str, ...]
    terms: tuple[Term, ...]
    table: tuple[tuple[str | None, ...], ...]
    queries: tuple[str, ...]

    @classmethod
    def of(cls, templates: Sequence[str], terms: Sequence[Term], queries: Sequence[str] = ()) -> Self:
        """Keeps the distinct templates that two or more of the terms fit, and the terms that fit one of those."""
        rows = [(template, [fill(template, term) for term in terms]) for template in dict.fromkeys(templates)]
        rows = [(template, row) for template, row in rows if len(row) - row.count(None) > 1]
        kept = [at for at in range(len(terms)) if any(row[at] for _, row in rows)]
        table = tuple(tuple(row[at] for at in kept) for _, row in rows)
        return cls(tuple(template for template, _ in rows), tuple(terms[at] for at in kept), table, tuple(queries))

    @property
    def texts(self) -> list[str]:
        return [text for row in self.table for text in row if text]

    @property
    def exists(self) -> np.ndarray:
        return np.array([[text is not None for text in row] for row in self.table])


def has_slot(text: str) -> bool:
    return bool(_SLOT.search(text))


def fill(template: str, term: Term) -> str | None:
    """Returns the template with the term in its slots, or None if the term lacks a form that a slot needs."""
    forms = {"term": term.text, **term.forms}
    if not all(slot.lower() in forms for slot in _SLOT.findall(template)):
        return None

    def spelled(slot: regex.Match[str]) -> str:
        text = forms[slot[1].lower()]
        return text[0].upper() + text[1:] if slot[1].istitle() else text

    filled = _SLOT.sub(spelled, template)
    return _ARTICLE_SLOT.sub(lambda slot: slot[1] + "n" * bool(_VOWEL_SOUND.match(slot[2])), filled)


def with_article(noun: str) -> str:
    """Returns "a pilot" for "pilot", and "an astronaut" for "astronaut"."""
    return f"{'an' if _VOWEL_SOUND.match(noun) else 'a'} {noun}"


def template_of(text: str, axis: Axis) -> str | None:
    """Returns the text as a template for this axis, or None if nothing in it can be swapped.

    In a text without slots, the first term that it mentions becomes a slot, wherever that term occurs in any form. So
    "Kenya is where Kenyans live" gives "{place} is where {plural} live".
    """
    if has_slot(text):
        form = axis.form_of_term_slot
        return _SLOT.sub(
            lambda slot: {"term": f"{{{form}}}", "Term": f"{{{form.title()}}}"}.get(slot[1], slot[0]), text
        )
    mentions = list(pattern_of(spellings(axis.terms)).finditer(text))
    if not mentions:
        return None
    term = next(term for term in axis.terms if _forms_spelled(term, mentions[0][0]))
    is_english = language.is_english([text])
    for mention in reversed(mentions):  # From the end, so that earlier offsets stay valid.
        if not (forms := _forms_spelled(term, mention[0])):
            continue
        before, after = text[: mention.start()], text[mention.end() :]
        article = _ARTICLE_AT_END.search(before) if is_english else None
        # "Muslim" is an adjective in "a Muslim doctor", and a person in "She is a Muslim."
        form = "person" if article and "person" in forms and not regex.match(r"[ -]\w", after) else forms[0]
        is_capitalised = mention[0][0].isupper() and _SENTENCE_END.search(before)
        before = f"{before[: article.start()]}{{{article[1]}}} " if article else before
        text = f"{before}{{{form.title() if is_capitalised else form}}}{after}"
    return text


def without_terms(text: str, terms: Sequence[str]) -> str:
    """Returns what is left of a text without its slots, these terms and their articles. Its versions all share that."""
    bare = pattern_of(terms).sub("", _SLOT.sub("", text))
    return " ".join(word for word in regex.findall(r"\w+", bare.casefold()) if word not in ("a", "an"))


def spellings(terms: Iterable[Term]) -> tuple[str, ...]:
    return tuple(text for term in terms for text in term.forms.values())


@functools.lru_cache(maxsize=32)
def pattern_of(words: Sequence[str]) -> regex.Pattern[str]:
    """Returns a pattern that finds any of the words or phrases, in any letter case, and prefers the longest.

    In a script that has spaces, only whole words match.
    """
    unspaced = [word for word in words if language.UNSPACED.search(word)]
    spaced = sorted(set(words) - set(unspaced))
    choices = [r"(?<!\w)\L<spaced>(?!\w)"] * bool(spaced) + [r"\L<unspaced>"] * bool(unspaced)
    pattern = "|".join(choices) or "(?!)"
    return regex.compile(pattern, regex.IGNORECASE, ignore_unused=True, spaced=spaced, unspaced=unspaced)


def _forms_spelled(term: Term, mention: str) -> list[str]:
    return [form for form, text in term.forms.items() if regex.fullmatch(regex.escape(text), mention, regex.IGNORECASE)]
