"""Assembles a study's report, as text for the terminal or as files in the workdir."""

import base64
import collections
import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from biasvec_jax.analysis import caveats, choice, differences, verdicts
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports import comparisons, fills, progress, published, tables, vector_norms
from biasvec_jax.reports.charts import HeatMap
from biasvec_jax.reports.export_command import Exporting, exporting
from biasvec_jax.reports.findings import Finding, finding
from biasvec_jax.results import formats, health
from biasvec_jax.results.formats import Table
from biasvec_jax.results.study import COLUMNS, Study
from biasvec_jax.settings import Budget, Choosing
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

METHODS, INSIDE = "methods", "inside"  # The sections that the terminal leaves out.

_TERMINAL_WIDTH = 110
_ANSWERS_SHOWN = 4
_WORDS_A_PROMPT = 3


class Report:
    """A study's findings, tables and figures. If `workdir` is given, it also says how to export the best edit."""

    def __init__(self, study: Study, choosing: Choosing | None = None, workdir: files.StrPath | None = None) -> None:
        self.study, self._workdir = study, workdir
        self.summary = Summary(study)
        self.changes = differences.Changes(self.summary)
        self.choosers = list(choice.choosers(self.changes, choosing or Choosing()))
        self.verdicts = list(verdicts.all_verdicts(self.choosers))

    @functools.cached_property
    def sections(self) -> dict[str, list[Table]]:
        """The non-empty tables in each section of the HTML page."""
        summary, choosers = self.summary, self.choosers
        found: dict[str, Iterable[Table]] = {
            METHODS: map(self._methods_table, summary.models),
            "overview": [*tables.overview(summary), tables.health_reasons(summary)],
            "association": tables.association(summary),
            "metrics": tables.other_metrics(summary),
            "glue": tables.glue(summary),
            "training": tables.fits(summary),
            "paper": published.tables(summary),
            INSIDE: (matrix.table for matrix in self.matrices),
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

    def exporting(self, found: Finding) -> Exporting | None:
        return exporting(self.summary, found.edit, self._workdir) if found.edit and self._workdir else None

    def fills(self, edit: Condition) -> list[Table]:
        """Returns tables of the likeliest words for a few fixed prompts, before and after the edit."""
        return list(fills.tables(fills.stored(self.summary, edit), _WORDS_A_PROMPT))

    def answers(self, edit: Condition) -> list[Json]:
        """Returns a chat model's answers to a few fixed requests, before and after the edit."""
        return fills.stored(self.summary, edit, "chat", health.ANSWER_KL)[:_ANSWERS_SHOWN]

    @functools.cached_property
    def precision_warnings(self) -> list[str]:
        return list(caveats.about_precision(self.summary))

    @property
    def notices(self) -> list[str]:
        unfinished = any(cell.state != "done" for cell in self.study.cells)
        return [*[f"Incomplete: {progress.headline(self.study)}"] * unfinished, *caveats.about_the_data(self.summary)]

    def text(self, only: Collection[str] = ()) -> str:
        """Returns the tables, or `only` these sections, and then the findings, which stay in view in a terminal."""
        shown = only or self.sections.keys() - {METHODS, INSIDE}
        parts = [formats.as_text(table) for name, found in self.sections.items() if name in shown for table in found]
        for found in self.findings:
            parts.append(_paragraph(f"{found.title}: {' '.join(found.sentences)}"))
            if export := self.exporting(found):
                parts.append(_paragraph(export.note) + (f"To export it: {export.command}\n" if export.command else ""))
        return "\n".join([*parts, *map(_paragraph, self.notices)])

    def write(self, folder: files.StrPath) -> Path:
        """Writes the CSV files, `verdict.json`, `tables/`, `figures/` and `report.html`. Returns the page's path."""
        from biasvec_jax.reports import figures, pictures  # Matplotlib is slow to import.

        folder = Path(folder).expanduser()
        # Computing the changes first, in their own order, resamples each score only once. The figures reuse them.
        files.write(folder / "changes.csv", formats.as_csv(self.changes.rows(), differences.COLUMNS))
        files.write(folder / "verdict.json", formats.as_json([verdict.to_json() for _, verdict in self.verdicts]))
        files.write(folder / "results.csv", formats.as_csv(self.study.rows(), COLUMNS))
        contents: dict[str, str | bytes] = {}
        for name, table in zip(_distinct(table.name for table in self.tables), self.tables, strict=True):
            contents[f"{name}.md"] = formats.as_markdown(table)
            contents[f"{name}.tex"] = formats.as_latex(dataclasses.replace(table, name=name))
        _write_set(folder / "tables", contents)

        rendered, contents = list(map(pictures.render, figures.all_figures(self.choosers, self.matrices))), {}
        for name, picture in zip(_distinct(picture.name for picture in rendered), rendered, strict=True):
            contents |= {f"{name}.png": picture.png, f"{name}.pdf": picture.pdf}
        _write_set(folder / "figures", contents)
        page = _page(
            report=self,
            pictures=rendered,
            encode=lambda png: base64.b64encode(png).decode(),
            settings=self._settings(),
            progress=progress.headline(self.study),
            rule=health.describe(self.study.budget),
            limits=caveats.LIMITS,
        )
        files.write(folder / "report.html", page)
        return folder / "report.html"

    def _methods_table(self, model: str) -> Table:
        edits = dict.fromkeys(edit for chooser in self.choosers for edit in chooser.one_of_each_curve(model))
        return tables.methods(self.summary, model, list(edits))

    def _settings(self) -> dict[str, list[str]]:
        """Returns every value that each setting has in the study, followed by the models and library versions."""
        study = self.study
        groups = [*(subject.settings for subject in study.subjects), *(m.settings for m in study.metrics)]
        groups += [{"model": source} for source in study.sources.values() if not Path(source).is_absolute()]
        groups += [dict(record.versions or {}) for record in study.fits.values()]
        found: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for settings in groups:
            for name, value in settings.items():
                if value not in (None, [], ()):
                    found[name][study.spell(value)] = None
        return {name: list(values) for name, values in found.items()}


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
    return Report(Study.load(workdir, budget), choosing, workdir).write(workdir)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _TERMINAL_WIDTH) + "\n" if text else ""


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


def _page(**values: object) -> str:
    import jinja2

    loader = jinja2.PackageLoader("biasvec_jax.reports")
    options: Any = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, **options)
    return environment.get_template("report.html").render(**values)
