"""The steps of a selection process, and the counts of people selected by group and stratum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evenhand._analyses.binning import compute_median_score
from evenhand._analyses.breakdown import UNSTRATIFIED, Breakdown, map_parts, sum_by_key
from evenhand._analyses.group_sums import (
    GroupSums,
    GroupValues,
    SumRequest,
    get_group_metric,
    sum_groups,
)
from evenhand._analyses.model_audit import Model
from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.roles import list_stage_roles
from evenhand._data.rows import Rows
from evenhand._errors import InputError
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._options import ImpactOptions
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, Sums


@dataclass(frozen=True)
class SelectionStep:
    """One stage of a funnel, or a whole selection. Calling it reads the observations of rows.

    Attributes:
        adverse: Whether a positive decision is a harm, so that its opposite counts as selected.
        threshold: The least passing score, if the selection is by score.
        is_median: Whether `threshold` is the median. Scores equal to it then never count.
        stage: The name of the stage's column, or None for the selection end to end.
        role: The key of the stage's column in `Rows.values`.
        model: The model whose decisions are the selection, if any.
        is_inverted: Whether to count the unfavourable results instead.
    """

    adverse: bool
    threshold: float | None = None
    is_median: bool = False
    stage: str | None = None
    role: str | None = None
    model: Model | None = None
    is_inverted: bool = False

    @property
    def rate_metric(self) -> GroupMetric:
        return get_group_metric("scoring_rate" if self.is_median else "selection_rate")

    def __call__(self, rows: Rows) -> list[ObservedRows]:
        """In a funnel, `outcome` marks the rows that have a result at this step."""
        selected, has_result = self._read_results(rows)
        if self.is_inverted:
            selected = ~selected
        return [ObservedRows(has_result, selected if has_result is None else selected & has_result)]

    def _read_results(self, rows: Rows) -> tuple[Bools, Bools | None]:
        """Return whether each row's result is favourable and, in a funnel, whether it has one."""
        if self.model is not None:
            return self.model.read_observations(None, rows)[0].selected != self.adverse, None
        if self.threshold is not None:
            scores = rows.values["score"]
            passed = scores > self.threshold if self.is_median else scores >= self.threshold
            return scores < self.threshold if self.adverse else passed, None
        roles = list_stage_roles(rows.values)
        results = [rows.values[role] for role in roles]
        if len(results) == 1:
            return results[0] == (not self.adverse), None
        if self.role is None:
            passed = results[-1] == 1
            has_result = passed | np.logical_or.reduce([result == 0 for result in results])
        else:
            index = roles.index(self.role)
            passed = results[index] == 1
            has_result = ~np.isnan(results[index]) & (results[index - 1] == 1 if index else True)
        return passed != self.adverse, has_result


def list_steps(table: Dataset, options: ImpactOptions, adverse: bool) -> list[SelectionStep]:
    """Return the selection end to end, and then the stages if there are several."""
    if (score := table.value_columns.get("score")) is None:
        roles = list_stage_roles(table.value_columns)
        stages = [SelectionStep(adverse, stage=table.value_columns[r].name, role=r) for r in roles]
        return [SelectionStep(adverse), *(stages if len(stages) > 1 else [])]
    if options.threshold is not None:
        return [SelectionStep(adverse, score.convert_scale(options.threshold))]
    if table.person_count < table.min_group_size:
        raise InputError(
            f"The median of {table.person_count} people would give away their scores. Give "
            f"{table.min_group_size} people or more, or a pass mark as threshold."
        )
    return [SelectionStep(adverse, compute_median_score(table), is_median=True)]


@dataclass(frozen=True, eq=False)
class SelectionCounts:
    """One step in one grouping. Vectors are ordered by stratum, then group.

    Attributes:
        step: The step.
        rates: The selection rates.
        selected: The number of people selected.
        score_moments: The sums of scores and of squared scores, if the table has scores.
        results: The collapsed rows that have a result, and whether each was selected. Pooling
            needs them, so only a table with strata and recorded groups has them.
    """

    step: SelectionStep
    rates: GroupValues
    selected: Floats
    score_moments: Sums | None
    results: tuple[Partition, Bools] | None = None


def count_selections(
    table: Dataset, steps: Sequence[SelectionStep]
) -> tuple[list[SelectionCounts], list[SelectionCounts]]:
    """Return the counts overall and within any strata, each ordered by step and then grouping."""
    if table.strata is None:
        return _sum_rates(table, steps, UNSTRATIFIED), []
    stratified = Breakdown(table.strata)
    if table.membership:
        return _sum_rates(table, steps, UNSTRATIFIED), _sum_rates(table, steps, stratified)
    # With recorded groups, one crosstab of each part serves both outputs and the pooled ratios.
    group_counts = [len(grouping.labels) for grouping in table.groupings]
    tabulate = partial(_tabulate_results, steps, stratified, group_counts)
    crosstabs = sum_by_key(map_parts(table.row_loaders, tabulate, "Counting"))
    metric = replace(steps[0].rate_metric, empty_reason="nobody with a result here")

    def build_counts(breakdown: Breakdown) -> Iterator[SelectionCounts]:
        moments = _sum_with_moments(table, [], breakdown)[1]
        for (step_index, index), crosstab in crosstabs.items():
            partition, codes = (
                crosstab if table.cluster_column else Partition.from_crosstab(crosstab)
            )
            size, selected = breakdown.stratum_count * group_counts[index], codes == 2
            partition = replace(partition, blocks=partition.blocks % size, block_count=size)
            partition = partition.split_blocks(np.minimum(codes, 1) - 1, 1)
            sums = metric.compute_sums([ObservedRows(selected=selected)], partition)
            rates = GroupValues(metric, sums, table.groupings[index], breakdown.strata)
            counts, results = (
                partition.sum_by_block(partition.sample_count * selected),
                (partition, selected),
            )
            yield SelectionCounts(steps[step_index], rates, counts, moments[index], results)

    return list(build_counts(UNSTRATIFIED)), list(build_counts(stratified))


def _sum_rates(
    table: Dataset, steps: Sequence[SelectionStep], breakdown: Breakdown
) -> list[SelectionCounts]:
    rate = steps[0].rate_metric
    if len(steps) > 1:
        reason = "nobody with a result at this stage"
        rate = replace(
            rate, terms=lambda rows: Ratio(rows.selected, rows.outcome), empty_reason=reason
        )
    # The denominator of this ratio counts the people selected.
    count = replace(rate, name="count", terms=lambda rows: Ratio(rows.selected, rows.selected))
    requests = [SumRequest([rate, count], step) for step in steps]
    sums, moments = _sum_with_moments(table, requests, breakdown)
    return [
        SelectionCounts(step, values[rate.name], np.array(values["count"].sample_counts, float), m)
        for step, step_sums in zip(steps, sums, strict=True)
        for values, m in zip(step_sums, moments, strict=True)
    ]


def _tabulate_results(
    steps: Sequence[SelectionStep], breakdown: Breakdown, group_counts: Sequence[int], rows: Rows
) -> dict[tuple[int, int], Floats | tuple[Partition, Ints]]:
    """Return a crosstab by step and grouping, with codes 0 (no result), 1 and 2 (selected).

    Clustered rows, which are all in one part, are returned with their codes instead.
    """
    crosstabs: dict[tuple[int, int], Floats | tuple[Partition, Ints]] = {}
    partitions = breakdown.partition_by_group(rows, group_counts)
    for step_index, step in enumerate(steps):
        [observed] = step(rows)
        has_result = True if observed.outcome is None else observed.outcome
        codes = observed.selected.astype(np.int8) + has_result
        for index, partition in enumerate(partitions):
            crosstabs[step_index, index] = (
                partition.compute_crosstab(codes, 3)
                if partition.clusters is None
                else (partition, codes)
            )
    return crosstabs


def _sum_with_moments(
    table: Dataset, requests: Sequence[SumRequest], breakdown: Breakdown
) -> tuple[list[list[GroupSums]], list[Sums | None]]:
    """Return the sums of `requests` and, from the same pass, each grouping's score moments."""
    if (column := table.value_columns.get("score")) is None:
        return sum_groups(table, requests, breakdown), [None] * len(table.groupings)
    metric = replace(
        get_group_metric("selection_rate"),
        needs=("score",),
        terms=lambda rows: {"score": Ratio(rows.score), "square": Ratio(rows.score**2)},
    )
    # Squares of scores that are far from 0 would lose their variance to rounding error.
    offset = float(np.clip(0, column.minimum, column.maximum))
    request = SumRequest([metric], lambda rows: [ObservedRows(score=rows.values["score"] - offset)])
    *sums, moments = sum_groups(table, [*requests, request], breakdown)
    return sums, [values[metric.name].sums for values in moments]
