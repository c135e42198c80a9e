"""The fields of a class of settings, and the flags that set them."""

import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, cast

from biasvec_jax.settings import parsing


@dataclasses.dataclass(frozen=True)
class Setting:
    """Says more about a field than its type does, as in `Annotated[int, Setting("Rounds.", shared="fit_rounds")]`.

    A plain string in its place is the help alone.

    Attributes:
        help: the help of the field's flag.
        shared: a flag that sets this field in every method or metric that has it. Results record the field under this
            name. For a `Recipe`, it is the prefix of such flags, which may be empty.
        prefix: for a field that holds a group of settings, the start of the names of their flags.
        counts: when the field is a part of the results' identity.
        read: for a field of a method that names data, a function of that name and `data.Sources` that loads the data.
            The identity then holds a hash of the data, so that the file can move.
    """

    help: str = ""
    _: dataclasses.KW_ONLY
    shared: str | None = None
    prefix: str = ""
    counts: Literal["always", "if_changed", "never"] = "always"
    read: Callable[[Any, Any], Any] | None = None


DATA = Setting(counts="never")  # Marks a field that has no flag, and that the class hashes itself if it matters.


class Field(NamedTuple):
    kind: Any
    setting: Setting


@dataclasses.dataclass(frozen=True)
class Flag:
    """The flag of a field. A field that holds a group of settings has no name, and their flags as its `members`."""

    field: str
    name: str
    kind: Any
    default: Any
    help: str
    members: Sequence["Flag"] = ()


def declared(cls: type) -> dict[str, Field]:
    """Returns the annotated public attributes of a class and of its bases, except those that are a `ClassVar` in any.

    A subclass that gives a field another default keeps the field's `Setting`, unless it gives its own.
    """
    return _declared(cast(Hashable, cls))


@functools.lru_cache(maxsize=1024)
def _declared(cls: Any) -> dict[str, Field]:
    found: dict[str, Field] = {}
    constants = set()
    for base in reversed(cls.__mro__):
        for name, hint in inspect.get_annotations(base).items():
            hint = _evaluated(hint, base)
            if ClassVar in (hint, typing.get_origin(hint)) or name.startswith("_"):
                constants.add(name)
            elif typing.get_origin(hint) is typing.Annotated:
                kind, note, *_ = typing.get_args(hint)
                found[name] = Field(kind, note if isinstance(note, Setting) else Setting(str(note)))
            elif not isinstance(hint, dataclasses.InitVar):
                found[name] = Field(hint, found[name].setting if name in found else Setting())
    return {name: field for name, field in found.items() if name not in constants}


def _evaluated(hint: Any, owner: type) -> Any:
    """Under `from __future__ import annotations` a hint is text, which may name what only a type checker imports."""
    try:
        return eval(hint, getattr(sys.modules.get(owner.__module__), "__dict__", {})) if isinstance(hint, str) else hint
    except NameError:
        return Any


def default_of(cls: type, name: str) -> Any:
    """Returns the default of a field, or `dataclasses.MISSING` if it has none."""
    factory = getattr(getattr(cls, "__dataclass_fields__", {}).get(name), "default_factory", dataclasses.MISSING)
    return getattr(cls, name, dataclasses.MISSING) if factory is dataclasses.MISSING else factory()


def changed_or_among(settings: Any, always: Collection[str]) -> dict[str, Any]:
    """Returns the fields of a dataclass that enter a hash: those in `always`, and any other that is not at its default.

    So a new field leaves existing hashes as they are, provided that its default means what the code did without it.
    """
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {name: one for name, one in values.items() if name in always or one != default_of(type(settings), name)}


def describe(cls: type, defaults: object = None, prefix: str = "") -> list[Flag]:
    """Returns a flag for each field of a dataclass. `defaults` is an instance whose values replace the class's."""
    described = []
    for field, (kind, setting) in declared(cls).items():
        default = getattr(defaults, field) if dataclasses.is_dataclass(defaults) else default_of(cls, field)
        if hasattr(group := parsing.without_none(kind), "__dataclass_fields__"):
            described.append(Flag(field, "", kind, default, "", describe(group, default, prefix + setting.prefix)))
        else:
            described.append(Flag(field, prefix + field.rstrip("_"), kind, default, setting.help))
    return described


def leaves(described: Sequence[Flag]) -> Iterator[Flag]:
    """Yields the flags that take a value, with every group opened."""
    for flag in described:
        yield from leaves(flag.members) if flag.members else [flag]


def changes(settings: object, flags: Sequence[Flag], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the new value of each field of `settings` that the `values` of its flags set, directly or in a group."""
    changed = {flag.field: values[flag.name] for flag in flags if not flag.members and flag.name in values}
    for flag in flags:
        group: Any = getattr(settings, flag.field)
        if flag.members and dataclasses.is_dataclass(group) and (inner := changes(group, flag.members, values)):
            replace: Any = getattr(type(group), "with_values", lambda old, new: dataclasses.replace(old, **new))
            changed[flag.field] = replace(group, inner)
    return changed
