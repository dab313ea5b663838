"""Readers, which parse a raw column to numbers or categories, and the inference of a reader.

A reader is inferred from one partition and then applied to all. Saved rules store readers, so their
fields are part of that file format. `describe` returns the text that a result records.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl

from evenhand._arrays import Bools, Floats
from evenhand._errors import Answer, InputError, Question
from evenhand._io import limits
from evenhand._io.columns import (
    CategoricalColumn,
    CellError,
    DateColumn,
    NestedColumn,
    RawColumn,
    TextColumn,
    factorize_numbers,
    validate_rows,
)
from evenhand._io.text import (
    BLANK_LABEL,
    DATE_PATTERN,
    MISSING_LABEL_KEYS,
    MISSING_NUMBER_KEYS,
    extract_symbols,
    extract_units,
    format_label,
    may_be_quantity,
    normalize_label,
    parse_booleans,
    parse_dates,
    parse_durations,
    parse_numbers,
    strip_unit,
    to_key,
)
from evenhand._phrasing import quote_value
from evenhand._vocabulary import is_not_stated

ParsedColumn = Floats | CategoricalColumn

_NESTED = "it holds lists, records or bytes. Give a column with one number or word in each cell."
# 1980 to 2050. Smaller numbers may be the days since 1960 or 1970 that SAS, Stata and R count.
_EXCEL_SERIALS, _EXCEL_SERIAL_OF_1970 = range(29_221, 55_154), 25_569
_IDENTIFIER = r"^\s*(?:0\d+|\d{16,}(?:\.0+)?)\s*$"
_SECTION_NUMBER = r"^\s*\d+(?:\.(?:[1-9]|[12]\d|30))?\s*$"
_THOUSANDS_POINT = r"\.\d{3}(?:\D|$)"
# Up to this many distinct numbers, mixed with words, are categories such as 1, 2 and "3+".
_MAX_NUMERIC_CATEGORIES = 20
_MAX_OTHER_UNITS = 3
_SAMPLE_SIZE = 2_000
_DATE_ORDER_MEANINGS = {"dmy": "the day comes first", "mdy": "the month comes first"}
_DECIMAL_MEANINGS = {".": "the decimal mark is a point", ",": "it is a comma"}


@dataclass(frozen=True)
class NumberReader:
    """Reads numbers.

    Attributes:
        notation: the decimal mark.
        missing_keys: keys of the values that the user declared missing.
        unit: a unit that may follow a number.
        undisclosed_is_missing: whether "prefer not to say" is missing, as in a sensitive column.
    """

    notation: str
    missing_keys: frozenset[str]
    unit: str = ""
    undisclosed_is_missing: bool = False

    type_name: ClassVar[str] = "number"

    def describe(self) -> str:
        return "numbers with a decimal comma" if self.notation == "," else "numbers"

    def read(self, column: RawColumn) -> Floats:
        """Return each row's value, or NaN if it is missing. Raise `CellError` if it is invalid."""
        if isinstance(column, NestedColumn):
            raise CellError(0, _NESTED)
        if isinstance(column, TextColumn):
            numbers = self._read_text(column)
        else:
            numbers = column.days if isinstance(column, DateColumn) else column
        for key in self.missing_keys:
            with suppress(ValueError):
                numbers = np.where(numbers == float(key), np.nan, numbers)
        if (is_too_large := np.abs(numbers) > limits.MAX_MAGNITUDE).any():
            row = int(is_too_large.argmax())
            size = "infinite" if np.isinf(numbers[row]) else f"beyond ±{limits.MAX_MAGNITUDE:g}"
            raise CellError(
                row,
                f"the value is {size}. Correct it, change the column's unit, or give it as"
                " missing= to leave it blank.",
            )
        return numbers

    def parse(self, strings: pl.Series) -> tuple[Floats, Bools]:
        """Return the values of `strings`, and the mask of those neither valid nor missing."""
        values = self._parse_values(strings)
        is_invalid = np.isnan(values)
        if is_invalid.sum() == strings.null_count():
            return values, np.zeros_like(is_invalid)
        unparsed = strings.gather(np.flatnonzero(is_invalid))
        keys, distinct = MISSING_NUMBER_KEYS | self.missing_keys, unparsed.unique().drop_nulls()
        missing = [
            s for s in distinct.to_list() if _is_missing_label(s, keys, self.undisclosed_is_missing)
        ]
        is_invalid[is_invalid] = ~unparsed.is_in(missing).fill_null(True).to_numpy()
        return values, is_invalid

    def _parse_values(self, strings: pl.Series) -> Floats:
        return parse_numbers(
            strip_unit(strings, self.unit) if self.unit else strings, self.notation
        )

    def _read_text(self, column: TextColumn) -> Floats:
        if (
            self.notation == "."
            and column.plain_numbers.null_count() == column.strings.null_count()
        ):
            return column.map_to_rows(column.plain_numbers.to_numpy(), np.nan)
        values, is_invalid = self.parse(column.strings)
        _validate_strings(
            column,
            is_invalid,
            f"is not a {self.type_name}. Correct it, give it as missing= if it means no value, or"
            " name the column in categorical= if it holds categories.",
        )
        # With "12%", a plain 12 may be 12% or 1,200%. With "$12", it is clearly dollars.
        symbols, is_nonzero = extract_symbols(column.strings), np.nan_to_num(values) != 0
        if symbol := next(iter(symbols.filter(is_nonzero).drop_nulls().head(1)), None):
            _validate_strings(
                column,
                (symbols != symbol).fill_null(symbol == "%").to_numpy() & is_nonzero,
                f"is not in {symbol}, as other values are. Write the whole column in one unit, or"
                " name it in categorical=.",
            )
        return column.map_to_rows(values, np.nan)


@dataclass(frozen=True)
class DateReader(NumberReader):
    """Reads dates as days since 1970. `notation` is "dmy" or "mdy"."""

    type_name: ClassVar[str] = "date"

    def describe(self) -> str:
        return "dates, as days"

    def _parse_values(self, strings: pl.Series) -> Floats:
        return parse_dates(strings, self.notation)


@dataclass(frozen=True)
class DurationReader(NumberReader):
    """Reads durations in a unit of `days_per_unit` days, which a plain number is taken to be in."""

    days_per_unit: float = 1.0

    type_name: ClassVar[str] = "length of time"

    def describe(self) -> str:
        return "lengths of time"

    def _parse_values(self, strings: pl.Series) -> Floats:
        durations = np.round(parse_durations(strings, self.notation)[0] / self.days_per_unit, 10)
        return np.where(np.isnan(durations), parse_numbers(strings, self.notation), durations)


@dataclass(frozen=True)
class LabelReader:
    """Reads categories. `missing_keys` has the keys of all labels that mean missing."""

    missing_keys: frozenset[str]
    remark: str = ""
    undisclosed_is_missing: bool = False

    def describe(self) -> str:
        return f"categories ({self.remark})" if self.remark else "categories"

    def read(self, column: RawColumn) -> CategoricalColumn:
        if isinstance(column, NestedColumn):
            raise CellError(0, _NESTED)
        if isinstance(column, TextColumn):
            categories = column.factorized
        elif isinstance(column, DateColumn):
            categories = _factorize_dates(column.days)
        else:
            categories = factorize_numbers(column)
        labels, codes = list(map(normalize_label, categories.labels)), categories.codes
        if not self.undisclosed_is_missing and self.missing_keys.isdisjoint(map(to_key, labels)):
            return CategoricalColumn(labels, codes)
        new_codes = [
            -1 if _is_missing_label(label, self.missing_keys, self.undisclosed_is_missing) else code
            for code, label in enumerate(labels)
        ]
        codes = categories.map_to_rows(new_codes, -1) if -1 in new_codes else codes
        return CategoricalColumn(labels, codes)


@dataclass(frozen=True)
class NumericLabelReader:
    """Reads numbers that identify groups or classes."""

    number_reader: NumberReader

    def describe(self) -> str:
        return "categories, from numbers"

    def read(self, column: RawColumn) -> CategoricalColumn:
        return factorize_numbers(self.number_reader.read(column))


@dataclass(frozen=True)
class BinReader:
    """Reads numbers into bins with the edges `cuts`. A bin includes its lower edge."""

    number_reader: NumberReader
    cuts: tuple[float, ...]

    @property
    def labels(self) -> list[str]:
        edges = [format_label(cut) for cut in self.cuts]
        inner_labels = [f"{low} to under {high}" for low, high in pairwise(edges)]
        return [f"under {edges[0]}", *inner_labels, f"{edges[-1]} and over"]

    def describe(self) -> str:
        return f"{self.number_reader.describe()}, cut at {', '.join(map(format_label, self.cuts))}"

    def read(self, column: RawColumn) -> CategoricalColumn:
        numbers = self.number_reader.read(column)
        codes = np.searchsorted(self.cuts, numbers, side="right")
        return CategoricalColumn(self.labels, np.where(np.isnan(numbers), -1, codes))


@dataclass(frozen=True)
class NumericDateReader:
    """Reads dates written as Excel's serial numbers or, if `is_compact`, as in 20240131."""

    number_reader: NumberReader
    is_compact: bool

    def describe(self) -> str:
        return "dates as YYYYMMDD" if self.is_compact else "Excel's serial dates"

    def to_days(self, numbers: Floats) -> Floats:
        """Return `numbers` as days since 1970, with NaN for those that are no such date."""
        if self.is_compact:
            digits = pl.Series(numbers).cast(pl.Int64, strict=False).cast(pl.String)
            return parse_dates(digits.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3"), "dmy")
        is_serial = (numbers >= _EXCEL_SERIALS.start) & (numbers < _EXCEL_SERIALS.stop)
        return np.where(is_serial, numbers - _EXCEL_SERIAL_OF_1970, np.nan)

    def read(self, column: RawColumn) -> Floats:
        distinct, inverse = np.unique(self.number_reader.read(column), return_inverse=True)
        days = self.to_days(distinct)
        message = f"the value is not one of {self.describe()}, as the others are. Correct it."
        validate_rows({message: (np.isnan(days) & ~np.isnan(distinct))[inverse]})
        return days[inverse]


@dataclass(frozen=True)
class PeriodReader:
    """Reads dates as categories by `period`, which is "day", "month", "quarter" or "year"."""

    date_reader: DateReader | NumericDateReader
    period: str

    def describe(self) -> str:
        return f"{self.date_reader.describe().removesuffix(', as days')}, by {self.period}"

    def read(self, column: RawColumn) -> CategoricalColumn:
        dates = _factorize_dates(np.floor(self.date_reader.read(column)))
        labels = list(map(self._format_period, dates.labels))
        code_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        codes = dates.map_to_rows((code_by_label[label] for label in labels), -1)
        return CategoricalColumn(list(code_by_label), codes)

    def _format_period(self, iso_date: str) -> str:
        if self.period == "quarter":
            return f"{iso_date[:-6]}-Q{(int(iso_date[-5:-3]) + 2) // 3}"
        return {"day": iso_date, "month": iso_date[:-3], "year": iso_date[:-6]}[self.period]


@dataclass(frozen=True)
class BlankAsNegativeReader:
    """Reads categories, and gives missing values the last category, `BLANK_LABEL`."""

    label_reader: LabelReader | NumericLabelReader

    def describe(self) -> str:
        return "categories, with a blank as negative"

    def read(self, column: RawColumn) -> CategoricalColumn:
        categories = self.label_reader.read(column)
        labels = [*categories.labels, BLANK_LABEL]
        return CategoricalColumn(labels, categories.codes % len(labels))


@dataclass(frozen=True)
class ReversedScoreReader:
    """Reads a score whose low values mean positive, as `offset` minus the score."""

    number_reader: NumberReader
    offset: float

    def describe(self) -> str:
        return f"{self.number_reader.describe()}, of which lower means positive"

    def read(self, column: RawColumn) -> Floats:
        return self.offset - self.number_reader.read(column)


Reader = (
    NumberReader
    | LabelReader
    | NumericLabelReader
    | BinReader
    | PeriodReader
    | BlankAsNegativeReader
    | ReversedScoreReader
)


def is_missing(column: ParsedColumn) -> Bools:
    """Return the mask of the missing values in `column`."""
    return column.codes < 0 if isinstance(column, CategoricalColumn) else np.isnan(column)


def _is_missing_label(label: str, missing_keys: frozenset[str], include_not_stated: bool) -> bool:
    return to_key(label) in missing_keys or (include_not_stated and is_not_stated(label))


def _factorize_dates(days: Floats) -> CategoricalColumn:
    """Return `days` since 1970 as categories with ISO 8601 labels."""
    categories = factorize_numbers(days)
    return replace(categories, labels=[str(np.datetime64(int(d), "D")) for d in categories.labels])


def _validate_strings(column: TextColumn, is_invalid: Bools, message: str) -> None:
    """Raise `CellError` for the first of the strings of `column` that `is_invalid` marks."""
    if is_invalid.any():
        index = int(is_invalid.argmax())
        row = int(column.map_to_rows(np.arange(len(is_invalid)) == index, False).argmax())
        raise CellError(row, f"{quote_value(column.strings[index])} {message}")


@dataclass(frozen=True)
class Conventions:
    """How a table writes its values.

    Attributes:
        missing_keys: keys of the values that the user declared missing in every column.
        decimal, date_order: the user's options, if given.
        file_decimal: the decimal mark detected in the first rows of the file, if any.
        is_semicolon_separated: if true, a comma is likely to be a decimal mark.
        missing_keys_by_column: further missing values, by column name.
    """

    missing_keys: frozenset[str]
    decimal: str | None
    date_order: str | None
    file_decimal: str | None
    is_semicolon_separated: bool
    missing_keys_by_column: Mapping[str, frozenset[str]] = field(default_factory=dict)

    def for_column(self, name: str) -> Conventions:
        """Return the conventions with the missing values of column `name` added."""
        if name not in self.missing_keys_by_column:
            return self
        return replace(self, missing_keys=self.missing_keys | self.missing_keys_by_column[name])

    def infer_number_reader(self, column: RawColumn, name: str) -> NumberReader:
        """Return the reader for a `column` that must hold numbers."""
        if not isinstance(column, TextColumn):
            return NumberReader(".", self.missing_keys)
        return _resolve_ambiguity(
            _try_number_readers(column.strings, self), column.strings, name, self
        )

    def build_label_reader(self, remark: str = "") -> LabelReader:
        """Return the reader for a column that must hold categories."""
        return LabelReader(MISSING_LABEL_KEYS | self.missing_keys, remark)


class _Candidate(NamedTuple):
    """A reader, and the result of its `parse` on the strings of a column."""

    reader: NumberReader
    values: Floats
    is_invalid: Bools


def infer_reader(
    column: RawColumn, name: str, conventions: Conventions, *, strict: bool
) -> NumberReader | LabelReader:
    """Return the reader of numbers, dates or categories that suits `column`.

    With `strict`, as for an outcome, a column of mostly numbers is numeric, so that any word in it
    is an error.

    Raises:
        InputError: with a question about column `name`, if its dates or numbers are ambiguous.
    """
    if isinstance(column, DateColumn):
        return DateReader("dmy", conventions.missing_keys)
    if not isinstance(column, TextColumn):
        return NumberReader(".", conventions.missing_keys)
    if column.is_categorical or (
        column.is_low_cardinality and not any(map(may_be_quantity, column.factorized.labels))
    ):
        return _infer_label_reader(column, conventions)
    strings = column.strings
    if not strict and (strings.str.contains(_IDENTIFIER).any() or _are_section_numbers(strings)):
        return conventions.build_label_reader("codes, kept as written")
    sample = strings.drop_nulls().head(_SAMPLE_SIZE)
    if sample.str.contains(DATE_PATTERN).sum() > len(sample) / 2:
        orders = [conventions.date_order] if conventions.date_order else ["dmy", "mdy"]
        candidates = _try_readers(
            [DateReader(o, conventions.missing_keys) for o in orders], strings
        )
        if _is_quantitative(column, candidates[0], strict):
            return _resolve_ambiguity(candidates, strings, name, conventions)
    candidates = _try_number_readers(strings, conventions)
    if _is_quantitative(column, candidates[0], strict):
        return _resolve_ambiguity(candidates, strings, name, conventions)
    if _is_mostly_valid(column, candidates[0]):
        return conventions.build_label_reader("numbers mixed with words")
    return _infer_label_reader(column, conventions)


def _are_section_numbers(strings: pl.Series) -> bool:
    """Return whether `strings` are like 1.1, 1.2, ... 1.10. No program writes a quantity so."""
    if not strings.str.contains(r"\.[123]0\s*$").any():
        return False
    numbered = strings.filter(strings.str.contains(r"\d"))
    has_one_decimal = numbered.str.contains(r"\.\d\s*$").any()
    return bool(has_one_decimal and numbered.str.contains(_SECTION_NUMBER).all())


def _infer_label_reader(column: TextColumn, conventions: Conventions) -> LabelReader:
    """Return a reader for which "NA" and the like are missing if the rest are yes and no."""
    labels = column.factorized.labels
    if len(labels) <= _MAX_NUMERIC_CATEGORIES:
        booleans = parse_booleans([s for s in labels if to_key(s) not in MISSING_NUMBER_KEYS])
        if booleans and len(set(booleans.values())) == 2:
            return LabelReader(MISSING_NUMBER_KEYS | conventions.missing_keys)
    return conventions.build_label_reader()


def _try_readers(readers: list[NumberReader], strings: pl.Series) -> list[_Candidate]:
    """Return the candidates among `readers` for which the fewest `strings` are invalid."""
    candidates = [_Candidate(reader, *reader.parse(strings)) for reader in readers]
    min_invalid = min(candidate.is_invalid.sum() for candidate in candidates)
    return [candidate for candidate in candidates if candidate.is_invalid.sum() == min_invalid]


def _try_number_readers(strings: pl.Series, conventions: Conventions) -> list[_Candidate]:
    """Return the best candidates over the possible decimal marks, with or without a unit."""
    marks = conventions.decimal or (".," if _may_have_decimal_comma(strings) else ".")
    unitless = _try_readers(
        [NumberReader(mark, conventions.missing_keys) for mark in marks], strings
    )
    invalid = strings.filter(unitless[0].is_invalid)
    if not len(invalid):
        return unitless
    readers = _build_unit_readers(invalid.head(_SAMPLE_SIZE), marks, conventions.missing_keys)
    with_unit = _try_readers(readers, strings) if readers else unitless
    return with_unit if with_unit[0].is_invalid.sum() < len(invalid) else unitless


def _may_have_decimal_comma(strings: pl.Series) -> bool:
    """Return whether `strings` have a comma, or points that mostly may separate thousands."""
    if strings.str.contains(",", literal=True).any():
        return True
    point_count = strings.str.contains(".", literal=True).sum()
    return bool(point_count) and strings.str.contains(_THOUSANDS_POINT).sum() > point_count / 2


def _build_unit_readers(
    strings: pl.Series, marks: str, missing_keys: frozenset[str]
) -> list[NumberReader]:
    """Return a reader per decimal mark in `marks` for the commonest unit of `strings`, if any."""
    unit_days = parse_durations(strings, marks[0])[1]
    are_grades = strings.str.contains(r"^\d+[A-Z]$").all() and len(set(unit_days)) > 1  # 2D, 3S
    if np.count_nonzero(unit_days) > len(strings) / 2 and not are_grades:
        distinct, counts = np.unique(unit_days[unit_days > 0], return_counts=True)
        days = float(distinct[counts == counts.max()][-1])
        return [DurationReader(mark, missing_keys, days_per_unit=days) for mark in marks]
    units = extract_units(strings).drop_nulls()
    # The suffixes of "1 Poor" and "2 Fair" are as distinct as the numbers, so they are no units.
    if len(units) > len(strings) / 2 and units.n_unique() <= len(units) / 2:
        return [NumberReader(mark, missing_keys, units.mode().sort()[0]) for mark in marks]
    return []


def _is_mostly_valid(column: TextColumn, candidate: _Candidate) -> bool:
    valid_count = column.map_to_rows(~np.isnan(candidate.values), False).sum()
    return bool(valid_count > column.map_to_rows(candidate.is_invalid, False).sum())


def _is_quantitative(column: TextColumn, candidate: _Candidate, strict: bool) -> bool:
    """Return whether `column` holds quantities, so that any invalid string in it is an error."""
    if not candidate.is_invalid.any() or (strict and _is_mostly_valid(column, candidate)):
        return True
    distinct_count = len(np.unique(candidate.values)) - 1
    if distinct_count <= _MAX_NUMERIC_CATEGORIES:
        return False
    invalid = column.strings.filter(candidate.is_invalid)
    if candidate.reader.unit:
        # A second unit does not make a quantity categorical, however many values have it.
        units = extract_units(invalid)
        if not units.has_nulls() and units.n_unique() <= _MAX_OTHER_UNITS:
            return True
    return invalid.n_unique() <= distinct_count / 4


def _resolve_ambiguity(
    candidates: list[_Candidate], strings: pl.Series, name: str, conventions: Conventions
) -> NumberReader:
    """Return the reader of one of `candidates`, or raise a question if the choice is open."""
    first, last = candidates[0], candidates[-1]
    if first is last or np.array_equal(first.values, last.values, equal_nan=True):
        return first.reader
    example = strings[int((np.nan_to_num(first.values) != np.nan_to_num(last.values)).argmax())]
    if isinstance(first.reader, DateReader):
        option, meanings = "date_order", _DATE_ORDER_MEANINGS
        evidence = (
            f"dates such as {quote_value(example)}, where the day or the month may come first"
        )
    elif conventions.file_decimal:
        return replace(first.reader, notation=conventions.file_decimal)
    elif "." not in example and not conventions.is_semicolon_separated:
        return first.reader
    else:
        option, meanings = "decimal", _DECIMAL_MEANINGS
        evidence = (
            f"numbers such as {quote_value(example)}, where the mark may set off decimals or "
            "thousands"
        )
    answers = [Answer(meaning, {option: value}) for value, meaning in meanings.items()]
    question = Question(option, [name], f"Column {name!r} has {evidence}.", answers)
    raise InputError.from_questions(question)
