"""Gemma 3's text models: Llama with more norms, and with sliding-window attention in most layers."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import GLOBAL, LOCAL, layer_kinds, require_option
from biasvec_jax.models.families.llama import LLAMA, decoder_config
from biasvec_jax.storage.files import Json


def _gemma3_config(hf: Json) -> Config:
    kinds = layer_kinds(hf, is_local=lambda layer: (layer + 1) % hf["sliding_window_pattern"] > 0)
    ropes, has_bias = [_rope(hf, kind) for kind in kinds], hf["attention_bias"]
    return decoder_config(
        hf | {"hidden_act": hf["hidden_activation"], "rope_scaling": None, "rope_parameters": None},
        biased={"qkv": has_bias, "attention_output": has_bias, "mlp": False},
        windows=tuple(hf["sliding_window"] - 1 if kind == LOCAL else None for kind in kinds),
        rope_bases=tuple(base for base, _ in ropes),
        rope_factors=tuple(factor for _, factor in ropes),
        attention_scale=hf["query_pre_attn_scalar"] ** -0.5,
        scale_embeddings=True,
        zero_centred_norms=True,
        norm_updates=True,
        norm_queries_and_keys=True,
    )


def _rope(hf: Json, kind: str) -> tuple[float, float]:
    """Returns the RoPE base and the linear scaling factor of a kind of layer. Older configs have separate keys."""
    older = {"rope_theta": hf["rope_theta" if kind == GLOBAL else "rope_local_base_freq"]}
    scaling = hf.get("rope_scaling") if kind == GLOBAL else None
    rope = older | ((hf.get("rope_parameters") or {}).get(kind) or {}) | (scaling or {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require_option("rope_type", rope_type, ("default", "linear"))
    return float(rope["rope_theta"]), float(rope["factor"] if rope_type == "linear" else 1)


GEMMA3 = dataclasses.replace(
    LLAMA,
    defaults=LLAMA.defaults
    | {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    fixed=LLAMA.fixed
    | {"final_logit_softcapping": None, "attn_logit_softcapping": None, "use_bidirectional_attention": False},
    config=_gemma3_config,
    block=LLAMA.block
    | {
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)
