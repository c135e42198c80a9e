"""Counts a grid's finished, pending and failed cells."""

import collections

from biasvec_jax.results.cells import describe
from biasvec_jax.results.formats import Table
from biasvec_jax.results.study import Study
from biasvec_jax.storage.files import Json

STATES = ("done", "pending", "failed")


def status_rows(study: Study) -> list[Json]:
    """Counts the cells in each state and lists the causes of failure, by model, method, category and variant."""
    labels = {
        s.key: (study.name(s.model), s.method_label, s.category, study.variant(s) or None) for s in study.subjects
    }
    groups = collections.defaultdict(list)
    for cell in study.cells:
        groups[labels[cell.subject.key]].append(cell)
    return [
        dict(zip(("model", "method", "category", "variant"), label, strict=True))
        | {state: sum(cell.state == state for cell in cells) for state in STATES}
        | {"causes": " ".join(dict.fromkeys(cell.failure for cell in cells if cell.failure)) or None}
        for label, cells in groups.items()
    ]


def headline(study: Study) -> str:
    counts = collections.Counter(cell.state for cell in study.cells)
    done, pending, failed = (counts[state] for state in STATES)
    return f"{done:,} of {len(study.cells):,} cells are done, {pending:,} pending and {failed:,} failed."


def failures(study: Study) -> Table:
    groups = collections.defaultdict(list)
    for cell in study.cells:
        if cell.failure:
            s = cell.subject
            groups[study.name(s.model), describe(s.method_label, s.category, s.seed), cell.failure].append(cell)
    rows = [[*label, str(len(cells))] for label, cells in groups.items()]
    note = "The next launch tries them again. The tracebacks are in the workdir's failures folder."
    return Table("failures", "Failed cells", ["model", "method", "cause", "cells"], rows, note, labels=3)
