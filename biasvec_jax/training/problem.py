"""The inputs of the training loop."""

import dataclasses

import optax

from biasvec_jax.batching.packing import Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.settings import Recipe
from biasvec_jax.training.objectives import Objective


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Everything that determines the result of training, apart from the initial weights.

    Attributes:
        model: the base model, which supplies the config and the tokenizer.
        forward: the forward pass that the loss receives, with this run's dropout, precision and intervention.
        sentences: the tokenized corpus, with each token's random key from `token_keys.identify`.
        optimizer: an optimiser to use instead of the recipe's AdamW.
    """

    model: Model
    forward: Forward
    objective: Objective
    sentences: Sequences
    recipe: Recipe
    seed: int
    optimizer: optax.GradientTransformation | None = None

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.sentences))
