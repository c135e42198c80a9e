"""Sentence embeddings, token log-probabilities and class logits, computed on every device of this process.

Each predictor tokenizes and packs its texts once. Weights and interventions are arguments of the compiled
function, so a new λ or vector compiles nothing.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.inference.packed import Packed, Predict
from biasvec_jax.inference.sentences import embedding_pass
from biasvec_jax.models import Model
from biasvec_jax.models.model import classified_reads
from biasvec_jax.settings.checks import require_choice
from biasvec_jax.settings.choices import Pooling, Precision
from biasvec_jax.storage.tensors import Tree


class Embedder:
    """Maps weights to the embeddings of fixed texts. For `grad` and `vmap`, see `embedding_fn`.

    Args:
        model: gives the architecture and the tokenizer.
        texts: N sentences.
        pooling: the mean over all of a sentence's tokens, its first or last token, or with `model` all the modules of a
            sentence-transformers checkpoint.
        truncate: cut longer texts to this many tokens. Unset, a text that is too long for the model is refused.
        precision: of the matrix products.
    """

    def __init__(
        self,
        model: Model,
        texts: Sequence[str],
        pooling: Pooling = "mean",
        truncate: int | None = None,
        precision: Precision = "float32",
    ) -> None:
        require_choice("precision", precision, Precision)
        sequences, reads, predict, pooler = embedding_pass(model, texts, pooling, truncate)
        self._packed = Packed(sequences, reads, predict, Forward(model.config, precision, pooler=pooler))

    def __call__(self, params: Tree, projection: InterventionLike = None) -> np.ndarray:
        """Returns the embeddings [N, H], as the pooling leaves them. `projection` is as for a `metrics.Scorer`."""
        return np.array(self._on_device(params, projection))

    def _on_device(self, params: Tree, projection: InterventionLike) -> jax.Array:
        return self._packed({"encoder": params["encoder"]}, projection)


class TokenScorer:
    """Maps weights to the log-probability [Q] of each read's label."""

    def __init__(self, model: Model, sequences: Sequences, reads: Reads, precision: Precision = "float32") -> None:
        @functools.cache
        def packed_for(prefix: str | None) -> Packed:
            predict, twins = token_passes(model, sequences, prefix)
            return Packed(sequences, reads, predict, Forward(model.config, precision), twins)

        self._packed_for, self._packed = packed_for, packed_for(None)

    def __call__(self, params: Tree, intervention: InterventionLike = None) -> np.ndarray:
        packed = self._packed_for(as_intervention(intervention).prefix)
        return np.array(packed(params, intervention), np.float64)


class LogitScorer:
    """Maps a classifier's weights to its logits [N, C] for fixed sequences."""

    def __init__(self, model: Model, sequences: Sequences, precision: Precision = "float32") -> None:
        reads = classified_reads(model, sequences)
        self._packed = Packed(sequences, reads, Forward.class_logits, Forward(model.config, precision))

    def __call__(self, params: Tree, intervention: InterventionLike = None) -> np.ndarray:
        return np.array(self._packed(params, intervention))


def token_passes(model: Model, sequences: Sequences, prefix: str | None) -> tuple[Predict, Sequences | None]:
    """What computes the log-probabilities under an intervention with this prefix, and the twins that it needs.

    The prefix goes after a sequence's first token if that is a special one, and else in front.
    """
    if prefix is None:
        return Forward.label_log_probs, None
    inserted, special = model.tokenizer.pieces(prefix), set(model.tokenizer.special_ids.tolist())
    twins, types = [], []
    for tokens, own_types in zip(sequences.tolist(), np.split(sequences.types, sequences.starts[1:]), strict=True):
        start = int(tokens[0] in special)
        twins.append([*tokens[:start], *inserted, *tokens[start:]])
        types.append(np.insert(own_types, start, [0] * len(inserted)).tolist())  # In a tree, every later token sees it.
    if max(map(len, twins)) > model.config.max_length:
        raise BiasVecError(f"After the prefix {prefix!r}, a text is longer than {model.name} can read. Shorten it.")
    return Forward._label_log_probs_with_twins, Sequences.of(twins, types)
