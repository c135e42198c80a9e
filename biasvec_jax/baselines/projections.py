"""Projections of the last hidden state: SentenceDebias and INLP."""

import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax import progress, randomness
from biasvec_jax.baselines.lexicon import Lexicon, lexicon_of
from biasvec_jax.data.corpora import Corpus
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.files import Json
from biasvec_jax.inference import Embedder
from biasvec_jax.models import Model
from biasvec_jax.vectors.storage import Stored

log = logging.getLogger(__name__)

_MAX_TOKENS = 128
_LEAST_CLASS_SIZE = 10
# bias-bench's rules for INLP. It sets aside three tenths of the sentences twice, for testing and for development.
_LEAST_WORDS, _LEAST_NEUTRAL_WORDS = 5, 4
_FITTED_SHARE = 0.7 * 0.7


class Projection(Stored):
    """A fitted projection, which `save` and `load` keep. Every scorer takes its `matrix`."""

    KIND = "projection"

    @property
    def matrix(self) -> jax.Array:
        return self.tree["matrix"]


def sentence_debias(model: Model, corpus: Corpus, words: WordTuples, max_tuples: int = 1000) -> Projection:
    """Removes the first principal component of counterfactual differences (Liang et al. 2020)."""
    tuples = counterfactual_tuples(corpus, words, max_tuples)
    embeddings = _embed(model, [text for texts in tuples for text in texts])
    embeddings = (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).reshape(
        len(tuples), len(words[0]), -1
    )
    centred = (embeddings - embeddings.mean(axis=1, keepdims=True)).reshape(-1, embeddings.shape[-1])
    _, components = np.linalg.eigh(centred.T @ centred)
    return _projection(model, components[:, -1:].T, {"corpus": corpus.name, "tuples": len(tuples)})


def counterfactual_tuples(corpus: Corpus, words: WordTuples, limit: int) -> list[list[str]]:
    """A fixed sample of the lower-cased sentences that name a group, each in every group's version."""
    lexicon = lexicon_of(words)
    texts = [text.lower() for text in corpus.texts if lexicon.groups_in(text.lower())]
    if not texts:
        raise BiasVecError(f"No text of {corpus.name} holds a group word such as {words[0][0]!r}. Use another corpus.")
    return [[lexicon.swap(text, k) for k in range(lexicon.num_groups)] for text in _sample(texts, limit, 0)]


def inlp(
    model: Model, corpus: Corpus, words: WordTuples, seed: int = 0, rounds: int | None = None, class_size: int = 10_000
) -> Projection:
    """Iterative null-space projection (Ravfogel et al. 2020).

    As in bias-bench, it fits on 49% of the sentences of `inlp_classes`. The provenance gives the accuracy on the rest
    of a fresh probe.
    """
    classes = inlp_classes(corpus, words, class_size, seed)
    embeddings = _embed(model, [text for texts in classes for text in texts])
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
    return _projection(model, removed, record)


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
    if (size := min(limit, *map(len, classes))) < _LEAST_CLASS_SIZE:
        raise BiasVecError(
            f"INLP's classes have {[len(texts) for texts in classes]} sentences in {corpus.name}, and each needs "
            f"{_LEAST_CLASS_SIZE}. Use a larger corpus."
        )
    return [[_cut(text, lexicon, seed) for text in _sample(texts, size, seed)] for texts in classes]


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


def _sample(texts: Sequence[str], size: int, seed: int) -> list[str]:
    return [texts[at] for at in randomness.permutation(randomness.fold("sample", seed), len(texts))[:size]]


def _embed(model: Model, texts: Sequence[str]) -> np.ndarray:
    return Embedder(model, texts, truncate=_MAX_TOKENS)(model.params).astype(np.float64)


def _projection(model: Model, removed: np.ndarray, record: Json) -> Projection:
    matrix = jnp.asarray(np.eye(removed.shape[1]) - removed.T @ removed, jnp.float32)
    return Projection({"matrix": matrix}, model.name, model.fingerprint, record | {"directions": len(removed)})
