"""Describes the public interface of whichever `biasvec_jax` is imported: its names, their arguments, and the flags."""

import dataclasses
import importlib
import inspect
import pkgutil
import typing

import biasvec_jax
from biasvec_jax.cli import flags, main


def describe():
    """A flat mapping from each thing that is offered to what must stay true of it."""
    found = {}
    for entry in pkgutil.iter_modules(biasvec_jax.__path__):
        if not entry.name.startswith("_"):
            module = importlib.import_module(f"biasvec_jax.{entry.name}")
            for name in getattr(module, "__all__", ()):
                found |= _of_value(f"{entry.name}.{name}", getattr(module, name))
    for command in main.COMMANDS:
        options = importlib.import_module(f"biasvec_jax.cli.{command}").Options
        for flag in flags.leaves(flags.describe(options)):
            found[f"biasvec {command} --{flag.name}"] = _default(flag.default)
            found |= {f"biasvec {command} --{flag.name}={choice}": "choice" for choice in _choices(flag.kind)}
    return found


def _of_value(name, value):
    if not (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))):
        return {name: "value"}
    found = {name: "callable"} | _of_arguments(name, value)
    if inspect.isclass(value):
        ours = [kind for kind in reversed(value.__mro__) if kind.__module__.startswith("biasvec_jax")]
        for member in {member for kind in ours for member in (*vars(kind), *inspect.get_annotations(kind))}:
            if not member.startswith("_") or member == "__call__":
                found[f"{name}.{member}"] = "member"
                if inspect.isroutine(method := getattr(value, member, None)):
                    found |= _of_arguments(f"{name}.{member}", method)
        for member in getattr(value, "__abstractmethods__", ()):
            found[f"{name}.{member} in a subclass"] = "required"
    return found


def _of_arguments(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # An exception with no `__init__` of its own, or a cached property.
        return {}
    found = {}
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found[f"{name}(*{parameter.name})"] = "any number"
        elif not parameter.name.startswith("_"):
            found[f"{name}({parameter.name})"] = _default(parameter.default)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                found[f"{name}(#{position})"] = parameter.name
    return found


def _default(value):
    """A group of settings is known by its class: its fields have entries of their own, and may grow."""
    if value is inspect.Parameter.empty or value is dataclasses.MISSING:
        return "required"
    if dataclasses.is_dataclass(value):
        return f"a {type(value).__name__.removeprefix('Partial')}"
    return getattr(value, "__qualname__", None) or repr(value)


def _choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]
