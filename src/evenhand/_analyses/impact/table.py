"""Impact tables, and the rows, notes and details that an analysis reports from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import combinations

import numpy as np

from evenhand._analyses.breakdown import describe_strata
from evenhand._analyses.findings import Finding, build_row, build_rows, estimate_changes
from evenhand._analyses.impact.selections import SelectionCounts, SelectionStep, count_selections
from evenhand._analyses.model_audit import Model
from evenhand._arrays import Bools
from evenhand._data.dataset import Dataset
from evenhand._errors import InputError
from evenhand._options import AuditOptions, ImpactOptions
from evenhand._results import notes
from evenhand._results.document import Row, describe_subject, parse_subject
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.impact_ratios import ImpactRatios, PooledComparison
from evenhand.details import (
    Category,
    CategoryTable,
    Details,
    Funnel,
    FunnelStage,
    Heterogeneity,
    Impact,
    Pooling,
)

# A cell is one category at one stage in one stratum, and each has several rows.
_MAX_CELLS, _MAX_TESTED_CELLS = 250_000, 20_000
_SMALL_PROPORTION = Fraction(2, 100)
_EXCLUSION_REASON = "left out on request, as the category is under 2% of the table"
_NEEDS_GROUPS = NotEstimable("pooling needs each person's group, and not only its probability")
_NO_COMMON_STRATUM = NotEstimable("no stratum holds both groups")
_POOLED_METRICS = "pooled_impact_ratio", "standard_deviations", "shortfall"


def _is_simple_sample(table: Dataset) -> bool:
    """Return whether rows are equally weighted, independent and of recorded groups."""
    return (
        "weights" not in table.roles.design
        and not table.cluster_column
        and table.membership is None
    )


class ImpactTable:
    """The rates and ratios of one grouping at one step, overall or within strata.

    Ratios are to the reference group if the user named one and `to_highest` is false, and otherwise
    to the highest rate. `exclude_small` leaves categories under 2% of the table out of the ratios.
    """

    def __init__(
        self, table: Dataset, counts: SelectionCounts, exclude_small: bool, to_highest: bool
    ) -> None:
        self.grouping, self.stage = counts.rates.grouping, counts.step.stage
        self._table, self._counts, self._rates = table, counts, counts.rates.estimate_values()
        self._is_simple, self._summary = _is_simple_sample(table), counts.rates.sums[0, "value"]
        has_reference = not table.references.keys().isdisjoint(self.grouping.columns)
        self._reference = (
            self.grouping.reference_index if has_reference and not to_highest else None
        )
        self._total_size = sum(self.grouping.sample_counts) + self.grouping.unknown_count
        self._is_small = [
            n < _SMALL_PROPORTION * self._total_size for n in self.grouping.sample_counts
        ]
        self._exclusions = [
            _EXCLUSION_REASON if is_small and exclude_small and group != self._reference else None
            for group, is_small in enumerate(self._is_small)
        ]
        self.ratios = ImpactRatios(
            self._rates,
            self._summary,
            counts.selected,
            self._exclusions,
            self._reference,
            self._is_simple,
            table.min_amount_rows,
        )

    def _build_subject(self, name: str, cell: int, reference: int | None = None) -> Row:
        row = self._counts.rates.build_subject(name, cell, reference)
        return row.updated(stage=self.stage) if self.stage else row

    @property
    def stratum_labels(self) -> Sequence[tuple[str, ...]]:
        strata = self._counts.rates.strata
        return strata.labels if strata else ()

    def list_excluded(self) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """Return the attribute and label of each category that `exclude_small` excluded."""
        pairs = zip(self.grouping.labels, self._exclusions, strict=True)
        return [(self.grouping.columns, label) for label, reason in pairs if reason]

    def estimate_rates(self) -> Iterator[Finding]:
        """Yield the selection or scoring rate of every cell."""
        for cell, inference in enumerate(self._rates.to_inferences(null=None)):
            yield Finding.from_inference(
                self._build_subject(self._counts.rates.metric.name, cell), inference
            )

    def estimate_ratios(self) -> Iterator[Finding]:
        """Yield the impact ratio of every cell, with a note if it is below four-fifths."""
        ratios, sizes = self.ratios, self._counts.rates.sample_counts
        note = notes.BELOW_FOUR_FIFTHS if self._reference is None else notes.BELOW_REFERENCE
        references, is_below = ratios.references.tolist(), ratios.ratios[1]
        for cell, inference in enumerate(ratios.infer_ratios()):
            reference = references[cell] if ratios.is_estimable[references[cell]] else None
            row = self._build_subject("impact_ratio", cell, reference)
            row = row.updated(n=sizes[cell], note=note if is_below[cell] else None)
            yield Finding(row, inference)

    def compare_to_benchmarks(self, with_tests: bool) -> Iterator[Finding]:
        """Yield any standardised differences and, `with_tests`, the z scores and shortfalls."""
        ratios, moments = self.ratios, self._counts.score_moments
        cells, by_metric = np.flatnonzero(ratios.is_tested).tolist(), {}
        if cells and with_tests:
            by_metric["standard_deviations"] = ratios.infer_z_scores()
            by_metric["shortfall"] = ratios.infer_shortfalls()
        if cells and moments is not None:
            by_metric["standardised_difference"] = ratios.infer_standardised_differences(moments)
        for name, inferences in by_metric.items():
            rows = (self._build_subject(name, cell, ratios.benchmarks[cell]) for cell in cells)
            # A test statistic never has an interval, so it needs no note for lacking one.
            build_finding = Finding if name == "standard_deviations" else Finding.from_inference
            yield from map(build_finding, rows, inferences)

    def pool_strata(self, overall: ImpactTable) -> tuple[list[Finding], list[Pooling]]:
        """Pool each group's comparison with the benchmark of `overall` over this table's strata."""
        findings, entries, group_count = [], [], self.ratios.group_count
        for group in np.flatnonzero(overall.ratios.is_tested).tolist():
            pair = group, int(overall.ratios.benchmarks[0])
            rows = [overall._build_subject(name, *pair) for name in _POOLED_METRICS]
            if self._counts.results is None:
                findings.append(Finding(rows[0], _NEEDS_GROUPS))
                continue
            pooled = PooledComparison.from_cells(
                *self._counts.results, group_count, pair, self._is_simple
            )
            if pooled is None:
                findings += [Finding(row, _NO_COMMON_STRATUM) for row in rows]
                continue
            inferences = pooled.infer_ratio(), pooled.infer_z_score(), pooled.infer_shortfall()
            findings += map(
                Finding, (replace(row, n=pooled.sample_count) for row in rows), inferences
            )
            units = self._summary.effective_units.reshape(-1, group_count).T[list(pair)]
            entry = Pooling(
                **describe_subject(rows[0]),
                strata=len(pooled.tables.trials),
                people_left_out=rows[0].n - pooled.sample_count,
                ratio_of_mix=pooled.compute_composition_ratio(),
                homogeneity_p_value=pooled.compute_homogeneity_p_value(
                    units[:, (units > 0).all(axis=0)]
                ),
                breslow_day_p_value=pooled.tables.compute_breslow_day_p_value()
                if self._is_simple
                else None,
            )
            entries.append(entry)
        return findings, entries

    def pool_all_pairs(self, stratum_mask: Bools | None = None) -> Iterator[Finding]:
        """Yield the pooled ratio of every two groups, the lower rate over the higher.

        With `stratum_mask`, pool only those strata, and omit the pairs that have no ratio there.
        """
        group_count, labels = self.ratios.group_count, self.grouping.labels
        groups = np.flatnonzero(
            self.ratios.is_compared.reshape(-1, group_count).any(axis=0)
        ).tolist()
        subject = Row("impact_ratio", self.grouping.columns, stage=self.stage)
        if self._counts.results is None:
            yield from [Finding(subject, _NEEDS_GROUPS)] * (stratum_mask is not None)
            return
        partition, selected = self._counts.results
        if stratum_mask is not None:
            row_mask = stratum_mask[partition.blocks // group_count]
            partition, selected = partition.take(row_mask), selected[row_mask]
        for pair in combinations(groups, 2):
            pooled = PooledComparison.from_cells(
                partition, selected, group_count, pair, self._is_simple
            )
            if pooled and np.subtract(*pooled.tables.compute_pooled_rates()) > 0:
                pair = pair[1], pair[0]
                pooled = PooledComparison.from_cells(
                    partition, selected, group_count, pair, self._is_simple
                )
            row = subject.updated(group=labels[pair[0]], reference=labels[pair[1]])
            ratio = pooled.infer_ratio() if pooled else _NO_COMMON_STRATUM
            if stratum_mask is None or not isinstance(ratio, NotEstimable):
                yield Finding(row.updated(n=pooled.sample_count if pooled else 0), ratio)

    def estimate_changes(self, overall: ImpactTable) -> list[Finding]:
        """Return each ratio's change from its baseline stratum.

        All strata use the reference group of `overall`, so that their ratios are comparable.
        """
        strata = self._counts.rates.strata
        if strata is None or max(strata.baseline_indices) < 0 or not overall.ratios.is_pair.any():
            return []
        cells = np.flatnonzero(np.tile(overall.ratios.is_pair, len(strata)))
        references = cells - cells % self.ratios.group_count + overall.ratios.references[0]
        pairs = zip(cells.tolist(), references.tolist(), strict=True)
        rows = [self._build_subject("impact_ratio", *pair) for pair in pairs]
        return estimate_changes(strata, rows, self.ratios.divide_rates(cells, references))

    def list_notes(self) -> Iterator[str]:
        """Yield notes if the group with the highest rate is small, or is not the benchmark."""
        attribute, names = self.grouping.columns, self._table.display_names
        cells = self.ratios.references[0], self.ratios.benchmarks[0]
        highest, benchmark = (names.get_labels(attribute, self.grouping.labels[c]) for c in cells)
        if self._reference is None and self.ratios.is_estimable.any() and self._is_small[cells[0]]:
            yield notes.describe_small_highest([*map(names.get_column, attribute)], highest)
        if highest != benchmark:
            yield notes.describe_benchmark(highest, benchmark)

    def describe_categories(self, result_rows: Sequence[Row]) -> CategoryTable:
        """Return an overall, end-to-end table for `details`, with the ratios in `result_rows`."""
        grouping, ratios, labels = self.grouping, self.ratios, self.grouping.labels
        key = "impact_ratio", grouping.columns, None
        rows = [row for row in result_rows if (row.metric, row.attribute, row.stage) == key]
        benchmark = ratios.benchmarks[0]
        return {
            "attribute": list(grouping.columns),
            "benchmark": None if benchmark == ratios.references[0] else list(labels[benchmark]),
            "reference": None if self._reference is None else list(labels[self._reference]),
            "unknown": grouping.unknown_count,
            "highest": list(labels[ratios.highest[0]]) if rows[0].reference else None,
            "categories": [self._describe_category(group, row) for group, row in enumerate(rows)],
        }

    def _get_rate(self, group: int) -> float | None:
        return None if self._rates.reasons[group] else float(self._rates.estimate.value[group])

    def _describe_category(self, group: int, row: Row) -> Category:
        is_below = bool(self.ratios.ratios[1][group])
        return {
            "group": list(self.grouping.labels[group]),
            "n": row.n,
            "selected": round(self._counts.selected[group]),
            "share": row.n / self._total_size,
            "rate": self._get_rate(group),
            "impact_ratio": row.estimate,
            "low": row.low,
            "high": row.high,
            "p_value": row.p_value,
            "below_four_fifths": None if row.estimate is None else is_below,
            "excluded": self._exclusions[group] is not None,
        }

    def describe_funnels(self, stage_tables: Sequence[ImpactTable]) -> Iterator[Funnel]:
        """Yield each group's counts by stage, with ratios to this end-to-end table's reference."""
        reference = int(self.ratios.references[0])
        for group, entrant_count in enumerate(self.grouping.sample_counts):
            stages, ratios_below_one = [], {}
            for table in stage_tables:
                size = table._counts.rates.sample_counts[group]
                selected, name = table._counts.selected[group], table.stage or ""
                rate, reference_rate = table._get_rate(group), table._get_rate(reference)
                ratio = rate / reference_rate if rate is not None and reference_rate else None
                stage = FunnelStage(
                    stage=name,
                    n=size,
                    undecided=round(entrant_count - size),
                    selected=round(selected),
                    rate=rate,
                    ratio=ratio,
                )
                stages.append(stage)
                if ratio is not None and ratio < 1:
                    ratios_below_one[name] = ratio
                entrant_count = round(size - selected if self._counts.step.adverse else selected)
            worst = min(ratios_below_one, key=ratios_below_one.__getitem__, default=None)
            subject = describe_subject(self._build_subject("impact_ratio", group, reference))
            yield Funnel(**subject, stages=stages, loses_most=worst)


def build_impact_tables(
    table: Dataset,
    steps: Sequence[SelectionStep],
    exclude_small: bool = False,
    to_highest: bool = False,
) -> tuple[list[ImpactTable], list[ImpactTable]]:
    """Return the tables overall and within any strata, each ordered by step and then grouping."""
    overall, stratified = (
        [ImpactTable(table, counts, exclude_small, to_highest) for counts in all_counts]
        for all_counts in count_selections(table, steps)
    )
    return overall, stratified


def measure_impact(
    table: Dataset, options: ImpactOptions, steps: Sequence[SelectionStep]
) -> tuple[list[Row], list[str], Details]:
    """Return the rows, notes and details of `impact`. `steps` comes from `list_steps`."""
    step, level, grouping_count, median = steps[0], options.level, len(table.groupings), None
    if step.is_median and step.threshold is not None:
        median = table.value_columns["score"].convert_scale(step.threshold)
    cell_count = _validate_cell_count(table, len(steps))
    overall, stratified = build_impact_tables(table, steps, options.exclude_small)
    end_to_end = overall[:grouping_count]
    rows = _build_table_rows(overall, level, with_tests=table.strata is None)
    impact = Impact(
        rate_metric=step.rate_metric.name,
        median=median,
        people=table.sample_count,
        tables=[impact_table.describe_categories(rows) for impact_table in end_to_end],
    )
    details = Details(impact=impact)
    messages = [note for impact_table in end_to_end for note in impact_table.list_notes()]
    if len(steps) > 1:
        impact["funnels"] = [
            funnel
            for index, impact_table in enumerate(end_to_end)
            for funnel in impact_table.describe_funnels(overall[index::grouping_count][1:])
        ]
        messages += notes.describe_undecided(impact["funnels"])
    if table.strata is not None:
        impact["pooling"], test_count = [], _count_comparisons(overall)[1]
        for findings, entries in map(ImpactTable.pool_strata, stratified, overall):
            rows += [build_row(finding, level, test_count) for finding in findings]
            impact["pooling"] += entries
        with_tests = cell_count <= _MAX_TESTED_CELLS
        rows += _build_table_rows(stratified, level, with_tests)
        rows += _build_change_rows(overall, stratified, level)
        details |= describe_strata(table)
        details["heterogeneity"] = [
            Heterogeneity(
                **describe_subject(parse_subject(e)),
                metric="impact_ratio",
                strata=e["strata"],
                p_value=p_value,
            )
            for e in impact["pooling"]
            if (p_value := e["homogeneity_p_value"]) is not None
        ]
        messages += [] if with_tests else [notes.MANY_STRATA]
    for grouping in table.groupings:
        count = grouping.unknown_count
        rows.append(Row("unknown_count", grouping.columns, estimate=float(count), n=count))
    if median is not None:
        messages.append(notes.describe_median(median, step.adverse != bool(options.reverse_score)))
    messages += [] if _is_simple_sample(table) else [notes.NOT_EXACT]
    return rows, [*messages, notes.NOT_LEGAL], details


def supports_impact_ratios(models: Sequence[Model]) -> bool:
    """Return whether there are models, and all of them make binary decisions."""
    return bool(models) and all(
        "decision" in m.capabilities and m.classes == (None,) for m in models
    )


def measure_model_impact(
    table: Dataset, options: AuditOptions, model: Model, adverse: bool
) -> list[Row]:
    """Return the impact ratios of the decisions of `model`, as `impact` would report them.

    If `adverse`, they compare the proportions that get a negative decision.
    """
    model.require_threshold()
    overall, stratified = build_impact_tables(table, [SelectionStep(adverse, model=model)])
    rows = build_ratio_rows(overall, options.level) + build_ratio_rows(stratified, options.level)
    rows += _build_change_rows(overall, stratified, options.level)
    return [replace(row, model=model.label) for row in rows]


def _validate_cell_count(table: Dataset, step_count: int) -> int:
    """Return the number of rates within strata, or raise `InputError` if it is too large."""
    group_count = sum(len(grouping.labels) for grouping in table.groupings)
    cell_count = len(table.strata or ()) * group_count * step_count
    if cell_count > _MAX_CELLS:
        raise InputError(
            f"Strata, categories and stages make {cell_count:,} rates, and the limit is "
            f"{_MAX_CELLS:,}. Give a coarser column as by, or one sensitive column at a time."
        )
    return cell_count


def _count_comparisons(tables: Sequence[ImpactTable]) -> tuple[int, int]:
    """Return the numbers of intervals and of tests in the family that `tables` form."""
    counts = [table.ratios.count_comparisons() for table in tables]
    return sum(intervals for intervals, _ in counts), sum(tests for _, tests in counts)


def build_ratio_rows(tables: Sequence[ImpactTable], level: float) -> list[Row]:
    """Return the rows of the impact ratios of `tables`, adjusted as one family."""
    counts = _count_comparisons(tables)
    return [build_row(f, level, *counts) for table in tables for f in table.estimate_ratios()]


def _build_change_rows(
    overall: Sequence[ImpactTable], stratified: Sequence[ImpactTable], level: float
) -> list[Row]:
    changes = map(ImpactTable.estimate_changes, stratified, overall)
    return build_rows([finding for findings in changes for finding in findings], level)


def _build_table_rows(tables: Sequence[ImpactTable], level: float, with_tests: bool) -> list[Row]:
    """Return the rates, then the ratios, then the comparisons with the benchmarks."""
    rows = build_rows([finding for table in tables for finding in table.estimate_rates()], level)
    rows += build_ratio_rows(tables, level)
    test_count = _count_comparisons(tables)[1]
    for table in tables:
        rows += [build_row(f, level, test_count) for f in table.compare_to_benchmarks(with_tests)]
    return rows
