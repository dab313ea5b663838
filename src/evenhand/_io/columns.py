"""Raw columns: a polars or pandas column as numbers, dates or text, before any text is parsed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evenhand._arrays import Bools, Floats, Ints
from evenhand._io.text import MISSING_NUMBER_KEYS, format_label, to_key

if TYPE_CHECKING:
    import pandas as pd

Series: TypeAlias = "pl.Series | pd.Series"

# Distinct integers from here on can be equal as floats. They are identifiers, not quantities.
_MAX_EXACT_INTEGER = 2**53
_SECONDS_PER_DAY = 86_400
_HEAD_ROWS, _MAX_COMPARED_LABELS = 256, 5
# Exports write ="007" or '007 so that a spreadsheet does not convert the value.
_ESCAPE_PREFIXES, _ESCAPED_VALUE = ("=", "'"), r"""^(?:="(.*)"|['=]([-+]?\d[\d.,/-]*))$"""


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """`codes` has each row's index into `labels`, or -1 if the value is missing."""

    labels: list[str]
    codes: Ints

    def to_series(self) -> pl.Series:
        """Return each row's label, or null."""
        return pl.Series([*self.labels, None], dtype=pl.String).gather(self.codes)

    def select_rows(self, rows: Bools | slice) -> CategoricalColumn:
        """Return the selected `rows`, with the same labels."""
        return CategoricalColumn(self.labels, self.codes[rows])

    def map_to_rows(self, values: Iterable[float], missing: float) -> NDArray[Any]:
        """Map `values`, one per label, to one per row. Rows with no label get `missing`."""
        return np.array([*values, missing]).take(self.codes)


@dataclass(frozen=True, eq=False)
class TextColumn:
    """Text, with `values` as strings or already factorized.

    `is_categorical` says that the input's type rules out numbers and dates.
    """

    values: pl.Series | CategoricalColumn
    is_categorical: bool = False

    @cached_property
    def factorized(self) -> CategoricalColumn:
        """The column factorized, with labels in order of appearance."""
        if isinstance(self.values, CategoricalColumn):
            return self.values
        if len(self._head_values) <= _MAX_COMPARED_LABELS and (
            factorized := _factorize_by_comparison(self.values, self._head_values)
        ):
            return factorized
        labels = self.values.unique(maintain_order=True).drop_nulls()
        codes = self.values.cast(pl.Enum(labels)).to_physical()
        if codes.has_nulls():
            codes = codes.cast(pl.Int32).fill_null(-1)
        return CategoricalColumn(labels.to_list(), codes.to_numpy().astype(np.intp))

    @cached_property
    def is_low_cardinality(self) -> bool:
        """Whether to parse distinct values only. Mostly distinct ones parse faster as they are."""
        return len(self._head_values) <= _HEAD_ROWS / 2

    @cached_property
    def _head_values(self) -> list[str | None]:
        """The distinct values in the first `_HEAD_ROWS` rows. Empty if already factorized."""
        head = self.values.head(_HEAD_ROWS).to_list() if isinstance(self.values, pl.Series) else []
        return list(dict.fromkeys(head))

    @cached_property
    def strings(self) -> pl.Series:
        """The strings to parse: one per label if `is_low_cardinality`, otherwise one per row."""
        if isinstance(self.values, CategoricalColumn) or self.is_low_cardinality:
            return pl.Series(self.factorized.labels, dtype=pl.String)
        return self.values

    @cached_property
    def plain_numbers(self) -> pl.Series:
        """`strings` cast to float, with null for those that are not unformatted numbers."""
        return self.strings.cast(pl.Float64, strict=False)

    def map_to_rows(self, values: NDArray[Any], missing: float) -> NDArray[Any]:
        """Map `values`, one per item of `strings`, to one per row, with `missing` for no label."""
        return (
            np.append(values, missing).take(self.factorized.codes)
            if self.is_low_cardinality
            else values
        )


@dataclass(frozen=True, eq=False)
class DateColumn:
    """Dates, as `days` since 1970."""

    days: Floats


class NestedColumn:
    """Lists, records or bytes, which no analysis can use."""


RawColumn = Floats | DateColumn | TextColumn | NestedColumn


class CellError(Exception):
    """An invalid value at index `row` of a partition, which turns it into an `InputError`."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def validate_rows(faults: Mapping[str, Bools], rows: Bools | bool = True) -> None:
    """Raise `CellError` for the first invalid row within the mask `rows`.

    `faults` maps each error message to the mask of the rows that it applies to.
    """
    for message, is_invalid in faults.items():
        if (is_invalid & rows).any():
            raise CellError(int((is_invalid & rows).argmax()), message)


def are_columns_equal(first: RawColumn, second: RawColumn) -> bool:
    """Return whether two columns have one type and equal values. Missing values are equal."""
    if isinstance(first, TextColumn) and isinstance(second, TextColumn):
        return first.factorized.to_series().equals(second.factorized.to_series())
    if isinstance(first, DateColumn) and isinstance(second, DateColumn):
        first, second = first.days, second.days
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    return False


def is_blank(column: RawColumn) -> bool:
    """Return whether `column` is text with only missing values, so that its type is unknown."""
    if not isinstance(column, TextColumn) or not column.is_low_cardinality:
        return False
    return all(to_key(label) in MISSING_NUMBER_KEYS for label in column.factorized.labels)


def factorize_numbers(numbers: Floats) -> CategoricalColumn:
    """Return `numbers` as categories in ascending order. NaN is missing."""
    distinct = np.unique(numbers)
    distinct = distinct[~np.isnan(distinct)]
    labels = [format_label(number) for number in distinct.tolist()]
    if labels and distinct[0] >= 0 and distinct[-1] < len(numbers) and not (distinct % 1).any():
        # Small integers index a lookup table, which is several times faster than a search.
        lookup = np.full(int(distinct[-1]) + 2, -1)
        lookup[distinct.astype(np.intp)] = np.arange(len(labels))
        return CategoricalColumn(labels, lookup[np.fmin(numbers, len(lookup) - 1).astype(np.intp)])
    codes = np.searchsorted(distinct, numbers)
    codes[codes == len(distinct)] = -1
    return CategoricalColumn(labels, codes)


def _factorize_by_comparison(
    strings: pl.Series, expected: list[str | None]
) -> CategoricalColumn | None:
    """Factorize `strings`, or return None if any is not in `expected`.

    For a few labels, comparing is several times faster than hashing.
    """
    labels = [label for label in expected if label is not None]
    codes = np.full(len(strings), -1, np.int8)
    for increment, label in enumerate(labels, 1):
        codes += strings.eq_missing(label).to_numpy() * np.int8(increment)
    is_complete = np.count_nonzero(codes < 0) == strings.null_count()
    return CategoricalColumn(labels, codes.astype(np.intp)) if is_complete else None


def all_start_with_letter(strings: pl.Series) -> bool:
    """Return whether no string sorts before "A", as digits, signs and escape prefixes do."""
    return not (strings < "A").any()


def strip_escapes(strings: pl.Series) -> pl.Series:
    """Return `strings` without the spreadsheet escapes of ="007" and '007."""
    may_be_escaped = not all_start_with_letter(strings)
    if may_be_escaped and any(strings.str.starts_with(prefix).any() for prefix in _ESCAPE_PREFIXES):
        return strings.str.replace(_ESCAPED_VALUE, "${1}${2}")
    return strings


def to_raw_column(series: Series) -> RawColumn:
    """Convert a polars or pandas `series`. Durations become numbers of days."""
    if isinstance(series, pl.Series):
        # Polars interprets some names, such as "*", as patterns.
        return _from_polars(series.alias("values"))
    return _from_pandas(series)


def _from_polars(series: pl.Series) -> RawColumn:
    dtype = series.dtype
    if isinstance(dtype, pl.BaseExtension):
        return _from_extension(series.ext.storage(), dtype)
    if dtype.is_numeric():
        numbers = series.cast(pl.Float64).to_numpy()
        is_exact = dtype.is_float() or not _loses_precision(numbers)
        return numbers if is_exact else TextColumn(series.cast(pl.String), is_categorical=True)
    if dtype == pl.Boolean:
        codes = series.cast(pl.Int64).fill_null(-1).to_numpy()
        return TextColumn(CategoricalColumn(["False", "True"], codes), is_categorical=True)
    if dtype in (pl.Date, pl.Datetime):
        return DateColumn(series.dt.date().cast(pl.Float64).to_numpy())
    if dtype == pl.Duration:
        return (series.dt.total_seconds() / _SECONDS_PER_DAY).to_numpy()
    if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
        return NestedColumn()
    strings = series if dtype == pl.String else series.cast(pl.String)
    return TextColumn(strip_escapes(strings), is_categorical=dtype in (pl.Categorical, pl.Enum))


def _from_extension(storage: pl.Series, dtype: pl.BaseExtension) -> RawColumn:
    """Convert an Arrow extension type, such as pandas' periods and intervals in Parquet."""
    if dtype.ext_name() == "pandas.interval":
        left, right = (storage.struct[side].cast(pl.String) for side in ("left", "right"))
        return TextColumn(left + " to " + right, is_categorical=True)
    if dtype.ext_name() == "pandas.period":
        frequency = json.loads(dtype.ext_metadata() or "{}").get("freq", "")
        if months := {"M": 1, "Q": 3, "Y": 12, "A": 12}.get(frequency[:1]):
            days = (storage.fill_null(0).to_numpy() * months).astype("M8[M]").astype("M8[D]")
            return DateColumn(np.where(storage.is_null().to_numpy(), np.nan, days.astype(float)))
    return _from_polars(storage)


def _from_pandas(series: pd.Series) -> RawColumn:
    """Convert through NumPy, since polars needs pyarrow for most pandas types."""
    kind = series.dtype.kind
    if kind in "iuf":
        numbers: Floats = series.to_numpy(dtype=float, na_value=np.nan)
        if kind == "f" or not _loses_precision(numbers):
            return numbers
    if kind == "m":
        seconds: Floats = series.dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
        return seconds / _SECONDS_PER_DAY
    if series.dtype.name.startswith("period"):
        series = series.dt.to_timestamp()
    if series.dtype.name.startswith("datetime64"):
        dates = series.dt.tz_localize(None).to_numpy().astype("datetime64[D]")
        return DateColumn(np.where(np.isnat(dates), np.nan, dates.astype(float)))
    try:
        codes, distinct = series.array.factorize()
    except (TypeError, NotImplementedError):
        return NestedColumn()
    # Python objects, such as dates and decimals, become the text that a CSV file would hold.
    labels = [
        re.sub(_ESCAPED_VALUE, r"\1\2", label) if label.startswith(_ESCAPE_PREFIXES) else label
        for label in map(format_label, distinct.tolist())
    ]
    return TextColumn(
        CategoricalColumn(labels, codes), is_categorical=series.dtype.name == "category"
    )


def _loses_precision(integers: Floats) -> bool:
    return bool((np.abs(integers) >= _MAX_EXACT_INTEGER).any())
