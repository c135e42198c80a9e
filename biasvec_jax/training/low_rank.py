"""LoRA (Hu et al. 2022): training moves two thin factors of each kernel's change, and leaves the base alone.

The factors are a tree `{"down": ..., "up": ...}`, in which each half has the paths of the kernels. A loss is given the
base plus their products, so every objective works unchanged. The layers apply the factors themselves, so that sum and
its gradient are formed only if the loss reads them.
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
    """PEFT's start: `down` is uniform within ±1/√inputs and `up` is zero, so the change begins at zero."""
    downs, ups = {}, {}
    for path, (inputs, outputs) in _adapted_shapes(base).items():
        key, bound = jax.random.key(int(randomness.fold("lora", seed, path))), inputs**-0.5
        downs[path] = jax.random.uniform(key, (inputs, rank), minval=-bound, maxval=bound)
        ups[path] = jnp.zeros((rank, outputs))
    return {"down": tensors.unflatten(downs), "up": tensors.unflatten(ups)}


def as_vector(base: Params, factors: Params) -> Params:
    """The change, with the structure of the base. The leaves that are not adapted are zero."""
    zeros = {path: Unread.zeros(shape) for path, shape in tensors.shapes(base).items()}
    downs, ups = tensors.flatten(factors["down"]), tensors.flatten(factors["up"])
    return tensors.unflatten(zeros | {path: LowRank(downs[path], ups[path]) for path in downs})


def vector_size(base: Params, rank: int) -> int:
    """The bytes of the factors."""
    return 4 * rank * sum(map(sum, _adapted_shapes(base).values()))


def not_adapted(base: Params) -> list[Any]:
    """The leaves at which a low-rank vector has dense zeros."""
    adapted = _adapted_shapes(base)
    return [leaf for path, leaf in tensors.flatten(base).items() if path not in adapted]


def _adapted_shapes(base: Params) -> dict[str, tuple[int, ...]]:
    is_adapted = tensors.flatten(ADAPTED.mask(base))
    return {path: shape for path, shape in tensors.shapes(base).items() if is_adapted[path]}
