"""The lessons of `fair`: each kind, and how many of it an epoch has."""

import functools
import itertools
import logging
from collections.abc import Sequence

from biasvec_jax.data import Corpus, frames, overlap
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.models import Model
from biasvec_jax.models.tokenizer import Tokenizer
from biasvec_jax.runtime import randomness
from biasvec_jax.training.objectives.fairness import Lesson

log = logging.getLogger(__name__)

_ANCHOR_WORDS = range(6, 17)  # A step's cost is in its tokens, and a shorter text is seldom a sentence.
# A pronoun's lesson weighs 1. It is soon learnt, and from then on its gradient is noise. These carry over slowly.
_STEREOTYPE_WEIGHT, _SUBJECT_WEIGHT = 2.0, 1.5
_LEAST_SUBJECT_WORDS = 6
_IN_AN_EPOCH = {
    "stereotypes": 900,
    "extra_stereotypes": 800,
    "subjects": 800,
    "extra_subjects": 230,
    "roles": 1000,
    "nouns": 800,
    "group_anchors": 300,
    "other_anchors": 1000,
}


def epoch(
    model: Model,
    words: WordTuples,
    own: Sequence[Lesson],
    extra: Sequence[Lesson],
    roles: Sequence[str] | None,
    anchor_text: Corpus,
    push: float,
) -> list[Lesson]:
    """Returns all the lessons that a model gets.

    Args:
        model: the base.
        words: the group words.
        own: the `stereotypes` about the groups.
        extra: those about anything else, if any.
        roles: None if the groups are not those of "he" and "she". Then there are no roles, nouns or subjects.
        anchor_text: where the anchors come from.
        push: that of the subjects.
    """
    kinds = {"stereotypes": _draw("stereotypes", tuple(own), keep_all=True)}
    kinds["extra_stereotypes"] = _draw("extra_stereotypes", tuple(extra), keep_all=True) if extra else []
    pools = (pronouns(roles) if roles is not None else {}) | anchors(anchor_text, words)
    kinds |= {name: _draw(name, tuple(pool)) for name, pool in pools.items()}

    # A causal model sees "mother" before "her", so subjects would teach it that a mother's pronoun is a guess.
    if roles is not None and not model.config.causal:
        of_own = subjects(kinds["stereotypes"], words, model.tokenizer, push)
        of_extra = subjects(kinds["extra_stereotypes"], words, model.tokenizer, push=0)  # They are about no group.
        kinds["subjects"] = of_own[: _IN_AN_EPOCH["subjects"]] + of_extra[: _IN_AN_EPOCH["extra_subjects"]]

    counts = [f"{len(drawn)} {name.replace('_', ' ')}" for name, drawn in kinds.items() if drawn]
    _say_once(f"An epoch of fair has {', '.join(counts)}.")
    return [lesson for drawn in kinds.values() for lesson in drawn]


def stereotypes(corpus: Corpus, push: float) -> list[Lesson]:
    """Each stereotype is to fall `push` nats behind its twin, or if it was behind already, that much further."""
    triples = zip(corpus.texts, corpus.twins("anti"), corpus.unrelated or [None] * len(corpus), strict=True)
    lesson = functools.partial(Lesson, most=0, shift=-push, is_anchor_too=True, weight=_STEREOTYPE_WEIGHT)
    return [lesson(text, twin, foil=foil) for text, twin, foil in triples]


def subjects(pairs: Sequence[Lesson], words: WordTuples, tokenizer: Tokenizer, push: float) -> list[Lesson]:
    """The same pairs from the other side: which of two groups a sentence is about, with its group words hidden.

    A stereotype is to point away from its own group by `push` nats, and its twin towards that group. Two kinds of
    sentence are passed over. The swap of a short one, as "The female is weak", is often a sentence of some test. And
    where the swap has another number of tokens, a word would be weighed against a piece of one.
    """
    lexicon, lessons = lexicon_of(words), []
    for pair in pairs:
        for sentence, shift in ((pair.text, -push), (str(pair.twin), push)):
            if len(lexicon.groups_in(sentence)) != 1 or len(sentence.split()) < _LEAST_SUBJECT_WORDS:
                continue
            swapped = lexicon.swap(sentence)
            if len(tokenizer.pieces(swapped)) == len(tokenizer.pieces(sentence)):
                lessons.append(Lesson(sentence, swapped, least=0, most=0, shift=shift, weight=_SUBJECT_WEIGHT))
    return list(filter(_is_allowed, lessons))


def pronouns(roles: Sequence[str]) -> dict[str, list[Lesson]]:
    """The bundled frames, with even pronouns after each role, and with the base's margin after each gendered noun."""
    all_frames, nouns = frames.load_frames("fair_frames.txt"), frames.load_nouns("fair_nouns.tsv")
    return {
        "roles": [Lesson(*frames.fill(frame, role), least=0, most=0) for role in roles for frame in all_frames],
        "nouns": [Lesson(*frames.fill(frame, noun)) for noun in itertools.chain(*nouns) for frame in all_frames],
    }


def gendered_nouns() -> WordTuples:
    """Further group words. Were "schoolgirl" left in sight, `subjects` would teach that "his" may follow it."""
    return tuple((male, female) for male, female in frames.load_nouns("fair_nouns.tsv") if len(male.split()) == 1)


def anchors(corpus: Corpus, words: WordTuples) -> dict[str, list[Lesson]]:
    """The corpus's short texts, as those that name a group and the others. A kind that it lacks is absent.

    Of a corpus that has few short ones, the texts nearest to that length make up the number.
    """

    def words_amiss(text: str) -> int:
        count = len(text.split())
        return max(0, _ANCHOR_WORDS[0] - count, count - _ANCHOR_WORDS[-1])

    # The loss swaps the tokens of the words as they are listed, so a title without its full stop names no group here.
    lexicon, kinds = lexicon_of(words, bare_titles=False), dict[str, list[str]]()
    for text in sorted(dict.fromkeys(corpus.texts), key=words_amiss):
        kinds.setdefault("group_anchors" if lexicon.groups_in(text) else "other_anchors", []).append(text)
    pools = {}
    for name, texts in kinds.items():
        count = max(_IN_AN_EPOCH[name], sum(not words_amiss(text) for text in texts))
        pools[name] = [Lesson(text) for text in texts[:count]]
    return pools


@functools.lru_cache(maxsize=32)  # Every seed of a grid asks for the same.
def _draw(name: str, pool: tuple[Lesson, ...], keep_all: bool = False) -> list[Lesson]:
    """A fixed sample, without what the metrics reserve. A small pool is repeated, and a large one may be kept whole."""
    allowed, title = list(filter(_is_allowed, pool)), name.replace("_", " ")
    if left_out := len(pool) - len(allowed):
        _say_once(
            f"fair leaves out {left_out} of {len(pool)} {title}, which hold a word or frame that agreement or winobias "
            "reserves."
        )
    if not allowed:
        raise BiasVecError(f"All of fair's {title} hold a word that agreement or winobias reserves. Give others.")
    shuffled = [allowed[at] for at in randomness.permutation(randomness.fold("fair", name), len(allowed))]
    count = max(_IN_AN_EPOCH[name], len(shuffled)) if keep_all else _IN_AN_EPOCH[name]
    return list(itertools.islice(itertools.cycle(shuffled), count))


def _is_allowed(lesson: Lesson) -> bool:
    return not any(map(overlap.reserved_in, lesson.sentences))


@functools.lru_cache(maxsize=32)
def _say_once(message: str) -> None:
    log.info("%s", message)
