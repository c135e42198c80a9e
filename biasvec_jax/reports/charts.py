"""The data of each figure. `figures` builds it, `svg` draws it for the page, and `drawing` draws it for a paper."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from biasvec_jax.results.formats import Table

_MARGIN = 0.07  # The share of the values' range that an axis adds at each end.
_TICKS = 5


class Look(NamedTuple):
    """The label, colour and marker of one method, which are the same in every figure of a report."""

    label: str
    colour: str
    marker: str
    is_control: bool = False


class Point(NamedTuple):
    """One edit in a figure.

    Attributes:
        label: the short text beside the point, such as `λ=1`.
        name: the edit's full name and numbers, which the page shows on hovering or tapping.
        interval: the ends of the 95% confidence interval of `y`.
    """

    x: float
    y: float
    label: str = ""
    name: str = ""
    is_damaged: bool = False
    is_chosen: bool = False
    interval: tuple[float, float] | None = None


class Line(NamedTuple):
    """One method's `points`, and the `path` of (x, y) that is drawn through them. Either may be empty."""

    look: Look
    path: Sequence[tuple[float, float]]
    points: Sequence[Point] = ()


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def around(cls, label: str, values: Iterable[float], is_log: bool = False) -> Self:
        """Returns the axis that holds the finite values, with a margin."""
        finite = [math.log10(one) if is_log else one for one in values if math.isfinite(one)] or [0.0]
        low, high = min(finite), max(finite)
        margin = _MARGIN * (high - low) or 0.05 * abs(low) or 0.5
        low, high = low - margin, high + margin
        return cls(label, 10**low, 10**high, True) if is_log else cls(label, low, high)

    def share(self, value: float) -> float:
        """Returns where the value lies, from 0 at the low end to 1 at the high end."""
        low, high, value = (math.log(one) if self.is_log else one for one in (self.low, self.high, value))
        return (value - low) / (high - low)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    @property
    def ticks(self) -> dict[float, str]:
        from matplotlib import ticker

        if self.is_log:
            subs = (1, 3) if self.high < 1000 * self.low else (1,)
            locator: ticker.Locator = ticker.LogLocator(subs=subs, numticks=_TICKS + 2)
        else:
            locator = ticker.MaxNLocator(_TICKS, steps=(1, 2, 5, 10))
        return {
            tick: f"{round(tick, 12):z.6g}" for tick in locator.tick_values(self.low, self.high) if self.holds(tick)
        }


class Panel(NamedTuple):
    """One pair of axes. Whatever lies outside them is cut off.

    Attributes:
        base: the base model, which is drawn as a star.
        levels: horizontal lines as (label, y), such as the ideal and the chance level.
        limit: the x of a vertical line, beyond which an edit costs too much.
    """

    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    base: Point | None = None
    levels: Sequence[tuple[str, float]] = ()
    limit: float | None = None

    def shows(self, point: Point) -> bool:
        return self.x.holds(point.x) and self.y.holds(point.y)

    @property
    def num_outside(self) -> int:
        return sum(not self.shows(point) for line in self.lines for point in line.points)

    def labels(self, letter: float, line: float) -> Iterator[tuple[float, float, str]]:
        """Yields (x, y, text) for the centre of each label that finds a free place beside its point.

        All lengths are shares of the panel: `letter` is the width of a character, and `line` its height.
        """
        marked = [(point, one.look) for one in self.lines for point in one.points]
        marked.sort(key=lambda pair: (not pair[0].is_chosen, pair[1].is_control))
        points = list(filter(self.shows, [*filter(None, [self.base]), *(point for point, _ in marked)]))
        taken = [(self.x.share(point.x), self.y.share(point.y), letter) for point in points]  # Centres and widths.
        for point, (x, y, _) in zip(points, list(taken), strict=True):
            width = letter * len(point.label)
            for right, up in itertools.product((1, -1, 0), (1, -1, 0)) if point.label else ():
                at = (x + right * (width / 2 + letter), y + up * line * (0.7 if right else 1.1))
                is_inside = width / 2 <= at[0] <= 1 - width / 2 and line / 2 <= at[1] <= 1 - line / 2
                if is_inside and all(
                    abs(at[0] - a) >= (width + wide) / 2 or abs(at[1] - b) >= line for a, b, wide in taken
                ):
                    taken.append((*at, width))
                    yield *at, point.label
                    break


@dataclasses.dataclass(frozen=True)
class Panels:
    """A figure of curves in one or more panels.

    Attributes:
        name: the figure's file name, without a suffix.
        section: the section of the HTML page that shows the figure.
    """

    name: str
    section: str
    title: str
    caption: str
    panels: Sequence[Panel]

    @property
    def looks(self) -> list[Look]:
        """The methods for the legend. A line with no label needs no entry."""
        return list(dict.fromkeys(line.look for panel in self.panels for line in panel.lines if line.look.label))

    @property
    def points(self) -> list[Point]:
        """The points that lie within their axes."""
        return [one for panel in self.panels for line in panel.lines for one in line.points if panel.shows(one)]


@dataclasses.dataclass(frozen=True)
class HeatMap:
    """A matrix of numbers, which the page shows as a shaded table, and `figures/` as a picture.

    Attributes:
        values: the matrix. NaN marks a missing value.
        spec: the format specification of the values, such as `.2g`.
        signed: whether values can be negative, which needs a diverging colour map.
        limit: the absolute value that gets the strongest colour. The default is the largest in `values`.
    """

    name: str
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: np.ndarray
    spec: str
    note: str
    signed: bool = True
    limit: float | None = None

    def strength(self, value: float) -> float:
        """Returns the value as a share of the one that gets the strongest colour, from −1 to 1."""
        limit = self.limit or np.nanmax(np.abs(self.values), initial=1e-12)
        return 0 if np.isnan(value) else float(np.clip(value / limit, -1, 1))

    def text(self, value: float) -> str:
        return "–" if np.isnan(value) else format(value, self.spec)

    @property
    def table(self) -> Table:
        rows = [[label, *map(self.text, values)] for label, values in zip(self.rows, self.values, strict=True)]
        return Table(self.name, self.title, ["", *self.columns], rows, self.note)


Chart = Panels | HeatMap
