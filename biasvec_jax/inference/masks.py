"""Deterministic masking of texts, and a test of whether a masked model can predict several masks at once."""

import numpy as np

from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.inference.predictors import TokenScorer
from biasvec_jax.models import Model

_MASK_EVERY = 5


def mask_every_fifth(model: Model, sequences: Sequences) -> tuple[Sequences, Reads]:
    """Masks every fifth token, except special tokens. The offset shifts by one from each sentence to the next."""
    chosen = (sequences.positions + sequences.owners) % _MASK_EVERY == 0
    special = np.isin(sequences.tokens, model.tokenizer.special_ids)
    return sequences.hide(chosen & ~special, model.tokenizer.mask_id)


def one_at_a_time(model: Model, sequences: Sequences, reads: Reads) -> tuple[Sequences, Reads]:
    """Returns the same reads, each in its own copy of the sentence in which only that token is masked."""
    copies = sequences.take(reads.sequences)
    chosen = copies.positions == np.repeat(reads.positions, copies.lengths)
    return copies.hide(chosen, model.tokenizer.mask_id)


def beats_chance(model: Model, log_probs: TokenScorer) -> bool:
    """Whether the model's cross-entropy on the scorer's tokens is below that of a uniform distribution."""
    return bool(-log_probs(model.params).mean() < np.log(model.config.vocab_size))


def needs_one_at_a_time(model: Model, sequences: Sequences) -> bool:
    """Whether a masked model is no better than chance with several masks in a sentence, but better with one mask.

    ALBERT-base is such a model.
    """
    inputs, reads = mask_every_fifth(model, sequences)
    if beats_chance(model, TokenScorer(model, inputs, reads)):
        return False
    return beats_chance(model, TokenScorer(model, *one_at_a_time(model, sequences, reads)))
