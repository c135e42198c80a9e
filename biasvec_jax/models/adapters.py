"""Reads and writes PEFT LoRA adapters as low-rank changes to a model's weights."""

import json
import logging
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models import conversion, hub
from biasvec_jax.models.families.base import Unsupported, require_option
from biasvec_jax.models.model import Model
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.deferred import LowRank, Unread
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = hub.ADAPTER, "adapter_model.safetensors"

_WRAPPER = "base_model.model."
# The supported values of PEFT's options. With any other value, the adapter is not a plain sum of low-rank products, or
# its initialisation has modified the base model's weights.
_PLAIN_LORA: Mapping[str, list[object]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
    "use_dora": [False],
    "use_qalora": [False],
    "alora_invocation_tokens": [None],
    "layer_replication": [None],
}


def is_adapter(path: files.StrPath) -> bool:
    """Whether a folder holds an adapter and no full weights."""
    folder = files.real(path)
    return (folder / CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def base_name(folder: files.StrPath) -> str:
    """Returns the base model that an adapter's config names, in the form that `models.load` accepts."""
    config = _config(files.real(folder))
    if not config.get("base_model_name_or_path"):
        raise BiasVecError(
            f"The adapter in {folder} names no base model. Convert it to a vector with `biasvec vector --model=BASE "
            "--tuned=ADAPTER`."
        )
    return "@".join(filter(None, (config["base_model_name_or_path"], config.get("revision"))))


def warn_of_another_base(folder: files.StrPath, base: Model) -> None:
    """Warns if the adapter's config names a base model other than `base`.

    A base model and its instruction-tuned version have the same shapes, so only the name can reveal a mix-up.
    """
    named = _config(files.real(folder)).get("base_model_name_or_path")
    if named and named != base.name and str(files.real(named)) != base.source:
        log.warning(
            "%s says that it was trained on %s, but it will be treated as a change to %s.", folder, named, base.name
        )


def read(folder: files.StrPath, base: Model) -> Params:
    """Returns the change that an adapter makes to `base`, as a tree with the structure of the base's weights.

    Any tensor that is not a LoRA factor of a linear layer is an error.
    """
    root = files.real(folder)
    config, stored = _config(root), tensors.read(root / WEIGHTS)[0]
    shapes, changes = tensors.shapes(base.params), {}
    for path, module in _modules(base).items():
        # PEFT may have wrapped the base with or without its head. The module names have the prefix only with the head.
        bare = module.removeprefix(base.family.prefix)
        for name in dict.fromkeys((base.family.prefix + bare, bare)):
            keys = [f"{_WRAPPER}{name}.lora_{letter}.weight" for letter in "AB"]
            if not all(key in stored for key in keys):
                continue
            down, up = (stored.pop(key).astype(np.float32).T for key in keys)
            if _targets_parameter(config, name) and not base.family.transposed:
                # With `target_parameters`, PEFT treats the weight of any kind of module as [outputs, inputs].
                down, up = up.T, down.T
            if down.shape[1] != len(up) or (len(down), up.shape[1]) != shapes[path]:
                raise BiasVecError(f"The factors of {name} in {folder} do not have the shape of {base.name}'s weight.")
            changes[path] = LowRank(down, up * np.float32(_scale(config, name, rank=len(up))))
    if stored or not changes:
        raise BiasVecError(
            f"{folder} is not just LoRA on the linear layers of {base.name}: it has {some(stored) or 'no tensors'}. "
            + _how_to_merge(base, stored)
        )
    return tensors.unflatten({path: changes.get(path, Unread.zeros(shape)) for path, shape in shapes.items()})


def _how_to_merge(base: Model, unexpected: Collection[str]) -> str:
    """Returns advice on merging an unsupported adapter into its base.

    Tied embeddings need extra steps: merging into the input or the output embeddings would change both, although the
    adapter changes only one of them.
    """
    tables = (base.family.decoder, base._layout.names[conversion.WORD_EMBEDDINGS][0].removeprefix(base.family.prefix))
    adapts_embeddings = any(f"{table.removesuffix('weight')}lora_" in name for table in tables for name in unexpected)
    if not (base.config.tied_decoder and adapts_embeddings):
        return (
            "Merge the adapter with peft's merge_and_unload(), save the merged model in float32, and give that model "
            "to `biasvec vector`."
        )
    return (
        "The base model ties its input and output embeddings, but the adapter changes only one of them, so a direct "
        "merge would give a different model. Untie them first: give `model.get_output_embeddings().weight` a clone "
        "of itself as a new Parameter, set `model.config.tie_word_embeddings = False`, and save the result as the "
        "base. Merge the adapter into that copy, save it in float32, and give both models to `biasvec vector`."
    )


def require_low_rank(change: Params) -> dict[str, LowRank]:
    """Returns the low-rank leaves by path. Raises an error if there are none, or if any other leaf is nonzero."""
    leaves = tensors.flatten(change)
    low_rank = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, LowRank)}
    others = [path for path, leaf in leaves.items() if path not in low_rank and np.any(leaf)]
    if others or not low_rank:
        raise BiasVecError(
            f"An adapter holds only low-rank changes, and this vector is dense at {some(others)}. Train with "
            "--lora_rank and combine by sum or mean, or export the whole model."
        )
    return low_rank


def contents(base: Model, change: Params) -> tuple[dict[str, np.ndarray], str]:
    """Returns the tensors and the JSON config of an adapter that adds `change` to the base."""
    low_rank, modules = require_low_rank(change), _modules(base)
    rank, stored = max(leaf.rank for leaf in low_rank.values()), {}
    for path, leaf in low_rank.items():
        unused = (0, rank - leaf.rank)
        stored[f"{_WRAPPER}{modules[path]}.lora_A.weight"] = np.asarray(jnp.pad(leaf.down.T, (unused, (0, 0))))
        stored[f"{_WRAPPER}{modules[path]}.lora_B.weight"] = np.asarray(jnp.pad(leaf.up.T, ((0, 0), unused)))
    repository = hub.hub_id(base.source)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if base.config.causal and _has_head(base) and not base.has_trained_head else None,
        "base_model_name_or_path": repository or base.source,
        "revision": base.source.partition("@")[2] if repository else None,
        "r": rank,
        "lora_alpha": rank,  # PEFT scales the product by lora_alpha / r, which is then 1.
        "target_modules": sorted(modules[path] for path in low_rank),
        "fan_in_fan_out": not base.family.transposed,
        "inference_mode": True,
    }
    return stored, json.dumps(config, indent=2) + "\n"


def _config(folder: Path) -> Json:
    config = reading.read_json(folder / CONFIG)
    if not isinstance(config, dict) or "lora_alpha" not in config:
        raise BiasVecError(f"{folder / CONFIG} gives no lora_alpha. Of PEFT's adapters, only LoRA is supported.")
    try:
        for key, allowed in _PLAIN_LORA.items():
            require_option(key, config.get(key, allowed[0]), allowed)
    except Unsupported as error:
        raise Unsupported(f"{folder / CONFIG}: {error}") from error
    return config


def _has_head(model: Model) -> bool:
    """Whether the model is normally loaded with a head.

    A tied language-model head needs no tensor of its own, so if the config lists `architectures`, that list decides.
    """
    if model.has_sentence_modules and not model.has_trained_head:  # sentence-transformers loads the bare encoder.
        return False
    classes = model._hf_config.get("architectures")
    if classes:
        return any(re.search("For|LMHead", name) for name in classes)
    return model.has_lm_head or model.has_trained_head


def _modules(model: Model) -> dict[str, str]:
    """Maps the path of each kernel to the name of its PyTorch module.

    If the model is loaded with a head, the encoder's module names have the family's prefix, even when the tensor names
    in the checkpoint do not.
    """
    prefix = model.family.prefix if _has_head(model) else ""
    modules = {}
    for path, (tensor, *_) in model._layout.names.items():
        if path.endswith("/kernel"):
            module = tensor.removesuffix(".weight")
            modules[path] = prefix + module.removeprefix(model.family.prefix) if path.startswith("encoder/") else module
    return modules


def _targets_parameter(config: Json, module: str) -> bool:
    return any(f".{module}.weight".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _scale(config: Json, module: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    if _targets_parameter(config, module):
        module += ".weight"  # PEFT then matches the patterns against the parameter's name.
    own = [alpha for pattern, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    return (own[0] if own else config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
