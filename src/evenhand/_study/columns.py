"""What each column of a table holds, and the role that its name and values suggest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evenhand._data.schema import classify_identifier, is_free_text, is_nearly_unique, is_row_number
from evenhand._errors import InputError
from evenhand._io.columns import (
    CategoricalColumn,
    CellError,
    RawColumn,
    TextColumn,
    factorize_numbers,
)
from evenhand._io.readers import Conventions, DateReader, infer_reader
from evenhand._io.source import Source
from evenhand._io.text import to_key
from evenhand._phrasing import format_count, list_names
from evenhand._vocabulary import (
    find_male_label,
    is_covariate_name,
    is_recognized,
    recognize_adverse,
)

ColumnType = Literal["numbers", "dates", "categories", "free text", "identifiers", "unreadable"]
# Values are shown only where there are few, and each is shared, so that a study holds nobody's own.
_MAX_SHOWN_VALUES, _MIN_SHOWN_COUNT = 6, 3
_CONCEPTS = "sensitive", "pay", "bonus", "hours", "prediction", "person"


@dataclass(frozen=True)
class ColumnProfile:
    """`values` are the commonest, where they can be shown. `concept` is what the column's name or
    values were recognised as: a section of the vocabulary, "decision", "covariate", or None."""

    name: str
    type: ColumnType
    distinct_count: int = 0
    blank_count: int = 0
    values: tuple[str, ...] = ()
    concept: str | None = None

    @property
    def can_be_feature(self) -> bool:
        return (
            self.type in ("numbers", "dates", "categories")
            and self.distinct_count + bool(self.blank_count) > 1
        )

    def describe(self) -> str:
        parts = (
            [self.type, format_count(self.distinct_count, "value")]
            if self.distinct_count
            else [self.type]
        )
        text = ", ".join(parts) + (f" such as {list_names(self.values)}" if self.values else "")
        return text + (f", {self.blank_count:,} blank" if self.blank_count else "")


def profile_columns(source: Source) -> list[ColumnProfile]:
    """Return a profile of each column, from the first part of a long table."""
    pieces = source.get_partitions(source.names)
    if not pieces:
        raise InputError("The table has column names but no rows. Check the export.")
    # An ambiguous date or number has the same type either way. The study's checks ask about it.
    conventions = Conventions(
        frozenset(), None, None, source.decimal or ".", source.is_semicolon_separated
    )
    columns = pieces[0].read_columns(source.names)
    return [
        _profile_column(name, cells, conventions, pieces[0].row_count)
        for name, cells in columns.items()
    ]


def _profile_column(
    name: str, cells: RawColumn, conventions: Conventions, row_count: int
) -> ColumnProfile:
    try:
        reader = infer_reader(cells, name, conventions, strict=False)
    except InputError:
        reader = DateReader("dmy", frozenset())
    try:
        parsed = reader.read(cells)
    except CellError:
        return ColumnProfile(name, "unreadable")
    coded = parsed if isinstance(parsed, CategoricalColumn) else factorize_numbers(parsed)
    counts = np.bincount(coded.codes + 1, minlength=len(coded.labels) + 1)
    commonest = [i for i in np.argsort(-counts[1:], kind="stable").tolist() if counts[i + 1]]
    distinct_count = len({to_key(coded.labels[index]) for index in commonest})
    column_type: ColumnType = "dates" if isinstance(reader, DateReader) else "numbers"
    if isinstance(parsed, CategoricalColumn):
        column_type = (
            "free text" if isinstance(cells, TextColumn) and is_free_text(cells) else "categories"
        )
        is_identifier = isinstance(cells, TextColumn) and is_nearly_unique(cells, row_count)
    else:
        is_identifier = column_type == "numbers" and is_row_number(name, parsed, row_count)
    if column_type != "free text" and (
        is_identifier or classify_identifier(name, cells, row_count)
    ):
        column_type = "identifiers"
    values: tuple[str, ...] = ()
    if column_type == "categories" or (
        column_type == "numbers" and distinct_count <= _MAX_SHOWN_VALUES
    ):
        shown = (i for i in commonest[:_MAX_SHOWN_VALUES] if counts[i + 1] >= _MIN_SHOWN_COUNT)
        values = tuple(coded.labels[index] for index in shown)
    concept = _recognize_concept(name, column_type, distinct_count, values)
    return ColumnProfile(name, column_type, distinct_count, int(counts[0]), values, concept)


def _recognize_concept(
    name: str, column_type: ColumnType, distinct_count: int, values: tuple[str, ...]
) -> str | None:
    if column_type == "categories" and find_male_label(values):
        return "sensitive"
    has_direction = recognize_adverse(name) is not None or any(
        recognize_adverse("", [value]) is not None for value in values
    )
    if distinct_count == 2 and has_direction and not is_recognized(name, "prediction"):
        return "decision"
    for concept in _CONCEPTS:
        is_amount = concept in ("pay", "bonus", "hours")
        if is_recognized(name, concept) and (column_type == "numbers" or not is_amount):
            return concept
    return "covariate" if is_covariate_name(name) else None
