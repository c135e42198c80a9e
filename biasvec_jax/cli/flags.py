"""absl flags, derived from a frozen dataclass and parsed back into it."""

import dataclasses
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from absl import flags

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import PartialRecipe
from biasvec_jax.settings.fields import Flag, convert, describe, leaves

T = TypeVar("T")


def parse(cls: type[T], arguments: Sequence[str]) -> T:
    """Raises absl's `UnrecognizedFlagError` for a flag that `cls` does not have."""
    described, values = describe(cls), flags.FlagValues()
    for flag in leaves(described):
        if flag.kind is bool:
            flags.DEFINE_boolean(flag.name, None, flag.help, flag_values=values)
        elif typing.get_origin(flag.kind) is Mapping:
            flags.DEFINE_multi_string(flag.name, None, flag.help, flag_values=values)
        else:
            flags.DEFINE_string(flag.name, None, flag.help, flag_values=values)
    strays = values(["biasvec", *_without_flagfiles(arguments)])[1:]
    if strays:
        raise BiasVecError(f"Unexpected argument {strays[0]!r}. Write flags as --name=value, with commas in lists.")

    def value(flag: Flag) -> Any:
        if flag.members:
            if all(values[member.name].value is None for member in leaves(flag.members)):
                return flag.default
            group = {member.field: value(member) for member in flag.members}
            if isinstance(flag.default, PartialRecipe):
                named = frozenset(member.field for member in flag.members if values[member.name].value is not None)
                return PartialRecipe(**group, given=named)
            return flag.kind(**group)
        given = values[flag.name].value
        if given is None:
            if flag.default is dataclasses.MISSING:
                raise BiasVecError(f"--{flag.name} is required: {flag.help}")
            return flag.default
        try:
            if isinstance(given, list):
                return _named_lists(given)
            return given if flag.kind is bool else convert(given.strip(), flag.kind)
        except (ValueError, BiasVecError) as error:
            text = " ".join(given) if isinstance(given, list) else given
            raise BiasVecError(f"--{flag.name}={text}: {error}") from error

    return cls(**{flag.field: value(flag) for flag in described})


def usage(cls: type) -> str:
    lines = []
    for flag in leaves(describe(cls)):
        item = typing.get_args(flag.kind)[0] if typing.get_origin(flag.kind) is tuple else flag.kind
        choices = f" Out of: {', '.join(typing.get_args(item))}." if typing.get_origin(item) is Literal else ""
        if flag.kind is bool:
            head = f"--[no]{flag.name} ({'on' if flag.default else 'off'})"
        elif typing.get_origin(flag.kind) is Mapping:
            head = f"--{flag.name}= (repeatable)"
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
    """Puts each flagfile's flags in its place, as absl would if it could read any encoding, and `--name value`."""
    rest = iter(arguments)
    for argument in rest:
        match = re.fullmatch(r"--?flagfile(?:=(.*))?", argument)
        if not match:
            yield argument
            continue
        from biasvec_jax.data.formats import reading

        name = next(rest, "") if match[1] is None else match[1]
        if not name:
            raise BiasVecError("--flagfile needs a file.")
        path = Path(name).expanduser().resolve()
        if path in within:
            raise BiasVecError(f"The flagfile {path} includes itself.")
        lines = (
            re.sub(r"^(--?\w+)(?:\s*=\s*|\s+(?!--))", r"\1=", line.strip())
            for line in reading.read_text(path).split("\n")
        )
        yield from _without_flagfiles([x for x in lines if x and not x.startswith(("#", "//"))], (*within, path))


def _named_lists(occurrences: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The values of a repeatable flag, each as NAME=A,B. A later one replaces one of its name, and an empty one all."""
    lists: dict[str, tuple[str, ...]] = {}
    for text in map(str.strip, occurrences):
        name, equals, values = text.partition("=")
        if not text:
            lists.clear()
        elif not equals:
            raise ValueError("it must have the form NAME=VALUE,VALUE, as learning_rate=1e-4,3e-4.")
        else:
            lists[name.strip().lstrip("-")] = tuple(value.strip() for value in values.split(",") if value.strip())
    return lists
