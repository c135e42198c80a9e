"""Asking a masked model for a fixed part of some texts, and finding out how many masks it can bear."""

import numpy as np

from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.inference.predictors import TokenScorer
from biasvec_jax.models import Model

_MASK_EVERY = 5


def mask_every_fifth(model: Model, sequences: Sequences) -> tuple[Sequences, Reads]:
    """Hides every fifth token that is not a special one, starting at another place in each sentence."""
    chosen = (sequences.positions + sequences.owners) % _MASK_EVERY == 0
    special = np.isin(sequences.tokens, model.tokenizer.special_ids)
    return sequences.hide(chosen & ~special, model.tokenizer.mask_id)


def one_at_a_time(model: Model, sequences: Sequences, reads: Reads) -> tuple[Sequences, Reads]:
    """The same reads, each in a copy of its sentence that hides nothing else."""
    copies = sequences.take(reads.sequences)
    chosen = copies.positions == np.repeat(reads.positions, copies.lengths)
    return copies.hide(chosen, model.tokenizer.mask_id)


def beats_chance(model: Model, log_probs: TokenScorer) -> bool:
    """Whether the model's loss on these reads is below that of a uniform guess."""
    return bool(-log_probs(model.params).mean() < np.log(model.config.vocab_size))


def needs_one_at_a_time(model: Model, sequences: Sequences) -> bool:
    """Whether a masked model only guesses among several masks, and yet fills a single one. ALBERT-base does."""
    inputs, reads = mask_every_fifth(model, sequences)
    if beats_chance(model, TokenScorer(model, inputs, reads)):
        return False
    return beats_chance(model, TokenScorer(model, *one_at_a_time(model, sequences, reads)))
