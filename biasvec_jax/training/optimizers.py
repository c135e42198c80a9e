"""The default optimiser of a `Recipe`, and helpers that inspect a user's own optimiser."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import optax

from biasvec_jax import vectors
from biasvec_jax.storage.tensors import Params

MAX_GRADIENT_NORM = 1.0


def clipped_adamw(rate: Any, weight_decay: Any) -> optax.GradientTransformation:
    """AdamW with gradient-norm clipping, as in the Hugging Face Trainer. Both arguments may be traced values."""
    # The Trainer applies no weight decay to any parameter with "bias" in its name, which includes MPNet's relative
    # position table.
    decayed: Any = (vectors.kind("kernel", "embedding") & ~vectors.path("*/relative_position/*")).mask
    adamw = optax.adamw(rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=weight_decay, mask=decayed)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        shrink = jnp.minimum(1, MAX_GRADIENT_NORM / (optax.tree.norm(gradient) + 1e-6))  # PyTorch's formula.
        return adamw.update(optax.tree.scale(shrink, gradient), state, params)

    return optax.GradientTransformation(adamw.init, update)


def injected_rate(state: Any) -> Any:
    """Returns the last update's learning rate if `optax.inject_hyperparams` stores it in the state, or else NaN."""
    found = optax.tree.get_all_with_path(state, "learning_rate")
    rates = [value for _, value in found if isinstance(value, jax.Array)]  # A schedule's state has that name too.
    return rates[0] if len(rates) == 1 else jnp.nan


def fingerprint(optimizer: optax.GradientTransformation, params: Params) -> str:
    """Returns a hash of the optimiser's lowered program, including its hyperparameters. It traces, but runs nothing."""

    def first_update(params: Any, loss: jax.Array) -> Any:
        extras = {"value": loss, "grad": params, "value_fn": optax.tree.sum}
        return optax.with_extra_args_support(optimizer).update(params, optimizer.init(params), params, **extras)

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (params, jnp.zeros(())))
    return hashlib.sha256(jax.jit(first_update).lower(*shapes).as_text().encode()).hexdigest()[:16]
