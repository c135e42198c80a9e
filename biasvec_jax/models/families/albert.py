"""ALBERT: BERT with factorised embeddings, and layers that share their weights."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.bert import BERT, encoder_config
from biasvec_jax.storage.files import Json


def _albert_config(hf: Json) -> Config:
    layers, groups, inner = hf["num_hidden_layers"], hf["num_hidden_groups"], hf["inner_group_num"]
    return encoder_config(
        hf,
        embedding_size=hf["embedding_size"],
        project_embeddings=True,
        blocks=tuple(layer * groups // layers * inner + i for layer in range(layers) for i in range(inner)),
        mlp_dropout=False,
        classifier_dropout=hf["classifier_dropout_prob"],
    )


def _albert_block_path(hf: Json, block: int) -> str:
    group, inner = divmod(block, hf["inner_group_num"])
    return f"encoder.albert_layer_groups.{group}.albert_layers.{inner}"


ALBERT = dataclasses.replace(
    BERT,
    defaults=BERT.defaults
    | {
        "embedding_size": 128,
        "num_hidden_groups": 1,
        "inner_group_num": 1,
        "hidden_act": "gelu_new",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "classifier_dropout_prob": 0.1,
    },
    config=_albert_config,
    prefix="albert.",
    encoder=BERT.encoder | {"embeddings/projection": "encoder.embedding_hidden_mapping_in"},
    block={
        "attention/query": "attention.query",
        "attention/key": "attention.key",
        "attention/value": "attention.value",
        "attention/output": "attention.dense",
        "attention_norm": "attention.LayerNorm",
        "mlp/up": "ffn",
        "mlp/down": "ffn_output",
        "mlp_norm": "full_layer_layer_norm",
    },
    block_path=_albert_block_path,
    head={"transform": "predictions.dense", "norm": "predictions.LayerNorm"},
    head_bias=("predictions.decoder.bias", "predictions.bias"),
    decoder="predictions.decoder.weight",
    pooler="pooler",
    classifier={"pooler": "albert.pooler", "classifier": "classifier"},
    unused=(*BERT.unused, "sop_classifier.*"),
    raised_dropout=(0.05, 0.05),
)
