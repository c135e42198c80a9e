"""Reads and writes a store's JSON files. Each file ends with a checksum, so that corruption is detected."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from biasvec_jax import errors
from biasvec_jax.results import upgrades
from biasvec_jax.storage import files, versions
from biasvec_jax.storage.files import Json

T = TypeVar("T")

_SEAL = re.compile(rb', "crc32": "([0-9a-f]{8})"\}\Z')
_SEAL_BYTES = len(', "crc32": "00000000"}')


def write(kind: str, path: Path, record: Json) -> None:
    """Writes the record atomically, with its kind, its format version and its checksum."""
    body = versions.stamp(kind, record).encode().removesuffix(b"}")
    files.write(path, b'%s, "crc32": "%08x"}' % (body, zlib.crc32(body)))


def read(kind: str, path: Path, build: Callable[[Json], T], context: upgrades.Context | None = None) -> T:
    """Reads the record in a file, and returns `build(record)`. A file without a checksum is accepted.

    Raises:
        Damaged: the file fails its checksum, or does not hold the record that `build` expects.
    """
    text = path.read_bytes()
    with errors.parsing(path):
        record = upgrades.read(kind, text, path, context)
        seal = _SEAL.match(text[-_SEAL_BYTES:])
        if seal and int(seal[1], 16) != zlib.crc32(text[:-_SEAL_BYTES]):
            raise ValueError("it fails its checksum")
        return build(record)
