"""A study as text for the terminal, and as a workdir's report."""

import base64
import collections
import functools
import textwrap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from biasvec_jax import files
from biasvec_jax.reports import changes, flips, formats, inside, precision, progress, published, tables
from biasvec_jax.reports.choice import Chooser
from biasvec_jax.reports.summary import Summary
from biasvec_jax.results import health
from biasvec_jax.results.study import COLUMNS, Study
from biasvec_jax.settings import Budget

LIMITS = (
    "The tests are in English and reflect stereotypes of the United States. A low score shows that these tests "
    "find little, not that a model is fair; scores also fall when a model is damaged."
)
DEMO_NOTICE = "The demo corpus and tests are small and model-written. They are not StereoSet or SEAT."
OLD_INLP_NOTICE = (
    "This store has inlp fits on whole sentences, which is not bias-bench's rule. Repeat their launch to add fits "
    "that follow it; the old ones then have the variant inlp_sentences=whole."
)


class Report:
    """A study's findings, tables and figures."""

    def __init__(self, study: Study, choose_tests: Sequence[str] = ()) -> None:
        self.study = study
        self.summary = Summary(study)
        self.chooser = Chooser.of(self.summary, choose_tests)

    @functools.cached_property
    def tables(self) -> list[formats.Table]:
        chooser = self.chooser
        found = [
            *tables.all_tables(self.summary),
            *published.tables(self.summary),
            *(matrix.table for matrix in self.matrices),
            *chooser.changes.tables(),
            *chooser.controls.tables(),
            *chooser.tables(),
            progress.failures(self.study),
        ]
        return [table for table in found if table.rows]

    @functools.cached_property
    def matrices(self) -> list[inside.Matrix]:
        return list(inside.matrices(self.summary))

    @functools.cached_property
    def findings(self) -> dict[str, list[str]]:
        return {model: found for model in self.summary.models if (found := self._finding(model))}

    def _finding(self, model: str) -> list[str]:
        """A classifier is judged by its answers first."""
        by_flips = flips.finding(self.chooser.controls, self.chooser.changes, model)
        by_seat = self.chooser.finding(model)
        if by_flips and by_seat:
            return [
                *by_flips,
                "A second opinion comes from SEAT, which sees the encoder but not its answers.",
                *by_seat,
            ]
        return by_flips or by_seat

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
        """The tables of scores, or `only` those named, then the findings, where the eye lands in a terminal."""
        findings = [f"{model}: {' '.join(sentences)}" for model, sentences in self.findings.items()]
        only = only or {table.name for table in self.tables} - {matrix.name for matrix in self.matrices}
        parts = [formats.as_text(table) for table in self.tables if table.name in only]
        return "\n".join([*parts, *(textwrap.fill(text, 110) + "\n" for text in (*findings, *self.notices))])

    def write(self, folder: files.StrPath) -> Path:
        """Writes the CSV files, `tables/`, `figures/` and `report.html`, and returns the last."""
        from biasvec_jax.reports import figures, pictures  # Matplotlib is slow to import.

        folder = Path(folder).expanduser()
        files.write(folder / "results.csv", formats.as_csv(self.study.rows(), COLUMNS))
        developing = pictures.develop(list(figures.all_figures(self.summary, self.matrices)))
        files.write(folder / "changes.csv", formats.as_csv(self.chooser.changes.rows(), changes.COLUMNS))
        _write_set(
            folder / "tables",
            [(t.name, {".md": formats.as_markdown(t), ".tex": formats.as_latex(t)}) for t in self.tables],
        )
        developed = list(developing)
        _write_set(folder / "figures", [(p.name, {".png": p.png, ".pdf": p.pdf}) for p in developed])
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


def write_report(workdir: files.StrPath, budget: Budget | None = None, choose_tests: Sequence[str] = ()) -> Path:
    """Writes a grid's page, tables, figures and CSV files. It reads the store alone, finished or not.

    Args:
        workdir: the grid's folder, which also gets the report.
        budget: how much ability an edit may cost. By default, `Budget()`.
        choose_tests: the tests or suites on which λ is chosen. By default, every second test.

    Returns:
        The path of `report.html`.
    """
    return Report(Study.load(workdir, budget), choose_tests).write(workdir)


def _write_set(folder: Path, items: Sequence[tuple[str, Mapping[str, str | bytes]]]) -> None:
    """Writes each item in its formats, and removes what an earlier report wrote and this one does not."""
    index, written = folder / ".written", []
    earlier = index.read_text().split() if index.exists() else []
    seen: collections.Counter[str] = collections.Counter()
    for name, contents in items:
        seen[name] += 1  # Two names can have the same slug.
        for suffix, content in contents.items():
            written.append(name + (f"-{seen[name]}" if seen[name] > 1 else "") + suffix)
            files.write(folder / written[-1], content)
    for path in folder.glob("*"):
        if path.name in earlier and path.name not in written:
            files.remove(path)
    files.write(index, "\n".join(written))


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
