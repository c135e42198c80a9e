"""Fills the template of `report.html`, a single file that needs no network and no script."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import markupsafe

from biasvec_jax.analysis import caveats, costs
from biasvec_jax.analysis.estimates import measures_in
from biasvec_jax.analysis.headline import headlines
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports import progress, svg
from biasvec_jax.reports.charts import Chart, Panels
from biasvec_jax.results import paths
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.statistics import Statistic

if TYPE_CHECKING:
    from biasvec_jax.reports.report import Report


class RowMarks(NamedTuple):
    """What a table's row says under the name of its edit. `role` is `chosen`, `best choice`, `control` or empty."""

    role: str
    health: str
    reason: str
    cost: str


def html(report: "Report", charts: Sequence[Chart]) -> str:
    summary, short = report.summary, paths.shortener(report.study)

    def without_paths(value: Any) -> Any:
        return short(value) if isinstance(value, str) and not isinstance(value, markupsafe.Markup) else value

    def breakable(text: str) -> markupsafe.Markup:
        """Lets a narrow cell break before a bracket, and keeps ± on the line of its number."""
        return markupsafe.escape(short(text).replace("± ", "±\u00a0")).replace("(", markupsafe.Markup("<wbr>("))

    options: Any = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("biasvec_jax.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=without_paths,
        **options,
    )
    environment.filters["breakable"] = breakable
    environment.globals |= {"Canvas": svg.Canvas, "outline": svg.outline}
    failures = [
        dataclasses.replace(
            table, rows=[[*row[:2], *map(paths.without_folders, map(short, row[2:]))] for row in table.rows]
        )
        for table in report.sections["failures"]
    ]
    return environment.get_template("report.html").render(
        report=report,
        charts=[chart for chart in charts if isinstance(chart, Panels)],
        marks=dict(_marks(report)),
        failures=failures,
        measures=dict(_measures(report)),
        methods=dict(_methods(summary)),
        only_model=summary.models[0] if len(summary.models) == 1 else None,
        settings=_settings(summary),
        progress=progress.headline(report.study),
        limits=caveats.LIMITS,
    )


def _meaning_of(statistic: Statistic) -> str:
    return f"{statistic.meaning} {'' if statistic.ideal is None else f'The ideal is {statistic.ideal:g}.'}".strip()


def _marks(report: "Report") -> Iterator[tuple[Condition, RowMarks]]:
    summary = report.summary
    roles = {found.edit: "chosen" if found.is_recommended else "best choice" for found in report.findings}
    for edit in (one for one in summary.conditions if one.method != BASE):
        cost = costs.cost(summary, edit)
        yield (
            edit,
            RowMarks(
                role=roles.get(edit) or ("control" if summary.is_control(edit) else ""),
                health=summary.health_of(edit) or "",
                reason=summary.health_reason(edit) or "",
                cost=f"cost {cost.mean:+z.1%}" if cost.count else "",
            ),
        )


def _measures(report: "Report") -> Iterator[tuple[str, str]]:
    """Yields the name and meaning of each measure that the verdicts and the main tables show."""
    summary = report.summary
    statistics = [chooser.metric.statistic for chooser in report.choosers]
    for chooser in report.choosers:
        statistics += [
            summary.description(measures_in(one.quantity)[0]) for one in headlines(summary, chooser.category)
        ]
    yield from ((statistic.title, _meaning_of(statistic)) for statistic in statistics if statistic)
    cost_names = dict.fromkeys(costs.ability(summary, model).name for model in summary.models)
    yield "cost", f"The {', or the '.join(cost_names)}, compared with the base model."


def _methods(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yields each method's name and description, with the controls last."""
    for name in dict.fromkeys(curve.method for curve in sorted(summary.curves, key=summary.is_control)):
        record = summary.study.methods.get(name)
        yield name, f"{'A control. ' if record and record.is_control else ''}{record.description if record else ''}"


def _settings(summary: Summary) -> dict[str, list[str]]:
    """Returns every value that each setting has in the study, followed by the models and library versions."""
    study = summary.study
    groups = [*(subject.settings for subject in study.subjects), *(m.settings for m in study.metrics)]
    groups += [{"model": source} for source in study.sources.values() if not source.startswith("/")]
    groups += [dict(record.versions or {}) for record in study.fits.values()]
    found: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for settings in groups:
        for name, value in settings.items():
            if value not in (None, [], ()):
                found[name][study.spell(value)] = None
    return {name: list(values) for name, values in found.items()}
