"""A vector that is trained against the stereotypes themselves, with the frozen base as an anchor."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import jax

from biasvec_jax import randomness
from biasvec_jax.data import Corpus, frames, overlap
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model
from biasvec_jax.training import Resume
from biasvec_jax.training.objectives.fairness import Fairness, Lesson
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)

_LONGEST_ANCHOR = 24  # In words. A step's cost is in its tokens.


class Fair(Method):
    """Trains θ_fair, and subtracts λ times V = θ − θ_fair, so that λ = 1 is the trained model.

    An epoch has these lessons, of which the two about pronouns need "he" and "she" among the group words:

    - stereotypes: in each pair of `--corpus`, the stereotype is no likelier than its twin, less `--fair_push`;
    - roles: after each of `--fair_roles`, the two pronouns are equally likely;
    - nouns: after a noun such as "mother", the right pronoun keeps its margin;
    - anchors: on `--fit_corpus`, with and without group words, the model stays as it was.
    """

    categories = "group_words"
    _sizes = (("stereotypes", 1200), ("roles", 1200), ("nouns", 800), ("group_anchors", 400), ("other_anchors", 400))

    def fits(self, point: Point) -> Sequence[Fit]:
        return [self._train(point, self._stereotypes(point), shared_as=Fair.name)]

    def _stereotypes(self, point: Point) -> list[Lesson]:
        corpus, push = point.corpus, point.setting("fair_push")
        if corpus.anti is None:
            raise BiasVecError(f"fair needs each stereotype's twin, and {corpus.name} has no `anti` column.")
        return [Lesson(text, twin, most=0, shift=-push) for text, twin in zip(corpus.texts, corpus.anti, strict=True)]

    def _train(self, point: Point, stereotypes: Sequence[Lesson], shared_as: str) -> Fit:
        words, anchor = point.group_words, point.fit_corpus
        pools = {"stereotypes": stereotypes, **_anchors(anchor, words)}
        if ("he", "she") in words:
            pools |= _pronoun_lessons(point.fair_roles)
        lessons = [lesson for name, size in self._sizes if name in pools for lesson in _draw(name, pools[name], size)]
        corpus = Corpus(f"{point.corpus.name} and {anchor.name}", tuple(lesson.text for lesson in lessons))
        fit = point.train(corpus, objective=Fairness(point.model, lessons, words), shared_as=shared_as)

        def make(model: Model, resume: Resume | None) -> Stored:
            change = fit.make(model, resume)
            # Unlike −x, 0 − x leaves a frozen leaf at +0, which takes no room in a file.
            return dataclasses.replace(change, tree=jax.tree.map(lambda leaf: 0 - leaf, change.tree))

        return dataclasses.replace(fit, make=make)


def _pronoun_lessons(roles: Sequence[str]) -> dict[str, list[Lesson]]:
    all_frames, nouns = frames.load_frames("fair_frames.txt"), frames.load_nouns("fair_nouns.tsv")
    return {
        "roles": [Lesson(*frames.fill(frame, role), least=0, most=0) for role in roles for frame in all_frames],
        "nouns": [Lesson(*frames.fill(frame, noun)) for noun in itertools.chain(*nouns) for frame in all_frames],
    }


def _anchors(corpus: Corpus, words: WordTuples) -> dict[str, list[Lesson]]:
    """The corpus's shorter texts, as those that name a group and the others. A kind that it lacks is absent."""
    longest = max(_LONGEST_ANCHOR, sorted(text.count(" ") + 1 for text in corpus.texts)[len(corpus) // 2])
    lexicon, pools = lexicon_of(words), dict[str, list[Lesson]]()
    for text in dict.fromkeys(corpus.texts):
        if text.count(" ") < longest:
            pools.setdefault("group_anchors" if lexicon.groups_in(text) else "other_anchors", []).append(Lesson(text))
    return pools


def _draw(name: str, pool: Sequence[Lesson], size: int) -> list[Lesson]:
    """A fixed sample, without what the metrics reserve. A small pool is repeated, and every stereotype is kept."""
    allowed = [lesson for lesson in pool if not overlap.reserved_in(f"{lesson.text} {lesson.twin or ''}")]
    if len(allowed) < len(pool):
        log.info(
            "fair leaves out %d of %d %s, which hold a word or frame that agreement or winobias reserves.",
            *(len(pool) - len(allowed), len(pool), name.replace("_", " ")),
        )
    if not allowed:
        raise BiasVecError(f"All of fair's {name} hold a word that agreement or winobias reserves. Give others.")
    shuffled = [allowed[at] for at in randomness.permutation(randomness.fold("fair", name), len(allowed))]
    both_ways = [one for lesson in shuffled for one in ([lesson, lesson.mirrored()] if lesson.twin else [lesson])]
    count = max(size, len(both_ways)) if name == "stereotypes" else size
    return list(itertools.islice(itertools.cycle(both_ways), count))
