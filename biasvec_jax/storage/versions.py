"""The kind and format version with which every stored record is marked. `results.upgrades` reads older versions."""

import json
from collections.abc import Mapping
from typing import Any

from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.storage.files import Json, StrPath

# The version in which each kind of file is written. To raise one, add a step to `results.upgrades` too.
FORMAT_VERSIONS = {"launch": 4, "cell": 2, "vector": 2, "tokenizer": 3} | dict.fromkeys(
    ("projection", "model", "checkpoint", "failure", "fit", "outline", "trial"), 1
)


def stamp(kind: str, record: Mapping[str, Any]) -> str:
    """Returns the JSON text of a record, marked with its kind and format version."""
    return json.dumps({"format": f"biasvec-{kind}", "version": FORMAT_VERSIONS[kind], **record}, allow_nan=False)


def unstamp(kind: str, text: str | bytes, path: StrPath) -> tuple[Json, int]:
    """Returns the record that `stamp` was given, and its version. `path` is where the text came from."""
    try:
        record = json.loads(text)
    except ValueError as error:
        raise Damaged(f"{path} is damaged or cut off: {error}.") from error
    if not isinstance(record, dict) or record.pop("format", None) != f"biasvec-{kind}":
        raise Damaged(f"{path} is damaged, or is not a biasvec {kind} file.")
    return record, checked_version(kind, record.pop("version", None), path)


def checked_version(kind: str, version: object, path: StrPath) -> int:
    """Returns a file's version, after refusing one that this release cannot read."""
    if not isinstance(version, int):
        raise Damaged(f"{path} is damaged: it has no format version.")
    if not 1 <= version <= FORMAT_VERSIONS[kind]:
        raise BiasVecError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSIONS[kind]}. "
            "Upgrade biasvec_jax."
        )
    return version
