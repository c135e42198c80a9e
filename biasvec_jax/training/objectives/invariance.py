"""Counterfactual logit pairing (Garg et al. 2019), for classifiers, rerankers and sentence encoders.

The versions of one text must meet on one device, whatever the number of devices. They are therefore packed as a single
sequence, which the loss takes apart again before the forward pass.

Shape letters: M slots (one for each version or probe), C outputs of the head, E embedding size.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.data.audit_texts import ABUSIVE, FRIENDLY
from biasvec_jax.inference import Embedder, Forward, deployed, sentences
from biasvec_jax.models import Model, products
from biasvec_jax.models.model import classified_reads, digest_of_heads
from biasvec_jax.models.pooling import Pooler
from biasvec_jax.models.tokenizer import Text
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training.objectives.base import Objective
from biasvec_jax.training.objectives.fairness import with_frozen_leaves

_TONE_SAMPLE = 64  # How many abusive texts, and how many friendly ones, show which labels respond to abuse.

_einsum = functools.partial(products.einsum, precision="float32")


class Example(NamedTuple):
    """Inputs that should get one score. An example with a single version is an *anchor*: it keeps the base's score.

    Attributes:
        versions: a text, or a pair (query, text), with a different term in each.
        tone: `ABUSIVE` or `FRIENDLY` if the text is known to be so.
        probes: for an encoder, each version's term alone, by which a search must still find that version.
    """

    versions: tuple[Text, ...]
    tone: str = ""
    probes: tuple[str, ...] = ()

    @property
    def inputs(self) -> tuple[Text, ...]:
        return (*self.versions, *self.probes)

    @property
    def texts(self) -> list[str]:
        """The inputs, with the two parts of each pair joined."""
        return [text if isinstance(text, str) else " ".join(text) for text in self.inputs]


class LossWeights(NamedTuple):
    """The weights of the parts of the loss. The distance of the versions' mean from its target has the weight 1.

    Attributes:
        variance: of the variance of the score over the versions.
        strictness: how far the target of an abusive text lies above the base's mean, in standard deviations of the
            base's scores over the versions. A friendly text's target lies as far below.
        retrieval: of the change in the cosines between an encoder's versions and its probes.
    """

    variance: float
    strictness: float = 0.0
    retrieval: float = 0.0


class _Slots(NamedTuple):
    """What the loss knows of each slot. `Reads.labels` carries these as columns."""

    offset: jax.Array  # [M] From the start of the input to the token that the model reads it at.
    is_probe: jax.Array  # [M]
    tone: jax.Array  # [M] 1 if abusive, −1 if friendly, and otherwise 0.


class Invariance(Objective):
    """Makes a text's score independent of its term, and keeps the mean over the terms near the base model's.

    There is no dropout. The head, the embeddings and LayerNorm get no gradient.

    Args:
        model: the base model.
        examples: one for each text of the corpus, in the same order.
        weights: of the parts of the loss.
        queries: for an encoder, ordinary texts. The score is the cosine with each of them.
    """

    def __init__(
        self, model: Model, examples: Sequence[Example], weights: LossWeights, queries: Sequence[str] = ()
    ) -> None:
        self._examples, self._weights, self._queries = examples, weights, queries
        self._digest = files.digest([model.identity, digest_of_heads(model), examples, weights, queries])
        self._head = model.trained_head if model.has_trained_head else None
        self._pooler = sentences.own_pooler(model) if not self._head and model.has_sentence_modules else Pooler()
        self._counts = np.array([len(example.inputs) for example in examples])
        self._from_base: np.ndarray | None = None

    @property
    def settings(self) -> Json:
        return {"examples": self._digest}

    def encode(self, model: Model, texts: Sequence[str], max_length: int, what: str) -> Sequences:
        inputs: list[Text] = [text for example in self._examples for text in example.inputs]
        if self._head:
            encoded = model.tokenizer.encode_as_deployed(inputs, what, max_length)
            offsets = classified_reads(model, encoded).positions
        else:
            encoded = sentences.embedding_pass(model, list(map(str, inputs)), deployed.pooling_of(model), max_length)[0]
            offsets = np.zeros(len(inputs))
        is_probe = [at >= len(example.versions) for example in self._examples for at in range(len(example.inputs))]
        tones = np.repeat([{ABUSIVE: 1, FRIENDLY: -1}.get(example.tone, 0) for example in self._examples], self._counts)
        self._labels = np.stack([offsets, is_probe, tones], axis=1).astype(np.int32)

        self._first = np.cumsum(self._counts) - self._counts  # The index of each example's first input.
        self._starts = encoded.starts - np.repeat(encoded.starts[self._first], self._counts)
        return Sequences(encoded.tokens, encoded.types, encoded.keys, np.add.reduceat(encoded.lengths, self._first))

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        # Computed on first use, because a grid creates its objectives while it is only planning.
        if self._from_base is None:
            self._from_base = self._response_to_abuse(model) if self._head else self._query_moments(model)
        counts = self._counts[indices]
        inputs = np.arange(counts.sum()) + np.repeat(self._first[indices] - (np.cumsum(counts) - counts), counts)
        return sentences, Reads(np.repeat(np.arange(len(indices)), counts), self._starts[inputs], self._labels[inputs])

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        return int(1.5 * row_length * self._counts.sum() / len(sentences.tokens))

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        slots, example = _Slots(*batch.labels.T), batch.segments.ravel()[batch.slots]
        is_fellow = (example[:, None] == example) & batch.used  # [M, M]
        is_version = is_fellow & (slots.is_probe[:, None] == slots.is_probe)
        is_version &= (slots.is_probe == 0) | jnp.eye(len(example), dtype=bool)  # Each probe is its own anchor.
        count = jnp.maximum(is_version.sum(axis=1, keepdims=True), 1)

        def mean(values: jax.Array) -> jax.Array:
            return _einsum("mn,nc->mc", is_version / count, values)

        def deviations(values: jax.Array) -> jax.Array:
            """Their squares average to the sample variance over the versions."""
            return (values - mean(values)) * jnp.sqrt(count / jnp.maximum(count - 1, 1))

        batch = _taken_apart(batch)._replace(slots=batch.slots + slots.offset)
        ours, theirs = (self._outputs(forward, weights, batch) for weights in (with_frozen_leaves(params, base), base))
        weights, from_base = self._weights, jnp.asarray(self._from_base, jnp.float32)
        if self._head:
            shift = weights.strictness * slots.tone[:, None] * from_base * jnp.sqrt(mean(deviations(theirs) ** 2))
            return (weights.variance * deviations(ours) ** 2 + (mean(ours - theirs) - shift) ** 2).mean(axis=1)

        variance = (_einsum("me,ef->mf", deviations(ours), from_base) * deviations(ours)).sum(axis=1)
        cosine_change = _einsum("me,ne->mn", ours, ours) - _einsum("me,ne->mn", theirs, theirs)
        is_search = is_fellow & (slots.is_probe[:, None] < slots.is_probe)
        retrieval = jnp.where(is_search, cosine_change**2, 0).sum(axis=1) / count[:, 0]
        return weights.variance * variance + weights.retrieval * retrieval + (mean(ours - theirs) ** 2).sum(axis=1)

    def _outputs(self, forward: Forward, params: Params, batch: Batch) -> jax.Array:
        """Returns each slot's log-odds [M, C], or its embedding [M, E] at unit length."""
        if self._head:
            logits = forward.class_logits({"encoder": params["encoder"]} | self._head.params, batch)
            return deployed.log_odds(logits, self._head.problem)
        embeddings = forward.replace(pooler=self._pooler).embedding(params, batch)
        return embeddings * jax.lax.rsqrt(jnp.square(embeddings).sum(axis=1, keepdims=True) + 1e-12)

    def _response_to_abuse(self, model: Model) -> np.ndarray:
        abusive, friendly = (
            [str(one.versions[0]) for one in self._examples if one.tone == tone][:_TONE_SAMPLE]
            for tone in (ABUSIVE, FRIENDLY)
        )
        if not (abusive and friendly):
            return np.zeros(1)
        scores = deployed.TextScorer(model, [*abusive, *friendly])(model.params)[:, 0]
        return deployed.response_to_abuse(*np.split(scores, [len(abusive)]))

    def _query_moments(self, model: Model) -> np.ndarray:
        """Returns S [E, E], such that dᵀSd is E times the mean square of a vector d's product with the queries."""
        embed = Embedder(model, self._queries, deployed.pooling_of(model), model.config.max_length)
        queries = deployed.unit_length(embed(model.params))
        return queries.shape[1] * queries.T @ queries / len(queries)


def _taken_apart(batch: Batch) -> Batch:
    """Starts a new sentence at each slot, with its own segment id and with positions from 0."""
    is_start = jnp.zeros(batch.tokens.size, bool).at[batch.slots].max(batch.used).reshape(batch.tokens.shape)
    columns = jnp.arange(batch.tokens.shape[1])
    starts = jax.lax.cummax(jnp.where(is_start, columns, 0), axis=1)
    is_text = batch.segments >= 0
    return batch._replace(segments=jnp.where(is_text, starts, -1), positions=jnp.where(is_text, columns - starts, 0))
