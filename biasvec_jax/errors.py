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
    """An error caused by bad input or by the environment. The message says what went wrong and how to fix it."""


class Damaged(BiasVecError):
    """A stored file is cut off or corrupt."""


class DiskFull(BiasVecError):
    """The disk, or the user's quota on it, has no room left."""


class Diverged(BiasVecError):
    """Training produced a loss or a gradient that is NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the process to stop. Everything that could be saved has been saved."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


class Failure(NamedTuple):
    """An error stored as text. Keeping the exception would keep its stack frames alive, and their device memory."""

    cause: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        cause = explain(error) or f"{type(error).__name__}{_location_in_user_code(error)}: {first_line(error)}"
        return cls(cause, "".join(traceback.format_exception(error)))


def _location_in_user_code(error: Exception) -> str:
    """Locates the innermost traceback frame in the user's own code, as ` in mine.py, line 7`. Empty if none is."""
    libraries = [str(Path(__file__).parent), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, libraries)):
            return f" in {path}, line {frame.lineno}"
    return ""


def unknown(what: str, name: str, known: Iterable[str]) -> BiasVecError:
    """Makes the error for a name that is not in `known`, and suggests the closest known name."""
    known = list(known)
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1))
    return BiasVecError(f"Unknown {what} {name!r}.{hint} Choose from: {some(known, 12)}.")


def some(names: Iterable[object], limit: int = 6) -> str:
    """Formats a list for a message, as the first `limit` names and a count of the rest: "a, b, c and 4 more"."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


@contextlib.contextmanager
def parsing(path: object) -> Iterator[None]:
    """Wraps code that parses the stored file `path`, and turns a missing key or a wrong type into `Damaged`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise Damaged(f"{path} is damaged or cut off: {cause}.") from error


def disk_full(error: BaseException | None, place: object = None) -> DiskFull | None:
    """Returns a `DiskFull` if a full disk or quota caused `error`, or else None. `place` is what was being written.

    Libraries written in Rust and C++ do not set `errno`, so the message is searched for the system's error text.
    """
    if error is None or isinstance(error, DiskFull):
        return error
    for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if cause in str(error) and not isinstance(error, BiasVecError):
            place = place or getattr(error, "filename", None) or "the output"
            return DiskFull(
                f"Cannot write {place}: {cause}. Make room on that disk, or within your quota of bytes and files, and "
                "run the same command again. Finished work is kept."
            )
    return disk_full(error.__cause__, place)


def cannot_write(place: object, error: Exception) -> BiasVecError:
    """Makes the error to raise when writing to `place` has failed with `error`."""
    cause = getattr(error, "strerror", None) or first_line(error)[:200]
    return disk_full(error, place) or BiasVecError(f"Cannot write {place}: {cause}.")


def explain(error: Exception) -> str | None:
    """The message for an error that a user can act on, or None for a bug."""
    error = disk_full(error) or error
    if isinstance(error, BiasVecError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"The machine is out of memory ({first_line(error)}). Request more memory, or use less data."
    if "RESOURCE_EXHAUSTED" in str(error):
        return (
            f"The device is out of memory ({first_line(error)}). Check that no other process is using it. "
            "Training needs less memory with --accumulate=4 (or --glue_accumulate, --fit_accumulate), "
            "and gives the same result."
        )
    return None


def first_line(error: BaseException) -> str:
    """The first line of another library's error message, for quoting in one of our messages."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
