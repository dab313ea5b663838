"""The arrays that analyses work on, and the descriptions of their codes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, sum_by_code
from evenhand._stats.sampling import Sample


@dataclass(frozen=True)
class Grouping:
    """The groups of one sensitive column, or of the intersection of several.

    Attributes:
        columns: The names of the sensitive columns.
        labels: Each group's label in each of those columns.
        sample_counts: Each group's sample count (rows times counts), which is 0 for an empty group.
        reference_index: The index of the reference group.
        unknown_count: The sample count of the rows that have no group.
    """

    columns: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]
    sample_counts: tuple[int, ...]
    reference_index: int
    unknown_count: int

    def list_comparisons(self, cell_count: int) -> tuple[Ints, Ints]:
        """Return the indices of the non-reference cells, and of each one's reference cell.

        Cells are ordered by stratum and then by group.
        """
        cells = np.arange(cell_count)
        references = cells - cells % len(self.labels) + self.reference_index
        return cells[cells != references], references[cells != references]


@dataclass(frozen=True)
class Strata:
    """The combinations of the `by` columns that occur, in natural order. A blank is a value.

    `Rows.values["stratum"]` has the index of each row's stratum.

    Attributes:
        sample_counts: Each stratum's sample count.
        baseline_indices: The index of the stratum that each is compared with, or -1.
        time_column_index: The index of the column whose values are periods, if there is one.
        min_amount_rows: A group with fewer records in a stratum may have its amounts withheld.
    """

    columns: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]
    sample_counts: tuple[int, ...]
    baseline_indices: tuple[int, ...]
    time_column_index: int | None
    min_amount_rows: int = 3

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Feature:
    """A column that learners may use.

    Attributes:
        levels: The label of each code of a categorical feature; None for a numeric one.
        is_integer: Whether every value is an integer, so that the values may be category codes.
        input_index: The feature's index in the user's order.
    """

    name: str
    levels: tuple[str, ...] | None = None
    is_integer: bool = False
    has_missing: bool = False
    input_index: int = 0


@dataclass(frozen=True, eq=False)
class Rows:
    """Some or all of the usable rows of a dataset.

    Attributes:
        values: Arrays of shape (rows,) by role: numbers unchanged, binary labels as 0 and 1, and
            classes as codes. The roles' extras are included, with NaN where blank.
        groups: One array of codes for each grouping, with -1 where the group is unknown.
        features: Shape (rows, features): numbers, dates as days, and categories as codes in
            descending order of frequency, with NaN where missing.
        row_indices: Each row's zero-based index in the input.
    """

    values: dict[str, Floats]
    groups: tuple[Ints, ...]
    features: Floats
    sample: Sample
    row_indices: Ints | None = None

    @property
    def responses(self) -> Floats:
        """The outcome and the group codes, in shape (rows, 1 + groupings)."""
        return np.column_stack([self.values["outcome"], *self.groups])

    def count_persons(self, cells: Ints, cell_count: int) -> Floats:
        """Return the number of distinct people in each cell. Negative `cells` are skipped."""
        is_counted = cells >= 0
        if "person" not in self.values:
            return sum_by_code(cells[is_counted], self.sample.sample_count[is_counted], cell_count)
        persons = self.values["person"].astype(np.int64)
        pairs = np.unique((persons * cell_count + cells)[is_counted])
        return np.bincount(pairs % cell_count, minlength=cell_count).astype(float)

    def take(self, indices: Ints | Bools | slice) -> Rows:
        return Rows(
            {role: values[indices] for role, values in self.values.items()},
            tuple(codes[indices] for codes in self.groups),
            self.features[indices],
            self.sample.take(indices),
            None if self.row_indices is None else self.row_indices[indices],
        )

    def take_evenly(self, max_row_count: int) -> Rows:
        """Return at most `max_row_count` evenly spaced rows."""
        return self.take(slice(None, None, math.ceil(self.sample.row_count / max_row_count)))

    def take_with_counts(self, indices: Ints, counts: Floats | None) -> Rows:
        """Return the rows at `indices`, which may repeat, with new `counts` (None for 1 each)."""
        rows = self.take(indices)
        return replace(rows, sample=replace(rows.sample, counts=counts))

    def expand_counts(self, max_row_count: float = math.inf) -> Rows:
        """Repeat each row by its count. Counts are scaled down to about `max_row_count` in all."""
        if (counts := self.sample.counts) is None:
            return self
        repeats = np.ceil(counts * min(max_row_count / counts.sum(), 1)).astype(int)
        return self.take_with_counts(np.repeat(np.arange(len(counts)), repeats), None)

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        """Return the concatenation of `parts`."""
        row_count = sum(part.sample.row_count for part in parts)
        return parts[0] if len(parts) == 1 else cls.from_stream(parts, row_count)

    @classmethod
    def from_stream(cls, parts: Iterable[Rows], row_count: int) -> Rows:
        """Copy each part into preallocated arrays, so that the table is never held twice."""
        outputs: list[Any] = []
        start = 0
        for part in parts:
            sample = part.sample
            arrays = [
                part.features,
                part.row_indices,
                sample.weights,
                sample.counts,
                sample.clusters,
            ]
            arrays += [*part.values.values(), *part.groups]
            outputs = outputs or [
                None if array is None else np.empty((row_count, *array.shape[1:]), array.dtype)
                for array in arrays
            ]
            for output, array in zip(outputs, arrays, strict=True):
                if array is not None:
                    output[start : start + sample.row_count] = array
            start += sample.row_count
        features, positions, weights, counts, clusters, *columns = outputs
        values = dict(zip(part.values, columns, strict=False))
        sample = Sample(row_count, weights, counts, clusters)
        return cls(values, tuple(columns[len(values) :]), features, sample, positions)
