"""ModernBERT: a pre-norm encoder with RoPE, a gated feed-forward block, and sliding-window attention in some layers."""

from biasvec_jax.models.config import Config, Part
from biasvec_jax.models.families.base import LOCAL, Family, layer_kinds, require_option
from biasvec_jax.storage.files import Json

_BIAS_KEYS: dict[Part, str] = {
    "norm": "norm_bias",
    "qkv": "attention_bias",
    "attention_output": "attention_bias",
    "mlp": "mlp_bias",
    "transform": "classifier_bias",
    "decoder": "decoder_bias",
}


def _modernbert_config(hf: Json) -> Config:
    kinds = layer_kinds(hf, is_local=lambda layer: layer % hf["global_attn_every_n_layers"] > 0)
    require_option("classifier_pooling", hf["classifier_pooling"], ("cls", "mean"))
    reach = hf["sliding_window"] if hf.get("sliding_window") else hf["local_attention"] // 2
    return Config(
        vocab_size=hf["vocab_size"],
        embedding_size=hf["hidden_size"],
        hidden_size=hf["hidden_size"],
        mlp_size=hf["intermediate_size"],
        num_heads=hf["num_attention_heads"],
        blocks=tuple(range(len(kinds))),
        num_positions=hf["max_position_embeddings"],
        num_types=0,
        activation=hf["hidden_activation"],
        norm_epsilon=hf["norm_eps"],
        init_std=hf["initializer_range"],
        learned_positions=False,
        rope_bases=tuple(_rope_base(hf, kind) for kind in kinds),
        windows=tuple(reach if kind == LOCAL else None for kind in kinds),
        pre_norm=True,
        first_norm_on_embeddings=True,
        fused_qkv=True,
        gate="fused",
        head_activation=hf["classifier_activation"],
        unbiased=tuple(part for part, key in _BIAS_KEYS.items() if not hf[key]),
        pooler_activation=hf["classifier_activation"],
        pooler_is_transform=True,
        classify_mean=hf["classifier_pooling"] == "mean",
        embedding_dropout=hf["embedding_dropout"],
        attention_dropout=hf["attention_dropout"],
        residual_dropout=hf["attention_dropout"],
        mlp_dropout=False,
        activation_dropout=hf["mlp_dropout"],
        classifier_dropout=hf["classifier_dropout"],
    )


def _rope_base(hf: Json, kind: str) -> float:
    """Returns the RoPE base for global or local layers.

    Older configs have a separate key for each kind of layer. If the local key is null, the global base applies.
    """
    rope = ((hf.get("rope_parameters") or {}).get(kind) or {}) | (hf.get("rope_scaling") or {})
    require_option("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default",))
    older = hf["local_rope_theta"] if kind == LOCAL else None
    return float(rope.get("rope_theta") or older or hf["global_rope_theta"])


MODERNBERT = Family(
    defaults={
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "classifier_pooling": "cls",
        "norm_eps": 1e-5,
        "initializer_range": 0.02,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        **{key: part == "decoder" for part, key in _BIAS_KEYS.items()},
        **dict.fromkeys(("embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"), 0.0),
    },
    fixed={"tie_word_embeddings": True, "causal_mask": False, "is_causal": False},
    config=_modernbert_config,
    prefix="model.",
    encoder={
        "embeddings/word": "embeddings.tok_embeddings",
        "embeddings/norm": "embeddings.norm",
        "norm": "final_norm",
    },
    block={
        "attention/qkv": "attn.Wqkv",
        "attention/output": "attn.Wo",
        "attention_norm": "attn_norm",
        "mlp/up": "mlp.Wi",
        "mlp/down": "mlp.Wo",
        "mlp_norm": "mlp_norm",
    },
    block_path=lambda _, block: f"layers.{block}",
    head={"transform": "head.dense", "norm": "head.norm"},
    head_bias=("decoder.bias",),
    decoder="decoder.weight",
    classifier={"pooler": "head.dense", "pooler_norm": "head.norm", "classifier": "classifier"},
    unused=("classifier.*",),
    raised_dropout=(0.10, 0.10),  # ModernBERT is pretrained without dropout.
)
