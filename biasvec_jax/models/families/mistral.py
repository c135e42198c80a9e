"""Mistral: Llama with no biases, and with an optional sliding window that applies to every layer."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import require_option
from biasvec_jax.models.families.llama import LLAMA, decoder_config
from biasvec_jax.storage.files import Json


def _mistral_config(hf: Json) -> Config:
    # transformers reads a config with `layer_types` as another architecture, Ministral.
    require_option("layer_types", hf.get("layer_types"), [None])
    window = hf["sliding_window"]  # It also counts the current token.
    return decoder_config(
        hf,
        biased={"qkv": False, "attention_output": False, "mlp": False},
        windows=(window - 1,) * hf["num_hidden_layers"] if window else (),
    )


MISTRAL = dataclasses.replace(
    LLAMA,
    defaults=LLAMA.defaults | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    config=_mistral_config,
)
