"""RoBERTa, XLM-R and CamemBERT: BERT with position ids that start after the padding token's id, and other names."""

import dataclasses

from biasvec_jax.models.config import Config
from biasvec_jax.models.families.bert import BERT, classifier_dropout, encoder_config
from biasvec_jax.storage.files import Json


def _roberta_config(hf: Json) -> Config:
    return encoder_config(
        hf, first_position=hf["pad_token_id"] + 1, head_activation="gelu", pooler_dropout=classifier_dropout(hf)
    )


ROBERTA = dataclasses.replace(
    BERT,
    defaults=BERT.defaults | {"pad_token_id": 1},
    config=_roberta_config,
    prefix="roberta.",
    head={"transform": "lm_head.dense", "norm": "lm_head.layer_norm"},
    head_bias=("lm_head.decoder.bias", "lm_head.bias"),
    decoder="lm_head.decoder.weight",
    pooler=None,  # RoBERTa's classifier starts from a randomly initialised pooler.
    classifier={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
)
