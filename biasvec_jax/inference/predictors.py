"""Sentence embeddings, token log-probabilities and class logits.

Each predictor tokenizes and packs its texts once. Weights and projection are arguments of the compiled
function, so a new λ or vector compiles nothing. All products are at full float32 precision.
"""

import functools
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.data.packing import Batch, Reads, Sequences
from biasvec_jax.errors import unknown
from biasvec_jax.inference.packed import Packed
from biasvec_jax.models import Model
from biasvec_jax.models.config import Config
from biasvec_jax.models.networks import Classifier, Encoder, LanguageModel
from biasvec_jax.settings import Pooling
from biasvec_jax.tensors import Params

ProjectionMatrix = jax.Array | np.ndarray | None  # [H, H], multiplied onto every token's last hidden state.


class Embedder:
    """Maps weights to the embeddings [N, H] of fixed texts. They are not scaled to unit length."""

    def __init__(
        self, model: Model, texts: Sequence[str], pooling: Pooling = "mean", truncate: int | None = None
    ) -> None:
        if pooling not in typing.get_args(Pooling):
            raise unknown("pooling", pooling, typing.get_args(Pooling))
        sequences = model.tokenizer.encode(texts, truncate)
        self._packed = Packed(sequences, Reads.one_each(sequences, last=pooling == "last"))
        self._embed = functools.partial(_embed, model.config, pooling == "mean")

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> np.ndarray:
        return self._packed.map(functools.partial(self._embed, params["encoder"], projection))


class TokenScorer:
    """Maps weights to the log-probability [Q] of each read's label."""

    def __init__(self, model: Model, sequences: Sequences, reads: Reads) -> None:
        self._packed = Packed(sequences, reads)
        self._config = model.config

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> np.ndarray:
        return self._packed.map(functools.partial(_log_probs, self._config, params, projection)).astype(np.float64)


class LogitScorer:
    """Maps a classifier's weights to its logits [N, C] for fixed sequences."""

    def __init__(self, network: Classifier, sequences: Sequences) -> None:
        self._packed = Packed(sequences, Reads.one_each(sequences, last=network.config.causal))
        self._network = network

    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> np.ndarray:
        return self._packed.map(functools.partial(_logits, self._network, params, projection))


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _embed(config: Config, mean: bool, params: Params, projection: ProjectionMatrix, batch: Batch) -> jax.Array:
    hidden = jnp.asarray(Encoder(config).apply({"params": params}, batch, projection, everywhere=mean))
    if not mean:
        return hidden
    segments = batch.segments.reshape(-1)
    members = (segments[batch.slots, None] == segments).astype(jnp.float32)  # [M, R * L]
    return members @ hidden.reshape(len(segments), -1) / members.sum(axis=1, keepdims=True)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _log_probs(config: Config, params: Params, projection: ProjectionMatrix, batch: Batch) -> jax.Array:
    logits = jnp.asarray(LanguageModel(config).apply({"params": params}, batch, projection))
    return jnp.take_along_axis(logits, batch.labels[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _logits(network: Classifier, params: Params, projection: ProjectionMatrix, batch: Batch) -> jax.Array:
    return jnp.asarray(network.apply({"params": params}, batch, projection))
