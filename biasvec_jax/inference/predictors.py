"""Sentence embeddings, token log-probabilities and class logits, computed on every device of this process.

Each predictor tokenizes and packs its texts once. Weights and interventions are arguments of the compiled function, so
a new λ or vector needs no recompilation.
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
        model: supplies the architecture and the tokenizer.
        texts: the N sentences to embed.
        pooling: `mean` averages over all of a sentence's tokens, and `first` or `last` takes one token. `model` applies
            all the modules of a sentence-transformers checkpoint.
        truncate: truncate longer texts to this many tokens. If unset, a text that is too long for the model is an
            error.
        precision: the precision of the matrix products.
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
        """Returns the embeddings [N, H]. They are not normalised, unless the model's own pooling does that.

        `projection` is an optional intervention, in any form that a `metrics.Scorer` accepts.
        """
        return np.array(self._on_device(params, projection))

    def _on_device(self, params: Tree, projection: InterventionLike) -> jax.Array:
        return self._packed({"encoder": params["encoder"]}, projection)


class TokenScorer:
    """Maps weights to the log-probability [Q] of each read's label."""

    def __init__(self, model: Model, sequences: Sequences, reads: Reads, precision: Precision = "float32") -> None:
        @functools.cache
        def packed_for(prefix: str | None) -> Packed:
            predict, prefixed = token_passes(model, sequences, prefix)
            return Packed(sequences, reads, predict, Forward(model.config, precision), prefixed)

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
    """Returns the function that computes token log-probabilities, and the prefixed sequences that it needs.

    If `prefix` is None, no prefixed sequences are needed. Otherwise the prefix is inserted at the start of a copy of
    each sequence, or after the first token if that is a special token.
    """
    if prefix is None:
        return Forward.label_log_probs, None
    inserted, special = model.tokenizer.pieces(prefix), set(model.tokenizer.special_ids.tolist())
    prefixed, types = [], []
    for tokens, own_types in zip(sequences.tolist(), np.split(sequences.types, sequences.starts[1:]), strict=True):
        start = int(tokens[0] in special)
        prefixed.append([*tokens[:start], *inserted, *tokens[start:]])
        # Type 0 means that, in a prefix tree, every later token attends to the inserted tokens.
        types.append(np.insert(own_types, start, [0] * len(inserted)).tolist())
    if max(map(len, prefixed)) > model.config.max_length:
        raise BiasVecError(
            f"With the prefix {prefix!r}, a text is longer than the maximum length of {model.name}. Shorten the "
            "prefix or the text."
        )
    return Forward._label_log_probs_with_prefix, Sequences.of(prefixed, types)
