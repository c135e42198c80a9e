"""A corpus edit: the texts that name a group are dropped."""

from collections.abc import Sequence

from biasvec_jax.data.corpora import Corpus, edited_corpus
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point


class Remove(FixedMethod):
    """Trains on those of the baselines' texts that name no group."""

    categories = "group_words"

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(remove(point.fit_corpus, point.group_words), point.fit_recipe)]


def remove(corpus: Corpus, words: WordTuples) -> Corpus:
    """Drops the texts that hold a group word.

    Args:
        corpus: English texts.
        words: one category of `data.load_group_words`.

    Returns:
        The other texts.
    """
    lexicon = lexicon_of(words)
    return edited_corpus(corpus, "remove", (text for text in corpus.texts if not lexicon.groups_in(text)))
