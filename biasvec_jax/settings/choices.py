"""The settings that take one of a few names."""

from typing import Literal

Pooling = Literal["mean", "first", "last", "model"]
Kind = Literal["embedding", "kernel", "bias", "norm"]
Precision = Literal["float32", "bfloat16x3", "tensorfloat32", "bfloat16"]
Merge = Literal["linear", "slerp"]
Dtype = Literal["float32", "bfloat16", "float16"]
Gpu = Literal["h100", "a100", "a6000"]
Keep = Literal["all", "first_seed", "none"]
Rule = Literal["sum", "mean", "ties", "dare", "consensus", "orthogonal"]
