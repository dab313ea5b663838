"""Group metrics, which need no fitted model. One pass sums them all, and gaps are differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from evenhand._analyses.binning import ScoreBins, bound_auc_error, sample_score_bins
from evenhand._analyses.breakdown import UNSTRATIFIED, Breakdown, map_parts, sum_by_key
from evenhand._analyses.findings import Finding, PartialResult, compare_strata
from evenhand._arrays import Floats, order_by_code
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Grouping, Rows, Strata
from evenhand._metrics import get_metric
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._parallel import map_on_threads
from evenhand._results.document import Row
from evenhand._stats.averages import compute_percent_gap
from evenhand._stats.intervals import IntervalEstimate, convert_log_to_percent
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Sums

# Takes the position of a metric's name in the key of a crosstab. No metric has this name.
_CROSSTAB = "crosstab"


def get_group_metric(name: str) -> GroupMetric:
    """Return the registered metric `name`, which must be a `GroupMetric`."""
    metric = get_metric(name)
    assert isinstance(metric, GroupMetric)
    return metric


@dataclass(frozen=True, eq=False)
class SumRequest:
    """Metrics to sum over the same observations.

    Attributes:
        metrics: The metrics, in any of their forms.
        read_observations: Maps rows to the observations of one model, or of two jointly.
        outcome_class: The class that is audited against the rest, if there are several.
        log_base: The base of the logarithm, if the outcome is one.
        model: The label of the model, if the table has several.
        uses_unlabelled: Whether to include the rows that have no outcome.
        tabulate: Returns a crosstab for each grouping's partition, which is summed over parts in
            the same pass. A request that has it has no ranked metric.
    """

    metrics: Sequence[GroupMetric]
    read_observations: Callable[[Rows], list[ObservedRows]]
    outcome_class: str | None = None
    log_base: float | None = None
    model: str | None = None
    uses_unlabelled: bool = False
    tabulate: Callable[[ObservedRows, Sample, Sequence[Partition]], list[Floats]] | None = None

    @cached_property
    def source_metrics(self) -> dict[str, GroupMetric]:
        """The source metrics by name. A value, its gap and its percentage share one sum."""
        return {metric.source.name: metric.source for metric in self.metrics}

    @property
    def is_ranked(self) -> bool:
        return any(metric.is_ranked for metric in self.metrics)

    def split_by_outcome(self) -> Iterator[SumRequest]:
        """Yield a request for the metrics that need no outcome, and one for those that do."""
        for needs_outcome in (False, True):
            if metrics := [m for m in self.metrics if m.source.needs_outcome == needs_outcome]:
                yield replace(self, metrics=metrics, uses_unlabelled=not needs_outcome)


@dataclass(frozen=True, eq=False)
class GroupValues:
    """One source metric in every cell of a grouping. Cells are ordered by stratum, then group.

    `binning_error` bounds the error from binning the scores. The last three fields are those of
    the `SumRequest`.
    """

    metric: GroupMetric
    sums: Sums
    grouping: Grouping
    strata: Strata | None = None
    binning_error: float = 0.0
    outcome_class: str | None = None
    log_base: float | None = None
    model: str | None = None

    @cached_property
    def sample_counts(self) -> list[int]:
        """The number of people in the metric's denominator, for each cell."""
        return [round(count) for count in next(iter(self.sums.values())).sample_count.tolist()]

    @cached_property
    def _values(self) -> IntervalEstimate:
        return self.metric.compute_values(self.sums)

    def estimate_values(self, subject: str = "the group") -> IntervalEstimate:
        """Return each cell's value. The reason for a missing one calls the group `subject`."""
        reasons, sizes = self._values.reasons.copy(), self.grouping.sample_counts
        for cell in np.flatnonzero(self._values.is_missing):
            undefined = f"the value is undefined, as {subject} has {reasons[cell]}"
            reasons[cell] = undefined if sizes[cell % len(sizes)] else f"{subject} has no rows"
        return replace(self._values, reasons=reasons)

    def estimate_gaps(self, in_percent: bool = False) -> IntervalEstimate:
        """Return each cell's gap to its stratum's reference group, omitting the reference cells."""
        cells, references = self.grouping.list_comparisons(len(self.sample_counts))
        values = self.estimate_values()[cells]
        reference_values = self.estimate_values("the reference group")[references]
        if in_percent and self.log_base:
            return convert_log_to_percent(values - reference_values, self.log_base)
        return (
            compute_percent_gap(values, reference_values)
            if in_percent
            else values - reference_values
        )

    def build_result(self, metric: GroupMetric) -> PartialResult:
        """Return the findings of `metric`, a form of the source metric.

        Gaps in strata come with their changes and heterogeneity tests.
        """
        cell_count = len(self.sample_counts)
        if metric.form == "value":
            rows = [self.build_subject(metric.name, cell) for cell in range(cell_count)]
            inferences = self.estimate_values().to_inferences(metric.null)
            return PartialResult(list(map(Finding.from_inference, rows, inferences)))
        pairs = np.transpose(self.grouping.list_comparisons(cell_count)).tolist()
        rows = [self.build_subject(metric.name, *pair) for pair in pairs]
        gaps = self.estimate_gaps(in_percent=metric.form == "percent")
        if self.strata is not None:
            return compare_strata(self.strata, rows, gaps)
        return PartialResult(list(map(Finding.from_inference, rows, gaps.to_inferences())))

    def build_subject(self, name: str, cell: int, reference: int | None = None) -> Row:
        """Return the row, without numbers, of metric `name` in `cell` against cell `reference`."""
        labels, counts = self.grouping.labels, self.sample_counts
        return Row(
            name,
            self.grouping.columns,
            labels[cell % len(labels)],
            None if reference is None else labels[reference % len(labels)],
            n=counts[cell] + (0 if reference is None else counts[reference]),
            outcome_class=self.outcome_class,
            stratum=self.strata.labels[cell // len(labels)] if self.strata else None,
            model=self.model,
        )


class GroupSums(dict[str, GroupValues]):
    """One request's output for one grouping, by source metric, and the total of its `tabulate`."""

    crosstab: Floats


def sum_groups(
    table: Dataset, requests: Sequence[SumRequest], breakdown: Breakdown = UNSTRATIFIED
) -> list[list[GroupSums]]:
    """Return the sums of `table`, indexed by request and then by grouping."""
    sums: dict[SumRequest, list[GroupSums]] = {}
    for source in dict.fromkeys([table, table.with_unlabelled]):
        if batch := [r for r in requests if r.uses_unlabelled == (source is not table)]:
            sums |= zip(batch, _sum_table(source, batch, breakdown), strict=True)
    return [sums[request] for request in requests]


def list_group_findings(
    requests: Sequence[SumRequest], sums: Sequence[Sequence[GroupSums]]
) -> list[Finding]:
    """Return the findings in `sums`, ordered by grouping, request and metric."""
    return [
        finding
        for grouping_sums in zip(*sums, strict=True)
        for request, values in zip(requests, grouping_sums, strict=True)
        for metric in request.metrics
        for finding in values[metric.source.name].build_result(metric).findings
    ]


def _sum_table(
    table: Dataset, requests: Sequence[SumRequest], breakdown: Breakdown
) -> list[list[GroupSums]]:
    """Sum `requests` in one pass.

    Ranks are not additive over parts, so ranked metrics use counts in bins. Bins cannot pair two
    models or divide a row among groups, so in those cases the table is read as one part.
    """
    if table.membership:
        breakdown = replace(breakdown, unmix=table.membership.unmix_rows)
    is_ranked = any(request.is_ranked for request in requests)
    needs_one_part = is_ranked and (table.membership or any(request.model for request in requests))
    parts, bins = [table.load_rows] if needs_one_part else table.row_loaders, None
    if is_ranked and len(parts) > 1:
        bins = sample_score_bins(table, breakdown.stratum_count)
    group_counts = [len(grouping.labels) for grouping in table.groupings]
    sum_part = partial(_sum_part, requests, breakdown, group_counts, bins)
    totals = sum_by_key(map_parts(parts, sum_part, "Summing by group"))

    def build_values(key: tuple[int, int, str]) -> GroupValues:
        request_index, grouping_index, name = key
        request, grouping = requests[request_index], table.groupings[grouping_index]
        metric = request.source_metrics[name]
        if bins and metric.is_ranked:
            crosstab = totals[request_index, grouping_index, _CROSSTAB]
            sums = bins[grouping_index].sum_metric(metric, crosstab)
            error = bound_auc_error(crosstab)
        else:
            sums, error = totals[key], 0.0
        request_fields = request.outcome_class, request.log_base, request.model
        return GroupValues(metric, sums, grouping, breakdown.strata, error, *request_fields)

    results, keys = [[GroupSums() for _ in group_counts] for _ in requests], []
    for request_index, request in enumerate(requests):
        for grouping_index, result in enumerate(results[request_index]):
            keys += [(request_index, grouping_index, name) for name in request.source_metrics]
            if request.tabulate:
                result.crosstab = totals[request_index, grouping_index, _CROSSTAB]
    outputs = map_on_threads(build_values, keys) if bins else map(build_values, keys)
    for (request_index, grouping_index, name), values in zip(keys, outputs, strict=True):
        results[request_index][grouping_index][name] = values
    return results


def _sum_part(
    requests: Sequence[SumRequest],
    breakdown: Breakdown,
    group_counts: Sequence[int],
    bins: Sequence[ScoreBins] | None,
    rows: Rows,
) -> dict[tuple[int, int, str], Sums | Floats]:
    """Return one part's sums and crosstabs, keyed by request index, grouping index and name."""
    partitions = breakdown.partition_by_group(rows, group_counts)
    return {
        (request_index, grouping_index, name): total
        for request_index, request in enumerate(requests)
        for grouping_index, name, total in _sum_request(request, rows, partitions, bins)
    }


def _sum_request(
    request: SumRequest,
    rows: Rows,
    partitions: Sequence[Partition],
    bins: Sequence[ScoreBins] | None,
) -> Iterator[tuple[int, str, Sums | Floats]]:
    """Yield the grouping index, name and value of each sum or crosstab of `request`."""
    models = request.read_observations(rows)
    if request.tabulate:
        for index, crosstab in enumerate(request.tabulate(models[0], rows.sample, partitions)):
            yield index, _CROSSTAB, crosstab
    # A metric that depends only on the confusion matrix is summed over its cells, not over rows.
    outcome, metrics = models[0].outcome, request.source_metrics.values()
    is_binary = outcome is None or outcome.dtype == bool
    if discrete := [m for m in metrics if is_binary and "score" not in m.needs]:
        flags = [outcome, *(model.selected for model in models)]
        codes = sum(np.uint8(1 << bit) * flag for bit, flag in enumerate(flags) if flag is not None)
        for index, partition in enumerate(partitions):
            cells, bits = partition.collapse_rows(np.asarray(codes), 2 << len(models))
            collapsed = [ObservedRows(bits & 1 > 0, bits & 2 << m > 0) for m in range(len(models))]
            yield from (
                (index, metric.name, metric.compute_sums(collapsed, cells)) for metric in discrete
            )
    if request.is_ranked and bins is None:
        models = [replace(model, order=np.argsort(model.score)) for model in models]
    for index, partition in enumerate(partitions):
        observations = models
        if request.is_ranked and partition.membership is None:
            # Ranked metrics take so many sums that sorting the rows by block saves time.
            order = order_by_code(partition.blocks, partition.block_count)
            observations = [model.permute_rows(order) for model in models]
            partition = partition.take(order)
        if request.is_ranked and bins:
            yield index, _CROSSTAB, bins[index].count_rows(partition, observations[0])
        for metric in metrics:
            if metric not in discrete and not (bins and metric.is_ranked):
                yield index, metric.name, metric.compute_sums(observations, partition)
