"""DistilBERT: BERT with no token types, no pretrained pooler, and different tensor names."""

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import Family
from biasvec_jax.storage.files import Json


def _distilbert_config(hf: Json) -> Config:
    return Config(
        vocab_size=hf["vocab_size"],
        embedding_size=hf["dim"],
        hidden_size=hf["dim"],
        mlp_size=hf["hidden_dim"],
        num_heads=hf["n_heads"],
        blocks=tuple(range(hf["n_layers"])),
        num_positions=hf["max_position_embeddings"],  # Sinusoidal embeddings are stored as a table too.
        num_types=0,
        activation=hf["activation"],
        head_activation=hf["activation"],
        pooler_activation="relu",
        norm_epsilon=1e-12,
        init_std=hf["initializer_range"],
        embedding_dropout=hf["dropout"],
        residual_dropout=hf["dropout"],
        attention_dropout=hf["attention_dropout"],
        attention_output_dropout=False,
        classifier_dropout=hf["seq_classif_dropout"],
    )


DISTILBERT = Family(
    defaults={
        "max_position_embeddings": 512,
        "activation": "gelu",
        "initializer_range": 0.02,
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "seq_classif_dropout": 0.2,
    },
    fixed={"tie_word_embeddings": True},
    config=_distilbert_config,
    prefix="distilbert.",
    encoder={
        "embeddings/word": "embeddings.word_embeddings",
        "embeddings/position": "embeddings.position_embeddings",
        "embeddings/norm": "embeddings.LayerNorm",
    },
    block={
        "attention/query": "attention.q_lin",
        "attention/key": "attention.k_lin",
        "attention/value": "attention.v_lin",
        "attention/output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp/up": "ffn.lin1",
        "mlp/down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    block_path=lambda _, block: f"transformer.layer.{block}",
    head={"transform": "vocab_transform", "norm": "vocab_layer_norm"},
    head_bias=("vocab_projector.bias",),
    decoder="vocab_projector.weight",
    classifier={"pooler": "pre_classifier", "classifier": "classifier"},
    unused=("embeddings.position_ids", "pre_classifier.*", "classifier.*", "qa_outputs.*"),
    raised_dropout=(0.20, 0.15),
)
