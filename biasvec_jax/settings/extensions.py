"""What methods, metrics and objectives have in common: how they are named, found and told apart."""

import copy
import dataclasses
import functools
import hashlib
import inspect
import json
import math
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Collection, Mapping, Set
from typing import Any, TypeVar

import numpy as np

from biasvec_jax.errors import BiasVecError, first_line, unknown
from biasvec_jax.settings import user_code
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

CODE = "_code_hash"  # Ends the name of the setting that stands for a user's code.

_SCALARS = bool | int | float | str | None
_HASH = re.compile(r"#[0-9a-f]{16}")  # How a setting that is no scalar is stored.


class _ClassName:
    """Reads as `my_method` on the class `MyMethod`, and on each subclass as that one's name."""

    def __get__(self, instance: object, owner: type) -> str:
        return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", owner.__name__).lower().lstrip("_")


class Extension:
    """The base of `Method`, `Metric` and `Objective`.

    Every public attribute of your subclass is a setting, named `<name>_<attribute>`. Results that differ in a setting
    are never reused or pooled, and `--sweep` can vary one that is a number, a string or a boolean.

    Attributes:
        name: what results call it. By default, the name of its class in snake case.
        version: raise it when its results change for a reason that lies outside its code and its attributes, such as
            a file that it opens by a fixed name. Stored results are then not reused.
    """

    name: Any = _ClassName()
    version: int = 1

    @property
    def settings(self) -> Json:
        """Whatever else changes its results, as values that JSON can hold."""
        return {}


Kind = TypeVar("Kind", bound=Extension)


def all_settings(extension: Extension) -> Json:
    """Its `settings`, its attributes, any code of the user's and, from version 2 on, its version.

    Code and large attributes stand as hashes.
    """
    settings = storable(extension, "settings")
    for name, value in attributes(extension).items():
        if name in settings:
            continue
        try:
            settings[f"{extension.name}_{name}"] = _spelled(value)
        except TypeError as error:
            if not _declares_what_matters(extension):
                raise BiasVecError(
                    f"{type(extension).__name__}.{name} holds {error}, so a change to it could not be noticed. Keep "
                    "its numbers as attributes and build it where it is used, or describe it in `settings`."
                ) from error
    if classes := _users_classes(extension):
        settings[f"{extension.name}{CODE}"] = f"#{user_code.digest(classes, attributes(extension), _contents)}"
    if extension.version != 1:
        settings[f"{extension.name}_version"] = extension.version
    return settings


def _declares_what_matters(extension: Extension) -> bool:
    """Whether a user's class defines `settings` or `data`, and so answers for attributes that cannot be hashed."""
    return any("settings" in vars(base) or "data" in vars(base) for base in _users_classes(extension))


def attributes(extension: Extension) -> dict[str, Any]:
    """The dataclass fields and other public data that a user's classes add to those of this package."""
    own_class, users = type(extension), _users_classes(extension)
    ours = [base for base in own_class.__mro__ if base not in users]
    interface = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    fields = _field_names(extension)

    def is_setting(name: str) -> bool:
        is_method_or_property = hasattr(inspect.getattr_static(own_class, name, None), "__get__")
        return not name.startswith("_") and name not in interface and (name in fields or not is_method_or_property)

    return {name: getattr(extension, name) for name in dict.fromkeys([*fields, *dir(extension)]) if is_setting(name)}


def scalar_settings(extension: Extension) -> Json:
    """The attributes that a sweep can vary, by the names of their settings."""
    found = attributes(extension).items()
    return {f"{extension.name}_{name}": value for name, value in found if isinstance(value, _SCALARS)}


def with_settings(extension: Kind, settings: Mapping[str, Any]) -> Kind:
    """A copy with other values for those of `settings` that are among its `scalar_settings`."""
    changes = {
        name.removeprefix(f"{extension.name}_"): settings[name]
        for name, value in scalar_settings(extension).items()
        if name in settings and settings[name] != _spelled(value) and not _HASH.fullmatch(str(settings[name]))
    }
    if not changes:
        return extension
    if changes.keys() <= set(_field_names(extension)):
        return dataclasses.replace(extension, **changes)  # type: ignore[type-var]

    set_up = "__post_init__" if dataclasses.is_dataclass(extension) else "__init__"
    if any(set_up in vars(base) for base in _users_classes(extension)):
        raise BiasVecError(
            f"Cannot set {', '.join(changes)} of {type(extension).__name__}, as its `{set_up}` may have used the "
            "old value. Make the class a dataclass with that field, or name an instance for each value."
        )
    changed = without_cache(extension)
    vars(changed).update(changes)
    return changed


def without_cache(extension: Kind) -> Kind:
    """A copy that computes its cached properties again, from its attributes as they are now."""
    copied = copy.copy(extension)
    for name in list(vars(copied)):
        if isinstance(inspect.getattr_static(type(copied), name, None), functools.cached_property):
            del vars(copied)[name]
    return copied


def _field_names(extension: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(extension)] if dataclasses.is_dataclass(extension) else []


def is_built_in(extension: Extension) -> bool:
    """Whether all of its code is this package's."""
    return not _users_classes(extension)


def _users_classes(extension: Extension) -> list[type]:
    foreign = ("biasvec_jax", "abc", "builtins")
    return [base for base in type(extension).__mro__ if base.__module__.partition(".")[0] not in foreign]


def find(
    given: str | type[Kind] | Kind, kind: type[Kind], built_in: Mapping[str, type[Kind] | Kind]
) -> type[Kind] | Kind:
    """The class or object that `given` stands for: a built-in name, `module:attribute`, or the thing itself."""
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
            f"Cannot make a {found.__name__} ({error}). Complete the class, or name an instance of it."
        ) from error


def check_name(extension: Extension, built_in: Collection[str], is_own: bool) -> None:
    """Refuses a name that cannot stand in a table, or under which a built-in one's results would be reused."""
    name, owner = extension.name, type(extension)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise BiasVecError(f"{owner.__name__} is named {name!r}. A name has letters, digits, _, . and - only.")
    if is_own and name in built_in:
        raise BiasVecError(f"{owner.__name__} has the name of the built-in {name}. Give it a `name` of its own.")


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


def storable(extension: Extension, name: str) -> Any:
    """The value of one of its properties as a store will hold it, with NumPy's numbers and arrays as Python's."""

    def from_numpy(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    value = getattr(extension, name)
    try:
        return json.loads(json.dumps(dict(value), default=from_numpy, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BiasVecError(
            f"`{name}` of {type(extension).__name__} must be a dict of finite numbers, strings and lists: {error}."
        ) from error


def _spelled(value: Any) -> Any:
    """A scalar as it is, and anything else as a hash of its contents."""
    contents = _contents(value)
    if isinstance(contents, float) and not math.isfinite(contents):
        return str(contents)  # JSON has no such number.
    return contents if isinstance(contents, _SCALARS) else f"#{files.digest(contents)}"


def _contents(value: Any) -> Any:
    """The value in terms that JSON can hold. Raises `TypeError` for one that cannot be seen into."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return _contents(list(value.items()))
    if isinstance(value, list | tuple | range):
        return list(map(_contents, value))
    if isinstance(value, Set):
        return sorted(files.digest(_contents(item)) for item in value)
    if isinstance(value, Extension):
        return [value.name, all_settings(value)]
    if isinstance(value, functools.partial):
        return _contents([value.func, value.args, value.keywords])
    if callable(value) and "<" not in getattr(value, "__qualname__", "<"):  # A closure's name hides its numbers.
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return _contents([getattr(value, field.name) for field in dataclasses.fields(value)])
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype == object:
            return _contents(array.tolist())
        return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    raise TypeError("a function with no name of its own" if callable(value) else f"a {type(value).__name__}")
