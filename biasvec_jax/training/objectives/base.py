"""The interface that every training objective implements."""

import abc
from collections.abc import Sequence

import jax
import numpy as np

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.settings.extensions import Extension
from biasvec_jax.storage.tensors import Params


class Objective(Extension, abc.ABC):
    """Defines the inputs and targets for a batch of sentences, and the loss on that batch.

    An objective is independent of the training loop and the devices. To change only the loss, subclass
    `LanguageModelling`.
    """

    def encode(self, model: Model, texts: Sequence[str], max_length: int, what: str) -> Sequences:
        """Tokenizes the corpus, with one sequence for each text. Override it to train on inputs such as pairs.

        Texts are truncated to `max_length` tokens. `what` names the corpus in messages.
        """
        return model.tokenizer.encode(texts, max_length, what)

    @abc.abstractmethod
    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        """Builds the network's inputs, and chooses the positions at which the loss is computed. It runs on the host.

        Args:
            model: the base model, which supplies the config and the tokenizer.
            sentences: the tokenized sentences of one or more steps. Their `keys` are random bits for each token, which
                change in every step. Draw all randomness from these keys, so that a run is reproducible on any number
                of devices.
            indices: each sentence's index in the corpus.

        Returns:
            The inputs and the reads. There must be one input for each sentence, no longer than the sentence. A read is
            a token position with a label, and becomes one slot of the batch. A sentence with no read is skipped.
        """

    @abc.abstractmethod
    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        """Computes the loss at each slot. This method must be pure, because it runs under `jit` and `grad`.

        Args:
            forward: the model's forward pass. Call it like `forward.logits(params, batch, train=True)`.
            params: the weights that are being trained.
            batch: one device's part of a step's batch.
            base: the frozen weights that training started from. No gradient reaches them.

        Returns:
            The loss [M] of each slot. Training minimises the mean over all slots of the step that are not padding. To
            penalise the weights, add the penalty to every slot's loss.
        """

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        """Estimates the number of reads in a typical packed row. The estimate affects speed, and never the result.

        `sentences` is the whole corpus, and `row_length` is the number of tokens in a row.
        """
        return row_length // int(sentences.lengths.min())

    def check(self, model: Model) -> None:
        """Raises a `BiasVecError` if `model` cannot be trained with this objective."""
