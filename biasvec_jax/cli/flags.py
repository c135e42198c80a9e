"""absl flags, derived from a frozen dataclass and parsed back into it."""

import dataclasses
import math
import os
import re
import textwrap
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from absl import flags

from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings import Prefix

T = TypeVar("T")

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
    described = []
    hints = typing.get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        kind, note = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else (hint, "")
        default = getattr(defaults, field.name) if defaults else field.default
        group = typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
        if hasattr(group, "__dataclass_fields__"):
            members = describe(group, default, prefix + (note.text if isinstance(note, Prefix) else ""))
            described.append(Flag(field.name, "", group, default, "", members))
        else:
            described.append(Flag(field.name, prefix + field.name.rstrip("_"), kind, default, note))
    return described


def leaves(described: Sequence[Flag]) -> Iterator[Flag]:
    for flag in described:
        yield from leaves(flag.members) if flag.members else [flag]


def parse(cls: type[T], arguments: Sequence[str]) -> T:
    """Raises absl's `UnrecognizedFlagError` for a flag that `cls` does not have."""
    described, values = describe(cls), flags.FlagValues()
    for flag in leaves(described):
        if flag.kind is bool:
            flags.DEFINE_boolean(flag.name, None, flag.help, flag_values=values)
        else:
            flags.DEFINE_string(flag.name, None, flag.help, flag_values=values)
    if strays := values(["biasvec", *_without_flagfiles(arguments)])[1:]:
        raise BiasVecError(f"Unexpected argument {strays[0]!r}. Write flags as --name=value, with commas in lists.")

    def value(flag: Flag) -> Any:
        if flag.members:
            if all(values[member.name].value is None for member in leaves(flag.members)):
                return flag.default
            return flag.kind(**{member.field: value(member) for member in flag.members})
        if (given := values[flag.name].value) is None:
            if flag.default is dataclasses.MISSING:
                raise BiasVecError(f"--{flag.name} is required: {flag.help}")
            return flag.default
        try:
            return given if flag.kind is bool else _convert(given.strip(), flag.kind)
        except (ValueError, BiasVecError) as error:
            raise BiasVecError(f"--{flag.name}={given}: {error}") from error

    return cls(**{flag.field: value(flag) for flag in described})


def usage(cls: type) -> str:
    lines = []
    for flag in leaves(describe(cls)):
        item = typing.get_args(flag.kind)[0] if typing.get_origin(flag.kind) is tuple else flag.kind
        choices = f" Out of: {', '.join(typing.get_args(item))}." if typing.get_origin(item) is Literal else ""
        if flag.kind is bool:
            head = f"--[no]{flag.name} ({'on' if flag.default else 'off'})"
        elif flag.default is dataclasses.MISSING:
            head = f"--{flag.name} (required)"
        else:
            items = flag.default if isinstance(flag.default, tuple) else [flag.default]
            head = f"--{flag.name}=" + ",".join(
                f"{x:g}" if isinstance(x, float) else str(x) for x in items if x is not None
            )
        lines += [f"  {head}", textwrap.indent(textwrap.fill(flag.help + choices, 94), " " * 6)]
    return "\n".join(
        [*lines, "  --flagfile=", "      A file of further flags, one a line. The last value of a flag wins."]
    )


def _without_flagfiles(arguments: Iterable[str], within: Sequence[Path] = ()) -> Iterator[str]:
    """Puts each flagfile's flags in its place, as absl would if it could read any encoding."""
    for argument in (rest := iter(arguments)):
        if not (match := re.fullmatch(r"--?flagfile(?:=(.*))?", argument)):
            yield argument
            continue
        from biasvec_jax.data import reading  # It brings NumPy, which `--help` does without.

        if not (name := next(rest, "") if match[1] is None else match[1]):
            raise BiasVecError("--flagfile needs a file.")
        if (path := Path(name).expanduser().resolve()) in within:
            raise BiasVecError(f"The flagfile {path} includes itself.")
        lines = (line.strip() for line in reading.read_text(path).split("\n"))
        yield from _without_flagfiles([x for x in lines if x and not x.startswith(("#", "//"))], (*within, path))


def _convert(text: str, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _convert(text, arguments[0]) if text else None
    if origin is tuple:
        parts = [part.strip() for part in text.split(",") if part.strip()]
        return tuple(dict.fromkeys(value for part in parts for value in _expand(part, arguments[0])))
    if origin is Literal and text not in arguments:
        raise unknown("value", text, arguments)
    if kind in (int, float):
        return _number(text, kind)
    if not text:
        raise ValueError("it is empty.")
    return os.path.expanduser(text)  # A shell leaves the ~ of --out=~/x alone.


def _expand(text: str, kind: Any) -> list[Any]:
    """One item of a list: a value, `0..9` or `0-9`, `0..1/5` (evenly) or `0.01..100/5log`."""
    if kind not in (int, float) or not (span := _RANGE.fullmatch(re.sub(r"^(\d+)-(\d+)$", r"\1..\2", text))):
        return [_convert(text, kind)]
    first, last = _number(span["first"], kind), _number(span["last"], kind)
    count = int(span["count"] or last - first + 1)
    if first > last or not 0 < count <= _MAX_RANGE:
        raise ValueError(f"a range must rise, and hold at most {_MAX_RANGE:,} values.")
    if not span["count"]:
        if (last - first) % 1:
            raise ValueError(f"say how many values the range holds, as {text}/5 or {text}/5log.")
        return [first + step for step in range(count)]
    if kind is int or count < 2 or (span["log"] and first <= 0):
        raise ValueError("a range with a count is for λ, needs two values or more, and must be positive for log.")
    shares = [step / (count - 1) for step in range(count)]
    spaced = [first * (last / first) ** share if span["log"] else first + (last - first) * share for share in shares]
    return [float(f"{round(value, 12):.6g}") for value in spaced]  # So that 1 in two ranges is one cell.


def _number(text: str, kind: Any) -> Any:
    try:
        if math.isfinite(number := kind(text)):
            return number
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a {'whole' if kind is int else 'finite'} number.")
