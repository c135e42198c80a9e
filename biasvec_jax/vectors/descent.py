"""Moving a vector from its base to a model that was fine-tuned from that base."""

import logging
import statistics

import jax.numpy as jnp
import numpy as np

from biasvec_jax import tensors
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models import Model
from biasvec_jax.tensors import Params, Tree

log = logging.getLogger(__name__)

# Fine-tuning leaves a kernel's cosine with its base near 1. Models that were pretrained apart have one near 0.
_LEAST_COSINE = 0.5


def fitted_onto(vector: Tree, descendant: Model) -> Params:
    """The vector with the descendant's structure: without the leaves that it lacks, and with zeros for its own."""
    ours, theirs = tensors.flatten(vector), tensors.flatten(descendant.params)
    return tensors.unflatten({path: ours[path] if path in ours else jnp.zeros_like(theirs[path]) for path in theirs})


def require_same_encoder(tree: Tree, base: str, descendant: Model) -> None:
    """Refuses a descendant whose encoder has other leaves or shapes than `tree`, which is of the model named `base`."""
    ours, theirs = tensors.shapes(tree), tensors.shapes(descendant.params)
    shared = ours.keys() & theirs.keys()
    clashes = sorted(
        {path for path, _ in ours.items() ^ theirs.items() if path.startswith("encoder/") or path in shared}
    )
    if clashes:
        raise BiasVecError(f"{descendant.name} does not have the encoder of {base}: see {some(clashes)}.")


def check(base: Model, descendant: Model) -> None:
    """Refuses another architecture, and warns of weights that show no sign of having come from the base."""
    require_same_encoder(base.params, base.name, descendant)
    ours, theirs = tensors.flatten(base.params["encoder"]), tensors.flatten(descendant.params["encoder"])
    cosine = statistics.median(_cosine(ours[path], theirs[path]) for path in ours if path.endswith("/kernel"))
    if not cosine >= _LEAST_COSINE:
        log.warning(
            "%s does not look like a descendant of %s: the median cosine of their kernels is %.2f, where fine-tuning "
            "leaves it near 1. To this model, the vector is probably noise. Make it on the model's own base.",
            *(descendant.name, base.name, cosine),
        )


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second)))
