"""Renders a chart as PNG and PDF, for a paper."""

import io
from typing import NamedTuple

import matplotlib

from biasvec_jax.reports import drawing, writing_systems
from biasvec_jax.reports.charts import Chart

_DPI = 250


class Picture(NamedTuple):
    png: bytes
    pdf: bytes


def render(chart: Chart) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    readable, further_fonts = writing_systems.made_readable(chart)
    with matplotlib.rc_context(drawing.STYLE | {"font.family": ["DejaVu Sans", *further_fonts]}):
        figure = drawing.draw(readable)
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # Reuse the PNG's layout, because computing it takes most of the time.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(png.getvalue(), pdf.getvalue())
