"""Derives absl flags from a frozen dataclass, and parses a command line into that dataclass.

A dataclass with a field `settings` also accepts the flags of the methods and metrics that the command line names, such
as `--fair_push`, and receives their values in that field. Finding those flags imports JAX, so it is done only when it
is needed.
"""

import dataclasses
import re
import shlex
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from absl import flags

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import parsing
from biasvec_jax.settings.fields import Flag, describe, leaves

T = TypeVar("T")

_SETTINGS = "settings"
_MORE_HELP = (
    "Each field of a method or a metric is a flag too, as --fair_learning_rate. To list those, add --methods or "
    "--metrics to this command, as in --methods=fair --help."
)


def parse(cls: type[T], arguments: Sequence[str]) -> T:
    """Returns the options of a command line, or raises absl's `UnrecognizedFlagError` for an unknown flag."""
    described, arguments = describe(cls), list(_without_flagfiles(arguments))
    further: list[Flag] = []
    try:
        given = _given(_own(described), arguments)
    except flags.UnrecognizedFlagError:
        further = _of_methods_and_metrics(described, arguments, with_unused=True)
        given = _given([*_own(described), *further], arguments)

    def value(flag: Flag) -> Any:
        if flag.name == _SETTINGS:
            return {one.name: given[one.name] for one in further if one.name in given}
        if flag.members:
            named = {one.field: value(one) for one in flag.members if _is_set(one, given, further)}
            if not named:
                return flag.default
            if Mapping[str, Any] in typing.get_args(flag.kind):  # The group takes only the fields that were given.
                return named
            return (
                dataclasses.replace(flag.default, **named) if flag.default else parsing.without_none(flag.kind)(**named)
            )
        if flag.name not in given and flag.default is dataclasses.MISSING:
            raise BiasVecError(f"--{flag.name} is required: {flag.help}")
        return given.get(flag.name, flag.default)

    return cls(**{flag.field: value(flag) for flag in described})


def unparse(*groups: Any, **others: object) -> list[str]:
    """Returns the flags, quoted for a shell, that `parse` turns into these groups of settings and other values."""

    def changed(described: Sequence[Flag], group: Any) -> Iterator[tuple[str, object]]:
        for flag in described:
            value = group.get(flag.field) if isinstance(group, Mapping) else getattr(group, flag.field)
            if flag.members:
                yield from changed(flag.members, value or {})
            elif value != flag.default or isinstance(group, Mapping):
                yield flag.name, value

    values = dict(item for group in groups for item in changed(describe(type(group)), group)) | others
    lists = {name: one if isinstance(one, tuple) else [one] for name, one in values.items() if one is not None}
    return [f"--{name}={shlex.quote(','.join(map(str, items)))}" for name, items in lists.items()]


def _is_set(flag: Flag, given: Mapping[str, Any], further: Sequence[Flag]) -> bool:
    return any(one.name in given or (one.name == _SETTINGS and further) for one in leaves([flag]))


def _own(described: Sequence[Flag]) -> list[Flag]:
    return [flag for flag in leaves(described) if flag.name != _SETTINGS]


def _of_methods_and_metrics(described: Sequence[Flag], arguments: Sequence[str], with_unused: bool) -> list[Flag]:
    """Returns the flags of the methods and metrics that the arguments name, except the command's own flags."""
    own = {flag.name: flag for flag in leaves(described)}
    if _SETTINGS not in own:
        return []
    from biasvec_jax.experiments import loading

    given = _given(_own(described), arguments, known_only=True)
    methods, metrics = (given.get(name, own[name].default) if name in own else () for name in ("methods", "metrics"))
    is_grid = "sweep" in own  # Only a grid trains, and so has a use for shared flags such as --fit_epochs.
    found = loading.built_in_flags() if is_grid and with_unused else {}
    found |= loading.flags_of(methods, metrics, shared=is_grid)
    return [flag for name, flag in found.items() if name not in own]


def _given(described: Sequence[Flag], arguments: Sequence[str], known_only: bool = False) -> dict[str, Any]:
    """Returns the typed value of each of these flags that the arguments give."""
    values = flags.FlagValues()
    for flag in described:
        if parsing.without_none(flag.kind) is bool:
            flags.DEFINE_boolean(flag.name, None, flag.help, flag_values=values)
        elif typing.get_origin(flag.kind) is Mapping:
            flags.DEFINE_multi_string(flag.name, None, flag.help, flag_values=values)
        else:
            flags.DEFINE_string(flag.name, None, flag.help, flag_values=values)
    strays = values(["biasvec", *arguments], known_only)[1:]
    if strays and not known_only:
        raise BiasVecError(f"Unexpected argument {strays[0]!r}. Write flags as --name=value, with commas in lists.")
    return {flag.name: _typed(flag, values[flag.name].value) for flag in described if values[flag.name].present}


def _typed(flag: Flag, given: Any) -> Any:
    try:
        if isinstance(given, list):
            return _named_lists(given)
        return given if isinstance(given, bool) else parsing.convert(given.strip(), flag.kind)
    except (ValueError, BiasVecError) as error:
        raise BiasVecError(f"--{flag.name}={' '.join(given) if isinstance(given, list) else given}: {error}") from error


def usage(cls: type, arguments: Sequence[str] = ()) -> str:
    """Returns the help of the command's flags, and of those of any methods and metrics that the arguments name."""
    described = describe(cls)
    lines = [
        *map(_help, _own([_without_unused_defaults(flag) for flag in described])),
        "  --flagfile=\n      A file of further flags, one per line. The last value of a flag wins.",
    ]
    if arguments:
        lines += map(_help, _of_methods_and_metrics(described, list(_without_flagfiles(arguments)), with_unused=False))
    elif any(flag.name == _SETTINGS for flag in leaves(described)):
        lines += ["", textwrap.fill(_MORE_HELP, 100)]
    return "\n".join(lines)


def _without_unused_defaults(flag: Flag) -> Flag:
    """A group that takes only the fields that are given, as a grid's recipe does, has no defaults of its own."""
    if flag.members and Mapping[str, Any] in typing.get_args(flag.kind):
        unset = [
            dataclasses.replace(one, default=None, help=f"{one.help} Unset, the method's own.") for one in flag.members
        ]
        return dataclasses.replace(flag, members=unset)
    return dataclasses.replace(flag, members=list(map(_without_unused_defaults, flag.members)))


def _help(flag: Flag) -> str:
    item = parsing.item_type(flag.kind) if parsing.is_list(flag.kind) else flag.kind
    choices = f" Out of: {', '.join(typing.get_args(item))}." if typing.get_origin(item) is Literal else ""
    if parsing.without_none(flag.kind) is bool:
        head = f"--[no]{flag.name}" + {True: " (on)", False: " (off)"}.get(flag.default, "")
    elif typing.get_origin(flag.kind) is Mapping:
        head = f"--{flag.name}= (repeatable)"
    elif flag.default is dataclasses.MISSING:
        head = f"--{flag.name} (required)"
    else:
        items = flag.default if isinstance(flag.default, tuple | list) else [flag.default]
        head = f"--{flag.name}=" + ",".join(
            f"{x:g}" if isinstance(x, float) else str(x) for x in items if x is not None
        )
    return f"  {head}\n{textwrap.indent(textwrap.fill(flag.help + choices, 94), ' ' * 6)}".rstrip()


def _without_flagfiles(arguments: Iterable[str], within: Sequence[Path] = ()) -> Iterator[str]:
    """Replaces each `--flagfile` with the flags in that file.

    Unlike absl's own reader, this accepts any text encoding, and lines of the form `--name value`.
    """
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
    """Parses the occurrences of a repeatable flag, each of the form NAME=A,B.

    A later occurrence replaces an earlier one with the same name. An empty occurrence clears all earlier ones.
    """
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
