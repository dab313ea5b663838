"""The gaps that the best group-blind model of the table would produce.

They are the estimands of Asemota and Hooker (2025), "Targeted learning for inference on data
fairness". A gap in probabilities is a mean less a mean conditional covariance. A gap in decisions
thresholds an estimated probability, and its interval allows for that.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._estimators.residuals import Contrast
from evenhand._metrics import register_metrics
from evenhand._metrics.fitted import (
    POOLED_RESIDUALS,
    FittedMetric,
    MetricSummaries,
    PairNuisances,
    TrainingRows,
    build_cross_fitted_interval,
    build_gap_interval,
    build_mean_terms,
    build_residualized_interval,
    build_zero_gap,
    describe_low_overlap,
)
from evenhand._stats import allowances
from evenhand._stats.estimate import Estimate
from evenhand._stats.intervals import Interval, IntervalEstimate, Messages, StudentInterval
from evenhand._stats.sums import Ratio, Terms

_MIN_POSITIVES = 5
# The radius of a window's neighbourhood, as a multiple of the window's radius.
_NEIGHBOURHOOD_RADIUS = 2.5
_MERIT_LIMITATION = "Whether the recorded outcome is a fair mark of merit."


@dataclass(frozen=True)
class DecisionBoundary:
    """A `threshold`, and the `bandwidth` of the Gaussian kernel at it.

    `correction` is the weight of the boundary term in the point estimate. `margins` is how far a
    point mass at the threshold could lower and raise the gap: among all rows, and among positives.
    """

    threshold: float
    bandwidth: float
    correction: float = 1.0
    margins: tuple[Interval, ...] = ((0.0, 0.0), (0.0, 0.0))

    @staticmethod
    def from_training(pair: PairNuisances, training: TrainingRows) -> DecisionBoundary:
        threshold, weights = training.threshold, training.weights
        assert threshold is not None
        noise_sd, n = math.sqrt(threshold * (1 - threshold)), float(weights.sum())
        min_sd, max_sd = allowances.BANDWIDTH_SD_RANGE
        sd = min(max(math.sqrt(np.cov(pair.mean, aweights=weights, ddof=0)), min_sd), max_sd)
        bandwidth = allowances.BANDWIDTH * 2 * noise_sd * sd / max_sd / n**0.25
        kernel = DecisionBoundary(threshold, bandwidth).evaluate_kernel(pair.mean)
        local_weights = weights * kernel
        # A prediction near the threshold has the error of a mean of the rows under the kernel.
        local_size = local_weights.sum() ** 2 / (local_weights @ kernel + 1e-300)
        error = min(noise_sd / math.sqrt(local_size + 1), bandwidth / 2)
        bias = local_weights @ (pair.mean - pair.outcome) / (local_weights.sum() + 1e-9)
        margins = _bound_point_masses(pair, training, (pair.mean - threshold) / error, bias / error)
        # The term removes the learner's bias but adds noise. On a small table the noise matters
        # more, and the plug-in already moves with the scored rows' outcomes as the term would.
        weight = math.log(n / 10) / math.log(allowances.FULL_CORRECTION_ROWS / 10)
        weight = min(max(weight, allowances.MIN_CORRECTION), 1.0) if training.in_sample else 1.0
        return DecisionBoundary(threshold, bandwidth, weight, margins)

    def evaluate_kernel(self, predictions: Floats) -> Floats:
        squared_z = np.minimum(np.square((predictions - self.threshold) / self.bandwidth), 200)
        return np.asarray(np.exp(-squared_z / 2) / (self.bandwidth * math.sqrt(2 * math.pi)))


def _bound_point_masses(
    pair: PairNuisances, training: TrainingRows, distance: Floats, bias: float
) -> tuple[Interval, ...]:
    """Return the `margins` of a `DecisionBoundary`.

    A thresholded gap has a normal error only where predictions are dispersed across the threshold.
    The best rule selects or rejects a point mass all at once, so the interval must span both.
    `distance` is each prediction's from the threshold, and `bias` is the learner's there. Both are
    in units of the predictions' error near the threshold.
    """
    max_distance, radius = allowances.POINT_MASS_DISTANCE, allowances.POINT_MASS_RADIUS
    centres = np.linspace(min(bias, 0) - max_distance, max(bias, 0) + max_distance, 15)
    outer_radius = _NEIGHBOURHOOD_RADIUS * radius
    rows = np.flatnonzero(np.abs(distance) < abs(bias) + max_distance + outer_radius)
    rows = rows[np.argsort(distance[rows])]
    sorted_distance, weights = distance[rows], training.weights[rows]

    def sum_windows(values: Floats, radius: float) -> Floats:
        edges = np.searchsorted(sorted_distance, [centres - radius, centres + radius])
        start, end = np.append(0, values.cumsum())[edges]
        return np.asarray(end - start)

    inner = sum_windows(weights, radius) + 1e-12
    excess = 1 - (sum_windows(weights, outer_radius) - inner) / (_NEIGHBOURHOOD_RADIUS - 1) / inner
    discrete = (
        sum_windows(weights * _is_discrete(training.profiles, distance)[rows], radius) / inner
    )
    certainty = np.interp(np.maximum(excess, discrete), allowances.POINT_MASS_EXCESS, (0, 1))

    def compute_margins(only_positives: bool) -> Interval:
        indicators = (indicator for _, indicator, _ in pair.list_populations(only_positives))
        group, reference = (x[rows] / (training.weights @ x or 1.0) for x in indicators)
        effects = weights * (group - reference)
        flips = effects * (sorted_distance < 0), -effects * (sorted_distance >= 0)
        changes = np.array([certainty * sum_windows(flip, max_distance) for flip in flips])
        return -float(changes.min(initial=0)), float(changes.max(initial=0))

    return compute_margins(False), compute_margins(True)


def _is_discrete(profiles: Ints, distance: Floats) -> Bools:
    """Return whether many rows share a row's profile, with predictions equal up to their error."""
    counts = np.bincount(profiles)
    mean, square = (np.bincount(profiles, distance**k) / counts.clip(1) for k in (1, 2))
    is_narrow = square - mean**2 < allowances.POINT_MASS_DISTANCE**2
    return np.asarray((is_narrow & (counts >= allowances.POINT_MASS_MIN_ROWS))[profiles])


def _build_decision_terms(
    pair: PairNuisances, boundary: DecisionBoundary, only_positives: bool = False
) -> Terms:
    """The plug-in, and the derivative of the kernel-smoothed rule along the residual."""
    is_selected = pair.mean >= boundary.threshold
    derivative = boundary.evaluate_kernel(pair.mean) * (pair.outcome - pair.mean)
    terms: Terms = {}
    for name, indicator, propensity in pair.list_populations(only_positives):
        terms[name] = Ratio(indicator * is_selected, indicator)
        terms[f"{name} boundary"] = Ratio(propensity * derivative, indicator)
    return terms


def _combine_decision_gap(summaries: MetricSummaries) -> Estimate:
    plug_in, boundary = summaries.compute_gap(), summaries.compute_gap("boundary")
    value = plug_in.value + summaries.prepared.correction * boundary.value
    return replace(plug_in + boundary, value=value)


def _build_decision_interval(
    estimate: Estimate, summaries: MetricSummaries, only_positives: bool = False
) -> IntervalEstimate:
    # Each bound must lie two standard errors of a known rule beyond the far side of a point mass.
    covered = 2 * (estimate.se - summaries.compute_gap().se)
    lower, upper = (np.maximum(m - covered, 0) for m in summaries.prepared.margins[only_positives])
    interval = build_cross_fitted_interval(estimate, summaries, summaries.compute_row_effect())
    interval = replace(interval, lower_margin=lower, upper_margin=upper)
    return _require_positives(interval, summaries) if only_positives else interval


def _build_covariance_terms(
    rows: Contrast, prepared: None, only_positives: bool = False, outcome_weight: float = 1.0
) -> Terms:
    """A side's mean prediction is its mean outcome less the outcome's covariance with its
    indicator. With an `outcome_weight` of 0, only minus that covariance is left."""
    terms: Terms = {}
    for name, is_member in rows.sides:
        indicator = is_member & (rows.outcome == 1) if only_positives else is_member
        observed = outcome_weight * is_member * rows.outcome
        covariances = rows.compute_covariances(is_member, only_positives)
        score = observed - covariances * rows.score_scale
        terms[name] = Ratio(observed - covariances, indicator, score, 1.0 * indicator)
    return terms


def _build_pooled_checks(rows: Contrast, prepared: None) -> list[Terms]:
    variance = Ratio(np.square(rows.residualize(rows.group)), rows.group)
    return [build_mean_terms(rows), {"group variance": variance}, {"everyone": Ratio(rows.group)}]


def _describe_overlap(summaries: MetricSummaries) -> Messages:
    complement = 1 - safe_divide(
        summaries["group mean"].total_weight, summaries["everyone"].total_weight
    )
    return describe_low_overlap(safe_divide(summaries["group variance"].estimate.value, complement))


def _require_positives(interval: StudentInterval, summaries: MetricSummaries) -> IntervalEstimate:
    is_sparse = (
        np.minimum(*(side.effective_units for side in summaries.get_sides()))
        < _MIN_POSITIVES - 1e-6
    )
    reason = f"one of the two groups has fewer than {_MIN_POSITIVES} positive outcomes"
    return interval.exclude_where(is_sparse, reason)


def _build_opportunity_interval(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    """One row more or less moves a mean of probabilities by their standard deviation over n."""
    means = np.array([side.estimate.value for side in summaries.get_sides()])
    extra_se = summaries.compute_row_effect() * np.sqrt(np.abs(means * (1 - means)).max(axis=0))
    return _require_positives(build_gap_interval(estimate, summaries, extra_se), summaries)


_declare_decision_gap = partial(
    FittedMetric,
    unit="share",
    needs=("classes",),
    prepare=DecisionBoundary.from_training,
    combine=_combine_decision_gap,
    combine_without_features=build_zero_gap,
)
_declare_covariance_gap = partial(
    FittedMetric,
    estimator="conditional_covariances",
    nuisances=(POOLED_RESIDUALS,),
    checks=_build_pooled_checks,
)
register_metrics(
    _declare_decision_gap(
        "parity",
        "Parity gap",
        "The gap in who would be selected by the best rule that sees the features but not the "
        "group, and selects at the threshold.",
        "How any model that you have built behaves.",
        terms=_build_decision_terms,
        interval=_build_decision_interval,
    ),
    _declare_covariance_gap(
        "prob_parity",
        "Gap of a group-blind model",
        "The gap in the predictions of the best model that sees the features but not the group.",
        "How much of the gap the features explain: a column that only predicts the group takes up "
        "some of a direct gap.",
        "outcome",
        terms=_build_covariance_terms,
        interval=partial(build_gap_interval, extra_se=0.0),
        combine_without_features=build_zero_gap,
        has_percent=True,
    ),
    _declare_decision_gap(
        "opportunity",
        "Opportunity gap",
        "The parity gap among people who had the positive outcome.",
        _MERIT_LIMITATION,
        nuisances=("outcome", "propensity", "association"),
        terms=partial(_build_decision_terms, only_positives=True),
        interval=partial(_build_decision_interval, only_positives=True),
    ),
    _declare_covariance_gap(
        "prob_opportunity",
        "Opportunity gap in chances",
        "Among people who had the positive outcome, the gap in the chances that their features "
        "gave them.",
        _MERIT_LIMITATION,
        "share",
        needs=("classes",),
        terms=partial(_build_covariance_terms, only_positives=True),
        interval=_build_opportunity_interval,
        combine_without_features=build_zero_gap,
    ),
    _declare_covariance_gap(
        "unexplained_gap",
        "Gap left by a group-blind model",
        "The raw gap minus the gap of a group-blind model.",
        "The size of a like-for-like gap: it shrinks as the features predict the group better.",
        "outcome",
        terms=partial(_build_covariance_terms, outcome_weight=0.0),
        combine=lambda summaries: -summaries.compute_gap(),
        interval=build_residualized_interval,
        caveat=_describe_overlap,
        has_percent=True,
    ),
)
