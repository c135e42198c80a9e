"""The architecture, as far as the computation depends on it."""

import dataclasses
from typing import Literal, NamedTuple, Self

Part = Literal["norm", "qkv", "attention_output", "mlp", "transform", "decoder"]


class RopeScaling(NamedTuple):
    """Llama 3's stretching of RoPE's long waves.

    A wave that fits into `trained_length` fewer than `low` times is stretched by `factor`. One that fits more than
    `high` times is left alone, and those between are blended.
    """

    factor: float
    low: float
    high: float
    trained_length: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One transformer's sizes and options. `families` fills it in from a Hugging Face `config.json`."""

    vocab_size: int
    embedding_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    blocks: tuple[int, ...]  # The block of weights that each layer uses. ALBERT repeats one.
    num_positions: int
    num_types: int
    activation: str
    norm_epsilon: float
    init_std: float

    first_position: int = 0
    learned_positions: bool = True
    relative_buckets: int = 0  # The rows of a table that biases the attention of all layers by distance.
    rope_bases: tuple[float, ...] = ()  # For each layer, if queries and keys are rotated by their position.
    rope_scaling: RopeScaling | None = None
    windows: tuple[int | None, ...] = ()  # For each layer, how far a token sees to either side. None is all the way.

    project_embeddings: bool = False
    causal: bool = False
    pre_norm: bool = False
    first_norm_on_embeddings: bool = False  # With `pre_norm`: the embeddings take the first attention's norm.
    rms_norm: bool = False
    fused_qkv: bool = False
    key_value_heads: int | None = None  # Where several queries share one.
    head_width: int | None = None  # Where that is not the hidden size over the heads.
    norm_queries_and_keys: bool = False  # In each head.
    # The activated features are multiplied with a second product, which has a kernel of its own or half of one.
    gate: Literal["separate", "fused"] | None = None
    tied_decoder: bool = True
    # Whether a causal model's whole sentence follows the start token, and not only its first token.
    reads_start_token: bool = False
    head_activation: str | None = None  # Of the language head's transform; None where it has none.
    unbiased: tuple[Part, ...] = ()  # The parts that have no bias.

    pooler: bool = True  # Whether a classifier has a dense layer before its last one.
    pooler_activation: str = "tanh"
    pooler_is_transform: bool = False  # Whether that layer is the language head's transform, with its norm.
    classify_mean: bool = False  # Whether a classifier reads the mean of all tokens, and not one of them.

    embedding_dropout: float
    attention_dropout: float
    residual_dropout: float
    attention_output_dropout: bool = True  # DistilBERT has none after its attention.
    mlp_dropout: bool = True  # ALBERT has none after its feed-forward block.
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
