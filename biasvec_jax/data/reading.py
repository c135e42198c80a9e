"""The one reader of users' files: text, JSON and tables, however they were saved."""

import collections
import csv
import dataclasses
import itertools
import json
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import chardet

from biasvec_jax.errors import BiasVecError, first_line, some

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
MAX_CHARACTERS = 100_000  # Of one text, which is some fifty times what a model can read.
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_HEADER_LINES = 20
_DELIMITERS = ",;\t|"
# What spreadsheets and editors save. With more to choose from, a Western text can be taken for another: cp1250
# makes "naďve" of "naïve".
_ENCODINGS = """
    ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256
    gb18030 big5hkscs cp932 cp949
""".split()
_NOT_PLAIN_TEXT = {  # How such a file begins, and what it is.
    r"\{\\rtf": "a rich text (RTF) document. Save it as plain text",
    r"version https://git-lfs\.": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    r"<!doctype html|<html": "a web page. If it is a download, get the raw file",
    r"%pdf-": "a PDF document. Save it as plain text",
}

Columns = Mapping[str, Sequence[str]]  # Each column's name here, and the other names it may go by.
Record = dict[str, Any]


class UnclearColumn(BiasVecError):
    """No column, or more than one, has a name that is wanted."""


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """One record of a table. Every cell is text, so "NA" and "007" stay as they were typed."""

    place: str
    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        if not self.cells.get(column):
            raise BiasVecError(f"{self.place}: `{column}` is empty. Fill it in, or delete the row.")
        return self.cells[column]


def read_text(path: Path) -> str:
    """The file as NFC text with plain spaces and `\\n` line ends, from any usual encoding."""
    try:
        check_size(path.stat().st_size, path)
        raw = path.read_bytes()
    except OSError as error:
        raise BiasVecError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = encoding_of(raw, path)
    try:
        text = _tidy(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BiasVecError(f"{path}, line {line}: not valid {encoding}. Save the file as UTF-8.") from error
    if "\0" in text:
        raise BiasVecError(f"{path} is not a text file. Save it as UTF-8 text.")
    for start, what in _NOT_PLAIN_TEXT.items():
        if re.match(rf"\s*(?:{start})", text, re.IGNORECASE):
            raise BiasVecError(f"{path} is {what}.")
    warn_unless_unicode(path, encoding, text)
    return text


def warn_unless_unicode(path: Path, encoding: str, text: str) -> None:
    """Any other encoding is a guess, so the user is shown a word of the `text` as it was read."""
    if not encoding.startswith("utf"):
        example = re.search(r"\S{0,20}[^\0-\x7f]\S{0,20}", text)
        log.warning(
            "%s is not UTF-8, and is read as %s%s. If that is wrong, save it as UTF-8.",
            *(path, encoding, f", which gives {example[0]!r}" if example else ""),
        )


def encoding_of(raw: bytes, path: Path) -> str:
    """The name of the codec for a file's bytes."""
    found = chardet.detect(raw, max_bytes=len(raw) or 1, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if found is None:
        raise BiasVecError(f"{path} is not a text file. Save it as UTF-8 text.")
    return "utf-8" if found == "ascii" else found  # The bytes may be only a sample.


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank."""
    numbered = enumerate(read_text(path).split("\n"), start=1)
    lines = [clean(line.strip(), f"{path}, line {number}") for number, line in numbered if line.strip()]
    if not lines:
        raise BiasVecError(f"{path} is empty.")
    return lines


def read_json(path: Path, **options: Any) -> Any:
    """`options` are those of `json.loads`."""
    return _parse_json(read_text(path), path, **options)


def is_table(path: Path, required: Columns) -> bool:
    """Whether the suffix says so, or else the content: JSON records, or a header of several columns."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return True
    text = read_text(path)
    top = text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
    # A sentence can hold commas, so only a header with tabs is looked for below a title.
    headers = [*(line.split("\t") for line in top), *(top[0].split(delimiter) for delimiter in _DELIMITERS)]
    return _holds_records(text) or any(
        len(cells) > 1 and len(_match(cells, required)) == len(required) for cells in headers
    )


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
    found = _match(header, columns)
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
        raise _missing_columns(path, required, header)
    return rows


def check_size(size: int, source: object) -> None:
    if size > MAX_BYTES:
        raise BiasVecError(f"{source} is larger than {MAX_BYTES >> 30} GiB. Use a part of it.")


def clean(text: str, place: str) -> str:
    """One text, as `read_text` would give it: JSON's escapes and Parquet get past that."""
    if len(text) > MAX_CHARACTERS:
        raise BiasVecError(f"{place}: the text is longer than {MAX_CHARACTERS:,} characters. Split it into sentences.")
    if text.isascii() and "\r" not in text:
        return text
    half = re.search("[\ud800-\udfff]", text)
    if half:
        raise BiasVecError(f"{place}: {half[0]!a} is half of a character, as of an emoji that was cut. Delete it.")
    return _tidy(text)


def warn_of_lookalikes(values: Iterable[str], path: Path, column: str) -> None:
    """Values that group rows, as "male" and "Male.", may be one that was typed in two ways. They stay apart."""
    spellings = collections.defaultdict(list)
    for value in dict.fromkeys(values):
        spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".,; ")].append(value)
    alike = [" and ".join(map(repr, ways)) for ways in spellings.values() if len(ways) > 1]
    if alike:
        log.warning("%s: `%s` has values that look alike, and count apart: %s.", path, column, some(alike))


def normal_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r?\r\n|\r", "\n", text).replace("\N{NO-BREAK SPACE}", " "))


def _parse_json(text: str, path: Path, line: int = 1, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cure = " It may be cut off: if it is a copy or a download, get it again." if is_cut else ""
        raise BiasVecError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}).{cure}") from error
    except (RecursionError, ValueError) as error:
        raise BiasVecError(f"{path}: its JSON is nested too deeply, or holds a number that is too long.") from error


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
    return _delimited_records(re.findall(r".*\n|.+", text), path, required, known, quoted, header)


def _holds_records(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text))


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Record]]:
    items: Iterable[tuple[str, Any]]
    if text.lstrip().startswith("["):
        items = ((f"{path}, item {n}", item) for n, item in enumerate(_parse_json(text, path), start=1))
    elif re.match(r"\s*\{ *\n", text):
        raise BiasVecError(
            f"{path} is one JSON object, with {some(_parse_json(text, path))}. A table is a list of records, or has "
            'a record on each line: in pandas, save it with orient="records".'
        )
    else:
        lines = enumerate(text.split("\n"), start=1)
        items = ((f"{path}, line {n}", _parse_json(line, path, n)) for n, line in lines if line.strip())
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


def _delimited_records(
    lines: list[str], path: Path, required: Columns, known: Columns, quoted: bool, given: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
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
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else _DELIMITERS
    found = []
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            uncut = len(cells) == 1 and any(other in line for other in delimiters)
            if not uncut and _match(cells, required).keys() == required.keys():
                found.append((number, delimiter, cells))

    def merit(cells: list[str]) -> tuple[int, int, bool]:
        exact = _match(cells, dict.fromkeys(required, ()))
        return len(_match(cells, known)), len(exact), sum(bool(cell.strip()) for cell in cells) > 1

    if found and not merit(found[0][2])[-1]:  # One word alone may be a title, such as "Stereotype".
        return max([found[0], *(line for line in found if merit(line[2])[-1])], key=lambda line: merit(line[2]))
    if found:
        return found[0]
    if not any(line.strip() for line in lines):
        raise BiasVecError(f"{path} is empty.")
    raise _missing_columns(path, required, [next(line.strip()[:80] for line in lines if line.strip())])


def _match(header: Sequence[str], columns: Columns) -> dict[str, str]:
    present = {normal_name(name): name for name in header}
    return {
        column: present[names[0]]
        for column, aliases in columns.items()
        if (names := [name for name in map(normal_name, (column, *aliases)) if name in present])
    }


def _missing_columns(path: Path, required: Columns, header: Sequence[str]) -> BiasVecError:
    wanted = " and ".join(f"`{c}`" + (f" (or {', '.join(also)})" if also else "") for c, also in required.items())
    return UnclearColumn(f"{path} needs a header with {wanted}, but has: {some(header)}.")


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
