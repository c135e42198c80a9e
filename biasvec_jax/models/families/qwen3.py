"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of their biases."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.llama import decoder_config
from biasvec_jax.models.families.qwen2 import QWEN2, windows
from biasvec_jax.storage.files import Json


def _qwen3_config(hf: Json) -> Config:
    has_bias = hf["attention_bias"]
    return decoder_config(
        hf,
        biased={"qkv": has_bias, "attention_output": has_bias, "mlp": False},
        windows=windows(hf),
        norm_queries_and_keys=True,
    )


QWEN3 = dataclasses.replace(
    QWEN2,
    defaults=QWEN2.defaults | {"head_dim": 128},
    config=_qwen3_config,
    block=QWEN2.block | {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"},
)
