"""Keeps a command from replacing what it reads, whatever its flags."""

import os
import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from biasvec_jax import fields, files
from biasvec_jax.errors import BiasVecError

_OUTPUTS = ("out", "predictions")
_NEVER_PATHS = re.compile("method|metric|categor|variant|paths|choose_by")  # `--method=fair --out=fair` is no clash.


def require_apart_from_inputs(options: object, arguments: Sequence[str]) -> None:
    """Refuses an output that is or holds what any other flag names, or that is a file in a folder which one names."""
    given = list(_texts(options, fields.describe(type(options))))
    given += [
        ("flagfile", match[1]) for match in re.finditer(r"\0--?flagfile[=\0]([^\0]+)", "\0".join(["", *arguments]))
    ]
    # A corpus may be named as FILE#COLUMN.
    inputs = [(name, files.real(path)) for name, text in given for path in (text, text.rpartition("#")[0]) if path]
    for output, text in given:
        for name, path in inputs if output in _OUTPUTS else ():
            target = files.real(text)
            is_a_part = name != "workdir" and target.is_file() and target.is_relative_to(path)
            if name not in _OUTPUTS and os.path.exists(path) and (is_a_part or path.is_relative_to(target)):
                replaced = f"a file of {path}" if is_a_part and target != path else path
                raise BiasVecError(
                    f"--{output}={text} would replace {replaced}, which is being read as --{name}. Choose another path."
                )


def _texts(settings: Any, flags: Sequence[fields.Flag]) -> Iterator[tuple[str, str]]:
    """Each value that may be a path, with the name of its flag."""
    for flag in flags:
        value = getattr(settings, flag.field)
        if flag.members and value is not None:
            yield from _texts(value, flag.members)
        elif value != flag.default or flag.name in _OUTPUTS:
            is_choice = typing.get_origin(flag.kind) is Literal or _NEVER_PATHS.search(flag.name)
            items = value if isinstance(value, list | tuple) else [value]
            yield from ((flag.name, item) for item in items if isinstance(item, str) and not is_choice)
