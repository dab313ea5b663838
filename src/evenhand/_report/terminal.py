"""A result as plain text of limited length."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from typing import TypeVarTuple

from rich.cells import cell_len

from evenhand._report import outline
from evenhand._report.blocks import Finding, Table
from evenhand._report.view import View, list_base_metrics
from evenhand._report.words import escape_controls
from evenhand._results.document import ResultDocument

Arguments = TypeVarTuple("Arguments")

_DEFAULT_WIDTH = 80
_INDENT = _GUTTER = "  "
_BULLET = f"{_INDENT}* "
# The last line that findings in full, their headlines, and tables may occupy.
_FINDINGS_END, _HEADLINES_END, _TABLES_END = 55, 72, 96
_MIN_TABLE_LINES, _MAX_NOTE_LINES = 4, 20
_MIN_LABEL_WIDTH, _MAX_LABEL_LINES = 20, 2
# These come first, because the findings give the whole table's figures but only a few strata's.
_LEADING_SECTIONS = {"gate", "impact", "pooled", "funnel", "shortfall", "local_law_144"}
_LEADING_SECTIONS |= {"outcome_shares", "strata"}
_TRUNCATION_NOTICE = (
    "These are the main estimates. A report or a table has the rest (--output FILE.html or "
    "FILE.csv; in Python, save() or to_frame())."
)


def render_summary(
    result: ResultDocument, width: int = _DEFAULT_WIDTH, *, bold: bool = False
) -> str:
    """Return the header, findings and tables in `width` columns. `bold` uses ANSI codes."""
    view, page = View(result), _TextPage(width, bold)
    page.write_paragraph(view.about.get("legend", ""))
    page.write_heading(outline.get_title(view))
    facts = outline.list_header_facts(view)
    label_width = max(len(label) for label, _ in facts)
    for label, text in facts:
        page.write_paragraph(text, f"{_INDENT}{label:{label_width}}{_GUTTER}")
    sections, is_abridged = outline.list_summary_sections(view)
    is_truncated = _write_findings(page, outline.list_findings(view), is_abridged)
    page.write_remark(" ".join(outline.list_caveats(view)))
    tables = outline.list_tables(sorted(sections, key=lambda s: s.name not in _LEADING_SECTIONS))
    shown = _write_tables(page, tables)
    # The glossary gives the names that --metrics and --gate take.
    metrics = dict.fromkeys(line.metric for table in shown for line in table.lines if line.metric)
    terms = [
        f"{view.get_label(n)} ({n}): {view.get_meaning(n)}" for n in list_base_metrics(metrics)
    ]
    if terms and not page.try_write(_TABLES_END, page.write_list, "What the measures mean", terms):
        is_truncated = True
    if is_abridged or is_truncated or shown != tables:
        page.write_remark(_TRUNCATION_NOTICE)
    return page.get_text()


def render_notes(result: ResultDocument, width: int = _DEFAULT_WIDTH) -> str:
    """Return the notes that fit in `_MAX_NOTE_LINES`, and the number of the others."""
    page = _TextPage(width, bold=False)
    for index, note in enumerate(result.notes):
        if not page.try_write(_MAX_NOTE_LINES, page.write_paragraph, note, "Note: "):
            omitted_count = len(result.notes) - index
            page.write_paragraph(f"A report or the JSON has {omitted_count:,} more.", "Note: ")
            break
    return page.get_text()


def _write_findings(page: "_TextPage", findings: Sequence[Finding], is_abridged: bool) -> bool:
    """Write `findings` in full while they fit, then as headlines. Return whether any was cut."""
    headlines, is_truncated = [], False
    for index, finding in enumerate(findings):
        end = _FINDINGS_END if index else inf
        if index and finding.minor and is_abridged:
            headlines.append(finding.headline)
        elif not page.try_write(end, page.write_list, finding.headline, finding.sentences):
            headlines.append(finding.headline)
            is_truncated = True
    if headlines:
        page.write_heading("Other findings")
    for index, headline in enumerate(headlines):
        if not page.try_write(_HEADLINES_END, page.write_paragraph, f"{headline}.", _BULLET):
            page.write_paragraph(f"And {len(headlines) - index:,} more.", _BULLET)
            return True
    return is_truncated


def _write_tables(page: "_TextPage", tables: list[Table]) -> list[Table]:
    """Write `tables` while they fit, truncating the first that does not. Return those written."""
    for index, table in enumerate(tables):
        if not page.try_write(_TABLES_END, page.write_table, table):
            max_count = min(_TABLES_END - len(page.lines), len(table.lines) - 1)
            for count in range(max_count, _MIN_TABLE_LINES - 1, -1):
                truncated = _truncate_table(table, count)
                if page.try_write(_TABLES_END, page.write_table, truncated):
                    return [*tables[:index], truncated]
            return tables[:index]
    return tables


def _truncate_table(table: Table, count: int) -> Table:
    """Keep `count` lines: the first, and those with intervals furthest from the first guide."""
    guide = table.guides[0] if table.guides else 0.0

    def get_distance(index: int) -> float:
        low, high = table.lines[index].low, table.lines[index].high
        return -inf if low is None or high is None else max(low - guide, guide - high)

    indices = [*range(1, len(table.lines))]
    if not table.is_ranked:
        indices.sort(key=get_distance, reverse=True)
    lines = [table.lines[index] for index in (0, *sorted(indices[: count - 1]))]
    caption = f"{count} of {len(table.lines):,} lines are shown. {table.caption}"
    return replace(table, lines=lines, caption=caption)


class _TextPage:
    """A buffer of lines that are wrapped at `width` columns."""

    def __init__(self, width: int, bold: bool) -> None:
        self.width, self.bold = width, bold
        self.lines: list[str] = []

    def get_text(self) -> str:
        # A typographic minus would not survive every terminal, or a search for "-".
        return "\n".join(line.rstrip() for line in self.lines).strip("\n").replace("−", "-")

    def try_write(self, end: float, write: Callable[[*Arguments], None], *args: *Arguments) -> bool:
        """Call `write(*args)`, and undo it if it passes line `end`. Return whether it fitted."""
        start = len(self.lines)
        write(*args)
        if overflows := len(self.lines) > end:
            del self.lines[start:]
        return not overflows

    def write_paragraph(self, text: str, prefix: str = "") -> None:
        self.lines += self._wrap_text(text, prefix)

    def write_remark(self, text: str) -> None:
        self.lines += ["", *self._wrap_text(text)]

    def write_heading(self, text: str) -> None:
        lines = self._wrap_text(text)
        self.lines += ["", *(f"\x1b[1m{line}\x1b[0m" if self.bold else line for line in lines)]

    def write_list(self, heading: str, items: Sequence[str]) -> None:
        self.write_heading(heading)
        for item in items:
            self.write_paragraph(item, _BULLET)

    def write_table(self, table: Table) -> None:
        footnotes = table.footnotes
        labels = [escape_controls(line.format_label(footnotes)) for line in table.lines]
        widths = [max(map(len, column)) for column in table.column_texts]
        header, *cell_texts = (
            "".join(_GUTTER + cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
            for cells in [table.columns, *(line.cells for line in table.lines)]
        )
        indent = len(_INDENT) * (1 + any(line.heading for line in table.lines))
        label_width = max(min(indent + max(map(cell_len, labels)), self.width - len(header)), 0)
        self.write_heading(table.title)
        self.lines.append(" " * label_width + header)
        heading = ""
        for line, label, cell_text in zip(table.lines, labels, cell_texts, strict=True):
            if line.heading != heading:
                self.write_paragraph(heading := line.heading, _INDENT)
            self._write_line(label, _INDENT * (1 + bool(heading)), label_width, cell_text)
        for note, number in footnotes.items():
            self.write_paragraph(note, f"{_INDENT}[{number}] ")
        self.write_paragraph(table.caption, _INDENT)

    def _write_line(self, label: str, indent: str, width: int, cell_text: str) -> None:
        """Wrap a `label` that exceeds `width`, or give it its own lines. No number is cut."""
        parts = (
            [indent + label] if width < _MIN_LABEL_WIDTH else self._wrap_text(label, indent, width)
        )
        if len(parts) > _MAX_LABEL_LINES or any(cell_len(part) > width for part in parts):
            self.write_paragraph(label, indent)
            parts = []
        first, *others = parts or [""]
        self.lines.append(first + " " * (width - cell_len(first)) + cell_text)
        self.lines += [f" {part}" for part in others]

    def _wrap_text(self, text: str, prefix: str = "", width: int | None = None) -> list[str]:
        return textwrap.wrap(
            escape_controls(text),
            width or self.width,
            initial_indent=prefix,
            subsequent_indent=" " * len(prefix),
            break_on_hyphens=False,
        )
