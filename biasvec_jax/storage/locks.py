"""File locks between processes. The operating system releases a lock when its process dies."""

import contextlib
import errno
from collections.abc import Iterator

import filelock

from biasvec_jax import errors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files


class Held(BiasVecError):
    """Another process holds the lock."""


@contextlib.contextmanager
def holding(path: files.StrPath, wait: bool = True) -> Iterator[None]:
    """Holds a lock on the file `path`. If another process has the lock, waits, or without `wait` raises `Held`."""
    try:
        # A soft lock is only a marker file, which would outlive a killed process and block other nodes for ever.
        lock = filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except filelock.Timeout as error:
        raise Held(f"Another process holds {path}.") from error
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise BiasVecError(
                f"Cannot lock {path}: its file system has no `flock`. Choose a folder on another file system, or "
                "ask for this one to be mounted with locks (on Lustre, the mount option `flock`)."
            ) from error
        raise errors.cannot_write(path, error) from error
    with lock:
        yield
