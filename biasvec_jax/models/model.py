"""A pretrained model: loading it, and exporting other weights in its place."""

import copy
import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import jax

from biasvec_jax import devices, files, tensors, versions
from biasvec_jax.data import reading
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.files import Json
from biasvec_jax.models import conversion, hub, layers
from biasvec_jax.models.config import Config
from biasvec_jax.models.families import FAMILIES, Family
from biasvec_jax.models.tokenizer import Tokenizer
from biasvec_jax.results import health
from biasvec_jax.tensors import Params

log = logging.getLogger(__name__)

_PROVENANCE = "biasvec.json"


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A checkpoint as it was loaded. Edited weights are passed around beside it, as plain pytrees.

    Attributes:
        name: the Hub id or the folder, as it was given.
        source: the same, pinned: `id@commit`, or an absolute path.
        params: float32 weights, as `{"encoder": ..., "lm_head": ...}`. The head may be absent.
        provenance: how this package made the model. Empty for any other.
    """

    name: str
    source: str
    config: Config = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    provenance: Json = dataclasses.field(repr=False)
    _folder: Path = dataclasses.field(repr=False)
    _side_files: Mapping[str, bytes] = dataclasses.field(repr=False)
    _layout: conversion.Layout = dataclasses.field(repr=False)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder, self.config)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of `params`: the same for the same weights, however and wherever they were stored."""
        return tensors.fingerprint(self.params)

    @functools.cached_property
    def identity(self) -> str:
        """A hash of all that results depend on: the weights, the pooler, the config and the tokenizer."""
        tokenizer = {
            name: hashlib.sha256(content).hexdigest()
            for name, content in self._side_files.items()
            if name in hub.TOKENIZER_FILES
        }
        pooler = tensors.fingerprint(self.pooler or {})
        config = versions.counted_fields(self.config, versions.CONFIG_FIELDS)
        return files.digest([self.fingerprint, pooler, config, tokenizer])

    @property
    def family(self) -> Family:
        return self._layout.family

    @property
    def pooler(self) -> Params | None:
        return self._layout.pooler()

    @property
    def has_tokenizer(self) -> bool:
        return any(name in self._side_files for name in hub.VOCABULARIES)

    @property
    def has_lm_head(self) -> bool:
        return "lm_head" in self.params or self.config.head_activation is None

    def require_lm_head(self, purpose: str) -> None:
        """Refuses a model that cannot predict tokens. `purpose` says in the message what needed that."""
        if not self.has_lm_head:
            raise BiasVecError(f"{self.name} has no masked-LM head, which {purpose} needs. Use its pretrained base.")


def load(name: files.StrPath) -> Model:
    """Loads a model of one of the `FAMILIES`.

    Args:
        name: a Hugging Face folder, or a Hub id with an optional `@revision`.

    Returns:
        The model, with float32 weights on the default device.
    """
    model = read(name)
    return dataclasses.replace(model, params=jax.device_put(model.params))


def on_devices(model: Model) -> Model:
    """The same model with a copy of its weights on every device of this process, as scoring and training want them."""
    return _holding(model, devices.place(model.params, devices.local_mesh()))


def own_copy(model: Model) -> Model:
    """The same model, for code that may assign to the dicts of its weights."""
    return _holding(model, tensors.own_copy(model.params))


def _holding(model: Model, same_params: Params) -> Model:
    copied = copy.copy(model)  # It keeps the tokenizer and the hashes, if they are computed.
    object.__setattr__(copied, "params", same_params)
    return copied


def read(name: files.StrPath) -> Model:
    """`load`, but the weights are NumPy arrays and take no room on a device."""
    name = str(name)
    folder, source = hub.locate(name)
    family, hf_config, config = _read_config(folder / "config.json")
    stored = {key: value for file in hub.weight_files(folder) for key, value in tensors.read(file)[0].items()}
    params, layout = conversion.from_tensors(stored, family, hf_config, config, name)
    present = [file for file in ("config.json", *hub.SIDE_FILES) if (folder / file).exists()]
    record = folder / _PROVENANCE
    provenance = versions.unstamp("model", record.read_bytes(), record) if record.exists() else {}
    verdict = provenance.get("health")
    if verdict in (health.DAMAGED, health.COLLAPSED):
        log.warning("%s was %s when it was exported, so its low scores are no evidence of less bias.", name, verdict)
    return Model(
        name=name if Path(name).expanduser().is_dir() else name.partition("@")[0],
        source=source,
        config=config,
        params=params,
        provenance=provenance,
        _folder=folder,
        _side_files={file: (folder / file).read_bytes() for file in present},
        _layout=layout,
    )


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
        model: gives the config, the tokenizer and every tensor that `params` lacks, as they were.
        params: the weights, which are written in float32.
        path: the folder. It appears whole or not at all.
        provenance: how the weights were made. It comes back as `Model.provenance`.
        extra_files: the text of further files, by name.
        overwrite: whether to replace an exported model at `path`. Nothing else is ever replaced.
    """
    check_destination(path, overwrite, model)
    contents = dict(model._side_files) | {name: text.encode() for name, text in (extra_files or {}).items()}
    if provenance:
        contents[_PROVENANCE] = versions.stamp("model", provenance).encode()
    hf_config = json.loads(contents["config.json"])
    dtype = hf_config.get("dtype") or hf_config.get("torch_dtype")
    if dtype not in (None, "float32"):
        log.warning("The config of %s asks for %s, which can round a small edit away: load it as float32.", path, dtype)
    with files.atomic(path) as folder:
        folder.mkdir()
        tensors.write(folder / "model.safetensors", model._layout.to_tensors(tensors.plain(params)), {"format": "pt"})
        for name, content in contents.items():
            (folder / name).write_bytes(content)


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
    ours = ("config.json", "model.safetensors", "README.md", "loss.csv", _PROVENANCE, *hub.SIDE_FILES)
    others = [entry.name for entry in path.iterdir() if entry.name not in ours] if path.is_dir() else [path.name]
    if others or (any(path.iterdir()) and not (path / "model.safetensors").exists()):
        raise BiasVecError(
            f"{path} is not an exported model and nothing else ({some(others) or 'it has no weights'}), "
            "so it will not be replaced. Choose another path."
        )


def _read_config(path: Path) -> tuple[Family, Json, Config]:
    given = reading.read_json(path)
    model_type = str(given.get("model_type")) if isinstance(given, dict) else "None"
    if model_type not in FAMILIES:
        raise BiasVecError(f"{path}: the model_type is {model_type!r}. Supported: {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    hf_config = family.defaults | given
    for key, value in family.fixed.items():
        if hf_config.get(key, value) != value:
            raise BiasVecError(f"{path}: {key} is {hf_config[key]!r}, and only {value!r} is supported.")
    try:
        config = family.config(hf_config)
    except KeyError as error:
        raise BiasVecError(f"{path} does not give {error}.") from error
    if config.num_heads < 1 or config.hidden_size % config.num_heads:
        raise BiasVecError(f"{path}: {config.num_heads} attention heads do not divide a width of {config.hidden_size}.")
    if config.activation not in layers.ACTIVATIONS:
        raise unknown(f"activation in {path}:", config.activation, layers.ACTIVATIONS)
    return family, hf_config, config
