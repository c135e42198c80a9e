"""Renders a chart as PNG and PDF."""

import dataclasses
import io

import matplotlib

from biasvec_jax.reports import drawing, writing_systems
from biasvec_jax.reports.charts import Chart

_DPI, _LEAD_DPI = 200, 330  # The page shows the trade-off figure larger than the other figures.


@dataclasses.dataclass(frozen=True)
class Picture:
    name: str
    section: str
    caption: str
    inches: float  # The figure's width.
    png: bytes
    pdf: bytes


def render(chart: Chart) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    readable, further_fonts = writing_systems.made_readable(chart)
    with matplotlib.rc_context(drawing.STYLE | {"font.family": ["DejaVu Sans", *further_fonts]}):
        figure = drawing.draw(readable)
        figure.savefig(png, format="png", dpi=_LEAD_DPI if chart.section == "tradeoff" else _DPI)
        figure.set_layout_engine("none")  # Reuse the PNG's layout, because computing it takes most of the time.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(chart.name, chart.section, chart.caption, figure.get_figwidth(), png.getvalue(), pdf.getvalue())
