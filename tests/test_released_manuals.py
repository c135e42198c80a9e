"""The first promise: what each release's docs and examples show still works. `releases/pin.py` archives them."""

import runpy
import tarfile
from pathlib import Path

import manual
import pytest

from biasvec_jax.cli import flags
from biasvec_jax.experiments import loading

ROOT, PINNED = Path(__file__).parent.parent, Path(__file__).with_name("releases")
RELEASES = sorted(path.name.removesuffix("-manual.tar.xz") for path in PINNED.glob("*-manual.tar.xz"))
# The upgrade steps of CHANGELOG.md that a manual needs, as (old text, new text) by release. None needs one so far.
UPGRADE_STEPS = {release: [] for release in RELEASES}


@pytest.fixture(scope="module", params=RELEASES)
def root(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with tarfile.open(PINNED / f"{request.param}-manual.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for path in filter(Path.is_file, folder.rglob("*")):
        for old, new in UPGRADE_STEPS[request.param]:
            path.write_text(path.read_text().replace(old, new))
    return folder


def test_its_commands_parse_and_their_methods_take_their_settings(root, monkeypatch):
    monkeypatch.chdir(root)
    parsed = [flags.parse(options, arguments) for _, options, arguments in manual.commands(manual.pages_of(root))]
    grids = [options.grid for options in parsed if getattr(options, "grid", None)]
    assert len(grids) > 10
    for grid in grids:
        for method in loading.load_methods([name for name in grid.methods if ":" not in name]):
            assert method.with_values(grid.flag_values()).name == method.name


def test_its_python_runs(root, folders, elsewhere, capsys):
    """Code that today's manual still has word for word is run by `test_docs.py`."""
    blocks, today = (manual.blocks("python", manual.pages_of(one)) for one in (root, ROOT))
    assert len(blocks) >= 4
    for code in set(blocks) - set(today):
        manual.run_python(code, folders["bert"], capsys)


@pytest.mark.slow
def test_its_examples_run(root, folders, elsewhere, no_figures, monkeypatch, capsys):
    for path in root.glob("examples/*.py"):
        if path.read_text() != (ROOT / "examples" / path.name).read_text():
            monkeypatch.setattr("sys.argv", [path.name, str(folders["bert"])])
            runpy.run_path(str(path), run_name="__main__")
            assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", [*manual.TEACHING, *manual.HOW_TO, "docs/deployed.md"])
def test_its_pages_run_in_order(root, page, folders, elsewhere, no_figures, caplog, request):
    if not (root / page).exists():
        pytest.skip("this release has no such page")
    if page in manual.TEACHING:
        manual.run_commands(root, page, folders["bert"], caplog)
    elif page in manual.HOW_TO:
        manual.run_how_to(root, page, folders["bert"], request.getfixturevalue("public_data"))
    else:
        manual.run_deployed(root, folders["bert"], caplog)
