"""The safetensors file of a vector or a projection.

Each leaf is a float32 tensor named by its path, and the metadata holds a JSON record. There are three exceptions:

- a leaf that is all zero is only listed in the record;
- a low-rank leaf is the two tensors `PATH:down` and `PATH:up`;
- a provenance record that is too long for the header is stored as JSON bytes in the tensor `:provenance`.
"""

import functools
import json
from typing import Any

import numpy as np

from biasvec_jax.errors import Damaged
from biasvec_jax.results import upgrades
from biasvec_jax.storage import files, tensors, versions
from biasvec_jax.storage.deferred import LowRank, Unread, on_host
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

METADATA = "biasvec"

_RECORDED = ("base", "base_fingerprint", "fingerprint", "provenance")
_PROVENANCE = ":provenance"
# Bytes. safetensors rejects a header of 100 MB, and a large corpus has millions of training hashes.
_MAX_PROVENANCE_IN_HEADER = 2**22


def write(path: files.StrPath, kind: str, tree: Params, record: Json, overwrite: bool) -> None:
    """Writes a tree and its JSON `record`, which must hold `provenance` and the other fields that `read` returns."""
    stored: dict[str, Any] = {}
    zeros = {}
    for name, leaf in tensors.flatten(tree).items():
        if isinstance(leaf, LowRank):
            stored |= {f"{name}:down": np.asarray(leaf.down, np.float32), f"{name}:up": np.asarray(leaf.up, np.float32)}
        # Bits are compared, because the fingerprint distinguishes −0 from 0, so a leaf with a −0 must be stored.
        elif on_host(leaf, np.float32).view(np.uint32).any():
            stored[name] = as_float32(leaf)
        else:
            zeros[name] = leaf.shape
    provenance = json.dumps(record["provenance"], allow_nan=False).encode()
    if len(provenance) > _MAX_PROVENANCE_IN_HEADER:
        stored[_PROVENANCE] = np.frombuffer(provenance, np.uint8)
        record = record | {"provenance": None}
    tensors.write(path, stored, {METADATA: versions.stamp(kind, record | {"zeros": zeros})}, overwrite)


def read(path: files.StrPath, kind: str) -> tuple[Params, Json]:
    """Returns the tree and its JSON record. Dense leaves are lazy, and are read from the file when they are used."""
    stored, metadata = tensors.open_file(path)
    record = upgrades.read(kind, metadata.get(METADATA, "{}"), path)
    try:
        if record["provenance"] is None:
            record["provenance"] = json.loads(stored.pop(_PROVENANCE).array().tobytes())
        leaves: dict[str, Any] = {name: Unread.zeros(tuple(shape)) for name, shape in record["zeros"].items()}
        for name in [name.removesuffix(":down") for name in stored if name.endswith(":down")]:
            leaves[name] = LowRank(stored.pop(f"{name}:down").array(), stored.pop(f"{name}:up").array())
        return tensors.unflatten(leaves | stored), {name: record[name] for name in _RECORDED}
    except (KeyError, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error!r:.80}). Delete it, and make or copy it again.") from error


def as_float32(leaf: Any) -> LowRank | Unread:
    """A lazy float32 view of a leaf, which is how leaves are stored and hashed. A low-rank leaf is unchanged."""
    if isinstance(leaf, LowRank):
        return leaf
    return Unread(np.shape(leaf), np.dtype(np.float32), functools.partial(on_host, leaf, np.float32))
