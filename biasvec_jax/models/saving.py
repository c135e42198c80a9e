"""Writing other weights in a model's place, as a Hugging Face folder or a PEFT adapter."""

import fnmatch
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models import adapters, hub
from biasvec_jax.models.model import WRITTEN, Model, record_in
from biasvec_jax.settings.checks import require_choice
from biasvec_jax.settings.choices import Dtype
from biasvec_jax.storage import files, tensors, versions
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
# Their exports do not list their files.
_OF_EARLIER_RELEASES = (
    *(_WEIGHTS, adapters.WEIGHTS, adapters.CONFIG, hub.CARD, hub.PROVENANCE, hub.MODULES, *hub.TOKENIZER_FILES),
    *"config.json generation_config.json tokenizer.model chat_template.* LICEN[CS]E* NOTICE* loss.csv".split(),
)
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
    contents: dict[str, bytes | str] = {**model._all_side_files, **(extra_files or {})}
    config = json.loads(contents["config.json"])
    named = {key: dtype for key in _DTYPE_KEYS if config.get(key) not in (None, dtype)}
    if named:
        contents["config.json"] = json.dumps(config | named, indent=2).encode() + b"\n"
    _write(
        path,
        _WEIGHTS,
        model._layout.to_tensors(tensors.plain(params), np.dtype(dtype)),
        contents,
        provenance,
        overwrite,
    )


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
    contents: dict[str, bytes | str] = {adapters.CONFIG: config, **(extra_files or {})}
    if (
        model.has_sentence_modules
    ):  # sentence-transformers takes the modules and the tokenizer from the adapter's folder.
        contents |= {name: content for name, content in model._all_side_files.items() if name != "config.json"}
    _write(path, adapters.WEIGHTS, stored, contents, provenance, overwrite)


def _write(
    path: files.StrPath,
    weights_file: str,
    stored: Mapping[str, Any],
    contents: Mapping[str, bytes | str],
    provenance: Json | None,
    overwrite: bool,
) -> None:
    """The record lists the files, so that a later export knows what it may replace."""
    record = (provenance or {}) | {WRITTEN: sorted([weights_file, hub.PROVENANCE, *contents])}
    with files.atomic(path, overwrite) as folder:
        folder.mkdir()
        tensors.write(folder / weights_file, stored, {"format": "pt"})
        for name, content in {**contents, hub.PROVENANCE: versions.stamp("model", record)}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        for module in hub.module_folders(folder):  # Some releases of the library want even an empty one.
            (folder / module).mkdir(parents=True, exist_ok=True)


def check_destination(path: files.StrPath, overwrite: bool, *inputs: Model) -> None:
    """Refuses a path that `save` would refuse. Even on request, it replaces nothing but an earlier export."""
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
    if others := _not_ours(path) if path.is_dir() else [path.name]:
        raise BiasVecError(
            f"{path} is not an exported model and nothing else: biasvec did not write {some(others)}. So it will not "
            "be replaced. Choose another path."
        )


def _not_ours(folder: Path) -> list[str]:
    """The files of a folder that no export wrote."""
    present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    if hub.PROVENANCE not in present:
        return present
    if written := record_in(folder).get(WRITTEN):
        return [name for name in present if name not in written]
    of_modules = hub.module_file_pattern(folder)
    return [
        name
        for name in present
        if not of_modules.match(name) and not any(fnmatch.fnmatch(name, known) for known in _OF_EARLIER_RELEASES)
    ]
