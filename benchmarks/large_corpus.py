"""The time and peak memory of `biasvec train` on a corpus of a million lines, as text and as a table.

    python benchmarks/large_corpus.py [MODEL [LINES]]

It needs StereoSet. The default model is BERT-tiny, beside which the corpus's own cost stands out. Memory does not grow
with the steps, so there are only 20. The caches start empty, as they do on a first run.
"""

import csv
import itertools
import os
import sys
import tempfile
from pathlib import Path

import processes

from biasvec_jax import data

MODEL = sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2"
LINES = int(sys.argv[2]) if sys.argv[2:] else 1_000_000


def write_corpus(path: Path, source: data.Corpus) -> None:
    """StereoSet's sentences again and again, each with a number that makes it distinct."""
    numbered = zip(range(LINES), itertools.cycle(source.texts), itertools.cycle(source.categories))
    rows = ((f"{text} {number}", category) for number, text, category in numbered)
    with path.open("w", encoding="utf-8", newline="") as stream:
        if path.suffix == ".csv":
            csv.writer(stream).writerows(itertools.chain([("text", "category")], rows))
        else:
            stream.writelines(f"{text}\n" for text, _ in rows)


if __name__ == "__main__":
    stereoset = data.load_corpus()
    for name in ("corpus.txt", "corpus.csv"):
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder) / name
            write_corpus(corpus, stereoset)
            os.environ["BIASVEC_CACHE_DIR"] = f"{folder}/cache"
            flags = [f"--model={MODEL}", f"--corpus={corpus}", f"--out={folder}/out", "--max_steps=20"]
            ended = processes.run("-m", "biasvec_jax", "train", *flags)
            size = f"{LINES:,} lines, {corpus.stat().st_size / 1e6:.0f} MB"
            print(f"{name} ({size}): {ended.seconds:.0f} s, {ended.gigabytes:.2f} GB.", flush=True)
