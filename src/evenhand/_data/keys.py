"""Hashes of raw values, and the codes of the people or clusters that key columns identify."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from evenhand._arrays import Bools, Ints
from evenhand._io.columns import DateColumn, RawColumn, TextColumn
from evenhand._io.source import Partition
from evenhand._io.text import MISSING_NUMBER_KEYS

_BLANK_KEYS = [*MISSING_NUMBER_KEYS, "unknown", "tbd", "tba", "temp", "pending", "new", "anonymous"]
# A key that repeats this many times as often as any other, such as 0, identifies nobody.
_PLACEHOLDER_RATIO = 10


class KeyCodes(NamedTuple):
    """The codes of a key of one or more columns.

    Attributes:
        codes: A code for each row, indexed by its position in the input. Each row with a blank key
            has a unique code.
        finest_column: The key's column with the most distinct values.
        repeat_count: The number of rows whose key an earlier row has.
    """

    codes: Ints
    finest_column: str
    repeat_count: int
    blank_count: int


def read_key_codes(
    names: Sequence[str], partitions: Sequence[Partition], is_person: bool
) -> KeyCodes:
    """Return the codes of the combinations of the columns `names`."""
    columns = {name: hash_keys(name, partitions) for name in names}
    finest = max(names, key=lambda name: count_distinct(columns[name]))
    hashes = np.where(columns[finest] == 0, 0, combine_hashes(list(columns.values())))
    if is_person:
        hashes = blank_placeholder(hashes)
    positions = np.concatenate([partition.row_indices for partition in partitions])
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    codes = np.zeros(positions[-1] + 1, np.intp)
    codes[positions] = np.where(hashes == 0, positions, positions[first_rows[inverse]])
    repeat_count = np.count_nonzero(codes[positions] != positions)
    return KeyCodes(codes, finest, int(repeat_count), int(np.count_nonzero(hashes == 0)))


def hash_keys(name: str, partitions: Sequence[Partition], ignore_case: bool = False) -> Ints:
    """Return a hash of each row's value, ignoring padding. A blank or placeholder word gives 0."""

    def hash_partition(partition: Partition) -> Ints:
        if not isinstance(column := partition.read_columns([name])[name], TextColumn):
            return hash_column(column, partition.row_count)
        words = column.strings.str.strip_chars()
        lower_case = words.str.to_lowercase()
        is_blank = lower_case.is_in(_BLANK_KEYS).fill_null(True).to_numpy()
        hashes = _hash_series(lower_case if ignore_case else words)
        return column.map_to_rows(np.where(is_blank, 0, hashes), 0)

    return np.concatenate(list(map(hash_partition, partitions)))


def hash_column(column: RawColumn, row_count: int) -> Ints:
    """Return a hash of each value as it is written. An empty cell gives 0."""
    if isinstance(column, TextColumn):
        is_null = column.strings.is_null().to_numpy()
        return column.map_to_rows(np.where(is_null, 0, _hash_series(column.strings)), 0)
    numbers = column.days if isinstance(column, DateColumn) else column
    if not isinstance(numbers, np.ndarray):
        return np.zeros(row_count, np.int64)
    return np.where(np.isnan(numbers), 0, _hash_series(pl.Series(numbers)))


def hash_columns(names: Sequence[str], partition: Partition) -> dict[str, Ints]:
    """Return `hash_column` of each of the columns `names`."""
    columns = partition.read_columns(names)
    return {name: hash_column(column, partition.row_count) for name, column in columns.items()}


def hash_rows(names: Sequence[str], partitions: Sequence[Partition]) -> Ints:
    """Return a hash of each row's values in the columns `names`."""
    hashes = (hash_columns(names, partition) for partition in partitions)
    return np.concatenate([combine_hashes(list(columns.values())) for columns in hashes])


def combine_hashes(columns: Sequence[Ints]) -> Ints:
    """Return a nonzero hash of each row of several `columns` of hashes."""
    combined: Ints = columns[0] | 1
    for hashes in columns[1:]:
        combined = _hash_series(pl.Series(combined * 31 + hashes))
    return combined


def blank_placeholder(hashes: Ints) -> Ints:
    """Return `hashes` with 0 for a key that far outnumbers every other."""
    keys, counts = np.unique(hashes[hashes != 0], return_counts=True)
    second, largest = np.sort([1, 1, *np.sort(counts)[-2:]])[-2:]
    if largest <= _PLACEHOLDER_RATIO * second:
        return hashes
    return np.where(hashes == keys[counts.argmax()], 0, hashes)


def mark_first_occurrences(hashes: Ints) -> Bools:
    return pl.Series(hashes).is_first_distinct().to_numpy()


def count_distinct(hashes: Ints) -> int:
    return pl.Series(hashes).n_unique()


def count_repeats(hashes: Ints) -> int:
    """Return the number of rows whose nonzero hash an earlier row has."""
    ordered = np.sort(hashes[hashes != 0])
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _hash_series(column: pl.Series) -> Ints:
    return column.hash(seed=1).to_numpy().view(np.int64) | 1
