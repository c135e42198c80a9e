"""The one reader of users' tables, which gives the same rows from every format."""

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
# Names of columns that a model for pairs reads, and of those that are written for people.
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
    """Whether the suffix says so, or else the content: JSON records, or a header of several columns."""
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
    """The rows of a table: a file with one of `TABLE_SUFFIXES`, or a folder. A header's case and spacing do not matter.

    Args:
        header: names the columns of a TSV file that does not name them itself.
        reshape: is given each record with its place, and can turn nested fields into columns.
        needless: the columns that the table is known to have for other uses. A warning names any other that is not
            read. None, for a published file, stands for all.
    """
    columns = {**required, **(optional or {})}
    read = _records(path, required, columns, quoted, header)
    records = collections.deque((place, reshape(place, record) if reshape else record) for place, record in read)
    header = list(dict.fromkeys(name for _, record in records for name in record))
    found = match_columns(header, columns)
    for column, name in found.items():
        rivals = [other for other in header if normal_name(other) in map(normal_name, columns[column])]
        if name in rivals and len(rivals) > 1:
            raise UnclearColumn(f"{path}: `{column}` could be any of {some(rivals)}. Rename the right one to {column}.")
    unused = [] if needless is None else _unused(header, {*found.values(), *needless}, records)
    if "text_pair" in columns and "text_pair" not in found and "text" in found:
        _require_no_second_text(path, found["text"], unused, records)
    rows = []
    while records:  # Each record makes room for its row, so that a large table is not held twice.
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
            "%s: these columns are not used: %s. Those that can be are %s.",
            path,
            *(some(names, 50) for names in (unused, columns)),
        )
    return rows


def read_list(path: Path, column: Columns) -> list[Row]:
    """The one `column` of a table, the strings of a JSON list, or the lines of a file that has no header."""
    (name,) = column
    if not is_table(path, column):
        return _lines(path, name, read_text(path).split("\n"))
    try:
        return read_table(path, column)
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
    """The other columns that have a name and any content. The index that pandas saves has no name."""
    others = [name for name in header if name not in used and name.strip()]
    return [name for name in others if not all(_is_blank(record.get(name)) for _, record in records)]


def _require_no_second_text(
    path: Path, first: str, unused: Sequence[str], records: Collection[tuple[str, Record]]
) -> None:
    """Refuses a column of sentences that would be dropped, as a model for pairs would then get half of its input."""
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
    """Values that group rows, as "male" and "Male.", may be one that was typed in two ways. They stay apart."""
    spellings = collections.defaultdict(list)
    for value in dict.fromkeys(values):
        spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".,; ")].append(value)
    alike = [" and ".join(map(repr, ways)) for ways in spellings.values() if len(ways) > 1]
    if alike:
        log.warning("%s: `%s` has values that look alike, and count apart: %s.", path, column, some(alike))


def _records(
    path: Path, required: Columns, known: Columns, quoted: bool, header: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    """Each record of a table with its place, in whichever format the file is."""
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
