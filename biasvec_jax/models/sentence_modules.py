"""The steps that a sentence-transformers model adds to its transformer: prompt, truncation, pooling and layers."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models import hub, layers, products
from biasvec_jax.models.families.base import Unsupported, require_option
from biasvec_jax.models.pooling import Mode
from biasvec_jax.storage import tensors
from biasvec_jax.storage.files import Json

# Maps each pooling mode's name in a config to our name for it and to its key in older configs. When an older config
# enables several modes, their results are concatenated in this order.
_MODES: dict[str, tuple[Mode, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("sum_over_root", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("mean_by_position", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": jnp.asarray,
    "Sigmoid": jax.nn.sigmoid,
    **{name: layers.ACTIVATIONS[name.lower()] for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SentenceModules:
    """How a sentence-transformers checkpoint computes its sentence embeddings.

    Attributes:
        prompt: the default prompt, which is prepended to each sentence.
        pools_prompt: whether the prompt's tokens are included in the pooling.
        max_length: longer texts are truncated to this many tokens. None if the checkpoint sets no limit.
        modes, layers: the pooling modes and the layers after pooling, as in `pooling.Pooler`.
    """

    prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    max_length: int | None = None
    modes: tuple[Mode, ...] = ("mean",)
    layers: tuple[Partial, ...] = ()

    def as_input(self, text: str) -> str:
        """Returns the text as the transformer receives it: after the prompt, and in lower case if the model asks."""
        return (self.prompt + text).lower() if self.lower_case else self.prompt + text

    def has_the_cosines_of(self, mode: str) -> bool:
        """Whether plain `mode` pooling gives the same embeddings up to scale, and so the same cosine similarities."""
        only_rescales = all(layer.func is _normalise for layer in self.layers)
        return self.modes == (mode,) and only_rescales and not self.prompt


def read(folder: Path, hidden_size: int) -> SentenceModules:
    """Reads the modules that the folder's `modules.json` lists. A module that is not implemented here is an error."""
    modules = hub.modules(folder)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    all_built_in = all(module["type"].startswith("sentence_transformers.") for module in modules)
    if not all_built_in or kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
        raise Unsupported(
            f"{folder / hub.MODULES} lists {some(module['type'] for module in modules)}. Supported are the library's "
            f"own Transformer, then Pooling, then any of {some(_AFTER_POOLING)}."
        )
    try:
        return _read(folder, [folder / module["path"] for module in modules], kinds, hidden_size)
    except Unsupported as error:
        raise Unsupported(f"In the modules of {folder}, {error}") from error


def _read(folder: Path, paths: list[Path], kinds: list[str], hidden_size: int) -> SentenceModules:
    model_settings = _settings(folder / "config_sentence_transformers.json")
    transformer = _settings(min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json"))
    require_option(
        "transformer_task", transformer.get("transformer_task", "feature-extraction"), ["feature-extraction"]
    )
    require_option("processing_kwargs", transformer.get("processing_kwargs") or None, [None])
    if "message" in (transformer.get("modality_config") or {}):
        raise Unsupported("each text goes through the tokenizer's chat template, which is not supported.")
    prompts, prompt_name = model_settings.get("prompts") or {}, model_settings.get("default_prompt_name")
    require_option("default_prompt_name", prompt_name, [None, *prompts])
    limit = transformer.get("max_seq_length") or _settings(folder / "tokenizer_config.json").get("model_max_length")

    pooling = _settings(paths[1] / "config.json", required=True)
    modes = _modes(pooling)
    after_pooling_layers = [
        _layer(kind, path) for kind, path in zip(kinds[2:], paths[2:], strict=True) if kind != "Dropout"
    ]
    if model_settings.get("truncate_dim"):
        after_pooling_layers.append(Partial(functools.partial(_first_features, count=model_settings["truncate_dim"])))
    _check_widths(after_pooling_layers, len(modes) * hidden_size)
    return SentenceModules(
        prompt=prompts.get(prompt_name) or "",
        pools_prompt=pooling.get("include_prompt", True),
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=limit and int(limit),
        modes=modes,
        layers=tuple(after_pooling_layers),
    )


def _settings(path: Path, required: bool = False) -> Json:
    settings = reading.read_json(path) if required or path.exists() else {}
    if not isinstance(settings, dict):
        raise BiasVecError(f"{path} must hold a JSON object.")
    return settings


def _modes(pooling: Json) -> tuple[Mode, ...]:
    named = pooling.get("pooling_mode") or [name for name, (_, key) in _MODES.items() if pooling.get(key)] or "mean"
    names = [named] if isinstance(named, str) else named
    for name in names:
        require_option("pooling_mode", name, _MODES)
    return tuple(_MODES[name][0] for name in names)


def _layer(kind: str, folder: Path) -> Partial:
    settings = _settings(folder / "config.json", required=kind == "Dense")
    for key in ("module_input_name", "module_output_name"):
        require_option(key, settings.get(key) or "sentence_embedding", ["sentence_embedding"])
    if kind == "Normalize":
        return Partial(_normalise)

    (file,) = hub.weight_files(folder)
    stored = tensors.read(file)[0]

    def tensor(name: str) -> np.ndarray:
        if name not in stored:
            raise BiasVecError(f"{file} has no tensor {name}.")
        return stored[name].astype(np.float32)

    if kind == "LayerNorm":
        return Partial(_layer_norm, tensor("norm.weight"), tensor("norm.bias"))
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    require_option("activation_function", activation, _ACTIVATIONS)
    kernel = tensor("linear.weight").T
    bias = tensor("linear.bias") if settings.get("bias", True) else np.zeros(kernel.shape[1], np.float32)
    shortcut = None
    if settings.get("use_residual"):
        is_square = kernel.shape[0] == kernel.shape[1]
        shortcut = np.eye(len(kernel), dtype=np.float32) if is_square else tensor("residual.weight").T
    return Partial(_dense, Partial(_ACTIVATIONS[activation]), kernel, bias, shortcut)


def _check_widths(after_pooling: list[Partial], width: int) -> None:
    x = jax.ShapeDtypeStruct((1, width), jnp.float32)
    for layer in after_pooling:
        try:
            x = jax.eval_shape(layer, x)
        except (TypeError, ValueError) as error:
            raise Unsupported(f"a layer's weights do not fit the {x.shape[1]} features before it.") from error


def _dense(
    activation: Partial, kernel: jax.Array, bias: jax.Array, shortcut: jax.Array | None, x: jax.Array
) -> jax.Array:
    y = activation(products.einsum("mi,io->mo", x, kernel, "float32") + bias)
    return y if shortcut is None else y + products.einsum("mi,io->mo", x, shortcut, "float32")


def _layer_norm(scale: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, variance=x.var(axis=1, keepdims=True), epsilon=1e-5) * scale + bias


def _normalise(x: jax.Array) -> jax.Array:
    # Clamp before the square root, so that an all-zero padding slot has a finite gradient.
    return x / jnp.sqrt(jnp.maximum(jnp.square(x).sum(axis=1, keepdims=True), 1e-24))


def _first_features(x: jax.Array, count: int) -> jax.Array:
    return x[:, :count]
