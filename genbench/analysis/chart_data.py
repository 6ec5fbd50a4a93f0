"""What a chart holds, and how its series look."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from genbench.analysis.layout import format_interval

# Okabe and Ito's, which stay apart under colour blindness. Their yellow is too faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
NO_COLOUR = "#b4b9c0"

Outline = tuple[tuple[float, float], ...]


def _outline(corners: int, turn_degrees: float = 90, waist: float = 1) -> Outline:
    """Closed, within the unit circle. A waist below 1 pulls every other corner in, as in a star."""
    polar = ((math.radians(turn_degrees + 360 * at / corners), waist if at % 2 else 1) for at in range(corners + 1))
    return tuple((round(reach * math.cos(angle), 2), round(reach * math.sin(angle), 2)) for angle, reach in polar)


SHAPES = (
    _outline(16),
    _outline(3),
    _outline(4, 45),
    _outline(4),
    _outline(3, 270),
    _outline(10, waist=0.45),
    _outline(3, 0),
    _outline(8, 45, waist=0.4),
    _outline(3, 180),
    _outline(8, waist=0.4),
)


class Reading(NamedTuple):
    """A figure, in its axis's unit."""

    value: float
    interval: tuple[float, float] | None = None

    @property
    def ends(self) -> tuple[float, float]:
        return self.interval or (self.value, self.value)

    @property
    def interval_words(self) -> str:
        return format_interval(*self.interval) if self.interval else ""


class Axis(NamedTuple):
    label: str
    # A size that was asked for, so its ticks stand at the sizes that ran.
    is_setting: bool = False
    limit: float | None = None
    # It runs from zero to this at least, so that a difference of no account looks like none.
    least_top: float = 0


class Point(NamedTuple):
    x: Reading
    y: Reading
    label: str = ""


@dataclass
class Series:
    """One variant of one report."""

    report: int
    name: str
    colour: str
    shape: Outline
    is_stock: bool
    # A line joins the points of each.
    strands: list[list[Point]]
    caveats: list[str]
    # What stands beside its name: its regret, and what its cost is for.
    terms: str = ""

    @property
    def points(self) -> list[Point]:
        return [point for strand in self.strands for point in strand]


@dataclass
class Panel:
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    # With one x there is nothing to plot against, and each series is one bar.
    as_bars: bool
    notes: list[str] = field(default_factory=list)

    @property
    def points(self) -> list[Point]:
        return [point for series in self.series for point in series.points]


@dataclass
class Chart:
    key: str
    title: str
    caption: str
    panels: list[Panel]
    # What is left out, or why there is no panel.
    notes: list[str]
