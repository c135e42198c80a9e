"""Counterfactual data augmentation (Zmigrod et al. 2019)."""

import functools
import logging
from collections.abc import Sequence

from biasvec_jax.data.corpora import Corpus, edited_corpus
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.runtime import randomness

log = logging.getLogger(__name__)


class Cda(FixedMethod):
    """Trains on the texts that name a group, and on their copies about another group."""

    categories = "group_words"

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(_cached_cda(point.fit_corpus, point.group_words, point.seed), point.fit_recipe)]


def cda(corpus: Corpus, words: WordTuples, seed: int = 0) -> Corpus:
    """Augments a corpus with counterfactual copies.

    Args:
        corpus: English texts.
        words: one category of `data.load_group_words`.
        seed: decides which group is swapped in, where there are more than two.

    Returns:
        Each text that names a group, followed by its copy about another. The other texts are left out.
    """
    lexicon = lexicon_of(words)
    texts = []
    for number, text in enumerate(corpus.texts):
        if lexicon.groups_in(text):
            shift = 1 + int(randomness.below(randomness.fold("cda", seed, number), lexicon.num_groups - 1))
            texts += [text, lexicon.swap(text, shift)]
    if ambiguous := list(filter(lexicon.is_ambiguous, corpus.texts)):
        log.warning(
            'In %d of the %d texts that cda swaps, "her" may stand for "him" or for "his", as in %.80r. Each gets its '
            "likelier reading.",
            *(len(ambiguous), len(texts) // 2, ambiguous[0]),
        )
    return edited_corpus(corpus, "cda", texts)


_cached_cda = functools.lru_cache(maxsize=64)(cda)  # Each model of a grid asks for the same ones.
