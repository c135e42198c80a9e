import importlib
import pkgutil
import re
import runpy
import subprocess
from pathlib import Path

import manual
import pytest

import biasvec_jax
from biasvec_jax import methods
from biasvec_jax.analysis import search
from biasvec_jax.cli import flags, main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]
MAKE_API = runpy.run_path(str(ROOT / "docs/make_api.py"))


@pytest.mark.parametrize("code", manual.blocks("python", PAGES), ids=lambda code: code.splitlines()[0])
def test_the_python_examples_run(code, folders, elsewhere, capsys):
    manual.run_python(code, folders["bert"], capsys)


@pytest.mark.parametrize("page", manual.TEACHING)
def test_the_commands_that_teach_run_in_order(page, folders, elsewhere, no_figures, caplog):
    """The other pages' commands are whole studies, and are only parsed."""
    manual.run_commands(ROOT, page, folders["bert"], caplog)


@pytest.mark.slow
def test_the_how_tos_audit_and_debias_a_classifier(deployed, elsewhere, no_figures, caplog, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 2)
    pages = [ROOT / "docs/howto_audit.md", ROOT / "docs/howto_debias.md"]
    subprocess.run("\n".join(re.findall("printf .*", pages[0].read_text())), shell=True, check=True)
    for name, _, arguments in manual.commands(pages):
        line = [argument.replace("$MODEL", str(deployed["classifier"])) for argument in arguments]
        small = ["--max_steps=2", "--fit_corpus=neutral", "--groups=age"] * (name in ("debias", "run"))
        # Two steps of training need not give an edit that qualifies.
        assert main.execute([name, *line, *small]) in (0, 3 * (name == "debias")), caplog.text
    assert Path("milder/model.safetensors").exists() and len(list(Path("debiased-run/vectors").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/howto_reproduce.md", "docs/howto_idea.md"])
def test_a_how_to_runs_in_a_shell_outside_the_repository(page, folders, public_data, elsewhere):
    manual.run_how_to(ROOT, page, folders["bert"], public_data)


def test_the_how_to_reproduce_trains_as_its_config_does():
    _, options, arguments = next(manual.commands([ROOT / "docs/howto_reproduce.md"]))
    ours, theirs = (
        flags.parse(options, given).grid
        for given in (arguments, [f"--flagfile={ROOT}/configs/reproduce.flags", "--workdir=w"])
    )
    ours, theirs = (methods.BiasVector().with_values(grid.flag_values()) for grid in (ours, theirs))
    assert (ours.corpus, ours.recipe) == (theirs.corpus, theirs.recipe)


def test_all_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len([flags.parse(options, arguments) for _, options, arguments in manual.commands(PAGES)]) > 10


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


def test_the_reference_is_what_the_docstrings_say():
    page = MAKE_API["PAGE"].read_text()
    assert page == MAKE_API["page"](), "run `python docs/make_api.py`"
    for entry in pkgutil.iter_modules(biasvec_jax.__path__):
        for name in getattr(importlib.import_module(f"biasvec_jax.{entry.name}"), "__all__", ()):
            assert f"### `{entry.name}.{name}`" in page
