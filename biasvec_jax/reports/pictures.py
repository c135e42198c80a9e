"""Turns Matplotlib figures into PNG and PDF, on several cores if there are many."""

import dataclasses
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import joblib
import matplotlib
from matplotlib.figure import Figure

STYLE: Any = {
    "text.parse_math": False,  # A dollar in a user's name is a dollar.
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,
}
_FIGURES_A_PROCESS = 8  # Fewer do not repay its start.


class Drawing(NamedTuple):
    figure: Figure
    name: str
    section: str  # suite, tradeoff, test, metric, training, or the kind of a matrix.
    caption: str


@dataclasses.dataclass(frozen=True)
class Picture:
    name: str
    section: str
    caption: str
    png: bytes
    pdf: bytes


def develop(drawings: Sequence[Drawing]) -> Iterator[Picture]:
    """Other processes start at once, so the caller can do other work before it takes the pictures."""
    processes = max(1, min(joblib.cpu_count(), len(drawings) // _FIGURES_A_PROCESS))
    parallel = joblib.Parallel(processes, return_as="generator", pre_dispatch="all", batch_size=1)
    return parallel(map(joblib.delayed(_picture), drawings))


def _picture(drawing: Drawing) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(STYLE):  # Ticks and fonts are chosen only now.
        drawing.figure.savefig(png, format="png", dpi=130)
        drawing.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(drawing.name, drawing.section, drawing.caption, png.getvalue(), pdf.getvalue())
