"""Detect the rows that are not records: totals, and the footnotes under a table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from evenhand._arrays import Bools, Floats
from evenhand._data.roles import ResolvedRoles
from evenhand._io.columns import DateColumn, RawColumn, TextColumn
from evenhand._io.text import MISSING_LABEL_KEYS, parse_numbers, to_key

_TOTAL = re.compile(
    r"(?:grand |sub[- ]?)?totals?(?::| ?\((?:n ?= ?)?[\d,]+\))?|(?:sum|average|avg)(?::| of .+)?"
    r"|gesamt(?:ergebnis)?|summe"
)
_POSSIBLE_TOTAL = re.compile(
    rf"{_TOTAL.pattern}|.+ (?:sub-?)?total|(?:sub-?)?total\W.+|overall|mean|median|everyone"
    r"|all(?: (?:groups|staff|employees|applicants|people|persons|races|ages|genders))?"
    r"|both sexes"
)
_AVERAGE = re.compile(r"(?:average|avg|mean|median)\b.*")
_NOTE = re.compile(r"(?:sources?|notes?|generated|printed|exported|created|run|page)\b.*|.*:")
_PROSE = re.compile(
    r"^[*†©]|:|\d{4}|\b(?:confidential|internal|report|data|rows|records)\b|(?: \S+){7}"
)
_MAX_FOOTER_ROWS = 30
_MAX_TOTAL_ROWS = 5
_MAX_SEARCHED_LABELS = 5_000


def is_total_label(label: str) -> bool:
    return _POSSIBLE_TOTAL.fullmatch(to_key(label)) is not None


@dataclass(frozen=True, eq=False)
class TotalDetector:
    """Searches the raw `columns` of a table's last partition, which has `row_count` rows."""

    columns: Mapping[str, RawColumn]
    roles: ResolvedRoles
    row_count: int

    def mark_rows(self) -> Bools:
        """Return a mask of the totals and footnotes. It never covers every row."""
        is_total = np.zeros(self.row_count, bool)
        is_total[self._find_footer_start() :] = True
        is_short = self.row_count <= _MAX_SEARCHED_LABELS
        for name, column in self.columns.items():
            # Text that seldom repeats holds names or numbers, unless the table is short.
            if not isinstance(column, TextColumn) or not (column.is_low_cardinality or is_short):
                continue
            coded = column.factorized
            labels = coded.labels if len(coded.labels) <= _MAX_SEARCHED_LABELS else []
            if not any(matches := list(map(is_total_label, labels))):
                continue
            candidates = coded.map_to_rows(matches, False)
            if self._is_sum(candidates, is_total):
                is_total |= candidates
            elif name in self.roles.sensitive:
                is_total |= candidates & ~self._mark_possible_groups(candidates)
                is_total |= coded.map_to_rows(
                    (bool(_AVERAGE.fullmatch(to_key(x))) for x in labels), False
                )
        return ~is_total if is_total.all() else is_total

    @property
    def _amount_columns(self) -> list[str]:
        counts = self.roles.design.get("counts")
        return [counts] if counts else list(self.roles.values.values())

    def _mark_possible_groups(self, candidates: Bools) -> Bools:
        """Return which `candidates`, whose group is named as a total but is no sum, can be a real
        group: those with an integer count or, in a table of individuals, more than a few."""
        if (counts := self.roles.design.get("counts")) is None:
            return candidates & (np.count_nonzero(candidates) > _MAX_TOTAL_ROWS)
        is_count = [numbers % 1 == 0 for numbers in _list_numeric_readings(self.columns[counts])]
        return np.asarray(candidates & np.any(is_count, axis=0))

    def _find_footer_start(self) -> int:
        """Return the index of the first closing total or footnote. Blank rows may follow it."""
        start = self.row_count
        for row in range(self.row_count - 1, max(self.row_count - _MAX_FOOTER_ROWS, 0), -1):
            keys = {name: _get_cell_key(column, row) for name, column in self.columns.items()}
            if set(keys.values()) <= MISSING_LABEL_KEYS:
                continue
            if not self._is_footer_row(row, keys):
                break
            start = row
        return start

    def _is_footer_row(self, row: int, keys: Mapping[str, str]) -> bool:
        sensitive = self.roles.sensitive
        filled = {name: text for name, text in keys.items() if text not in MISSING_LABEL_KEYS}
        words = {name: text for name, text in filled.items() if any(map(str.isalpha, text))}
        has_value = any(keys[name] not in ("", *words.values()) for name in self._amount_columns)
        has_group = any(name in filled for name in sensitive)
        if "counts" in self.roles.design and has_value:
            # `mark_rows` tells a group that is named as a total from a real total.
            words = {name: word for name, word in words.items() if name not in sensitive}
        for name, word in words.items():
            if (
                _TOTAL.fullmatch(word)
                or (not has_group and _POSSIBLE_TOTAL.fullmatch(word))
                or (len(filled) == 1 and _is_prose(word, name in sensitive))
                or (len(filled) == 2 and not (has_group and has_value) and _NOTE.fullmatch(word))
            ) and _is_isolated(self.columns[name], row):
                return True
        if has_group:
            return False
        indices = np.arange(self.row_count)
        return self._is_sum(indices == row, indices > row)

    def _is_sum(self, candidates: Bools, ignored: Bools) -> bool:
        """Return whether `candidates` hold the sum of the other rows' amounts: once, or twice as
        subtotals and a grand total do."""
        candidates, others = candidates & ~ignored, ~candidates & ~ignored
        if not 0 < candidates.sum() < others.sum():
            return False
        for name in self._amount_columns:
            for numbers in _list_numeric_readings(self.columns[name]):
                totals, terms = numbers[candidates], numbers[others]
                # One row of a total exceeds each of its terms, which a chance match does not.
                if (
                    np.nansum(terms) > 0
                    and np.nanmax(totals, initial=0) > np.nanmax(terms, initial=0)
                    and min(abs(np.nansum(totals) / np.nansum(terms) - n) for n in (1, 2)) < 1e-4
                ):
                    return True
        return False


def _is_prose(word: str, is_sensitive: bool) -> bool:
    """A rare group's label, with a blank decision, is also the only value in its row."""
    return bool(_NOTE.fullmatch(word) or _PROSE.search(word)) if is_sensitive else len(word) > 3


def _get_cell_key(column: RawColumn, row: int) -> str:
    """Return the key of a cell's text: "0" for any number or date, and "" for a blank."""
    if isinstance(column, TextColumn):
        if isinstance(column.values, type(column.strings)):
            return to_key(column.values[row] or "")
        return to_key([*column.factorized.labels, ""][column.factorized.codes[row]])
    numbers = column.days if isinstance(column, DateColumn) else column
    return "0" if isinstance(numbers, np.ndarray) and not np.isnan(numbers[row]) else ""


def _is_isolated(column: RawColumn, row: int) -> bool:
    """Return whether the text at `row` occurs only in a short run of adjacent rows."""
    assert isinstance(column, TextColumn)
    codes = column.factorized.codes
    matches = np.flatnonzero(codes == codes[row])
    max_length = max(min(_MAX_TOTAL_ROWS, len(codes) / 3), 1)
    return bool(matches[-1] - matches[0] < len(matches) <= max_length)


def _list_numeric_readings(column: RawColumn) -> list[Floats]:
    """Return `column` as numbers, under each decimal mark if it is text."""
    if isinstance(column, TextColumn):
        return [column.map_to_rows(parse_numbers(column.strings, mark), np.nan) for mark in ".,"]
    return [column] if isinstance(column, np.ndarray) else []
