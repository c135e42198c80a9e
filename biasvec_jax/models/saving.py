"""Exporting a model with new weights, as a Hugging Face folder or a PEFT adapter."""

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
# The files that an export may contain if its record has no list of files, as in the exports of earlier releases.
_OF_EARLIER_RELEASES = (
    *(_WEIGHTS, adapters.WEIGHTS, adapters.CONFIG, hub.CARD, hub.PROVENANCE, hub.MODULES, *hub.TOKENIZER_FILES),
    *"config.json generation_config.json tokenizer.model chat_template.* LICEN[CS]E* NOTICE* loss.csv".split(),
)
_DTYPE_KEYS = ("dtype", "torch_dtype")  # The key in config.json in transformers 5, and in earlier versions.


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
    """Saves a model with new weights as a Hugging Face folder.

    Args:
        model: supplies the config, the tokenizer, any sentence-transformers modules and every tensor that `params`
            lacks. These are copied unchanged.
        params: the weights to save. They are written one tensor at a time.
        path: the output folder. The write is atomic, so the folder appears complete or not at all.
        provenance: a record of how the weights were made. Loading the folder returns it as `Model.provenance`.
        extra_files: additional text files to write, as a mapping from file name to content.
        overwrite: whether to replace an earlier export at `path`. Nothing other than an export is ever replaced.
        dtype: the dtype that the weights are rounded to. The saved config names this dtype, so that transformers loads
            the weights without converting them.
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
    # sentence-transformers loads the modules and the tokenizer from the adapter's folder.
    if model.has_sentence_modules:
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
    """Writes the folder atomically. Its record lists the files, so that a later export knows what it may replace."""
    record = (provenance or {}) | {WRITTEN: sorted([weights_file, hub.PROVENANCE, *contents])}
    with files.atomic(path, overwrite) as folder:
        folder.mkdir()
        tensors.write(folder / weights_file, stored, {"format": "pt"})
        for name, content in {**contents, hub.PROVENANCE: versions.stamp("model", record)}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        for module in hub.module_folders(folder):  # Some sentence-transformers releases need even the empty folders.
            (folder / module).mkdir(parents=True, exist_ok=True)


def check_destination(path: files.StrPath, overwrite: bool, *inputs: Model) -> None:
    """Raises an error if `save` would reject `path`. Even with `overwrite`, only an earlier export may be replaced."""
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
    if others := _foreign_files(path) if path.is_dir() else [path.name]:
        raise BiasVecError(
            f"{path} holds something other than an exported model: biasvec did not write {some(others)}. It will not "
            "be replaced, so choose another path."
        )


def _foreign_files(folder: Path) -> list[str]:
    """Returns the files in `folder` that were not written by an export."""
    present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    if hub.PROVENANCE not in present:
        return present
    if written := record_in(folder).get(WRITTEN):
        return [name for name in present if name not in written]
    module_files = hub.module_file_pattern(folder)
    return [
        name
        for name in present
        if not module_files.match(name) and not any(fnmatch.fnmatch(name, known) for known in _OF_EARLIER_RELEASES)
    ]
