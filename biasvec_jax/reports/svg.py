"""The geometry with which `templates/charts.html` draws a panel on the page. Lengths are in SVG units."""

import functools
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D

from biasvec_jax.reports.charts import Panel

_FAR = 100  # In panels. Browsers misdraw a line whose end is millions of units away.
_LETTER, _LINE = 6.4, 13
_MARKER_SIZE = 8
_AXIS_LABEL_LETTERS = 40


class Canvas:
    """Places a panel's values. Unless it is wide, a canvas fits a phone without shrinking its text."""

    def __init__(self, panel: Panel, is_wide: bool = False) -> None:
        self._panel = panel
        self.width, self.height = (600, 380) if is_wide else (360, 290)
        self.left, self.right, self.top, self.bottom = 72, self.width - 8, 8, self.height - 40

    def x(self, value: float) -> float:
        return self._across(self._panel.x.share(value))

    def y(self, value: float) -> float:
        return self._down(self._panel.y.share(value))

    def path(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)

    @property
    def y_label(self) -> list[str]:
        return textwrap.wrap(self._panel.y.label, _AXIS_LABEL_LETTERS, max_lines=2, placeholder="…")

    @property
    def labels(self) -> Iterator[tuple[float, float, str]]:
        for x, y, text in self._panel.labels(_LETTER / (self.right - self.left), _LINE / (self.bottom - self.top)):
            yield self._across(x), self._down(y), text

    def _across(self, share: float) -> float:
        return round(self.left + max(-_FAR, min(share, _FAR)) * (self.right - self.left), 1)

    def _down(self, share: float) -> float:
        return round(self.bottom - max(-_FAR, min(share, _FAR)) * (self.bottom - self.top), 1)


@functools.cache
def outline(marker: str) -> str:
    """Returns the corners of a Matplotlib marker, so that a method has one shape on the page and in a paper."""
    style = MarkerStyle(marker)
    (corners,) = style.get_path().to_polygons(style.get_transform() + Affine2D().scale(_MARKER_SIZE, -_MARKER_SIZE))
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in np.asarray(corners))
