"""The statutory pay figures, overall and in each category, and the like-for-like gaps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._analyses import Estimation
from evenhand._analyses.audit import measure_metrics
from evenhand._analyses.breakdown import UNSTRATIFIED, Breakdown, describe_strata
from evenhand._analyses.findings import Finding, PartialResult, build_rows, compare_strata
from evenhand._analyses.limits import list_limit_entries, parse_limits
from evenhand._analyses.pay.payroll import open_payroll, prepare_payroll
from evenhand._analyses.people import compare_people
from evenhand._arrays import Floats, Ints, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Grouping, Strata
from evenhand._metrics import Metric
from evenhand._metrics.catalog import (
    BONUS_GAPS,
    BONUS_SHARE,
    FLAGGED_GAP,
    PAY_GAPS,
    QUARTILE_SHARE,
    QUARTILES,
)
from evenhand._options import AuditOptions, PayOptions
from evenhand._phrasing import spell_count
from evenhand._results import notes
from evenhand._results.document import Row, describe_subject
from evenhand._stats.averages import (
    CellDistributions,
    estimate_log_means,
    estimate_log_medians,
    estimate_proportions,
)
from evenhand._stats.intervals import IntervalEstimate, TransformedInterval, convert_log_to_percent
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, Sums
from evenhand.details import Pay

_ADJUSTED_GAPS = ("explained_gap_percent", "adjusted_gap_percent")
# The proportion of the people, on either side of a quartile's edge, who show the groups' mix there.
_EDGE_WINDOW = 0.08


def open_table(data: object, options: PayOptions) -> Dataset:
    is_gated = any(name.startswith(_ADJUSTED_GAPS) for name, _ in list_limit_entries(options.gate))
    verdict = "A gate on a like-for-like gap" if is_gated else None
    return open_payroll(data, options, verdict or ("Expected pay" if options.people else None))


def estimate_table(table: Dataset, options: PayOptions) -> Estimation:
    table = prepare_payroll(table)
    gaps = PAY_GAPS + (BONUS_GAPS if "bonus" in table.load_rows().values else ())
    available = [gap.name for gap in gaps] + [*_ADJUSTED_GAPS] * bool(table.features)
    limits = parse_limits(options.gate, available, options.baseline is not None)
    estimation = build_estimation(table, measure_pay(table, options), options.level)
    people = compare_people(table, options) if options.people else None
    return replace(estimation, limits=limits, people=people)


def measure_pay(
    table: Dataset, options: PayOptions, extra_metrics: Sequence[str] = ()
) -> PartialResult:
    """Return the statutory figures, the like-for-like gaps, and an audit's `extra_metrics`."""
    measured = PartialResult(details=describe_strata(table) if table.strata else {})
    for strata in [None, table.strata] if table.strata else [None]:
        for grouping, codes in zip(table.groupings, table.load_rows().groups, strict=True):
            measured = sum(
                _GroupingFigures(table, strata, grouping, codes).measure_figures(), measured
            )
    # The search for segments goes with the gap in amounts.
    names = dict.fromkeys([*_ADJUSTED_GAPS, "adjusted_gap", *extra_metrics])
    if not table.features:
        return measured + PartialResult(
            notes=[notes.NO_NAMED_FEATURES] * (options.features is None)
        )
    return measured + audit_pay(table, options, list(names), discover=None)


def audit_pay(
    table: Dataset, options: PayOptions, names: Sequence[str], discover: bool | None = False
) -> PartialResult:
    shared = {key: getattr(options, key) for key in ("sensitive", "level", "seed", "by", "where")}
    return measure_metrics(
        table, AuditOptions(outcome=options.pay, discover=discover, **shared), names
    )


def build_estimation(table: Dataset, measured: PartialResult, level: float) -> Estimation:
    return Estimation(
        table=table,
        rows=build_rows(measured.findings, level),
        notes=measured.notes,
        details=measured.details,
        adverse=False,
        summarize=lambda rows: {"pay": flag_categories(rows)},
    )


def flag_categories(rows: Sequence[Row]) -> Pay:
    """Flag each category whose mean gap, of either sign and any precision, reaches 5%."""
    return {
        "threshold": FLAGGED_GAP,
        "categories": [
            {
                **describe_subject(row),
                "flagged": None
                if row.estimate is None
                else round(abs(row.estimate), 9) >= FLAGGED_GAP,
            }
            for row in rows
            if row.metric == PAY_GAPS[0].name and row.stratum is not None
        ],
    }


@dataclass(frozen=True, eq=False)
class _GroupingFigures:
    """The groups of one grouping, in each of the `strata` or else in the whole table."""

    table: Dataset
    strata: Strata | None
    grouping: Grouping
    codes: Ints

    def measure_figures(self) -> Iterator[PartialResult]:
        values, everyone = self.table.load_rows().values, self._build_partition(self.codes)
        yield from self._measure_gaps(PAY_GAPS, values["outcome"], self.codes, "")
        if "bonus" in values:
            has_bonus = values["bonus"] > 0
            bonus, codes = (
                np.where(has_bonus, values["bonus"], 1.0),
                np.where(has_bonus, self.codes, -1),
            )
            yield from self._measure_gaps(BONUS_GAPS, bonus, codes, " with a bonus")
            shares = estimate_proportions(Sums.from_ratios({0: Ratio(has_bonus)}, everyone)[0])
            shares = shares.exclude_where(self._head_counts == 0, "the group has no rows")
            shares = shares.exclude_where(
                self._head_counts < self.table.min_group_size, self._withheld_reason
            )
            rows = (self._build_row(BONUS_SHARE, *pair) for pair in enumerate(self._head_counts))
            yield PartialResult(list(map(Finding.from_inference, rows, shares.to_inferences(None))))
        yield PartialResult(list(self._measure_quartiles(values["outcome"])))

    @property
    def _group_count(self) -> int:
        return len(self.grouping.labels)

    @cached_property
    def _by_stratum(self) -> Partition:
        breakdown = Breakdown(self.strata) if self.strata else UNSTRATIFIED
        return breakdown.partition_by_stratum(self.table.load_rows())

    @cached_property
    def _head_counts(self) -> Floats:
        return self._count_people(self.codes)

    @property
    def _withheld_reason(self) -> str:
        return f"figures of under {spell_count(self.table.min_group_size)} people are withheld"

    def _count_people(self, codes: Ints) -> Floats:
        partition = self._build_partition(codes)
        return self.table.load_rows().count_persons(
            np.where(codes < 0, -1, partition.blocks), partition.block_count
        )

    def _build_partition(self, codes: Ints) -> Partition:
        return self._by_stratum.split_blocks(codes, self._group_count)

    def _build_row(self, metric: Metric, cell: int, people: float) -> Row:
        stratum, group = divmod(cell, self._group_count)
        return Row(
            metric.name,
            self.grouping.columns,
            self.grouping.labels[group],
            self.grouping.labels[self.grouping.reference_index] if metric.form == "gap" else None,
            n=round(people),
            stratum=self.strata.labels[stratum] if self.strata else None,
        )

    def _measure_gaps(
        self, metrics: Sequence[Metric], amounts: Floats, codes: Ints, qualifier: str
    ) -> Iterator[PartialResult]:
        partition = self._build_partition(codes)
        people, (group_cells, reference_cells) = (
            self._count_people(codes),
            self.grouping.list_comparisons(partition.block_count),
        )
        # With nobody at all to rank, everyone stands in, and no figure is given.
        partition = partition if people.any() else self._build_partition(self.codes)
        averages: Sequence[Callable[[Floats, Partition], IntervalEstimate]] = (
            estimate_log_means,
            estimate_log_medians,
        )
        for metric, average in zip(metrics, averages, strict=True):
            logs = average(amounts, partition)
            lacks_interval = np.broadcast_to(logs.lacks_interval, len(people))
            gaps = TransformedInterval.from_negation(
                convert_log_to_percent(logs[group_cells] - logs[reference_cells])
            )
            gaps = replace(
                gaps, lacks_interval=lacks_interval[group_cells] | lacks_interval[reference_cells]
            )
            for side, name in ((group_cells, "group"), (reference_cells, "reference group")):
                gaps = gaps.exclude_where(people[side] == 0, f"the {name} has nobody{qualifier}")
            gaps = gaps.exclude_where(
                np.minimum(people[group_cells], people[reference_cells])
                < self.table.min_group_size,
                self._withheld_reason,
            )
            sizes = people[group_cells] + people[reference_cells]
            rows = [self._build_row(metric, *pair) for pair in zip(group_cells, sizes, strict=True)]
            if self.strata:
                yield compare_strata(self.strata, rows, gaps)
            else:
                yield PartialResult(list(map(Finding.from_inference, rows, gaps.to_inferences())))

    def _measure_quartiles(self, pay: Floats) -> Iterator[Finding]:
        """A quartile's edges are estimated too, which adds a term for each to a row's score."""
        stratum_cells = self._by_stratum.split_blocks(np.minimum(self.codes, 0), 1)
        ranking, totals = (
            CellDistributions(pay, stratum_cells),
            stratum_cells.sum_by_block(stratum_cells.sample_count),
        )
        edges = np.outer(np.arange(5) / 4, np.ones(stratum_cells.block_count))
        if self.table.load_rows().sample.weights is None:
            # Whole people, in quarters that are as equal as can be.
            edges = safe_divide(np.ceil(edges * totals), totals)
        below = list(map(ranking.compute_fractions_below, edges))
        near_edge = [
            ranking.compute_fractions_below(e + _EDGE_WINDOW)
            - ranking.compute_fractions_below(e - _EDGE_WINDOW)
            for e in edges
        ]

        def compute_group_share(member: Floats, row_weights: Floats) -> Floats:
            weights = stratum_cells.sample_weight * row_weights
            shares = safe_divide(
                stratum_cells.sum_by_block(weights * member), stratum_cells.sum_by_block(weights)
            )
            return np.asarray(shares[stratum_cells.blocks])

        people = self._head_counts.reshape(-1, self._group_count)
        is_too_small = (people > 0) & (people < self.table.min_group_size)
        # Beside one other group, a few people's quartiles follow from that group's shares.
        is_too_small |= (
            is_too_small.any(axis=1) & ((people >= self.table.min_group_size).sum(axis=1) < 2)
        )[:, None]
        for quartile, name in enumerate(QUARTILES):
            inside = below[quartile + 1] - below[quartile]
            for group in range(self._group_count):
                member = 1.0 * (self.codes == group)
                group_share = compute_group_share(member, inside)
                score = (member - group_share) * inside
                for edge, sign in ((quartile, -1), (quartile + 1, 1)):
                    edge_error = below[edge] - edges[edge][stratum_cells.blocks]
                    score += (
                        sign
                        * (group_share - compute_group_share(member, near_edge[edge]))
                        * edge_error
                    )
                summary = Sums.from_ratios(
                    {0: Ratio(member * inside, inside, score)}, stratum_cells
                )[0]
                shares = estimate_proportions(summary).exclude_where(
                    is_too_small[:, group], self._withheld_reason
                )
                shares = shares.exclude_where(summary.total_weight <= 0, "the quartile has nobody")
                for stratum, inference in enumerate(shares.to_inferences(None)):
                    cell = stratum * self._group_count + group
                    row = self._build_row(QUARTILE_SHARE, cell, summary.sample_count[stratum])
                    yield Finding.from_inference(replace(row, outcome_class=name), inference)
