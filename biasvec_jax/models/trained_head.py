"""Reads the classification head from the checkpoint of a fine-tuned classifier."""

from typing import NamedTuple

import numpy as np

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models.config import Config
from biasvec_jax.models.conversion import Layout
from biasvec_jax.storage import tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class TrainedHead(NamedTuple):
    """A classification head: the weights that `Forward.class_logits` needs besides the encoder's, and the labels.

    Attributes:
        classes: the class name of each logit.
        problem: the `problem_type` of transformers: `SINGLE_LABEL`, `MULTI_LABEL` or `REGRESSION`.
    """

    params: Params
    classes: tuple[str, ...]
    problem: str = SINGLE_LABEL


def is_stored(layout: Layout) -> bool:
    """Whether the checkpoint has a trained output layer for a downstream task of any kind."""
    return f"{layout.family.classifier['classifier']}.weight" in layout.carried


def read(layout: Layout, hf_config: Json, config: Config, name: str) -> TrainedHead:
    """Reads the head, or raises an error if the model is not a sequence classifier. `name` appears in errors."""
    if not is_stored(layout):
        raise BiasVecError(
            f"{name} has no trained classifier head. Name a fine-tuned classifier, or its base with --onto=CLASSIFIER. "
            "To train a head, use `biasvec glue`."
        )
    kinds = hf_config.get("architectures") or []
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise BiasVecError(f"{name} is a {some(kinds)}, and only a classifier of whole texts can be scored.")
    num_classes = len(layout.carried[f"{layout.family.classifier['classifier']}.weight"])
    problem = hf_config.get("problem_type") or (REGRESSION if num_classes == 1 else SINGLE_LABEL)
    return TrainedHead(_weights(layout, config, num_classes, name), _class_names(hf_config, num_classes, name), problem)


def _weights(layout: Layout, config: Config, num_classes: int, name: str) -> Params:
    width = config.hidden_size
    shapes = {  # Each module's stored weight shape, and whether the module has a bias.
        "pooler": ((width, width), config.has_bias("transform")),
        "pooler_norm": ((width,), config.has_bias("norm")),
        "classifier": ((num_classes, width), config.pooler),
    }

    def stored(tensor: str, shape: tuple[int, ...]) -> np.ndarray:
        if tensor not in layout.carried or layout.carried[tensor].shape != shape:
            raise BiasVecError(f"The classifier head of {name} needs a tensor {tensor} of shape {list(shape)}.")
        return layout.carried[tensor].astype(np.float32)

    leaves = {}
    for module, stored_name in layout.family.classifier.items():
        shape, has_bias = shapes[module]
        leaves[f"{module}/{'kernel' if len(shape) == 2 else 'scale'}"] = stored(f"{stored_name}.weight", shape).T
        if has_bias:
            leaves[f"{module}/bias"] = stored(f"{stored_name}.bias", shape[:1])
    return tensors.unflatten(leaves)


def _class_names(hf_config: Json, num_classes: int, name: str) -> tuple[str, ...]:
    numbers = list(map(str, range(num_classes)))
    named = hf_config.get("id2label") or {number: f"LABEL_{number}" for number in numbers}
    if sorted(named) != sorted(numbers) or len(set(named.values())) < num_classes:
        raise BiasVecError(
            f"id2label in the config of {name} must give each of its {num_classes} classes its own name."
        )
    return tuple(str(named[number]) for number in numbers)
