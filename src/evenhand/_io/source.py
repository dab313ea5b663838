"""`Source` and its partitions, which every input is reduced to, and the source of a frame."""

from __future__ import annotations

import re
import sys
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
import polars as pl

from evenhand._arrays import Bools, Ints
from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.columns import CellError, RawColumn, Series, is_blank, to_raw_column
from evenhand._io.options import split_commas, to_list
from evenhand._io.text import normalize_label, suggest_closest, to_key
from evenhand._phrasing import format_count, list_names

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

Frame: TypeAlias = "pl.DataFrame | pd.DataFrame | pa.Table"
T = TypeVar("T")


class _PartitionCache:
    """A partition's raw `columns`, and an `entry` of a key and the last result computed."""

    def __init__(self) -> None:
        self.columns: dict[str, RawColumn] = {}
        self.entry: tuple[object, Any] = None, None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Pickle as None, so that the cache is not sent to a cluster with its partition."""
        return type(None), ()


@dataclass(frozen=True, eq=False)
class Partition:
    """A range of the input's rows that begins at index `start`.

    Attributes:
        row_count: the number of rows, after `row_mask`.
        load: a picklable function from column names to those columns, before `row_mask`.
        row_mask: the rows of the range that are kept, or None for all.
        cache: if not None, each column is loaded once.
    """

    start: int
    row_count: int
    load: Callable[[Sequence[str]], Sequence[Series]]
    row_mask: Bools | None = None
    cache: _PartitionCache | None = None

    @property
    def row_indices(self) -> Ints:
        """Each row's index in the input."""
        if self.row_mask is None:
            return np.arange(self.start, self.start + self.row_count)
        return self.start + np.flatnonzero(self.row_mask)

    def read_columns(self, names: Sequence[str]) -> dict[str, RawColumn]:
        """Return the raw columns `names`."""
        columns = {} if self.cache is None else self.cache.columns
        if uncached := [name for name in dict.fromkeys(names) if name not in columns]:
            for name, series in zip(uncached, self.load(uncached), strict=True):
                selected = series if self.row_mask is None else filter_rows(series, self.row_mask)
                columns[name] = to_raw_column(selected)
        return {name: columns[name] for name in names}

    def with_cache(self) -> Partition:
        """Return this partition with a cache."""
        return self if self.cache else replace(self, cache=_PartitionCache())

    def get_or_compute(self, key: object, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached by the identity of `key`. A new result evicts all else."""
        if self.cache is None:
            return compute()
        result: T
        cached_key, result = self.cache.entry
        if cached_key is not key:
            result = compute()
            self.cache.columns, self.cache.entry = {}, (key, result)
        return result

    def evict_result(self) -> None:
        """Evict the cached result."""
        if self.cache:
            self.cache.entry = None, None

    def select_rows(self, rows: Bools) -> Partition:
        """Return the partition of the mask `rows`, which has shape (row_count,)."""
        if rows.all():
            return self
        row_mask = np.ones(self.row_count, bool) if self.row_mask is None else self.row_mask.copy()
        row_mask[row_mask.copy()] = rows
        cache = self.cache and _PartitionCache()
        return replace(self, row_count=int(np.count_nonzero(rows)), row_mask=row_mask, cache=cache)

    @contextmanager
    def locate_errors(self, column: str) -> Iterator[None]:
        """Convert a `CellError` to an `InputError` that names `column` and the input's row."""
        try:
            yield
        except CellError as error:
            row = self.row_indices[error.row] + 1
            raise InputError(f"Column {column!r}, data row {row:,}: {error.problem}") from None


def read_first_nonblank(name: str, partitions: Sequence[Partition]) -> tuple[RawColumn, Partition]:
    """Return column `name` and its partition: the first with a value in it, or else the last."""
    for partition in partitions:
        column = partition.read_columns([name])[name]
        if not is_blank(column):
            break
    return column, partition


@dataclass(frozen=True, eq=False)
class Source:
    """An open table.

    Attributes:
        names: the column names, made unique.
        get_partitions: takes the names of the columns that will be read.
        read_head: returns the first rows of every column, at little cost.
        frame: the user's frame, if the input is one.
        origin: the name, path and SHA-256 digest of the input.
        is_text: whether the format's strings may stand for numbers.
        is_small: whether the cost of reading a further column is negligible.
        decimal: the decimal mark detected in the first rows.
        is_semicolon_separated: if true, a comma is likely to be a decimal mark.
        column_errors: the error message for each column that cannot be used.
    """

    names: list[str]
    get_partitions: Callable[[Sequence[str]], list[Partition]]
    read_head: Callable[[], Sequence[Series]]
    frame: Frame | None = None
    origin: dict[str, str | None] = field(
        default_factory=lambda: {"name": "data frame", "path": None, "sha256": None}
    )
    notes: tuple[str, ...] = ()
    is_text: bool = False
    is_small: bool = False
    decimal: str | None = None
    is_semicolon_separated: bool = False
    column_errors: dict[str, str] = field(default_factory=dict)


@contextmanager
def translate_read_errors(name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert I/O errors, polars' errors and `error_types` to an `InputError` about file `name`."""
    error_types += (OSError, EOFError, zlib.error, pl.exceptions.PolarsError)
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{name!r} is not text in the expected encoding. Give its own as encoding=, such as"
            " cp1252, or save it as UTF-8."
        ) from None
    except error_types as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(
            f"{name!r} cannot be read ({cause}). Check that it is a whole, readable table."
        ) from None


def make_unique_names(header: Collection[object]) -> list[str]:
    """Return the names in `header`, with blank and repeated ones numbered by position."""
    if len(header) > limits.MAX_COLUMNS:
        raise InputError(
            f"The table has {len(header):,} columns, and the limit is {limits.MAX_COLUMNS:,}."
            " Export only those that the analysis needs."
        )
    if not len(header):
        raise InputError("The table is empty: it has no columns. Check the export.")
    stripped = ("" if name is None else str(name).strip() for name in header)
    names = [name or f"unnamed {number}" for number, name in enumerate(stripped, 1)]
    first_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if (first_index := first_indices.setdefault(normalize_label(name), index)) != index:
            names[index] = f"{names[first_index]} [column {index + 1}]"
    return names


def strip_column_number(name: str) -> str:
    """Return `name` without the suffix that `make_unique_names` gives a repeated name."""
    return re.sub(r" \[column \d+\]$", "", name)


def parse_header_option(header: object, column_count: int) -> list[str]:
    """Return the column names that the option `header` gives a file with no header row."""
    if [to_key(str(item)) for item in to_list(header)] in (["none"], ["false"]):
        return [str(number) for number in range(1, column_count + 1)]
    names = [str(name) for name in split_commas(header, lambda _: False)]
    if len(names) != column_count:
        raise InputError(
            f"header has {format_count(len(names), 'name')}, but the file has"
            f" {format_count(column_count, 'column')}. Name every column, or give header='none' to"
            " number them."
        )
    return names


def score_header(row: Iterable[str | None], expected_names: Iterable[str]) -> tuple[int, int]:
    """Return the counts of `expected_names` and of non-blank cells in `row`.

    The header is the first row with the highest score.
    """
    cells = [cell for cell in row if cell and not cell.isspace()]
    return len({*map(to_key, expected_names)}.intersection(map(to_key, cells))), len(cells)


def validate_header(row: Sequence[str | None], expected_names: Sequence[str], name: str) -> None:
    """Raise `InputError` if `row` of file `name` has none of `expected_names`.

    Such a row may be personal data, so the message does not list its cells.
    """
    if expected_names and not score_header(row, expected_names)[0]:
        hints = "".join(suggest_closest(expected, filter(None, row)) for expected in expected_names)
        raise InputError(
            f"There is no column {list_names(expected_names)} in the first {limits.HEADER_ROWS}"
            f" rows of {name!r}.{hints} Check the spelling. Unless the table has a header row,"
            " name its columns with header=.",
            option="sensitive",
        )


def open_frame(data: object) -> Source:
    """Return the source of anything that `to_frame` accepts."""
    frame = to_frame(data)
    names = make_unique_names(get_header(frame))
    index_by_name = {name: index for index, name in enumerate(names)}

    def get_partitions(selected_names: Sequence[str]) -> list[Partition]:
        # Each partition holds slices of the selected columns only, as it may go to a cluster.
        columns = {name: get_column(frame, index_by_name[name]) for name in selected_names}
        partitions = []
        for start in range(0, len(frame), limits.PARTITION_ROWS):
            stop = min(start + limits.PARTITION_ROWS, len(frame))
            slices = {name: getattr(c, "iloc", c)[start:stop] for name, c in columns.items()}
            partitions.append(Partition(start, stop - start, partial(select_columns, slices)))
        return partitions

    def read_head() -> list[Series]:
        head = getattr(frame, "iloc", frame)[: limits.HEADER_ROWS]
        return [get_column(head, index) for index in range(len(names))]

    is_small = len(frame) <= limits.SMALL_TABLE_ROWS
    return Source(names, get_partitions, read_head, frame=frame, is_small=is_small)


def to_frame(data: object) -> Frame:
    """Return a frame as it is, and convert a lazy frame, a mapping or an Arrow stream."""
    if _is_pandas(data) or _is_arrow(data) or isinstance(data, pl.DataFrame):
        return data
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if isinstance(data, Mapping):
        return assign_columns(None, data)
    if not hasattr(data, "__arrow_c_stream__"):
        raise InputError(
            f"data is of type {type(data).__name__}. Give a path, or a pandas, polars or Arrow"
            " table."
        )
    return pl.DataFrame(data)


def get_header(frame: Frame) -> list[Hashable]:
    """Return the column labels of `frame`, which may repeat and need not be strings."""
    return list(frame.column_names if _is_arrow(frame) else frame.columns)


def get_column(frame: Frame, index: int) -> Series:
    """Return a column by `index`, since names may repeat and polars takes some for patterns."""
    if isinstance(frame, pl.DataFrame):
        return frame.to_series(index)
    if _is_arrow(frame):
        return pl.DataFrame(frame.select([index])).to_series()
    return frame.iloc[:, index]


def select_columns(columns: Mapping[str, Series], names: Sequence[str]) -> list[Series]:
    """Return the `columns` that `names` lists. Its `partial` is a picklable `Partition.load`."""
    return [columns[name] for name in names]


def filter_rows(data: Frame | Series, row_mask: Bools) -> Any:
    """Return the rows in `row_mask` of a pandas, polars or Arrow object, in the same type."""
    return data[row_mask] if hasattr(data, "iloc") else data.filter(row_mask)


def assign_columns(frame: Frame | None, columns: Mapping[str, Any]) -> Frame:
    """Return a copy of `frame`, or a new frame, with the array-likes `columns` added or replaced.

    Pandas Series are aligned by index, and all else by position.
    """
    indexed = [column for column in columns.values() if hasattr(column, "iloc")]
    if frame is None and indexed:
        frame = sys.modules["pandas"].DataFrame(index=indexed[0].index)
    try:
        if _is_pandas(frame):
            copy: pd.DataFrame = frame.copy(deep=False)
            for name, column in columns.items():
                copy[name] = _align_column(name, column, copy.index)
            return copy
        arrays = {str(name): _to_polars_input(column) for name, column in columns.items()}
        added = pl.DataFrame(arrays, strict=False)
        if frame is None:
            return added
        if len(added) != len(frame):
            raise ValueError(f"{len(added):,} values do not match {len(frame):,} rows")
        return pl.DataFrame(frame).with_columns(added.get_columns())
    except InputError:
        raise
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"data does not form a table ({cause}). Check its columns.") from None


def _align_column(name: str, column: Any, index: pd.Index) -> object:
    """Return the array-like `column` in a form that a pandas frame with `index` accepts."""
    if not hasattr(column, "iloc"):
        return column.to_numpy() if isinstance(column, pl.Series) else column
    if column.index.equals(index):
        return column
    if not (column.index.is_unique and index.isin(column.index).all()):
        raise InputError(
            f"The index of {name!r} does not match that of the other columns. Give them one"
            " index, or pair them by position with .to_numpy()."
        )
    return column.reindex(index)


def _to_polars_input(column: Any) -> object:
    """Return `column` in a form that polars takes without pyarrow. NaN among objects is null."""
    if type(column).__module__.startswith("pandas"):
        is_native = isinstance(column.dtype, np.dtype) and column.dtype != object
        column = column.to_numpy() if is_native else column.to_numpy(object, na_value=None)
    if isinstance(column, np.ndarray) and column.dtype == object:
        return [None if value != value else value for value in column.tolist()]
    return column


def _is_pandas(data: object) -> TypeGuard[pd.DataFrame]:
    return hasattr(data, "iloc") and getattr(data, "ndim", 0) == 2


def _is_arrow(data: object) -> TypeGuard[pa.Table]:
    return type(data).__module__.startswith("pyarrow") and hasattr(data, "column_names")
