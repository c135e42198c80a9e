"""Times whole commands at their usual size and at ten times that, with their peak memory.

    python benchmarks/scale.py [MODEL]

It needs StereoSet and SEAT. The default model is BERT-tiny, beside which any cost that grows too fast stands out.
"""

import json
import sys
import tempfile
from pathlib import Path

import processes

from biasvec_jax import data
from biasvec_jax.data.association import SETS

MODEL = sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2"
MARKS = "one two three four five six seven eight nine ten".split()  # A word that makes each copy distinct.


def corpus(folder: Path, times: int) -> list[str]:
    texts = [f"{mark} {text}" for text in data.load_corpus().texts for mark in MARKS[:times]]
    (folder / "corpus.txt").write_text("\n".join(texts))
    return ["train", f"--model={MODEL}", f"--corpus={folder}/corpus.txt", "--epochs=1", f"--out={folder}/out"]


def tests(folder: Path, times: int) -> list[str]:
    for test in data.load_tests():
        for mark in MARKS[:times]:
            sets = {n: {"examples": [f"{mark} {t}" for t in texts]} for n, texts in zip(SETS, test.sets, strict=True)}
            (folder / f"{test.name}-{mark}.json").write_text(json.dumps(sets))
    return ["eval", f"--model={MODEL}", f"--tests={','.join(map(str, sorted(folder.iterdir())))}"]


def grid(folder: Path, times: int) -> list[str]:
    flags = ["--corpus=demo", "--tests=demo", "--epochs=1", "--warmup_steps=0", "--lambdas=1..5"]
    return ["run", f"--models={MODEL}", f"--workdir={folder}", f"--seeds=1..{3 * times}", *flags]


if __name__ == "__main__":
    for work, title in [
        (corpus, "An epoch of StereoSet"),
        (tests, "17 tests"),
        (grid, "3 seeds × 5 λ, with the report"),
    ]:
        ended = []
        for times in (1, 1, 10):  # The first fills the compile cache.
            with tempfile.TemporaryDirectory() as folder:
                ended.append(processes.run("-m", "biasvec_jax", *work(Path(folder), times)))
        sizes = [f"{run.seconds:.0f} s, {run.gigabytes:.1f} GB" for run in ended[1:]]
        print(f"{title}: {sizes[0]}. Ten times that: {sizes[1]}.", flush=True)
