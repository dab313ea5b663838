"""The division of a table's rows into parts, strata and groups, and its entries in `details`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from evenhand._arrays import Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows, Strata
from evenhand._errors import InputError
from evenhand._metrics import get_metric
from evenhand._parallel import run_jobs
from evenhand._results.document import Row, describe_subject
from evenhand._stats.sampling import EstimatedMembership, Partition
from evenhand.details import Details, Stratum, Weighted

Output = TypeVar("Output")
Key = TypeVar("Key", bound=Hashable)

# Under estimated membership all strata share one estimated matrix, so their covariance is dense.
_MAX_MEMBERSHIP_CELLS, _MAX_CLUSTERED_ENTRIES = 600, 20_000_000


def map_parts(
    parts: Sequence[Callable[[], Rows]], function: Callable[[Rows], Output], label: str
) -> Iterator[Output]:
    """Yield `function(part())` for each part, in order, under a progress bar named `label`.

    The thread or worker that processes a part also reads it, so memory does not grow with rows.
    """
    return run_jobs(_apply_to_part, function, parts, label)


def _apply_to_part(function: Callable[[Rows], Output], part: Callable[[], Rows]) -> Output:
    return function(part())


def sum_by_key(parts: Iterable[Mapping[Key, Any]]) -> dict[Key, Any]:
    """Add the values of `parts` key by key. Each key may have its own type that supports `+`."""
    sums: dict[Key, Any] = {}
    for part in parts:
        sums |= {key: sums[key] + value if key in sums else value for key, value in part.items()}
    return sums


@dataclass(frozen=True)
class Breakdown:
    """Partitions rows by `strata` and then by group. `unmix` estimates the groups' membership."""

    strata: Strata | None = None
    unmix: Callable[[Rows], EstimatedMembership] | None = None

    @property
    def stratum_count(self) -> int:
        return 1 if self.strata is None else len(self.strata)

    def partition_by_stratum(self, rows: Rows) -> Partition:
        """Return a partition of `rows` with one block for each stratum."""
        partition = Partition.from_sample(rows.sample)
        if self.strata is None:
            return partition
        return partition.split_blocks(get_stratum_codes(rows), len(self.strata))

    def partition_by_group(self, rows: Rows, group_counts: Sequence[int]) -> list[Partition]:
        """Return one partition for each grouping, whose numbers of groups are `group_counts`."""
        partition = self.partition_by_stratum(rows)
        if self.unmix is not None:
            unmixed = self.unmix(rows)
            return [replace(partition, membership=unmixed.weights, estimated_membership=unmixed)]
        return list(map(partition.split_blocks, rows.groups, group_counts))


UNSTRATIFIED = Breakdown()


def get_stratum_codes(rows: Rows) -> Ints:
    """Return each row's index in `Strata.labels`."""
    return rows.values["stratum"].astype(np.intp)


def describe_strata(table: Dataset) -> Details:
    """Return `details["strata"]`: the labels, size and baseline of each stratum of `table`."""
    labelled, strata = table.strata, table.with_unlabelled.strata
    assert labelled is not None and strata is not None
    entries = []
    for index, baseline in enumerate(strata.baseline_indices):
        entry = Stratum(
            stratum=list(strata.labels[index]),
            n=strata.sample_counts[index],
            baseline=None if baseline < 0 else list(strata.labels[baseline]),
        )
        if "prediction" in table.value_columns and "outcome" in table.value_columns:
            entry["outcome_share"] = labelled.sample_counts[index] / strata.sample_counts[index]
        entries.append(entry)
    time = None if strata.time_column_index is None else strata.columns[strata.time_column_index]
    return {"strata": {"columns": list(strata.columns), "time": time, "strata": entries}}


def validate_stratum_count(table: Dataset) -> None:
    """Raise `InputError` if `table` has estimated membership and too many strata for it."""
    if table.membership is None or table.strata is None:
        return
    max_cells = _MAX_MEMBERSHIP_CELLS
    if table.cluster_column:
        max_cells = min(max_cells, _MAX_CLUSTERED_ENTRIES // table.row_count)
    max_strata = max(max_cells // len(table.groupings[0].labels), 2)
    if len(table.strata) > max_strata:
        raise InputError(
            f"by makes {len(table.strata):,} strata, and with these probabilities the limit is "
            f"{max_strata:,}. Give a coarser column, or choose some strata with where."
        )


def describe_membership(
    table: Dataset, compute_rows: Callable[[Dataset], Sequence[Row]]
) -> Details:
    """Return `details["membership"]`, or no details if the groups of `table` are recorded.

    `compute_rows` runs the analysis once more, with the probabilities used directly as weights.
    Those estimates are consistent if group and outcome are independent given the probabilities.
    """
    if table.membership is None:
        return {}
    weighted_table = copy(table)
    weighted_table.membership, weighted_table.strata = table.membership.without_correction(), None
    weighted = [
        Weighted(
            **describe_subject(row),
            metric=row.metric,
            estimate=row.estimate,
            low=row.low,
            high=row.high,
        )
        for row in compute_rows(weighted_table)
        if row.group
        and row.group != row.reference
        and row.low is not None
        and row.stage is None
        and get_metric(row.metric).form != "difference"
    ]
    attribute, groups = list(table.groupings[0].columns), table.membership.group_descriptions
    return {"membership": {"attribute": attribute, "groups": groups, "weighted": weighted}}
