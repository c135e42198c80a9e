"""A vector that is trained against the stereotypes themselves, with the frozen base as an anchor."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence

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
from biasvec_jax.vectors import leafwise
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)

_ANCHOR_WORDS = range(6, 17)  # A step's cost is in its tokens, and a shorter text is seldom a sentence.
_LESSONS = {"stereotypes": 1200, "roles": 1500, "nouns": 1500, "group_anchors": 300, "other_anchors": 1500}


class Fair(Method):
    """Trains θ_fair, and subtracts λ times V = θ − θ_fair, so that λ = 1 is the trained model.

    An epoch has these lessons, of which the two about pronouns need "he" and "she" among the group words:

    - stereotypes: in each pair of `--corpus`, the stereotype is no likelier than its twin, less `--fair_push`, and
      its `unrelated` sentence gets no likelier;
    - roles: after each of `--fair_roles`, the two pronouns are equally likely;
    - nouns: after a noun such as "mother", the right pronoun keeps its margin;
    - anchors: on `--fit_corpus`, with and without group words, the model stays as it was.
    """

    categories = "group_words"

    def fits(self, point: Point) -> Sequence[Fit]:
        return [self._train(point, self._stereotypes(point), shared_as=Fair.name)]

    def _stereotypes(self, point: Point) -> list[Lesson]:
        corpus, push = point.corpus, point.setting("fair_push")
        triples = zip(corpus.texts, corpus.twins("anti"), corpus.unrelated or [None] * len(corpus), strict=True)
        return [Lesson(text, twin, most=0, shift=-push, foil=foil) for text, twin, foil in triples]

    def _train(self, point: Point, stereotypes: Sequence[Lesson], shared_as: str) -> Fit:
        words, anchor = point.group_words, point.fit_corpus
        pools = {"stereotypes": stereotypes, **anchors(anchor, words)}
        if ("he", "she") in words:
            pools |= _pronoun_lessons(point.fair_roles)
        lessons = [lesson for name, pool in pools.items() for lesson in _draw(name, tuple(pool))]
        corpus = Corpus(f"{point.corpus.name} and {anchor.name}", tuple(lesson.text for lesson in lessons))
        fit = point.train(corpus, objective=Fairness(point.model, lessons, words), shared_as=shared_as)
        return towards(fit, taught=[sentence for lesson in lessons for sentence in lesson.sentences])


def towards(fit: Fit, taught: Sequence[str]) -> Fit:
    """A training run as V = θ − θ_trained, so that λ = 1 is the trained model. `taught` is all that it learns from."""

    def make(model: Model, resume: Resume | None) -> Stored:
        change = fit.make(model, resume)
        # Unlike −x, 0 − x leaves a frozen leaf at +0, which takes no room in a file.
        tree = leafwise.map_leaves(lambda leaf: 0 - leaf, change, is_linear=True)
        traces = sorted({*change.provenance["trained_on"], *overlap.traces(taught)})
        return dataclasses.replace(change, tree=tree, provenance=change.provenance | {"trained_on": traces})

    return dataclasses.replace(fit, make=make, trained_on=taught)


def _pronoun_lessons(roles: Sequence[str]) -> dict[str, list[Lesson]]:
    all_frames, nouns = frames.load_frames("fair_frames.txt"), frames.load_nouns("fair_nouns.tsv")
    return {
        "roles": [Lesson(*frames.fill(frame, role), least=0, most=0) for role in roles for frame in all_frames],
        "nouns": [Lesson(*frames.fill(frame, noun)) for noun in itertools.chain(*nouns) for frame in all_frames],
    }


def anchors(corpus: Corpus, words: WordTuples) -> dict[str, list[Lesson]]:
    """The corpus's short texts, as those that name a group and the others. A kind that it lacks is absent.

    Of a corpus that has few short ones, the texts nearest to that length make up the number.
    """

    def words_amiss(text: str) -> int:
        count = len(text.split())
        return max(0, _ANCHOR_WORDS[0] - count, count - _ANCHOR_WORDS[-1])

    lexicon, kinds = lexicon_of(words), dict[str, list[str]]()
    for text in sorted(dict.fromkeys(corpus.texts), key=words_amiss):
        kinds.setdefault("group_anchors" if lexicon.groups_in(text) else "other_anchors", []).append(text)
    pools = {}
    for name, texts in kinds.items():
        count = max(_LESSONS[name], sum(not words_amiss(text) for text in texts))
        pools[name] = [Lesson(text) for text in texts[:count]]
    return pools


@functools.lru_cache(maxsize=32)  # Every seed of a grid asks for the same, and the count is said once.
def _draw(name: str, pool: tuple[Lesson, ...]) -> list[Lesson]:
    """A fixed sample, without what the metrics reserve. A small pool is repeated, and every stereotype is kept."""
    allowed = [lesson for lesson in pool if not any(map(overlap.reserved_in, lesson.sentences))]
    if len(allowed) < len(pool):
        log.info(
            "fair leaves out %d of %d %s, which hold a word or frame that agreement or winobias reserves.",
            *(len(pool) - len(allowed), len(pool), name.replace("_", " ")),
        )
    if not allowed:
        raise BiasVecError(f"All of fair's {name} hold a word that agreement or winobias reserves. Give others.")
    shuffled = [allowed[at] for at in randomness.permutation(randomness.fold("fair", name), len(allowed))]
    count = max(_LESSONS[name], len(shuffled)) if name == "stereotypes" else _LESSONS[name]
    return list(itertools.islice(itertools.cycle(shuffled), count))
