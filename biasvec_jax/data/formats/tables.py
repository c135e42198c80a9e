"""Reads users' tables. Every format (CSV, TSV, JSON, Parquet, Excel or a folder) gives the same rows."""

import collections
import csv
import dataclasses
import json
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.data import language
from biasvec_jax.data.formats import containers, delimited
from biasvec_jax.data.formats.columns import Columns, Record, UnclearColumn, match_columns, missing_columns, normal_name
from biasvec_jax.data.formats.reading import clean, format_of, parse_json, read_text
from biasvec_jax.errors import BiasVecError, some

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# Column names that suggest an input of a sentence-pair model, and names that suggest a note for human readers.
_INPUT = re.compile("query|question|passage|document|context|prompt|response|hypothesis|premise")
_REMARK = re.compile("note|comment|remark|template|reason", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """One record of a table. Every cell is text, so "NA" and "007" stay as they were typed."""

    place: str
    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        if not self.cells.get(column):
            raise BiasVecError(f"{self.place}: `{column}` is empty. Fill it in, or delete the row.")
        return self.cells[column]


def is_table(path: Path, required: Columns) -> bool:
    """Whether a path is a table, judging by its suffix or else its content: JSON records, or a multi-column header."""
    if path.is_dir() or format_of(path) in TABLE_SUFFIXES:
        return True
    text = read_text(path)
    return _holds_records(text) or delimited.has_header(text, required)


def read_table(
    path: Path,
    required: Columns,
    optional: Columns | None = None,
    quoted: bool = True,
    header: Sequence[str] | None = None,
    reshape: Callable[[str, Record], Record] | None = None,
    needless: Collection[str] | None = (),
) -> list[Row]:
    """Reads the rows of a table: a file with one of `TABLE_SUFFIXES`, or a folder.

    Case and spacing in the header do not matter.

    Args:
        path: the file or folder.
        required: the columns that the table must have, each with its aliases.
        optional: the columns to read if the table has them.
        quoted: whether quotation marks can enclose a cell. If false, they are part of the text.
        header: the column names, for a TSV file that has no header line.
        reshape: is called with each record's location and the record, and can turn nested fields into columns.
        needless: columns that the table is expected to have but that are not read. Any other unused column causes a
            warning. Pass None, as for a published data set, to warn about no column.
    """
    columns = {**required, **(optional or {})}
    read = _records(path, required, columns, quoted, header)
    records = collections.deque((place, reshape(place, record) if reshape else record) for place, record in read)
    header = list(dict.fromkeys(name for _, record in records for name in record))
    found = match_columns(header, columns)
    for column, name in found.items():
        candidates = [other for other in header if normal_name(other) in map(normal_name, columns[column])]
        if name in candidates and len(candidates) > 1:
            raise UnclearColumn(
                f"{path}: `{column}` could be any of {some(candidates)}. Rename the right one to {column}."
            )
    unused = [] if needless is None else _unused(header, {*found.values(), *needless}, records)
    if "text_pair" in columns and "text_pair" not in found and "text" in found:
        _require_no_second_text(path, found["text"], unused, records)
    rows = []
    while records:  # Each record is freed as its row is made, so that a large table is not in memory twice.
        place, record = records.popleft()
        if not all(map(_is_blank, record.values())):
            rows.append(Row(place, {column: _cell(record.get(name), name, place) for column, name in found.items()}))
    if not rows:
        raise BiasVecError(f"{path} has no rows.")
    if not required.keys() <= found.keys():
        raise missing_columns(path, required, header)
    if renamed := [f"{name} as {column}" for column, name in found.items() if name != column and needless is not None]:
        log.info("%s: reading the column %s.", path, some(renamed))
    if unused:
        log.warning(
            "%s: these columns are not used: %s. The columns that can be used are %s.",
            path,
            *(some(names, 50) for names in (unused, columns)),
        )
    return rows


def read_list(path: Path, column: Columns, optional: Columns | None = None) -> list[Row]:
    """Reads a list of texts from a table's `column`, a JSON list of strings, or the lines of a file with no header."""
    (name,) = column
    if not is_table(path, column):
        return _lines(path, name, read_text(path).split("\n"))
    try:
        return read_table(path, column, optional)
    except UnclearColumn:
        if format_of(path) not in (".csv", ".tsv", ".xlsx"):
            raise
        lines = _as_delimited(path).split("\n")
        cells = list(csv.reader(lines, delimiter="\t" if format_of(path) == ".tsv" else ","))
        if any("".join(row[1:]).strip() for row in cells):
            raise
        return _lines(path, name, ["".join(row) for row in cells])  # A spreadsheet's one column, with no header.


def _lines(path: Path, column: str, lines: Sequence[str]) -> list[Row]:
    numbered = ((f"{path}, line {number}", line) for number, line in enumerate(lines, start=1) if line.strip())
    rows = [Row(place, {column: clean(line.strip(), place)}) for place, line in numbered]
    if not rows:
        raise BiasVecError(f"{path} is empty.")
    return rows


def _unused(header: Sequence[str], used: Collection[str], records: Collection[tuple[str, Record]]) -> list[str]:
    """The columns outside `used` that have a name and some content. This skips the unnamed index that pandas saves."""
    others = [name for name in header if name not in used and name.strip()]
    return [name for name in others if not all(_is_blank(record.get(name)) for _, record in records)]


def _require_no_second_text(
    path: Path, first: str, unused: Sequence[str], records: Collection[tuple[str, Record]]
) -> None:
    """Raises if an unused column looks like a second text, since a sentence-pair model would get half of its input."""
    for name in unused:
        cells = [str(record.get(name)).strip() for _, record in records]
        sentences = [cell for cell in cells if " " in cell or (len(cell) > 3 and language.UNSPACED.search(cell))]
        is_varied = len(sentences) > 0.8 * len(records) and len(set(sentences)) > min(20, len(records) // 2)
        # A query may be short, and repeated for many documents.
        if _INPUT.fullmatch(normal_name(name)) or (is_varied and not _REMARK.search(name)):
            raise UnclearColumn(
                f"{path} has texts in both `{first}` and `{name}`. If the model reads pairs, name the first `text` "
                "and the second `text_pair`. If it does not, delete one column, or rename it to `notes`."
            )


def warn_of_lookalikes(values: Iterable[str], path: Path, column: str) -> None:
    """Warns about values such as "male" and "Male." that may be two spellings of one value. They are not merged."""
    spellings = collections.defaultdict(list)
    for value in dict.fromkeys(values):
        spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".,; ")].append(value)
    alike = [" and ".join(map(repr, ways)) for ways in spellings.values() if len(ways) > 1]
    if alike:
        log.warning("%s: `%s` has values that look alike, and count apart: %s.", path, column, some(alike))


def _records(
    path: Path, required: Columns, known: Columns, quoted: bool, header: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    """Yields each record of a table with its location, whatever the file's format."""
    suffix = format_of(path)
    if path.is_dir():
        return containers.of_folder(path)
    if suffix == ".parquet":
        return containers.of_parquet(path)
    text = _as_delimited(path)
    if suffix in (".json", ".jsonl", ".ndjson") or _holds_records(text):
        return _json_records(text, path)
    return delimited.records(text, path, required, known, quoted, header)


def _as_delimited(path: Path) -> str:
    return containers.workbook_as_csv(path) if format_of(path) == ".xlsx" else read_text(path)


def _holds_records(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text))


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Record]]:
    items: Iterable[tuple[str, Any]]
    if text.lstrip().startswith("["):
        items = ((f"{path}, item {n}", item) for n, item in enumerate(parse_json(text, path), start=1))
    elif re.match(r"\s*\{ *\n", text):
        raise BiasVecError(
            f"{path} is one JSON object, with {some(parse_json(text, path))}. A table is a list of records, or has "
            'a record on each line: in pandas, save it with orient="records".'
        )
    else:
        lines = enumerate(text.split("\n"), start=1)
        items = ((f"{path}, line {n}", parse_json(line, path, n)) for n, line in lines if line.strip())
    for place, item in items:
        if not isinstance(item, dict | str):
            raise BiasVecError(f"{place}: expected an object or a string, not {json.dumps(item)[:40]}.")
        yield place, item if isinstance(item, dict) else {"text": item}


def _cell(value: Any, name: str, place: str) -> str:
    if isinstance(value, dict | list):
        raise BiasVecError(f"{place}: `{name}` must be text, not a {type(value).__name__}.")
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError as error:
            raise BiasVecError(f"{place}: `{name}` holds bytes that are not UTF-8 text.") from error
    return "" if _is_blank(value) else clean(str(value), place).strip()


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()
