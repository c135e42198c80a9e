"""Lazy leaves of a weight tree, which represent an array but take its memory only while the array is in use."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

BFLOAT16 = np.dtype(jnp.bfloat16)
HALF_PRECISION = (BFLOAT16, np.dtype(np.float16))


class Deferred(abc.ABC):
    """A lazy array, which is read or computed again on every call of `array` or `np.asarray`."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def array(self) -> Any:
        """Returns the values, as a NumPy or JAX array."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array(), dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Unread(Deferred):
    """A tensor that has not been read from its file yet, or a pending computation on such tensors.

    A tree of `Unread` leaves can be larger than the machine's memory.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "Unread":
        return cls(shape, np.dtype(np.float32), lambda: np.zeros(shape, np.float32))

    def array(self) -> Any:
        return self.read()

    def astype(self, dtype: Any) -> "Unread":
        return Unread(self.shape, np.dtype(dtype), lambda: np.asarray(self, dtype))

    @property
    def T(self) -> "Unread":
        return Unread(self.shape[::-1], self.dtype, lambda: self.array().T)


class LowRank(Deferred):
    """A low-rank update to a kernel, as in LoRA, stored as the two factors of `down @ up`.

    Scaling it, or adding another `LowRank`, gives a `LowRank` again. It is deliberately a leaf and not a pytree:
    `jax.tree.map` would act on both factors, so scaling by c would scale the product by c², and negating would do
    nothing.

    Attributes:
        down: [inputs, rank]
        up: [rank, outputs]
    """

    dtype = np.dtype(np.float32)

    def __init__(self, down: Any, up: Any) -> None:
        self.down, self.up, self.shape = down, up, (down.shape[0], up.shape[1])

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes

    def array(self) -> jax.Array:
        """Returns the product of the factors."""
        return jnp.matmul(self.down, self.up, precision="highest")

    def __mul__(self, factor: ArrayLike) -> Any:
        return self.array() * factor if np.ndim(factor) else LowRank(self.down, self.up * factor)

    __rmul__ = __mul__

    def __neg__(self) -> "LowRank":
        return self * -1

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, LowRank):
            return self.array() + other
        return LowRank(jnp.concatenate([self.down, other.down], axis=1), jnp.concatenate([self.up, other.up]))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self if isinstance(other, int) and other == 0 else other - self.array()

    def __repr__(self) -> str:
        return f"LowRank(shape={self.shape}, rank={self.rank})"


def widened(leaf: Any) -> Any:
    """Returns a leaf as an array to compute with: a lazy leaf is materialised, and half precision becomes float32."""
    array = leaf.array() if isinstance(leaf, Deferred) else leaf
    return array.astype(np.float32) if getattr(array, "dtype", None) in HALF_PRECISION else array


def on_host(leaf: Any, dtype: Any = None) -> np.ndarray:
    """Like `np.asarray`, but through a temporary copy, because a JAX array would keep its host copy cached."""
    if isinstance(leaf, jax.Array):
        leaf = jax.device_put(leaf, leaf.sharding, may_alias=False)
    return np.asarray(leaf, dtype)


def any_in(tree: Any) -> bool:
    """Whether any leaf of the tree is lazy."""
    return any(isinstance(leaf, Deferred) for leaf in jax.tree.leaves(tree))
