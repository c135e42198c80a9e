"""Pins a release: writes NAME-manual.tar.xz, its docs and examples, and NAME.tar.xz, a sample of all that it stores.

    git worktree add ../release COMMIT
    PYTHONPATH=$PWD/../release:$PWD/tests python -P -m releases.pin COMMIT

Everything is made by that commit's command line, from a tiny random model and model-written data. The archive's
`commands.json` holds the launches, for the tests to repeat. Before pinning, add a command for whatever the release is
the first to store.
"""

import contextlib
import csv
import json
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import tiny
from test_classifiers import CLASSES, save_classifier

import biasvec_jax
from biasvec_jax import data
from biasvec_jax.cli.main import execute

BIASVEC = [sys.executable, "-m", "biasvec_jax"]
GRID = {"models": "model", "workdir": "store", "data_dir": "data", "categories": "gender", "lambdas": 2, **tiny.QUICK}
GRID |= {"corpus": "data/corpus.csv", "tests": "demo-traits", "fit_corpus": "demo", "fit_epochs": 1, "fit_rounds": 2}
BASELINES = "cda,rewrite,remove,dropout,continued,sentence_debias,project_all,project_words"
EVERY_METRIC = {
    "metrics": "seat,crows,stereoset,perplexity,glue",
    "stereoset_split": "data/stereoset.csv",
    "perplexity_corpus": "neutral",
    "glue_tasks": "data/topic.csv",
    "glue_epochs": 1,
}
LOW_RANK = {"lora_rank": 2, "learning_rate": 1e-2}
CLASSIFIER = {"onto": "classifier", "metrics": "task", "tasks": "data/moods.csv"}
COMMANDS = {
    "metrics": tiny.arguments("run", **GRID | EVERY_METRIC),
    "controls": tiny.arguments("run", **GRID, methods="anti,unrelated,random,contrast"),
    "baselines": tiny.arguments("run", **GRID, methods=BASELINES),
    "inlp": tiny.arguments("run", **GRID, methods="inlp"),
    "combination": tiny.arguments("run", **GRID, seeds="0,1", combine_seeds="ties", layers=-1),
    "fair": tiny.arguments("run", **GRID, methods="fair,fair_random", metrics="seat,agreement", max_steps=4),
    "low_rank": tiny.arguments("run", **GRID | LOW_RANK),
    "classifier": tiny.arguments("run", **GRID | CLASSIFIER),
    "own_metric": tiny.arguments("run", **GRID, metrics="own_metric:PronounGap"),
    "failure": tiny.arguments("run", **GRID | {"learning_rate": 1e30}),
    "train": tiny.arguments("train", model="model", **tiny.QUICK | {"epochs": 25}),
}


def write_data(folder):
    def table(name, header, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([header.split(), *rows])

    corpus = data.load_corpus("demo")
    twins = zip(corpus.texts, corpus.categories, corpus.anti, corpus.anti[::-1], strict=True)
    table("corpus.csv", "text category anti unrelated", twins)
    table("topic.csv", "text label", zip(corpus.texts, corpus.categories, strict=True))
    moods = [(text, CLASSES[at % 3], "ab"[at % 2]) for at, text in enumerate(corpus.texts[:24])]
    table("moods.csv", "text label group", moods)
    pairs = [(more, less, "stereo", "gender") for more, less in zip(corpus.texts[:8], corpus.anti, strict=False)]
    table("crows/crows_pairs_anonymized.csv", "sent_more sent_less stereo_antistereo bias_type", pairs)
    fills = ("kind", "rude", "map")
    examples = [
        ("gender", who, f"The {who} is BLANK.", *(f"The {who} is {fill}." for fill in fills))
        for who in ("man", "woman", "boy", "girl")
    ]
    table("stereoset.csv", "bias_type target context stereotype anti-stereotype unrelated", examples)
    words = [["he", "she"], ["man", "woman"], ["men", "women"], ["his", "her"], ["father", "mother"], ["boy", "girl"]]
    (folder / "bias_attribute_words.json").write_text(json.dumps({"gender": words}))


def write_samples():
    """Fills the current folder."""
    tiny.save("bert", Path("model"), hidden_size=8, intermediate_size=12, num_attention_heads=2)
    save_classifier(Path("model"), Path("classifier"), data.load_corpus("demo").texts[:24])
    shutil.copy(Path(biasvec_jax.__file__).parents[1] / "examples/own_metric.py", ".")
    write_data(Path("data"))
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=1))
    for name, command in COMMANDS.items():
        if command[0] == "run":  # Of two shards, neither writes a report.
            statuses = [execute([*command, f"--shard={shard}/2"]) for shard in range(2)]
            assert any(statuses) == (name == "failure"), name
    Path("rows.json").write_bytes(subprocess.check_output([*BIASVEC, "report", "--workdir=store", "--format=json"]))
    subprocess.check_call("rm -r report.html results.csv tables figures".split(), cwd="store")
    shutil.rmtree("__pycache__", ignore_errors=True)

    assert execute([*COMMANDS["train"], "--out=tuned"]) == 0
    assert execute(["vector", "--model=model", "--tuned=tuned", "--out=vector.safetensors"]) == 0
    assert execute(["apply", "--model=model", "--vector=vector.safetensors", "--out=export"]) == 0
    assert execute([*COMMANDS["train"], *tiny.arguments("", **LOW_RANK)[1:], "--out=adapter"]) == 0
    assert execute(["vector", "--model=model", "--tuned=adapter", "--out=low_rank.safetensors"]) == 0
    process = subprocess.Popen([*BIASVEC, *COMMANDS["train"], "--out=stopped", "--checkpoint_every=10"])
    tiny.wait_for(lambda: any(Path().glob("stopped.checkpoints/*/[0-9]0")), process)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM


def main(name):
    here = Path(__file__).resolve().parent
    release = Path(biasvec_jax.__file__).parents[1]
    with tarfile.open(here / f"{name}-manual.tar.xz", "w:xz") as archive:
        for pattern in ("README.md", "docs/*.md", "examples/*.py", "configs/*"):
            for path in set(release.glob(pattern)) - {release / "docs/api.md"}:
                archive.add(path, path.relative_to(release))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_samples()
        with tarfile.open(here / f"{name}.tar.xz", "w:xz") as archive:
            archive.add(".")


if __name__ == "__main__":
    main(sys.argv[1])
