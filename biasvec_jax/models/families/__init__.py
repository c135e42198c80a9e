"""The model families, by the `model_type` in their config. Hugging Face's tensor names are kept here."""

from biasvec_jax.models.families.albert import ALBERT
from biasvec_jax.models.families.base import Family
from biasvec_jax.models.families.bert import BERT
from biasvec_jax.models.families.deberta_v2 import DEBERTA_V2
from biasvec_jax.models.families.distilbert import DISTILBERT
from biasvec_jax.models.families.gemma3 import GEMMA3
from biasvec_jax.models.families.gpt2 import GPT2
from biasvec_jax.models.families.llama import LLAMA
from biasvec_jax.models.families.mistral import MISTRAL
from biasvec_jax.models.families.modernbert import MODERNBERT
from biasvec_jax.models.families.mpnet import MPNET
from biasvec_jax.models.families.qwen2 import QWEN2
from biasvec_jax.models.families.qwen3 import QWEN3
from biasvec_jax.models.families.roberta import ROBERTA

FAMILIES: dict[str, Family] = {
    "bert": BERT,
    "roberta": ROBERTA,
    "albert": ALBERT,
    "gpt2": GPT2,
    "distilbert": DISTILBERT,
    "xlm-roberta": ROBERTA,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
    "deberta-v2": DEBERTA_V2,
    "camembert": ROBERTA,
    "llama": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "mistral": MISTRAL,
    "gemma3_text": GEMMA3,
}
