"""Qwen2: Llama with biases on queries, keys and values, and optional sliding-window attention."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import LOCAL, layer_kinds
from biasvec_jax.models.families.llama import LLAMA, decoder_config
from biasvec_jax.storage.files import Json


def windows(hf: Json) -> tuple[int | None, ...]:
    """Returns how many earlier tokens each layer attends to. The config's window also counts the current token."""
    window = hf["sliding_window"] if hf["use_sliding_window"] else None
    kinds = layer_kinds(hf, is_local=lambda layer: bool(window) and layer >= hf["max_window_layers"])
    return tuple(window - 1 if window and kind == LOCAL else None for kind in kinds)


def _qwen2_config(hf: Json) -> Config:
    return decoder_config(hf, biased={"qkv": True, "attention_output": False, "mlp": False}, windows=windows(hf))


QWEN2 = dataclasses.replace(
    LLAMA,
    defaults=LLAMA.defaults
    | {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    config=_qwen2_config,
)
