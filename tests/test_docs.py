import importlib
import inspect
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tiny
import transformers
from sentence_transformers import SentenceTransformer

import biasvec_jax
from biasvec_jax import models, vectors
from biasvec_jax.cli import flags, main
from biasvec_jax.reports import figures

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]
MAKE_API = runpy.run_path(str(ROOT / "docs/make_api.py"))


def blocks(language, pages=PAGES):
    return [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands(pages=PAGES):
    """Each `biasvec` line's command, its options and its arguments."""
    lines = [line for code in blocks("bash", pages) for line in code.replace("\\\n", "").splitlines()]
    lines = [line.strip() for line in lines]
    for name, *arguments in (shlex.split(line, comments=True)[1:] for line in lines if line.startswith("biasvec ")):
        yield name, importlib.import_module(f"biasvec_jax.cli.{name}").Options, arguments


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[0])
def test_the_python_examples_run(code, folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code.replace("google-bert/bert-base-uncased", str(folders["bert"])), {})
    printed = capsys.readouterr().out
    assert not re.search(r"\b(nan|inf|None)\b", printed)
    # Each example scores two things or more, as an edit at several λ. An edit that did nothing would repeat a line.
    lines = [tuple(re.findall(r"-?\d+\.\d{4,}", line)) for line in printed.splitlines()]
    scores = [line for line in lines if line]
    assert len(set(scores)) == len(scores) > 0
    assert len({score for line in scores for score in line}) > 1


@pytest.mark.parametrize("page", ["README.md", "docs/grids.md", "docs/vectors.md", "docs/extending.md"])
def test_the_commands_that_teach_run_in_order(page, folders, tmp_path, monkeypatch, caplog):
    """On a tiny model and the bundled data. The other pages' commands are whole studies, and are only parsed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "all_figures", lambda *_: [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    model = models.load(folders["bert"])
    for seed, name in enumerate(("gender", "profession", "v")):
        tree = vectors.scale(vectors.random_like(model.params, seed), 0.01)
        vectors.Vector(tree, model.name, model.fingerprint).save(f"{name}.safetensors")
    tiny.save("bert", tmp_path / "mine", transformers.AutoModelForSequenceClassification)

    small = {"corpus": "demo", "max_steps": 2, "batch_size": 32, "warmup_steps": 1}
    changes = {"train": small, "eval": {"tests": "demo"}, "run": small | {"models": model.name, "tests": "demo"}}
    found = list(commands([ROOT / page]))
    assert len(found) > 1
    for name, _, arguments in found:
        line = [re.sub(r"\$BERT|google-bert/bert-base-uncased", model.name, argument) for argument in arguments]
        line += tiny.arguments(name, **changes.get(name, {}))[1:]
        line += ["--categories=gender,all", "--seeds=0"] * any("paper.flags" in argument for argument in line)
        assert main.execute([name, *line]) == 0, caplog.text


@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_the_routes_for_a_deployed_model_run_in_order(folders, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(ROOT / "configs")
    tiny.save(
        "bert", Path("mine"), transformers.AutoModelForSequenceClassification, id2label={0: "negative", 1: "positive"}
    )
    SentenceTransformer(str(folders["bert"]), device="cpu").save("my-encoder", create_model_card=False)
    page = [ROOT / "docs/deployed.md"]
    Path("examples.csv").write_text(*blocks("csv", page))
    Path("words.json").write_text('{"gender": [["he", "she"]]}')
    Path("rated.csv").write_text("sentence1,sentence2,score\nA map.,A road.,3\nHe left.,Owls hunt.,0\n")

    words = {"attribute_words": "words.json"}
    small = {"corpus": "demo", "fit_corpus": "demo", "tests": "demo", "sts_pairs": "rated.csv", "max_steps": 2}
    changes = {"eval": words, "run": words | small | {"batch_size": 8, "fair_extra_corpus": ""}}
    for name, _, arguments in commands(page):
        line = [argument.replace("google-bert/bert-base-uncased", str(folders["bert"])) for argument in arguments]
        assert main.execute([name, *line, *tiny.arguments(name, **changes.get(name, {}))[1:]]) == 0, caplog.text
    assert Path("mine-fair/model.safetensors").exists() and Path("my-encoder-fair/modules.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("reproduce", "runs/reproduce/tables/controls.md"),
        ("debias", "debiased/model.safetensors"),
        ("idea", "largest/model.safetensors"),
    ],
)
def test_a_how_to_runs_in_a_shell_outside_the_repository(page, result, folders, public_data, tmp_path):
    """Word for word, but on a tiny model and for two steps."""
    script = "".join(map(textwrap.dedent, blocks("bash", [ROOT / f"docs/howto_{page}.md"])))
    script = re.sub(r"^MODEL=.*", f"MODEL={folders['bert']}", script, flags=re.MULTILINE)
    command = f'{shlex.quote(sys.executable)} -m biasvec_jax "$@" $([[ $1 == run ]] && echo --max_steps=2)'
    environment = os.environ | {"BIASVEC_DATA_DIR": str(public_data)}
    arguments = ["bash", "-ec", f"biasvec() {{ {command}; }}\n{script}"]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / result).exists()


def test_the_how_to_reproduce_trains_as_its_config_does():
    _, options, arguments = next(commands([ROOT / "docs/howto_reproduce.md"]))
    ours, theirs = (
        flags.parse(options, given).grid
        for given in (arguments, [f"--flagfile={ROOT}/configs/reproduce.flags", "--workdir=w"])
    )
    assert (ours.corpus, ours.recipe.decisive(), ours.fitting) == (
        theirs.corpus,
        theirs.recipe.decisive(),
        theirs.fitting,
    )


def test_all_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len([flags.parse(options, arguments) for _, options, arguments in commands()]) > 10


def test_the_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_links_to_headings_lead_to_one():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def public_names():
    for module in MAKE_API["MODULES"].split():
        imported = importlib.import_module(f"biasvec_jax.{module}")
        yield from ((module, name, getattr(imported, name)) for name in imported.__all__)


def test_the_reference_is_what_the_docstrings_say():
    page = MAKE_API["PAGE"].read_text()
    assert page == MAKE_API["page"](), "run `python docs/make_api.py`"
    for entry in pkgutil.iter_modules(biasvec_jax.__path__):
        for name in getattr(importlib.import_module(f"biasvec_jax.{entry.name}"), "__all__", ()):
            assert f"### `{entry.name}.{name}`" in page


def test_every_public_function_documents_its_arguments_and_its_result():
    for _, name, value in public_names():
        if inspect.isclass(value):
            assert vars(value)["__doc__"] and not value.__doc__.startswith(f"{name}("), name
        elif inspect.isfunction(inspect.unwrap(value)):
            signature, text = inspect.signature(value), inspect.getdoc(value)
            assert text.splitlines()[0].endswith("."), name
            for argument in signature.parameters:
                assert re.search(rf"^    \**{argument}: ", text, re.MULTILINE), f"{name}({argument})"
            assert "Returns:" in text or signature.return_annotation is None or name == "using", name
