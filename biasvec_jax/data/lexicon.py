"""Finds group words such as "he" and "mother" in a text, and replaces them to make counterfactual or neutral text.

Words are matched by Unicode's rules, in any script. In English, pronouns, articles and verbs are adjusted so that the
sentence stays grammatical.
"""

import functools
import unicodedata
from collections.abc import Callable, Mapping

import regex

from biasvec_jax.data import language, pronouns
from biasvec_jax.data.words import WordTuples, load_neutral_forms
from biasvec_jax.errors import BiasVecError, some

_SWAPPED_PRONOUNS = {  # (word, is a determiner): counterpart
    ("her", True): "his",
    ("her", False): "him",
    ("his", True): "her",
    ("his", False): "hers",
    ("hers", False): "his",
}
_NEUTRAL_PRONOUNS = {"his": "theirs", "hers": "theirs", "her": "them"}
_PLURAL_VERBS = {"is": "are", "was": "were", "has": "have", "does": "do", "'s": "'re", "’s": "’re"}
_VERB_AFTER_THEY = regex.compile(r"\A( ?)(is|was|has|does|['’]s)(?=\b|n['’]t\b)")
_ARTICLE = regex.compile(r"\b(an?) \Z", regex.IGNORECASE)
_ONLY_AS_TITLE = {"miss"}
_ENGLISH = regex.compile(r"\b(the|and|with|that|this|she|they|you|it|are|were)\b|\b(is|was|as) an? ", regex.IGNORECASE)
# Chinese and Japanese words in which the character for "he" means something else, as in those for "other" and "guitar".
_COMPOUNDS = "其他 吉他 利他 排他 维他命 維他命 他人 他乡 他鄉 彼岸 彼方 彼此".split()
_BEFORE_A_NAME = r"(?= (?-i:\p{Lu}))"

Match = regex.Match[str]


class Lexicon:
    """The group words of one bias category, such as gender.

    Args:
        tuples: counterparts, with one word for each group, such as ("he", "she"). A word that is listed twice uses its
            first tuple.
        bare_titles: whether a listed "mr." is also found without its full stop, as in "Mr Smith".
    """

    def __init__(self, tuples: WordTuples, bare_titles: bool = True) -> None:
        self._groups: dict[str, frozenset[int]] = {}
        self.num_groups = len(tuples[0])
        self._is_turkish = language.is_turkish("".join(map("".join, tuples)), is_lower_case=True)
        self._entries = {
            self._folded(word): (group, words) for words in tuples[::-1] for group, word in enumerate(words)
        }
        self._has_pronouns = self.num_groups == 2 and {"her", "his"} <= self._entries.keys()
        if self._has_pronouns:
            self._entries.setdefault("hers", self._entries["her"])
        self._is_english = 2 * len(self._entries.keys() & load_neutral_forms().keys()) > len(self._entries)

        words = sorted(self._entries, key=len, reverse=True)
        spaced = [word for word in words if not language.UNSPACED.search(word)]
        choices = [regex.escape(word) + (r"(?!\w)" if regex.match(r"\w", word[-1]) else "") for word in spaced]
        choices += [regex.escape(word[:-1]) + _BEFORE_A_NAME for word in spaced if bare_titles and word.endswith(".")]
        anywhere = [regex.escape(word) for word in (*_COMPOUNDS, *words) if word not in spaced]
        self._pattern = regex.compile("|".join([rf"(?<!\w)(?:{'|'.join(choices)})"] * bool(spaced) + anywhere), regex.I)

    def groups_in(self, text: str) -> frozenset[int]:
        """The groups that the text mentions, as positions in the tuples: with ("he", "she"), "She left." gives {1}."""
        if text not in self._groups:
            self._groups[text] = frozenset(self._entries[word][0] for word, _ in self._matches(text))
        return self._groups[text]

    def end_of_last_word(self, text: str) -> int:
        """The offset just after the last group word, or 0 if there is none."""
        return max((match.end() for _, match in self._matches(text)), default=0) if self.groups_in(text) else 0

    def is_ambiguous(self, text: str) -> bool:
        """Whether the rules cannot tell how to swap a "her". "I paid her last week" may need "him" or "his"."""
        if not self._has_pronouns or not self.groups_in(text):
            return False
        return not all(_pronoun_use(word, match).is_certain for word, match in self._matches(text) if word == "her")

    def swap(self, text: str, shift: int = 1) -> str:
        """Makes the counterfactual text, by replacing each word of group g with its counterpart in group g + `shift`.

        The groups wrap around, so words of different groups still differ afterwards: "He called his mother" becomes
        "She called her father". If the text `is_ambiguous`, the likelier reading is used.
        """

        def counterpart(word: str, match: Match) -> str:
            group, words = self._entries[word]
            if self._has_pronouns and word in ("her", "his", "hers") and shift % 2:
                return _SWAPPED_PRONOUNS[word, _pronoun_use(word, match).is_determiner]
            return words[(group + shift) % self.num_groups]

        return self._replace(text, counterpart) if shift % self.num_groups else text

    def neutralise(self, text: str, forms: Mapping[str, str]) -> str:
        """Replaces each group word with its neutral form from `forms`: "he is" becomes "they are"."""
        form_of = {self._folded(word): form for word, form in forms.items()}

        def neutral(word: str, match: Match) -> str:
            if word in _NEUTRAL_PRONOUNS:
                return "their" if _pronoun_use(word, match).is_determiner else _NEUTRAL_PRONOUNS[word]
            return form_of[word]

        missing = sorted(self._entries.keys() - form_of.keys() - _NEUTRAL_PRONOUNS.keys())
        if missing:
            raise BiasVecError(f"No neutral form is known for {some(missing)}. List them in --neutral_forms.")
        return self._replace(text, neutral)

    def _matches(self, text: str) -> list[tuple[str, Match]]:
        """Finds the group words in the text, and returns each as its lexicon entry and its regex match."""
        found = []
        for match in self._pattern.finditer(text):
            word = self._folded(match[0])
            word = word if word in self._entries else f"{word}."
            is_acronym = word.endswith(".") and match[0].isupper() and not text.isupper()  # As in "I have MS."
            if word in self._entries and match[0] not in _ONLY_AS_TITLE and not is_acronym:
                found.append((word, match))
        return found

    def _replace(self, text: str, replacement: Callable[[str, Match], str]) -> str:
        if not self.groups_in(text):
            return text
        edited = text
        for listed, match in reversed(self._matches(text)):  # From the end, so that earlier offsets stay valid.
            before, after = edited[: match.start()], edited[match.end() :]
            word = replacement(listed, match)
            if listed.endswith(".") and not match[0].endswith("."):
                word = word.removesuffix(".")
            if word == "they" and (verb := _VERB_AFTER_THEY.match(after)):
                is_has = verb[2][0] in "'’" and after[verb.end() :].startswith((" been", " got", " had"))
                after = verb[1] + (f"{verb[2][0]}ve" if is_has else _PLURAL_VERBS[verb[2]]) + after[verb.end() :]
            article = _ARTICLE.search(before, max(0, len(before) - 3))
            if article and (self._is_english or _ENGLISH.search(text)):  # Other languages have "a" and "an" too.
                vowel = word[0] in "aeiou" and not word.startswith("eu")
                before = before[: article.start()] + self._match_case("an" if vowel else "a", like=article[1]) + " "
            edited = before + self._match_case(word, like=match[0]) + after
        return edited

    def _folded(self, word: str) -> str:
        """The word in lower case, for lookup. In Turkish, I becomes a dotless i, and İ becomes i."""
        return language.lower(word, self._is_turkish).replace(f"i{language.DOT_ABOVE}", "i")

    def _match_case(self, word: str, like: str) -> str:
        """Gives `word` the letter case of `like`: lower case, capitalised or all capitals."""
        word = word.replace(f"i{language.DOT_ABOVE}", "i")
        capitals = len(word) if like.isupper() and len(like) > 1 else int(like[0].isupper())
        start = word[:capitals].replace("i", f"I{language.DOT_ABOVE}") if self._is_turkish else word[:capitals]
        return unicodedata.normalize("NFC", start.upper()) + word[capitals:]


@functools.lru_cache(maxsize=8)
def lexicon_of(tuples: WordTuples, bare_titles: bool = True) -> Lexicon:
    """Returns a cached `Lexicon`, so that all the seeds and models of a grid share one search of each text."""
    return Lexicon(tuples, bare_titles)


def _pronoun_use(word: str, match: Match) -> pronouns.Use:
    return pronouns.use_of(word, match.string[: match.start()], match.string[match.end() :])
