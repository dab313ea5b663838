"""The comparisons that a gate holds against its limits: rows, pooled strata and impact ratios."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand._analyses import RatioSource
from evenhand._analyses.findings import build_row
from evenhand._analyses.impact.table import ImpactTable, build_impact_tables, build_ratio_rows
from evenhand._analyses.limits import round_rows_up
from evenhand._data.dataset import Dataset
from evenhand._metrics import get_metric
from evenhand._metrics.catalog import IMPACT_RATIO, POOLED_IMPACT_RATIO
from evenhand._results.document import Row, describe_subject
from evenhand._stats.intervals import Interval, compute_critical_value, compute_simultaneous_level
from evenhand.details import CheckScope, CheckVerdict, GateCheck


@dataclass(frozen=True)
class GatedRow:
    """A `row` to judge by its simultaneous interval.

    A ratio `of_harm` is a group's rate of harm over the highest one. An `objection` keeps the row
    from passing. One that `is_withheld` is judged, but its figures are not shown.
    """

    row: Row
    scope: CheckScope
    of_harm: bool = False
    segment: str | None = None
    objection: str | None = None
    is_withheld: bool = False

    @property
    def interval(self) -> Interval | None:
        low, high = self.row.simultaneous_low, self.row.simultaneous_high
        return None if self.row.estimate is None or low is None or high is None else (low, high)

    def judge(self, limit: float) -> CheckVerdict:
        """A stratum that can be told neither from the limit nor from no gap is undecided."""
        minimum, maximum = get_allowed_range(self.row.metric, limit)
        low, high = self.interval or (-math.inf, math.inf)
        if high < minimum or maximum < low:
            return "fail"
        if minimum <= low and high <= maximum:
            return "inconclusive" if self.objection else "pass"
        holds_parity = low <= get_metric(self.row.metric).parity_value <= high
        return "undecided" if self.scope == "stratum" and holds_parity else "inconclusive"

    def to_check(self, limit: float, record_count: int) -> GateCheck:
        row, verdict, rows_needed, reason = self.row, self.judge(limit), None, None
        if verdict in ("inconclusive", "undecided"):
            rows_needed, reason = self._explain(limit, record_count)
        if self.of_harm and row.reference:  # The check is about the group that is harmed more.
            row = row.updated(group=row.reference, reference=row.group)
        low, high = (None, None) if self.is_withheld else self.interval or (None, None)
        return {
            "metric": row.metric,
            "limit": limit,
            **describe_subject(row),
            "scope": self.scope,
            "of_harm": self.of_harm,
            "segment": self.segment,
            "estimate": None if self.is_withheld else row.estimate,
            "low": low,
            "high": high,
            "verdict": verdict,
            "rows_needed": None if self.is_withheld else rows_needed,
            "reason": "its figures are withheld" if self.is_withheld else reason,
        }

    def _explain(self, limit: float, record_count: int) -> tuple[int | None, str]:
        """Return the rows that would settle an open check, and why it is open."""
        if self.objection:
            return None, self.objection
        if self.interval is None or self.row.estimate is None:
            return None, self.row.note or "the estimate has no interval"
        if math.isinf(self.interval[1] - self.interval[0]):
            return None, "the interval has no end"
        allowed = get_allowed_range(self.row.metric, limit)
        rows_needed = _compute_rows_needed(self.row.estimate, self.interval, allowed, record_count)
        return (
            rows_needed,
            "the interval crosses the limit" if rows_needed else "the estimate is on the limit",
        )


def get_allowed_range(metric: str, limit: float) -> Interval:
    return (limit, 1 / limit) if get_metric(metric).is_ratio else (-limit, limit)


def is_within_limit(metric: str, limit: float, *values: float) -> bool:
    minimum, maximum = get_allowed_range(metric, limit)
    return all(minimum <= value <= maximum for value in values)


def _compute_rows_needed(
    estimate: float, interval: Interval, allowed: Interval, record_count: int
) -> int | None:
    """Return the size at which the interval, shrinking as 1/√n, clears the limits."""
    if any(math.isclose(estimate, edge) for edge in allowed):
        return None
    ratio = max(
        ((interval[1] if edge > estimate else interval[0]) - estimate) / (edge - estimate)
        for edge in allowed
    )
    return round_rows_up(max(math.ceil(record_count * ratio**2), record_count + 1))


def pool_undecided(
    gated: Sequence[GatedRow], limits: Mapping[str, float], table: Dataset, level: float
) -> Iterator[GatedRow]:
    """Yield, for each comparison with undecided strata, their gaps averaged by their sizes."""
    comparisons = defaultdict(list)
    for comparison in gated:
        if comparison.scope == "stratum":
            comparisons[_get_subject(comparison.row)].append(comparison)
    span = _count_strata_per_cluster(table) if comparisons else 1
    for subject, strata in comparisons.items():
        undecided = [
            comparison
            for comparison in strata
            if comparison.judge(limits[subject.metric]) == "undecided"
        ]
        estimated = [comparison for comparison in undecided if comparison.row.estimate is not None]
        unjudged_size = sum(
            comparison.row.n for comparison in undecided if comparison.row.estimate is None
        )
        if 2 * unjudged_size > sum(comparison.row.n for comparison in strata):
            objection = "most people are in strata that have no estimate"
            yield GatedRow(subject, "undecided strata", objection=objection)
        elif estimated:
            family_size = sum(other.metric == subject.metric for other in comparisons)
            rows = [comparison.row for comparison in estimated]
            pooled = _average_strata(
                subject, rows, span, level, compute_simultaneous_level(level, family_size)
            )
            is_withheld = any(comparison.is_withheld for comparison in estimated)
            yield GatedRow(pooled, "undecided strata", is_withheld=is_withheld)


def _get_subject(row: Row) -> Row:
    keys = {"outcome_class": row.outcome_class, "model": row.model, "stage": row.stage}
    return Row(row.metric, row.attribute, row.group, row.reference).updated(**keys)


def _count_strata_per_cluster(table: Dataset) -> int:
    """Return the most strata that one cluster is in. Their gaps' variance is at most that many
    times what independent strata would give."""
    if not table.cluster_column or not table.strata:
        return 1
    rows = table.load_rows()
    assert rows.sample.clusters is not None
    cells = np.unique(rows.sample.clusters * len(table.strata) + rows.values["stratum"])
    return int(np.bincount((cells // len(table.strata)).astype(np.intp)).max())


def _average_strata(
    subject: Row, rows: Sequence[Row], span: int, level: float, joint_level: float
) -> Row:
    """A stratum's standard error is taken from its interval, which allows for its being small."""
    metric, sizes = get_metric(subject.metric), np.array([max(row.n, 1) for row in rows])
    figures = np.array([(row.estimate, row.low, row.high) for row in rows], dtype=float)
    estimates, lows, highs = np.log(figures.clip(1e-9)).T if metric.is_ratio else figures.T
    errors, weights = (highs - lows) / (2 * compute_critical_value(level)), sizes / sizes.sum()
    restore = np.exp if metric.is_ratio else float
    pooled = subject.updated(estimate=float(restore(weights @ estimates)), n=int(sizes.sum()))
    if not (has_interval := np.isfinite(errors)).any():
        return pooled
    typical = np.mean((errors**2 * sizes)[has_interval])
    terms = weights * np.where(has_interval, errors, np.sqrt(typical / sizes))
    # Changes share their baseline.
    span = len(rows) if metric.form == "change" else span
    half_width = compute_critical_value(joint_level) * min(
        np.sqrt(span * terms @ terms), terms.sum()
    )
    low, high = (float(restore(weights @ estimates + end)) for end in (-half_width, half_width))
    return pooled.updated(simultaneous_low=low, simultaneous_high=high)


def list_ratio_rows(
    source: RatioSource, limits: Mapping[str, float], level: float
) -> Iterator[GatedRow]:
    """Yield the impact ratios to judge, which are always to the highest rate.

    A rare harm leaves the ratio of those spared near 1, so the ratio of harms is judged too.
    """
    for of_harm in (False, True)[: 1 + source.steps[0].adverse]:
        steps = [replace(step, is_inverted=of_harm) for step in source.steps]
        overall, within = build_impact_tables(
            source.table, steps, exclude_small=source.exclude_small, to_highest=True
        )
        for comparison in _list_table_ratios(overall, within, limits, level):
            yield replace(
                comparison, row=comparison.row.updated(model=source.model), of_harm=of_harm
            )


def _list_table_ratios(
    overall: Sequence[ImpactTable],
    within: Sequence[ImpactTable],
    limits: Mapping[str, float],
    level: float,
) -> Iterator[GatedRow]:
    pooled = [finding for table in within for finding in table.pool_all_pairs()]
    rows = [build_row(finding, level, len(pooled)) for finding in pooled]
    for metric in limits.keys() & {IMPACT_RATIO, POOLED_IMPACT_RATIO}:
        yield from (GatedRow(row.updated(metric=metric), "pooled") for row in rows)
    if IMPACT_RATIO not in limits:
        return
    excluded = {group for table in overall for group in table.list_excluded()}
    strata = []
    for tables in (overall, within):
        for row in build_ratio_rows(tables, level) if tables else ():
            if (row.attribute, row.group) not in excluded:
                yield (comparison := GatedRow(row, "stratum" if row.stratum else "table"))
                strata += (
                    [comparison] if comparison.judge(limits[IMPACT_RATIO]) == "undecided" else []
                )
    undecided = {
        (comparison.row.attribute, comparison.row.stage, comparison.row.stratum)
        for comparison in strata
        if comparison.row.estimate is not None
    }
    pooled = []
    for table in within:
        keys = ((table.grouping.columns, table.stage, labels) for labels in table.stratum_labels)
        if (mask := np.array([key in undecided for key in keys])).any():
            pooled += table.pool_all_pairs(mask)
    yield from (
        GatedRow(build_row(finding, level, len(pooled)), "undecided strata") for finding in pooled
    )
