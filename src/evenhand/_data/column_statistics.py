"""Statistics of the whole table's columns, summed from small summaries of its partitions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Floats, Ints
from evenhand._data.encoding import Combination, as_coded, find_combinations, get_design, read_batch
from evenhand._data.roles import ResolvedRoles
from evenhand._data.schema import Schema, are_integers
from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.columns import CategoricalColumn
from evenhand._io.readers import is_missing
from evenhand._io.source import Partition
from evenhand._io.text import to_key
from evenhand._phrasing import format_count, list_names

# In most columns, every label occurs in this many leading rows.
_PREFIX_LENGTH = 2_000


@dataclass
class ColumnStatistics:
    """Summaries of the used rows. Counts are sample counts (rows times counts) unless noted.

    Attributes:
        row_counts: The number of used rows in each partition.
        dropped: The number of unused rows, by reason.
        blank_counts: The number of rows in which each column is missing.
        label_counts: By categorical column, the count of each spelling in order of appearance.
        extremes: By numeric column, its minimum, its maximum and a value between them, if any.
        fractional: The numeric columns, other than values, that hold a non-integer.
        absolute_sums: By numeric feature, the sum of its absolute values times counts.
        group_labels: By sensitive column, every spelling, even if none of its rows is used.
        cell_counts: The count of complete rows by their keys in the sensitive columns, with "" for
            an unknown group.
        stratum_counts: The count of each combination of the `by` columns.
    """

    row_counts: list[int]
    sample_count: int
    dropped: Counter[str]
    blank_counts: Counter[str] = field(default_factory=Counter)
    label_counts: dict[str, Counter[str]] = field(default_factory=dict)
    extremes: dict[str, set[float]] = field(default_factory=dict)
    fractional: set[str] = field(default_factory=set)
    absolute_sums: dict[str, float] = field(default_factory=dict)
    group_labels: dict[str, Counter[str]] = field(default_factory=dict)
    cell_counts: Counter[Combination] = field(default_factory=Counter)
    stratum_counts: Counter[Combination] = field(default_factory=Counter)

    def add_partition(self, other: ColumnStatistics) -> None:
        self.row_counts += other.row_counts
        self.sample_count += other.sample_count
        self.dropped.update(other.dropped)
        self.blank_counts.update(other.blank_counts)
        self.fractional |= other.fractional
        self.cell_counts.update(other.cell_counts)
        self.stratum_counts.update(other.stratum_counts)
        for name, absolute_sum in other.absolute_sums.items():
            self.absolute_sums[name] += absolute_sum
        for name, spellings in other.label_counts.items():
            self.label_counts[name].update(spellings)
        for name, spellings in other.group_labels.items():
            self.group_labels[name].update(spellings)
        for name, numbers in other.extremes.items():
            self.extremes[name] |= numbers

    def list_levels(self, name: str) -> list[Level]:
        """Return the categories of column `name`, by descending count and then first appearance."""
        spellings, levels = self.label_counts[name], dict[str, Level]()
        for spelling, count in spellings.items():
            if (level := levels.get(word := to_key(spelling))) is None:
                levels[word] = Level(word, spelling, count, (spelling,))
            else:
                label = spelling if count > spellings[level.label] else level.label
                merged = (*level.spellings, spelling)
                levels[word] = Level(word, label, level.sample_count + count, merged)
        return sorted(levels.values(), key=attrgetter("sample_count"), reverse=True)

    def get_labels(self, name: str) -> dict[str, str]:
        """Return the labels of `list_levels` by key; faster if no category has two spellings."""
        spellings = self.label_counts[name]
        ordered = sorted(spellings, key=spellings.__getitem__, reverse=True)
        labels = dict(zip(map(to_key, ordered), ordered, strict=True))
        if len(labels) == len(ordered):
            return labels
        return {level.key: level.label for level in self.list_levels(name)}


class Level(NamedTuple):
    """One category. `label` is the most frequent of its `spellings`."""

    key: str
    label: str
    sample_count: int
    spellings: tuple[str, ...]

    @classmethod
    def from_label(cls, label: str) -> Level:
        """Return a level with no rows."""
        return cls(to_key(label), label, 0, (label,))


def summarize_partition(schema: Schema, partition: Partition) -> ColumnStatistics:
    roles, batch = schema.roles, read_batch(schema, partition)
    counts = get_design(roles, batch.used_columns, "counts")
    row_count = int(np.count_nonzero(batch.is_used))
    sample_count = row_count if counts is None else int(counts.sum())
    statistics = ColumnStatistics([row_count], sample_count, batch.dropped.copy())
    features = set(roles.features)
    for name, column in batch.used_columns.items():
        is_blank = is_missing(column)
        statistics.blank_counts[name] = blank_count = int(np.count_nonzero(is_blank))
        if isinstance(column, CategoricalColumn):
            statistics.label_counts[name] = _count_labels(column, counts)
            continue
        statistics.extremes[name] = _find_extremes(column[~is_blank] if blank_count else column)
        if name not in roles.values.values() and not are_integers(column):
            statistics.fractional.add(name)
        if name in features:
            magnitudes = np.abs(column, dtype=float) * (1 if counts is None else counts)
            statistics.absolute_sums[name] = float(np.sum(magnitudes, where=~is_blank))
    groups = {name: as_coded(batch.columns[name]) for name in roles.sensitive if roles.has_groups}
    for name, group in groups.items():
        statistics.group_labels[name] = (
            _count_labels(group.select_rows(batch.is_present), None)
            if batch.dropped
            else statistics.label_counts[name].copy()
        )
    if roles.by:
        strata = find_combinations([as_coded(batch.used_columns[name]) for name in roles.by])
        statistics.stratum_counts = _count_combinations(*strata, counts)
    _validate_limits(roles, statistics)
    if groups:
        rows = batch.is_complete if batch.dropped else slice(None)
        cells = find_combinations(
            [group.select_rows(rows) for group in groups.values()], missing_key=""
        )
        counts = get_design(roles, batch.columns, "counts")
        counts = None if counts is None else counts[rows]
        statistics.cell_counts = _count_combinations(*cells, counts)
    return statistics


def merge_statistics(roles: ResolvedRoles, parts: Iterator[ColumnStatistics]) -> ColumnStatistics:
    """Return the sum of the partitions' statistics.

    Raises:
        InputError: if no row is usable, a limit is exceeded, or a column's scale is too small.
    """
    statistics = next(parts)
    for part in parts:
        statistics.add_partition(part)
        _validate_limits(roles, statistics)
    if not statistics.sample_count:
        dropped = statistics.dropped.items()
        reasons = ", ".join(
            f"{format_count(count, 'row')} with a {reason}" for reason, count in dropped
        )
        raise InputError(f"No row can be used: {reasons}. Check the columns that you named.")
    min_magnitude = 1 / limits.MAX_MAGNITUDE
    for name, numbers in statistics.extremes.items():
        # A model may give everyone a vanishing probability.
        is_score = name in roles.values.values() and name != roles.values.get("outcome")
        if not is_score and 0 < max(map(abs, numbers), default=0) < min_magnitude:
            raise InputError(
                f"Every value of {name!r} is within ±{min_magnitude:g}, too small to work with."
                " Change the column's unit."
            )
    return statistics


def validate_group_count(columns: list[str], level_counts: list[int]) -> None:
    if math.prod(level_counts) > limits.MAX_GROUPS:
        raise InputError(
            f"The values of {list_names(columns)} make more than {limits.MAX_GROUPS:,} groups,"
            " which is the limit. Join small groups, or audit fewer sensitive columns at once."
        )


def _validate_limits(roles: ResolvedRoles, statistics: ColumnStatistics) -> None:
    groups = statistics.group_labels
    level_counts = [len(set(map(to_key, spellings))) or 1 for spellings in groups.values()]
    validate_group_count(list(groups), level_counts)
    if len(statistics.stratum_counts) > limits.MAX_STRATA:
        raise InputError(
            f"The values of {list_names(roles.by)} make more than {limits.MAX_STRATA:,} strata,"
            " which is the limit. If a column is continuous, give bands of it. Otherwise give a"
            " coarser column as by, or keep some rows with where."
        )
    value_roles = {name: role for role, name in roles.values.items()}
    for name, spellings in statistics.label_counts.items():
        if name in value_roles and len(spellings) > limits.MAX_CLASSES:
            raise InputError(
                f"The {value_roles[name]} {name!r} has more than {limits.MAX_CLASSES} classes,"
                " which is the limit. If it is a quantity, give it as numbers, without positive=."
            )
        if len(spellings) > limits.MAX_LEVELS and name != roles.design.get("cluster"):
            raise InputError(
                f"Column {name!r} has more than {limits.MAX_LEVELS:,} categories, which is the"
                " limit. Join its rare ones, or leave it out with exclude=."
            )


def _count_labels(column: CategoricalColumn, counts: Floats | None) -> Counter[str]:
    """Return the sample count of each label that occurs, in order of first appearance."""
    row_count, indices = len(column.codes), column.codes + 1
    totals = np.bincount(indices, counts, len(column.labels) + 1).astype(np.int64)
    first_rows = np.full(len(totals), row_count)
    for prefix in (indices[:_PREFIX_LENGTH], indices):
        np.minimum.at(first_rows, prefix, np.arange(len(prefix)))
        if not totals[first_rows == row_count].any():
            break
    order = np.argsort(first_rows)
    order = order[(order > 0) & (totals[order] > 0)]
    labels, sizes = np.array(column.labels, object)[order - 1].tolist(), totals[order].tolist()
    label_counts = Counter(dict(zip(labels, sizes, strict=True)))
    if len(label_counts) < len(labels):  # Normalization has made some labels equal.
        label_counts.clear()
        for label, size in zip(labels, sizes, strict=True):
            label_counts[label] += size
    return label_counts


def _count_combinations(
    combinations: Sequence[Combination], indices: Ints, counts: Floats | None
) -> Counter[Combination]:
    totals, combination_counts = np.bincount(indices, counts), Counter[Combination]()
    for index in np.flatnonzero(totals).tolist():
        combination_counts[combinations[index]] += int(totals[index])
    return combination_counts


def _find_extremes(numbers: Floats) -> set[float]:
    if not len(numbers):
        return set()
    low, high = numbers.min(), numbers.max()
    between = numbers[((numbers > low) & (numbers < high)).argmax()]
    return {float(low), float(between), float(high)}
