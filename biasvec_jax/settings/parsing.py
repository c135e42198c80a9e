"""The text of a flag as a typed value: a number, a choice, a path, or a list with ranges."""

import math
import os
import re
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

from biasvec_jax.errors import unknown

_MAX_RANGE = 10_000
_RANGE = re.compile(r"(?P<first>.+?)\.\.(?P<last>[^/]+)(?:/(?P<count>\d+)(?P<log>log)?)?")


def without_none(kind: Any) -> Any:
    """Returns the first type of a union, such as `int` for `int | None`, and any other type as it is."""
    return typing.get_args(kind)[0] if typing.get_origin(kind) in (types.UnionType, typing.Union) else kind


def keywords_of(kind: Any) -> list[str]:
    """Returns the words that a union takes in place of its first type, such as "auto" for `int | Literal["auto"]`."""
    others = typing.get_args(kind)[1:] if without_none(kind) is not kind else ()
    return [word for one in others if typing.get_origin(one) is Literal for word in typing.get_args(one)]


def is_list(kind: Any) -> bool:
    return typing.get_origin(without_none(kind)) in (tuple, list, Sequence)


def item_type(kind: Any) -> Any:
    """Returns the type of a flag's value or, for a list, the type of each item."""
    return typing.get_args(without_none(kind))[0] if is_list(kind) else without_none(kind)


def is_parsable(kind: Any) -> bool:
    """Returns whether a flag can give a value of this type."""
    return item_type(kind) in (bool, int, float, str) or typing.get_origin(item_type(kind)) is Literal


def convert(text: str, kind: Any) -> Any:
    """Returns a flag's text as a value of its field's type, or raises `ValueError` with the cause."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if text in keywords_of(kind):
        return text
    if origin in (types.UnionType, typing.Union):
        return convert(text, arguments[0]) if text or is_list(kind) else None
    if origin in (tuple, Sequence):
        parts = [part.strip() for part in text.split(",") if part.strip()]
        return tuple(dict.fromkeys(value for part in parts for value in expand(part, arguments[0])))
    if origin is list:  # Unlike a tuple, it keeps what is given twice.
        return [convert(part.strip(), arguments[0]) for part in text.split(",") if part.strip()]
    if origin is Literal and text not in arguments:
        raise unknown("value", text, arguments)
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{text!r} is neither true nor false.")
        return text.lower() == "true"
    if kind in (int, float):
        return _number(text, kind)
    if not text:
        raise ValueError("it is empty.")
    return os.path.expanduser(text)  # A shell leaves the ~ of --out=~/x alone.


def expand(text: str, kind: Any) -> list[Any]:
    """Returns the values of one item of a list: a single value, or a range such as `0..9` or `0.01..100/5log`."""
    span = _RANGE.fullmatch(re.sub(r"^(\d+)-(\d+)$", r"\1..\2", text))
    if kind not in (int, float) or not span:
        return [convert(text, kind)]
    first, last = _number(span["first"], kind), _number(span["last"], kind)
    count = int(span["count"] or last - first + 1)
    if first > last or not 0 < count <= _MAX_RANGE:
        raise ValueError(f"a range must rise, and hold at most {_MAX_RANGE:,} values.")
    if not span["count"]:
        if (last - first) % 1:
            raise ValueError(f"say how many values the range holds, as {text}/5 or {text}/5log.")
        return [first + step for step in range(count)]
    if kind is int or count < 2 or (span["log"] and first <= 0):
        raise ValueError(
            "a range with a count is for real numbers, needs two values or more, and must be positive for log."
        )
    shares = [step / (count - 1) for step in range(count)]
    spaced = [first * (last / first) ** share if span["log"] else first + (last - first) * share for share in shares]
    return [float(f"{round(value, 12):.6g}") for value in spaced]  # So that 1 in two ranges is one cell.


def _number(text: str, kind: Any) -> Any:
    try:
        number = kind(text)
        if math.isfinite(number):
            return number
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a {'whole' if kind is int else 'finite'} number.")
