"""Writing other weights in a model's place, as a Hugging Face folder or a PEFT adapter."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from biasvec_jax import files, tensors, versions
from biasvec_jax.checks import require_choice
from biasvec_jax.deferred import HALF_PRECISION
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.files import Json
from biasvec_jax.models import adapters, hub
from biasvec_jax.models.model import Model
from biasvec_jax.settings import Dtype

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # Of config.json, in transformers 5 and before it.


def save(
    model: Model,
    params: tensors.Tree,
    path: files.StrPath,
    *,
    provenance: Json | None = None,
    extra_files: Mapping[str, str] | None = None,
    overwrite: bool = False,
    dtype: Dtype = "float32",
) -> None:
    """Writes a Hugging Face folder that holds a model with other weights.

    Args:
        model: gives the config, the tokenizer, any sentence-transformers modules and every tensor that `params` lacks,
            as they were.
        params: the weights, which are written a tensor at a time.
        path: the folder. It appears whole or not at all.
        provenance: how the weights were made. It comes back as `Model.provenance`.
        extra_files: the text of further files, by name.
        overwrite: whether to replace an exported model at `path`. Nothing else is ever replaced.
        dtype: what the weights are rounded to. The config then names it, so that transformers loads them as they are.
    """
    require_choice("dtype", dtype, Dtype)
    check_destination(path, overwrite, model)
    if not hub.hub_id(model.source) and model._folder.is_dir() and (left_out := hub.files_left_out(model._folder)):
        log.warning("%s gets no copy of these files of %s: %s.", path, model.name, some(left_out, 20))
    contents = dict(model._all_side_files) | _notes(provenance, extra_files)
    config = json.loads(contents["config.json"])
    named = {key: dtype for key in _DTYPE_KEYS if config.get(key) not in (None, dtype)}
    if named:
        contents["config.json"] = json.dumps(config | named, indent=2).encode() + b"\n"
    _write(path, _WEIGHTS, model._layout.to_tensors(tensors.plain(params), np.dtype(dtype)), contents)


def save_adapter(
    model: Model,
    change: tensors.Tree,
    path: files.StrPath,
    *,
    provenance: Json | None = None,
    extra_files: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a PEFT LoRA adapter that adds a low-rank `change` to the model. The other arguments are as for `save`."""
    check_destination(path, overwrite, model)
    stored, config = adapters.contents(model, tensors.plain(change))
    _write(path, adapters.WEIGHTS, stored, {adapters.CONFIG: config.encode()} | _notes(provenance, extra_files))


def usual_half_precision(model: Model) -> np.dtype | None:
    """The half precision that a model's config names, and that its users therefore load it in."""
    named = [model._hf_config.get(key) for key in _DTYPE_KEYS]
    return next((dtype for dtype in HALF_PRECISION if dtype.name in named), None)


def _notes(provenance: Json | None, extra_files: Mapping[str, str] | None) -> dict[str, bytes]:
    texts = dict(extra_files or {}) | ({hub.PROVENANCE: versions.stamp("model", provenance)} if provenance else {})
    return {name: text.encode() for name, text in texts.items()}


def _write(path: files.StrPath, weights_file: str, stored: Mapping[str, Any], contents: Mapping[str, bytes]) -> None:
    with files.atomic(path) as folder:
        folder.mkdir()
        tensors.write(folder / weights_file, stored, {"format": "pt"})
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        for module in hub.module_folders(folder):  # Some releases of the library want even an empty one.
            (folder / module).mkdir(parents=True, exist_ok=True)


def check_destination(path: files.StrPath, overwrite: bool, *inputs: Model) -> None:
    """Refuses a path that `save` would refuse. Even on request, it replaces nothing but another model's files."""
    files.check_output(path, overwrite)
    path = files.real(path)
    if not path.exists():
        return
    if path.samefile(".") or os.path.ismount(path):
        raise BiasVecError(
            f"{path} is the current folder or a mount point, which cannot be replaced. Name a new folder."
        )
    if any(path.samefile(model._folder) for model in inputs):
        raise BiasVecError(f"{path} is the model that is being read. Choose another path.")
    others = _others_in(path) if path.is_dir() else [path.name]
    if others or (any(path.iterdir()) and not (path / _WEIGHTS).exists() and not (path / adapters.WEIGHTS).exists()):
        raise BiasVecError(
            f"{path} is not an exported model and nothing else ({some(others) or 'it has no weights'}), "
            "so it will not be replaced. Choose another path."
        )


def _others_in(folder: Path) -> list[str]:
    """The entries that no export would have written."""
    kept = [*hub.side_files(folder), *hub.module_folders(folder)]
    ours = {_WEIGHTS, "loss.csv", hub.CARD, hub.PROVENANCE, *(Path(path).parts[0] for path in kept)}
    if adapters.is_adapter(folder):
        ours |= {adapters.CONFIG, adapters.WEIGHTS}
    return [entry.name for entry in folder.iterdir() if entry.name not in ours]
