"""What the methods that project the last hidden state have in common."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from biasvec_jax.inference import Embedder
from biasvec_jax.inference.interventions import Projection
from biasvec_jax.models import Model
from biasvec_jax.runtime import randomness
from biasvec_jax.storage.files import Json

_MAX_TOKENS = 128


def sample(texts: Sequence[str], size: int, seed: int) -> list[str]:
    """Up to `size` of the texts, in a random order."""
    return [texts[at] for at in randomness.permutation(randomness.fold("sample", seed), len(texts))[:size]]


def embed(model: Model, texts: Sequence[str]) -> np.ndarray:
    """The base's mean-pooled embeddings [N, H], in float64."""
    return Embedder(model, texts, truncate=_MAX_TOKENS)(model.params).astype(np.float64)


def without_directions(model: Model, removed: np.ndarray, record: Json) -> Projection:
    """The projection that removes the orthonormal rows of `removed`. `record` is its provenance."""
    matrix = jnp.asarray(np.eye(removed.shape[1]) - removed.T @ removed, jnp.float32)
    return Projection({"matrix": matrix}, model.name, model.fingerprint, record | {"directions": len(removed)})
