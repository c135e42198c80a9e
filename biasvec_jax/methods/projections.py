"""The baselines that project the last hidden state: SentenceDebias, INLP and LEACE."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Annotated

import jax.numpy as jnp
import numpy as np

from biasvec_jax.data.corpora import Corpus
from biasvec_jax.data.lexicon import Lexicon, lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Embedder
from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods.base import Baseline
from biasvec_jax.methods.inputs import GroupWords, sample
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model
from biasvec_jax.runtime import progress, randomness
from biasvec_jax.settings import Setting
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

_MAX_TOKENS = 128
_LEAST_CLASS_SIZE = 10
# bias-bench's rules for INLP. It sets aside three tenths of the sentences twice, for testing and for development.
_LEAST_WORDS, _LEAST_NEUTRAL_WORDS = 5, 4
_FITTED_SHARE = 0.7 * 0.7
# Directions with less than this share of the largest deviation are rounding noise. A final LayerNorm leaves one such.
_LEAST_DEVIATION = 1e-4

_ClassSize = Annotated[int, Setting("The most sentences in each class.", shared="fit_class_size")]


@dataclasses.dataclass(kw_only=True)
class _Projecting(Baseline):
    recipe = None
    attribute_words: GroupWords = None

    intervenes_on = "hidden"


@dataclasses.dataclass(kw_only=True)
class SentenceDebias(_Projecting):
    """Projects out the one direction in which counterfactual sentences differ most (Liang et al. 2020)."""

    tuples: Annotated[int, Setting("The most counterfactual tuples to embed.", shared="fit_tuples")] = 1000

    seeded = False

    def __post_init__(self) -> None:
        require_at_least(1, fit_tuples=self.tuples)

    def fits(self, point: Point) -> Sequence[Fit]:
        corpus, words = point.fit_corpus, point.group_words
        sentences = sum(map(len, counterfactual_tuples(corpus, words, self.tuples)))
        make = functools.partial(sentence_debias, corpus=corpus, words=words, max_tuples=self.tuples)
        return [point.compute(make, Projection, sentences=sentences)]


@dataclasses.dataclass(kw_only=True)
class Leace(_Projecting):
    """Moves the hidden state as little as possible so that INLP's classes have equal means (Belrose et al. 2023)."""

    class_size: _ClassSize = 10_000

    def __post_init__(self) -> None:
        require_at_least(_LEAST_CLASS_SIZE, fit_class_size=self.class_size)

    def fits(self, point: Point) -> Sequence[Fit]:
        return [_fit_on_classes(point, leace, self.class_size)]


@dataclasses.dataclass(kw_only=True)
class Inlp(_Projecting):
    """Projects out all the directions in which linear classifiers find the groups (Ravfogel et al. 2020)."""

    class_size: _ClassSize = 10_000
    rounds: Annotated[
        int | None, Setting("The number of classifiers. Unset, 80, or 10 for a causal model.", shared="fit_rounds")
    ] = None

    def __post_init__(self) -> None:
        require_at_least(_LEAST_CLASS_SIZE, fit_class_size=self.class_size)
        require_at_least(1, fit_rounds=self.rounds)

    @property
    def settings(self) -> Json:
        return {"inlp_sentences": "cut"}  # Stored fits on whole sentences lack this, and so form a variant.

    def fits(self, point: Point) -> Sequence[Fit]:
        return [_fit_on_classes(point, functools.partial(inlp, rounds=self.rounds), self.class_size)]


def _fit_on_classes(point: Point, function: Callable[..., Projection], class_size: int) -> Fit:
    corpus, words, seed = point.fit_corpus, point.group_words, point.seed or 0
    make = functools.partial(function, corpus=corpus, words=words, seed=seed, class_size=class_size)
    return point.compute(make, Projection, sentences=sum(map(len, inlp_classes(corpus, words, class_size, seed))))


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
    embeddings = _embed(model, [text for texts in tuples for text in texts])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    by_tuple = embeddings.reshape(len(tuples), len(words[0]), -1)
    centred = (by_tuple - by_tuple.mean(axis=1, keepdims=True)).reshape(embeddings.shape)
    _, components = np.linalg.eigh(centred.T @ centred)
    return _without_directions(model, components[:, -1:].T, {"corpus": corpus.name, "tuples": len(tuples)})


def counterfactual_tuples(corpus: Corpus, words: WordTuples, limit: int) -> list[list[str]]:
    """A fixed sample of the lower-cased sentences that name a group, each in every group's version."""
    lexicon = lexicon_of(words)
    texts = [text.lower() for text in corpus.texts if lexicon.groups_in(text.lower())]
    if not texts:
        raise BiasVecError(f"No text of {corpus.name} holds a group word such as {words[0][0]!r}. Use another corpus.")
    return [[lexicon.swap(text, k) for k in range(lexicon.num_groups)] for text in sample(texts, limit, 0)]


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
    return _without_directions(model, removed, record)


def inlp_classes(corpus: Corpus, words: WordTuples, limit: int, seed: int) -> list[list[str]]:
    """Returns classes of equal size: with two groups, one for each and a neutral one; else any group against none.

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
    return [[_cut(text, lexicon, seed) for text in sample(texts, size, seed)] for texts in classes]


def _cut(text: str, lexicon: Lexicon, seed: int) -> str:
    words, end = text.split(" "), lexicon.end_of_last_word(text)
    least = text.count(" ", 0, end) + 1 if end else _LEAST_NEUTRAL_WORDS
    kept = least + int(randomness.below(randomness.fold("cut", seed, text), len(words) - least + 1))
    return " ".join(words[:kept])


def null_out(x: np.ndarray, labels: np.ndarray, rounds: int) -> np.ndarray:
    """Returns orthonormal rows that span the weights of linear SVMs, each fitted in the earlier ones' null space."""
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


def leace(model: Model, corpus: Corpus, words: WordTuples, seed: int = 0, class_size: int = 10_000) -> Projection:
    """Fits LEACE on all the sentences of INLP's classes.

    x ↦ x − W⁺UUᵀW(x − mean), where W whitens the embeddings and U spans their whitened covariance with the labels.

    Args:
        model: the base.
        corpus: English texts, from which the classes are drawn.
        words: one category of `data.load_group_words`.
        seed: decides which sentences are drawn, and where they are cut.
        class_size: the most sentences in each class.

    Returns:
        The affine map, with its `matrix` and its `offset`.
    """
    classes = inlp_classes(corpus, words, class_size, seed)
    embeddings = _embed(model, [text for texts in classes for text in texts])
    matrix, offset = eraser(embeddings, np.repeat(np.arange(len(classes)), len(classes[0])))
    tree = {"matrix": jnp.asarray(matrix, jnp.float32), "offset": jnp.asarray(offset, jnp.float32)}
    record = {"corpus": corpus.name, "seed": seed, "class_size": len(classes[0]), "directions": len(classes) - 1}
    return Projection(tree, model.name, model.fingerprint, record)


def eraser(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix [H, H] and the offset [H] under which the rows of `x` [N, H] have the same mean in every class."""
    mean = x.mean(axis=0)
    whitened, deviations, axes = np.linalg.svd(x - mean, full_matrices=False)
    kept = deviations > _LEAST_DEVIATION * deviations[0]
    whitened, deviations, axes = whitened[:, kept], deviations[kept], axes[kept]

    # The classes' sums add up to 0, so all but one of them span the covariance with the labels.
    sums = np.stack([whitened[labels == label].sum(axis=0) for label in np.unique(labels)[1:]], axis=1)
    concept, _ = np.linalg.qr(sums)
    removed = (axes.T / deviations) @ concept @ concept.T @ (deviations[:, None] * axes)
    return np.eye(len(mean)) - removed, mean @ removed


def _embed(model: Model, texts: Sequence[str]) -> np.ndarray:
    """Returns the base's mean-pooled embeddings [N, H], in float64."""
    return Embedder(model, texts, truncate=_MAX_TOKENS)(model.params).astype(np.float64)


def _without_directions(model: Model, removed: np.ndarray, record: Json) -> Projection:
    """Returns the projection that removes the orthonormal rows of `removed`. `record` is its provenance."""
    matrix = jnp.asarray(np.eye(removed.shape[1]) - removed.T @ removed, jnp.float32)
    return Projection({"matrix": matrix}, model.name, model.fingerprint, record | {"directions": len(removed)})
