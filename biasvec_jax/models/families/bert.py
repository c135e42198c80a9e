"""BERT. Most other encoder families are defined by how they differ from it."""

from typing import Any

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import Family
from biasvec_jax.storage.files import Json


def encoder_config(hf: Json, **changes: Any) -> Config:
    """Reads a config with BERT's keys. `changes` are the fields in which another encoder differs."""
    fields = {
        "vocab_size": hf["vocab_size"],
        "embedding_size": hf["hidden_size"],
        "hidden_size": hf["hidden_size"],
        "mlp_size": hf["intermediate_size"],
        "num_heads": hf["num_attention_heads"],
        "blocks": tuple(range(hf["num_hidden_layers"])),
        "num_positions": hf["max_position_embeddings"],
        "num_types": hf["type_vocab_size"],
        "activation": hf["hidden_act"],
        "head_activation": hf["hidden_act"],
        "norm_epsilon": hf["layer_norm_eps"],
        "init_std": hf["initializer_range"],
        "embedding_dropout": hf["hidden_dropout_prob"],
        "residual_dropout": hf["hidden_dropout_prob"],
        "attention_dropout": hf["attention_probs_dropout_prob"],
        "classifier_dropout": classifier_dropout(hf),
    }
    return Config(**fields | changes)


def classifier_dropout(hf: Json) -> float:
    return hf["hidden_dropout_prob"] if hf.get("classifier_dropout") is None else hf["classifier_dropout"]


BERT = Family(
    defaults={
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "initializer_range": 0.02,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True},
    config=encoder_config,
    prefix="bert.",
    encoder={
        "embeddings/word": "embeddings.word_embeddings",
        "embeddings/position": "embeddings.position_embeddings",
        "embeddings/type": "embeddings.token_type_embeddings",
        "embeddings/norm": "embeddings.LayerNorm",
    },
    block={
        "attention/query": "attention.self.query",
        "attention/key": "attention.self.key",
        "attention/value": "attention.self.value",
        "attention/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    block_path=lambda _, block: f"encoder.layer.{block}",
    head={"transform": "cls.predictions.transform.dense", "norm": "cls.predictions.transform.LayerNorm"},
    head_bias=("cls.predictions.decoder.bias", "cls.predictions.bias"),
    decoder="cls.predictions.decoder.weight",
    pooler="pooler.dense",
    classifier={"pooler": "bert.pooler.dense", "classifier": "classifier"},
    unused=("pooler.*", "embeddings.*_ids", "cls.seq_relationship.*", "classifier.*", "qa_outputs.*"),
    raised_dropout=(0.20, 0.15),
)
