"""Assembles a study's report, and writes its files into the workdir."""

import collections
import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import cast

from biasvec_jax.analysis import caveats, choice, differences, verdicts
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports import comparisons, examples, progress, published, tables, vector_norms
from biasvec_jax.reports.charts import HeatMap
from biasvec_jax.reports.export_command import Exporting, exporting
from biasvec_jax.reports.findings import Finding, finding
from biasvec_jax.results import formats
from biasvec_jax.results.formats import Table
from biasvec_jax.results.study import COLUMNS, Study
from biasvec_jax.settings import Budget, Choosing
from biasvec_jax.storage import files

PAGE, VERDICTS = "report.html", "verdict.json"
_NOT_AS_TEXT = ("methods", "inside", "paper")


class Report:
    """A study's findings, tables and figures. `workdir` is the grid's folder, into which they are written."""

    def __init__(self, study: Study, choosing: Choosing | None = None, workdir: files.StrPath = ".") -> None:
        self.study, self._workdir = study, workdir
        self.page_path = Path(workdir).expanduser() / PAGE
        self.summary = Summary(study)
        self.changes = differences.Changes(self.summary)
        self.choosers = list(choice.choosers(self.changes, choosing or Choosing()))
        self.verdicts = list(verdicts.all_verdicts(self.choosers))

    @functools.cached_property
    def sections(self) -> dict[str, list[Table]]:
        """The non-empty tables in each section of the HTML page."""
        summary, choosers = self.summary, self.choosers
        found: dict[str, Iterable[Table]] = {
            "methods": filter(None, (found.methods for found in self.findings)),
            "overview": [*tables.overview(summary), tables.health_reasons(summary)],
            "association": tables.association(summary),
            "metrics": tables.other_metrics(summary),
            "glue": tables.glue(summary),
            "training": tables.fits(summary),
            "paper": [*published.tables(summary), *tables.in_the_papers_layout(summary)],
            "inside": (matrix.table for matrix in self.matrices),
            "changes": comparisons.tables_of_changes(self.changes),
            "controls": [
                *map(comparisons.table_of_controls, choosers),
                *comparisons.other_tables_of_controls(choosers[0].controls),
            ],
            "choice": map(comparisons.table_of_choices, choosers),
            "failures": [progress.failures(self.study)],
        }
        return {section: [table for table in its_tables if table.rows] for section, its_tables in found.items()}

    @property
    def tables(self) -> list[Table]:
        return [table for found in self.sections.values() for table in found]

    @functools.cached_property
    def matrices(self) -> list[HeatMap]:
        return list(vector_norms.matrices(self.summary))

    @functools.cached_property
    def findings(self) -> list[Finding]:
        return list(filter(None, itertools.starmap(finding, self.verdicts)))

    def exporting(self, found: Finding, workdir: str | None = None) -> Exporting | None:
        return found.edit and exporting(self.summary, found.edit, workdir or self._workdir)

    def examples(self, found: Finding) -> list[examples.Example]:
        return examples.before_and_after(self.summary, found.edit) if found.edit else []

    @functools.cached_property
    def precision_warnings(self) -> list[str]:
        return list(caveats.about_precision(self.summary))

    @property
    def is_unfinished(self) -> bool:
        return any(cell.state != "done" for cell in self.study.cells)

    @property
    def notices(self) -> list[str]:
        incomplete = [f"Incomplete: {progress.headline(self.study)}"] * self.is_unfinished
        return [*incomplete, *caveats.about_the_data(self.summary)]

    def text(self) -> str:
        """Returns the tables and then the findings, for a command such as `eval` that writes no page."""
        shown = [table for name, found in self.sections.items() if name not in _NOT_AS_TEXT for table in found]
        paragraphs = [*(f"{found.title}: {' '.join(found.sentences)}" for found in self.findings), *self.notices]
        return "\n".join([*map(formats.as_text, shown), *(textwrap.fill(text, 100) + "\n" for text in paragraphs)])

    def write(self) -> Path:
        """Writes the CSV files, `verdict.json`, `tables/`, `figures/` and `report.html`. Returns the page's path."""
        from biasvec_jax.reports import figures, page, pictures  # Matplotlib is slow to import.

        folder = self.page_path.parent
        # Computing the changes first, in their own order, resamples each score only once. The figures reuse them.
        files.write(folder / "changes.csv", formats.as_csv(self.changes.rows(), differences.COLUMNS))
        files.write(folder / VERDICTS, formats.as_json([verdict.to_json() for _, verdict in self.verdicts]))
        files.write(folder / "results.csv", formats.as_csv(self.study.rows(), COLUMNS))
        contents: dict[str, str | bytes] = {}
        for name, table in zip(_distinct(table.name for table in self.tables), self.tables, strict=True):
            contents[f"{name}.md"] = formats.as_markdown(table)
            contents[f"{name}.tex"] = formats.as_latex(dataclasses.replace(table, name=name))
        _write_set(folder / "tables", contents)

        charts, contents = list(figures.all_figures(self.choosers, self.matrices)), {}
        for name, picture in zip(_distinct(chart.name for chart in charts), map(pictures.render, charts), strict=True):
            contents |= {f"{name}.png": picture.png, f"{name}.pdf": picture.pdf}
        _write_set(folder / "figures", contents)
        files.write(self.page_path, page.html(self, charts))
        return self.page_path


def write_report(
    workdir: files.StrPath,
    budget: Budget | None = None,
    choose_tests: Sequence[str] = (),
    *,
    choose_by: str | None = None,
    choose_per_category: bool | None = None,
) -> Path:
    """Writes a grid's HTML page, tables, figures, CSV files and `verdict.json`.

    Only the stored results are read, and the grid need not be finished.

    Args:
        workdir: the grid's folder. The report is written there too.
        budget: how much ability an edit may cost. The default is `Budget()`.
        choose_tests: the SEAT tests or suites on which λ is chosen. By default, alternate tests choose λ and the rest
            are held out.
        choose_by: a value of the `metric` column, such as `crows`. λ is chosen to bring this metric closest to its
            ideal on half of its stimuli, and the other half is held out. The default is `task_flip_rate`, `seat` or
            another bias metric that was scored.
        choose_per_category: whether to choose an edit for each category, on that category's own tests. By default, this
            is done if several categories were trained.

    Returns:
        The path of `report.html`.
    """
    choosing = Choosing(
        choose_tests=cast(tuple[str, ...], choose_tests), choose_by=choose_by, choose_per_category=choose_per_category
    )
    return Report(Study.load(workdir, budget), choosing, workdir).write()


def _distinct(names: Iterable[str]) -> list[str]:
    """Appends a number to each repeated file name, since two different titles can have the same slug."""
    seen, found = collections.Counter[str](), []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return found


def _write_set(folder: Path, contents: Mapping[str, str | bytes]) -> None:
    """Writes the files, and deletes any file of the previous report that this report does not have."""
    index = folder / ".written"
    earlier = index.read_text().split() if index.exists() else []
    for name, content in contents.items():
        files.write(folder / name, content)
    for path in folder.glob("*"):
        if path.name in earlier and path.name not in contents:
            files.remove(path)
    files.write(index, "\n".join(contents))
