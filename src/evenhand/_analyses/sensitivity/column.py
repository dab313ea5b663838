"""An input encoded by its distinct values, so that resampling draws only observed values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from evenhand._arrays import Floats, Ints

MAX_DISCRETE_VALUES = 32
_MAX_ATOM_PROPORTION = 0.1


@dataclass(frozen=True, eq=False)
class Column:
    """Row i holds `values[codes[i]]`. Numeric `values` ascend, with NaN (missing) last.

    >>> column = Column.from_values(np.array([7.0, np.nan, 2.0, 7.0]))
    >>> column.codes.tolist(), column.counts.tolist()
    ([1, 2, 0, 1], [1, 2, 1])
    """

    codes: Ints
    values: Floats
    is_categorical: bool

    @classmethod
    def from_values(cls, row_values: Floats | Ints, is_categorical: bool = False) -> Column:
        values, codes = np.unique(row_values, return_inverse=True)
        return cls(codes, values.astype(float), is_categorical)

    @classmethod
    def from_columns(cls, columns: Sequence[Column]) -> Column:
        """Return a column with one category for each observed combination of values."""
        return cls.from_values(cross_codes([column.codes for column in columns]), True)

    def take(self, rows: Ints) -> Column:
        """Return the column on `rows`, without the values that no longer occur."""
        codes = self.codes[rows]
        is_present = np.bincount(codes, minlength=self.size) > 0
        values = self.values if is_present.all() else self.values[is_present]
        return Column((np.cumsum(is_present) - 1)[codes], values, self.is_categorical)

    @property
    def size(self) -> int:
        """The number of distinct values."""
        return len(self.values)

    @cached_property
    def counts(self) -> Ints:
        return np.bincount(self.codes)

    @cached_property
    def example_rows(self) -> Ints:
        """For each value, the index of one row that holds it."""
        rows = np.empty(self.size, dtype=np.intp)
        rows[self.codes] = np.arange(len(self.codes))
        return rows

    @property
    def ranks(self) -> Floats:
        """Each value's mid-rank, in (0, 1)."""
        return compute_mid_ranks(self.counts)

    @cached_property
    def normal_scores(self) -> Floats:
        """Each value's normal quantile at its mid-rank, or NaN for the missing value."""
        is_observed = ~np.isnan(self.values)
        scores = np.full(self.size, np.nan)
        scores[is_observed] = ndtri(compute_mid_ranks(self.counts[is_observed]))
        return scores

    @property
    def is_discrete(self) -> bool:
        return self.is_categorical or self.size <= MAX_DISCRETE_VALUES

    @property
    def is_continuous(self) -> bool:
        """Whether the column is not discrete and has no atom, so that a shift model applies."""
        counts = self.counts[~np.isnan(self.values)]
        return not self.is_discrete and bool(counts.max() <= _MAX_ATOM_PROPORTION * counts.sum())

    @property
    def impurity(self) -> float:
        """Gini impurity: the probability that two random rows differ."""
        return float(1 - np.sum((self.counts / len(self.codes)) ** 2))

    def bin_values(self, bin_count: int) -> Ints:
        """Return each value's bin, of about `bin_count` intervals or most frequent categories."""
        if self.size <= bin_count:
            return np.arange(self.size)
        if self.is_categorical:
            # Equally frequent categories are kept or pooled together, so labels cannot matter.
            is_frequent = self.counts > np.sort(self.counts)[-bin_count]
            bins = np.where(is_frequent, np.arange(self.size), -1)
        else:
            # An atom takes one bin, not every bin that its frequency would span.
            ranks = compute_mid_ranks(np.minimum(self.counts, len(self.codes) / bin_count))
            bins = np.where(np.isnan(self.values), bin_count, np.floor(ranks * bin_count))
        return np.unique(bins, return_inverse=True)[1]

    def assign_cells(self, bin_count: int) -> Ints:
        """Return each row's cell: its code if the column is discrete, otherwise its bin."""
        return self.codes if self.is_discrete else self.bin_values(bin_count)[self.codes]


def cross_codes(partitions: Sequence[Ints]) -> Ints:
    """Return row codes for the common refinement of `partitions`. Some codes may be unused."""
    cells = partitions[0]
    for partition in partitions[1:]:
        cells = cells * (int(partition.max()) + 1) + partition
        if cells.max() >= len(cells):
            cells = np.unique(cells, return_inverse=True)[1]
    return cells


def fit_standardizer(values: Floats, counts: Ints) -> Callable[[Floats], Floats]:
    """Return a map from k of `values` to z-scores of shape (k, 1), in which NaN becomes 0."""
    is_observed = ~np.isnan(values)
    mean = np.average(values[is_observed], weights=counts[is_observed])
    variance = np.average(np.where(is_observed, values - mean, 0.0) ** 2, weights=counts)
    scale = np.sqrt(variance) or 1.0
    return lambda subset: np.where(np.isnan(subset), 0.0, (subset - mean) / scale)[:, None]


def standardize_values(values: Floats, counts: Ints) -> Floats:
    """Return the z-scores of `values` with frequencies `counts`, in shape (values, 1)."""
    return fit_standardizer(values, counts)(values)


def compute_mid_ranks(frequencies: Floats | Ints) -> Floats:
    """Return the mid-ranks, in (0, 1), of ascending values with these `frequencies`."""
    return np.asarray((np.cumsum(frequencies) - frequencies / 2) / frequencies.sum())
