"""Parse and validate a partition's raw columns, and encode them as the arrays of `Rows`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, repeat

import numpy as np

from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.roles import Header, ResolvedRoles, list_stage_roles
from evenhand._data.rows import Rows
from evenhand._data.schema import Schema
from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.columns import CategoricalColumn, validate_rows
from evenhand._io.files import open_source
from evenhand._io.readers import ParsedColumn, Reader, is_missing
from evenhand._io.source import Partition
from evenhand._io.text import BLANK_LABEL, to_key
from evenhand._options import ReadOptions
from evenhand._phrasing import list_names
from evenhand._stats.sampling import Sample

# The keys of one label in each of several columns.
Combination = tuple[str, ...]

# The error that rounding to two decimals can add to one probability.
ROUNDING_ERROR = 0.005 + 1e-6
# A matrix with more features is faster to fill in column-major order and then to copy.
_MAX_ROW_MAJOR_FEATURES = 4
# Up to this many combinations are enumerated, which avoids sorting the rows.
_MAX_ENUMERATED_COMBINATIONS = 4_096


@dataclass(frozen=True, eq=False)
class Batch:
    """The parsed `columns` of one partition, with nested masks of its rows.

    Attributes:
        is_present: The rows whose weight and count are not 0.
        is_complete: The present rows that have every value.
        is_used: The complete rows that have a known group.
        dropped: The number of unused rows, by reason.
    """

    columns: dict[str, ParsedColumn]
    is_present: Bools
    is_complete: Bools
    is_used: Bools
    dropped: Counter[str]

    @cached_property
    def used_columns(self) -> dict[str, ParsedColumn]:
        """The columns in the used rows only."""
        if not self.dropped:
            return self.columns
        return {
            name: column.select_rows(self.is_used)
            if isinstance(column, CategoricalColumn)
            else column[self.is_used]
            for name, column in self.columns.items()
        }


def read_batch(schema: Schema, partition: Partition) -> Batch:
    """Return the parsed partition, from its cache if it has one."""
    return partition.get_or_compute(schema, lambda: _parse_partition(schema, partition))


def _parse_partition(schema: Schema, partition: Partition) -> Batch:
    roles, raw_columns = schema.roles, partition.read_columns(list(schema.readers))
    columns: dict[str, ParsedColumn] = {}
    for name, reader in schema.readers.items():
        with partition.locate_errors(name):
            columns[name] = reader.read(raw_columns[name])
    dropped = Counter[str]()

    def drop_rows(row_mask: Bools, is_unusable: Bools, reason: str) -> Bools:
        if row_count := np.count_nonzero(row_mask & is_unusable):
            dropped[reason] = int(row_count)
        return row_mask & ~is_unusable

    is_present = np.ones(partition.row_count, bool)
    for role, name in roles.design.items():
        if role != "cluster":
            is_present = drop_rows(is_present, as_numbers(columns[name]) == 0, f"zero {role[:-1]}")
    blanks = {role: is_missing(columns[name]) for role, name in roles.values.items()}
    if len(stages := list_stage_roles(roles.values)) > 1 and not roles.is_aggregated:
        # A stage is blank for those who did not reach it.
        blanks["decision"] = np.logical_and.reduce([blanks.pop(role) for role in stages])
    if roles.keeps_unlabelled:
        del blanks["outcome"]
    is_complete = is_present
    for role, is_blank in blanks.items():
        is_complete = drop_rows(is_complete, is_blank, f"missing {role}")
    for role, name in roles.design.items():
        with partition.locate_errors(name):
            _validate_design(role, columns[name], is_complete)
    for name in roles.values.values() if roles.is_aggregated else ():
        applicants = as_numbers(columns[roles.design["counts"]])
        with partition.locate_errors(name):
            _validate_selected(as_numbers(columns[name]), applicants)
    is_unknown = np.logical_and.reduce([is_missing(columns[name]) for name in roles.sensitive])
    if roles.membership:
        probabilities = {name: as_numbers(columns[name]) for name in roles.membership.values()}
        totals = _sum_probabilities(probabilities, is_complete, partition)
        is_unknown = is_unknown & np.isnan(totals)
    is_used = drop_rows(is_complete, is_unknown, "missing group")
    return Batch(columns, is_present, is_complete, is_used, dropped)


def _validate_design(role: str, column: ParsedColumn, row_mask: Bools) -> None:
    noun = role.removesuffix("s")
    errors = {f"the {noun} is missing. Fill it in, or remove the row.": is_missing(column)}
    if not isinstance(column, CategoricalColumn):
        errors[f"the {noun} is negative. Give {role} of zero or more."] = column < 0
        if role == "counts":
            message = "the count is not a whole number. Give sampling weights as weights=."
            errors[message] = column != np.round(column)
            message = f"the count is over {limits.MAX_COUNT:,}. Correct it."
            errors[message] = column > limits.MAX_COUNT
    validate_rows(errors, row_mask)


def _validate_selected(selected: Floats, applicants: Floats) -> None:
    errors = {
        "the number selected is negative. Correct it.": selected < 0,
        "the number selected is not whole. Give a count, not a rate.": selected % 1 > 0,
        "more are selected than applied. Check which column is which.": selected > applicants,
    }
    validate_rows(errors)


def _sum_probabilities(
    columns: Mapping[str, Floats], row_mask: Bools, partition: Partition
) -> Floats:
    """Return each row's sum, or NaN if one is missing, and validate the rows in `row_mask`."""
    for name, column in columns.items():
        errors = {
            "the probability is negative. If it stands for none, give it as missing=.": column < 0,
            "the probability is over 1. Divide percentages by 100.": column > 1 + ROUNDING_ERROR,
        }
        with partition.locate_errors(name):
            validate_rows(errors, row_mask)
    totals: Floats = np.sum(list(columns.values()), axis=0)
    if (is_excessive := row_mask & (totals > 1 + ROUNDING_ERROR * len(columns))).any():
        row = int(is_excessive.argmax())
        raise InputError(
            f"In data row {partition.row_indices[row] + 1:,}, the probabilities"
            f" {list_names(columns)} add up to {totals[row]:.3g}, which is over 1. Give groups "
            "that exclude each other."
        )
    return totals


def _validate_stage_order(
    roles: ResolvedRoles, values: Mapping[str, Floats], positions: Ints
) -> None:
    for earlier, later in pairwise(list_stage_roles(roles.values)):
        if (is_skipped := values[later] > np.nan_to_num(values[earlier])).any():
            raise InputError(
                f"Column {roles.values[later]!r}, data row {positions[is_skipped][0] + 1:,}: "
                f"someone passes this stage without the earlier one, {roles.values[earlier]!r}. "
                "Correct the row, or give the stages in their order."
            )


@dataclass(frozen=True, eq=False)
class Encoder:
    """Turns any partition into `Rows` with the codes of the whole table. It can be pickled.

    Attributes:
        codes: By column, the code of each label's key.
        cluster_codes: The code of each cluster label, which is matched exactly.
    """

    schema: Schema
    codes: Mapping[str, Mapping[str, float]]
    cluster_codes: Mapping[str, int]
    stratum_codes: Mapping[Combination, int]
    features: list[str]
    dtype: type[np.float32 | np.float64]

    def read_used(self, partition: Partition) -> Rows:
        """Return the used rows, from the partition's cache if it has one."""
        return partition.get_or_compute(
            self, lambda: self._encode_batch(read_batch(self.schema, partition), partition)
        )

    def read_complete(self, partition: Partition) -> Rows:
        """Return the complete rows, including those with no known group."""
        batch = _parse_partition(self.schema, replace(partition, cache=None))
        return self._encode_batch(replace(batch, is_used=batch.is_complete), partition)

    def read_present(self, partition: Partition) -> Rows:
        """Return the present rows, without features. `values["is_complete"]` is 1 for the complete
        ones, and every value of the others is 0."""
        batch = _parse_partition(self.schema, replace(partition, cache=None))
        batch = replace(batch, is_used=batch.is_present)
        rows = replace(self, features=[])._encode_batch(batch, partition)
        is_complete = batch.is_complete[batch.is_present]
        values = {role: np.where(is_complete, array, 0.0) for role, array in rows.values.items()}
        design = rows.sample.weights, rows.sample.counts
        weights, counts = (None if a is None else np.nan_to_num(a, nan=1) for a in design)
        sample = Sample(rows.sample.row_count, weights, counts)
        return replace(rows, values=values | {"is_complete": 1.0 * is_complete}, sample=sample)

    def _encode_batch(self, batch: Batch, partition: Partition) -> Rows:
        roles, columns = self.schema.roles, batch.used_columns
        row_count = int(np.count_nonzero(batch.is_used))
        shape = row_count, len(self.features)
        features = np.empty(shape, self.dtype, "F" if shape[1] > _MAX_ROW_MAJOR_FEATURES else "C")
        for output, name in zip(features.T, self.features, strict=True):
            output[:] = encode_column(columns[name], self.codes.get(name, {}))
        clusters = None
        if "cluster" in roles.design:
            coded = as_coded(columns[roles.design["cluster"]])
            clusters = coded.map_to_rows(map(self.cluster_codes.get, coded.labels, repeat(-1)), -1)
        weights, counts = (get_design(roles, columns, role) for role in ("weights", "counts"))
        values = {
            role: encode_column(columns[name], self.codes.get(name, {}))
            for role, name in (roles.values | roles.extras).items()
        }
        if roles.by:
            combinations, indices = find_combinations([as_coded(columns[n]) for n in roles.by])
            codes = [self.stratum_codes.get(combination, -1) for combination in combinations]
            values["stratum"] = np.array(codes, float)[indices]
        positions = partition.row_indices
        positions = positions if row_count == len(positions) else positions[batch.is_used]
        _validate_stage_order(roles, values, positions)
        groups = self._encode_groups(columns, row_count) if roles.has_groups else ()
        sample = Sample(row_count, weights, counts, clusters)
        return Rows(values, groups, np.ascontiguousarray(features), sample, positions)

    def _encode_groups(
        self, columns: Mapping[str, ParsedColumn], row_count: int
    ) -> tuple[Ints, ...]:
        """Return the codes of each sensitive column and, if several, of their intersection."""
        groups: list[Ints] = []
        for name in self.schema.roles.sensitive:
            coded = as_coded(columns[name])
            codes = map(self.codes[name].get, map(to_key, coded.labels), repeat(-1))
            groups.append(coded.map_to_rows(codes, -1))
        if len(groups) < 2:
            return (groups[0] if groups else np.full(row_count, -1),)
        cells, is_unknown = groups[0], groups[0] < 0
        for name, group in zip(self.schema.roles.sensitive[1:], groups[1:], strict=True):
            cells, is_unknown = cells * len(self.codes[name]) + group, is_unknown | (group < 0)
        return (*groups, np.where(is_unknown, -1, cells))


@dataclass(frozen=True)
class Rereader:
    """Encodes the columns of a new table as those of an earlier one. An unseen label is missing.

    It holds no rows, and is stored in users' saved rules.
    """

    readers: Mapping[str, Reader]
    codes: Mapping[str, Mapping[str, float]]
    read_options: ReadOptions

    def encode_table(self, data: object, purpose: str) -> dict[str, Floats]:
        """Return each encoded column of `data`. An error cites `purpose` as the column's role."""
        is_path = isinstance(data, str | os.PathLike)
        source = open_source(
            data, list(self.readers), self.read_options if is_path else ReadOptions()
        )
        header = Header(source.names)
        source_names = {name: header.find_column(name, purpose) for name in self.readers}
        parts: dict[str, list[Floats]] = {name: [np.empty(0)] for name in self.readers}
        for partition in source.get_partitions(list(source_names.values())):
            raw_columns = partition.read_columns(list(source_names.values()))
            for name, reader in self.readers.items():
                with partition.locate_errors(name):
                    column = reader.read(raw_columns[source_names[name]])
                parts[name].append(encode_column(column, self.codes[name]))
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def encode_column(column: ParsedColumn, codes: Mapping[str, float]) -> Floats:
    """Return `column` with labels replaced by `codes`, and NaN where missing or unseen."""
    if isinstance(column, CategoricalColumn):
        return column.map_to_rows(
            map(codes.get, map(to_key, column.labels), repeat(np.nan)), np.nan
        )
    if not codes:
        return column
    # A column of labels that was parsed as numbers has at most two values.
    is_positive = np.isin(column, [float(label) for label, code in codes.items() if code])
    return np.where(np.isnan(column), np.nan, is_positive)


def find_combinations(
    columns: Sequence[CategoricalColumn], missing_key: str = BLANK_LABEL
) -> tuple[list[Combination], Ints]:
    """Return combinations of the columns' keys, and the index of each row's combination.

    The list may repeat a combination, and may hold some that do not occur.
    """
    combinations: list[Combination] = [(word,) for word in _list_keys(columns[0], missing_key)]
    indices: Ints = columns[0].codes + 1
    for column in columns[1:]:
        keys = _list_keys(column, missing_key)
        indices = indices * len(keys) + (column.codes + 1)
        pairs: Sequence[int] = range(len(combinations) * len(keys))
        if len(pairs) > _MAX_ENUMERATED_COMBINATIONS:
            distinct, indices = np.unique(indices, return_inverse=True)
            pairs = distinct.tolist()
        combinations = [
            (*combinations[pair // len(keys)], keys[pair % len(keys)]) for pair in pairs
        ]
    return combinations, indices


def _list_keys(column: CategoricalColumn, missing_key: str) -> list[str]:
    return [missing_key, *map(to_key, column.labels)]


def disaggregate_rows(load_rows: Callable[[], Rows]) -> Rows:
    """Split each row of applicant counts into one counted row for each number of stages passed."""
    rows = load_rows()
    stages = list_stage_roles(rows.values)
    remaining = [rows.sample.counts, *map(rows.values.get, stages), np.zeros(rows.sample.row_count)]
    stopped = -np.diff(np.array(remaining), axis=0)
    passed_counts, indices = np.nonzero(stopped)
    rows = rows.take_with_counts(indices, stopped[passed_counts, indices])
    decisions = {role: (passed_counts > index) * 1.0 for index, role in enumerate(stages)}
    return replace(rows, values=rows.values | decisions)


def get_design(
    roles: ResolvedRoles, columns: Mapping[str, ParsedColumn], role: str
) -> Floats | None:
    """Return the column of "weights" or "counts", or None if `roles` has none."""
    return as_numbers(columns[roles.design[role]]) if role in roles.design else None


def as_numbers(column: ParsedColumn) -> Floats:
    assert not isinstance(column, CategoricalColumn)
    return column


def as_coded(column: ParsedColumn) -> CategoricalColumn:
    assert isinstance(column, CategoricalColumn)
    return column
