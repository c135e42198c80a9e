"""The objective that the model was pretrained with."""

import jax
import numpy as np

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.runtime import randomness
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training.objectives.base import Objective

MASK_PROBABILITY = 0.15


class LanguageModelling(Objective):
    """The cross-entropy of masked tokens, or of each next token if the model is causal.

    Masking follows BERT: each token that is not special is chosen with probability 0.15. Of the chosen tokens, 80% are
    replaced by the mask token, 10% are replaced by a random token, and 10% are unchanged.
    """

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        if model.config.causal:
            return sentences, Reads.next_tokens(sentences)

        def draw(purpose: str) -> np.ndarray:
            return randomness.fold(sentences.keys, purpose)

        tokenizer = model.tokenizer
        is_special = np.isin(sentences.tokens, tokenizer.special_ids)
        chosen = randomness.chance(draw("chosen"), MASK_PROBABILITY) & ~is_special
        tenth = randomness.below(draw("fate"), 10)
        random_tokens = randomness.below(draw("token"), tokenizer.size)
        replacements = np.select([tenth < 8, tenth == 8], [tokenizer.mask_id, random_tokens], sentences.tokens)
        return sentences.hide(chosen, replacements)

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        return -forward.label_log_probs(params, batch, train=True)

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        return row_length if model.config.causal else row_length * 3 // 16

    def check(self, model: Model) -> None:
        model.require_lm_head("training")
