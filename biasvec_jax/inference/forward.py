"""A model's forward pass over one packed batch, as pure functions of its weights.

Shape letters: R rows, L tokens a row, M slots, H hidden size, V vocabulary, C classes.
"""

import jax
import jax.numpy as jnp
from flax import struct

from biasvec_jax.data.packing import Batch
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.interventions import Intervention
from biasvec_jax.models import Config, pooling
from biasvec_jax.models.networks import Classifier, Encoder, LanguageModel
from biasvec_jax.models.pooling import Pooler
from biasvec_jax.settings import Precision
from biasvec_jax.tensors import Params


class Forward(struct.PyTreeNode):
    """What a loss or a score can ask of a model. Each answer has a row for each of the batch's slots.

    Every method takes the weights and the batch. With `train`, dropout is on. It is drawn from the batch's keys, so two
    passes over one batch drop the same units.

    Attributes:
        config: the architecture.
        precision: of the matrix products.
        intervention: a change that holds in every pass.
        pooler: what `embedding` makes of a sentence's hidden states.
    """

    config: Config = struct.field(pytree_node=False)
    precision: Precision = struct.field(pytree_node=False, default="float32")
    intervention: Intervention = Intervention()
    pooler: Pooler = Pooler()

    def hidden(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the last hidden state [M, H] of each slot's token."""
        return self._encode(params, batch, train, everywhere=False)

    def mean_hidden(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the mean last hidden state [M, H] over the sentence that each slot lies in."""
        return pooling.pool(self._encode(params, batch, train, everywhere=True), batch)

    def embedding(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the `pooler`'s embedding [M, …] of the sentence that each slot lies in. By default, the mean."""
        return self.pooler(self._encode(params, batch, train, everywhere=True), batch)

    def logits(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the logits [M, V] of each slot's masked token, or for a causal model of the token after it."""
        if self.intervention.prefix is not None:
            raise BiasVecError("An intervention with a prefix needs a second pass. Score it with `log_prob_fn`.")
        logits = self._unmapped_logits(params, batch, train)
        if self.intervention.log_probs is None:
            return logits
        return self.intervention.log_probs(jax.nn.log_softmax(logits))

    def label_log_probs(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the log-probability [M] of the token that is each slot's label."""
        return _at_labels(self.logits(params, batch, train), batch.labels)

    def class_logits(self, params: Params, batch: Batch, train: bool = False) -> jax.Array:
        """Returns the logits [M, C] of the head in `params["classifier"]`."""
        network = Classifier(self.config, params["classifier"]["kernel"].shape[1], self.precision)
        return jnp.asarray(network.apply({"params": params}, batch, self.intervention.hidden, train))

    def _label_log_probs_with_twins(self, params: Params, batch: Batch) -> jax.Array:
        """[M / 2] for a batch whose second half of slots repeats the first after the intervention's prefix."""
        assert self.intervention.log_probs is not None
        plain, prefixed = jnp.split(jax.nn.log_softmax(self._unmapped_logits(params, batch, train=False)), 2)
        return _at_labels(self.intervention.log_probs(plain, prefixed), batch.labels[: len(plain)])

    def _unmapped_logits(self, params: Params, batch: Batch, train: bool) -> jax.Array:
        network = LanguageModel(self.config, self.precision)
        return jnp.asarray(network.apply({"params": params}, batch, self.intervention.hidden, train))

    def _encode(self, params: Params, batch: Batch, train: bool, everywhere: bool) -> jax.Array:
        network, variables = Encoder(self.config, self.precision), {"params": params["encoder"]}
        return jnp.asarray(network.apply(variables, batch, self.intervention.hidden, train, everywhere))


def _at_labels(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)
