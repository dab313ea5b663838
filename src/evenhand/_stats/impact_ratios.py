"""Comparisons of selection rates: within each stratum, and pooled over strata.

A simple sample is one with no weights or clusters.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide, sum_by_code
from evenhand._stats.averages import estimate_means
from evenhand._stats.contingency import ContingencyTables
from evenhand._stats.estimate import Estimate, NotEstimable, Values
from evenhand._stats.intervals import (
    Inference,
    IntervalEstimate,
    ScoreInterval,
    StudentInterval,
    compute_ratio_lower_bound,
    compute_two_sided_p,
    compute_wald_inference,
    divide_proportions,
)
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, RatioSummary, Sums

# The size, and the proportion of a table or stratum, that a benchmark for tests must have.
_MIN_BENCHMARK_SIZE, _MIN_BENCHMARK_PROPORTION = 30, 0.02
# With fewer selected or rejected than this in a group, its observed variance is too noisy.
_MIN_WALD_EVENTS = 10
# Effective counts this large lose little by being rounded.
_MIN_ROUNDED_COUNT = 20

Inferences = list[Inference | NotEstimable]


class ImpactRatios:
    """Comparisons within each stratum. Every vector has one entry for each cell.

    Args:
        rates: The selection rates, and `summary` their sums.
        selected: The number of selected observations.
        exclusions: For each group, any reason why it takes no part.
        reference: The group that ratios divide by. If None, it is the one with the highest rate.
        min_amount_rows: The smallest cell whose mean score may be published.

    `references` holds the cell that each ratio divides by. Tests and shortfalls are against
    `benchmarks`: the same, unless the highest group is too small. In a simple sample, the test is
    exact.
    """

    def __init__(
        self,
        rates: IntervalEstimate,
        summary: RatioSummary,
        selected: Floats,
        exclusions: list[str | None],
        reference: int | None,
        is_simple: bool,
        min_amount_rows: int = 3,
    ) -> None:
        self.group_count, self._has_reference = len(exclusions), reference is not None
        self._is_simple, self._min_amount_rows = is_simple, min_amount_rows
        self._rates, self._weights = rates, summary.total_weight
        self._counts, self._selected = summary.sample_count.round(), selected.round()
        cells = np.arange(len(selected))
        self._first_cells = cells - cells % self.group_count
        excluded = np.array(exclusions, dtype=object)[cells % self.group_count]
        reasons = np.where(rates.is_missing, rates.reasons, excluded)
        self.is_compared: Bools = np.equal(reasons, np.array(None))
        exact_rates = safe_divide(self._selected, self._counts)
        self._values = exact_rates if self._is_simple else rates.estimate.value.clip(0)
        self.highest = self._find_highest(self.is_compared)
        self.references: Ints = self.highest if reference is None else self._first_cells + reference
        subject = "the reference group has" if self._has_reference else "every category has"
        conditions = {
            "there is no other category to compare with": self._reduce(np.sum, self.is_compared)
            < 2,
            "the reference group has no rate here": ~self.is_compared[self.references],
            f"{subject} a rate of 0": self._values[self.references] <= 0,
        }
        self.is_estimable = self.is_compared.copy()
        for reason, condition in conditions.items():
            reasons[self.is_estimable & condition] = reason
            self.is_estimable &= ~condition
        self._reasons = reasons
        self.is_pair: Bools = self.is_compared & self.is_compared[self.references]
        self.benchmarks = self.references if self._has_reference else self._find_benchmarks()
        self.is_tested: Bools = self.is_pair & (self.benchmarks != cells)
        self.is_pair &= self.references != cells

    def _reduce(self, reduction: Callable[..., Floats], values: Floats | Bools) -> Floats:
        return _reduce_by_stratum(reduction, values, self.group_count)

    def _find_highest(self, is_eligible: Bools) -> Ints:
        """Return the eligible cell with its stratum's highest rate; of equals, the largest."""
        rates = np.where(is_eligible, self._values, -1)
        is_highest = is_eligible & (rates == self._reduce(np.max, rates))
        return np.asarray(self._first_cells + self._reduce(np.argmax, is_highest * self._counts))

    def _find_benchmarks(self) -> Ints:
        """Skip small groups, since one with the highest rate would leave every test no power."""
        totals = self._reduce(np.sum, self._counts)
        min_sizes = np.maximum(_MIN_BENCHMARK_SIZE, _MIN_BENCHMARK_PROPORTION * totals)
        is_adequate = self.is_compared & (self._counts >= min_sizes)
        has_several = self._reduce(np.sum, is_adequate) > 1
        return np.where(has_several, self._find_highest(is_adequate), self.highest)

    def count_comparisons(self) -> tuple[int, int]:
        """Return the numbers of intervals and of tests that must hold simultaneously.

        If the data picked the highest group, every pair could have been tested. The intervals of
        two groups are one ratio and its inverse, and so count as one.
        """
        sizes = self.is_pair.reshape(-1, self.group_count).sum(axis=1) + 1
        pairs = sizes - 1 if self._has_reference else sizes * (sizes - 1) // 2
        return int(np.minimum(sizes, pairs).sum()), int(pairs.sum())

    @cached_property
    def ratios(self) -> tuple[Floats, Bools]:
        """Each ratio, and whether it is below four-fifths.

        Counts are compared exactly. Weighted sums are rounded, so that four-fifths stays so.
        """
        if not self._is_simple:
            ratios = safe_divide(self._values, self._values[self.references]).round(12)
            return ratios, self.is_estimable & (ratios < 0.8)
        selected, counts = (x.astype(int).astype(object) for x in (self._selected, self._counts))
        numerator = selected * counts[self.references]
        denominator = np.where(self.is_estimable, selected[self.references] * counts, 1)
        is_below = self.is_estimable & (5 * numerator < 4 * denominator)
        return (numerator / denominator).astype(float), is_below

    @cached_property
    def _tables(self) -> ContingencyTables:
        """The tested cells against their benchmarks."""
        benchmark = self._selected[self.benchmarks], self._counts[self.benchmarks]
        return ContingencyTables(self._selected, self._counts, *benchmark).take(self.is_tested)

    @cached_property
    def _deficits(self) -> IntervalEstimate:
        """For the tested cells, the benchmark's rate less the group's."""
        return (self._rates[self.benchmarks] - self._rates)[self.is_tested]

    @cached_property
    def _p_values(self) -> Floats:
        p_values = np.ones(len(self._values))
        if self._is_simple:
            p_values[self.is_tested] = self._tables.compute_fisher_p_values()
        else:
            p_values[self.is_tested] = self._deficits.compute_p_values()
        # The benchmark's own ratio is to the highest group, with which it shares one test.
        return np.where(self.is_tested, p_values, p_values[self.references])

    def divide_rates(self, cells: Ints | slice, references: Ints) -> IntervalEstimate:
        """Return the rate of each of `cells` divided by that of its entry of `references`."""
        return divide_proportions(self._rates[cells], self._rates[references])

    def infer_ratios(self) -> Inferences:
        """Return each cell's ratio to its reference, with the p-value against its benchmark."""
        ratios = replace(self.divide_rates(slice(None), self.references), reasons=self._reasons)
        if not self._has_reference:
            compared = self.is_compared.reshape(-1, self.group_count)
            ratios = _RatioToHighestInterval(
                ratios.estimate, reasons=self._reasons, rates=self._rates, is_compared=compared
            )
        inferences = ratios.to_inferences(None)
        values, p_values = self.ratios[0].tolist(), self._p_values.tolist()
        exactly_one = compute_wald_inference(Estimate(1.0, np.zeros(1)), null=None)
        for cell, inference in enumerate(inferences):
            if isinstance(inference, NotEstimable):
                continue
            if self.is_pair[cell]:
                inferences[cell] = replace(inference, value=values[cell], p_value=p_values[cell])
            elif self._has_reference:
                inferences[cell] = replace(exactly_one, se=None)
            else:
                inferences[cell] = replace(inference, value=values[cell], se=None, p_value=1.0)
        return inferences

    def infer_z_scores(self) -> Inferences:
        """Return the tested cells' z-scores. With weights or clusters, they are the design's."""
        from scipy.special import ndtri

        if self._is_simple:
            varies = self._tables.variance > 0
            z = safe_divide(-self._tables.shortfall, self._tables.variance**0.5)
        else:
            deficit, p_values = self._deficits.estimate, self._p_values[self.is_tested]
            # Far out, where the test stops searching, Wald's statistic agrees with it.
            wald_z = safe_divide(abs(deficit.value), deficit.se)
            z = -np.sign(deficit.value) * np.where(p_values > 1e-150, -ndtri(p_values / 2), wald_z)
            varies = (deficit.se > 0) | (deficit.value != 0)
        entries = zip(z.tolist(), compute_two_sided_p(z).tolist(), varies, strict=True)
        constant = NotEstimable("all are selected or none")
        return [
            Inference(z, None, None, p) if is_defined else constant for z, p, is_defined in entries
        ]

    def infer_shortfalls(self) -> Inferences:
        """Return the tested cells' shortfalls, in observations of the table."""
        benchmark = self._weights[self.benchmarks]
        factors = self._counts * safe_divide(benchmark, self._weights + benchmark)
        return _scale_interval(self._deficits, factors[self.is_tested]).to_inferences(None)

    def infer_standardised_differences(self, moments: Sums) -> Inferences:
        """Return the tested cells' Cohen's d, from the sums of the scores and of their squares."""
        cells, others = np.flatnonzero(self.is_tested), self.benchmarks[self.is_tested]
        first, second = moments[0, "score"], moments[0, "square"]
        means, weight, counts = estimate_means(first), first.total_weight, first.sample_count
        sum_of_squares = (second.estimate - first.estimate * first.estimate) * weight
        n = counts[cells] + counts[others]
        factor = safe_divide(n, (n - 2) * (weight[cells] + weight[others]))
        variance = (sum_of_squares[cells] + sum_of_squares[others]) * factor
        sd, gap = np.sqrt(variance.value.clip(0)), means[cells] - means[others]
        gap = replace(gap, estimate=gap.estimate / variance.transform(sd, safe_divide(0.5, sd)))
        is_small = np.minimum(counts[cells], counts[others]) < self._min_amount_rows
        gap = gap.exclude_where(is_small, "amounts of too few people are withheld")
        is_constant = variance.value <= 1e-12 * second.estimate.value[cells]
        return gap.exclude_where(
            is_constant, "the scores do not vary within the groups"
        ).to_inferences()


@dataclass(frozen=True, eq=False, kw_only=True)
class _RatioToHighestInterval(IntervalEstimate):
    """The ratio of `rates` to the highest of those that `is_compared`, of shape (strata, groups).

    Any other group may truly be highest, so the ratio is the minimum of the ratios to each. The
    minimum lower bound is valid as it is. The minimum upper bound has had one chance to fail for
    each group that could be highest, so its level allows for those, as in Hsu (1984), "Constrained
    simultaneous confidence intervals for multiple comparisons with the best". The two bounds thus
    have different quantiles, and the interval is not inverted for a test.
    """

    rates: IntervalEstimate
    is_compared: Bools

    def compute_bounds(self, level: float) -> Floats:
        from scipy.special import ndtri

        rates, values = self.rates, self.rates.estimate.value
        is_compared, group_count = self.is_compared.ravel(), self.is_compared.shape[1]
        lows, highs = rates.compute_bounds(level)
        highest_low = _reduce_by_stratum(np.max, np.where(is_compared, lows, -1), group_count)
        is_candidate = is_compared & (highs >= highest_low)
        # A cell is not compared with itself, so row 1 is for cells that are candidates.
        other_counts = _reduce_by_stratum(np.sum, is_candidate, group_count) - np.array([[0], [1]])
        z = -ndtri((1 - level ** (1 / other_counts.clip(1))) / 2)
        wide_lows = values - rates.compute_half_width(-z)
        wide_highs = values + rates.compute_half_width(np.where(is_candidate, z[1], z[0]))
        cells, (low, inverse_high) = np.arange(len(values)), np.ones((2, len(values)))
        is_independent = isinstance(rates, ScoreInterval) and not rates.is_clustered
        for group in np.flatnonzero(self.is_compared.any(axis=0)):
            other = cells - cells % group_count + group
            is_relevant = is_compared[other] & (other != cells)
            rho = np.zeros(1) if is_independent else rates.compute_correlation(rates[other])[0]
            bound = compute_ratio_lower_bound(values, lows, values[other], highs[other], rho)
            np.minimum(low, bound, out=low, where=is_relevant)
            other_lows = wide_lows[is_candidate.astype(int), other]
            bound = compute_ratio_lower_bound(values[other], other_lows, values, wide_highs, rho)
            np.maximum(inverse_high, bound, out=inverse_high, where=is_relevant)
        return np.array([low, 1 / inverse_high])


@dataclass(frozen=True, eq=False, kw_only=True)
class _UnionInterval(IntervalEstimate):
    """The smallest interval that contains two intervals about the same value."""

    first: IntervalEstimate
    second: IntervalEstimate

    def compute_half_width(self, z: Floats) -> Floats:
        return np.maximum(self.first.compute_half_width(z), self.second.compute_half_width(z))


@dataclass(frozen=True, eq=False)
class PooledComparison:
    """A group against its reference within strata, pooled by Mantel and Haenszel's weights.

    `partition` has the two groups' rows in the strata that hold both. Block `2 * stratum` is the
    group, and the next block is its reference.
    """

    partition: Partition
    is_selected: Bools
    is_simple: bool

    @classmethod
    def from_cells(
        cls,
        cells: Partition,
        is_selected: Bools,
        group_count: int,
        pair: tuple[int, int],
        is_simple: bool,
    ) -> PooledComparison | None:
        """Compare the `pair` of groups in `cells`, or return None if no stratum holds both."""
        stratum, group = np.divmod(cells.blocks, group_count)
        weights = cells.sum_by_block(cells.sample_weight).reshape(-1, group_count)
        has_both = (weights[:, pair[0]] > 0) & (weights[:, pair[1]] > 0)
        if not has_both.any():
            return None
        row_mask = has_both[stratum] & np.isin(group, pair) & (cells.sample_weight > 0)
        blocks = 2 * (has_both.cumsum() - 1)[stratum[row_mask]] + (group[row_mask] == pair[1])
        partition = replace(
            cells.take(row_mask), blocks=blocks, block_count=2 * int(has_both.sum())
        )
        return cls(partition, is_selected[row_mask], is_simple)

    @cached_property
    def tables(self) -> ContingencyTables:
        """Each stratum's weighted table."""
        selected = self._sum_by_group(self.partition.sample_weight * self.is_selected)
        totals = self._sum_by_group(self.partition.sample_weight)
        return ContingencyTables(selected[0], totals[0], selected[1], totals[1])

    @property
    def sample_count(self) -> int:
        return round(float(self.partition.sample_count.sum()))

    def infer_ratio(self) -> Inference | NotEstimable:
        """Return the pooled ratio of rates, with the Cochran-Mantel-Haenszel p-value."""
        tables = self.tables
        rate, reference_rate = tables.compute_pooled_rates()
        if not reference_rate:
            return NotEstimable("the reference group has a rate of 0 in the strata that hold both")
        ratio = float(rate / reference_rate)
        if self.is_simple:
            log_error = Estimate(0.0, np.sqrt([tables.compute_log_ratio_variance()]))
        else:
            fitted = tables.total_successes / (ratio * tables.trials + tables.other_trials)
            error = self._estimate_error(ratio * fitted, fitted, ratio)
            log_error = error / (rate * tables.weights.sum())

        def to_ratio(error: Floats) -> Floats:
            return np.asarray(ratio * np.exp(error.clip(max=100)))

        wald = StudentInterval(log_error[None]).transform(to_ratio, to_ratio)
        inference = self._infer(wald, divide_proportions(self._rates[[0]], self._rates[[1]]))
        test = self.infer_z_score()
        p_value = test.p_value if isinstance(test, Inference) else None
        return replace(inference, se=inference.se or None, p_value=p_value)

    def infer_z_score(self) -> Inference | NotEstimable:
        """Return the signed root of the Cochran-Mantel-Haenszel statistic.

        There is no continuity correction. With weights or clusters the variance is the design's,
        unless independent rows give more.
        """
        tables = self.tables
        variance = tables.variance.sum()
        if not self.is_simple:
            rate, factors = tables.total_successes / tables.total_trials, self._compute_factors(1.0)
            row_variance = (rate * (1 - rate))[self._strata]
            independent = (self.partition.squared_weight * factors**2 * row_variance).sum()
            variance = max(self._estimate_error(rate, rate).variance, independent)
        if variance <= 0:
            return NotEstimable("in each stratum that holds both, all are selected or none")
        z = float(-tables.shortfall.sum() / np.sqrt(variance))
        return Inference(z, None, None, float(compute_two_sided_p(z)))

    def infer_shortfall(self) -> Inference:
        """Return the total shortfall in observations, whatever the scale of the weights."""
        tables = self.tables
        value, weight = tables.shortfall.sum(), tables.weights.sum()
        fitted = (tables.total_successes + value / weight * tables.trials) / tables.total_trials
        scale = self._sum_by_group(self.partition.sample_count)[0].sum() / tables.trials.sum()
        estimate = (self._estimate_error(fitted - value / weight, fitted) + value) * scale
        score = _scale_interval(self._rates[[1]] - self._rates[[0]], weight * scale)
        return self._infer(StudentInterval(estimate[None]), score)

    def compute_homogeneity_p_value(self, effective_units: Floats) -> float | None:
        """Return the p-value of one disparity in all strata.

        Weighted or clustered counts are scaled to `effective_units`, of shape (2, strata), and only
        the strata where they stay about whole numbers take part.
        """
        trials, counts = effective_units.round(), self._sum_by_group(self.partition.sample_count)
        is_integer = np.isclose(effective_units, counts).all(axis=0)
        successes = (self.tables.rates * trials).round()
        tables = ContingencyTables(successes[0], trials[0], successes[1], trials[1])
        return tables.take(
            is_integer | (trials.min(axis=0) >= _MIN_ROUNDED_COUNT)
        ).compute_homogeneity_p_value()

    def compute_composition_ratio(self) -> float:
        """Return the overall ratio if each stratum selected both groups at the same rate."""
        tables = self.tables
        rate = tables.total_successes / tables.total_trials
        group, reference = (
            np.average(rate, weights=n) for n in (tables.trials, tables.other_trials)
        )
        return float(safe_divide(group, reference))

    def _sum_by_group(self, values: Floats) -> Floats:
        """Return the totals of `values` in shape (2, strata)."""
        return self.partition.sum_by_block(values).reshape(-1, 2).T

    @cached_property
    def _strata(self) -> Ints:
        return self.partition.blocks // 2

    def _compute_factors(self, ratio: float) -> Floats:
        """Return each row's coefficient in Σ weight * (rate - `ratio` * the reference's rate).

        A residual from a stratum's fitted rate is too small by its unit's leverage, which is
        corrected as in Bell and McCaffrey (2002), "Bias reduction in standard errors for linear
        regression with multi-stage samples". A unit that is the whole stratum needs no correction.
        """
        partition, tables = self.partition, self.tables
        factors = np.array([tables.other_trials, -ratio * tables.trials]) / tables.total_trials
        unit_weights: Floats = partition.squared_weight / partition.sample_weight
        if partition.clusters is not None:
            keys = partition.clusters.astype(np.int64) * partition.block_count + self._strata
            units = np.unique(keys, return_inverse=True)[1]
            unit_weights = sum_by_code(units, partition.sample_weight)[units]
        complement = 1 - unit_weights / tables.total_trials[self._strata]
        divisor = np.sqrt(np.where(complement > 1e-9, complement, 1))
        return np.asarray(factors.T.ravel()[partition.blocks] / divisor)

    def _estimate_error(self, rate: Floats, reference_rate: Floats, ratio: float = 1.0) -> Estimate:
        """Return the sampling error of that sum, about the rates fitted to each stratum."""
        blocks = self.partition.blocks
        fitted = np.column_stack([rate, reference_rate]).ravel()[blocks]
        score = self._compute_factors(ratio) * (self.is_selected - fitted)
        one_block = replace(self.partition, blocks=np.zeros_like(blocks), block_count=1)
        mean = Sums.from_ratios({"sum": Ratio(np.zeros(len(score)), score=score)}, one_block)["sum"]
        return mean.estimate[0] * float(mean.total_weight[0])

    @cached_property
    def _rates(self) -> ScoreInterval:
        """The two pooled rates, as proportions of their effective numbers of trials."""
        weights, rates = self.tables.weights, self.tables.compute_pooled_rates()
        totals, squares = map(
            self._sum_by_group, (self.partition.sample_weight, self.partition.squared_weight)
        )
        trials = weights.sum() ** 2 / ((weights / totals) ** 2 * squares).sum(axis=1)
        influence = np.diag(np.sqrt((rates * (1 - rates)).clip(0) / trials))
        return ScoreInterval(Estimate(rates, influence), (0.0, 1.0), trials=trials)

    def _infer(self, wald: IntervalEstimate, score: IntervalEstimate) -> Inference:
        """Return the `wald` interval, which with few events also spans the `score` interval."""
        rates = self._rates.estimate.value
        if (self._rates.trials * np.minimum(rates, 1 - rates)).min() < _MIN_WALD_EVENTS:
            wald = _UnionInterval(wald.estimate, score.limits, first=wald, second=score)
        [inference] = wald.to_inferences(None)
        assert isinstance(inference, Inference)
        return inference


def _reduce_by_stratum(
    reduction: Callable[..., Floats], values: Floats | Bools, group_count: int
) -> Floats:
    """Return, for each cell, the NumPy `reduction` of `values` over its stratum."""
    return np.repeat(reduction(values.reshape(-1, group_count), axis=1), group_count)


def _scale_interval(interval: IntervalEstimate, factors: Values) -> IntervalEstimate:
    return interval.transform(lambda values: factors * values, lambda _: factors)
