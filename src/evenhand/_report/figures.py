"""The report's blocks as one matplotlib figure. Coordinates are in inches from the top left."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.axis import Axis as MatplotlibAxis
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from evenhand._errors import InputError
from evenhand._report.blocks import Axis, Chart, Heatmap, Line, Panel, Scale, Table
from evenhand._report.outline import abridge_sections, list_sections
from evenhand._report.view import View
from evenhand._report.words import escape_controls
from evenhand._results.document import ResultDocument

_WIDTH, _MARGIN, _PLOT_LEFT = 10.0, 0.3, 2.9
_LABEL_WIDTH = _PLOT_LEFT - _MARGIN - 0.3
_LINE_HEIGHT, _CHARACTER_WIDTH = 0.17, 0.078
_MAX_LINES, _PANELS_PER_ROW, _PANEL_HEIGHT = 150, 3, 1.6
_ACCENT, _MUTED, _DARK, _LIGHT = "#1f4e79", "#566170", "#6f9bc4", "#c9dcee"
_RC_PARAMS: dict[Any, object] = {
    # Labels are users' text, never formulas.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _MUTED,
}


def plot_result(result: ResultDocument, section: str | None) -> Figure:
    """Return the figure of the `section` of this name, or of all sections for None."""
    view = View(result)
    sections = list_sections(view)
    if section is None:
        sections = abridge_sections(view, sections, _MAX_LINES)
    elif section not in (names := [s.name for s in sections]):
        raise InputError(
            f"This result has no section {section!r}. Choose from: {', '.join(names)}."
        )
    with plt.rc_context(_RC_PARAMS):
        page = _FigurePage()
        for block in (block for s in sections if section in (None, s.name) for block in s.blocks):
            page.write_paragraph(block.title, _MARGIN, _WIDTH - 1.5, weight="bold", size=10)
            if isinstance(block, Table):
                _draw_table(page, block)
            elif isinstance(block, Heatmap):
                _draw_heatmap(page, block)
            else:
                _draw_chart(page, block)
            page.y += 0.35
        return page.finish_layout()


class _FigurePage:
    """A figure that grows downward from `y`. Axes are positioned once its height is known."""

    def __init__(self) -> None:
        self.figure, self.y = plt.figure(figsize=(_WIDTH, 1), layout="none"), _MARGIN
        self._boxes: list[tuple[Axes, float, float, float, float]] = []

    def draw_text(self, text: str, x: float, y: float, **style: Any) -> None:
        transform = self.figure.transFigure + ScaledTranslation(x, -y, self.figure.dpi_scale_trans)
        self.figure.text(0, 1, text, va="top", transform=transform, **style)

    def write_paragraph(self, text: str, x: float, width: float, **style: object) -> None:
        """Draw `text` wrapped at `width`, and advance `y` past it."""
        wrapped = _wrap_text(text, width)
        self.draw_text(wrapped, x, self.y, **style)
        self.y += _get_text_height(wrapped)

    def write_captions(self, *texts: str) -> None:
        for text in filter(None, texts):
            self.write_paragraph(text, _MARGIN, _WIDTH - 1, color=_MUTED)

    def add_axes(self, x: float, y: float, width: float, height: float) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))
        self._boxes.append((axes, x, y, width, height))
        return axes

    def finish_layout(self) -> Figure:
        self.figure.set_size_inches(_WIDTH, self.y)
        for axes, x, y, width, height in self._boxes:
            axes.set_position(
                (x / _WIDTH, 1 - (y + height) / self.y, width / _WIDTH, height / self.y)
            )
        return self.figure


def _wrap_text(text: str, width: float) -> str:
    return textwrap.fill(escape_controls(text), max(int(width / _CHARACTER_WIDTH), 4))


def _get_text_height(text: str) -> float:
    return _LINE_HEIGHT * (text.count("\n") + 1) + 0.06


def _set_ticks(target: MatplotlibAxis, axis: Axis, scale: Scale) -> None:
    target.set_ticks(axis.ticks, [scale.format_tick(tick) for tick in axis.ticks], size=8)


def _draw_table(page: _FigurePage, table: Table) -> None:
    edges = [_WIDTH - _MARGIN]
    for column in reversed(table.column_texts):
        edges.insert(0, edges[0] - _CHARACTER_WIDTH * (max(map(len, column)) + 1.5))

    def draw_cells(texts: Sequence[str], **style: object) -> None:
        for text, right_edge in zip(texts, edges[1:], strict=True):
            page.draw_text(text, right_edge, page.y, ha="right", **style)

    draw_cells(table.columns, color=_MUTED)
    page.y += _get_text_height("")
    plot_y, heading, footnotes, offsets = page.y - 0.05, "", table.footnotes, []
    for line in table.lines:
        if line.heading != heading:
            page.write_paragraph(heading := line.heading, _MARGIN, _WIDTH - 1.5, style="italic")
        offsets.append(page.y + 0.065 - plot_y)
        draw_cells(line.cells)
        page.write_paragraph(line.format_label(footnotes), _MARGIN + 0.1, _LABEL_WIDTH)
    if table.scale:
        height, axis = page.y - plot_y, table.axis
        axes = page.add_axes(_PLOT_LEFT, plot_y, max(edges[0] - _PLOT_LEFT - 0.2, 0.5), height)
        axes.spines["left"].set_visible(False)
        for x in table.guides:
            axes.axvline(x, color=_MUTED, linewidth=0.8, linestyle="-" if x in (0, 1) else "--")
        for line, offset in zip(table.lines, offsets, strict=True):
            _draw_marks(axes, line, offset)
        _set_ticks(axes.xaxis, axis, table.scale)
        padding = (axis.high - axis.low) / 40
        axes.set(xlim=(axis.low - padding, axis.high + padding), ylim=(height, 0), yticks=[])
        page.y += 0.25
    notes = (f"[{number}] {note}" for note, number in footnotes.items())
    page.write_captions(*notes, table.legend, table.caption)


def _draw_marks(axes: Axes, line: Line, y: float) -> None:
    for bar in line.bars:
        axes.barh(y, bar.end - bar.start, 0.15, bar.start, color=_DARK if bar.solid else _LIGHT)
    if line.low is not None and line.high is not None:
        axes.plot([line.low, line.high], [y, y], color=_ACCENT, linewidth=1.6)
    if line.estimate is not None:
        fill = "white" if line.hollow else _ACCENT
        axes.plot(line.estimate, y, "o", color=_ACCENT, markerfacecolor=fill, markersize=5)


def _draw_heatmap(page: _FigurePage, heatmap: Heatmap) -> None:
    width = min((_WIDTH - _MARGIN - _PLOT_LEFT) / len(heatmap.columns), 1.6)
    headers = [_wrap_text(column, width) for column in heatmap.columns]
    for x, header in enumerate(headers):
        page.draw_text(header, _PLOT_LEFT + width * (x + 0.5), page.y, ha="center", color=_MUTED)
    page.y += max(map(_get_text_height, headers))
    labels = [_wrap_text(label, _LABEL_WIDTH) for label, _ in heatmap.rows]
    height = max(0.42, *map(_get_text_height, labels))
    axes = page.add_axes(_PLOT_LEFT, page.y, width * len(headers), height * len(labels))
    for y, (label, (_, cells)) in enumerate(zip(labels, heatmap.rows, strict=True)):
        page.draw_text(label, _MARGIN + 0.1, page.y + (height - _get_text_height(label)) / 2 + 0.05)
        for x, cell in enumerate(cells):
            axes.bar(x, 0.94, 0.98, y - 0.47, color=cell.colour)
            axes.text(x, y, f"{cell.text}\n{cell.count_text}", ha="center", va="center", size=8)
        page.y += height
    axes.set(xlim=(-0.5, len(headers) - 0.5), ylim=(len(labels) - 0.5, -0.5))
    axes.set_axis_off()


def _draw_chart(page: _FigurePage, chart: Chart) -> None:
    width = (_WIDTH - 2 * _MARGIN) / _PANELS_PER_ROW
    for start in range(0, len(chart.panels), _PANELS_PER_ROW):
        panels = chart.panels[start : start + _PANELS_PER_ROW]
        titles = [_wrap_text(panel.title, width - 0.3) for panel in panels]
        y = page.y + max(map(_get_text_height, titles))
        for index, (panel, title) in enumerate(zip(panels, titles, strict=True)):
            x = _MARGIN + index * width
            page.draw_text(title, x, page.y)
            _draw_panel(page.add_axes(x + 0.7, y, width - 0.95, _PANEL_HEIGHT), panel)
        page.y = y + _PANEL_HEIGHT + 0.6
    page.write_captions(chart.caption)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    legend = {}
    for series in panel.series:
        line_format = {"solid": "-", "dashed": "--"}.get(series.style, ".")
        colour = _MUTED if series.style == "dashed" else _ACCENT
        [artist] = axes.plot(series.x, series.y, line_format, color=colour, linewidth=1.3)
        if series.tag:
            artist.set(marker="o", markerfacecolor="white" if series.style == "rings" else colour)
            tag, point = escape_controls(series.tag), (series.x[0], series.y[0])
            axes.annotate(tag, point, (0, 5), textcoords="offset points", ha="center", size=7)
        if series.low:
            axes.fill_between(series.x, series.low, series.high, color=_LIGHT)
        if series.label:
            legend[artist] = _wrap_text(series.label, 1.8)
    if legend:
        axes.legend(legend.keys(), legend.values(), fontsize=7, frameon=False)
    _set_ticks(axes.xaxis, panel.x_axis, panel.x_scale)
    _set_ticks(axes.yaxis, panel.y_axis, panel.y_scale)
    axes.set_xlabel(panel.x_label, size=8)
    axes.set_ylabel(panel.y_label, size=8)
