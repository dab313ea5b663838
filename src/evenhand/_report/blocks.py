"""The content of a report, independent of the output format: findings, tables and charts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

from evenhand._arrays import list_round_ticks, widen_empty_range

# The terminal shows "main" blocks, and "more" blocks in a short summary. The report shows all.
Priority = Literal["main", "more", "report"]

_MAX_DIGITS = 8
_MAGNITUDE_SUFFIXES = ((1e9, "bn"), (1e6, "m"), (1e3, "k"))


@dataclass(frozen=True)
class Scale:
    """A number format: a value times `factor`, with `digits` decimals.

    `boundary` is a value that rounding must not produce. `tick_labels`, if given, name the
    integer ticks from 0 of a categorical axis.
    """

    digits: int
    factor: float = 1.0
    suffix: str = ""
    unit: str = ""
    signed: bool = False
    boundary: float = 0.0
    tick_labels: tuple[str, ...] = ()

    def format(self, value: float | None, *, coarse: bool = False) -> str:
        """Return `value` without its unit, or "n/a" for None.

        Unless `coarse`, up to two more decimals show which side of `boundary` the value is on.

        >>> points = Scale(1, factor=100, signed=True)
        >>> points.format(0.19452), points.format(-0.0004), points.format(0)
        ('+19.5', '−0.04', '0.0')
        """
        if value is None:
            return "n/a"
        scaled, boundary, digits = value * self.factor, self.boundary * self.factor, self.digits
        if abs(scaled) >= 1e13 or digits > _MAX_DIGITS:
            return self._format_scaled(scaled, ".3g")
        sufficient = (n for n in range(digits, digits + 3) if round(scaled, n) != boundary)
        digits = digits if coarse else next(sufficient, digits)
        return self._format_scaled(round(scaled, digits), f",.{digits}f")

    def format_amount(self, value: float, *, long_unit: bool = False, coarse: bool = False) -> str:
        """Return `value` with its unit. `long_unit` spells out "percentage points"."""
        unit = "percentage points" if long_unit and self.unit == "points" else self.unit
        return f"{self.format(value, coarse=coarse)} {unit}".rstrip()

    def format_interval(self, low: float | None, high: float | None) -> str:
        """Return the interval, in which None is an open bound. Empty if both are None."""
        if low is None:
            return "" if high is None else f"up to {self.format(high)}"
        return f"{self.format(low)} {'or more' if high is None else f'to {self.format(high)}'}"

    def format_tick(self, value: float) -> str:
        """Return the label of an axis tick.

        >>> Scale(0).format_tick(-25000), Scale(0).format_tick(0.1 + 0.2)
        ('−25k', '0.3')
        """
        if self.tick_labels:
            return self.tick_labels[int(value)] if value in range(len(self.tick_labels)) else ""
        scaled = value * self.factor
        divisor, letter = next((m for m in _MAGNITUDE_SUFFIXES if abs(scaled) >= m[0]), (1, ""))
        return self._format_scaled(scaled / divisor, ".10g", letter)

    def format_limit(self, value: float) -> str:
        """Return a limit unrounded, with "±" if the scale is signed."""
        text = self._format_scaled(value * self.factor, ",.10g").replace("+", "±")
        return f"{text} {self.unit}".rstrip()

    def _format_scaled(self, scaled: float, format_spec: str, letter: str = "") -> str:
        sign = "−" if scaled < 0 else "+" if self.signed and scaled > 0 else ""
        return f"{sign}{abs(scaled):{format_spec}}{letter}{self.suffix}"


TENTHS = Scale(1)
PERCENTAGE = Scale(1, factor=100, suffix="%")
WHOLE_PERCENTAGE = Scale(0, factor=100, suffix="%")


def count_decimals(magnitude: float, significant_digits: int) -> int:
    """Return the decimals that give a number of this `magnitude` its `significant_digits`."""
    decimals = significant_digits - 1 - math.floor(math.log10(magnitude)) if magnitude > 0 else 0
    return max(decimals, 0)


class Axis(NamedTuple):
    low: float
    high: float
    ticks: Sequence[float]

    @classmethod
    def from_values(cls, values: Sequence[float], step_count: int = 6) -> Self:
        """Return the shortest axis that contains `values`, with round ticks.

        >>> Axis.from_values([-3, 21])
        Axis(low=-3, high=21, ticks=[0.0, 5.0, 10.0, 15.0, 20.0])
        """
        low = min(values)
        high = widen_empty_range(low, max(values))
        ticks = list_round_ticks(low, high, step_count)
        return cls(min(low, ticks[0]), max(high, ticks[-1]), ticks)


class KeyFigure(NamedTuple):
    """A tile under a finding's headline."""

    label: str
    subject: str
    value: str
    interval: str
    percent: str = ""


class Finding(NamedTuple):
    """A conclusion in plain words. An abridged summary gives only the headline of a `minor` one.

    Findings of one kind are sorted by descending `severity`.
    """

    headline: str
    sentences: Sequence[str]
    figures: Sequence[KeyFigure] = ()
    verdict: str | None = None
    minor: bool = False
    severity: tuple[float, ...] = ()


class Bar(NamedTuple):
    start: float
    end: float
    solid: bool = True


@dataclass(frozen=True)
class Line:
    """A line of a table. The fields from `estimate` to `bars` are drawn if the table has a scale.

    `metric` names the metric that the line presents, for the glossary.
    """

    label: str
    cells: Sequence[str]
    heading: str = ""
    note: str | None = None
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    hollow: bool = False
    bars: Sequence[Bar] = ()
    metric: str | None = None

    def format_label(self, footnotes: Mapping[str, int]) -> str:
        """Return the label, followed by the number that `footnotes` gives its note."""
        return self.label + (f" [{footnotes[self.note]}]" if self.note else "")

    def clip_interval(self, minimum: float, maximum: float) -> Self:
        """Return a copy whose drawn interval is clipped. The cells are unchanged."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(self.low, minimum), high=min(self.high, maximum))


@dataclass(frozen=True)
class Table:
    """A table. With a `scale` it is also an interval plot, with a vertical rule at each guide.

    `legend` explains the plot, and is omitted with it. If the table `is_ranked`, the terminal
    truncates it from its end.
    """

    kind: ClassVar[str] = "table"
    title: str
    columns: Sequence[str]
    lines: Sequence[Line]
    scale: Scale | None = None
    priority: Priority = "main"
    caption: str = ""
    guides: Sequence[float] = (0.0,)
    legend: str = ""
    is_ranked: bool = False

    @property
    def is_crowded(self) -> bool:
        return len(self.columns) > 4

    @property
    def axis(self) -> Axis:
        marks = [mark for line in self.lines for mark in (line.estimate, line.low, line.high)]
        marks += [end for line in self.lines for bar in line.bars for end in (bar.start, bar.end)]
        values = [*self.guides, *(mark for mark in marks if mark is not None)]
        return Axis.from_values(values, step_count=4 if self.is_crowded else 6)

    @property
    def footnotes(self) -> dict[str, int]:
        """The number of each distinct note."""
        notes = dict.fromkeys(line.note for line in self.lines if line.note)
        return {note: number for number, note in enumerate(notes, 1)}

    @property
    def column_texts(self) -> list[tuple[str, ...]]:
        """Each column's header, followed by its cells."""
        return list(zip(self.columns, *(line.cells for line in self.lines), strict=True))


class Cell(NamedTuple):
    """A cell of a heatmap. `shade` runs from 0 for the lowest value to 1 for the highest."""

    text: str
    count_text: str
    shade: float | None

    @property
    def colour(self) -> str:
        """One hue, so that the order survives printing in grey, and light enough for dark type."""
        if self.shade is None:
            return "#ffffff"
        channel_ranges = (236, 105), (243, 152), (250, 198)
        return "#" + "".join(f"{round(a + (b - a) * self.shade):02x}" for a, b in channel_ranges)


@dataclass(frozen=True)
class Heatmap:
    """Each of `rows` is a label, and a cell for each of `columns`."""

    kind: ClassVar[str] = "heatmap"
    title: str
    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Cell]]]
    priority: Priority = "report"


class Series(NamedTuple):
    """Points, with a band from `low` to `high`. `tag` is written beside the first point."""

    x: Sequence[float]
    y: Sequence[float]
    style: Literal["solid", "dashed", "dots", "rings"] = "solid"
    label: str = ""
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    tag: str = ""


class Panel(NamedTuple):
    title: str
    series: Sequence[Series]
    x_label: str
    y_label: str
    x_scale: Scale
    y_scale: Scale

    @property
    def x_axis(self) -> Axis:
        return Axis.from_values([x for series in self.series for x in series.x])

    @property
    def y_axis(self) -> Axis:
        return Axis.from_values([y for s in self.series for y in (*s.y, *s.low, *s.high)])


@dataclass(frozen=True)
class Chart:
    """Small line charts, side by side."""

    kind: ClassVar[str] = "chart"
    title: str
    panels: Sequence[Panel]
    caption: str = ""
    priority: Priority = "report"


Block = Table | Heatmap | Chart


class Section(NamedTuple):
    """A numbered section. `outline` drops empty blocks, and then sections with no block."""

    name: str
    title: str
    introduction: str
    blocks: Sequence[Block]
