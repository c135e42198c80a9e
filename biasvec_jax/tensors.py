"""Nested dicts of arrays: their `a/b/c` paths, their hash, and safetensors files."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, cast

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from biasvec_jax import files
from biasvec_jax.errors import BiasVecError, Damaged

Params = dict[str, Any]


class HoldsParams(Protocol):
    """A tree with more to say about itself, as a `vectors.Vector`."""

    @property
    def tree(self) -> Params: ...

    def __getitem__(self, name: str) -> Any: ...


Tree = Params | HoldsParams


def plain(tree: Tree) -> Params:
    """The nested dicts themselves."""
    return cast(Params, getattr(tree, "tree", tree))


def own_copy(tree: Tree) -> Params:
    """The same arrays in new dicts, for code that may assign to those. No array is copied."""
    return jax.tree.map(lambda leaf: leaf, plain(tree))


def flatten(tree: Tree) -> dict[str, Any]:
    """The leaves by their paths."""
    return traverse_util.flatten_dict(plain(tree), sep="/")


def unflatten(leaves: Mapping[str, Any]) -> Params:
    return traverse_util.unflatten_dict(dict(leaves), sep="/")


def shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    """Each leaf's shape, by its path."""
    return {path: leaf.shape for path, leaf in flatten(tree).items()}


def size_of(tree: Params) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def fingerprint(tree: Params) -> str:
    """A hash of every leaf's path, shape and values."""
    sha = hashlib.sha256()
    for path, leaf in sorted(flatten(tree).items()):
        sha.update(f"{path}{leaf.shape}".encode())
        sha.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()[:16]


def read(path: files.StrPath) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}


def peek(path: files.StrPath) -> dict[str, str] | None:
    """The metadata alone, at no cost. None if the file is missing, cut off or of another kind."""
    with contextlib.suppress(BiasVecError), _opened(path) as file:
        return file.metadata() or {}
    return None


@contextlib.contextmanager
def _opened(path: files.StrPath) -> Iterator[Any]:
    found = files.real(path)
    if not found.is_file():
        raise BiasVecError(f"{path} is a folder, not a file." if found.is_dir() else f"{path}: no such file.")
    try:
        with safetensors.safe_open(found, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise Damaged(
            f"{path} is cut off, or is not a safetensors file ({error}). Delete it, and make or download it again."
        ) from error


def write(path: files.StrPath, tensors: Mapping[str, np.ndarray | jax.Array], metadata: dict[str, str]) -> None:
    # safetensors writes an array's buffer as it lies, so a transposed view must be copied first.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with files.atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file unreadable to colleagues.
        try:
            safetensors.numpy.save_file(contiguous, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        scratch.chmod(mode)
