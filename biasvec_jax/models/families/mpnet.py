"""MPNet: RoBERTa with no token types, and one table of relative positions that biases every layer's attention."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.base import Unsupported
from biasvec_jax.models.families.bert import BERT, encoder_config
from biasvec_jax.models.families.roberta import ROBERTA
from biasvec_jax.models.positions import RELATIVE_BUCKETS
from biasvec_jax.storage.files import Json


def _mpnet_config(hf: Json) -> Config:
    buckets = hf["relative_attention_num_buckets"]
    if buckets < RELATIVE_BUCKETS:
        raise Unsupported(
            f"relative_attention_num_buckets is {buckets}, and only {RELATIVE_BUCKETS} or more are supported."
        )
    return encoder_config(
        hf,
        num_types=0,
        first_position=2,  # MPNet's positions start at 2, regardless of the config's pad_token_id.
        relative_buckets=buckets,
        head_activation="gelu",
        pooler_dropout=hf["hidden_dropout_prob"],
        classifier_dropout=hf["hidden_dropout_prob"],
    )


MPNET = dataclasses.replace(
    ROBERTA,
    defaults=BERT.defaults | {"relative_attention_num_buckets": RELATIVE_BUCKETS},
    fixed={"tie_word_embeddings": True},
    config=_mpnet_config,
    prefix="mpnet.",
    encoder=BERT.encoder | {"relative_position": "encoder.relative_attention_bias"},
    block=BERT.block
    | {
        "attention/query": "attention.attn.q",
        "attention/key": "attention.attn.k",
        "attention/value": "attention.attn.v",
        "attention/output": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    },
)
