"""Builds the `biasvec apply` command that exports one of a grid's edits."""

import shlex
from typing import NamedTuple

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.storage import files


class Exporting(NamedTuple):
    """A shell command, which is empty if the edit cannot be exported, and a note for the user."""

    command: str
    note: str


def exporting(summary: Summary, edit: Condition, workdir: files.StrPath) -> Exporting:
    subjects, subject = summary.conditions[edit], summary.first_seed(edit)
    if subject.without_lambda.key not in summary.study.vector_summaries:
        return Exporting("", f"{edit.method} has no stored vector, so it cannot be exported as a Hugging Face folder.")

    method, notes = edit.method_label, []
    if not summary.study.methods[edit.method].is_built_in:
        method = method.replace(edit.method, "MODULE:ATTRIBUTE", 1)
        notes.append(f"Replace MODULE:ATTRIBUTE with the name by which the grid loaded {edit.method}.")
    if len(subjects) > 1:
        notes.append(f"The scores are means of {len(subjects)} seeds, and this command exports the first seed.")
    flags = {
        "workdir": workdir,
        "model": edit.model if len(summary.models) > 1 else None,
        "method": method,
        "category": edit.category,
        "seed": subject.seed,
        "lambda": None if edit.lam is None else repr(float(edit.lam)).removesuffix(".0"),
        "variant": edit.variant or None,
        "out": "debiased",
    }
    arguments = [f"--{name}={shlex.quote(str(value))}" for name, value in flags.items() if value is not None]
    return Exporting(" ".join(["biasvec apply", *arguments]), " ".join(notes))
