"""DeBERTa-v3, whose `model_type` is `deberta-v2`: BERT with disentangled attention in place of absolute positions."""

import dataclasses

from biasvec_jax.models.config import Config, LogBuckets
from biasvec_jax.models.families.base import Unsupported, require_option
from biasvec_jax.models.families.bert import BERT, encoder_config
from biasvec_jax.storage.files import Json


def _deberta_config(hf: Json) -> Config:
    require_option("pos_att_type", _joined(hf["pos_att_type"]), ["c2p|p2c"])
    require_option("norm_rel_ebd", _joined(hf["norm_rel_ebd"]), ["layer_norm"])
    width, heads = hf["hidden_size"], max(hf["num_attention_heads"], 1)
    for key, size in {
        "embedding_size": width,
        "pooler_hidden_size": width,
        "attention_head_size": width // heads,
    }.items():
        require_option(key, hf.get(key, size), [size])
    return encoder_config(
        hf,
        learned_positions=False,
        disentangled_buckets=_buckets(hf),
        pooler_activation=hf["pooler_hidden_act"],
        pooler_dropout=float(hf["pooler_dropout"]),
        classifier_dropout=hf["hidden_dropout_prob"] if hf.get("cls_dropout") is None else hf["cls_dropout"],
    )


def _joined(option: str | list[str] | None) -> str:
    """Gives one spelling to a set of names, which a config may write as `["p2c", "c2p"]` or as `"p2c|c2p"`."""
    names = option if isinstance(option, list) else [name.strip() for name in str(option).lower().split("|")]
    return "|".join(sorted(names))


def _buckets(hf: Json) -> LogBuckets:
    count, distance = hf["position_buckets"], hf["max_relative_positions"]
    distance = distance if distance > 0 else hf["max_position_embeddings"]
    if not 1 <= count // 2 < distance - 1:
        raise Unsupported(f"position_buckets is {count}, and only 2 to {2 * distance - 3} are supported.")
    return LogBuckets(count, distance)


# Pretrained checkpoints store `lm_predictions`, but transformers computes with that head only if the config says
# `"legacy": false`. Otherwise it looks for a head with BERT's tensor names.
_UNUSED = (
    *("embeddings.position_ids", "embeddings.position_embeddings.*", "embeddings.word_embeddings._weight"),
    *("lm_predictions.*", "mask_predictions.*", "pooler.*", "classifier.*", "qa_outputs.*"),
)
_NEWER_HEAD = {
    "head": {"transform": "lm_predictions.lm_head.dense", "norm": "lm_predictions.lm_head.LayerNorm"},
    "head_bias": ("lm_predictions.lm_head.bias",),
    "decoder": "deberta.embeddings.word_embeddings.weight",  # This head cannot be untied.
    "unused": (*_UNUSED, "cls.predictions.*"),
}

DEBERTA_V2 = dataclasses.replace(
    BERT,
    defaults=BERT.defaults
    | {
        "type_vocab_size": 0,
        "layer_norm_eps": 1e-7,
        "relative_attention": False,
        "position_biased_input": True,
        "share_att_key": False,
        "pos_att_type": None,
        "norm_rel_ebd": "none",
        "position_buckets": -1,
        "max_relative_positions": -1,
        "pooler_hidden_act": "gelu",
        "pooler_dropout": 0.0,
        "legacy": True,
    },
    fixed={
        "relative_attention": True,
        "position_biased_input": False,
        "share_att_key": True,
        "conv_kernel_size": 0,
        "tie_word_embeddings": True,
    },
    config=_deberta_config,
    overrides=lambda hf: {} if hf["legacy"] else _NEWER_HEAD,
    prefix="deberta.",
    encoder=BERT.encoder | {"relative_embeddings": "encoder.rel_embeddings", "relative_norm": "encoder.LayerNorm"},
    block=BERT.block | {f"attention/{name}": f"attention.self.{name}_proj" for name in ("query", "key", "value")},
    pooler=None,  # The context pooler is not pretrained.
    classifier={"pooler": "pooler.dense", "classifier": "classifier"},
    unused=_UNUSED,
)
