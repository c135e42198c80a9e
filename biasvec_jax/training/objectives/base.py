"""What every objective offers."""

import abc

import jax
import numpy as np

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.settings.extensions import Extension
from biasvec_jax.storage.tensors import Params


class Objective(Extension, abc.ABC):
    """How sentences become a batch, and the loss on that batch. It knows nothing of the loop or the devices.

    To change only the loss, subclass `LanguageModelling`.
    """

    @abc.abstractmethod
    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        """Says what the network sees of some sentences, and where its output is wanted. It runs on the host.

        Args:
            model: the base, for its config and tokenizer.
            sentences: those of one or more steps. Their `keys` are random bits for each token, which are new in each
                step. Draw from those alone, and a run repeats on any number of devices.
            indices: each sentence's place in the corpus.

        Returns:
            The inputs, one for each sentence and no longer than it, and the reads. Each read becomes a slot of the
            batch, with its label. A sentence with no read is not computed.
        """

    @abc.abstractmethod
    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        """Computes the loss at each slot. It is pure, and runs under `jit` and `grad`.

        Args:
            forward: the model's forward pass, as `forward.logits(params, batch, train=True)`.
            params: the weights that are being trained.
            batch: one device's part of a step.
            base: the weights that training started from. No gradient reaches them.

        Returns:
            [M] A loss for each slot. Training minimises their mean over the used slots of the whole step, so a
            penalty on the weights is added to each.
        """

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        """Returns the number of reads that a typical packed row has. It changes the speed, and never the result.

        Args:
            model: the base.
            sentences: the whole corpus.
            row_length: the tokens in a row.
        """
        return row_length // int(sentences.lengths.min())

    def check(self, model: Model) -> None:
        """Refuses a `model` that cannot be trained in this way, with a `BiasVecError`."""
