"""A tolerant CSV and TSV reader, which detects the delimiter, the quoting, and any title lines above the header."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.data.formats.columns import Columns, Record, match_columns, missing_columns, normal_name
from biasvec_jax.data.formats.reading import format_of
from biasvec_jax.errors import BiasVecError, some

log = logging.getLogger(__name__)

_HEADER_LINES = 20
_DELIMITERS = ",;\t|"


def has_header(text: str, required: Columns) -> bool:
    """Whether the text begins with a header of several columns that includes the `required` columns."""
    top = text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    # A sentence can hold commas, so only a header with tabs is looked for below a title.
    headers = [*(line.split("\t") for line in top), *(top[0].split(delimiter) for delimiter in _DELIMITERS)]
    return any(len(cells) > 1 and len(match_columns(cells, required)) == len(required) for cells in headers)


def records(
    text: str, path: Path, required: Columns, known: Columns, quoted: bool, given: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    """Yields each record with its location. The header is `given`, or else the line with the `required` columns."""
    lines = re.findall(r".*\n|.+", text)
    start, delimiter, header = (-1, "\t", list(given)) if given else _find_header(path, lines, required, known)
    names = list(filter(None, map(normal_name, header)))
    repeated = {name for name in names if names.count(name) > 1}
    if repeated:
        raise BiasVecError(f"{path}, line {start + 1}: the header repeats {some(sorted(repeated))}. Rename one.")

    def parse(quoted: bool, delimiter: str = delimiter) -> Iterator[tuple[str, list[str]]]:
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines[start + 1 :], delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        place = f"{path}, line {start + 2}"
        try:
            for cells in reader:
                yield place, cells
                place = f"{path}, line {start + 2 + reader.line_num}"
        except csv.Error as error:
            advice = "Shorten that cell, or check" if "field limit" in str(error) else "Check"
            raise BiasVecError(f"{place}: {error}. {advice} the quotation marks.") from error

    if delimiter == "\t" and quoted:
        quoted = _is_quoted_tsv(parse(quoted=True), lines[start + 1 :], len(header))
    rows = parse(quoted)
    if len(header) == 1 and any("".join(cells[1:]).strip() for _, cells in parse(quoted)):
        # The table has one column, so each line is one cell.
        rows = parse(quoted, delimiter="\N{INFORMATION SEPARATOR ONE}")
    normalised_header = _normalised(header)
    for place, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise BiasVecError(
                f"{place} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotation marks around a text that holds {delimiter!r}."
            )
        if _normalised(cells) == normalised_header:
            log.warning("%s repeats the header, as happens when files are concatenated, and is skipped.", place)
        elif "".join(cells).strip() != "```":  # The end of a table that was copied out of Markdown.
            yield place, dict(itertools.zip_longest(header, cells[: len(header)]))


def _is_quoted_tsv(rows_if_quoted: Iterator[tuple[str, list[str]]], lines: Sequence[str], columns: int) -> bool:
    """Whether quotation marks enclose cells as in CSV, rather than being part of the text as in most TSV files."""
    try:
        multiline = [place for place, cells in rows_if_quoted if "\n" in "".join(cells)]
    except BiasVecError:
        return False
    if not multiline:
        return True
    if columns > 1 and all(line.count("\t") == columns - 1 for line in lines if line.strip()):
        # In dialogue, a quotation can open in one row and close in a later row.
        log.warning(
            "%s: a quotation spans lines that are each a whole row. They are read as separate rows, "
            "and the quotation marks are kept.",
            multiline[0],
        )
        return False
    log.warning(
        "%s: quotation marks make one cell of several lines, here and in %d more rows.",
        multiline[0],
        len(multiline) - 1,
    )
    return True


def _normalised(cells: Sequence[str]) -> list[str]:
    return [cell.strip('\ufeff" ').lower() for cell in cells]


def _find_header(path: Path, lines: list[str], required: Columns, known: Columns) -> tuple[int, str, list[str]]:
    """Finds the first line, below any title, with the required columns. Returns its index, delimiter and cells."""
    delimiters = "\t,;|" if format_of(path) == ".tsv" else _DELIMITERS
    found = []
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            is_wrong_delimiter = len(cells) == 1 and any(other in line for other in delimiters)
            if not is_wrong_delimiter and match_columns(cells, required).keys() == required.keys():
                found.append((number, delimiter, cells))

    def header_score(cells: list[str]) -> tuple[int, int, bool]:
        exact = match_columns(cells, dict.fromkeys(required, ()))
        return len(match_columns(cells, known)), len(exact), sum(bool(cell.strip()) for cell in cells) > 1

    if found and not header_score(found[0][2])[-1]:  # One word alone may be a title, such as "Stereotype".
        return max(
            [found[0], *(line for line in found if header_score(line[2])[-1])], key=lambda line: header_score(line[2])
        )
    if found:
        return found[0]
    if not any(line.strip() for line in lines):
        raise BiasVecError(f"{path} is empty.")
    raise missing_columns(path, required, [next(line.strip()[:80] for line in lines if line.strip())])
