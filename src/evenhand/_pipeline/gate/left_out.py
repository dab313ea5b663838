"""How far the rows that were left out, for a blank value or group, could move a comparison."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from evenhand._analyses.breakdown import map_parts
from evenhand._arrays import Floats, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._metrics import get_metric
from evenhand._pipeline.gate.comparisons import GatedRow
from evenhand._stats.intervals import Interval

# An amount that is left out is taken to lie within this many standard deviations of the mean.
_AMOUNT_DEVIATIONS = 2


@dataclass(frozen=True, eq=False)
class LeftOutRows:
    """`read_values` gives the value that is compared, or NaN, for each of some rows."""

    table: Dataset
    read_values: Callable[[Rows], Floats]

    @cached_property
    def _totals(self) -> list[Floats]:
        """For each grouping, shape (4, groups + 1): the mass with a value, that value's sum and
        sum of squares, and the mass with none. The last column is the unknown group."""
        sizes = [len(grouping.labels) + 1 for grouping in self.table.groupings]
        sum_part = partial(_sum_part, self.read_values, sizes)
        parts = map_parts(self.table.present_row_loaders, sum_part, "Counting rows left out")
        return [np.sum(totals, axis=0) for totals in zip(*parts, strict=True)]

    def widen(self, gated: GatedRow, is_rate: bool, rivals: Sequence[tuple[str, ...]]) -> Interval:
        """Return the interval of `gated` as far out as those rows could put it.

        If it `is_rate`, it compares the values' means, and the bound is exact. A ratio of rates is
        to the highest of the `rivals`.
        """
        row, interval = gated.row, gated.interval
        assert interval is not None
        index = [grouping.columns for grouping in self.table.groupings].index(row.attribute)
        labels, totals = self.table.groupings[index].labels, self._totals[index]
        if not totals[3].any() and (self.table.membership or not totals[0, -1]):
            return interval
        pair = [labels.index(group) for group in (row.group, row.reference) if group]
        if not is_rate or self.table.membership:
            return self._widen_roughly(gated, interval, totals, pair)
        (weight, positives, _, blank), unknown = totals[:, :-1], totals[:, -1]
        blank, rates = blank + unknown[3], safe_divide(positives, weight)
        lowest = safe_divide(positives, weight + blank + unknown[0] - unknown[1])
        highest = safe_divide(positives + blank + unknown[1], weight + blank + unknown[1])
        group, reference = pair
        if get_metric(row.metric).is_ratio:
            others = [labels.index(rival) for rival in rivals if rival != row.group] or pair
            factor = lowest[group] / rates[group] * rates[others].max() / highest[others].max()
            if group == reference:  # Its ratio is cut at 1, which hides its lead over the next.
                return min(interval[0], lowest[group] / highest[others].max()), interval[1]
            return interval[0] * factor, interval[1]
        max_fall, max_rise = rates - lowest, highest - rates
        return (
            interval[0] - max_fall[group] - max_rise[reference],
            interval[1] + max_rise[group] + max_fall[reference],
        )

    def _widen_roughly(
        self, gated: GatedRow, interval: Interval, totals: Floats, pair: Sequence[int]
    ) -> Interval:
        """A gap can move by the proportion left out of either group, times the values' range."""
        weight, total, squares, blank = totals.sum(axis=1)
        metric, mean = get_metric(gated.row.metric), total / weight
        if self.table.membership:
            proportion = blank / (weight + blank)
        elif not pair:
            proportion = (blank + totals[0, -1]) / (weight + blank)
        else:
            missing = totals[3, pair] + totals[3, -1] + totals[0, -1]
            grouping = next(g for g in self.table.groupings if g.columns == gated.row.attribute)
            # A rate such as `tpr` rests on some of a group's rows only.
            used = min(gated.row.n / sum(grouping.sample_counts[group] for group in pair), 1)
            proportion = safe_divide(missing, missing + used * totals[0, pair]).max()
        is_amount = not math.isclose(squares, total) and metric.unit in (
            "outcome",
            "percent",
            "score",
        )
        deviation = math.sqrt(max(squares / weight - mean**2, 0))
        shift = proportion * (2 * _AMOUNT_DEVIATIONS * deviation if is_amount else 1)
        if metric.is_ratio:
            factor = math.exp(min(shift / max(deviation**2, 1e-9), 100))
            return interval[0] / factor, interval[1] * factor
        if metric.unit == "percent":
            log_base = self.table.value_columns["outcome"].log_base
            shift *= 100 * (math.log(log_base) if log_base else 1 / max(abs(mean), 1e-300))
        return interval[0] - shift, interval[1] + shift


def _sum_part(
    read_values: Callable[[Rows], Floats], sizes: Sequence[int], rows: Rows
) -> list[Floats]:
    values = read_values(rows)
    has_value = (rows.values["is_complete"] == 1) & ~np.isnan(values)
    values = np.where(has_value, values, 0.0)
    terms = np.array([has_value, values, values**2, ~has_value]) * rows.sample.sample_weight
    return [
        np.array([np.bincount(codes % size, term, size) for term in terms])
        for codes, size in zip(rows.groups, sizes, strict=True)
    ]
