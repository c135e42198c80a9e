"""Runs `vector` and `apply` under a cap on their memory, on a random Llama that is four times the cap's headroom.

    python benchmarks/streaming.py FOLDER

The cap is Linux's RLIMIT_DATA. The headroom is what it allows beyond the peak of the same commands on a tiny model.
The folder needs 9 GB, and is emptied afterwards.
"""

import functools
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from biasvec_jax.models import conversion
from biasvec_jax.models.families import FAMILIES
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import Unread

LARGE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 40, "vocab_size": 4096}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100}


def write_model(folder: Path, sizes: dict[str, int], shift: float) -> int:
    """Returns the bytes of its weights. Two of one size differ by `shift` in every weight."""
    family = FAMILIES["llama"]
    hf_config = family.defaults | sizes | {"model_type": "llama", "num_attention_heads": 8}

    def values(number: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.random.default_rng(number).random(shape, np.float32) + np.float32(shift)

    weights = {}
    for number, (path, shape) in enumerate(conversion._shapes(family.config(hf_config)).items()):
        stored = conversion._turn(family, path, Unread.zeros(shape)).shape
        name = conversion._candidates(family, hf_config, family.prefix, path)[0]
        weights[name] = Unread(stored, np.dtype(np.float32), functools.partial(values, number, stored))
    tensors.write(folder / "model.safetensors", weights, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(hf_config))
    return sum(weight.nbytes for weight in weights.values())


def peaks(arguments: list[str], cap: int) -> dict[str, int]:
    """Runs a command, and returns the most data and resident memory that it was seen to have."""
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap))
    seen = {"VmData": 0, "VmHWM": 0}
    with subprocess.Popen(
        [sys.executable, "-m", "biasvec_jax", *arguments], preexec_fn=limit, stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for name, kilobytes in re.findall(r"(VmData|VmHWM):\s+(\d+)", status):
                seen[name] = max(seen[name], 1024 * int(kilobytes))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"`biasvec {arguments[0]}` failed under the cap.")
    return seen


def commands(folder: Path, sizes: dict[str, int]) -> tuple[int, list[list[str]]]:
    size = write_model(folder / "base", sizes, shift=0)
    write_model(folder / "tuned", sizes, shift=0.01)
    model, vector = f"--model={folder / 'base'}", folder / "vector"
    return size, [
        ["vector", model, f"--tuned={folder / 'tuned'}", f"--out={vector}"],
        ["apply", model, f"--vector={vector}", f"--out={folder / 'edited'}", "--collapse_check=false"],
    ]


def main(folder: Path) -> None:
    (_, small), (size, large) = commands(folder / "tiny", TINY), commands(folder / "large", LARGE)
    print(f"The checkpoint has {size / 1e9:.2f} GB, and the headroom is {size / 4e9:.2f} GB.")
    for on_tiny, on_large in zip(small, large, strict=True):
        idle = peaks(on_tiny, resource.RLIM_INFINITY)
        used = peaks(on_large, cap=idle["VmData"] + size // 4)
        data, resident = ((used[name] - idle[name]) / 1e9 for name in ("VmData", "VmHWM"))
        print(f"{on_large[0]}: {data:.2f} GB of data and {resident:.2f} GB resident, beyond the tiny model's.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        main(Path(scratch))
