"""Times whole commands at their usual size and at ten times that, and on long texts, with their peak memory.

    python benchmarks/scale.py [MODEL]

It needs StereoSet, SEAT and the test extra. The default model is BERT-tiny, beside which any cost that grows too fast
stands out. The long texts go to a classifier that is a random Llama, with two layers of width 32.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import processes

from biasvec_jax import data
from biasvec_jax.data.datasets.association import SETS

MODEL = sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2"
MARKS = "one two three four five six seven eight nine ten".split()  # A word that makes each copy distinct.
WORDS = [f"w{number}" for number in range(1000)]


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


def write_classifier(folder: str) -> None:
    """Each of its words is one token."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(WORDS) + 5, max_position_embeddings=8192, pad_token_id=0, **sizes)
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({word: at for at, word in enumerate(vocabulary)}).save_pretrained(folder)


def task(folder: Path, *texts: tuple[int, int]) -> processes.Ended:
    """Scores, for each count and length, so many texts of that many tokens."""
    generator = np.random.default_rng(0)
    rows = [" ".join(generator.choice(WORDS, length - 2)) for count, length in texts for _ in range(count)]
    (folder / "t.csv").write_text("\n".join(["text,label", *(f"{row},{at % 2}" for at, row in enumerate(rows))]))
    command = ("-m", "biasvec_jax", "eval", f"--model={folder}/model", "--metrics=task", f"--tasks={folder}/t.csv")
    processes.run(*command, "--nocollapse_check")  # This fills the compile cache.
    return processes.run(*command, "--nocollapse_check")


def long_texts(folder: Path) -> None:
    # In a process of its own, since a child's peak memory counts what its parent held.
    here = str(Path(__file__).parent)
    processes.run(
        "-c",
        f"import sys; sys.path.append({here!r}); import scale; scale.write_classifier(sys.argv[1])",
        folder / "model",
    )
    shorter, long = task(folder, (8, 800)), task(folder, (8, 8000))
    print(f"8 texts of 800 tokens: {shorter.gigabytes:.2f} GB. Of 8,000: {long.gigabytes:.2f} GB.")
    start, short, mixed = task(folder, (2, 20)), task(folder, (20_000, 20)), task(folder, (20_000, 20), (8, 8000))
    own = [run.seconds - start.seconds for run in (short, long, mixed)]
    print(
        f"Beyond {start.seconds:.1f} s of starting, 20,000 texts of 20 tokens take {own[0]:.1f} s, the long ones "
        f"{own[1]:.1f} s, and one file of both {own[2]:.1f} s, which is {own[2] / (own[0] + own[1]):.2f} of their sum."
    )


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
    with tempfile.TemporaryDirectory() as folder:
        long_texts(Path(folder))
