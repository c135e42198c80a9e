"""The architecture settings that affect a model's computation."""

import dataclasses
from typing import Literal, NamedTuple, Self

Part = Literal["norm", "qkv", "attention_output", "mlp", "transform", "decoder"]


class RopeScaling(NamedTuple):
    """Llama 3's RoPE scaling, which lowers the low rotary frequencies to extend the context length.

    A frequency that completes fewer than `low` cycles within `trained_length` tokens is divided by `factor`. A
    frequency that completes more than `high` cycles is unchanged, and the frequencies in between are interpolated.
    """

    factor: float
    low: float
    high: float
    trained_length: int


class LogBuckets(NamedTuple):
    """DeBERTa's buckets of the distance between a query and a key. There are `per_side` in each direction.

    Each distance up to `per_side / 2` has its own bucket. The other buckets widen logarithmically up to `max_distance`,
    and all longer distances share the last one.
    """

    per_side: int
    max_distance: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One transformer's sizes and options. `families` fills it in from a Hugging Face `config.json`."""

    vocab_size: int
    embedding_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    blocks: tuple[int, ...]  # The index of the weight block that each layer uses. ALBERT's layers share a block.
    num_positions: int
    num_types: int
    activation: str
    norm_epsilon: float
    init_std: float

    first_position: int = 0
    learned_positions: bool = True
    relative_buckets: int = 0  # The number of rows in the relative position bias table, which all layers share.
    disentangled_buckets: LogBuckets | None = None  # The relative positions of DeBERTa's disentangled attention.
    rope_bases: tuple[float, ...] = ()  # The RoPE base of each layer. Empty if the model does not use RoPE.
    rope_scaling: RopeScaling | None = None
    rope_factors: tuple[float, ...] = ()  # For linear RoPE scaling, the number by which each layer divides positions.
    # Each layer's sliding attention window, as the number of tokens to either side. None means full attention.
    windows: tuple[int | None, ...] = ()

    project_embeddings: bool = False
    scale_embeddings: bool = False  # Whether word embeddings are multiplied by the square root of their size.
    causal: bool = False
    pre_norm: bool = False
    # With `pre_norm`: the first layer's attention norm is applied to the embeddings instead.
    first_norm_on_embeddings: bool = False
    rms_norm: bool = False
    zero_centred_norms: bool = False  # With `rms_norm`: whether a norm multiplies by 1 + its weight.
    norm_updates: bool = False  # Whether each block's output is normalised before it is added to the residual stream.
    fused_qkv: bool = False
    key_value_heads: int | None = None  # For grouped-query attention. None means one for each query head.
    head_width: int | None = None  # The head size, if it is not `hidden_size / num_heads`.
    attention_scale: float | None = None  # The factor of the attention logits, if it is not 1 / √`head_size`.
    norm_queries_and_keys: bool = False  # Whether each head's queries and keys are normalised (QK norm).
    # A gated MLP multiplies the activations by a second projection. That projection has its own weight matrix
    # ("separate"), or is one half of a shared matrix ("fused").
    gate: Literal["separate", "fused"] | None = None
    tied_decoder: bool = True
    # For scoring with a causal model: whether every token of a sentence is conditioned on the start token. If False,
    # only the first token is.
    reads_start_token: bool = False
    # The activation of the language-model head's dense transform, or None if the head has no transform.
    head_activation: str | None = None
    unbiased: tuple[Part, ...] = ()  # The parts that have no bias.

    pooler: bool = True  # Whether a classifier has a dense layer before its last one.
    pooler_activation: str = "tanh"
    pooler_is_transform: bool = False  # Whether the pooler is the language-model head's transform and norm.
    classify_mean: bool = False  # Whether a classifier reads the mean over all tokens instead of a single token.

    embedding_dropout: float
    attention_dropout: float
    residual_dropout: float
    attention_output_dropout: bool = True  # DistilBERT has no dropout after its attention block.
    mlp_dropout: bool = True  # ALBERT has no dropout after its feed-forward block.
    activation_dropout: float = 0.0  # Within the feed-forward block.
    pooler_dropout: float = 0.0
    classifier_dropout: float = 0.0

    @property
    def max_length(self) -> int:
        return self.num_positions - self.first_position

    @property
    def num_kv_heads(self) -> int:
        return self.key_value_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.hidden_size // self.num_heads

    def has_bias(self, part: Part) -> bool:
        return part not in self.unbiased

    def with_dropout(self, hidden: float, attention: float) -> Self:
        return dataclasses.replace(self, embedding_dropout=hidden, residual_dropout=hidden, attention_dropout=attention)


# These fields of `Config` are in every model's hash. Any other is there only if it differs from its default.
ALWAYS_HASHED = """
    vocab_size embedding_size hidden_size mlp_size num_heads blocks num_positions num_types activation norm_epsilon
    init_std first_position project_embeddings causal pre_norm fused_qkv head_activation pooler embedding_dropout
    attention_dropout residual_dropout mlp_dropout pooler_dropout classifier_dropout
""".split()
