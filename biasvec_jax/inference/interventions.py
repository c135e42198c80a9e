"""Changes to the forward pass, which a method can make beside changing the weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial

from biasvec_jax.models import products
from biasvec_jax.vectors.storage import Stored

Map = Callable[..., jax.Array]


class Intervention(struct.PyTreeNode):
    """A map of the last hidden state, of the output probabilities, or of both.

    Bind a map's arrays with `jax.tree_util.Partial`. They are then traced, so other arrays compile nothing.

    Attributes:
        hidden: from each token's last hidden state [M, H] to another, before any pooling or head.
        log_probs: from the log-probabilities over the vocabulary [M, V] to others, which are normalised again.
        prefix: a text. Each sentence is then also run with that before it, and `log_probs` gets the log-probabilities
            of that pass as a second argument.
    """

    hidden: Map | None = None
    log_probs: Map | None = None
    prefix: str | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def affine(cls, matrix: jax.Array | np.ndarray, offset: jax.Array | np.ndarray | None = None) -> "Intervention":
        """Returns the map h ↦ h `matrix` + `offset` of the last hidden state, from arrays [H, H] and [H]."""
        return cls(hidden=Partial(multiply_and_add, matrix, offset))


class Projection(Stored):
    """A fitted affine map of the last hidden state. Its tree has a `matrix` [H, H], and may have an `offset` [H]."""

    KIND = "projection"

    @property
    def matrix(self) -> jax.Array:
        return self.tree["matrix"]


# What every scorer takes beside the weights. An array is a matrix [H, H] that multiplies the last hidden state.
InterventionLike = Intervention | Projection | jax.Array | np.ndarray | None


def as_intervention(given: InterventionLike) -> Intervention:
    """Any way of giving an intervention, as one that can be an argument of a jitted function."""
    if given is None:
        return Intervention()
    if isinstance(given, Projection):
        return Intervention.affine(given.matrix, given.tree.get("offset"))
    if isinstance(given, Intervention):
        return Intervention(_as_pytree(given.hidden), _as_pytree(given.log_probs), given.prefix)
    return Intervention.affine(given)


def multiply_and_add(matrix: jax.Array, offset: jax.Array | None, hidden: jax.Array) -> jax.Array:
    product = products.einsum("ti,io->to", hidden, matrix, "float32")
    return product if offset is None else product + jnp.asarray(offset)


def _as_pytree(function: Map | None) -> Map | None:
    return function if function is None or isinstance(function, Partial) else Partial(function)
