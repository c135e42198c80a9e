"""Measures how much half-precision rounding distorts a vector or an edit.

Rounding to bfloat16 or float16 can move the weights further than a short fine-tuning run does.
"""

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.errors import BiasVecError
from biasvec_jax.models import Model
from biasvec_jax.storage.deferred import HALF_PRECISION
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import algebra
from biasvec_jax.vectors.filters import EVERYTHING, Filter
from biasvec_jax.vectors.leafwise import map_leaves

log = logging.getLogger(__name__)

# If rounding the base model accounts for a fifth of a vector's norm, the fine-tuned weights are √(1 − 0.2²) ≈ 0.98
# times as far from the rounded base as from the exact base.
_MAX_DISTANCE_RATIO = 0.98


def half_precision_of(params: Params) -> np.dtype | None:
    """The half-precision dtype that holds every matrix exactly, whatever its stored dtype. None if neither does."""

    def fits(leaf: Any, dtype: np.dtype) -> bool:
        array = np.asarray(leaf)
        return np.array_equal(array, array.astype(dtype))

    # Only matrices are checked, because LayerNorm parameters are often kept in float32.
    matrices = [leaf for leaf in jax.tree.leaves(params) if len(leaf.shape) == 2]
    return next((dtype for dtype in HALF_PRECISION if all(fits(leaf, dtype) for leaf in matrices)), None)


def share_lost(base: Params, edited: Params, dtype: np.dtype) -> float | None:
    """The error from rounding the edited weights θ' to `dtype`, relative to the size of the edit.

    ‖round(θ') − θ'‖ / ‖θ' − θ‖

    At 1 or more, rounding changes the weights at least as much as the edit does. None if θ' equals θ.
    """
    size = float(algebra.norm(algebra.diff(edited, base, EVERYTHING)))
    return _rounding_error(edited, dtype, EVERYTHING) / size if size else None


def check_tuned(base: Model, tuned: Params, name: str, where: Filter, size: float) -> None:
    """Warns if the fine-tuned weights were rounded to half precision, before or after training.

    `name` is the fine-tuned model's name, and `size` is the norm of its difference from the base. Raises if rounding is
    the only difference.
    """
    dtype = half_precision_of(tuned) or _dtype_before_training(base.params, tuned, where, size)
    if dtype is None:
        return
    if not algebra.norm(algebra.diff(tuned, _rounded(base.params, dtype), where)):
        raise BiasVecError(f"{name} is {base.name} rounded to {dtype}, with no other change. Was it trained?")
    # If the base is already in half precision, rounding it gives no error. The error of each trained weight is then
    # estimated as uniform over the gap between neighbouring half-precision values.
    noise = _rounding_error(base.params, dtype, where) or _expected_rounding_error(tuned, dtype, where)
    log.warning(
        "%s was loaded or saved as %s. That rounding alone has a norm of about %.3g, and the whole vector %.3g. "
        "For a vector without rounding error, load, train and save in float32.",
        *(name, dtype, noise, size),
    )


def _dtype_before_training(base: Params, tuned: Params, where: Filter, size: float) -> np.dtype | None:
    """The half-precision dtype in which the base was loaded for training, if that rounding is much of the vector."""
    for dtype in HALF_PRECISION:
        if algebra.norm(algebra.diff(tuned, _rounded(base, dtype), where)) < _MAX_DISTANCE_RATIO * size:
            return dtype
    return None


def _rounded(params: Params, dtype: np.dtype) -> Params:
    return map_leaves(lambda leaf: leaf.astype(dtype).astype(np.float32), params)


def _rounding_error(params: Params, dtype: np.dtype, where: Filter) -> float:
    errors = map_leaves(lambda leaf: leaf.astype(dtype).astype(np.float32) - leaf, params)
    return float(algebra.norm(algebra.select(errors, where)))


def _expected_rounding_error(params: Params, dtype: np.dtype, where: Filter) -> float:
    spacings = map_leaves(lambda leaf: jnp.spacing(leaf.astype(dtype)).astype(np.float32), params)
    return float(algebra.norm(algebra.select(spacings, where))) / math.sqrt(12)
