"""LoRA (Hu et al. 2022): trains two low-rank factors of each kernel's change, and keeps the base weights frozen.

The factors are a tree `{"down": ..., "up": ...}`, in which both subtrees have the paths of the adapted kernels. A loss
receives the base weights plus the products of the factors, so every objective works unchanged. The layers apply the
factors directly, so the full sum and its gradient are computed only if the loss itself reads those weights.
"""

from typing import Any

import jax
import jax.numpy as jnp

from biasvec_jax import vectors
from biasvec_jax.runtime import randomness
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import LowRank, Unread
from biasvec_jax.storage.tensors import Params

ADAPTED = vectors.kind("kernel") & vectors.path("encoder/layer_*")


def initial_factors(base: Params, rank: int, seed: int) -> Params:
    """Initialises the factors as PEFT does, so that the change starts at zero.

    `down` is uniform within ±1/√inputs, and `up` is zero.
    """
    downs, ups = {}, {}
    for path, (inputs, outputs) in _adapted_shapes(base).items():
        key, bound = jax.random.key(int(randomness.fold("lora", seed, path))), inputs**-0.5
        downs[path] = jax.random.uniform(key, (inputs, rank), minval=-bound, maxval=bound)
        ups[path] = jnp.zeros((rank, outputs))
    return {"down": tensors.unflatten(downs), "up": tensors.unflatten(ups)}


def as_vector(base: Params, factors: Params) -> Params:
    """Returns the LoRA change as a tree with the structure of the base. Leaves that are not adapted are zero."""
    zeros = {path: Unread.zeros(shape) for path, shape in tensors.shapes(base).items()}
    downs, ups = tensors.flatten(factors["down"]), tensors.flatten(factors["up"])
    return tensors.unflatten(zeros | {path: LowRank(downs[path], ups[path]) for path in downs})


def vector_size(base: Params, rank: int) -> int:
    """Returns the size of the float32 factors, in bytes."""
    return 4 * rank * sum(map(sum, _adapted_shapes(base).values()))


def not_adapted(base: Params) -> list[Any]:
    """Returns the base's leaves that LoRA does not adapt. A low-rank vector has dense zeros there."""
    adapted = _adapted_shapes(base)
    return [leaf for path, leaf in tensors.flatten(base).items() if path not in adapted]


def _adapted_shapes(base: Params) -> dict[str, tuple[int, ...]]:
    is_adapted = tensors.flatten(ADAPTED.mask(base))
    return {path: shape for path, shape in tensors.shapes(base).items() if is_adapted[path]}
