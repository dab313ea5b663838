"""Fairness limits evaluated for a rule: approximately for tuning, and exactly for verification.

A comparison's utilization is the proportion of its limit that its confidence bound takes up. The
limit holds if the utilization is at most 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import permutations

import numpy as np

from evenhand._analyses.findings import Finding
from evenhand._analyses.group_sums import get_group_metric
from evenhand._arrays import Bools, Floats, Ints, safe_divide, sum_by_code
from evenhand._data.rows import Grouping, Rows
from evenhand._metrics import METRICS
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._metrics.catalog import IMPACT_RATIO
from evenhand._results.document import Row
from evenhand._stats.averages import estimate_proportions
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.impact_ratios import ImpactRatios
from evenhand._stats.intervals import (
    Inference,
    StudentInterval,
    compute_critical_value,
    compute_simultaneous_level,
)
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, Sums
from evenhand.details import GroupChange

# The confusion matrix as four rows: true and false negative, then false and true positive.
_CONFUSION_ROWS = ObservedRows(
    outcome=np.array([0, 1, 0, 1]) > 0, selected=np.array([0, 0, 1, 1]) > 0
)


def list_limitable_metrics() -> list[str]:
    """Return the gaps that depend only on decisions and outcomes, and the impact ratio."""
    gaps = (m for m in METRICS.values() if (m.family, m.form) == ("model", "gap"))
    return [
        *(m.name for m in gaps if "decision" in m.needs and "score" not in m.needs),
        IMPACT_RATIO,
    ]


def get_rate_metric(name: str) -> GroupMetric:
    """Return the rate that the limited metric `name` compares between groups."""
    return get_group_metric("selection_rate" if name == IMPACT_RATIO else name).source


def _get_rate_terms(name: str, observed: ObservedRows) -> Ratio:
    ratio = get_rate_metric(name).terms(observed)
    assert isinstance(ratio, Ratio)
    return ratio


@cache
def _get_confusion_terms(name: str) -> tuple[Floats, Floats]:
    """Return the numerator and denominator of a rate at each of `_CONFUSION_ROWS`."""
    ratio = _get_rate_terms(name, _CONFUSION_ROWS)
    denominator = np.ones(4) if ratio.denominator is None else ratio.denominator * 1.0
    return ratio.numerator * 1.0, denominator


def encode_cells(groups: Sequence[Ints], group_counts: Sequence[int]) -> Ints:
    """Return each row's key for its combination of sensitive columns, where unknown is a value."""
    keys = groups[0] + 1
    for codes, group_count in zip(groups[1:], group_counts[1:], strict=True):
        keys = keys * (group_count + 1) + codes + 1
    return keys


class FairnessLimits:
    """The `limits`, by metric name, as smooth functions of a rule's selections from `rows`.

    A cell is a combination of the sensitive columns. A rule enters as `selected`, the weight that
    it selects, of shape (..., cells, 2), where the last axis is the outcome.

    Attributes:
        cell_keys: The key from `encode_cells` of each occupied cell.
        row_cells: Each row's cell.
        cell_outcomes: Twice each row's cell, plus its outcome.
        weights: The total weight, of shape (cells, 2). `squared_weights` is alike.
        is_complete: Whether all sensitive columns of a cell are known.
        cell_groups: For each grouping, the group of each cell, or -1.
        groups: The grouping index and group code of every occupied group.
        pairs: For each limit, two arrays of indices into `groups` that list its comparisons.
        level: The confidence level at which all comparisons hold simultaneously.
        z: The critical value for the margins of error.
    """

    def __init__(
        self,
        limits: Mapping[str, float],
        groupings: Sequence[Grouping],
        rows: Rows,
        level: float,
        adverse: bool,
    ) -> None:
        self.limits, self.groupings, self.rows, self.adverse = limits, groupings, rows, adverse
        group_counts = [len(g.labels) for g in groupings if len(g.columns) == 1]
        row_keys = encode_cells(rows.groups[: len(group_counts)], group_counts)
        is_occupied = np.bincount(row_keys) > 0
        self.cell_keys = np.flatnonzero(is_occupied)
        self.row_cells = (np.cumsum(is_occupied) - 1)[row_keys]
        self.is_positive = rows.values["outcome"] == 1
        self.cell_outcomes = 2 * self.row_cells + self.is_positive
        self.weights = self.squared_weights = self.sum_selected(1.0)
        if rows.sample.weights is not None:
            self.squared_weights = self.sum_selected(rows.sample.weights)
        codes = (
            np.array(np.unravel_index(self.cell_keys, [count + 1 for count in group_counts])) - 1
        )
        self.is_complete: Bools = np.all(codes >= 0, axis=0)
        joint = np.where(self.is_complete, np.ravel_multi_index(codes.clip(0), group_counts), -1)
        self.cell_groups: list[Ints] = [*codes, joint][: len(groupings)]
        self.groups = [
            (index, int(group))
            for index, groups in enumerate(self.cell_groups)
            for group in np.unique(groups[groups >= 0])
        ]
        self._indicators = np.array([self.cell_groups[i] == g for i, g in self.groups], float)
        self.pairs = {name: self._list_pairs(name) for name in limits}
        comparison_count = sum(len(first) for first, _ in self.pairs.values()) // 2
        self.level = compute_simultaneous_level(level, max(comparison_count, 1))
        self.z = compute_critical_value(self.level)

    def _list_pairs(self, name: str) -> Ints:
        """List each pair in both orders. Any group may have the highest rate of an impact ratio."""
        pairs = [
            (a, b)
            for (a, (i, first)), (b, (j, second)) in permutations(enumerate(self.groups), 2)
            if i == j
            and (name == IMPACT_RATIO or self.groupings[i].reference_index in (first, second))
        ]
        return np.array(pairs, int).reshape(-1, 2).T

    @cached_property
    def reference_cell(self) -> int:
        """The cell of the reference groups or, if that is empty, the largest complete cell."""
        matches = self.cell_groups[-1] == self.groupings[-1].reference_index
        complete_weights = self.weights.sum(axis=1) * self.is_complete
        return int(np.argmax(matches if matches.any() else complete_weights))

    @property
    def compared_cells(self) -> list[int]:
        """The complete cells other than `reference_cell`."""
        return [c for c in np.flatnonzero(self.is_complete).tolist() if c != self.reference_cell]

    def sum_selected(self, decisions: Floats | Bools | float) -> Floats:
        """Return `selected` for the `decisions` of the rows, which may be fractional."""
        weights = self.rows.sample.sample_weight * decisions
        return sum_by_code(self.cell_outcomes, weights, 2 * len(self.cell_keys)).reshape(-1, 2)

    def compute_rates(self, name: str, selected: Floats, by_group: bool = True) -> Floats:
        """Return the rates behind limit `name` and their variances, in shape (2, ..., groups).

        Unless `by_group`, the last axis is cells. An empty denominator gets the largest variance.
        """
        totals = selected, self.weights, self.squared_weights
        selected, weights, squares = (self._indicators @ t if by_group else t for t in totals)
        confusion = np.concatenate([weights - selected, selected], axis=-1)
        numerator, denominator = (confusion @ terms for terms in _get_confusion_terms(name))
        rate = safe_divide(numerator, denominator)
        rate = 1 - rate if name == IMPACT_RATIO and self.adverse else rate
        trials = denominator * weights.sum(axis=-1) / squares.sum(axis=-1)
        # The Agresti-Coull centre keeps the variance of a rate near 0 or 1 from vanishing.
        centre = (rate * trials + self.z**2 / 2) / (trials + self.z**2)
        return np.array([rate, centre * (1 - centre) / np.maximum(trials, 1)])

    def compare_rates(self, name: str, first: Floats, second: Floats, z: float) -> Floats:
        """Return the utilization of limit `name` by the excess of rates `first` over `second`."""
        limit, (rate, variance), (other_rate, other_variance) = self.limits[name], first, second
        if name != IMPACT_RATIO:
            return np.asarray((rate - other_rate + z * np.sqrt(variance + other_variance)) / limit)
        margin = z * np.sqrt(limit**2 * variance + other_variance)
        highest = np.maximum(rate, 1e-9)
        return np.asarray((highest - other_rate + margin) / ((1 - limit) * highest))

    def compute_utilizations(self, selected: Floats, with_margin: bool = True) -> Floats:
        """Return the utilization of every comparison, in shape (..., comparisons)."""
        utilizations, z = [], self.z if with_margin else 0.0
        for name, (first, second) in self.pairs.items():
            rates = self.compute_rates(name, selected)
            utilizations.append(self.compare_rates(name, rates[..., first], rates[..., second], z))
        return np.concatenate(utilizations, axis=-1)

    def split_utilizations(self, selected: Floats) -> tuple[Floats, Floats]:
        """Return the parts of the utilizations from the point estimates and from the margins."""
        estimates = self.compute_utilizations(selected, with_margin=False)
        return estimates, self.compute_utilizations(selected) - estimates

    def get_comparison(self, index: int) -> tuple[str, list[tuple[int, int]]]:
        """Return the metric name of comparison `index`, and its two entries of `groups`."""
        name, pair = [(n, pair) for n, pairs in self.pairs.items() for pair in pairs.T][index]
        return name, [self.groups[member] for member in pair]

    def mask_compared_rows(self, index: int) -> list[Bools]:
        """Return the rows in the denominators of comparison `index`, more selected group first."""
        name, groups = self.get_comparison(index)
        numerator, denominator = (terms.reshape(2, 2) for terms in _get_confusion_terms(name))
        is_counted = denominator.sum(axis=0)[self.is_positive.astype(int)] > 0
        masks = [is_counted & (self.rows.groups[i] == group) for i, group in groups]
        counts_rejections = numerator[0].sum() > numerator[1].sum()
        return (
            masks[::-1] if counts_rejections or (name == IMPACT_RATIO and self.adverse) else masks
        )

    def compute_selection_rate(self, selected: Floats) -> Floats:
        """Return the overall selection rate, in shape (...)."""
        return np.asarray(selected.sum(axis=(-2, -1)) / self.weights.sum())

    def compute_utility(self, selected: Floats, cost: float) -> Floats:
        """Return the weighted mean of decision × (outcome − `cost`), in shape (...)."""
        return np.asarray(selected.sum(axis=-2) @ [-cost, 1 - cost] / self.weights.sum())


class RuleEvidence:
    """Estimates for the `current` and `proposed` decisions, with the intervals of an audit.

    `rule_index` is 0 for the current rule and 1 for the proposed one. The rows are collapsed once,
    by cell, outcome and both decisions.
    """

    def __init__(self, limits: FairnessLimits, current: Bools, proposed: Bools) -> None:
        codes = limits.cell_outcomes * 4 + (np.uint8(2) * current + proposed)
        partition = Partition.from_sample(limits.rows.sample)
        self._partition, codes = partition.collapse_rows(codes, limits.weights.size * 4)
        self._limits, self._cells = limits, codes // 8
        self._rules = [ObservedRows(codes & 4 > 0, codes & bit > 0) for bit in (2, 1)]
        self._is_added, self._is_removed = codes & 3 == 1, codes & 3 == 2

    def _partition_by_group(self, grouping_index: int) -> tuple[Partition, list[int]]:
        """Return the partition by one grouping, and the codes of its occupied groups."""
        limits = self._limits
        codes = limits.cell_groups[grouping_index][self._cells]
        partition = self._partition.split_blocks(
            codes, len(limits.groupings[grouping_index].labels)
        )
        return partition, [group for index, group in limits.groups if index == grouping_index]

    def _estimate_metric(
        self, name: str, grouping_index: int, rule_index: int
    ) -> list[tuple[int, int | None, Inference | NotEstimable]]:
        """Return the group, reference and inference of each rate, gap or ratio named `name`."""
        metric, observed = get_rate_metric(name), self._rules[rule_index]
        partition, groups = self._partition_by_group(grouping_index)
        if name == IMPACT_RATIO and self._limits.adverse:
            observed = replace(observed, selected=~observed.selected)
        sums = metric.compute_sums([observed], partition)
        rates, summary = metric.compute_values(sums), sums[0, "value"]
        if name == IMPACT_RATIO:
            selected = summary.estimate.value * summary.sample_count
            ratios = ImpactRatios(
                rates, summary, selected, [None] * partition.block_count, None, False
            )
            inferences = ratios.infer_ratios()
            return [(group, int(ratios.highest[0]), inferences[group]) for group in groups]
        if name == metric.name:
            inferences = rates.to_inferences(null=None)
            return [(group, None, inferences[group]) for group in groups]
        reference = self._limits.groupings[grouping_index].reference_index
        others = [group for group in groups if group != reference]
        gaps = rates[np.array(others, int)] - rates[np.full(len(others), reference)]
        return [
            (g, reference, gap) for g, gap in zip(others, gaps.to_inferences(None), strict=True)
        ]

    @cached_property
    def utilization(self) -> float:
        """The proposed rule's largest utilization. It is infinite if an interval is missing."""
        utilization = 0.0
        for name, limit in self._limits.limits.items():
            for grouping_index in range(len(self._limits.groupings)):
                for _, _, inference in self._estimate_metric(name, grouping_index, 1):
                    if isinstance(inference, NotEstimable) or inference.interval is None:
                        return np.inf
                    low, high = inference.interval(self._limits.level)
                    bound = (
                        (1 - low) / (1 - limit) if name == IMPACT_RATIO else max(-low, high) / limit
                    )
                    utilization = max(utilization, bound)
        return utilization

    def list_group_findings(self, rule_index: int, label: str) -> Iterator[Finding]:
        """Yield the limited metrics, the selection rate and the rates behind the limits."""
        limited = self._limits.limits
        names = dict.fromkeys(
            [*limited, "selection_rate", *(get_rate_metric(n).name for n in limited)]
        )
        for index, grouping in enumerate(self._limits.groupings):
            for name in names:
                for group, reference, inference in self._estimate_metric(name, index, rule_index):
                    count = sum(
                        grouping.sample_counts[g] for g in {group, reference} if g is not None
                    )
                    row = Row(name, grouping.columns, grouping.labels[group], n=count, model=label)
                    if reference is not None:
                        row = row.updated(reference=grouping.labels[reference])
                    yield Finding(row, inference)

    def list_overall_findings(
        self, name: str, labels: Sequence[str], fold_count: int | None
    ) -> Iterator[Finding]:
        """Yield rate `name` over all rows for the rules in `labels`, and their paired difference.

        Decisions that were cross-fitted on `fold_count` folds share the noise of their fits, so the
        difference gets the correction of Nadeau and Bengio (2003), "Inference for the
        generalization error".
        """
        metric, sample_count = get_rate_metric(name), round(self._partition.sample_count.sum())
        sums = metric.compute_sums(self._rules, self._partition)
        for index, label in enumerate(labels):
            [inference] = metric.compute_values(sums, index).to_inferences(null=None)
            yield Finding(Row(name, (), n=sample_count, model=label), inference)
        if len(labels) < 2:
            return
        # Rows on which the rules agree cancel, so only the discordant rows carry information.
        old, new = (_get_rate_terms(name, observed).numerator > 0 for observed in self._rules)
        discordant = Sums.from_ratios(
            {"up": Ratio(new & ~old), "down": Ratio(old & ~new)}, self._partition
        )
        difference = estimate_proportions(discordant["up"]) - estimate_proportions(
            discordant["down"]
        )
        if fold_count:
            extra_variance = difference.estimate.variance * fold_count / (fold_count - 1)
            difference = StudentInterval(
                difference.estimate.add_variance(extra_variance), difference.limits
            )
        row = Row(f"{name}_difference", (), n=sample_count, model=labels[1])
        yield Finding(row, difference.to_inferences(null=None)[0])

    def count_changes(self) -> Iterator[GroupChange]:
        """Yield, for each group, the numbers of people newly selected and no longer selected."""
        for index, grouping in enumerate(self._limits.groupings):
            partition, groups = self._partition_by_group(index)
            added = partition.sum_by_block(partition.sample_count * self._is_added)
            removed = partition.sum_by_block(partition.sample_count * self._is_removed)
            for group in groups:
                yield {
                    "attribute": list(grouping.columns),
                    "group": list(grouping.labels[group]),
                    "n": grouping.sample_counts[group],
                    "added": round(added[group]),
                    "removed": round(removed[group]),
                }
