"""Helpers for nested dicts of arrays: flattening to `a/b/c` paths, hashing, and reading and writing safetensors."""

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
    """An object that wraps a weight tree together with metadata, such as a `vectors.Vector`."""

    @property
    def tree(self) -> Params: ...

    def __getitem__(self, name: str) -> Any: ...


Tree = Params | HoldsParams


def plain(tree: Tree) -> Params:
    """Unwraps a `Vector` or similar object to its nested dicts. Nested dicts are returned unchanged."""
    return cast(Params, getattr(tree, "tree", tree))


def own_copy(tree: Tree) -> Params:
    """Copies the dicts of a tree but not its arrays, so that the caller can safely assign to the dicts."""
    return jax.tree.map(lambda leaf: leaf, plain(tree))


def flatten(tree: Tree) -> dict[str, Any]:
    """Flattens a tree to a dict from `a/b/c` paths to leaves."""
    return traverse_util.flatten_dict(plain(tree), sep="/")


def unflatten(leaves: Mapping[str, Any]) -> Params:
    return traverse_util.unflatten_dict(dict(leaves), sep="/")


def shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    """Each leaf's shape, by its path."""
    return {path: leaf.shape for path, leaf in flatten(tree).items()}


def dense(tree: Tree) -> Params:
    """Converts every leaf to an ordinary float32 array, for code that cannot handle other kinds of leaf.

    Args:
        tree: weights or a vector, whose leaves may be half-precision, low-rank or not yet read from their file.

    Returns:
        The same values as nested dicts, with low-rank leaves multiplied out.
    """
    return jax.tree.map(widened, plain(tree))


def float32_size_of(tree: Params) -> int:
    """The size in bytes that the tree would have after `dense`."""
    return 4 * sum(leaf.size for leaf in jax.tree.leaves(tree))


def fingerprint(tree: Params) -> str:
    """Hashes every leaf's path, shape and values. A half-precision leaf hashes like the equal float32 leaf."""
    sha = hashlib.sha256()
    for path, leaf in sorted(flatten(tree).items()):
        sha.update(f"{path}{leaf.shape}".encode())
        # A low-rank leaf is hashed by its factors, because their product is rounded differently on different devices.
        for part in (leaf.down, leaf.up) if isinstance(leaf, LowRank) else (leaf,):
            sha.update(_bytes_of(widened(on_host(part))))
    return sha.hexdigest()[:16]


def open_file(path: files.StrPath) -> tuple[dict[str, Unread], dict[str, str]]:
    """Opens a safetensors file, and returns lazy tensors and the metadata. The file stays open while they exist."""
    found = files.real(path)
    if not found.is_file():
        raise BiasVecError(f"{path} is a folder, not a file." if found.is_dir() else f"{path}: no such file.")
    try:
        # Not memory-mapped, because mapped pages count towards the process's memory use.
        file = safetensors.safe_open(found, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise Damaged(
            f"{path} is cut off, or is not a safetensors file ({error}). Delete it, and make or download it again."
        ) from error

    opened = found.stat()

    def read_tensor(name: str) -> np.ndarray:
        # A file that was deleted or replaced is still open and intact. Only a write in place is a problem.
        now = found.stat() if found.exists() else opened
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
    """Reads only the metadata, which is cheap. None if the file is missing, truncated or not a safetensors file."""
    with contextlib.suppress(BiasVecError):
        return open_file(path)[1]
    return None


def write(path: files.StrPath, tensors: Mapping[str, Any], metadata: dict[str, str], overwrite: bool = True) -> None:
    """Writes a safetensors file one tensor at a time. The `safetensors` writer would need all tensors in memory."""
    dtype_names = {dtype: name for name, dtype in _DTYPES.items()}
    # The widest dtypes come first, which keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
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
