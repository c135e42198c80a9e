"""Writing other weights in a model's place, as a Hugging Face folder."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from biasvec_jax import files, tensors, versions
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.files import Json
from biasvec_jax.models import hub
from biasvec_jax.models.model import Model

log = logging.getLogger(__name__)


def save(
    model: Model,
    params: tensors.Tree,
    path: files.StrPath,
    *,
    provenance: Json | None = None,
    extra_files: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a Hugging Face folder that holds a model with other weights.

    Args:
        model: gives the config, the tokenizer, any sentence-transformers modules and every tensor that `params` lacks,
            as they were.
        params: the weights, which are written in float32.
        path: the folder. It appears whole or not at all.
        provenance: how the weights were made. It comes back as `Model.provenance`.
        extra_files: the text of further files, by name.
        overwrite: whether to replace an exported model at `path`. Nothing else is ever replaced.
    """
    check_destination(path, overwrite, model)
    contents = dict(model._all_side_files) | {name: text.encode() for name, text in (extra_files or {}).items()}
    if provenance:
        contents[hub.PROVENANCE] = versions.stamp("model", provenance).encode()
    if not hub.hub_id(model.source) and model._folder.is_dir() and (left_out := hub.files_left_out(model._folder)):
        log.warning("%s gets no copy of these files of %s: %s.", path, model.name, some(left_out, 20))
    dtype = model._hf_config.get("dtype") or model._hf_config.get("torch_dtype")
    if dtype not in (None, "float32"):
        log.warning("The config of %s asks for %s, which can round a small edit away: load it as float32.", path, dtype)
    with files.atomic(path) as folder:
        folder.mkdir()
        tensors.write(folder / "model.safetensors", model._layout.to_tensors(tensors.plain(params)), {"format": "pt"})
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
    if others or (any(path.iterdir()) and not (path / "model.safetensors").exists()):
        raise BiasVecError(
            f"{path} is not an exported model and nothing else ({some(others) or 'it has no weights'}), "
            "so it will not be replaced. Choose another path."
        )


def _others_in(folder: Path) -> list[str]:
    """The entries that no export would have written."""
    kept = [*hub.side_files(folder), *hub.module_folders(folder)]
    ours = {"model.safetensors", "loss.csv", hub.CARD, hub.PROVENANCE, *(Path(path).parts[0] for path in kept)}
    return [entry.name for entry in folder.iterdir() if entry.name not in ours]
