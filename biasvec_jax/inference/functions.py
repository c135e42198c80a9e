"""Pure functions from weights to a model's outputs on fixed texts. They work under `jit`, `grad` and `vmap`."""

import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import likelihood, predictors, sentences
from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.inference.packed import Predict, pack_for_scoring
from biasvec_jax.models import Model
from biasvec_jax.settings.choices import Pooling
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params, Tree


class OfWeights(Protocol):
    """A pure function of a model's weights and an optional intervention on the forward pass."""

    def __call__(self, params: Tree, intervention: InterventionLike = None) -> jax.Array: ...


def embedding_fn(model: Model, texts: Sequence[str], pooling: Pooling = "mean") -> OfWeights:
    """Makes a pure function from weights to sentence embeddings.

    Args:
        model: supplies the architecture and the tokenizer. Its weights are not used.
        texts: the N sentences to embed.
        pooling: `mean` averages the last hidden state over all of a sentence's tokens, and `first` or `last` takes one
            token. `model` applies all the modules of a sentence-transformers checkpoint.

    Returns:
        A function of `params` and an optional `Intervention`, which returns the embeddings [N, H]. They are not
        normalised, unless the model's own pooling does that.

    Example:
        embed = embedding_fn(model, ["He left.", "She left."])
        gradient = jax.grad(lambda params: embed(params).std(axis=0).sum())(model.params)
    """
    sequences, reads, predict, pooler = sentences.embedding_pass(model, texts, pooling)
    return _of_weights(Forward(model.config, pooler=pooler), sequences, reads, predict)


def log_prob_fn(model: Model, texts: Sequence[str]) -> OfWeights:
    """Makes a pure function from weights to the log-probability of each text.

    A causal model gives Σₜ log p(xₜ | x₁ … xₜ₋₁), with the first token predicted from a start token. A masked model
    gives the pseudo-log-likelihood Σₜ log p(xₜ | all other tokens), which costs one forward pass for each token.

    Args:
        model: supplies the architecture and the tokenizer. It must have a language-model head.
        texts: the N sentences to score.

    Returns:
        A function of `params` and an optional `Intervention`, which returns the log-probabilities [N]. Each is a sum
        over the text's tokens, in nats.
    """
    model.require_lm_head("log_prob_fn")
    sentences.require_texts(texts)
    groups = [likelihood.whole_sentence(model, tokens) for tokens in model.tokenizer.encode(texts).tolist()]
    sizes = list(map(len, groups))
    if not all(sizes):
        raise BiasVecError(f"The text {texts[sizes.index(0)]!r} has no tokens.")
    sequences, reads = likelihood.as_reads(model, groups)
    text_of_token = np.repeat(np.arange(len(groups)), sizes)

    @functools.cache
    def token_log_probs(prefix: str | None) -> OfWeights:
        return _of_weights(Forward(model.config), sequences, reads, *predictors.token_passes(model, sequences, prefix))

    def log_probs(params: Tree, intervention: InterventionLike = None) -> jax.Array:
        by_token = token_log_probs(as_intervention(intervention).prefix)(params, intervention)
        return jax.ops.segment_sum(by_token, text_of_token, len(sizes))

    return log_probs


def _of_weights(
    forward: Forward, sequences: Sequences, reads: Reads, predict: Predict, prefixed: Sequences | None = None
) -> OfWeights:
    groups, slot_of = pack_for_scoring(sequences, reads, num_devices=1, prefixed=prefixed)

    def predictions(params: Tree, intervention: InterventionLike = None) -> jax.Array:
        changed = forward.replace(intervention=as_intervention(intervention))
        return _predict_all(predict, changed, tensors.plain(params), groups, slot_of)

    return predictions


@functools.partial(jax.jit, static_argnames="predict")
def _predict_all(
    predict: Predict, forward: Forward, params: Params, groups: list[Batch], slot_of: jax.Array
) -> jax.Array:
    # Rematerialise each batch in the backward pass, so that only one batch's activations are in memory at a time.
    predict_batch = jax.checkpoint(lambda batch: predict(forward, params, batch), prevent_cse=False)
    by_group = [jax.lax.collapse(jax.lax.map(predict_batch, batches), 0, 2) for batches in groups]
    return jnp.concatenate(by_group)[slot_of]
