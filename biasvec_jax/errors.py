"""The errors that a user can act on. The command line prints them without a traceback."""

import contextlib
import difflib
import errno
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

__all__ = ["BiasVecError", "Diverged", "Interrupted"]


class BiasVecError(Exception):
    """Bad input or bad luck. The message names the cause and the cure."""


class Damaged(BiasVecError):
    """A stored file is cut off or corrupt."""


class DiskFull(BiasVecError):
    """The disk, or the user's quota on it, has no room left."""


class Diverged(BiasVecError):
    """Training met a loss or a gradient that is not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the process to stop, and whatever could be saved has been."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


class Failure(NamedTuple):
    """An error as text, to be kept for later. The exception itself would keep its frames, and their device memory."""

    cause: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        cause = explain(error) or f"{type(error).__name__}{_users_line(error)}: {first_line(error)}"
        return cls(cause, "".join(traceback.format_exception(error)))


def _users_line(error: Exception) -> str:
    """The last line that the error passed through which is neither ours nor a library's, as ` in mine.py, line 7`."""
    libraries = [str(Path(__file__).parent), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, libraries)):
            return f" in {path}, line {frame.lineno}"
    return ""


def unknown(what: str, name: str, known: Iterable[str]) -> BiasVecError:
    """The error for a name that is not one of `known`, with the nearest spelling."""
    known = list(known)
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1))
    return BiasVecError(f"Unknown {what} {name!r}.{hint} Choose from: {some(known, 12)}.")


def some(names: Iterable[object], limit: int = 6) -> str:
    """A list for a message: the first few names and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


@contextlib.contextmanager
def parsing(path: object) -> Iterator[None]:
    """For a block that makes objects of a stored file: a missing key or a wrong type in it raises `Damaged`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise Damaged(f"{path} is damaged or cut off: {cause}.") from error


def disk_full(error: BaseException | None, place: object = None) -> DiskFull | None:
    """The one error for a full disk or quota, if that is what led to `error`. `place` is what was being written.

    Libraries in Rust and C++ give no error number, so the system's words for it are looked for.
    """
    if error is None or isinstance(error, DiskFull):
        return error
    for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if cause in str(error) and not isinstance(error, BiasVecError):
            place = place or getattr(error, "filename", None) or "the output"
            return DiskFull(
                f"Cannot write {place}: {cause}. Make room on that disk, or within your quota of bytes and files, and "
                "run the same command again. What was finished is kept."
            )
    return disk_full(error.__cause__, place)


def cannot_write(place: object, error: Exception) -> BiasVecError:
    """The error for a write to `place` that has failed with `error`."""
    cause = getattr(error, "strerror", None) or first_line(error)[:200]
    return disk_full(error, place) or BiasVecError(f"Cannot write {place}: {cause}.")


def explain(error: Exception) -> str | None:
    """The message for an error that a user can act on, or None for a bug."""
    error = disk_full(error) or error
    if isinstance(error, BiasVecError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"The machine is out of memory ({first_line(error)}). Ask for more, or use less data."
    if "RESOURCE_EXHAUSTED" in str(error):
        return (
            f"The device is out of memory ({first_line(error)}). See that no other process holds it. Training needs "
            "less with --accumulate=4 (or --glue_accumulate, --fit_accumulate), and gives the same result."
        )
    return None


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
