"""The settings that identify a result. Its key is a hash of them, and results that differ in one are never pooled.

They are the declared fields of a method, a metric or an objective, a hash of each input that those fields name, and for
a user's class a hash of its code. Built-in code is not hashed, so that stored results outlive a refactoring.
"""

import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import extensions, fields, recipe, user_code
from biasvec_jax.settings.extensions import Extension
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

CODE = "_code_hash"  # Ends the name of the setting that stands for a user's code.
HASH = "#"  # Starts a recorded value that is only a hash.

# An edit that depends on one of these settings always records it. It records any other only if that was changed.
ALWAYS_RECORDED = frozenset(
    [
        *(prefix + name for prefix in ("", "fit_") for name in recipe.ALWAYS_RECORDED),
        *"corpus fit_corpus attribute_words neutral_words neutral_forms fit_class_size fit_rounds fit_tuples".split(),
        *"kinds layers paths skip_paths norm density combined_seeds combined_categories fitting_protocol".split(),
    ]
)
_IMPLIED = {
    "scoring_precision": "float32",
    "inlp_sentences": "whole",
    "stereoset_fills": "first_word",
    "pairs_unreadable": "scored",
    "merge": "linear",
    "base_model": "itself",
    "lora_rank": "full",
    "fit_lora_rank": "full",
}
_SCALARS = bool | int | float | str | None
_LONGEST_LIST = 16  # A longer list of scalars is recorded as a hash.


def settings_of(extension: Extension, input_hashes: Mapping[str, str] | None = None) -> Json:
    """Returns all the settings that decide the results of a method, a metric or an objective.

    Args:
        extension: its `settings` property, its fields, its code if that is a user's, and its `version` all count.
        input_hashes: for each field that names data, a hash of the data. Such a field is left out if it has none.
    """
    settings: Json = {}
    own_values = []
    for field, (_, setting) in extensions.fields_of(extension).items():
        name = f"{extension.name}_{field}" if setting.shared is None else setting.shared
        value = getattr(extension, field)
        is_default = setting.counts == "if_changed" and value == fields.default_of(type(extension), field)
        if setting.counts == "never" or is_default:
            continue
        if setting.read:
            settings |= {name: input_hashes[field]} if input_hashes and field in input_hashes else {}
        elif isinstance(value, recipe.Recipe):
            prefix = f"{name.removesuffix('_recipe')}_" if setting.shared is None else name
            settings |= {prefix + member: one for member, one in value.decisive().items()}
        else:
            settings[name] = _recorded(extension, field, value)
            own_values.append(value)
    settings |= storable(extension, "settings")
    if not extension.is_built_in:
        settings[f"{extension.name}{CODE}"] = _code_of_class(extension, own_values)
    if extension.version != 1:
        settings[f"{extension.name}_version"] = extension.version
    return settings


def restorable(extension: Extension, recorded: Json) -> Json:
    """Returns the values of the extension's flags that can be read back from the `recorded` settings of a result."""
    shared, declared, values = extensions.shared_names(extension), extensions.fields_of(extension), {}
    for flag in fields.leaves([one for one in extensions.flags_of(extension) if not declared[one.field].setting.read]):
        value = recorded.get(shared.get(flag.name, flag.name), HASH)
        is_idle = value is None and flag.field in ("epochs", "accumulate")
        if not is_idle and not str(value).startswith(HASH) and value != _recorded(extension, flag.field, flag.default):
            values[flag.name] = tuple(value) if isinstance(value, list) else value
    return values


def implied(setting: str) -> object:
    """Returns the value that a result has for a setting which it does not record."""
    return 1 if setting.endswith("_version") else _IMPLIED.get(setting, "default")


def code_hash(code: Sequence[Any], values: Sequence[Any] = ()) -> str:
    """Returns a hash of a user's classes or functions, and of the functions and files among their `values`."""
    return HASH + user_code.digest(code, values, _contents)


def _code_of_class(extension: Extension, field_values: Sequence[Any]) -> str:
    """Attributes that are not declared as fields count as a part of the code, on the class and on the instance."""
    classes, declared = extensions.users_classes(extension), extensions.fields_of(extension)

    def undeclared(attributes: Mapping[str, Any]) -> Json:
        return {name: value for name, value in attributes.items() if name[0] != "_" and name not in declared}

    of_instance = undeclared(extensions.attributes_of(extension))
    of_classes = [value for base in classes for value in undeclared(vars(base)).values()]
    recorded = {name: _recorded(extension, name, value) for name, value in of_instance.items()}
    return HASH + files.digest([code_hash(classes, [*field_values, *of_instance.values(), *of_classes]), recorded])


def storable(extension: Extension, name: str) -> Any:
    """Returns a property's dict as a store will hold it, with NumPy's numbers and arrays turned into Python's."""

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


def _recorded(extension: Extension, name: str, value: Any) -> Any:
    """Returns a scalar or a short list of scalars as it is, and any other value as a hash of its contents."""
    try:
        contents = _contents(value)
    except TypeError as error:
        if any({"settings", "data"} & vars(base).keys() for base in extensions.users_classes(extension)):
            return None  # The class describes the value itself.
        raise BiasVecError(
            f"{type(extension).__name__}.{name} holds {error}, so a change to it could not be noticed. Keep its "
            "numbers as fields and build it where it is used, or describe it in `settings`."
        ) from error
    if isinstance(contents, float) and not math.isfinite(contents):
        return str(contents)  # JSON has no such number.
    is_short_list = isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST
    return contents if all(map(_is_plain, contents if is_short_list else [contents])) else HASH + files.digest(contents)


def _is_plain(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, _SCALARS)


def _contents(value: Any) -> Any:
    """Returns the value in terms that JSON can hold, or raises `TypeError` if its contents cannot be inspected."""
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
        return [value.name, settings_of(value)]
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
