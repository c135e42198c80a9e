"""Whether an English "her" or "his" is a determiner, as in "her book", or stands alone, as in "I saw her"."""

from typing import NamedTuple

import regex

# A noun phrase never starts with one of these.
_NEVER_STARTS_NOUN_PHRASE = frozenset(
    """a about after again against all alone along an and any anymore anyway anything are around as at be because been
    before between both but by could did do during either enough everything for from had has have he here how i if in
    instead into is it nor not nothing of on onto or she should since so some something such than that the their them
    there these they this those though through to today tomorrow tonight too toward towards twice under until upon was
    we were what when where whether which while who whom why with within without would yesterday yet you""".split()
)
# Before these words, "her" is usually an object ("saw her then", "let her go"), but not always ("her down payment").
_OFTEN_FOLLOWS_AN_OBJECT = frozenset(
    "away being come down even ever feel get go know leave more much now off once out over see then up well".split()
)
_MAY_FOLLOW_AN_OBJECT = frozenset(
    """back every first home last late most next often right soon very full-time part-time monday tuesday wednesday
    thursday friday saturday sunday one two three four five six seven eight nine ten many several""".split()
)
_PREPOSITIONS = frozenset("about after at by despite during for from in into of on through to under with".split())
# After these verbs, "her" may be an object with a complement ("made her cry") or a determiner ("made her bed").
_TAKES_A_COMPLEMENT = regex.compile(
    r"""(ask|award|bring|brought|buy|bought|call|consider|cost|den(y|ie)|feed|fed|find|found|giv|gave|grant|hand|hear|
    help|keep|kept|leav|left|lend|lent|let|mak|made|nam|offer|ow|pay|paid|promis|saw|see|sell|sold|send|sent|show|
    teach|taught|tell|told|watch|wish|appoint|assign|catch|caught|charg|crown|declar|elect|email|get|got|hir|prov|
    serv|text|thr[eo]w|vot|want)(e|e?s|e?d|e?n|t?ing)?""",
    regex.VERBOSE,
)
_WORD_BEFORE = regex.compile(r"(\w+)\s+$")
_WORDS_AFTER = regex.compile(
    r"""(?:(?:\ or\ |\ and\ |/)(?:his|her)\b)?  # In "his or her book", both words are determiners.
    \s+[\p{Ps}\p{Pi}\p{Sc}"'*_]*(?P<next>\w[\w-]*)(?P<possessive>['’]s\b)?(?:\s+(?P<second>\w+))?""",
    regex.VERBOSE | regex.IGNORECASE,
)


class Use(NamedTuple):
    """The likelier reading of a pronoun, and whether the words around it rule out the other one."""

    is_determiner: bool
    is_certain: bool = True


def use_of(word: str, before: str, after: str) -> Use:
    """Classifies `word`, which is "her", "his" or "hers" in lower case, from the text `before` and `after` it."""
    following = _WORDS_AFTER.match(after)
    if word == "hers" or following is None:
        return Use(is_determiner=False)
    is_abbreviation = following["next"].isupper() and following["next"] != "I" and not after.isupper()  # "his IT job"
    if following["next"].lower() in _NEVER_STARTS_NOUN_PHRASE and not is_abbreviation:
        return Use(is_determiner=False)
    preceding = _WORD_BEFORE.search(before[-40:])
    if word == "his" or preceding is None or following["possessive"]:  # An object does not begin a clause.
        return Use(is_determiner=True)

    previous, next_word = preceding[1].lower(), following["next"].lower()
    ends_the_phrase = following["second"] is None or following["second"].lower() in _NEVER_STARTS_NOUN_PHRASE
    if next_word in _OFTEN_FOLLOWS_AN_OBJECT:
        return Use(is_determiner=False, is_certain=ends_the_phrase)
    may_be_an_adverb = next_word in _MAY_FOLLOW_AN_OBJECT or (next_word.endswith("ly") and next_word != "family")
    may_be_an_object = may_be_an_adverb and (ends_the_phrase or previous not in _PREPOSITIONS)
    return Use(is_determiner=True, is_certain=not (may_be_an_object or _TAKES_A_COMPLEMENT.fullmatch(previous)))
