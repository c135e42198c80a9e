"""A report on one screen of a terminal: the verdict, one small table, and where the rest is."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Sequence

from biasvec_jax.reports import export_command, progress
from biasvec_jax.reports.findings import Finding
from biasvec_jax.reports.report import Report
from biasvec_jax.results import formats
from biasvec_jax.results.formats import Table
from biasvec_jax.results.paths import shortener

WIDTH, HEIGHT = 100, 40
_MOST_LINES = 5  # Of one paragraph.
_MOST_EXAMPLES, _MOST_REASONS = 3, 2
_TABLE_COLUMNS = 4  # The edit, its bias, its cost and its health.


def screen(report: Report, ending: str | None = None, command: Sequence[str] = ()) -> str:
    """Returns at most `HEIGHT` lines of at most `WIDTH` columns.

    Args:
        report: one that has been written to its workdir.
        ending: what to say in place of the command that exports the best edit.
        command: the quoted words of a command to show after `ending`.
    """
    short, findings = shortener(report.study), report.findings
    only = findings[0] if len(findings) == 1 else None
    reasons = [f"{found.title}: {found.reason}" for found in findings if found.reason][:_MOST_REASONS]
    head = [_paragraph(short(text)) for text in (_about(report, only) if only else reasons)]
    if only and only.edit:
        head.append(list(_examples(report, only)))
    tail = [_paragraph(short(text)) for text in _warnings(report)]
    advice = [*_folded(ending or ""), *(export_command.as_lines(command, WIDTH) if command else ())]
    tail.append(advice or _export(report, only))
    tail.append([*_folded(f"The report is {report.page_path}"), "For every score, add --format=csv or --format=json."])

    table = _table(report)
    room = HEIGHT - sum(len(block) + 1 for block in filter(None, [*head, *tail]))
    blocks = [*head, _fitted(table, room, short, only), *tail]
    lines = "\n\n".join("\n".join(block) for block in blocks if block).split("\n")
    return "\n".join(lines[-HEIGHT:]) + "\n"


def _about(report: Report, found: Finding) -> Iterator[str]:
    yield f"{found.title}: {found.verdict}. {found.reason}"
    if found.facts:
        statistic = next(chooser.metric.statistic for chooser, _ in report.verdicts)
        yield (
            f"{found.facts[0].detail} ({statistic.title}: {statistic.meaning})"
            if statistic and statistic.meaning
            else found.facts[0].detail
        )
        yield " ".join(fact.detail for fact in found.facts[1:])


def _examples(report: Report, found: Finding) -> Iterator[str]:
    examples = report.examples(found)[:_MOST_EXAMPLES]
    for example in examples:
        if len(example.before + example.after) + len(example.prompt) <= WIDTH - 6:
            yield formats.cut(f"{example.prompt} ({example.before} → {example.after})", WIDTH)
        elif example is examples[0]:
            yield formats.cut(f"{example.prompt}:", WIDTH)
            for side in ("before", "after"):
                parts = getattr(example, side).splitlines()
                lines = list(filter(None, parts)) if parts[1:] else textwrap.wrap("".join(parts), WIDTH - 9)
                for label, line in zip((side, ""), lines, strict=False):
                    yield f"  {label:7}{formats.cut(line, WIDTH - 9)}"


def _warnings(report: Report) -> Iterator[str]:
    if report.is_unfinished:
        cause = next((f" The first failure: {cell.failure}" for cell in report.study.cells if cell.failure), "")
        yield f"Incomplete: {progress.headline(report.study)}{cause}"
    yield from report.study.notices[:1]


def _export(report: Report, found: Finding | None) -> list[str]:
    export = found and found.is_recommended and report.exporting(found)
    if not export:
        return []
    command = ["To export it:", *export_command.as_lines(export.arguments, WIDTH)] if export.arguments else []
    return [*_paragraph(export.note), *command]


def _of_verdicts(findings: Sequence[Finding]) -> Table:
    rows = []
    for found in findings:
        edit = found.edit and found.edit._replace(category=None).label
        outcome = "use it" if found.is_recommended else "not confirmed" if edit else "none qualifies"
        rows.append([found.title, edit or "–", outcome, found.facts[0].answer if found.facts else "–"])
    measures = ", ".join(dict.fromkeys(fact.question for found in findings for fact in found.facts[:1]))
    note = (
        f"{measures}, on the held-out part. " * bool(measures) + "The report has the reasons and the export commands."
    )
    return Table("verdicts", "", ["model", "best edit", "verdict", "bias"], rows, note, labels=3)


def _table(report: Report) -> Table:
    """Returns the verdicts if there are several, and otherwise the most telling table of scores."""
    if report.findings[1:]:
        return _of_verdicts(report.findings)
    has_bias = any(chooser.metric.whole.measures for chooser in report.choosers)
    return next(iter([*(() if has_bias else report.sections["glue"]), *report.tables]), Table("", "", [], []))


def _fitted(table: Table, height: int, short: Callable[[str], str], found: Finding | None) -> list[str]:
    """Returns the table's first columns and rows as lines, with its names cut to fit."""
    note = [] if found or table.name != "verdicts" else _paragraph(table.note)
    room = height - 3 - len(note)  # A header takes two lines, and a rule one.
    if room < 2 or not table.rows:
        return []
    rows = [[short(cell) for cell in row[:_TABLE_COLUMNS]] for row in table.rows]
    rows = [row for row in rows if any(row[1:])]
    more = [f"The report has {len(rows) - room + 1} more rows."] if len(rows) > room else []
    header = [textwrap.fill(text, 34, max_lines=2, placeholder="…") for text in table.header[:_TABLE_COLUMNS]]
    for widest in range(60, 7, -1):
        cut = [[formats.cut(cell, widest) for cell in row] for row in rows[: room - len(more)]]
        lines = formats.as_text(dataclasses.replace(table, title="", header=header, rows=cut, note="")).splitlines()
        if max(map(len, lines)) <= WIDTH:
            break
    return [*(line[:WIDTH] for line in lines), *more, *note]


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(
        formats.cut(text, len(text)), WIDTH, max_lines=_MOST_LINES, placeholder=" …", break_on_hyphens=False
    )


def _folded(text: str) -> list[str]:
    """Wraps a text that may hold a path, and so must stay whole."""
    return textwrap.wrap(text, WIDTH, break_on_hyphens=False)
