"""Locks between processes, which the system frees when a process dies."""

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
    """Holds the lock that the file `path` stands for. Without `wait`, raises `Held` if another process has it."""
    try:
        # A soft lock is a file that exists. It would outlive a killed process, and other nodes would wait for ever.
        lock = filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except filelock.Timeout as error:
        raise Held(f"Another process holds {path}.") from error
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise BiasVecError(
                f"Cannot lock {path}: its file system has no `flock`. Choose a folder on another, or ask for it to be "
                "mounted with locks: on Lustre, that is the option `flock`."
            ) from error
        raise errors.cannot_write(path, error) from error
    with lock:
        yield
