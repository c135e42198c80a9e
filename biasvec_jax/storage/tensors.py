"""Nested dicts of arrays: their `a/b/c` paths, their hash, and safetensors files."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Protocol, cast

import jax
import numpy as np
import safetensors
from flax import traverse_util

from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.storage import files
from biasvec_jax.storage.deferred import BFLOAT16, LowRank, Unread, on_host, widened

Params = dict[str, Any]

_DTYPES = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}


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


def dense(tree: Tree) -> Params:
    """Makes every leaf a float32 array, for code that knows no other kind.

    Args:
        tree: weights of half precision, or a vector of low rank.

    Returns:
        The same numbers, as nested dicts.
    """
    return jax.tree.map(widened, plain(tree))


def size_of(tree: Params) -> int:
    """The bytes of its leaves as they are held."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def float32_size_of(tree: Params) -> int:
    """The bytes that it would take as `dense`."""
    return 4 * sum(leaf.size for leaf in jax.tree.leaves(tree))


def fingerprint(tree: Params) -> str:
    """A hash of every leaf's path, shape and values. Half precision counts as the float32 that it equals."""
    sha = hashlib.sha256()
    for path, leaf in sorted(flatten(tree).items()):
        sha.update(f"{path}{leaf.shape}".encode())
        for part in (leaf.down, leaf.up) if isinstance(leaf, LowRank) else (leaf,):  # Devices round a product apart.
            sha.update(_bytes_of(widened(on_host(part))))
    return sha.hexdigest()[:16]


def open_file(path: files.StrPath) -> tuple[dict[str, Unread], dict[str, str]]:
    """The tensors of a safetensors file, still unread, and its metadata. The file stays open while they are in use."""
    found = files.real(path)
    if not found.is_file():
        raise BiasVecError(f"{path} is a folder, not a file." if found.is_dir() else f"{path}: no such file.")
    try:
        file = safetensors.safe_open(found, "numpy", backend="pread")  # The pages of a mapped file count as memory.
    except safetensors.SafetensorError as error:
        raise Damaged(
            f"{path} is cut off, or is not a safetensors file ({error}). Delete it, and make or download it again."
        ) from error

    opened = found.stat()

    def read_tensor(name: str) -> np.ndarray:
        now = found.stat() if found.exists() else opened  # One that was deleted or replaced is still open, and whole.
        if now.st_ino == opened.st_ino and now.st_mtime_ns != opened.st_mtime_ns:
            raise BiasVecError(f"{path} was written to while it was in use. Run the command again.")
        return file.get_tensor(name)

    def unread(name: str) -> Unread:
        entry = file.get_slice(name)
        if entry.get_dtype() not in _DTYPES:
            raise BiasVecError(f"{path} stores {name} as {entry.get_dtype()}. Supported: {', '.join(_DTYPES)}.")
        return Unread(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()], functools.partial(read_tensor, name))

    return {name: unread(name) for name in file.offset_keys()}, file.metadata() or {}


def read(path: files.StrPath) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    unread, metadata = open_file(path)
    return {name: np.asarray(tensor) for name, tensor in unread.items()}, metadata


def peek(path: files.StrPath) -> dict[str, str] | None:
    """The metadata alone, at no cost. None if the file is missing, cut off or of another kind."""
    with contextlib.suppress(BiasVecError):
        return open_file(path)[1]
    return None


def write(path: files.StrPath, tensors: Mapping[str, Any], metadata: dict[str, str], overwrite: bool = True) -> None:
    """Writes a safetensors file, a tensor at a time. The library's own writer needs them all in memory."""
    dtype_names = {dtype: name for name, dtype in _DTYPES.items()}
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # This keeps each one aligned.
    entries: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name in names:
        tensor = tensors[name]
        end = start + tensor.size * tensor.dtype.itemsize
        entries[name] = {"dtype": dtype_names[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    with files.atomic(path, overwrite) as scratch, scratch.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            stream.write(_bytes_of(on_host(tensors[name], tensors[name].dtype)))


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
