"""Atomic writes and hashes."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from biasvec_jax.errors import BiasVecError, cannot_write

StrPath = str | os.PathLike[str]
Json = dict[str, Any]


def cache_dir() -> Path:
    """The per-user cache of data sets and compiled programs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "biasvec_jax"
    return Path(os.environ.get("BIASVEC_CACHE_DIR") or default).expanduser()


def digest(value: object) -> str:
    """A 64-bit hash, as 16 hex digits, of any value that can be written as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def real(path: StrPath) -> Path:
    """Resolves `~` and symlinks. Output is written to the resolved path, so a symlink to a larger disk is preserved."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def check_output(path: StrPath, overwrite: bool = False) -> None:
    """Raises if an output path is already in use or cannot be written. Call this before doing any work."""
    path = real(path)
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BiasVecError(f"{path} already exists. Choose another path, or pass --overwrite.")
    parent = next(folder for folder in path.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BiasVecError(f"Cannot write {path}: {parent} is not a writable folder.")


def free_bytes(path: StrPath) -> int:
    """The free space on the disk that holds `path`, which need not exist yet."""
    path = real(path)
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def check_room(path: StrPath, needed: int, cure: str = "Make room, or choose another path.") -> None:
    free = free_bytes(path)
    if needed > free:
        raise BiasVecError(f"{path} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {cure}")


@contextlib.contextmanager
def atomic(path: StrPath, overwrite: bool = True) -> Iterator[Path]:
    """Yields a temporary path. The file or folder written there is moved to `path` completely, or not at all.

    Without `overwrite`, the write fails if another process has created `path` in the meantime, and the other process's
    output is kept.
    """
    path = real(path)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for file in filter(Path.is_file, scratch.rglob("*")) if scratch.is_dir() else [scratch]:
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        if scratch.is_dir() and path.is_dir() and overwrite:
            # A rename cannot replace a non-empty folder, so the old folder is moved aside first.
            old = path.rename(scratch.with_suffix(".replaced"))
            scratch.rename(path)
            remove(old)
        else:
            if scratch.is_file() and not overwrite:
                path.touch(exist_ok=False)
            scratch.replace(path)
    except OSError as error:
        if not overwrite and error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise BiasVecError(
                f"{path} already exists: another process has just written it. Choose another path."
            ) from error
        raise cannot_write(path, error) from error
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def write(path: StrPath, content: str | bytes, overwrite: bool = True) -> None:
    with atomic(path, overwrite) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
