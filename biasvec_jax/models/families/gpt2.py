"""GPT-2: a causal, pre-norm model with one fused projection for queries, keys and values."""

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import Family
from biasvec_jax.storage.files import Json


def _gpt2_config(hf: Json) -> Config:
    return Config(
        vocab_size=hf["vocab_size"],
        embedding_size=hf["n_embd"],
        hidden_size=hf["n_embd"],
        mlp_size=hf.get("n_inner") or 4 * hf["n_embd"],
        num_heads=hf["n_head"],
        blocks=tuple(range(hf["n_layer"])),
        num_positions=hf["n_positions"],
        num_types=0,
        activation=hf["activation_function"],
        norm_epsilon=hf["layer_norm_epsilon"],
        init_std=hf["initializer_range"],
        causal=True,
        pre_norm=True,
        fused_qkv=True,
        pooler=False,
        embedding_dropout=hf["embd_pdrop"],
        residual_dropout=hf["resid_pdrop"],
        attention_dropout=hf["attn_pdrop"],
    )


GPT2 = Family(
    defaults={
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "initializer_range": 0.02,
        "embd_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
        "is_causal": True,
    },
    config=_gpt2_config,
    prefix="transformer.",
    encoder={"embeddings/word": "wte", "embeddings/position": "wpe", "norm": "ln_f"},
    block={
        "attention/qkv": "attn.c_attn",
        "attention/output": "attn.c_proj",
        "attention_norm": "ln_1",
        "mlp/up": "mlp.c_fc",
        "mlp/down": "mlp.c_proj",
        "mlp_norm": "ln_2",
    },
    block_path=lambda _, block: f"h.{block}",
    decoder="lm_head.weight",
    classifier={"classifier": "score"},
    unused=("h.*.attn.bias", "h.*.attn.masked_bias", "score.*", "classifier.*", "qa_outputs.*"),
    transposed=False,
    raised_dropout=(0.15, 0.15),
)
