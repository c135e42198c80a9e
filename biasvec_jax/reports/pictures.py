"""Turns charts into PNG and PDF, on several cores if there are many."""

import dataclasses
import io
from collections.abc import Iterator, Sequence

import joblib
import matplotlib

from biasvec_jax.reports import drawing, fonts, writing_systems
from biasvec_jax.reports.charts import Chart

_FIGURES_A_PROCESS = 8  # Fewer do not repay its start.
_DPI, _LEAD_DPI = 200, 330  # The page shows the trade-off larger than the others.


@dataclasses.dataclass(frozen=True)
class Picture:
    name: str
    section: str
    caption: str
    inches: float  # Its width.
    png: bytes
    pdf: bytes


def develop(charts: Sequence[Chart]) -> Iterator[Picture]:
    """Other processes start at once, so the caller can do other work before it takes the pictures."""
    processes = max(1, min(joblib.cpu_count(), len(charts) // _FIGURES_A_PROCESS))
    parallel = joblib.Parallel(processes, return_as="generator", pre_dispatch="all", batch_size=1)
    return parallel(map(joblib.delayed(_picture), charts))


def _picture(chart: Chart) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    readable, further_fonts = writing_systems.made_readable(chart)
    with matplotlib.rc_context(drawing.STYLE | {"font.family": [*fonts.families(), *further_fonts]}):
        figure = drawing.draw(readable)
        figure.savefig(png, format="png", dpi=_LEAD_DPI if chart.section == "tradeoff" else _DPI)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(chart.name, chart.section, chart.caption, figure.get_figwidth(), png.getvalue(), pdf.getvalue())
