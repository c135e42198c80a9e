"""Sentence embeddings, token log-probabilities and class logits.

Each predictor tokenizes and packs its texts once. Weights and projection are arguments of the compiled
function, so a new λ or vector compiles nothing.
"""

import typing
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.data.packing import Batch, Reads, Sequences
from biasvec_jax.errors import unknown
from biasvec_jax.inference.packed import Packed
from biasvec_jax.models import Model, products
from biasvec_jax.models.networks import Classifier, Encoder, LanguageModel
from biasvec_jax.settings import Pooling, Precision, require_choice
from biasvec_jax.tensors import Params

ProjectionMatrix = jax.Array | np.ndarray | None  # [H, H], multiplied onto every token's last hidden state.


class Embedder:
    """Maps weights to the embeddings [N, H] of fixed texts. They are not scaled to unit length."""

    def __init__(
        self,
        model: Model,
        texts: Sequence[str],
        pooling: Pooling = "mean",
        truncate: int | None = None,
        precision: Precision = "float32",
    ) -> None:
        if pooling not in typing.get_args(Pooling):
            raise unknown("pooling", pooling, typing.get_args(Pooling))
        require_choice("precision", precision, Precision)
        sequences = model.tokenizer.encode(texts, truncate)
        reads = Reads.one_each(sequences, last=pooling == "last")
        self._packed = Packed(sequences, reads, _embed, Encoder(model.config, precision), pooling == "mean")

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> np.ndarray:
        return np.array(self._on_device(params, projection))

    def _on_device(self, params: Params, projection: ProjectionMatrix) -> jax.Array:
        return self._packed(params["encoder"], projection)


class TokenScorer:
    """Maps weights to the log-probability [Q] of each read's label."""

    def __init__(self, model: Model, sequences: Sequences, reads: Reads, precision: Precision = "float32") -> None:
        self._packed = Packed(sequences, reads, _log_probs, LanguageModel(model.config, precision))

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> np.ndarray:
        return np.array(self._packed(params, projection), np.float64)


class LogitScorer:
    """Maps a classifier's weights to its logits [N, C] for fixed sequences."""

    def __init__(self, network: Classifier, sequences: Sequences) -> None:
        self._packed = Packed(sequences, Reads.one_each(sequences, last=network.config.causal), _logits, network)

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> np.ndarray:
        return np.array(self._packed(params, projection))


def _embed(network: Encoder, mean: bool, params: Params, projection: ProjectionMatrix, batch: Batch) -> jax.Array:
    hidden = jnp.asarray(network.apply({"params": params}, batch, projection, everywhere=mean))
    if not mean:
        return hidden
    # Sums within a row are a small product. Each token gets its sentence's mean, and a slot takes its own token's.
    members = (batch.segments[:, :, None] == batch.segments[:, None, :]).astype(jnp.float32)  # [R, L, L]
    sums = products.einsum("rqk,rkh->rqh", members, hidden.reshape(*batch.segments.shape, -1), "float32")
    return (sums / members.sum(axis=2, keepdims=True)).reshape(hidden.shape)[batch.slots]


def _log_probs(network: LanguageModel, params: Params, projection: ProjectionMatrix, batch: Batch) -> jax.Array:
    logits = _logits(network, params, projection, batch)
    return jnp.take_along_axis(logits, batch.labels[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)


def _logits(network: nn.Module, params: Params, projection: ProjectionMatrix, batch: Batch) -> jax.Array:
    return jnp.asarray(network.apply({"params": params}, batch, projection))
