"""The data of each figure. `figures` builds these from a study, and `drawing` draws them with Matplotlib."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax.results.formats import Table


class Look(NamedTuple):
    """The label, colour and marker of one method, which are the same in every figure of a report."""

    label: str
    colour: str
    marker: str
    is_control: bool = False


class Line(NamedTuple):
    """One curve. Each array has a number for every point, and NaN leaves a gap.

    Attributes:
        low, high: the ends of each point's confidence interval.
        lambdas: the λ of each point. It is empty for a method that has no λ.
        chosen: the index of the best edit, if that edit is on this curve.
    """

    look: Look
    x: np.ndarray
    y: np.ndarray
    is_damaged: np.ndarray
    low: np.ndarray
    high: np.ndarray
    lambdas: Sequence[float] = ()
    chosen: int | None = None


class Panel(NamedTuple):
    """The curves of one model and category, with the base model's value and the range that chance alone gives."""

    title: str
    lines: Sequence[Line]
    base: float | None = None
    chance: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True)
class Panels:
    """A figure of curves in one or more panels, such as training losses against the step.

    Attributes:
        name: the figure's file name, without a suffix.
        section: the section of the HTML page that shows the figure.
    """

    name: str
    section: str
    title: str
    caption: str
    panels: Sequence[Panel]
    x_label: str
    y_label: str


@dataclasses.dataclass(frozen=True)
class Sweep(Panels):
    """A score against λ. If `floor` is set, the vertical axis starts there, as at 0 for mean |d|."""

    ideal: float | None = None
    floor: float | None = None


@dataclasses.dataclass(frozen=True)
class TradeOff(Panels):
    """Bias against the loss of ability. `budget` is the largest loss that is allowed."""

    budget: float


@dataclasses.dataclass(frozen=True)
class HeatMap:
    """A matrix of numbers, which a report shows both as a figure and as a table.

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
    section: str = "inside"

    @property
    def caption(self) -> str:
        return f"{self.title}. {self.note}"

    def text(self, value: float) -> str:
        return "–" if np.isnan(value) else format(value, self.spec)

    @property
    def table(self) -> Table:
        rows = [[label, *map(self.text, values)] for label, values in zip(self.rows, self.values, strict=True)]
        return Table(self.name, self.title, ["", *self.columns], rows, self.note)


Chart = Panels | HeatMap
