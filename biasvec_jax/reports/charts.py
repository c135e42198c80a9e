"""What a figure shows, as plain numbers. `figures` makes these from a study, and `drawing` draws them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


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
class Chart:
    """A figure's file name, its place on the page, its title, and what it shows in a sentence."""

    name: str
    section: str
    title: str
    caption: str


@dataclasses.dataclass(frozen=True)
class Panels(Chart):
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
class Losses(Panels):
    """Training losses against the step."""


@dataclasses.dataclass(frozen=True)
class HeatMap(Chart):
    """Numbers as colours. The strongest stands for `limit`, or with none for the largest number."""

    rows: Sequence[str]
    columns: Sequence[str]
    values: np.ndarray
    texts: Sequence[Sequence[str]]
    signed: bool
    limit: float | None
