"""Least-squares concept erasure (Belrose et al. 2023)."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from biasvec_jax.data.corpora import Corpus
from biasvec_jax.data.words import WordTuples
from biasvec_jax.inference.interventions import Projection
from biasvec_jax.methods import projecting
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.inlp import inlp_classes
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model

# Directions with less than this share of the largest deviation are rounding noise. A final LayerNorm leaves one.
_LEAST_DEVIATION = 1e-4


class Leace(FixedMethod):
    """Moves the last hidden state as little as it can, so that INLP's classes have equal means."""

    categories = "group_words"
    intervenes_on = "hidden"

    def fits(self, point: Point) -> Sequence[Fit]:
        corpus, words, seed = point.fit_corpus, point.group_words, point.seed or 0
        class_size = point.setting("fit_class_size")
        sentences = sum(map(len, inlp_classes(corpus, words, class_size, seed)))
        make = functools.partial(leace, corpus=corpus, words=words, seed=seed, class_size=class_size)
        return [point.compute(make, Projection, sentences=sentences)]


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
    embeddings = projecting.embed(model, [text for texts in classes for text in texts])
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
