"""What methods, metrics and objectives have in common: their names, their flags, and how a user's own is loaded."""

import copy
import dataclasses
import functools
import inspect
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeVar

from biasvec_jax.errors import BiasVecError, first_line, unknown
from biasvec_jax.settings import fields, parsing
from biasvec_jax.settings.fields import Field, Flag
from biasvec_jax.settings.recipe import Recipe
from biasvec_jax.storage.files import Json


class _ClassName:
    """Reads as `my_method` on the class `MyMethod`, and on each subclass as the name of that subclass."""

    def __get__(self, instance: object, owner: type) -> str:
        return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", owner.__name__).lower().lstrip("_")


class Extension:
    """The base of `Method`, `Metric` and `Objective`.

    Make your subclass a dataclass. Each field is then a setting, with the flag `--NAME_FIELD`. Results that differ in
    a setting, or in the code of your class, are never reused or pooled.

    Attributes:
        name: what results and flags call it. By default, the name of its class in snake case.
        version: raise it when results change for a reason outside the class's code and fields, such as a file that it
            opens by a fixed name. Stored results are then not reused.
    """

    name: Any = _ClassName()
    version: int = 1

    @property
    def settings(self) -> Json:
        """Anything besides the fields that changes the results, as values that JSON can hold."""
        return {}

    @property
    def description(self) -> str:
        """The line with which a report introduces it: the first line of its class's docstring."""
        owner = type(self)
        first = inspect.cleandoc(owner.__doc__ or "").partition("\n")[0]
        return "" if first.startswith(f"{owner.__name__}(") else first  # A dataclass's default is its signature.

    @property
    def is_built_in(self) -> bool:
        """Whether all of its code is this package's."""
        return not users_classes(self)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy whose fields have the `values` of their flags, as `{"lambdas": (1, 2), "fair_push": 2.0}`.

        A field's own flag wins over a shared one. The names of other flags are ignored.
        """
        shared = _replaced(self, fields.changes(self, flags_of(self, shared=True), values))
        return _replaced(shared, fields.changes(shared, flags_of(self), values))


Kind = TypeVar("Kind", bound=Extension)


def fields_of(extension: Extension | type[Extension]) -> dict[str, Field]:
    found = fields.declared(extension if isinstance(extension, type) else type(extension))
    return {name: field for name, field in found.items() if name not in ("name", "version")}


def flags_of(extension: Extension | type[Extension], shared: bool = False) -> list[Flag]:
    """Returns the flags `NAME_FIELD` of its fields or, with `shared`, the flags that it shares with others.

    A recipe has a flag for each of its own fields, as `--fair_learning_rate`.
    """
    flags = []
    for field, (kind, setting) in fields_of(extension).items():
        value = getattr(extension, field, dataclasses.MISSING)
        name = setting.shared if shared else f"{extension.name}_{field}"
        if name is None or setting is fields.DATA:
            continue
        if isinstance(value, Recipe):
            prefix = name if shared else f"{name.removesuffix('_recipe')}_"
            taken = {f"{extension.name}_{other}" for other in fields_of(extension)}
            members = [member for member in fields.describe(Recipe, value, prefix) if member.name not in taken]
            flags.append(Flag(field, "", Recipe, value, "", members))
        elif parsing.is_parsable(kind):
            flags.append(Flag(field, name, kind, value, setting.help))
    return flags


def shared_names(extension: Extension) -> dict[str, str]:
    """Returns, for each flag `NAME_FIELD` whose field also has a shared flag, the name of that shared flag."""
    own, shared = (
        {(flag.field, leaf.field): leaf.name for flag in flags_of(extension, kind) for leaf in fields.leaves([flag])}
        for kind in (False, True)
    )
    return {name: shared[place] for place, name in own.items() if place in shared}


def _replaced(extension: Kind, changes: Json) -> Kind:
    """Returns a copy with other values in some fields, which computes its cached properties again."""
    owner = type(extension)
    changes = {name: value for name, value in changes.items() if value is not getattr(extension, name)}
    is_dataclass = "__dataclass_fields__" in vars(owner)
    if changes and is_dataclass:
        return dataclasses.replace(extension, **changes)  # type: ignore[type-var]
    own = [name for name in changes if fields_of(owner)[name].setting.shared is None]
    if own and any({"__init__", "__post_init__"} & vars(base).keys() for base in users_classes(extension)):
        raise BiasVecError(
            f"Cannot set {', '.join(own)} of {owner.__name__}, because its constructor may have used the old value. "
            "Decorate the class with @dataclasses.dataclass."
        )
    copied = copy.copy(extension)
    for name in vars(extension).keys() - attributes_of(extension).keys():
        del vars(copied)[name]
    vars(copied).update(changes)
    return copied


def attributes_of(extension: Extension) -> Json:
    """Returns the attributes of the instance, without the values that its cached properties have stored."""
    return {
        name: value
        for name, value in vars(extension).items()
        if not isinstance(inspect.getattr_static(type(extension), name, None), functools.cached_property)
    }


def users_classes(extension: Extension) -> list[type]:
    """Returns its class and those of its bases that are not this package's."""
    return [base for base in type(extension).__mro__ if is_users(base)]


def is_users(code: Any) -> bool:
    """Returns whether a class or a function comes from outside this package."""
    return code.__module__.partition(".")[0] not in ("biasvec_jax", "abc", "builtins")


def find(
    given: str | type[Kind] | Kind, kind: type[Kind], built_in: Mapping[str, type[Kind] | Kind]
) -> type[Kind] | Kind:
    """Returns the class or instance that `given` names, as a built-in name or as `module:attribute`, or `given`."""
    noun = kind.__name__.lower()
    if isinstance(given, str) and ":" not in given:
        if given not in built_in:
            raise BiasVecError(f"{unknown(noun, given, built_in)} Name one of your own as module:attribute.")
        return built_in[given]

    found = _import(given) if isinstance(given, str) else given
    found_class = found if isinstance(found, type) else type(found)
    if not issubclass(found_class, kind):
        raise BiasVecError(f"{given} is no {noun}. It must be a subclass of {kind.__name__}, or an instance of one.")
    return found


def instantiate(found: type[Kind] | Kind) -> Kind:
    """Calls a class with no arguments. An instance is returned as it is."""
    if not isinstance(found, type):
        return found
    try:
        return found()
    except TypeError as error:
        raise BiasVecError(
            f"Cannot make a {found.__name__} ({error}). Give each field a default and define every abstract "
            "function, or name an instance of the class."
        ) from error


def check(extension: Extension, built_in: Collection[str]) -> None:
    """Refuses a name that cannot be used, and a new default that an inherited constructor would overwrite."""
    name, owner = extension.name, type(extension)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise BiasVecError(f"{owner.__name__} is named {name!r}. A name has letters, digits, _, . and - only.")
    if name in built_in and not extension.is_built_in:
        raise BiasVecError(f"{owner.__name__} has the name of the built-in {name}. Give it a `name` of its own.")
    for field in fields_of(owner):
        is_hiding = any(inspect.isfunction(vars(base).get(field)) for base in owner.__mro__ if not is_users(base))
        if is_hiding and not callable(getattr(extension, field)):
            raise BiasVecError(
                f"The field `{field}` of {owner.__name__} hides its function `{field}`. Rename the field."
            )
    for base in users_classes(extension):
        inherited = {} if "__dataclass_fields__" in vars(base) else getattr(base, "__dataclass_fields__", {})
        if ignored := [field for field in inherited if field in vars(base) and field in fields_of(owner)]:
            raise BiasVecError(
                f"{base.__name__} sets `{ignored[0]}`, which is a field of its base class. Decorate {base.__name__} "
                "with @dataclasses.dataclass, or the base class's default would be used instead."
            )


def _import(reference: str) -> Any:
    """The value of `module:attribute`, with the working directory on the path."""
    module, _, attribute = reference.partition(":")
    if module.endswith(".py") or os.sep in module:
        dotted = module.removesuffix(".py").replace(os.sep, ".").lstrip(".")
        raise BiasVecError(f"{reference} names a file. Name it as Python imports it, as {dotted}:{attribute}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # The module is the user's, and can raise anything.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" in {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise BiasVecError(
            f"Cannot load {reference}: {type(error).__name__}{place}: {first_line(error)}. "
            f"Modules are looked for in {os.getcwd()} and on Python's path."
        ) from error
