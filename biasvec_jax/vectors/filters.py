"""Predicates on the leaves of a weight tree, which compose with `&`, `|` and `~`."""

import dataclasses
import fnmatch
import functools
import operator
import re
import typing
from collections.abc import Callable

from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings import Selection
from biasvec_jax.settings.choices import Kind
from biasvec_jax.storage import tensors
from biasvec_jax.storage.tensors import Params, Tree


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str  # For example, `encoder/layer_3/mlp/up/kernel`.
    kind: str
    layer: int | None  # None in the embeddings and the head.
    num_layers: int


@dataclasses.dataclass(frozen=True)
class Filter:
    """A predicate that selects leaves of a weight tree.

    Filters compose with `&`, `|` and `~`. For example, `kind("kernel") & ~layer(0)` selects every kernel outside the
    first layer.

    Attributes:
        accepts: returns whether to select a leaf, given an object with the leaf's `path`, `kind` and `layer` and the
            model's `num_layers`.
    """

    accepts: Callable[[Leaf], bool]

    def __and__(self, other: "Filter") -> "Filter":
        return Filter(lambda leaf: self.accepts(leaf) and other.accepts(leaf))

    def __or__(self, other: "Filter") -> "Filter":
        return Filter(lambda leaf: self.accepts(leaf) or other.accepts(leaf))

    def __invert__(self) -> "Filter":
        return Filter(lambda leaf: not self.accepts(leaf))

    def mask(self, tree: Tree) -> Params:
        """Returns a tree of booleans that is true at the selected leaves. optax accepts this method as a `mask`."""
        return tensors.unflatten({leaf.path: self.accepts(leaf) for leaf in leaves(tree)})


def leaves(tree: Tree) -> list[Leaf]:
    """Describes each leaf using only the tree's structure. A module with a `scale` leaf is a normalisation layer."""
    paths = tensors.flatten(tree)
    layers = {path: _layer_of(path) for path in paths}
    num_layers = len(set(layers.values()) - {None})
    described = []
    for path, layer in layers.items():
        name = path.rpartition("/")[2]
        is_norm = path.removesuffix(name) + "scale" in paths
        described.append(Leaf(path, "norm" if is_norm else name, layer, num_layers))
    return described


def _layer_of(path: str) -> int | None:
    match = re.search(r"(?:^|/)layer_(\d+)/", path)
    return int(match[1]) if match else None


def kind(*kinds: Kind) -> Filter:
    """Returns a filter that selects leaves by their kind of parameter.

    Args:
        *kinds: any of `embedding`, `kernel`, `bias` and `norm`. A LayerNorm's bias counts as `norm`, not as `bias`.
    """
    for name in set(kinds) - set(typing.get_args(Kind)):
        raise unknown("kind of leaf", name, typing.get_args(Kind))
    return Filter(lambda leaf: leaf.kind in kinds)


def path(*patterns: str) -> Filter:
    """Returns a filter that selects the leaves whose path matches any of the patterns.

    Args:
        *patterns: shell-style patterns such as `*/attention/*`. A path looks like `encoder/layer_3/mlp/up/kernel`.
    """
    return Filter(lambda leaf: any(fnmatch.fnmatchcase(leaf.path, pattern) for pattern in patterns))


def layer(*indices: int) -> Filter:
    """Returns a filter that selects the leaves of the given transformer layers, and never the embeddings or the head.

    Args:
        *indices: layer numbers, starting at 0. Negative numbers count from the top, so −1 is the last layer.
    """

    def accepts(leaf: Leaf) -> bool:
        return leaf.layer is not None and (leaf.layer in indices or leaf.layer - leaf.num_layers in indices)

    return Filter(accepts)


EVERYTHING = path("*")
NOT_NORM = ~kind("norm")


def from_selection(selection: Selection, tree: Params) -> Filter:
    """Builds the filter that the selection flags describe. Raises if a layer or pattern matches no leaf of `tree`."""
    parts = [kind(*selection.kinds), ~path(*selection.skip_paths)]
    if selection.layers:
        parts.append(layer(*selection.layers))
    if selection.paths:
        parts.append(path(*selection.paths))
    whole = functools.reduce(operator.and_, parts)
    checks = {f"Layer {index}": layer(index) for index in selection.layers}
    checks |= {f"The pattern {p!r}": path(p) for p in (*selection.paths, *selection.skip_paths)}
    described = leaves(tree)
    for name, part in (checks | {"The selection as a whole": whole}).items():
        if not any(map(part.accepts, described)):
            raise BiasVecError(
                f"{name} matches no leaf. The model has {described[0].num_layers} layers of weights, "
                "and paths such as encoder/layer_0/mlp/up/kernel."
            )
    return whole
