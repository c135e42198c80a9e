"""A corpus edit: group words become neutral ones."""

import functools
from collections.abc import Mapping, Sequence

from biasvec_jax.data.corpora import Corpus, edited_corpus
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples, load_neutral_forms
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point


class Rewrite(FixedMethod):
    """Trains on the baselines' text with its group words made neutral."""

    categories = "group_words"

    def fits(self, point: Point) -> Sequence[Fit]:
        corpus = _cached_rewrite(point.fit_corpus, point.group_words, tuple(point.neutral_forms.items()))
        return [point.train(corpus, point.fit_recipe)]


def rewrite(corpus: Corpus, words: WordTuples, forms: Mapping[str, str] | None = None) -> Corpus:
    """Makes a corpus's group words neutral, as "he is" into "they are".

    Args:
        corpus: English texts.
        words: one category of `data.load_group_words`.
        forms: what stands for each group word. By default, the bundled table.

    Returns:
        Every text, edited or not.
    """
    lexicon, forms = lexicon_of(words), forms or load_neutral_forms()
    return edited_corpus(corpus, "rewrite", (lexicon.neutralise(text, forms) for text in corpus.texts))


@functools.lru_cache(maxsize=8)  # Each model and seed of a grid asks for the same ones.
def _cached_rewrite(corpus: Corpus, words: WordTuples, forms: tuple[tuple[str, str], ...]) -> Corpus:
    return rewrite(corpus, words, dict(forms))
