"""The edits that a model already has, as its export recorded them."""

import math

from biasvec_jax import vectors
from biasvec_jax.files import Json
from biasvec_jax.models import Model
from biasvec_jax.vectors import Vector

_FACTS = ("method", "category", "seed", "lambda", "base", "norm", "vector_fingerprint", "health")


def of(model: Model) -> list[Json]:
    """Each edit, the earliest first. A model that was only trained further adds none."""
    made = model.provenance
    own = [{name: made.get(name) for name in _FACTS}] if "lambda" in made else []
    return [*made.get("history", ()), *own]


def edits_with(vector: Vector, model: Model) -> list[Json]:
    """The model's edits that used this vector. The first release recorded only a vector's base and norm."""

    def is_same(edit: Json) -> bool:
        if edit["vector_fingerprint"]:
            return edit["vector_fingerprint"] == vector.fingerprint
        norms = (float(vectors.norm(tree)) for tree in (vector, {"encoder": vector["encoder"]}))
        return edit["base"] == vector.base and any(math.isclose(edit["norm"], norm, rel_tol=1e-5) for norm in norms)

    return list(filter(is_same, of(model)))
