"""Maps over weight trees whose leaves may be of half precision, of low rank, or still unread."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from biasvec_jax.storage import deferred
from biasvec_jax.storage.deferred import LowRank, Unread, widened
from biasvec_jax.storage.tensors import Params, Tree, plain


def map_leaves(function: Callable[..., Any], *trees: Tree, is_linear: bool = False) -> Params:
    """`jax.tree.map` of a function from float32 arrays to one of the same shape. Any tree may be a `Vector`.

    The result of an unread leaf is unread. If the function `is_linear`, that of low-rank leaves is of low rank.
    """

    def of_arrays(*leaves: Any) -> Any:
        return function(*map(widened, leaves))

    def of_leaves(*leaves: Any) -> Any:
        if is_linear and all(isinstance(leaf, LowRank) for leaf in leaves):
            return function(*leaves)
        if any(isinstance(leaf, Unread) for leaf in leaves):
            return Unread(leaves[0].shape, np.dtype(np.float32), functools.partial(of_arrays, *leaves))
        return of_arrays(*leaves)

    return jax.tree.map(of_leaves, *map(plain, trees))


def map_compiled(function: Callable[..., Any], first: Tree, second: Tree, *numbers: Any) -> Params:
    """`map_leaves` of `function(leaf, leaf, *numbers)`, as one program for the whole tree.

    Deferred leaves get a program each, so that they are not all made at once.
    """
    if deferred.any_in((plain(first), plain(second))):
        return map_leaves(lambda *leaves: _of_trees(function, *leaves, numbers), first, second)
    return _of_trees(function, plain(first), plain(second), numbers)


def measure(function: Callable[..., jax.Array], first: Tree, second: Tree) -> list[jax.Array]:
    """A number for each pair of leaves. It is computed at once, also of unread ones."""
    if not deferred.any_in((plain(first), plain(second))):
        return jax.tree.leaves(_of_trees(function, plain(first), plain(second), ()))

    def of_leaves(one: Any, other: Any) -> jax.Array:
        array = widened(one)
        return jax.block_until_ready(_of_trees(function, array, array if other is one else widened(other), ()))

    return jax.tree.leaves(jax.tree.map(of_leaves, plain(first), plain(second)))


@functools.partial(jax.jit, static_argnames="function")
def _of_trees(function: Callable[..., Any], first: Any, second: Any, numbers: tuple[Any, ...]) -> Any:
    return jax.tree.map(lambda one, other: function(widened(one), widened(other), *numbers), first, second)
