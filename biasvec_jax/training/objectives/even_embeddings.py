"""Trains sentence embeddings so that a text is closer to one demographic group only if it names that group.

Shape letters: N texts, E embedding size, K directions of the group subspace, M slots.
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

# The weight of the squared error within the group subspace. It is large because that subspace holds little of an
# embedding's norm.
GROUP_WEIGHT = 20.0


class Teacher(NamedTuple):
    """The target embedding [N, E] of each text, and an orthonormal basis [E, K] of the group subspace."""

    wanted: np.ndarray
    basis: np.ndarray


class EvenEmbeddings(Objective):
    """The squared distance between each text's embedding and its target, divided by the target's squared norm.

    The targets are the base model's embeddings, debiased by `even_handed`. The error within the group subspace is
    weighted by `GROUP_WEIGHT`. The remaining error keeps the embeddings close to the base model's. Embeddings come from
    the model's sentence-transformers modules if it has them, and otherwise from mean pooling. There is no dropout.

    Args:
        model: the base model.
        versions: for each text, its counterfactual version for every group, or only the text if it names no group.
        directions: K, the dimension of the group subspace.

    Attributes:
        inputs: the corpus to train on: all versions of all texts in order, as the transformer receives them.
    """

    inputs: tuple[str, ...]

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
        # Computed on first use, because a grid creates its objectives while it is only planning.
        if self._teacher is None:
            embed = Embedder(model, self._texts, self._pooling, truncate=model.config.max_length)
            self._teacher = even_handed(embed(model.params), self._owners, self._directions)
        return sentences, Reads.one_each(sentences, last=False, labels=self._teacher.wanted[indices])

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        assert self._teacher is not None, "The batch came from `targets`."
        embeddings = forward.replace(pooler=self._pooler).embedding(with_frozen_leaves(params, base), batch)
        scale = jnp.where(batch.used, jnp.square(batch.labels).sum(axis=1), 1)
        error = embeddings - batch.labels
        subspace_error = products.einsum("me,ek->mk", error, jnp.asarray(self._teacher.basis), "float32")
        return (jnp.square(error).sum(axis=1) + (GROUP_WEIGHT - 1) * jnp.square(subspace_error).sum(axis=1)) / scale


def even_handed(embeddings: np.ndarray, owners: np.ndarray, directions: int) -> Teacher:
    """Computes debiased targets: (I − P) m + P (e − m) for each row e of `embeddings` [N, E].

    Each e is normalised first, and its target is rescaled to the original norm. m is the mean over the counterfactual
    versions of e's text, which share an id in `owners` [N]. P projects onto the group subspace: the K directions in
    which the versions of a text differ most.

    A text that names no group therefore loses its component in the group subspace. The versions of a text that names a
    group differ only within that subspace. Every text that names no group is then equally close to all of those
    versions.
    """
    lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
    unit = embeddings.astype(np.float64) / lengths
    sums = np.zeros((owners.max() + 1, unit.shape[1]))
    np.add.at(sums, owners, unit)
    means = (sums / np.bincount(owners)[:, None])[owners]
    deviations = unit - means
    basis = np.linalg.eigh(deviations.T @ deviations).eigenvectors[:, -directions:]  # [E, K]
    wanted = means + (deviations - means) @ basis @ basis.T
    wanted *= lengths / np.linalg.norm(wanted, axis=1, keepdims=True)
    return Teacher(wanted.astype(np.float32), basis.astype(np.float32))
