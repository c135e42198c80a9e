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
    path: str  # As `encoder/layer_3/mlp/up/kernel`.
    kind: str
    layer: int | None  # None in the embeddings and the head.
    num_layers: int


@dataclasses.dataclass(frozen=True)
class Filter:
    """A choice of leaves. Filters compose with `&`, `|` and `~`.

    Attributes:
        accepts: decides on one leaf, from its `path`, `kind`, `layer` and `num_layers`.
    """

    accepts: Callable[[Leaf], bool]

    def __and__(self, other: "Filter") -> "Filter":
        return Filter(lambda leaf: self.accepts(leaf) and other.accepts(leaf))

    def __or__(self, other: "Filter") -> "Filter":
        return Filter(lambda leaf: self.accepts(leaf) or other.accepts(leaf))

    def __invert__(self) -> "Filter":
        return Filter(lambda leaf: not self.accepts(leaf))

    def mask(self, tree: Tree) -> Params:
        """Returns a tree of booleans, true at the leaves that pass. optax takes this method as a `mask`."""
        return tensors.unflatten({leaf.path: self.accepts(leaf) for leaf in leaves(tree)})


def leaves(tree: Tree) -> list[Leaf]:
    """Describes each leaf from the tree's structure alone: any module that holds a `scale` is a norm."""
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
    """Chooses leaves by what they are.

    Args:
        *kinds: out of `embedding`, `kernel`, `bias` and `norm`. A LayerNorm's bias is a `norm`.

    Returns:
        A filter that accepts the leaves of any of these kinds.
    """
    for name in set(kinds) - set(typing.get_args(Kind)):
        raise unknown("kind of leaf", name, typing.get_args(Kind))
    return Filter(lambda leaf: leaf.kind in kinds)


def path(*patterns: str) -> Filter:
    """Chooses leaves by their path, such as `encoder/layer_3/mlp/up/kernel`.

    Args:
        *patterns: shell patterns, as `*/attention/*`.

    Returns:
        A filter that accepts the leaves that match any of them.
    """
    return Filter(lambda leaf: any(fnmatch.fnmatchcase(leaf.path, pattern) for pattern in patterns))


def layer(*indices: int) -> Filter:
    """Chooses leaves by their layer.

    Args:
        *indices: layers, from 0. Negative ones count from the top.

    Returns:
        A filter that accepts the leaves of these layers, and none of the embeddings or the head.
    """

    def accepts(leaf: Leaf) -> bool:
        return leaf.layer is not None and (leaf.layer in indices or leaf.layer - leaf.num_layers in indices)

    return Filter(accepts)


EVERYTHING = path("*")
NOT_NORM = ~kind("norm")


def from_selection(selection: Selection, tree: Params) -> Filter:
    """The filter that the flags describe. A part that matches nothing in `tree` is taken for a mistake."""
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
