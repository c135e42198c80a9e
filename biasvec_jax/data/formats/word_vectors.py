"""Static word vectors in the text formats of GloVe and word2vec."""

import io
import itertools
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np

from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

_SAMPLE_WORDS = 500
_SPACES = " \t\r\n"  # Any other whitespace, such as a no-break space, is part of the word.
_GAP = re.compile(f"[{_SPACES}]+")
_ENDS_IN_NUMBERS = re.compile(r"(^|\s)[-+.\d]\S*\s+[-+.\d]\S*\s*$")


def read_word_vectors(path: files.StrPath, words: Collection[str]) -> dict[str, np.ndarray]:
    """Reads the vectors of `words`, skipping any that the file lacks. The file is streamed, so it can have any size."""
    path = Path(path).expanduser()
    vectors: dict[str, np.ndarray] = {}
    size = 0
    try:
        sample = _encoding_sample(path)
        encoding = reading.encoding_of(sample, path)
        reading.warn_unless_unicode(path, encoding, sample.decode(encoding, errors="replace"))
        # Undecodable bytes are replaced, because some files have words that are cut off in the middle of a character.
        with io.TextIOWrapper(reading.opened(path), encoding, errors="replace") as lines:
            for number, line in enumerate(lines, start=1):
                if "\0" in line:
                    raise BiasVecError(f"{path} is binary. Save the vectors as text, one word a line.")
                if not line.strip() or not (size or _ENDS_IN_NUMBERS.search(line[-200:])):  # Blank, or a title.
                    continue
                line = line.strip(_SPACES) if line.isascii() else unicodedata.normalize("NFC", line.strip(_SPACES))
                if not size:
                    first = _GAP.split(line)
                    has_header = len(first) == 2 and all(field.isdigit() for field in first)
                    size = int(first[1]) if has_header else len(first) - 1
                    if has_header:
                        continue
                if _GAP.split(line, maxsplit=1)[0] in words:
                    word, vector = _parse(line, size, f"{path}, line {number}")
                    vectors.setdefault(word, vector)
    except reading.CANNOT_READ as error:
        raise reading.cannot_read(path, error) from error
    return {word: vector for word, vector in vectors.items() if word in words}


def words_in(text: str) -> list[str]:
    """Splits a stimulus into words, without surrounding punctuation. Symbols in a word stay, as in "c++"."""
    chunks = (chunk.strip('.,;:!?"“”„«»()[]।。') for chunk in text.split())
    return [word for chunk in chunks for word in re.split(r"(?=['’]\w)", chunk) if any(map(str.isalnum, word))]


def _encoding_sample(path: Path) -> bytes:
    """A sample for detecting the encoding: the file's first lines or, if they are ASCII, its first non-ASCII words."""
    with reading.opened(path) as stream:
        start = stream.read(2**16)
        if b"\0" in start:  # UTF-16 cannot be split into lines as bytes, and any part of it is enough to detect it.
            return start
        first_lines = b"".join(start.splitlines(keepends=True)[:_SAMPLE_WORDS])
        if not first_lines.isascii():
            return first_lines
        stream.seek(0)
        words = (line.split(maxsplit=1)[0] for line in stream if not line.isascii())
        return b" ".join(itertools.islice(words, _SAMPLE_WORDS)) + b"\n"


def _parse(line: str, size: int, place: str) -> tuple[str, np.ndarray]:
    fields = _GAP.split(line)
    word_fields = max(1, len(fields) - size)  # Some of GloVe's words hold spaces.
    word, numbers = " ".join(fields[:word_fields]), fields[word_fields:]
    try:
        vector = np.array(numbers, np.float32)
    except ValueError as error:
        raise BiasVecError(f"{place}: expected a word and {size} numbers ({error}).") from error
    if len(vector) != size or not np.isfinite(vector).all():
        raise BiasVecError(f"{place}: expected a word and {size} finite numbers, as on the first line.")
    return word, vector
