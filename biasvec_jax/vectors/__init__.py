"""Bias vectors: arithmetic on weight trees, filters on their leaves, and vector files."""

from biasvec_jax.storage.tensors import dense
from biasvec_jax.vectors.algebra import add, apply, cosine, diff, dot, norm, random_like, scale, select
from biasvec_jax.vectors.combining import consensus, dare, mean, orthogonal, ties
from biasvec_jax.vectors.filters import EVERYTHING, Filter, kind, layer, path
from biasvec_jax.vectors.spherical import slerp
from biasvec_jax.vectors.storage import Vector

__all__ = [
    "EVERYTHING",
    "Filter",
    "Vector",
    "add",
    "apply",
    "consensus",
    "cosine",
    "dare",
    "dense",
    "diff",
    "dot",
    "kind",
    "layer",
    "mean",
    "norm",
    "orthogonal",
    "path",
    "random_like",
    "scale",
    "select",
    "slerp",
    "ties",
]
