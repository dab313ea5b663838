"""The validated, typed table that every analysis reads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import polars as pl

from evenhand._arrays import Floats, Ints
from evenhand._data import export, notes
from evenhand._data.arrays import ArrayNames, attach_arrays
from evenhand._data.column_statistics import (
    ColumnStatistics,
    Level,
    merge_statistics,
    summarize_partition,
)
from evenhand._data.encoding import Combination, Encoder, Rereader, disaggregate_rows
from evenhand._data.features import choose_dtype, choose_features, sort_features
from evenhand._data.groups import build_groupings, build_strata, list_group_levels
from evenhand._data.keys import KeyCodes, hash_rows, read_key_codes
from evenhand._data.membership import Membership, ProbabilitySums, build_membership, sum_partition
from evenhand._data.roles import Roles, override_fields, resolve_display_names
from evenhand._data.rows import Feature, Grouping, Rows, Strata
from evenhand._data.schema import Schema, infer_schema
from evenhand._data.selection import Selection
from evenhand._data.values import build_value_columns, revise_readers
from evenhand._errors import InputError
from evenhand._io.files import open_source
from evenhand._io.options import validate_reading_options
from evenhand._io.readers import BinReader, DateReader
from evenhand._io.source import Partition, Source, filter_rows
from evenhand._options import ReadOptions
from evenhand._parallel import run_jobs
from evenhand._phrasing import format_count, list_names
from evenhand._vocabulary import is_identifier_name, is_recognized
from evenhand.details import DatasetRecord

Summary = TypeVar("Summary")
RowLoader = Callable[[], Rows]


def open_input(
    data: object, roles: Roles, reading: ReadOptions
) -> tuple[Source, Roles, ArrayNames]:
    """Return the source of `data`, `roles` with arrays replaced by names, and those names."""
    validate_reading_options(reading)
    data, roles, array_names = attach_arrays(data, roles)
    return open_source(data, roles.list_header_names(), reading), roles, array_names


def open_dataset(data: object, roles: Roles, reading: ReadOptions) -> Dataset:
    """Read a path or a frame exactly as `roles` declare, without the checks in `questions`."""
    source, roles, array_names = open_input(data, roles, reading)
    return Dataset(Selection(source, roles, reading), array_names)


class Dataset:
    """A table with column roles, whose partitions can be encoded independently on any worker.

    Attributes:
        row_count: The number of used rows.
        sample_count: The number of records that they represent, which is the sum of their counts.
        value_columns: The encoding of each value role's column.
        groupings: One for each of the `sensitive` attributes, and one for their intersection.
        references: The declared reference groups, by attribute.
        membership: The model of the groups' probabilities, if needed. Rows then hold only the
            known groups, and the groups' sizes are estimates.
        features: Sorted by their contents if there are groups, and otherwise in the user's order.
        cluster_column: The column that makes rows dependent, if there is one.
        person_columns: The columns that identify people, if some have several rows.
            `Rows.values["person"]` then has their codes.
        array_names: The columns under which array arguments joined the table.
    """

    def __init__(self, selection: Selection, array_names: ArrayNames) -> None:
        self._selection, self.array_names = selection, array_names
        self.roles = roles = selection.roles
        self.sensitive, self.references = tuple(roles.attributes), roles.references
        self.min_group_size = 1 if roles.declared.confidential else roles.declared.min_group_size
        self._cached_rows: Rows | None = None
        self._has_derived_outcome = False

        self._schema, statistics = self._scan_columns(self._read_keys())
        self.row_count, self.sample_count = sum(statistics.row_counts), statistics.sample_count
        pairs = zip(selection.partitions, statistics.row_counts, strict=True)
        self._used_partitions = [partition for partition, row_count in pairs if row_count]
        self.value_columns = build_value_columns(self._schema, statistics)

        membership = self._fit_membership(statistics) if roles.membership else None
        self.membership = membership if membership and membership.is_needed else None
        self.groupings, group_levels = self._build_groups(statistics, membership)
        labels = self._collect_labels(statistics, group_levels)
        redundant = membership.redundant_features if membership else []
        features, excluded = choose_features(self._schema, statistics, labels, redundant)
        self.display_names = resolve_display_names(roles, selection.header, labels)
        self._unlabelled = self._read_unlabelled(statistics)
        self.strata, stratum_codes = self._build_strata(statistics)

        encoder = self._build_encoder(statistics, labels, membership, stratum_codes, features)
        self.run_record = self._build_record(statistics, encoder.features, excluded)
        if roles.has_groups:
            load_rows = partial(encoder.read_used, self._largest_used_partition)
            features = sort_features(features, statistics, load_rows)
        self.features = tuple(features)
        self._encoder = replace(encoder, features=[feature.name for feature in features])
        if self.strata:
            self.strata = replace(self.strata, min_amount_rows=self.min_amount_rows)

        self.notes = [
            *selection.source.notes,
            *notes.describe_dropped_rows(selection, statistics, self._unlabelled is not None),
            *notes.describe_unknown_groups(self._schema, statistics),
            *notes.describe_persons(self.person_columns, self.person_count, self.row_count),
            *notes.describe_columns(self._schema, excluded),
            *notes.describe_spellings(self._schema, statistics, labels, group_levels),
            *notes.describe_positives(self.value_columns),
            *(membership.notes if membership else ()),
        ]

    # The steps of construction, in order.

    def _read_keys(self) -> list[str]:
        """Set `person` and `cluster` and their codes, and return the finest column of each key."""
        roles, selection = self.roles, self._selection

        def read_codes(names: list[str], is_person: bool) -> KeyCodes | None:
            partitions = selection.get_partitions(names)
            return read_key_codes(names, partitions, is_person) if names else None

        persons, clusters = read_codes(roles.person, True), read_codes(roles.cluster_columns, False)
        if clusters and clusters.blank_count:
            raise InputError(
                f"The cluster {clusters.finest_column!r} is missing in"
                f" {format_count(clusters.blank_count, 'row')}. Fill it in, or remove those rows."
            )
        if clusters and clusters.repeat_count == sum(p.row_count for p in selection.partitions) - 1:
            raise _build_single_cluster_error(roles.cluster_columns)
        self._person_key = persons if persons and persons.repeat_count else None
        self._cluster_key = clusters or (None if "cluster" in roles.design else self._person_key)
        self.person_columns = roles.person if self._person_key else []
        cluster_key = self._cluster_key
        self.cluster_column = (
            cluster_key.finest_column if cluster_key else roles.design.get("cluster")
        )
        return [codes.finest_column for codes in (persons, clusters) if codes]

    def _scan_columns(self, key_columns: list[str]) -> tuple[Schema, ColumnStatistics]:
        """Infer the schema and summarize the table, twice if the summary changes a reader."""

        def compute_statistics(schema: Schema) -> ColumnStatistics:
            parts = self._map_partitions(summarize_partition, schema, "Reading")
            return merge_statistics(self.roles, parts)

        selection = self._selection
        schema = infer_schema(self.roles, selection.conventions, selection.partitions, key_columns)
        statistics = compute_statistics(schema)
        revised = revise_readers(schema, statistics)
        return revised, statistics if revised is schema else compute_statistics(revised)

    def _map_partitions(
        self, job: Callable[[Schema, Partition], Summary], schema: Schema, label: str
    ) -> Iterator[Summary]:
        """A single partition is processed locally, even if there is a Dask cluster."""
        partitions = self._selection.partitions
        if len(partitions) == 1:
            return iter([job(schema, partitions[0])])
        return run_jobs(job, schema, partitions, label)

    def _fit_membership(self, statistics: ColumnStatistics) -> Membership:
        parts = self._map_partitions(sum_partition, self._schema, "Reading probabilities")
        return build_membership(self.roles, statistics, ProbabilitySums.from_parts(parts))

    def _build_groups(
        self, statistics: ColumnStatistics, membership: Membership | None
    ) -> tuple[tuple[Grouping, ...], dict[str, list[Level]]]:
        """Return the groupings, and the levels of each sensitive column that forms groups."""
        if membership:
            return (membership.grouping,), {}
        names = statistics.group_labels
        levels = {name: list_group_levels(name, self._schema, statistics) for name in names}
        return build_groupings(levels, self.references, statistics) if levels else (), levels

    def _collect_labels(
        self, statistics: ColumnStatistics, group_levels: Mapping[str, list[Level]]
    ) -> dict[str, dict[str, str]]:
        """Return each categorical column's labels by key, in the order of their codes."""
        labels = {
            name: statistics.get_labels(name)
            for name in statistics.label_counts
            if name != self.roles.design.get("cluster") or name in self.roles.features
        }
        for name, levels in group_levels.items():
            labels[name] = {level.key: level.label for level in levels}
        return labels

    def _read_unlabelled(self, statistics: ColumnStatistics) -> Dataset | None:
        if "missing outcome" not in statistics.dropped or "prediction" not in self.value_columns:
            return None
        selection = copy.copy(self._selection)
        selection.roles = replace(self.roles, keeps_unlabelled=True)
        dataset = Dataset(selection, self.array_names)
        dataset.groupings = tuple(
            replace(
                grouping,
                reference_index=grouping.labels.index(labelled.labels[labelled.reference_index]),
            )
            for grouping, labelled in zip(dataset.groupings, self.groupings, strict=True)
        )
        return dataset

    def _build_strata(
        self, statistics: ColumnStatistics
    ) -> tuple[Strata | None, Mapping[Combination, int]]:
        """Return the strata and their codes. One whose rows all lack an outcome has size 0."""
        if self._unlabelled and (strata := self._unlabelled.strata):
            codes = self._unlabelled._encoder.stratum_codes
            sizes = tuple(statistics.stratum_counts[keys] for keys in codes)
            return replace(strata, sample_counts=sizes), codes
        return build_strata(self._schema, statistics) if self.roles.by else (None, {})

    def _build_encoder(
        self,
        statistics: ColumnStatistics,
        labels: Mapping[str, Mapping[str, str]],
        membership: Membership | None,
        stratum_codes: Mapping[Combination, int],
        features: Sequence[Feature],
    ) -> Encoder:
        codes: dict[str, Mapping[str, float]] = {
            name: dict(zip(keys, count())) for name, keys in labels.items()
        }
        codes |= {column.name: column.codes for column in self.value_columns.values()}
        if membership:
            codes[self.sensitive[0]] = membership.codes
        cluster_codes: dict[str, int] = {}
        if (cluster := self.roles.design.get("cluster")) is not None:
            cluster_codes = dict(zip(statistics.label_counts[cluster], count()))
            if len(cluster_codes) < 2:
                raise _build_single_cluster_error([cluster])
        names = [feature.name for feature in features]
        dtype = choose_dtype(names, statistics)
        return Encoder(self._schema, codes, cluster_codes, stratum_codes, names, dtype)

    def _build_record(
        self, statistics: ColumnStatistics, features: list[str], excluded: dict[str, str]
    ) -> DatasetRecord:
        dropped, readers = self._selection.dropped + statistics.dropped, self._schema.readers
        return DatasetRecord(
            rows_read=self.row_count + dropped.total(),
            rows_used=self.row_count,
            rows_dropped=dict(dropped),
            cluster=self.roles.cluster_columns or self.cluster_column,
            person=self.person_columns,
            labels={"columns": self.display_names.columns, "values": self.display_names.values},
            features=features,
            columns_left_out=excluded,
            columns={name: readers[name].describe() for name in readers if name not in excluded},
            input=self._selection.source.origin,
        )

    # Access to the encoded rows.

    def load_rows(self) -> Rows:
        """Return all used rows in memory. They are loaded once."""
        if self._cached_rows is None:
            self._cached_rows = self._load_all_rows()
        return self._cached_rows

    def _load_all_rows(self) -> Rows:
        def load_and_release(partition: Partition) -> Rows:
            rows = self._encoder.read_used(partition)
            partition.evict_result()
            return rows

        parts = map(load_and_release, self._used_partitions)
        is_single = len(self._used_partitions) == 1
        rows = next(parts) if is_single else Rows.from_stream(parts, self.row_count)
        if self._person_key:
            persons = np.unique(self._person_key.codes[rows.row_indices], return_inverse=True)[1]
            rows = replace(rows, values=rows.values | {"person": persons.astype(float)})
        if self._cluster_key:
            clusters = np.unique(self._cluster_key.codes[rows.row_indices], return_inverse=True)[1]
            rows = replace(rows, sample=replace(rows.sample, clusters=clusters))
        return rows

    @property
    def row_loaders(self) -> Sequence[RowLoader]:
        """Picklable loaders of the used rows, in order. None splits a cluster or a person."""
        is_in_memory = len(self._selection.partitions) == 1 or self._has_derived_outcome
        if is_in_memory or self.cluster_column or self.person_columns:
            return self._disaggregate_loaders([partial(_return_rows, self.load_rows())])
        loaders = [partial(self._encoder.read_used, part) for part in self._used_partitions]
        return self._disaggregate_loaders(loaders)

    @property
    def complete_row_loaders(self) -> Sequence[RowLoader]:
        """Loaders that also give the rows which were dropped for having no known group."""
        if "missing group" not in self.run_record["rows_dropped"]:
            return self.row_loaders
        return [partial(self._encoder.read_complete, part) for part in self._selection.partitions]

    @property
    def present_row_loaders(self) -> Sequence[RowLoader]:
        """Loaders that also give the rows which lack a value, as `Encoder.read_present` does."""
        loaders = [partial(self._encoder.read_present, part) for part in self._selection.partitions]
        return self._disaggregate_loaders(loaders)

    def _disaggregate_loaders(self, loaders: Sequence[RowLoader]) -> Sequence[RowLoader]:
        if not self.roles.is_aggregated:
            return loaders
        return [partial(disaggregate_rows, loader) for loader in loaders]

    @cached_property
    def largest_partition_rows(self) -> Rows:
        """The used rows of the largest partition, as a sample for preliminary checks."""
        if len(self._selection.partitions) == 1:
            return self.load_rows()
        return self._encoder.read_used(self._largest_used_partition)

    @property
    def _largest_used_partition(self) -> Partition:
        return max(self._used_partitions, key=lambda partition: partition.row_count)

    @cached_property
    def person_count(self) -> int:
        """The number of distinct people."""
        return (
            int(self.load_rows().values["person"].max()) + 1
            if self.person_columns
            else self.sample_count
        )

    @cached_property
    def min_amount_rows(self) -> int:
        """A number of records that holds `min_group_size` people, whichever records they are."""
        rows = self.load_rows() if self.person_columns else None
        max_repeats = np.bincount(rows.values["person"].astype(np.intp)).max() if rows else 1
        return int((self.min_group_size - 1) * max_repeats + 1)

    # Variants of the dataset.

    @property
    def with_unlabelled(self) -> Dataset:
        """The dataset including the rows that have a prediction and no outcome."""
        return self._unlabelled or self

    def with_categories(self, names: Sequence[str]) -> Dataset:
        """Return the dataset with the columns `names` read as categories."""
        return self.with_options(categorical=[*self.roles.categorical, *names])

    def with_outcome(self, amounts: Floats) -> Dataset:
        """Return an in-memory copy whose outcome, `amounts`, derives from the one value column."""
        rows, [column] = self.load_rows(), self.value_columns.values()
        dataset = copy.copy(self)
        column = replace(column, minimum=float(amounts.min()), maximum=float(amounts.max()))
        dataset.value_columns, dataset._has_derived_outcome = {"outcome": column}, True
        rows = replace(rows, values=rows.values | {"outcome": amounts})
        dataset._cached_rows = dataset.largest_partition_rows = rows
        return dataset

    def with_options(self, **options: object) -> Dataset:
        """Return the same source read with `options`, which are fields of `Roles` or `Reading`."""
        roles = override_fields(self.roles.declared, options)
        reading = override_fields(self._selection.reading, options)
        dataset = Dataset(Selection(self._selection.source, roles, reading), self.array_names)
        if self._has_derived_outcome:
            return dataset.with_outcome(self.load_rows().values["outcome"])
        return dataset

    # Access to columns.

    def resolve_column(self, spelling: str, option: str) -> str:
        """Return the table's spelling of a column that the user named in the keyword `option`."""
        return self._selection.header.find_column(spelling, option)

    def resolve_columns(self, spellings: object, option: str) -> list[str]:
        """Return the table's spelling of columns passed as names, with commas, or as arrays."""
        return self._selection.header.find_columns(self.array_names.get(option, spellings), option)

    @property
    def date_columns(self) -> set[str]:
        return {
            name for name, reader in self._schema.readers.items() if isinstance(reader, DateReader)
        }

    @property
    def is_code_candidate(self) -> list[bool]:
        """Whether each feature holds integers and is not named as a quantity."""
        return [f.is_integer and not is_recognized(f.name, "quantity") for f in self.features]

    def read_uncut(self, name: str) -> Floats:
        """Return the numbers of the sensitive column `name`, before cuts, in one partition."""
        reader = self._schema.readers[name]
        assert isinstance(reader, BinReader)
        partition = replace(self._largest_used_partition, cache=None)
        return reader.number_reader.read(partition.read_columns([name])[name])

    def read_other_columns(self) -> Iterator[tuple[str, Ints]]:
        """Yield each column that is no value, group or weight, with a code for each used row."""
        roles = self.roles
        reserved = {*roles.values.values(), *roles.sensitive, *roles.design.values()}
        names = [name for name in self._selection.source.names if name not in reserved]
        partitions = self._selection.get_partitions(names)
        is_used = np.isin(
            np.concatenate([part.row_indices for part in partitions]), self._positions
        )
        for name in names:
            yield name, np.unique(hash_rows([name], partitions)[is_used], return_inverse=True)[1]

    def read_identifiers(self) -> list[pl.Series]:
        """Return the unparsed columns that identify each used row, those of the person first."""
        excluded, parsed = self.run_record["columns_left_out"], self.run_record["columns"]
        persons, others = [], []
        for name in self._selection.source.names:
            if name in self.roles.person or (name not in parsed and is_recognized(name, "person")):
                persons.append(name)
            elif (
                name == self.cluster_column
                or excluded.get(name) in ("identifier", "row number")
                or (name not in parsed and _is_individual_name(name))
            ):
                others.append(name)
        names = persons + others
        return export.read_raw_columns(self._selection, names, self._positions) if names else []

    def build_column_encoder(self, names: Sequence[str]) -> Rereader:
        """Return the encoder of the columns `names` for new tables."""
        readers = {name: self._schema.readers[name] for name in names}
        codes = {name: self._encoder.codes.get(name, {}) for name in names}
        return Rereader(readers, codes, self._selection.reading)

    def to_user_frame(self) -> Any:
        """Return the used rows with all columns, in the user's frame type or else in polars."""
        frame = self._selection.source.frame
        if frame is None:
            frame = export.read_typed_frame(self._selection)
        if self.row_count == self.run_record["rows_read"]:
            return frame
        is_used = np.zeros(self.run_record["rows_read"], bool)
        is_used[self._positions] = True
        return filter_rows(frame, is_used)

    def build_feature_frame(self, values: Floats) -> pl.DataFrame:
        """Return `values`, of shape (rows, features), with column names and category labels."""
        return export.build_feature_frame(self.features, values)

    @property
    def _positions(self) -> Ints:
        positions = self.load_rows().row_indices
        assert positions is not None
        return positions


def _return_rows(rows: Rows) -> Rows:
    """Unlike a lambda, a `partial` of this function can be pickled."""
    return rows


def _is_individual_name(name: str) -> bool:
    """Return whether a column's `name` suggests one value for each individual."""
    if is_recognized(name, "person_name") or is_recognized(name, "row_number"):
        return True
    return is_identifier_name(name) and not is_recognized(name, "category")


def _build_single_cluster_error(names: Sequence[str]) -> InputError:
    return InputError(
        f"All rows are in one cluster of {list_names(names)}, so no uncertainty can be measured."
        " Name the column that tells independent units apart, or leave out cluster=."
    )
