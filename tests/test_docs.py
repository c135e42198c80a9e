import importlib
import re
import shlex
from pathlib import Path

import pytest
import tiny
import transformers

from biasvec_jax import models, vectors
from biasvec_jax.cli import flags, main
from biasvec_jax.reports import figures

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands(pages=PAGES):
    """Each `biasvec` line's command, its options and its arguments."""
    lines = [line for code in blocks("bash", pages) for line in code.replace("\\\n", "").splitlines()]
    for name, *arguments in (shlex.split(line, comments=True)[1:] for line in lines if line.startswith("biasvec ")):
        yield name, importlib.import_module(f"biasvec_jax.cli.{name}").Options, arguments


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[0])
def test_the_python_examples_run(code, folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code.replace("google-bert/bert-base-uncased", str(folders["bert"])), {})
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", ["README.md", "docs/grids.md", "docs/vectors.md"])
def test_the_commands_that_teach_run_in_order(page, folders, tmp_path, monkeypatch, caplog):
    """On a tiny model and the bundled data. The other pages' commands are whole studies, and are only parsed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "all_figures", lambda *_: [])
    Path("configs").symlink_to(ROOT / "configs")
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


def test_all_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len([flags.parse(options, arguments) for _, options, arguments in commands()]) > 10


def test_the_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_library_page_lists_every_public_name():
    page = (ROOT / "docs/library.md").read_text()
    for (
        module
    ) in "baselines data experiments inference metrics models reports results settings training tuning vectors".split():
        for name in importlib.import_module(f"biasvec_jax.{module}").__all__:
            assert f"`{name}`" in page
