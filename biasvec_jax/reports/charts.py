"""What a figure shows, as plain numbers. `figures` makes these from a study, and `drawing` draws them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from biasvec_jax.results.formats import Table


class Look(NamedTuple):
    """How one method is drawn, in every figure of a report."""

    label: str
    colour: str
    marker: str
    is_control: bool = False


class Line(NamedTuple):
    """One curve. Each array has a number for every point, and NaN leaves a gap.

    Attributes:
        low, high: the ends of each point's interval.
        lambdas: of each point. There are none for a method that has no λ.
        chosen: the point of the best edit, if it is on this curve.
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
    """The curves of one model and category, with the base's value and the span of the chance level."""

    title: str
    lines: Sequence[Line]
    base: float | None = None
    chance: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True)
class Panels:
    """A figure of curves."""

    name: str
    section: str
    title: str
    caption: str
    panels: Sequence[Panel]
    x_label: str
    y_label: str


@dataclasses.dataclass(frozen=True)
class Sweep(Panels):
    """A quantity against λ. `floor` is the lowest value that it can have, if that belongs on the axis."""

    ideal: float | None = None
    floor: float | None = None


@dataclasses.dataclass(frozen=True)
class TradeOff(Panels):
    """Bias against lost ability, of which `budget` is allowed."""

    budget: float


@dataclasses.dataclass(frozen=True)
class HeatMap:
    """A matrix of numbers, which a report shows both as a figure and as a table."""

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
