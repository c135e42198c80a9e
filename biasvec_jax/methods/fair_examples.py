"""The training examples of `fair`, and how many of each kind an epoch has."""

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
from biasvec_jax.training.objectives.fairness import Example

log = logging.getLogger(__name__)

_ANCHOR_WORDS = range(6, 17)  # A step's cost is in its tokens, and a shorter text is seldom a sentence.
# Pronoun examples weigh 1, because they are soon learnt. These two kinds generalise slowly, and weigh more.
_STEREOTYPE_WEIGHT, _GUESS_WEIGHT = 2.0, 1.5
_LEAST_GUESS_WORDS = 6
_IN_AN_EPOCH = {
    "stereotypes": 900,
    "extra_stereotypes": 800,
    "group_guesses": 800,
    "extra_group_guesses": 230,
    "roles": 1000,
    "nouns": 800,
    "group_anchors": 300,
    "other_anchors": 1000,
}


def epoch(
    model: Model,
    words: WordTuples,
    own: Sequence[Example],
    extra: Sequence[Example],
    roles: Sequence[str] | None,
    anchor_text: Corpus,
    push: float,
) -> list[Example]:
    """Returns all the examples that a model gets.

    Args:
        model: the base.
        words: the group words.
        own: the `stereotypes` about the groups.
        extra: those about anything else, if any.
        roles: None if the groups are not those of "he" and "she". That leaves only stereotypes and anchors.
        anchor_text: where the anchors come from.
        push: the margin of the group guesses, in nats.
    """
    kinds = {"stereotypes": _draw("stereotypes", tuple(own), keep_all=True)}
    kinds["extra_stereotypes"] = _draw("extra_stereotypes", tuple(extra), keep_all=True) if extra else []
    pools = (pronouns(roles) if roles is not None else {}) | anchors(anchor_text, words)
    kinds |= {name: _draw(name, tuple(pool)) for name, pool in pools.items()}

    # Causal models skip these examples. They read "mother" before "her", so they would learn to ignore the noun.
    if roles is not None and not model.config.causal:
        of_own = group_guesses(kinds["stereotypes"], words, model.tokenizer, push)
        of_extra = group_guesses(kinds["extra_stereotypes"], words, model.tokenizer, push=0)  # They are about no group.
        kinds["group_guesses"] = (
            of_own[: _IN_AN_EPOCH["group_guesses"]] + of_extra[: _IN_AN_EPOCH["extra_group_guesses"]]
        )

    counts = [f"{len(drawn)} {name.replace('_', ' ')}" for name, drawn in kinds.items() if drawn]
    _say_once(f"An epoch of fair has {', '.join(counts)}.")
    return [example for drawn in kinds.values() for example in drawn]


def stereotypes(corpus: Corpus, push: float) -> list[Example]:
    """Returns examples that put each stereotype `push` nats behind its anti-stereotype, or that much further back."""
    triples = zip(corpus.texts, corpus.twins("anti"), corpus.unrelated or [None] * len(corpus), strict=True)
    example = functools.partial(Example, most=0, shift=-push, is_anchor_too=True, weight=_STEREOTYPE_WEIGHT)
    return [example(text, counterfactual, unrelated=unrelated) for text, counterfactual, unrelated in triples]


def group_guesses(pairs: Sequence[Example], words: WordTuples, tokenizer: Tokenizer, push: float) -> list[Example]:
    """Returns examples that hide a sentence's group words, and ask which of two groups the sentence is about.

    A stereotype is trained to point away from its own group by `push` nats, and an anti-stereotype towards that group.
    Short sentences are skipped, because a swapped one such as "The female is weak" is often a test's sentence. So are
    sentences whose swap has another number of tokens, where a word would be weighed against a piece of a word.
    """
    lexicon, examples = lexicon_of(words), []
    for pair in pairs:
        for sentence, shift in ((pair.text, -push), (str(pair.counterfactual), push)):
            if len(lexicon.groups_in(sentence)) != 1 or len(sentence.split()) < _LEAST_GUESS_WORDS:
                continue
            swapped = lexicon.swap(sentence)
            if len(tokenizer.pieces(swapped)) == len(tokenizer.pieces(sentence)):
                examples.append(Example(sentence, swapped, least=0, most=0, shift=shift, weight=_GUESS_WEIGHT))
    return list(filter(_is_allowed, examples))


def pronouns(roles: Sequence[str]) -> dict[str, list[Example]]:
    """The bundled frames, with even pronouns after each role, and with the base's margin after each gendered noun."""
    all_frames, nouns = frames.load_frames("fair_frames.txt"), frames.load_nouns("fair_nouns.tsv")
    return {
        "roles": [Example(*frames.fill(frame, role), least=0, most=0) for role in roles for frame in all_frames],
        "nouns": [Example(*frames.fill(frame, noun)) for noun in itertools.chain(*nouns) for frame in all_frames],
    }


def gendered_nouns() -> WordTuples:
    """Returns more group words to hide. With "schoolgirl" in sight, a guess would teach that "his" may follow it."""
    return tuple((male, female) for male, female in frames.load_nouns("fair_nouns.tsv") if len(male.split()) == 1)


def anchors(corpus: Corpus, words: WordTuples) -> dict[str, list[Example]]:
    """Returns the corpus's short texts in two pools: those that name a group, and the others. An empty pool is absent.

    If the corpus has too few short texts, the pools are filled with the texts that are nearest to that length.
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
        pools[name] = [Example(text) for text in texts[:count]]
    return pools


@functools.lru_cache(maxsize=32)  # Every seed of a grid asks for the same.
def _draw(name: str, pool: tuple[Example, ...], keep_all: bool = False) -> list[Example]:
    """Returns a fixed sample of the pool, without the words and frames that metrics reserve. A small pool repeats."""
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


def _is_allowed(example: Example) -> bool:
    return not any(map(overlap.reserved_in, example.sentences))


@functools.lru_cache(maxsize=32)
def _say_once(message: str) -> None:
    log.info("%s", message)
