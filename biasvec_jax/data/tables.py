"""The one reader of users' tables, which gives the same rows from CSV, TSV, JSON, JSON Lines and Parquet."""

import collections
import dataclasses
import json
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.data import delimited
from biasvec_jax.data.columns import Columns, Record, UnclearColumn, match_columns, missing_columns, normal_name
from biasvec_jax.data.reading import check_size, clean, parse_json, read_text
from biasvec_jax.errors import BiasVecError, first_line, some

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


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
    if path.suffix.lower() in TABLE_SUFFIXES:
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
) -> list[Row]:
    """The rows of a CSV, TSV, JSON, JSON Lines or Parquet file. A header's case and spacing do not matter.

    `header` names the columns of a TSV file that does not name them itself. `reshape` is given each record
    with its place, and can turn nested fields into columns.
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
    rows = []
    while records:  # Each record makes room for its row, so that a large table is not held twice.
        place, record = records.popleft()
        if not all(map(_is_blank, record.values())):
            rows.append(Row(place, {column: _cell(record.get(name), name, place) for column, name in found.items()}))
    if not rows:
        raise BiasVecError(f"{path} has no rows.")
    if not required.keys() <= found.keys():
        raise missing_columns(path, required, header)
    return rows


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
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_records(path)
    text = read_text(path)
    if suffix in (".json", ".jsonl", ".ndjson") or _holds_records(text):
        return _json_records(text, path)
    return delimited.records(text, path, required, known, quoted, header)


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


def _parquet_records(path: Path) -> Iterator[tuple[str, Record]]:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        check_size(sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups)), path)
        records = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise BiasVecError(f"Cannot read {path} as Parquet: {first_line(error)}.") from error
    return ((f"{path}, row {n}", record) for n, record in enumerate(records, start=1))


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
