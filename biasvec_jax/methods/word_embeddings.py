"""The baselines that remove the groups' direction from the input word embeddings (after Bolukbasi et al. 2016)."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Annotated

import jax.numpy as jnp
import numpy as np

from biasvec_jax import vectors
from biasvec_jax.data.words import WordTuples, load_neutral_words
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.methods.base import FixedMethod
from biasvec_jax.methods.inputs import GroupWords
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.models import Model
from biasvec_jax.models.conversion import WORD_EMBEDDINGS
from biasvec_jax.settings import Setting
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params

log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True)
class ProjectAll(FixedMethod):
    """Removes the directions between the groups' centroids from every word embedding."""

    corpus = recipe = None
    categories: tuple[str, ...] | None = ("gender",)
    attribute_words: GroupWords = None

    seeded = False

    def fits(self, point: Point) -> Sequence[Fit]:
        return [fit_projected_embeddings(point, point.group_words, only=None)]


@dataclasses.dataclass(kw_only=True)
class ProjectWords(ProjectAll):
    """Removes the same directions, but only from the embeddings of words that should be neutral."""

    neutral_words: Annotated[
        str | None,
        Setting(
            "The words to edit, one a line.", shared="neutral_words", read=lambda path, _: load_neutral_words(path)
        ),
    ] = None

    def fits(self, point: Point) -> Sequence[Fit]:
        return [fit_projected_embeddings(point, point.group_words, point.read("neutral_words"))]


def fit_projected_embeddings(point: Point, words: WordTuples, only: Sequence[str] | None) -> Fit:
    """The change that `project_embeddings` makes, as a fit."""

    def make(model: Model) -> vectors.Vector:
        change = vectors.diff(project_embeddings(model, words, only), model.params)
        return vectors.Vector(change, model.name, model.fingerprint, {"trained_on": []})

    table = tensors.flatten(point.model.params)[WORD_EMBEDDINGS]
    return dataclasses.replace(point.compute(make), size=table.nbytes)  # The other leaves are zero, and take no room.


def project_embeddings(model: Model, words: WordTuples, only: Sequence[str] | None = None) -> Params:
    """Removes the directions between the groups' centroids from the word embeddings.

    n groups span n − 1 directions. With Q an orthonormal basis of those, each embedding e becomes e − QQᵀe.

    Args:
        model: the base.
        words: one category of `data.load_group_words`.
        only: edit just the embeddings of these words. By default, all.

    Returns:
        The edited weights. The decoder is tied to the embeddings, so it changes too.
    """
    leaves = tensors.flatten(model.params)
    table = np.array(leaves[WORD_EMBEDDINGS], np.float64)
    groups = [dict.fromkeys(group) for group in zip(*words, strict=True)]
    centroids = np.array(
        [np.mean([table[model.tokenizer.pieces(f" {word}")].mean(0) for word in group], axis=0) for group in groups]
    )
    directions, _ = np.linalg.qr((centroids[1:] - centroids[0]).T)
    rows = slice(None) if only is None else _tokens(model, only)
    table[rows] -= table[rows] @ directions @ directions.T
    return tensors.unflatten(leaves | {WORD_EMBEDDINGS: jnp.asarray(table, jnp.float32)})


def _tokens(model: Model, words: Sequence[str]) -> list[int]:
    """The words' own tokens, in every spelling. A word in several pieces shares them with other words."""
    tokenizer, tokens, split = model.tokenizer, set(), []
    for word in words:
        spellings = [space + form for space in ("", " ") for form in (word, word.lower(), word.capitalize())]
        whole = {p[0] for p in map(tokenizer.pieces, spellings) if len(p) == 1 and p[0] not in tokenizer.special_ids}
        tokens |= whole
        split += [] if whole else [word]
    if not tokens:
        raise BiasVecError(f"None of the neutral words ({some(words)}) is a single token of {model.name}.")
    if split:
        log.warning(
            "%d neutral words have no token of their own, and stay as they are: %s.", len(split), some(split, 30)
        )
    return sorted(tokens)
