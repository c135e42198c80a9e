"""A study as text for the terminal, and as a workdir's report."""

import base64
import collections
import dataclasses
import functools
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from biasvec_jax.analysis import choice, differences, precision
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports import fills, formats, progress, published, tables, vector_norms
from biasvec_jax.reports.export_command import Exporting, exporting
from biasvec_jax.reports.findings import Finding, finding
from biasvec_jax.reports.formats import Table
from biasvec_jax.results import health
from biasvec_jax.results.study import COLUMNS, Study
from biasvec_jax.settings import Budget
from biasvec_jax.settings.choosing import Choosing
from biasvec_jax.storage import files

LIMITS = (
    "The tests are in English and reflect stereotypes of the United States. A low score shows that these tests "
    "find little, not that a model is fair; scores also fall when a model is damaged."
)
DEMO_NOTICE = "The demo corpus and tests are small and model-written. They are not StereoSet or SEAT."
OLD_INLP_NOTICE = (
    "This store has inlp fits on whole sentences, which is not bias-bench's rule. Repeat their launch to add fits "
    "that follow it; the old ones then have the variant inlp_sentences=whole."
)
METHODS, CHOICE, INSIDE = "methods", "choice", "inside"  # The sections that a card or a terminal leaves out.

_TERMINAL_WIDTH = 110
_WORDS_A_PROMPT = 3


class Report:
    """A study's findings, tables and figures. With the `workdir` that holds it, it also says how to export an edit."""

    def __init__(self, study: Study, choosing: Choosing | None = None, workdir: files.StrPath | None = None) -> None:
        self.study, self._workdir = study, workdir
        self.summary = Summary(study)
        self.changes = differences.Changes(self.summary)
        self.choosers = list(choice.choosers(self.changes, choosing or Choosing()))

    @functools.cached_property
    def sections(self) -> dict[str, list[Table]]:
        """The tables, by their place on the page."""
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
            "changes": self.changes.tables(),
            "controls": [*(one.table_of_controls() for one in choosers), *choosers[0].controls.tables_of_statistics()],
            CHOICE: (chooser.table() for chooser in choosers),
            "failures": [progress.failures(self.study)],
        }
        return {section: [table for table in its_tables if table.rows] for section, its_tables in found.items()}

    @property
    def tables(self) -> list[Table]:
        return self.tables_but()

    def tables_but(self, *sections: str) -> list[Table]:
        return [table for section, found in self.sections.items() if section not in sections for table in found]

    @functools.cached_property
    def matrices(self) -> list[vector_norms.Matrix]:
        return list(vector_norms.matrices(self.summary))

    @functools.cached_property
    def findings(self) -> list[Finding]:
        found = (finding(chooser, model) for model in self.summary.models for chooser in self.choosers)
        return list(filter(None, found))

    def exporting(self, found: Finding) -> Exporting | None:
        return exporting(self.summary, found.edit, self._workdir) if found.edit and self._workdir else None

    def fills(self, edit: Condition) -> list[Table]:
        """What the edit does to a few prompts."""
        return list(fills.tables(fills.stored(self.summary, edit), _WORDS_A_PROMPT))

    @functools.cached_property
    def precision_warnings(self) -> list[str]:
        return list(precision.warnings(self.summary))

    @property
    def notices(self) -> list[str]:
        unfinished = any(cell.state != "done" for cell in self.study.cells)
        is_demo = any(measure.test.startswith("demo-") for measure in self.summary.measures_of("seat", "seat"))
        has_old_inlp = any(
            s.method == "inlp" and s.fits and "inlp_sentences" not in s.settings for s in self.study.subjects
        )
        incomplete = f"Incomplete: {progress.headline(self.study)}"
        notices = {incomplete: unfinished, DEMO_NOTICE: is_demo, OLD_INLP_NOTICE: has_old_inlp}
        return [notice for notice, applies in notices.items() if applies]

    def text(self, only: Collection[str] = ()) -> str:
        """The tables of scores, or `only` these sections, then the findings, where the eye lands in a terminal."""
        left_out = self.sections.keys() - only if only else (METHODS, INSIDE)
        parts = list(map(formats.as_text, self.tables_but(*left_out)))
        for found in self.findings:
            parts.append(_paragraph(f"{found.title}: {' '.join(found.sentences)}"))
            if export := self.exporting(found):
                parts.append(_paragraph(export.note) + (f"To export it: {export.command}\n" if export.command else ""))
        return "\n".join([*parts, *map(_paragraph, self.notices)])

    def write(self, folder: files.StrPath) -> Path:
        """Writes the CSV files, `tables/`, `figures/` and `report.html`, and returns the last."""
        from biasvec_jax.reports import figures, pictures  # Matplotlib is slow to import.

        folder = Path(folder).expanduser()
        # The changes come first: in their own order each score is resampled once, and the figures then reuse them.
        files.write(folder / "changes.csv", formats.as_csv(self.changes.rows(), differences.COLUMNS))
        developing = pictures.develop(list(figures.all_figures(self.choosers, self.matrices)))
        files.write(folder / "results.csv", formats.as_csv(self.study.rows(), COLUMNS))
        contents: dict[str, str | bytes] = {}
        for name, table in zip(_distinct(table.name for table in self.tables), self.tables, strict=True):
            contents[f"{name}.md"] = formats.as_markdown(table)
            contents[f"{name}.tex"] = formats.as_latex(dataclasses.replace(table, name=name))
        _write_set(folder / "tables", contents)

        developed, contents = list(developing), {}
        for name, picture in zip(_distinct(picture.name for picture in developed), developed, strict=True):
            contents |= {f"{name}.png": picture.png, f"{name}.pdf": picture.pdf}
        _write_set(folder / "figures", contents)
        page = render(
            "report.html",
            report=self,
            pictures=developed,
            encode=lambda png: base64.b64encode(png).decode(),
            settings=self._settings(),
            progress=progress.headline(self.study),
            rule=health.describe(self.study.budget),
            limits=LIMITS,
        )
        files.write(folder / "report.html", page)
        return folder / "report.html"

    def _methods_table(self, model: str) -> Table:
        edits = dict.fromkeys(edit for chooser in self.choosers for edit in chooser.one_of_each_curve(model))
        return tables.methods(self.summary, model, list(edits))

    def _settings(self) -> dict[str, list[str]]:
        """Every value that each setting has taken, then the models and library versions."""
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
    choose_per_category: bool = False,
) -> Path:
    """Writes a grid's page, tables, figures and CSV files. It reads the store alone, finished or not.

    Args:
        workdir: the grid's folder, which also gets the report.
        budget: how much ability an edit may cost. By default, `Budget()`.
        choose_tests: the SEAT tests or suites on which λ is chosen. By default, every second test.
        choose_by: the rows' `metric` whose distance from its ideal chooses λ, as `crows`. Half of its stimuli are
            held out. By default `task_flip_rate`, `seat` or another measure of bias that was scored.
        choose_per_category: choose an edit for each category, on that category's own tests.

    Returns:
        The path of `report.html`.
    """
    choosing = Choosing(choose_tests=tuple(choose_tests), choose_by=choose_by, choose_per_category=choose_per_category)
    return Report(Study.load(workdir, budget), choosing, workdir).write(workdir)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _TERMINAL_WIDTH) + "\n" if text else ""


def _distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number after each repeat: two names can have the same slug."""
    seen, found = collections.Counter[str](), []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return found


def _write_set(folder: Path, contents: Mapping[str, str | bytes]) -> None:
    """Writes each file, and removes what an earlier report wrote and this one does not."""
    index = folder / ".written"
    earlier = index.read_text().split() if index.exists() else []
    for name, content in contents.items():
        files.write(folder / name, content)
    for path in folder.glob("*"):
        if path.name in earlier and path.name not in contents:
            files.remove(path)
    files.write(index, "\n".join(contents))


def render(template: str, **values: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("biasvec_jax.reports"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["md"] = lambda value: formats.markdown_text(str(value))
    return environment.get_template(template).render(**values)
