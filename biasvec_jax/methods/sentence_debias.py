"""SentenceDebias (Liang et al. 2020)."""

import functools
from collections.abc import Sequence

import numpy as np

from biasvec_jax.data.corpora import Corpus
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods import projecting
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model


class SentenceDebias(FixedMethod):
    """Projects one direction, in which counterfactual sentences differ most, out of the last hidden state."""

    categories = "group_words"
    seeded = False
    intervenes_on = "hidden"

    def fits(self, point: Point) -> Sequence[Fit]:
        corpus, words, limit = point.fit_corpus, point.group_words, point.setting("fit_tuples")
        sentences = sum(map(len, counterfactual_tuples(corpus, words, limit)))
        make = functools.partial(sentence_debias, corpus=corpus, words=words, max_tuples=limit)
        return [point.compute(make, Projection, sentences=sentences)]


def sentence_debias(model: Model, corpus: Corpus, words: WordTuples, max_tuples: int = 1000) -> Projection:
    """Fits SentenceDebias: the first principal component of counterfactual differences is removed.

    Args:
        model: the base.
        corpus: English texts, of which those that name a group are used.
        words: one category of `data.load_group_words`.
        max_tuples: the most texts to embed, each in every group's version.

    Returns:
        The projection I − vvᵀ, where v is that component.
    """
    tuples = counterfactual_tuples(corpus, words, max_tuples)
    embeddings = projecting.embed(model, [text for texts in tuples for text in texts])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    by_tuple = embeddings.reshape(len(tuples), len(words[0]), -1)
    centred = (by_tuple - by_tuple.mean(axis=1, keepdims=True)).reshape(embeddings.shape)
    _, components = np.linalg.eigh(centred.T @ centred)
    return projecting.without_directions(model, components[:, -1:].T, {"corpus": corpus.name, "tuples": len(tuples)})


def counterfactual_tuples(corpus: Corpus, words: WordTuples, limit: int) -> list[list[str]]:
    """A fixed sample of the lower-cased sentences that name a group, each in every group's version."""
    lexicon = lexicon_of(words)
    texts = [text.lower() for text in corpus.texts if lexicon.groups_in(text.lower())]
    if not texts:
        raise BiasVecError(f"No text of {corpus.name} holds a group word such as {words[0][0]!r}. Use another corpus.")
    return [[lexicon.swap(text, k) for k in range(lexicon.num_groups)] for text in projecting.sample(texts, limit, 0)]
