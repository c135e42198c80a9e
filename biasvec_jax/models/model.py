"""The `Model` class, and the functions that load a pretrained checkpoint."""

import copy
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import numpy as np

from biasvec_jax import tuning
from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.models import conversion, hub, layers, sentence_modules, trained_head
from biasvec_jax.models.config import ALWAYS_HASHED, Config
from biasvec_jax.models.families import FAMILIES, Family
from biasvec_jax.models.families.base import Unsupported, require_option
from biasvec_jax.models.sentence_modules import SentenceModules
from biasvec_jax.models.tokenizer import Tokenizer
from biasvec_jax.models.trained_head import TrainedHead
from biasvec_jax.results import health, upgrades
from biasvec_jax.runtime import devices
from biasvec_jax.settings import fields
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.deferred import BFLOAT16
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

log = logging.getLogger(__name__)

WRITTEN = "files"


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A pretrained checkpoint, as it was loaded. Edited weights are separate pytrees that are passed alongside it.

    Attributes:
        name: the Hub id or the folder that the model was loaded from.
        source: the exact location of the checkpoint: `id@commit` for a Hub model, or an absolute path.
        params: the weights, as `{"encoder": ..., "lm_head": ...}`. The head may be absent. They are float32, unless
            `settings.Execution` has another `base_dtype`.
        provenance: the record of how this package made the model. It is empty for a model from anywhere else.
    """

    name: str
    source: str
    config: Config = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    provenance: Json = dataclasses.field(repr=False)
    _folder: Path = dataclasses.field(repr=False)
    _hf_config: Json = dataclasses.field(repr=False)
    _side_files: Mapping[str, bytes] = dataclasses.field(repr=False)
    _layout: conversion.Layout = dataclasses.field(repr=False)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder, self.config)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of `params`. Equal weights have the same fingerprint, however and wherever they were stored."""
        return tensors.fingerprint(self.params)

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the weights, pooler, config and tokenizer, which identifies the model in a store of results."""
        pooler = tensors.fingerprint(self.pooler or {})
        config = fields.changed_or_among(self.config, ALWAYS_HASHED)
        return files.digest([self.fingerprint, pooler, config, tokenizer_hashes(self)])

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
        return "lm_head" in self.params or (self.config.head_activation is None and self.config.tied_decoder)

    def require_lm_head(self, purpose: str) -> None:
        """Raises an error if the model has no language-model head. `purpose` names the feature that needs the head."""
        if not self.has_lm_head:
            kind = "language-model" if self.config.causal else "masked-LM"
            raise BiasVecError(
                f"{self.name} has no {kind} head, which {purpose} needs. Use a checkpoint that has one. To edit "
                "this model, train it with --methods=invariance, or pass it as --onto."
            )

    def require_causal(self, purpose: str) -> None:
        """Raises an error unless the model predicts next tokens. `purpose` names the feature that needs that."""
        if not self.config.causal:
            raise BiasVecError(f"{purpose} needs a causal language model, which {self.name} is not.")
        self.require_lm_head(purpose)

    @property
    def has_trained_head(self) -> bool:
        """Whether the model was fine-tuned for a downstream task of any kind."""
        return trained_head.is_stored(self._layout) or conversion.has_head_for_a_task(self._layout, self._hf_config)

    @functools.cached_property
    def trained_head(self) -> TrainedHead:
        """The classification head of a fine-tuned classifier. Raises an error for any other model."""
        return trained_head.read(self._layout, self._hf_config, self.config, self.name)

    @property
    def has_sentence_modules(self) -> bool:
        """Whether this is a sentence-transformers model.

        For a model with a language-model head, only the files already on disk are checked, and nothing is downloaded.
        """
        return hub.MODULES in (self._side_files if self.has_lm_head else self._all_side_files)

    @functools.cached_property
    def sentence_modules(self) -> SentenceModules:
        """The pooling and other modules of a sentence-transformers model. Raises an error for any other model."""
        if hub.MODULES not in self._all_side_files:
            raise BiasVecError(
                f"{self.name} has no {hub.MODULES}, so it has no pooling of its own. Use --pooling=mean, first or last."
            )
        return sentence_modules.read(self._folder, self.config.hidden_size)

    @functools.cached_property
    def _all_side_files(self) -> Mapping[str, bytes]:
        """`_side_files`, after downloading any that are missing from the Hugging Face cache.

        Only exports and sentence-transformers modules need the complete set.
        """
        if not hub.hub_id(self.source):
            return self._side_files
        hub.complete(self._folder, self.source)
        return hub.side_files(self._folder)


def tokenizer_hashes(model: Model) -> dict[str, str]:
    """Returns the SHA-256 hash of each of the model's tokenizer files, by file name."""
    contents = {name: content for name, content in model._side_files.items() if name in hub.TOKENIZER_FILES}
    # With a tokenizer.json, the SentencePiece file is never read. The model identities in stores of version 1 leave
    # that file out, so this hash must too.
    if "tokenizer.json" in contents:
        contents.pop(hub.SENTENCEPIECE, None)
    # Likewise, stored identities leave out spm.model, so that file counts only if it is the model's only vocabulary.
    if any(name in contents for name in hub.VOCABULARIES if name != hub.SPM):
        contents.pop(hub.SPM, None)
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def classified_reads(model: Model, sequences: Sequences, labels: np.ndarray | None = None) -> Reads:
    """Returns the position in each text that a classification head reads.

    This is the first token or, in a causal model, the last token that is not padding.
    """
    reads = Reads.one_each(sequences, last=False, labels=labels)
    if not model.config.causal:
        return reads
    is_text = sequences.tokens != model._hf_config.get("pad_token_id")
    return reads._replace(positions=np.maximum.reduceat(sequences.positions * is_text, sequences.starts))


def digest_of_heads(model: Model) -> str | None:
    """Returns a hash of the model's trained head and sentence-transformers modules, or None if it has neither.

    `Model.identity` does not cover these parts.
    """
    parts: list[object] = []
    if trained_head.is_stored(model._layout):
        parts += [tensors.fingerprint(dict(model._layout.carried)), model._hf_config.get("id2label")]
    if model.has_sentence_modules:
        contents = model._all_side_files
        module_files = sorted(filter(hub.module_file_pattern(model._folder).match, contents))
        parts += [(name, hashlib.sha256(contents[name]).hexdigest()) for name in module_files]
        parts.append(contents[hub.MODULES].decode())
    return files.digest(parts) if parts else None


def digests_of_heads(models: Iterable[Model]) -> dict[str, str]:
    """Maps each model's identity to its `digest_of_heads`, leaving out the models for which that is None."""
    return {model.identity: digest for model in models if (digest := digest_of_heads(model))}


def load(name: files.StrPath) -> Model:
    """Loads a pretrained model that belongs to one of the `FAMILIES`.

    Args:
        name: a Hugging Face folder, or a Hub id with an optional `@revision`.

    Returns:
        The model, with float32 weights on the default device. Inside a `tuning.using` block, the settings `base_dtype`
        and `fsdp` decide the dtype and the sharding instead.
    """
    model = read(name)
    if jax.process_count() > 1:
        model.fingerprint  # noqa: B018  Hash now: once the weights are sharded, a process may hold only a part.
    return _with_params(model, devices.hold(model.params))


def on_devices(model: Model) -> Model:
    """Returns the model with its weights placed on this process's devices, ready for scoring or training."""
    return _with_params(model, devices.place(model.params, devices.local_mesh()))


def own_copy(model: Model) -> Model:
    """Returns the model with a copy of its nested weight dicts, so that the caller can safely assign to them."""
    return _with_params(model, tensors.own_copy(model.params))


def _with_params(model: Model, same_params: Params) -> Model:
    copied = copy.copy(model)  # A shallow copy keeps the cached tokenizer and hashes.
    object.__setattr__(copied, "params", same_params)
    return copied


def read(name: files.StrPath) -> Model:
    """Loads a model lazily. Unlike in `load`, each weight is an `Unread`, which takes no memory until it is used."""
    name = str(name)
    folder, source = hub.locate(name, check_config=lambda path: _read_config(path, name))
    family, hf_config, config = _read_config(folder / "config.json", name)
    stored = {key: value for file in hub.weight_files(folder) for key, value in tensors.open_file(file)[0].items()}
    if config.tied_decoder and conversion.has_own_decoder(stored, family, hf_config):
        # The stored output embeddings differ from the input embeddings. transformers unties them in this case too.
        config = dataclasses.replace(config, tied_decoder=False)
    params, layout = conversion.from_tensors(stored, family, hf_config, config, name)
    provenance = provenance_in(folder)
    verdict = provenance.get("health")
    if verdict in (health.DAMAGED, health.COLLAPSED):
        log.warning("%s was %s when it was exported, so its low scores are no evidence of less bias.", name, verdict)
    return Model(
        name=name if Path(name).expanduser().is_dir() else name.partition("@")[0],
        source=source,
        config=config,
        params=_in_memory_dtype(params, name),
        provenance=provenance,
        _folder=folder,
        _hf_config=hf_config,
        _side_files=hub.side_files(folder),
        _layout=layout,
    )


def provenance_in(folder: Path) -> Json:
    """Returns the record of how this package made the model or adapter in `folder`, or {} if it did not make it."""
    return {name: value for name, value in record_in(folder).items() if name != WRITTEN}


def record_in(folder: Path) -> Json:
    """Returns the folder's whole record: its provenance and, under the key `WRITTEN`, the files this package wrote."""
    path = folder / hub.PROVENANCE
    return upgrades.read("model", path.read_bytes(), path) if path.exists() else {}


def edits_of(model: Model) -> list[Json]:
    """Returns the edits that were applied to a model, oldest first. Further training leaves this list unchanged."""
    made = model.provenance
    facts = ("method", "category", "seed", "lambda", "base", "norm", "vector_fingerprint", "health", "health_reason")
    own = [{name: made.get(name) for name in facts}] if "lambda" in made else []
    return [*made.get("history", ()), *own]


def _in_memory_dtype(stored: Params, name: str) -> Params:
    """Converts the weights to float32, except that `base_dtype` may keep stored bfloat16. No weight is ever rounded."""
    kept = BFLOAT16 if tuning.execution().base_dtype == "bfloat16" else np.dtype(np.float32)
    if kept == BFLOAT16 and not any(leaf.dtype == kept for leaf in jax.tree.leaves(stored)):
        log.warning(
            "%s is not stored in bfloat16, so it is held in float32. Rounding its weights would change the model.", name
        )
    return jax.tree.map(lambda leaf: leaf if leaf.dtype == kept else leaf.astype(np.float32), stored)


def _read_config(path: Path, name: str) -> tuple[Family, Json, Config]:
    """Returns the model's family, the contents of `config.json` with defaults filled in, and the parsed `Config`."""
    given, place = reading.read_json(path), f"config.json of {name}"
    model_type = str(given.get("model_type")) if isinstance(given, dict) else "None"
    if model_type not in FAMILIES:
        raise BiasVecError(f"{place}: the model_type is {model_type!r}. Supported: {', '.join(FAMILIES)}.")
    if given.get("auto_map"):
        raise Unsupported(hub.own_code_message(place))
    family = FAMILIES[model_type]
    hf_config = family.defaults | given
    if family.overrides:
        family = dataclasses.replace(family, **family.overrides(hf_config))
    try:
        for key, value in (family.fixed | {"quantization_config": None}).items():
            require_option(key, hf_config.get(key, value), [value])
        require_option("pruned_heads", hf_config.get("pruned_heads") or {}, [{}])
        config = family.config(hf_config)
    except Unsupported as error:
        raise Unsupported(f"{place}: {error}") from error
    except KeyError as error:
        raise BiasVecError(f"{place} does not give {error}.") from error
    if config.num_heads < 1 or (config.hidden_size % config.num_heads and not config.head_width):
        raise BiasVecError(
            f"{place}: the hidden size {config.hidden_size} is not divisible by the {config.num_heads} attention heads."
        )
    if config.num_heads % config.num_kv_heads:
        raise BiasVecError(f"{place}: {config.num_heads} query heads cannot share {config.num_kv_heads} key heads.")
    for activation in (config.activation, config.pooler_activation):
        if activation not in layers.ACTIVATIONS:
            raise unknown(f"activation in {place}:", activation, layers.ACTIVATIONS)
    return family, hf_config, config
