"""The objective of fine-tuning on labelled texts."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import optax

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.models.model import classified_reads
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training.objectives.base import Objective


@dataclasses.dataclass(frozen=True, eq=False)
class Classification(Objective):
    """Cross-entropy for integer labels, or squared error for real-valued labels.

    The prediction is read at each text's first token or, in a causal model, at the last token that is not padding. The
    weights must include a `classifier` head.

    Attributes:
        labels: a label for each text of the corpus. The loss reads the labels from the batch, so different tasks can
            share a compiled step.
    """

    labels: Annotated[np.ndarray, DATA]

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        return sentences, classified_reads(model, sentences, self.labels[indices])

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        logits = forward.class_logits(params, batch, train=True)
        if jnp.issubdtype(batch.labels.dtype, jnp.floating):
            return jnp.square(logits[:, 0] - batch.labels)
        return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels))
