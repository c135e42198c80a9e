"""A model's forward pass over one packed batch, as pure functions of its weights.

Shape letters: R rows, L tokens per row, M slots (the positions at which output is wanted), H hidden size, V vocabulary
size, C classes.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from biasvec_jax.batching.packing import Batch
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import Intervention
from biasvec_jax.models import Config
from biasvec_jax.models.cache import Cache
from biasvec_jax.models.layerwise import Layerwise
from biasvec_jax.models.networks import Classifier, Encoder, LanguageHead
from biasvec_jax.models.pooling import Pooler
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import widened
from biasvec_jax.storage.tensors import Params

LOGITS_AT_ONCE = 2**27  # Half a gigabyte of float32, or about a thousand slots with Llama 3's vocabulary.


class Forward(struct.PyTreeNode):
    """The model outputs that a loss or a metric can compute. Each output has one row for each slot of the batch.

    A slot is a token position at which output is wanted. Every method takes the weights and the batch. With `train`,
    dropout is on. Dropout is drawn from the batch's random keys, so two passes over one batch drop the same units.

    Attributes:
        config: the architecture.
        precision: the precision of the matrix products.
        intervention: a change to the hidden states or output probabilities, which is applied in every pass.
        pooler: how `embedding` pools a sentence's hidden states.
    """

    config: Config = struct.field(pytree_node=False)
    precision: Precision = struct.field(pytree_node=False, default="float32")
    intervention: Intervention = Intervention()
    pooler: Pooler = Pooler()
    _layerwise: Layerwise | None = struct.field(pytree_node=False, default=None)

    def hidden(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the last hidden state [M, H] of each slot's token."""
        return self._encode(params, batch, train, everywhere=False)[0]

    def embedding(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the embedding [M, …] of the sentence that contains each slot. The default is mean pooling."""
        return self.pooler(self._encode(params, batch, train, everywhere=True)[0], batch)

    def logits(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the logits [M, V] of each slot's masked token, or for a causal model of the token after it."""
        return self._intervene_on_logits(self._raw_logits(params, batch, train))

    def next_logits(self, params: Params, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Appends `tokens` [R, L] to a cache's rows. Returns the logits [R, V] of the next token, and the new cache."""
        hidden, cache = self._encode(params, Batch.of_rows(tokens), train=False, everywhere=False, cache=cache)
        return self._intervene_on_logits(self._decode(params, hidden)), cache

    def label_log_probs(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the log-probability [M] of each slot's label token.

        A large batch is processed in chunks of slots, so that neither the forward nor the backward pass holds all the
        logits in memory at once.
        """
        hidden, slots = self.hidden(params, batch, train), len(batch.labels)
        chunks = math.ceil(slots * self.config.vocab_size / LOGITS_AT_ONCE)

        def chunk_log_probs(hidden_and_labels: tuple[jax.Array, jax.Array]) -> jax.Array:
            hidden, labels = hidden_and_labels
            return _at_labels(self._intervene_on_logits(self._decode(params, hidden)), labels)

        def in_chunks(array: jax.Array) -> jax.Array:
            padded = jnp.pad(array, [(0, -slots % chunks), *[(0, 0)] * (array.ndim - 1)])
            return padded.reshape(chunks, -1, *array.shape[1:])

        if chunks == 1:
            return chunk_log_probs((hidden, batch.labels))
        by_chunk = jax.lax.map(jax.checkpoint(chunk_log_probs), (in_chunks(hidden), in_chunks(batch.labels)))
        return by_chunk.reshape(-1)[:slots]

    def class_logits(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the logits [M, C] of the head in `params["classifier"]`."""
        return self.class_logits_and_layers(params, batch, train)[0]

    def class_logits_and_layers(
        self, params: Params, batch: Batch, train: bool = False
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """Returns `class_logits`, and from the same pass the hidden states [R × L, H] that enter each layer."""
        network = Classifier(self.config, params["classifier"]["kernel"].shape[1], self.precision, self._layerwise)
        variables = {"params": tensors.dense(params)}
        logits, kept = network.apply(variables, batch, self.intervention.hidden, train, mutable="intermediates")
        return logits, kept["intermediates"]["encoder"]["layer_inputs"]

    def logits_and_layers(self, params: Params, batch: Batch) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """Returns `logits`, and from the same pass the hidden states [R × L, H] that enter each layer."""
        network = Encoder(self.config, self.precision, self._layerwise)
        variables = {"params": tensors.dense(params["encoder"])}
        (hidden, _), kept = network.apply(
            variables, batch, self.intervention.hidden, False, False, mutable="intermediates"
        )
        return self._intervene_on_logits(self._decode(params, hidden)), kept["intermediates"]["layer_inputs"]

    def _label_log_probs_with_prefix(self, params: Params, batch: Batch) -> jax.Array:
        """Returns the labels' log-probabilities [M / 2] under an intervention that has a prefix.

        The second half of the batch's slots must repeat the first half, in sentences that have the prefix inserted.
        """
        assert self.intervention.log_probs is not None
        plain, prefixed = jnp.split(jax.nn.log_softmax(self._raw_logits(params, batch, train=False)), 2)
        return _at_labels(self.intervention.log_probs(plain, prefixed), batch.labels[: len(plain)])

    def _intervene_on_logits(self, logits: jax.Array) -> jax.Array:
        if self.intervention.prefix is not None:
            raise BiasVecError("An intervention with a prefix needs a second pass. Score it with `log_prob_fn`.")
        if self.intervention.log_probs is None:
            return logits
        return self.intervention.log_probs(jax.nn.log_softmax(logits))

    def _raw_logits(self, params: Params, batch: Batch, train: bool) -> jax.Array:
        return self._decode(params, self.hidden(params, batch, train))

    def _decode(self, params: Params, hidden: jax.Array) -> jax.Array:
        head, words = tensors.dense(params.get("lm_head", {})), params["encoder"]["embeddings"]["word"]["embedding"]
        return jnp.asarray(LanguageHead(self.config, self.precision).apply({"params": head}, hidden, widened(words)))

    def _encode(self, params: Params, batch: Batch, train: bool, everywhere: bool, cache: Cache | None = None) -> Any:
        network = Encoder(self.config, self.precision, self._layerwise)
        variables = {"params": tensors.dense(params["encoder"])}
        return network.apply(variables, batch, self.intervention.hidden, train, everywhere, cache)


def _at_labels(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # Use a masked sum instead of indexing. The gradient of indexing is a scatter into [M, V] zeros, whereas the
    # gradient of this sum fuses with the gradient of the softmax.
    is_label = jnp.arange(logits.shape[1]) == labels[:, None]
    return jnp.where(is_label, logits, 0).sum(axis=1) - jax.nn.logsumexp(logits, axis=1)
