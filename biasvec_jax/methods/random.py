"""A control: noise of the bias vector's size."""

from biasvec_jax import randomness, vectors
from biasvec_jax.methods.base import Edit, Fitted
from biasvec_jax.methods.bias_vector import BiasVector


class Random(BiasVector):
    """Subtracts a random vector with the bias vector's norm in each leaf, seeded by the seed and the category.

    Each category needs a direction of its own, or a combination of categories would be no control.
    """

    is_control = True
    takes_low_rank = True

    def edit(self, fitted: Fitted) -> Edit:
        (vector,) = fitted
        seed = randomness.fold(fitted.seed or 0, str(fitted.category))
        return Edit(vectors.random_like(vector, int(seed)))
