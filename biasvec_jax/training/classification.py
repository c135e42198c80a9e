"""Fine-tuning an encoder with a new head on labelled texts."""

import logging

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.batching.packing import Sequences
from biasvec_jax.inference import Forward
from biasvec_jax.inference.interventions import InterventionLike, as_intervention
from biasvec_jax.models import Model
from biasvec_jax.settings import Recipe
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import loop, token_keys
from biasvec_jax.training.checkpoints import Resume
from biasvec_jax.training.objectives import Classification
from biasvec_jax.training.problem import Problem

log = logging.getLogger(__name__)


def with_new_head(model: Model, params: Params, num_classes: int, seed: int) -> Params:
    """Returns a classifier's initial weights: the encoder in `params`, any pretrained pooler, and a random head."""
    config = model.config
    pooler_key, head_key = jax.random.split(jax.random.key(seed))

    def dense(key: jax.Array, size: int, has_bias: bool) -> Params:
        kernel = config.init_std * jax.random.normal(key, (config.hidden_size, size))
        return {"kernel": kernel, "bias": jnp.zeros(size)} if has_bias else {"kernel": kernel}

    weights = pretrained_part(model, params) | {"classifier": dense(head_key, num_classes, config.pooler)}
    if config.pooler and "pooler" not in weights:
        if (model.family.pooler or config.pooler_is_transform) and not model.pooler:
            log.warning("%s stores no pooler, so the classifier's pooler is initialised randomly.", model.name)
        weights["pooler"] = model.pooler or dense(pooler_key, config.hidden_size, config.has_bias("transform"))
    if config.pooler_is_transform and "pooler_norm" not in weights:
        bias = {"bias": jnp.zeros(config.hidden_size)} if config.has_bias("norm") else {}
        weights["pooler_norm"] = {"scale": jnp.ones(config.hidden_size)} | bias
    return weights


def pretrained_part(model: Model, params: Params) -> Params:
    """Returns the part of a language model's weights that a classifier reuses."""
    weights = {"encoder": params["encoder"]}
    if model.config.pooler_is_transform and "lm_head" in params:
        weights |= {"pooler": params["lm_head"]["transform"], "pooler_norm": params["lm_head"]["norm"]}
    return weights


def fine_tune(
    model: Model,
    weights: Params,
    sequences: Sequences,
    labels: np.ndarray,
    recipe: Recipe,
    seed: int,
    intervention: InterventionLike = None,
    resume: Resume | None = None,
) -> Params:
    """Trains a classifier's `weights`. The intervention stays fixed, and applies throughout."""
    return loop.fit(problem(model, sequences, labels, recipe, seed, intervention), weights, resume)[0]


def problem(
    model: Model,
    sequences: Sequences,
    labels: np.ndarray,
    recipe: Recipe,
    seed: int,
    intervention: InterventionLike = None,
) -> Problem:
    """Returns the `Problem` that `fine_tune` passes to the training loop."""
    forward = Forward(model.config, recipe.precision, as_intervention(intervention))
    return Problem(model, forward, Classification(labels), token_keys.identify(sequences), recipe, seed)
