"""Builds the `biasvec apply` command that exports one of a grid's edits."""

import shlex
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results.paths import shortener
from biasvec_jax.storage import files


class Exporting(NamedTuple):
    """The quoted words of a shell command, which are none if the edit cannot be exported, and a note for the user."""

    arguments: Sequence[str]
    note: str


def exporting(summary: Summary, edit: Condition, workdir: files.StrPath) -> Exporting:
    subjects, subject = summary.conditions[edit], summary.first_seed(edit)
    if subject.without_lambda.key not in summary.study.vector_summaries:
        return Exporting([], f"{edit.method} has no stored vector, so it cannot be exported as a Hugging Face folder.")

    method, notes = edit.method_label, []
    if not summary.study.methods[edit.method].is_built_in:
        method = method.replace(edit.method, "MODULE:ATTRIBUTE", 1)
        notes.append(f"Replace MODULE:ATTRIBUTE with the name by which the grid loaded {edit.method}.")
    if len(subjects) > 1:
        notes.append(f"The scores are means of {len(subjects)} seeds, and this command exports the first seed.")
    short = shortener(summary.study)
    flags = {
        "workdir": workdir,
        "model": short(edit.model) if len(summary.models) > 1 else None,
        "method": method,
        "category": edit.category,
        "seed": subject.seed,
        "lambda": None if edit.lam is None else repr(float(edit.lam)).removesuffix(".0"),
        "variant": short(edit.variant) or None,
        "out": "debiased",
    }
    arguments = [f"--{name}={shlex.quote(str(value))}" for name, value in flags.items() if value is not None]
    return Exporting(["biasvec", "apply", *arguments], " ".join(notes))


def as_lines(arguments: Sequence[str], width: int) -> list[str]:
    """Breaks a command into lines that a shell joins again. A long word is broken too, unless it is quoted."""
    lines = [""]
    for word in arguments:
        if lines[-1] and len(lines[-1]) + len(word) + 2 > width:
            lines.append("")
        first, *others = [word] if "'" in word else textwrap.wrap(word, width - 2, break_on_hyphens=False)
        lines[-1:] = [lines[-1] + first, *others]
        lines[-1] += " "
    return [*(f"{line}\\" for line in lines[:-1]), lines[-1].rstrip()]
