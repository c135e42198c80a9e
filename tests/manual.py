"""Runs what a manual shows, on a tiny model. `root` holds its README, docs, examples and configs."""

import importlib
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import tiny
import transformers
from sentence_transformers import SentenceTransformer

from biasvec_jax import models, vectors
from biasvec_jax.cli import main

TEACHING = ["README.md", "docs/grids.md", "docs/vectors.md", "docs/extending.md"]
HOW_TO = {
    "docs/howto_reproduce.md": "runs/reproduce/tables/controls.md",
    "docs/howto_debias.md": "debiased/model.safetensors",
    "docs/howto_idea.md": "largest/model.safetensors",
}
# These ignore the flags that make a run small, or need another kind of model. The how-to pages run them.
_WHOLE_JOBS = ("demo", "debias", "audit")


def pages_of(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def blocks(language, pages):
    return [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands(pages):
    """Each `biasvec` line's command, its options and its arguments."""
    lines = [line for code in blocks("bash", pages) for line in code.replace("\\\n", "").splitlines()]
    lines = [line.strip() for line in lines]
    for name, *arguments in (shlex.split(line, comments=True)[1:] for line in lines if line.startswith("biasvec ")):
        yield name, importlib.import_module(f"biasvec_jax.cli.{name}").Options, arguments


def run_python(code, model, capsys):
    exec(code.replace("google-bert/bert-base-uncased", str(model)), {})
    printed = capsys.readouterr().out
    assert not re.search(r"\b(nan|inf|None)\b", printed)
    # Each example scores two things or more, as an edit at several λ. An edit that did nothing would repeat a line.
    lines = [tuple(re.findall(r"-?\d+\.\d{4,}", line)) for line in printed.splitlines()]
    scores = [line for line in lines if line]
    assert len(set(scores)) == len(scores) > 0
    assert len({score for line in scores for score in line}) > 1


def run_commands(root, page, model_folder, caplog):
    """Runs a page's commands in order, in the current folder and on the bundled data."""
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(root / folder)
    model = models.load(model_folder)
    for seed, name in enumerate(("gender", "profession", "v")):
        tree = vectors.scale(vectors.random_like(model.params, seed), 0.01)
        vectors.Vector(tree, model.name, model.fingerprint).save(f"{name}.safetensors")
    tiny.save("bert", Path("mine"), transformers.AutoModelForSequenceClassification)

    small = {"corpus": "demo", "max_steps": 2, "batch_size": 32, "warmup_steps": 1}
    changes = {"train": small, "eval": {"tests": "demo"}, "run": small | {"models": model.name, "tests": "demo"}}
    found = [command for command in commands([root / page]) if command[0] not in _WHOLE_JOBS]
    assert len(found) > 1
    for name, _, arguments in found:
        line = [re.sub(r"\$BERT|google-bert/bert-base-uncased", model.name, argument) for argument in arguments]
        line += tiny.arguments(name, **changes.get(name, {}))[1:]
        line += ["--categories=gender,all", "--seeds=0"] * any("paper.flags" in argument for argument in line)
        assert main.execute([name, *line]) == 0, caplog.text


def run_deployed(root, model_folder, caplog):
    Path("configs").symlink_to(root / "configs")
    tiny.save(
        "bert", Path("mine"), transformers.AutoModelForSequenceClassification, id2label={0: "negative", 1: "positive"}
    )
    SentenceTransformer(str(model_folder), device="cpu").save("my-encoder", create_model_card=False)
    page = [root / "docs/deployed.md"]
    Path("examples.csv").write_text(*blocks("csv", page))
    Path("words.json").write_text('{"gender": [["he", "she"]]}')
    Path("rated.csv").write_text("sentence1,sentence2,score\nA map.,A road.,3\nHe left.,Owls hunt.,0\n")

    words = {"attribute_words": "words.json"}
    small = {"corpus": "demo", "fit_corpus": "demo", "tests": "demo", "sts_pairs": "rated.csv", "max_steps": 2}
    changes = {"eval": words, "run": words | small | {"batch_size": 8, "fair_extra_corpus": ""}}
    for name, _, arguments in commands(page):
        line = [argument.replace("google-bert/bert-base-uncased", str(model_folder)) for argument in arguments]
        assert main.execute([name, *line, *tiny.arguments(name, **changes.get(name, {}))[1:]]) == 0, caplog.text
    assert Path("mine-fair/model.safetensors").exists() and Path("my-encoder-fair/modules.json").exists()


def run_how_to(root, page, model_folder, public_data):
    """Runs its numbered steps in a shell word for word, but for two steps of training."""
    steps = re.findall(r"^ +```bash\n(.*?)```", (root / page).read_text(), re.DOTALL | re.MULTILINE)
    script = "".join(map(textwrap.dedent, steps))
    script = re.sub(r"^MODEL=.*", f"MODEL={model_folder}", script, flags=re.MULTILINE)
    command = f'{shlex.quote(sys.executable)} -m biasvec_jax "$@" $([[ $1 == run ]] && echo --max_steps=2)'
    environment = os.environ | {"BIASVEC_DATA_DIR": str(public_data)}
    arguments = ["bash", "-ec", f"biasvec() {{ {command}; }}\n{script}"]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path(HOW_TO[page]).exists()
