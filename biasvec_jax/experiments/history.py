"""Whether a model already has a vector, according to what its export recorded."""

import math

from biasvec_jax import vectors
from biasvec_jax.models import Model
from biasvec_jax.models.model import edits_of
from biasvec_jax.storage.files import Json
from biasvec_jax.vectors import Vector


def edits_with(vector: Vector, model: Model) -> list[Json]:
    """Returns the model's edits that used this vector. One with no recorded hash is matched by its base and norm."""

    def is_same(edit: Json) -> bool:
        if edit["vector_fingerprint"]:
            return edit["vector_fingerprint"] == vector.fingerprint
        norms = (float(vectors.norm(tree)) for tree in (vector, {"encoder": vector["encoder"]}))
        return edit["base"] == vector.base and any(math.isclose(edit["norm"], norm, rel_tol=1e-5) for norm in norms)

    return list(filter(is_same, edits_of(model)))
