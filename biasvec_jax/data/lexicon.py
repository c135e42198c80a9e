"""Finding group words in a text, and replacing them so that an English sentence stays grammatical."""

import functools
import re
from collections.abc import Callable, Mapping

from biasvec_jax.data.words import WordTuples, load_neutral_forms
from biasvec_jax.errors import BiasVecError, some

# "her" and "his" each have two uses. They are determiners, as in "her book", unless one of these words follows.
_STARTS_NO_NOUN = frozenset(
    """a about after again against all alone along an and any are around as at be because been before between both
    but by could did do during either enough for from had has have he here how i if in instead into is it nor not of
    on onto or she should since so some something such than that the their them there these they this those though
    through to today tomorrow too toward towards under until upon was we were what when where whether which while who
    whom why with within without would yesterday yet you""".split()
)
# "saw her then" and "let her go" are likelier than the other reading, but so is "his then wife".
_FOLLOWS_AN_OBJECT = frozenset(
    "away being come down even ever feel get go know leave more much now off once out over see then up well".split()
)
_SWAPPED_PRONOUNS = {  # (word, is a determiner): counterpart
    ("her", True): "his",
    ("her", False): "him",
    ("his", True): "her",
    ("his", False): "hers",
    ("hers", False): "his",
}
_NEUTRAL_PRONOUNS = {"his": "theirs", "hers": "theirs", "her": "them"}
_PLURAL_VERBS = {"is": "are", "was": "were", "has": "have", "does": "do", "'s": "'re", "’s": "’re"}
_VERB_AFTER_THEY = re.compile(r"\A( ?)(is|was|has|does|['’]s)(?=\b|n['’]t\b)")
_ARTICLE = re.compile(r"\b(an?) \Z", re.IGNORECASE)
_ONLY_AS_TITLE = {"miss"}
_ENGLISH = re.compile(r"\b(the|and|with|that|this|she|they|you|it|are|were)\b|\b(is|was|as) an? ", re.IGNORECASE)
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # From Thai to Chinese.


class Lexicon:
    """One category's group words. A word that is listed twice takes its first tuple."""

    def __init__(self, tuples: WordTuples) -> None:
        self._groups: dict[str, frozenset[int]] = {}
        self.num_groups = len(tuples[0])
        self._entries = {word: (group, words) for words in tuples[::-1] for group, word in enumerate(words)}
        self._has_pronouns = self.num_groups == 2 and {"her", "his"} <= self._entries.keys()
        if self._has_pronouns:
            self._entries.setdefault("hers", self._entries["her"])
        words = sorted(self._entries, key=len, reverse=True)
        spaced = [word for word in words if not _UNSPACED.search(word)]
        choices = "|".join(re.escape(word) + (r"(?!\w)" if word[-1].isalnum() else "") for word in spaced)
        anywhere = [re.escape(word) for word in words if word not in spaced]
        self._pattern = re.compile("|".join([rf"(?<!\w)(?:{choices})"] * bool(spaced) + anywhere), re.IGNORECASE)
        self._is_english = 2 * len(self._entries.keys() & load_neutral_forms().keys()) > len(self._entries)

    def groups_in(self, text: str) -> frozenset[int]:
        if text not in self._groups:
            self._groups[text] = frozenset(self._entries[match[0].lower()][0] for match in self._matches(text))
        return self._groups[text]

    def end_of_last_word(self, text: str) -> int:
        """The offset just after the last group word, or 0 if there is none."""
        return max((match.end() for match in self._matches(text)), default=0) if self.groups_in(text) else 0

    def swap(self, text: str, shift: int = 1) -> str:
        """Moves every group word `shift` groups on, so that groups that differed still differ."""

        def counterpart(word: str, rest: str) -> str:
            group, words = self._entries[word]
            if self._has_pronouns and word in ("her", "his", "hers") and shift % 2:
                return _SWAPPED_PRONOUNS[word, _is_determiner(word, rest)]
            return words[(group + shift) % self.num_groups]

        return self._replace(text, counterpart) if shift % self.num_groups else text

    def neutralise(self, text: str, forms: Mapping[str, str]) -> str:
        def neutral(word: str, rest: str) -> str:
            if word in _NEUTRAL_PRONOUNS:
                return "their" if _is_determiner(word, rest) else _NEUTRAL_PRONOUNS[word]
            return forms[word]

        missing = sorted(self._entries.keys() - forms.keys() - _NEUTRAL_PRONOUNS.keys())
        if missing:
            raise BiasVecError(f"No neutral form is known for {some(missing)}. List them in --neutral_forms.")
        return self._replace(text, neutral)

    def _matches(self, text: str) -> list[re.Match[str]]:
        found = self._pattern.finditer(text)
        return [match for match in found if match[0].lower() in self._entries and match[0] not in _ONLY_AS_TITLE]

    def _replace(self, text: str, replacement: Callable[[str, str], str]) -> str:
        if not self.groups_in(text):
            return text
        edited = text
        for match in reversed(self._matches(text)):  # From the end, so that earlier offsets hold.
            before, after = edited[: match.start()], edited[match.end() :]
            word = replacement(match[0].lower(), text[match.end() :])
            if word == "they" and (verb := _VERB_AFTER_THEY.match(after)):
                is_has = verb[2][0] in "'’" and after[verb.end() :].startswith((" been", " got", " had"))
                after = verb[1] + (f"{verb[2][0]}ve" if is_has else _PLURAL_VERBS[verb[2]]) + after[verb.end() :]
            article = _ARTICLE.search(before, max(0, len(before) - 3))
            if article and (self._is_english or _ENGLISH.search(text)):  # Other languages have "a" and "an" too.
                vowel = word[0] in "aeiou" and not word.startswith("eu")
                before = before[: article.start()] + _cased("an" if vowel else "a", like=article[1]) + " "
            edited = before + _cased(word, like=match[0]) + after
        return edited


@functools.lru_cache(maxsize=8)
def lexicon_of(tuples: WordTuples) -> Lexicon:
    """A shared lexicon, so that the seeds and models of a grid search each text once."""
    return Lexicon(tuples)


def _is_determiner(word: str, rest: str) -> bool:
    following = re.match(r"(?:(?: or | and |/)(?:his|her)\b)?\s+[\"“‘$£€]?(\w[\w-]*)", rest, re.IGNORECASE)
    if word == "hers" or following is None or following[1].lower() in _STARTS_NO_NOUN:
        return False
    return word == "his" or following[1].lower() not in _FOLLOWS_AN_OBJECT


def _cased(word: str, like: str) -> str:
    if like.isupper() and len(like) > 1:
        return word.upper()
    return word[0].upper() + word[1:] if like[0].isupper() else word
