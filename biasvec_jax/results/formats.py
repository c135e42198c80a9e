"""Formats tables as plain text, Markdown or LaTeX, and rows as CSV or JSON. A user's text is escaped in each format."""

import csv
import dataclasses
import io
import json
import re
import textwrap
from collections.abc import Hashable, Sequence

import tabulate

from biasvec_jax.storage.files import Json

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # LaTeX would read these as options of a preceding \\.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "λ": r"$\lambda$",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "–": "--",
    "−": "$-$",
    "×": r"$\times$",
    "…": r"\dots{}",
    "\n": " ",
}
_ROWS_A_FLOAT = 36  # A float cannot run over a page.
_COLUMN_CHARACTERS = 55  # A table with longer rows gets the width of the page.


@dataclasses.dataclass(frozen=True)
class Table:
    name: str  # The file name, without a suffix.
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1  # The number of leading columns that hold text, not numbers.
    keys: Sequence[Hashable] = ()  # The edit that each row is about, so that the HTML page can mark the row.


def slug(text: str) -> str:
    """Makes a text safe to use in a file name."""
    return re.sub(r"(?:[^\w+=-]|_)+", "_", text).strip("_").encode()[:100].decode(errors="ignore")


def cut(text: str, width: int) -> str:
    """Keeps the start and the end of a long text, on one line and without control characters."""
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    kept_end = width // 3
    return text if len(text) <= width else f"{text[: width - kept_end - 1]}…{text[-kept_end:]}"


def as_text(table: Table) -> str:
    alignment = ["left" if at < table.labels else "right" for at in range(len(table.header))]
    # If every column is text, the last column holds sentences, which are wrapped.
    is_prose = table.labels == len(table.header) > 1
    rows = (
        [[*row[:-1], textwrap.fill(row[-1], 70, break_long_words=False, break_on_hyphens=False)] for row in table.rows]
        if is_prose
        else table.rows
    )
    body = tabulate.tabulate(rows, table.header, disable_numparse=True, colalign=alignment) if rows else ""
    return "\n".join(filter(None, [table.title, body, textwrap.fill(table.note, 100)])) + "\n"


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&$~]", r"\\\g<0>", text.replace("\n", " "))


def as_markdown(table: Table) -> str:
    """Formats a table without padding its cells, so that a changed number changes only one line of a diff."""

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    rule = line([":--" if at < table.labels else "--:" for at in range(len(table.header))])
    body = "\n".join([line(table.header), rule, *map(line, table.rows)])
    return "\n\n".join(filter(None, [f"### {markdown_text(table.title)}", body, markdown_text(table.note)])) + "\n"


def as_latex(table: Table) -> str:
    """Formats a table as a float labelled `tab:NAME`, or as several if it is long. Needs `booktabs` and `graphicx`."""

    def escaped(text: str) -> str:
        return re.sub(r"(?<![\w.])-(?=\d)", "$-$", "".join(_LATEX.get(character, character) for character in text))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    characters = sum(2 + max(map(len, column)) for column in zip(table.header, *table.rows, strict=True))
    kind = "table" if characters <= _COLUMN_CHARACTERS else "table*"
    label = "tab:" + re.sub(r"[^\w+=-]", lambda match: f"u{ord(match[0]):x}", table.name, flags=re.ASCII)
    lines = []
    for number, first in enumerate(range(0, len(table.rows), _ROWS_A_FLOAT), start=1):
        caption = f"{table.title}. {table.note}".strip() if number == 1 else f"{table.title}, continued."
        lines += [
            *([r"\clearpage"] if number > 1 else []),  # LaTeX can queue only a limited number of floats.
            rf"\begin{{{kind}}}",
            r"\centering\small",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", line(table.header), r"\midrule"),
            *map(line, table.rows[first : first + _ROWS_A_FLOAT]),
            *(r"\bottomrule", r"\end{tabular}}"),
            rf"\caption{{{escaped(caption)}}}",
            rf"\label{{{label if number == 1 else f'{label}:{number}'}}}",
            rf"\end{{{kind}}}",
        ]
    return "\n".join(lines) + "\n"


def as_csv(rows: Sequence[Json], columns: Sequence[str] = ()) -> str:
    """Formats rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(rows[0] if rows else columns)
    formula = ("=", "+", "-", "@", "\t", "\r")
    writer.writerows(
        [f"'{v}" if isinstance(v, str) and v.startswith(formula) else v for v in row.values()] for row in rows
    )
    return buffer.getvalue()


def as_json(rows: Sequence[Json]) -> str:
    return "[\n" + ",\n".join(json.dumps(row, allow_nan=False) for row in rows) + "\n]\n"


def plain(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(plain, value))
    return "–" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def of_rows(title: str, rows: Sequence[Json], note: str = "", labels: int = 1) -> Table:
    return Table(
        "rows", title, list(rows[0]) if rows else [], [list(map(plain, row.values())) for row in rows], note, labels
    )
