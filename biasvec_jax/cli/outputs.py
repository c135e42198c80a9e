"""Keeps a command from overwriting its own input files."""

import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import fields
from biasvec_jax.storage import files

_OUTPUTS = ("out", "predictions")
_NEVER_PATHS = re.compile("method|metric|categor|variant|paths|choose_by")  # `--method=fair --out=fair` is no clash.


def require_apart_from_inputs(options: object, arguments: Sequence[str]) -> None:
    """Refuses an output path that is an input, contains an input, or is an existing file inside an input folder."""
    given = list(_texts(options, fields.describe(type(options))))
    given += [
        ("flagfile", match[1]) for match in re.finditer(r"\0--?flagfile[=\0]([^\0]+)", "\0".join(["", *arguments]))
    ]
    # A corpus may be named as FILE#COLUMN.
    named = [(name, path) for name, text in given if name not in _OUTPUTS for path in (text, text.rpartition("#")[0])]
    inputs = [(name, real) for name, path in named if path and os.path.exists(real := files.real(path))]
    for output, text in given:
        if output in _OUTPUTS:
            _require_apart(f"--{output}={text}", files.real(text), inputs)


def _require_apart(flag: str, target: Path, inputs: Sequence[tuple[str, Path]]) -> None:
    for name, path in inputs:
        if path.is_relative_to(target):
            replaced = str(path)
        elif name != "workdir" and target.is_file() and target.is_relative_to(path):
            replaced = f"a file of {path}"
        else:
            continue
        raise BiasVecError(f"{flag} would replace {replaced}, which is being read as --{name}. Choose another path.")


def _texts(settings: Any, flags: Sequence[fields.Flag]) -> Iterator[tuple[str, str]]:
    """Yields (flag name, value) for each value that may be a path."""
    for flag in flags:
        value = getattr(settings, flag.field)
        if isinstance(value, dict):  # The flags of methods and metrics, such as --fair_roles.
            yield from ((name, one) for name, one in value.items() if isinstance(one, str))
        elif flag.members and value is not None:
            yield from _texts(value, flag.members)
        elif value != flag.default or flag.name in _OUTPUTS:
            is_choice = typing.get_origin(flag.kind) is Literal or _NEVER_PATHS.search(flag.name)
            items = value if isinstance(value, list | tuple) else [value]
            yield from ((flag.name, item) for item in items if isinstance(item, str) and not is_choice)
