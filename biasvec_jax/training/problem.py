"""What the training loop is given."""

import dataclasses

import optax

from biasvec_jax.batching.packing import Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.settings import Recipe
from biasvec_jax.training.objectives import Objective


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """All that decides where training takes some weights.

    Attributes:
        model: the base, for its config and tokenizer.
        forward: the pass that the loss is given, with this run's dropout, precision and intervention.
        sentences: the corpus, with each token's key from `token_keys.identify`.
        optimizer: in place of the recipe's AdamW.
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
