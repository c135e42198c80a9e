"""Writes docs/api.md from the docstrings of every public name: `python docs/make_api.py`."""

import dataclasses
import importlib
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path

MODULES = """
    models data training vectors inference metrics methods experiments analysis results reports debiasing settings
    tuning errors
"""
PAGE = Path(__file__).with_name("api.md")
_HEAD = """# Library reference

`python docs/make_api.py` makes this page from the docstrings, so change those. [The library](extending.md) has
examples. The public interface is what each module lists in `__all__`, and the package ships its types.
"""


def page() -> str:
    parts = [_HEAD, " · ".join(f"[{name}](#{name})" for name in MODULES.split()) + "\n"]
    for name in MODULES.split():
        module = importlib.import_module(f"biasvec_jax.{name}")
        parts += [f"## {name}\n", _markdown(inspect.getdoc(module))]
        for member in module.__all__:
            parts += _entry(f"{name}.{member}", getattr(module, member))
    return "\n".join(filter(None, parts))


def _entry(name: str, value: object) -> Iterator[str]:
    yield f"### `{name}`\n"
    if typing.get_origin(value) is typing.Annotated:
        setting = typing.get_args(value)[1]
        yield f"The type of a method's field `{setting.shared}`, which `--{setting.shared}` sets. {setting.help}\n"
        return
    if not (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))):
        keys = f", with the keys {', '.join(f'`{key}`' for key in value)}" if isinstance(value, dict) else ""
        yield f"A `{type(value).__name__}`{keys}.\n"
        return
    if not (inspect.isclass(value) and issubclass(value, BaseException)):
        yield _code(f"{name.partition('.')[2]}{_signature(value)}")
    yield _markdown(inspect.getdoc(value))
    if inspect.isclass(value):
        yield from _fields(value)
        yield from _members(value)


def _fields(kind: type) -> Iterator[str]:
    """The settings of a dataclass, each of which has its flag's help as an annotation."""
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if typing.get_origin(field.type) is typing.Annotated and isinstance(field.type.__metadata__[0], str):
            yield f"- `{field.name}`: {_escaped(field.type.__metadata__[0])}\n"


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        function = getattr(member, "__func__", None) or getattr(member, "fget", None) or getattr(member, "func", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("biasvec_jax")
        if is_ours and function.__doc__ and (name == "__call__" or not name.startswith("_")):
            is_called = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            yield f"**`{kind.__name__}.{name}{_signature(function) if is_called else ''}`**\n"
            yield _markdown(inspect.cleandoc(function.__doc__))


def _signature(value: typing.Any) -> str:
    """With no annotations, and with defaults that read the same in every process."""

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if dataclasses.is_dataclass(default) or callable(default):
            default = default if default is parameter.empty else _Text(f"{type(default).__name__}(…)")
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(value).parameters.values()
    shown = [plain(one) for one in parameters if one.name not in ("self", "cls") and not one.name.startswith("_")]
    return str(inspect.Signature(shown, __validate_parameters__=False))


class _Text(str):
    __repr__ = str.__str__


def _markdown(docstring: str | None) -> str:
    """Turns the sections of a docstring in Google's style into lists and code."""
    parts = []
    for paragraph in re.split(r"\n\n(?=\S)", docstring or ""):
        heading, _, body = paragraph.partition("\n")
        body = textwrap.dedent(body)
        if heading in ("Args:", "Attributes:"):
            items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
            parts.append(f"*{heading}*\n\n" + "".join(f"- `{name}`: {_escaped(text)}\n" for name, _, text in items))
        elif heading in ("Example:", "Examples:"):
            parts.append(f"```text\n{body}\n```\n")
        elif heading in ("Returns:", "Yields:", "Raises:"):
            parts.append(f"*{heading}* {_escaped(' '.join(body.split()))}\n")
        elif paragraph:
            parts.append(f"{_escaped(paragraph)}\n")
    return "\n".join(parts)


def _escaped(text: str) -> str:
    """Outside backticks, a star is a star."""
    return re.sub(r"(`[^`]*`)|\*", lambda match: match[1] or r"\*", text)


def _code(line: str) -> str:
    return f"```text\n{textwrap.fill(line, 110, subsequent_indent='    ', break_on_hyphens=False)}\n```\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
