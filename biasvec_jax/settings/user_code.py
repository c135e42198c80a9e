"""A hash of the code that a user's class runs, so that a result is not reused once that code has changed.

It is taken from the compiled code and not from the source, as a notebook has no file, and a file may have changed since
it was imported. Comments, docstrings and layout therefore do not count, but the version of Python does.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from biasvec_jax.storage import files

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib"))
_GROWS = {"append", "extend", "update", "setdefault"}  # `add` is more often NumPy's than a set's.


def digest(classes: Sequence[Any], values: Collection[Any], contents: Callable[[Any], Any]) -> str:
    """Hashes the classes, and all functions, classes and constants of the user's that their code names.

    Args:
        classes: the user's classes among the bases of one object, or the user's functions.
        values: that object's attributes. A function among them counts by its code, and a file's path by its bytes.
        contents: gives a plain value in terms that JSON can hold, or raises `TypeError`.
    """
    walk = _Walk({one.__module__.partition(".")[0] for one in classes}, contents)
    paths = [value for value in values if isinstance(value, str | os.PathLike) and os.path.isfile(value)]
    return files.digest([walk.describe([*classes, *filter(callable, values)]), list(map(_file_digest, paths))])


class _Walk:
    """Describes values in terms that JSON can hold. It goes into the user's code, and only names a library's."""

    def __init__(self, own_packages: Collection[str], contents: Callable[[Any], Any]) -> None:
        self._own_packages, self._contents = own_packages, contents
        self._seen: dict[int, Any] = {}  # An id is safe only while its value is kept.

    def describe(self, value: Any) -> Any:
        if (
            isinstance(value, types.FunctionType | type)
            and not self._is_own(value.__module__)
            and _is_as_shipped(value)
        ):
            return value.__qualname__
        if (parts := self._parts(value)) is None:
            with contextlib.suppress(TypeError):
                return self._contents(value)
            return str(getattr(value, "pattern", type(value).__name__))  # A regular expression counts by its text.
        if not isinstance(value, tuple):
            if id(value) in self._seen:
                return list(self._seen).index(id(value))
            self._seen[id(value)] = value
        return list(map(self.describe, parts))

    def _parts(self, value: Any) -> Iterable[Any] | None:
        """What a value is made of, if that may hold code."""
        match value:
            case property():
                return [value.fget]
            case functools.cached_property():
                return [value.func]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case types.FunctionType() if not self._is_own(value.__globals__.get("__name__")):
                # A library made it for the user, as `jax.vmap` or `optax.adam` does, and it holds their arguments.
                return [value.__code__.co_qualname, getattr(value, "__wrapped__", None), *_enclosed(value)]
            case types.FunctionType():
                return [_instructions(value), value.__defaults__, value.__kwdefaults__, *self._named_by(value)]
            case type():
                return [value.__bases__, *sorted(item for item in vars(value).items() if _is_users(*item))]
            case list() | tuple():
                return value
            case Mapping():
                return list(value.items())
        if hasattr(value, "__wrapped__"):  # As under `jax.jit`, `staticmethod` or `functools.cache`.
            return [value.__wrapped__]
        if dataclasses.is_dataclass(value):  # A `Statistic` holds a function.
            return [type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))]
        if self._is_own(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        return None

    def _named_by(self, function: types.FunctionType) -> Iterator[Any]:
        """The globals and the enclosing variables that it reads, and what it takes from the user's other modules."""
        code = list(_with_inner_code(function.__code__))
        state = _changed_by(code)
        names = sorted({name for part in code for name in part.co_names} - state)
        for name in names:
            yield from self._through_modules(function.__globals__.get(name), names, ())
        for module in self._imported_by(code, function.__globals__.get("__package__")):
            yield from self._through_modules(module, names, ())
        yield from _enclosed(function, but=state)

    def _through_modules(self, value: Any, names: Sequence[str], passed: Collection[Any]) -> Iterator[Any]:
        """The value, or for a module of the user's, those of its members and its submodules' that have these names."""
        if not inspect.ismodule(value):
            yield value
        elif self._is_own(value.__name__) and value not in passed:
            for name in filter(vars(value).__contains__, names):
                yield from self._through_modules(vars(value)[name], names, (*passed, value))

    def _imported_by(self, code: Sequence[types.CodeType], package: str | None) -> Iterator[types.ModuleType]:
        """The user's modules that a function imports only when it runs."""
        steps = [step for part in code for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):  # The function will report that itself.
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    if self._is_own(name.partition(".")[0]):
                        importlib.__import__(name, fromlist=members.argval or ())
                        yield sys.modules[name]

    def _is_own(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        path = _path_of(module or "")
        is_local = path is not None and package != "biasvec_jax" and not path.startswith(_INSTALLED)
        return is_local or package in (*self._own_packages, "__main__")


def _path_of(module: str) -> str | None:
    """A module's file, or the folder of a package that has none. It need not have been imported."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return getattr(sys.modules.get(module), "__file__", None)
    if spec is None:
        return None
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def _is_as_shipped(value: types.FunctionType | type) -> bool:
    """False for a function that a library made when it was called, and that its name therefore does not describe."""
    module = sys.modules.get(value.__module__)
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), value.__qualname__.split("."), module)
    return isinstance(value, type) or found is value


def _enclosed(function: types.FunctionType, but: Collection[str] = ()) -> Iterator[Any]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield None if name in but else cell.cell_contents


def _is_users(name: str, member: object) -> bool:
    """False for what Python, `abc` and `dataclasses` put into a class, such as its docstring and its first line."""
    is_special = name.startswith(("__", "_abc_"))
    return not is_special or (inspect.isfunction(member) and name != "__repr__")


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _with_inner_code(constant)


def _instructions(function: types.FunctionType) -> str:
    def operand(value: object) -> str:
        return (
            "" if inspect.iscode(value) else repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
        )

    steps = (step for code in _with_inner_code(function.__code__) for step in dis.get_instructions(code))
    return " ".join(f"{step.opname} {operand(step.argval)}" for step in steps)


def _changed_by(code: Iterable[types.CodeType]) -> set[str]:
    """The variables that this code assigns or adds to, such as a counter or a log. They are state, and no settings."""
    changed = set()
    for step, following in itertools.pairwise(step for part in code for step in dis.get_instructions(part)):
        is_grown = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in _GROWS
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
            step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and is_grown
        ):
            changed.add(step.argval)
    return changed


def _file_digest(path: files.StrPath) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
