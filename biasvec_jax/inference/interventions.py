"""Interventions: changes that a debiasing method makes to the forward pass, as opposed to the weights."""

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
    """A function that is applied to the last hidden state, to the output probabilities, or to both.

    Bind any arrays that a function needs with `jax.tree_util.Partial`. JAX then traces the arrays, so changing their
    values does not cause a recompilation.

    Attributes:
        hidden: transforms each token's last hidden state [M, H], before any pooling or head.
        log_probs: transforms the log-probabilities over the vocabulary [M, V]. The result is normalised again.
        prefix: if set, each sentence is run a second time with this text in front of it, and `log_probs` receives the
            log-probabilities of that pass as a second argument.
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


# The forms of intervention that every scorer accepts. An array is a matrix [H, H] that multiplies the last hidden
# state.
InterventionLike = Intervention | Projection | jax.Array | np.ndarray | None


def as_intervention(given: InterventionLike) -> Intervention:
    """Converts any `InterventionLike` to an `Intervention` that can be passed to a jitted function."""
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
