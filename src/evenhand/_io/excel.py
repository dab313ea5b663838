"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import io
import logging
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np
import polars as pl

from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.source import (
    Source,
    make_unique_names,
    open_frame,
    parse_header_option,
    score_header,
    translate_read_errors,
    validate_header,
)
from evenhand._io.text import detect_decimal_mark, to_key
from evenhand._options import ReadOptions
from evenhand._phrasing import list_names

if TYPE_CHECKING:
    from fastexcel import ExcelReader

# fastexcel would print a warning for each empty column, which the result reports anyway.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())

_Rows = list[tuple[str | None, ...]]
# The column, first row and last row, from 0, of each cell that is merged vertically.
_Merges = set[tuple[int, int, int]]

_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
# A formula cell's column, row, attributes and cached value.
_FORMULA_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)>\s*<f\b(?:[^>]*/>|[^>]*>[^<]*</f>)'
    rb"\s*(?:<v>([^<]*)</v>|<v ?/>)?\s*</c>"
)
# A cell that straddles two blocks lies within the overlap, since a formula has 8,192 characters.
_BLOCK_SIZE, _OVERLAP = 1 << 22, 1 << 15


def open_workbook(
    content: bytes, name: str, expected_names: Sequence[str], options: ReadOptions
) -> Source:
    """Return the source of `options.sheet`, or else of the sheet that holds `expected_names`."""
    import fastexcel

    with translate_read_errors(name, fastexcel.FastExcelError):
        workbook = fastexcel.read_excel(content)
        titles = workbook.sheet_names
        if options.sheet is not None:
            titles = [_resolve_sheet(titles, options.sheet)]
        heads = {title: _read_head(workbook, title) for title in titles}
        title = _select_sheet(heads, expected_names, name)
        merges, uncached_formulas = _scan_sheet_xml(content, title)
        head = heads[title]
        header_row = max(head, key=lambda row: score_header(row, expected_names))
        header: Sequence[str | None]
        if options.header is None:
            validate_header(header_row, expected_names, name)
            # A vertically merged heading makes a header of several rows. The lowest name counts.
            index = head.index(header_row)
            start = 1 + max((b for _, a, b in merges if a <= index <= b), default=index)
            header_columns = zip(*head[index:start], strict=True)
            header = [next(filter(None, cells[::-1]), None) for cells in header_columns]
        else:
            header, start = parse_header_option(options.header, len(header_row)), 0
        frame, indices = _read_body(workbook, title, start, merges, options.decimal)
    frame.columns = make_unique_names(header)
    column_errors = {
        column: (
            f"Column {column!r} of {name!r} has formulas whose values were never computed, as in"
            f" cell {uncached_formulas[index]}. Open the workbook in a spreadsheet program and save"
            " it, or export the values."
        )
        for column, index in zip(frame.columns, indices, strict=True)
        if index in uncached_formulas
    }
    repeats_header = [
        pl.nth(index) == cell
        for index, cell in enumerate(header_row)
        if cell and frame.dtypes[index] == pl.String
    ]
    if repeats_header and options.header is None:
        frame = frame.filter(~pl.all_horizontal(repeats_header).fill_null(False))
    frame = frame.filter(~pl.all_horizontal(pl.all().is_null()))
    notes = (f"Read the sheet {title!r}.",) if len(titles) > 1 else ()
    return replace(open_frame(frame), notes=notes, is_text=True, column_errors=column_errors)


def _resolve_sheet(titles: list[str], sheet: str | int) -> str:
    """Return the title that `sheet` gives by name, or by number from 1."""
    by_number = {str(number): title for number, title in enumerate(titles, 1)}
    match = (by_number | {to_key(title): title for title in titles}).get(to_key(str(sheet)))
    if match is None:
        raise InputError(f"There is no sheet {sheet!r}. Give one of {list_names(titles, 30)}.")
    return match


def _read_head(workbook: ExcelReader, title: str) -> _Rows:
    head = workbook.load_sheet(
        title, header_row=None, skip_rows=0, n_rows=limits.HEADER_ROWS, dtypes="string"
    )
    return pl.DataFrame(head).rows() if head.width else []


def _select_sheet(heads: dict[str, _Rows], expected_names: Sequence[str], name: str) -> str:
    """Return the title of the sheet with the best header, given each sheet's first rows."""
    scores = {
        title: max(score_header(row, expected_names) for row in head)
        for title, head in heads.items()
        if head
    }
    if not scores:
        raise InputError(f"{name!r} is empty in {list_names(heads)}. Check the export.")
    required_count = len({to_key(expected) for expected in expected_names if "," not in expected})
    complete = [title for title, (count, _) in scores.items() if count >= required_count]
    if len(complete) > 1:
        raise InputError(
            f"The sheets {list_names(complete)} all hold the named columns. Choose one with sheet=."
        )
    return max(scores, key=scores.__getitem__)


def _read_body(
    workbook: ExcelReader, title: str, start: int, merges: _Merges, decimal: str | None
) -> tuple[pl.DataFrame, list[int]]:
    """Return the rows from index `start` on, and each column's index in the sheet.

    The value of a merged cell fills all its rows.
    """
    import fastexcel

    load_sheet = partial(
        workbook.load_sheet, title, header_row=None, skip_rows=start, schema_sample_rows=None
    )
    try:
        sheet = load_sheet()
    except fastexcel.UnsupportedColumnTypeCombinationError:
        sheet = load_sheet(dtypes="string")
    columns = pl.DataFrame(sheet).get_columns()
    if any(c.dtype == pl.String and c.cast(pl.Float64, strict=False).count() for c in columns):
        # Loaded as Boolean, a numeric cell has a value and a text cell is null.
        booleans, numbers = (pl.DataFrame(load_sheet(dtypes=t)) for t in ("boolean", "float"))
        columns = list(map(partial(_format_numeric_cells, decimal), columns, booleans, numbers))
    row_indices = {info.absolute_index: np.arange(sheet.height) for info in sheet.selected_columns}
    for column_index, first, last in merges:
        if first >= start and column_index in row_indices:
            row_indices[column_index][first - start : last - start + 1] = first - start
    return pl.DataFrame(map(pl.Series.gather, columns, row_indices.values())), list(row_indices)


def _format_numeric_cells(
    decimal: str | None, column: pl.Series, booleans: pl.Series, numbers: pl.Series
) -> pl.Series:
    """Rewrite the numeric cells of a text `column` unambiguously, with the text's decimal mark.

    `booleans` and `numbers` are the same column, loaded with those types.
    """
    if column.dtype != pl.String:
        return column
    is_numeric = booleans.is_not_null() & column.cast(pl.Float64, strict=False).is_not_null()
    formatted = numbers.cast(pl.String).str.replace(r"\.0$", "").str.replace(r"(\.\d{3})$", "${1}0")
    text = column.filter(~is_numeric).drop_nulls().head(limits.HEADER_ROWS)
    if (decimal or detect_decimal_mark(text.str.replace_all(r"[^\d.,]|\.(\d{3},)", "$1"))) == ",":
        formatted = formatted.str.replace(".", ",", literal=True)
    return formatted.zip_with(is_numeric, column)


def _scan_sheet_xml(content: bytes, title: str) -> tuple[_Merges, dict[int, str]]:
    """Return what fastexcel does not report of an .xlsx sheet. Other formats give nothing.

    Returns:
        The merged cells and, by column index, the address of the first uncached formula.
    """
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return set(), {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return set(), {}
        workbook_xml = archive.read("xl/workbook.xml")
        sheets = ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet")
        sheet = next(element for element in sheets if element.get("name") == title)
        link_id = next(value for name, value in sheet.items() if name.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(link.get("Target", "") for link in links if link.get("Id") == link_id)
        ranges, formulas, overlap = set(), list[tuple[bytes, ...]](), b""
        with archive.open(target[1:] if target.startswith("/") else f"xl/{target}") as stream:
            while block := stream.read(_BLOCK_SIZE):
                block = overlap + block
                ranges.update(_MERGED_RANGE.findall(block))
                formulas += _FORMULA_CELL.findall(block) if b"<f" in block else []
                overlap = block[-_OVERLAP:]
    merges = {
        (_parse_column_letters(letters), int(first) - 1, int(last) - 1)
        for letters, first, last in ranges
        if first != last
    }
    # Some libraries store 0 for every formula, and mark the workbook as awaiting calculation.
    all_uncached = b'fullCalcOnLoad="1"' in workbook_xml and all(v == b"0" for *_, v in formulas)
    return merges, {
        _parse_column_letters(letters): (letters + row).decode()
        for letters, row, attributes, value in reversed(formulas)
        if all_uncached or (not value and b't="str"' not in attributes)
    }


def _parse_column_letters(letters: bytes) -> int:
    """Return the index of a column: 0 for b"A", and 26 for b"AA"."""
    return int(sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))) - 1
