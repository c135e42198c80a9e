"""The architecture, as far as the computation depends on it."""

import dataclasses
from typing import Literal, Self

Part = Literal["norm", "attention", "mlp", "transform", "decoder"]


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
    windows: tuple[int | None, ...] = ()  # For each layer, how far a token sees to either side. None is all the way.

    project_embeddings: bool = False
    causal: bool = False
    pre_norm: bool = False
    first_norm_on_embeddings: bool = False  # With `pre_norm`: the embeddings take the first attention's norm.
    fused_qkv: bool = False
    gated_mlp: bool = False  # The first product has two halves, and the second multiplies the activated first.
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

    def has_bias(self, part: Part) -> bool:
        return part not in self.unbiased

    def with_dropout(self, hidden: float, attention: float) -> Self:
        return dataclasses.replace(self, embedding_dropout=hidden, residual_dropout=hidden, attention_dropout=attention)
