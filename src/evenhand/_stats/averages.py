"""The interval of each cell's proportion, mean or median."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from evenhand._arrays import Floats, Ints, safe_divide
from evenhand._stats import allowances
from evenhand._stats.estimate import Values
from evenhand._stats.intervals import (
    BOUND_SIGNS,
    UNBOUNDED,
    Interval,
    IntervalEstimate,
    ScoreInterval,
    StudentInterval,
    compute_pooling_weight,
    compute_t_quantile,
)
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, RatioSummary, Sums

# A variance needs more than one effective unit, with a tolerance for rounding.
MIN_VARIANCE_UNITS = 1 + 1e-9
# The effective units at which a denominator of signed weights is four standard errors from 0.
MIN_SOFT_UNITS = 16
# A proportion this many standard errors outside [0, 1] refutes the membership probabilities.
_MAX_EXCESS_Z = 4
_OUT_OF_RANGE = "a share outside 0 to 100%, which contradicts what is assumed of the probabilities"
# The range of n values excludes the median with probability 2^(1 - n), over 1/20 below this n.
_MIN_MEDIAN_SAMPLE_COUNT = 6


def estimate_proportions(summary: RatioSummary) -> IntervalEstimate:
    """Return the score interval, for the mean of a value that is 0 or 1."""
    value = summary.estimate.value.clip(0, 1)
    rarer_count = summary.effective_rows * np.minimum(value, 1 - value)
    return build_score_interval(summary, summary.effective_units, rarer_count, summary.sample_count)


def build_score_interval(
    summary: RatioSummary, model_trials: Floats, event_count: Floats, max_trials: Floats
) -> IntervalEstimate:
    """Return the score interval on as many trials, up to `max_trials`, as give the variance.

    That variance is noisy, or 0, while `event_count` is small, so it is raised toward that of
    `model_trials`. With no weights or clusters, a proportion's trials are its count either way.
    """
    estimate, counts = summary.estimate, summary.sample_count
    if summary.is_soft:
        # Signed weights can put the estimate outside [0, 1], so there is no number of trials.
        extra_se = safe_divide(1.0, summary.effective_units)
        excess = np.abs(estimate.value - 0.5) - 0.5
        is_refuted = excess > _MAX_EXCESS_Z * np.hypot(estimate.se, extra_se)
        return build_soft_interval(summary, (0.0, 1.0), extra_se).exclude_where(
            is_refuted, _OUT_OF_RANGE
        )
    value = estimate.value.clip(0, 1)
    # Only clusters keep their small-sample factor, in place of that of single observations.
    factor = 1 - 1 / np.maximum(counts, 1) if summary.is_clustered else 1 / (1 + 1 / estimate.df)
    observed = safe_divide(estimate.variance * factor, value * (1 - value))
    model_weight = np.exp(-event_count / allowances.KISH_DECAY_COUNT)
    inverse_trials = observed + model_weight * (safe_divide(1.0, model_trials) - observed).clip(0)
    # A group that lies in one cluster shows no variance, however many rows it has.
    inverse_trials[summary.effective_units < MIN_VARIANCE_UNITS] = 1
    trials = np.minimum(1 / inverse_trials.clip(np.finfo(float).tiny), max_trials)
    common = estimate, (0.0, 1.0), summary.effective_rows, summary.is_clustered
    return ScoreInterval(*common, trials=trials, full_df=counts - 1)


def build_soft_interval(
    summary: RatioSummary, limits: Interval = UNBOUNDED, extra_se: Values = 0.0
) -> IntervalEstimate:
    """Return Student's interval under soft membership.

    Groups share their rows, as they may share clusters, so their errors count as clustered.
    """
    is_weak = (summary.total_weight != 0) & (
        (summary.effective_units < MIN_SOFT_UNITS) | (summary.total_weight < 0)
    )
    interval = StudentInterval(summary.estimate, limits, is_clustered=True, extra_se=extra_se)
    return interval.exclude_where(is_weak, "too few people for the probabilities to pick out")


def estimate_means(summary: RatioSummary) -> IntervalEstimate:
    """Return Student's interval, widened for small, skewed groups.

    A few rows from a skewed distribution often lack its tail, and so give a mean and a variance
    that are both too low. The variance and skewness pooled over all groups make up for that.
    """
    if summary.is_soft:
        return build_soft_interval(summary)
    estimate, rows = summary.estimate, summary.effective_rows
    second, third = safe_divide(summary.residual_moments.sum(axis=1), summary.total_weight.sum())
    deficit = (safe_divide(second, rows) - estimate.variance).clip(0)
    estimate = estimate.add_variance(compute_pooling_weight(rows) * deficit)
    # It takes two units to show a variance, and many to show that there is none.
    min_units = np.where(estimate.variance > 0, MIN_VARIANCE_UNITS, allowances.SMALL_GROUP_SIZE)
    skew = safe_divide(third, np.sqrt(max(second, 0) ** 3 * rows))
    common = estimate, UNBOUNDED, rows, summary.is_clustered
    return StudentInterval(*common, lacks_interval=summary.effective_units < min_units, skew=skew)


def estimate_averages(summary: RatioSummary) -> IntervalEstimate:
    """Return proportions if the terms are boolean, and otherwise means."""
    return estimate_proportions(summary) if summary.is_binary else estimate_means(summary)


def compute_percent_gap(means: IntervalEstimate, reference: IntervalEstimate) -> IntervalEstimate:
    """Return `100 * (means / reference - 1)`, by the delta method."""
    base = reference.estimate.value
    ratio = safe_divide(means.estimate.value, base)
    gap = means - replace(reference, estimate=reference.estimate * ratio)
    estimate = gap.estimate.transform(100 * (ratio - 1), safe_divide(100.0, base))
    reason = "the reference group's mean is not clearly above 0"
    gap = replace(gap, estimate=estimate, limits=UNBOUNDED)
    return gap.exclude_where(base <= 2 * reference.estimate.se, reason)


def estimate_log_means(amounts: Floats, partition: Partition) -> IntervalEstimate:
    """Return the logarithm of each cell's mean of `amounts`.

    Amounts are divided by their cell's mean, so that cells of any scale can pool their variance.
    """
    means = safe_divide(
        partition.sum_by_block(partition.sample_weight * amounts),
        partition.sum_by_block(partition.sample_weight),
    )
    means[means <= 0] = 1
    relative = estimate_means(
        Sums.from_ratios({0: Ratio(amounts / means[partition.blocks])}, partition)[0]
    )
    return replace(relative, estimate=relative.estimate.transform(np.log(means), 1.0))


class CellDistributions:
    """The weighted empirical distribution of `values` in each cell, without zero weights."""

    def __init__(self, values: Floats, partition: Partition) -> None:
        rows = np.flatnonzero(partition.sample_weight > 0)
        self._order = rows[np.lexsort((values[rows], partition.blocks[rows]))]
        self._row_count, self._cells = len(values), partition.blocks[self._order]
        self._values, totals = values[self._order], partition.sum_by_block(partition.sample_weight)
        self._weights = partition.sample_weight[self._order] / totals[self._cells]
        # The cumulative weight of cell c runs from 2c to 2c + 1, so one search serves every cell.
        earlier_cells: Ints = np.cumsum(totals > 0) - (totals > 0)
        self._ends = np.cumsum(self._weights) + 2 * self._cells - earlier_cells[self._cells]
        half = self._weights / partition.sample_count[self._order] / 2
        self._knots = np.column_stack(
            [self._ends - self._weights + half, self._ends - half]
        ).ravel()
        self._last = np.searchsorted(self._cells, np.arange(partition.block_count), "right") - 1
        self._first = np.searchsorted(self._cells, np.arange(partition.block_count)).clip(
            max=self._last
        )

    def compute_medians(self) -> Floats:
        """Return the middle value, or the mean of the middle two. An empty cell has another's."""
        # Weights that sum to half of the total may differ from it by rounding.
        halves = 2 * np.arange(len(self._last)) + (0.5 + 1e-10 * BOUND_SIGNS)
        middles = self._ends.searchsorted(halves).clip(self._first, self._last)
        return np.asarray(self._values[middles].mean(axis=0))

    def compute_quantiles(self, cells: Ints, probabilities: Floats) -> tuple[Floats, Floats]:
        """Return interpolated quantiles, and `probabilities` clipped to what `cells` can show."""
        limits = self._knots[2 * self._first[cells]], self._knots[2 * self._last[cells] + 1]
        positions = (2 * cells + probabilities).clip(*limits)
        return np.interp(positions, self._knots, self._values.repeat(2)), positions - 2 * cells

    def compute_fractions_below(self, probabilities: Floats) -> Floats:
        """Return the fraction of each row that lies under its cell's quantile. Ties count alike.

        `probabilities` has shape (cells,), and the result has shape (rows,).
        """
        is_new = np.r_[True, (np.diff(self._values) != 0) | (np.diff(self._cells) != 0)]
        ties = np.cumsum(is_new) - 1
        starts = (self._ends - self._weights - 2 * self._cells)[is_new][ties]
        fractions, tie_weights = np.zeros(self._row_count), np.bincount(ties, self._weights)[ties]
        fractions[self._order] = (probabilities[self._cells] - starts) / tie_weights
        return np.where(fractions < 1e-6, 0.0, np.where(fractions > 1 - 1e-6, 1.0, fractions))


@dataclass(frozen=True, eq=False, kw_only=True)
class _LogMedianInterval(IntervalEstimate):
    """The interval of the proportion below the median, mapped through the cell's quantiles.

    Woodruff (1952), "Confidence intervals for medians and other position measures". It needs no
    density, so it holds on a discrete pay scale too.
    """

    distributions: CellDistributions
    cells: Ints
    trials: Floats
    df: Floats

    def compute_half_width(self, z: Floats) -> Floats:
        step = np.sign(z) * compute_t_quantile(z, self.df) / 2 / np.sqrt(self.trials)
        bounds, probabilities = self.distributions.compute_quantiles(self.cells, 0.5 + step)
        distance = np.sign(z) * (np.log(bounds) - self.estimate.value)
        # Past a cell's lowest or highest value, the bound is extrapolated linearly.
        return np.asarray(distance.clip(0) * np.maximum(safe_divide(step, probabilities - 0.5), 1))


def estimate_log_medians(amounts: Floats, partition: Partition) -> IntervalEstimate:
    """Return the logarithm of each cell's median of the positive `amounts`."""
    distributions = CellDistributions(amounts, partition)
    medians = distributions.compute_medians()
    summary = Sums.from_ratios({0: Ratio(amounts <= medians[partition.blocks])}, partition)[0]
    proportions = estimate_proportions(summary)
    assert isinstance(proportions, ScoreInterval)
    interval = _LogMedianInterval(
        replace(summary.estimate, value=np.log(medians)),
        row_count=summary.effective_rows,
        is_clustered=summary.is_clustered,
        lacks_interval=np.minimum(summary.sample_count, 2 * summary.effective_units)
        < _MIN_MEDIAN_SAMPLE_COUNT,
        distributions=distributions,
        cells=np.arange(partition.block_count),
        trials=proportions.trials.clip(1),
        # In a simple random sample, the proportion's variance is known.
        df=np.where(
            summary.effective_units < summary.sample_count - 0.5, summary.estimate.df, np.inf
        ),
    )
    se = interval.compute_half_width(2 * BOUND_SIGNS).sum(axis=0) / 4
    estimate = summary.estimate.transform(np.log(medians), -safe_divide(se, summary.estimate.se))
    return replace(interval, estimate=estimate.add_variance(se**2 * (summary.estimate.se == 0)))
