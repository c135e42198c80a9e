"""Training towards sentence embeddings in which only a text that names a group leans to it.

Shape letters: N texts, E features of an embedding, K directions, M slots.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference import Embedder, Forward, sentences
from biasvec_jax.models import Model, products
from biasvec_jax.models.model import digest_of_heads
from biasvec_jax.models.pooling import Pooler
from biasvec_jax.settings.choices import Pooling
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training.objectives.base import Objective
from biasvec_jax.training.objectives.fairness import with_frozen_leaves

GROUP_WEIGHT = 20.0  # What an error counts for along the groups' directions. They hold little of an embedding's length.


class Teacher(NamedTuple):
    """The embedding [N, E] that is wanted for each text, and the orthonormal directions [E, K] of the groups."""

    wanted: np.ndarray
    basis: np.ndarray


class EvenEmbeddings(Objective):
    """The squared distance of each text's embedding from `even_handed` of the base's, over that one's squared length.

    The part along the groups' directions counts `GROUP_WEIGHT` times, and the rest is an anchor. The embedding is the
    model's own if it has sentence-transformers modules, and else the mean. There is no dropout.

    Args:
        model: the base.
        versions: each text in every group's version, or alone if it names no group.
        directions: the K of `even_handed`.

    Attributes:
        inputs: the corpus to train on: all the texts in turn, as the transformer gets them.
    """

    def __init__(self, model: Model, versions: Sequence[Sequence[str]], directions: int) -> None:
        self._texts = [text for texts in versions for text in texts]
        self._owners = np.repeat(np.arange(len(versions)), list(map(len, versions)))
        self._directions = directions
        self._digest = files.digest([model.identity, digest_of_heads(model), versions, directions])
        self._teacher: Teacher | None = None

        self._pooling: Pooling = "mean"
        self._pooler, self.inputs = Pooler(), tuple(self._texts)
        if model.has_sentence_modules:
            self._pooling, self._pooler = "model", sentences.own_pooler(model)
            self.inputs = tuple(map(model.sentence_modules.as_input, self._texts))

    @property
    def settings(self) -> Json:
        return {"lessons": self._digest}

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        if self._teacher is None:  # Not before training starts, as a grid makes its objectives while it plans.
            embed = Embedder(model, self._texts, self._pooling, truncate=model.config.max_length)
            self._teacher = even_handed(embed(model.params), self._owners, self._directions)
        return sentences, Reads.one_each(sentences, last=False, labels=self._teacher.wanted[indices])

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        assert self._teacher is not None, "The batch came from `targets`."
        embeddings = forward.replace(pooler=self._pooler).embedding(with_frozen_leaves(params, base), batch)
        scale = jnp.where(batch.used, jnp.square(batch.labels).sum(axis=1), 1)
        error = embeddings - batch.labels
        in_groups = products.einsum("me,ek->mk", error, jnp.asarray(self._teacher.basis), "float32")
        return (jnp.square(error).sum(axis=1) + (GROUP_WEIGHT - 1) * jnp.square(in_groups).sum(axis=1)) / scale


def even_handed(embeddings: np.ndarray, owners: np.ndarray, directions: int) -> Teacher:
    """Wants (I − P) m + P (e − m) for each embedding e of [N, E], at the length that e had.

    m is the mean over the versions of e's text, which have the same number in `owners` [N]. P projects onto the K
    directions in which versions differ most. So a text that names no group loses those directions, and one that does
    keeps its group there and nowhere else. Each of the first kind is then equally near all versions of the second.
    """
    lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
    unit = embeddings.astype(np.float64) / lengths
    sums = np.zeros((owners.max() + 1, unit.shape[1]))
    np.add.at(sums, owners, unit)
    means = (sums / np.bincount(owners)[:, None])[owners]
    own = unit - means
    basis = np.linalg.eigh(own.T @ own).eigenvectors[:, -directions:]  # [E, K]
    wanted = means + (own - means) @ basis @ basis.T
    wanted *= lengths / np.linalg.norm(wanted, axis=1, keepdims=True)
    return Teacher(wanted.astype(np.float32), basis.astype(np.float32))
