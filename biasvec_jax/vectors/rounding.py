"""How much of an edit half precision takes. It can move weights further than a short run does."""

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

_NEARER = 0.98  # Rounding that is a fifth of a vector leaves the tuned weights so much nearer to the rounded base.


def half_precision_of(params: Params) -> np.dtype | None:
    """The half precision that holds every matrix exactly, whatever they were stored as. None if neither does."""

    def fits(leaf: Any, dtype: np.dtype) -> bool:
        array = np.asarray(leaf)
        return np.array_equal(array, array.astype(dtype))

    matrices = [leaf for leaf in jax.tree.leaves(params) if len(leaf.shape) == 2]  # Norms are often kept in float32.
    return next((dtype for dtype in HALF_PRECISION if all(fits(leaf, dtype) for leaf in matrices)), None)


def share_lost(base: Params, edited: Params, dtype: np.dtype) -> float | None:
    """‖round(θ') − θ'‖ / ‖θ' − θ‖. At 1 or more, rounding does as much as the edit. None if nothing is edited."""
    size = float(algebra.norm(algebra.diff(edited, base, EVERYTHING)))
    return _error(edited, dtype, EVERYTHING) / size if size else None


def check_tuned(base: Model, tuned: Params, name: str, where: Filter, size: float) -> None:
    """Warns if the model `name` was rounded, before its training or after. `size` is its distance from the base."""
    dtype = half_precision_of(tuned) or _rounded_start(base.params, tuned, where, size)
    if dtype is None:
        return
    if not algebra.norm(algebra.diff(tuned, _rounded(base.params, dtype), where)):
        raise BiasVecError(f"{name} is {base.name} rounded to {dtype}, and no more. Was it trained?")
    # A base that is rounded itself shows no error. That of a trained weight is then uniform within its spacing.
    noise = _error(base.params, dtype, where) or _expected_error(tuned, dtype, where)
    log.warning(
        "%s was loaded or saved as %s. That rounding alone has a norm of about %.3g, and the whole vector %.3g. "
        "For a vector without it, load, train and save in float32.",
        *(name, dtype, noise, size),
    )


def _rounded_start(base: Params, tuned: Params, where: Filter, size: float) -> np.dtype | None:
    """The half precision in which the base was loaded for training, if that made a part of the vector that matters."""
    for dtype in HALF_PRECISION:
        if algebra.norm(algebra.diff(tuned, _rounded(base, dtype), where)) < _NEARER * size:
            return dtype
    return None


def _rounded(params: Params, dtype: np.dtype) -> Params:
    return map_leaves(lambda leaf: leaf.astype(dtype).astype(np.float32), params)


def _error(params: Params, dtype: np.dtype, where: Filter) -> float:
    errors = map_leaves(lambda leaf: leaf.astype(dtype).astype(np.float32) - leaf, params)
    return float(algebra.norm(algebra.select(errors, where)))


def _expected_error(params: Params, dtype: np.dtype, where: Filter) -> float:
    spacings = map_leaves(lambda leaf: jnp.spacing(leaf.astype(dtype)).astype(np.float32), params)
    return float(algebra.norm(algebra.select(spacings, where))) / math.sqrt(12)
