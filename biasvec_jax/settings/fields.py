"""The fields of a settings dataclass under the names of their flags, and their values as text."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from biasvec_jax.errors import unknown
from biasvec_jax.settings import Prefix

_MAX_RANGE = 10_000
_RANGE = re.compile(r"(?P<first>.+?)\.\.(?P<last>[^/]+)(?:/(?P<count>\d+)(?P<log>log)?)?")


@dataclasses.dataclass(frozen=True)
class Flag:
    """A field. One that holds a dataclass is a group, whose fields are flags in turn."""

    field: str
    name: str
    kind: Any
    default: Any
    help: str
    members: Sequence["Flag"] = ()


def describe(cls: type, defaults: object = None, prefix: str = "") -> list[Flag]:
    """A flag for each field of `cls`. `defaults` is an instance whose values replace the class's defaults."""
    described = []
    hints = typing.get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        kind, note = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else (hint, "")
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if defaults:
            default = getattr(defaults, field.name)
        group = typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
        if hasattr(group, "__dataclass_fields__"):
            members = describe(group, default, prefix + (note.text if isinstance(note, Prefix) else ""))
            described.append(Flag(field.name, "", group, default, "", members))
        else:
            described.append(Flag(field.name, prefix + field.name.rstrip("_"), kind, default, note))
    return described


def leaves(described: Sequence[Flag]) -> Iterator[Flag]:
    """The flags that take a value, with every group opened."""
    for flag in described:
        yield from leaves(flag.members) if flag.members else [flag]


def convert(text: str, kind: Any) -> Any:
    """A flag's text as a value of its field's type. Raises `ValueError` with the cause."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return convert(text, arguments[0]) if text else None
    if origin is tuple:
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
    """One item of a list: a value, `0..9` or `0-9`, `0..1/5` (evenly) or `0.01..100/5log`."""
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
