"""Reads users' text and JSON files in any common encoding. All loaders, and `tables`, go through this module."""

import gzip
import itertools
import json
import logging
import re
import unicodedata
import zlib
from pathlib import Path
from typing import IO, Any, cast

import chardet

from biasvec_jax.errors import BiasVecError

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
CANNOT_READ = (OSError, EOFError, zlib.error)  # The last two come from a damaged `.gz` file.
MAX_CHARACTERS = 100_000  # The limit for one text, about fifty times what a model can read.
# The encodings that spreadsheets and editors save. With a longer list, Western European text can be misdetected: read
# as cp1250, "naïve" becomes "naďve".
_ENCODINGS = """
    ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 mac-roman
    gb18030 big5hkscs cp932 cp949
""".split()
_NOT_PLAIN_TEXT = {  # Maps a pattern for the start of a file to a description for the error message.
    r"\{\\rtf": "a rich text (RTF) document. Save it as plain text",
    r"version https://git-lfs\.": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    r"<!doctype html|<html": "a web page. If it is a download, get the raw file",
    r"%pdf-": "a PDF document. Save it as plain text",
}


def read_text(path: Path) -> str:
    """The file as NFC text with plain spaces and `\\n` line ends, from any usual encoding. A `.gz` is unpacked."""
    try:
        check_size(path.stat().st_size, path)
        with opened(path) as stream:
            raw = b"".join(itertools.islice(iter(lambda: stream.read(2**20), b""), (MAX_BYTES >> 20) + 1))
    except CANNOT_READ as error:
        raise cannot_read(path, error) from error
    check_size(len(raw), f"{path}, unpacked,")
    encoding = encoding_of(raw, path)
    try:
        text = _normalise(raw.decode(encoding))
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


def opened(path: Path) -> IO[bytes]:
    """Opens a file for reading bytes, and decompresses it if it is a `.gz` file."""
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def cannot_read(path: Path, error: Exception) -> BiasVecError:
    return BiasVecError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def format_of(path: Path) -> str:
    """The suffix that says what a file holds, in lower case: `.csv` for both `a.CSV` and `a.csv.gz`."""
    return _unpacked(path).suffix.lower()


def stem_of(path: Path) -> str:
    """The name of a file without its suffixes: `a` for both `a.csv` and `a.csv.gz`."""
    return path.resolve().name if path.is_dir() else _unpacked(path).stem


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def warn_unless_unicode(path: Path, encoding: str, text: str) -> None:
    """Warns that a non-Unicode encoding was guessed, and shows a decoded word so that the user can check the guess."""
    if not encoding.startswith("utf"):
        example = re.search(r"\S{0,20}[^\0-\x7f]\S{0,20}", text)
        log.warning(
            "%s is not UTF-8, and is read as %s%s. If that is wrong, save it as UTF-8.",
            *(path, encoding, f", which gives {example[0]!r}" if example else ""),
        )


def encoding_of(raw: bytes, path: Path) -> str:
    """Detects the encoding of a file's bytes, and returns the codec's name."""
    found = chardet.detect(raw, max_bytes=len(raw) or 1, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if found is None:
        raise BiasVecError(f"{path} is not a text file. Save it as UTF-8 text.")
    return "utf-8" if found == "ascii" else found  # `raw` may be only a sample, and the rest may not be ASCII.


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank."""
    numbered = enumerate(read_text(path).split("\n"), start=1)
    lines = [clean(line.strip(), f"{path}, line {number}") for number, line in numbered if line.strip()]
    if not lines:
        raise BiasVecError(f"{path} is empty.")
    return lines


def read_json(path: Path, **options: Any) -> Any:
    """Reads a JSON file. `options` are passed to `json.loads`."""
    return parse_json(read_text(path), path, **options)


def check_size(size: int, source: object) -> None:
    """Refuses a file or a download of more than `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise BiasVecError(f"{source} is larger than {MAX_BYTES >> 30} GiB. Use a part of it.")


def clean(text: str, place: str) -> str:
    """Checks and normalises one text as `read_text` does. Text from JSON escapes or Parquet has not had that step."""
    if len(text) > MAX_CHARACTERS:
        raise BiasVecError(f"{place}: the text is longer than {MAX_CHARACTERS:,} characters. Split it into sentences.")
    if text.isascii() and "\r" not in text:
        return text
    surrogate = re.search("[\ud800-\udfff]", text)
    if surrogate:
        raise BiasVecError(f"{place}: {surrogate[0]!a} is half of a character, such as a truncated emoji. Delete it.")
    return _normalise(text)


def _normalise(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r?\r\n|\r", "\n", text).replace("\N{NO-BREAK SPACE}", " "))


def parse_json(text: str, path: Path, line: int = 1, **options: Any) -> Any:
    """Parses JSON text. `line` is the line of the file on which `text` begins, for error messages."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        advice = " It may be cut off: if it is a copy or a download, get it again." if is_cut else ""
        raise BiasVecError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}).{advice}") from error
    except (RecursionError, ValueError) as error:
        raise BiasVecError(f"{path}: its JSON is nested too deeply, or holds a number that is too long.") from error
