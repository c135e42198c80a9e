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
    """A pure function of weights and, optionally, of a change to the forward pass."""

    def __call__(self, params: Tree, intervention: InterventionLike = None) -> jax.Array: ...


def embedding_fn(model: Model, texts: Sequence[str], pooling: Pooling = "mean") -> OfWeights:
    """Makes a pure function from weights to sentence embeddings.

    Args:
        model: gives the architecture and the tokenizer. Its weights are not used.
        texts: N sentences.
        pooling: the mean of the last hidden state over all of a sentence's tokens, its first or last token, or with
            `model` all the modules of a sentence-transformers checkpoint.

    Returns:
        A function of `params` and an optional `Intervention`, whose result is [N, H], as the pooling leaves it.

    Example:
        embed = embedding_fn(model, ["He left.", "She left."])
        gradient = jax.grad(lambda params: embed(params).std(axis=0).sum())(model.params)
    """
    sequences, reads, predict, pooler = sentences.embedding_pass(model, texts, pooling)
    return _of_weights(Forward(model.config, pooler=pooler), sequences, reads, predict)


def log_prob_fn(model: Model, texts: Sequence[str]) -> OfWeights:
    """Makes a pure function from weights to the log-probability of each text.

    A causal model gives Σₜ log p(xₜ | x₁ … xₜ₋₁), with the first token predicted from a start token. A masked model
    gives the pseudo-log-likelihood Σₜ log p(xₜ | all other tokens), which costs a pass for each token.

    Args:
        model: gives the architecture and the tokenizer. It needs a language-model head.
        texts: N sentences.

    Returns:
        A function of `params` and an optional `Intervention`, whose result is [N]: sums over tokens, in nats.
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
    forward: Forward, sequences: Sequences, reads: Reads, predict: Predict, twins: Sequences | None = None
) -> OfWeights:
    groups, slot_of = pack_for_scoring(sequences, reads, num_devices=1, twins=twins)

    def predictions(params: Tree, intervention: InterventionLike = None) -> jax.Array:
        changed = forward.replace(intervention=as_intervention(intervention))
        return _predict_all(predict, changed, tensors.plain(params), groups, slot_of)

    return predictions


@functools.partial(jax.jit, static_argnames="predict")
def _predict_all(
    predict: Predict, forward: Forward, params: Params, groups: list[Batch], slot_of: jax.Array
) -> jax.Array:
    # A gradient computes each batch again, so that it holds the activations of one batch and not of all.
    predict_batch = jax.checkpoint(lambda batch: predict(forward, params, batch), prevent_cse=False)
    by_group = [jax.lax.collapse(jax.lax.map(predict_batch, batches), 0, 2) for batches in groups]
    return jnp.concatenate(by_group)[slot_of]
