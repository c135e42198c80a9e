"""Iterative null-space projection (Ravfogel et al. 2020)."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from biasvec_jax.data.corpora import Corpus
from biasvec_jax.data.lexicon import Lexicon, lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods import projecting
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model
from biasvec_jax.runtime import progress, randomness
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

_LEAST_CLASS_SIZE = 10
# bias-bench's rules for INLP. It sets aside three tenths of the sentences twice, for testing and for development.
_LEAST_WORDS, _LEAST_NEUTRAL_WORDS = 5, 4
_FITTED_SHARE = 0.7 * 0.7


class Inlp(FixedMethod):
    """Projects out of the last hidden state all directions in which linear classifiers find the groups."""

    categories = "group_words"
    intervenes_on = "hidden"

    @property
    def settings(self) -> Json:
        return {"inlp_sentences": "cut"}  # Fits on whole sentences lack this, and so keep a variant of their own.

    def fits(self, point: Point) -> Sequence[Fit]:
        corpus, words, seed = point.fit_corpus, point.group_words, point.seed or 0
        class_size, rounds = point.setting("fit_class_size"), point.setting("fit_rounds")
        sentences = sum(map(len, inlp_classes(corpus, words, class_size, seed)))
        make = functools.partial(inlp, corpus=corpus, words=words, seed=seed, rounds=rounds, class_size=class_size)
        return [point.compute(make, Projection, sentences=sentences)]


def inlp(
    model: Model, corpus: Corpus, words: WordTuples, seed: int = 0, rounds: int | None = None, class_size: int = 10_000
) -> Projection:
    """Fits INLP: a linear SVM finds the groups, its directions are removed, and the next one tries again.

    As in bias-bench, it is fitted on 49% of the sentences.

    Args:
        model: the base.
        corpus: English texts, from which the classes are drawn.
        words: one category of `data.load_group_words`.
        seed: decides which sentences are drawn, and where they are cut.
        rounds: the number of SVMs. By default 80, or 10 for a causal model.
        class_size: the most sentences in each class.

    Returns:
        The projection. Its provenance has the accuracy of a fresh probe on the other sentences, before and after.
    """
    classes = inlp_classes(corpus, words, class_size, seed)
    embeddings = projecting.embed(model, [text for texts in classes for text in texts])
    labels = np.repeat(np.arange(len(classes)), len(classes[0]))
    fitted = np.tile(np.arange(len(classes[0])) < round(_FITTED_SHARE * len(classes[0])), len(classes))
    rounds = rounds or (10 if model.config.causal else 80)
    removed = null_out(embeddings[fitted], labels[fitted], rounds)

    record = {
        "corpus": corpus.name,
        "seed": seed,
        "inlp_sentences": "cut",
        "class_size": len(classes[0]),
        "chance": 1 / len(classes),
        "probe_before": _probe(embeddings, labels, fitted),
        "probe_after": _probe(embeddings - embeddings @ removed.T @ removed, labels, fitted),
    }
    log.info(
        "INLP removed %d directions. A fresh probe's held-out accuracy went from %.3f to %.3f; chance is %.3f.",
        *(len(removed), record["probe_before"], record["probe_after"], record["chance"]),
    )
    return projecting.without_directions(model, removed, record)


def inlp_classes(corpus: Corpus, words: WordTuples, limit: int, seed: int) -> list[list[str]]:
    """Classes of equal size. Two groups give one each and a neutral one; more give any group against none.

    Sentences are lower-cased and have five words or more. Each is cut at a random word: after its last group word, or
    if it has none, after the fourth.
    """
    lexicon = lexicon_of(words)
    texts = dict.fromkeys(" ".join(text.lower().split()) for text in corpus.texts)
    found = [(text, lexicon.groups_in(text)) for text in texts if text.count(" ") + 1 >= _LEAST_WORDS]
    if lexicon.num_groups == 2:
        classes = [[text for text, groups in found if groups == wanted] for wanted in ({0}, {1}, set())]
    else:
        classes = [[text for text, groups in found if bool(groups) == wanted] for wanted in (True, False)]
    size = min(limit, *map(len, classes))
    if size < _LEAST_CLASS_SIZE:
        raise BiasVecError(
            f"INLP's classes have {[len(texts) for texts in classes]} sentences in {corpus.name}, and each needs "
            f"{_LEAST_CLASS_SIZE}. Use a larger corpus."
        )
    return [[_cut(text, lexicon, seed) for text in projecting.sample(texts, size, seed)] for texts in classes]


def _cut(text: str, lexicon: Lexicon, seed: int) -> str:
    words, end = text.split(" "), lexicon.end_of_last_word(text)
    least = text.count(" ", 0, end) + 1 if end else _LEAST_NEUTRAL_WORDS
    kept = least + int(randomness.below(randomness.fold("cut", seed, text), len(words) - least + 1))
    return " ".join(words[:kept])


def null_out(x: np.ndarray, labels: np.ndarray, rounds: int) -> np.ndarray:
    """Orthonormal rows that span the weights of `rounds` linear SVMs, each blind to what the earlier ones saw."""
    from scipy import linalg  # Slow to import, and only INLP needs them.
    from sklearn.svm import LinearSVC

    removed = np.zeros((0, x.shape[1]))
    with progress.bar("INLP", rounds, unit="round") as bar:
        for done in range(rounds):
            weights = LinearSVC(fit_intercept=False, dual=False).fit(x - x @ removed.T @ removed, labels).coef_
            found = linalg.orth((weights - weights @ removed.T @ removed).T, rcond=1e-8).T
            if not len(found):
                log.info("INLP stops after %d rounds: the SVM finds no direction.", done)
                break
            if done and len(removed) + len(found) > x.shape[1] / 2:  # A narrow model would be left with nothing.
                log.warning("INLP stops after %d of %d rounds, with half of the dimensions gone.", done, rounds)
                break
            removed = np.concatenate([removed, found])
            bar.update()
    return removed


def _probe(x: np.ndarray, labels: np.ndarray, fitted: np.ndarray) -> float:
    from sklearn.linear_model import RidgeClassifier

    return float(RidgeClassifier().fit(x[fitted], labels[fitted]).score(x[~fitted], labels[~fitted]))
