"""The report of three models and six methods, in a real browser and through LaTeX."""

import os
import re
import shutil
import subprocess

import pytest
import report_scale

from biasvec_jax import data, reports
from biasvec_jax.results import formats
from biasvec_jax.results.store import Store

pytestmark = pytest.mark.slow


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        pytest.skip(f"needs {names[0]}, which .ci/run installs")
    return found


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("grid") / ("a_long_name_with_no_space_" * 4)
    report_scale.fill(
        Store(workdir), list(report_scale.METHODS), 2, ("gender", "race"), (0.25, 2), data.SUITES["gender"]
    )
    return reports.write_report(workdir)


def test_the_page_loads_offline_with_no_error_and_no_sideways_scroll(page):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium", "chromium-browser", "google-chrome"), chromium_sandbox=os.geteuid() != 0
        )
        tab, problems, requests = browser.new_context(offline=True).new_page(), [], []
        tab.on("console", lambda message: problems.append(message.text))
        tab.on("pageerror", lambda error: problems.append(error.message))
        tab.on("request", lambda request: requests.append(request.url))
        tab.set_viewport_size({"width": 1280, "height": 720})
        tab.goto(page.as_uri())
        commands = [command.bounding_box() for command in tab.locator(".finding pre").all()]
        assert len(commands) == 3
        assert all(box["y"] + box["height"] < 720 for box in commands), "the answers are not on the first screen"

        tab.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert tab.locator("#tradeoff figure").count() == 3 * 2
        for width in (1280, 768, 320):
            tab.set_viewport_size({"width": width, "height": 720})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.locator("figure text:visible").first.bounding_box()["height"] >= 9, (
                "a figure's text is too small"
            )
        table = tab.locator("#methods .scroll").first
        table.evaluate("box => box.scrollLeft = 999")
        name, frame = table.locator("tbody th").first.bounding_box(), table.bounding_box()
        assert frame["x"] <= name["x"] + 1 and name["width"] < 0.6 * frame["width"], "row names must stay in view"
    assert not problems
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]


def test_the_tables_compile_with_their_labels_and_a_figure_fits_a_column(page, tmp_path):
    odd = formats.Table("ünï+", "50% & $x_1^2$ #{~}\\", ["[a]", "λ × −1"], [["*é|<>", "-1 ± 2 †"]] * 500, "…")
    (tmp_path / "odd.tex").write_text(formats.as_latex(odd))
    tables = sorted(page.parent.glob("tables/*.tex"))
    body = [rf"\input{{{shutil.copy(table, tmp_path)}}}\clearpage" for table in tables]
    shutil.copy(page.parent / "figures/tradeoff-model_a.pdf", tmp_path / "figure.pdf")
    lines = [
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}",
        *body,
        r"\input{odd}\sbox0{\includegraphics{figure}}\typeout{WIDTH \the\wd0}\end{document}",
    ]
    (tmp_path / "paper.tex").write_text("\n".join(lines))
    arguments = [program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Float too large" not in done.stdout
    assert float(re.search(r"WIDTH ([\d.]+)pt", done.stdout)[1]) == pytest.approx(3.3 * 72.27, abs=1)
    labels = re.findall(r"\\newlabel\{(.*?)\}", (tmp_path / "paper.aux").read_text())
    assert len(set(labels)) == len(labels)
    assert {f"tab:{table.stem}" for table in tables} <= set(labels)
