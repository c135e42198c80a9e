"""Llama. The similar decoder families are defined by how they differ from it.

Llama has RMSNorm before each block, RoPE, grouped-query attention and a gated feed-forward block.
"""

from typing import Any

from biasvec_jax.models.config import Config, Part, RopeScaling
from biasvec_jax.models.families.base import Family, require_option
from biasvec_jax.storage.files import Json


def decoder_config(hf: Json, biased: dict[Part, bool], **changes: Any) -> Config:
    """Reads a config with Llama's keys. `changes` are the fields in which another decoder differs."""
    # Older configs have `rope_scaling` and `rope_theta` instead of `rope_parameters`.
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    require_option(
        "partial_rotary_factor", rope.get("partial_rotary_factor", hf.get("partial_rotary_factor")) or 1, [1]
    )
    fields = {
        "vocab_size": hf["vocab_size"],
        "embedding_size": hf["hidden_size"],
        "hidden_size": hf["hidden_size"],
        "mlp_size": hf["intermediate_size"],
        "num_heads": hf["num_attention_heads"],
        "key_value_heads": hf.get("num_key_value_heads"),
        "head_width": hf.get("head_dim"),
        "blocks": tuple(range(hf["num_hidden_layers"])),
        "num_positions": hf["max_position_embeddings"],
        "num_types": 0,
        "activation": hf["hidden_act"],
        "norm_epsilon": hf["rms_norm_eps"],
        "init_std": hf["initializer_range"],
        "learned_positions": False,
        "rope_bases": (float(rope.get("rope_theta") or hf["rope_theta"]),) * hf["num_hidden_layers"],
        "rope_scaling": _rope_scaling(rope, hf),
        "causal": True,
        "reads_start_token": True,
        "pre_norm": True,
        "rms_norm": True,
        "gate": "separate",
        "tied_decoder": hf["tie_word_embeddings"],
        "unbiased": tuple(part for part, has_bias in biased.items() if not has_bias),
        "pooler": False,
        "embedding_dropout": 0.0,
        "residual_dropout": 0.0,
        "attention_dropout": hf["attention_dropout"] or 0.0,
    }
    return Config(**fields | changes)


def _rope_scaling(rope: Json, hf: Json) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    require_option("rope_type", kind, ("default", "llama3"))
    if kind == "default":
        return None
    trained_length = rope.get("original_max_position_embeddings") or hf["max_position_embeddings"]
    return RopeScaling(rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], trained_length)


def _llama_config(hf: Json) -> Config:
    in_attention = hf["attention_bias"]
    return decoder_config(hf, biased={"qkv": in_attention, "attention_output": in_attention, "mlp": hf["mlp_bias"]})


LLAMA = Family(
    defaults={
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "initializer_range": 0.02,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0.0,
    },
    fixed={"is_causal": True},
    config=_llama_config,
    prefix="model.",
    encoder={"embeddings/word": "embed_tokens", "norm": "norm"},
    block={
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/output": "self_attn.o_proj",
        "attention_norm": "input_layernorm",
        "mlp/gate": "mlp.gate_proj",
        "mlp/up": "mlp.up_proj",
        "mlp/down": "mlp.down_proj",
        "mlp_norm": "post_attention_layernorm",
    },
    block_path=lambda _, block: f"layers.{block}",
    decoder="lm_head.weight",
    classifier={"classifier": "score"},
    unused=("*rotary_emb.inv_freq", "score.*", "qa_outputs.*"),
    raised_dropout=(0.10, 0.10),  # Llama is pretrained without dropout.
)
