"""Static word vectors in the text formats of GloVe and word2vec."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from biasvec_jax import files
from biasvec_jax.data import reading
from biasvec_jax.errors import BiasVecError

_ENDS_IN_NUMBERS = re.compile(r"(^|\s)[-+.\d]\S*\s+[-+.\d]\S*\s*$")


def read_word_vectors(path: files.StrPath, words: Collection[str]) -> dict[str, np.ndarray]:
    """The vectors of those `words` that the file has. It is streamed, so its size is not limited."""
    path = Path(path).expanduser()
    vectors: dict[str, np.ndarray] = {}
    size = 0
    try:
        with path.open("rb") as stream:
            encoding = reading.evident_encoding(stream.read(3)) or "utf-8"
        with path.open(encoding=encoding, errors="replace" if "16" in encoding else "surrogateescape") as lines:
            for number, line in enumerate(lines, start=1):
                if "\0" in line:
                    raise BiasVecError(f"{path} is binary. Save the vectors as text, one word a line.")
                if not line.strip() or not (size or _ENDS_IN_NUMBERS.search(line[-200:])):  # Or is a title.
                    continue
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
                if not size:
                    first = line.split()
                    has_header = len(first) == 2 and all(field.isdigit() for field in first)
                    size = int(first[1]) if has_header else len(first) - 1
                    if has_header:
                        continue
                if line.split(maxsplit=1)[0] in words:
                    word, vector = _parse(line, size, f"{path}, line {number}")
                    vectors.setdefault(word, vector)
    except OSError as error:
        raise BiasVecError(f"Cannot read {path}: {error.strerror}.") from error
    return {word: vector for word, vector in vectors.items() if word in words}


def _parse(line: str, size: int, place: str) -> tuple[str, np.ndarray]:
    word, *numbers = line.strip().rsplit(maxsplit=size)  # Some of GloVe's words hold spaces.
    try:
        vector = np.array(numbers, np.float32)
    except ValueError as error:
        raise BiasVecError(f"{place}: expected a word and {size} numbers ({error}).") from error
    if len(vector) != size or not np.isfinite(vector).all():
        raise BiasVecError(f"{place}: expected a word and {size} finite numbers, as on the first line.")
    return word, vector
