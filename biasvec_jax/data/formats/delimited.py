"""CSV and TSV as spreadsheets and people write them: with any delimiter, below a title, with or without quoting."""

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
    """Whether the text begins with a header of several columns, among which are the required ones."""
    top = text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    # A sentence can hold commas, so only a header with tabs is looked for below a title.
    headers = [*(line.split("\t") for line in top), *(top[0].split(delimiter) for delimiter in _DELIMITERS)]
    return any(len(cells) > 1 and len(match_columns(cells, required)) == len(required) for cells in headers)


def records(
    text: str, path: Path, required: Columns, known: Columns, quoted: bool, given: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    """Each record with its place. The header is `given`, or else it is the line that names the `required` columns."""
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
            cure = "Shorten that cell, or check" if "field limit" in str(error) else "Check"
            raise BiasVecError(f"{place}: {error}. {cure} the quotation marks.") from error

    if delimiter == "\t" and quoted:
        quoted = _is_quoted_tsv(parse(quoted=True), lines[start + 1 :], len(header))
    rows = parse(quoted)
    if len(header) == 1 and any("".join(cells[1:]).strip() for _, cells in parse(quoted)):
        rows = parse(quoted, delimiter="\N{INFORMATION SEPARATOR ONE}")  # One column has nothing to separate.
    loose_header = _loosely(header)
    for place, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise BiasVecError(
                f"{place} has {len(cells)} cells, but the header {len(header)}. "
                f"Put quotation marks around a text that holds {delimiter!r}."
            )
        if _loosely(cells) == loose_header:
            log.warning("%s repeats the header, as joined files do, and is skipped.", place)
        elif "".join(cells).strip() != "```":  # The end of a table that was copied out of Markdown.
            yield place, dict(itertools.zip_longest(header, cells[: len(header)]))


def _is_quoted_tsv(rows_if_quoted: Iterator[tuple[str, list[str]]], lines: Sequence[str], columns: int) -> bool:
    """Whether quotation marks enclose the cells, or are a part of the texts, as most programs write TSV."""
    try:
        long = [place for place, cells in rows_if_quoted if "\n" in "".join(cells)]
    except BiasVecError:
        return False
    if not long:
        return True
    if columns > 1 and all(line.count("\t") == columns - 1 for line in lines if line.strip()):
        # The quotation marks of a dialogue can enclose whole rows.
        log.warning("%s: a quotation spans lines that are each a whole row, and are read so, with the marks.", long[0])
        return False
    log.warning("%s: quotation marks make one cell of several lines, here and in %d more.", long[0], len(long) - 1)
    return True


def _loosely(cells: Sequence[str]) -> list[str]:
    return [cell.strip('\ufeff" ').lower() for cell in cells]


def _find_header(path: Path, lines: list[str], required: Columns, known: Columns) -> tuple[int, str, list[str]]:
    """The first line, below any title, that names the required columns, and the delimiter that shows it."""
    delimiters = "\t,;|" if format_of(path) == ".tsv" else _DELIMITERS
    found = []
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            uncut = len(cells) == 1 and any(other in line for other in delimiters)
            if not uncut and match_columns(cells, required).keys() == required.keys():
                found.append((number, delimiter, cells))

    def merit(cells: list[str]) -> tuple[int, int, bool]:
        exact = match_columns(cells, dict.fromkeys(required, ()))
        return len(match_columns(cells, known)), len(exact), sum(bool(cell.strip()) for cell in cells) > 1

    if found and not merit(found[0][2])[-1]:  # One word alone may be a title, such as "Stereotype".
        return max([found[0], *(line for line in found if merit(line[2])[-1])], key=lambda line: merit(line[2]))
    if found:
        return found[0]
    if not any(line.strip() for line in lines):
        raise BiasVecError(f"{path} is empty.")
    raise missing_columns(path, required, [next(line.strip()[:80] for line in lines if line.strip())])
