"""The raw gap in the outcome, and its parts within and between rows with the same features."""

from dataclasses import replace
from functools import partial

import numpy as np

from evenhand._arrays import Bools, safe_divide
from evenhand._estimators.residuals import SIDES, CoefficientTerms, Contrast
from evenhand._metrics import register_metrics
from evenhand._metrics.by_group import GroupMetric
from evenhand._metrics.fitted import (
    MIN_OVERLAP_PROPORTION,
    PAIR_RESIDUALS,
    FittedMetric,
    MetricSummaries,
    build_mean_terms,
    build_residualized_interval,
    build_zero_gap,
    require_positive_base,
)
from evenhand._stats.averages import MIN_SOFT_UNITS
from evenhand._stats.estimate import Estimate
from evenhand._stats.intervals import IntervalEstimate, StudentInterval, convert_log_to_percent
from evenhand._stats.sums import Ratio, Terms

# The residual variance of the group must be worth this many observations.
_MIN_OVERLAP_COUNT = 2.0
# A log odds ratio's variance is about one over its rarest cell's count. Beyond this standard error,
# that count is under a quarter, and the sum that stands for it could as well be 0.
_MAX_LOG_ODDS_SE = 2.0
_NO_OVERLAP_REASON = (
    "the features tell the two groups apart almost perfectly, so there are no like people to "
    "compare"
)
_WEAK_MEMBERSHIP_REASON = (
    "the probabilities pick out too few like people, or a feature repeats what they were made from"
)
_PERCENT_MEANING = "It is given in per cent of what a like person of the reference group gets."
_CAUSAL_LIMITATION = (
    "Discrimination: something that is not in the table may account for it, and the features may "
    "carry some."
)


def _build_overlap_checks(pair: Contrast, prepared: None) -> list[Terms]:
    assert pair.counterparts is not None
    overlap, counterparts = Ratio(np.square(pair.group_residual)), Ratio(pair.counterparts)
    return [build_mean_terms(pair), {"overlap": overlap}, {"counterparts": counterparts}]


def _lacks_overlap(summaries: MetricSummaries) -> Bools:
    """Return where the features leave too little of the group's variance, relative or absolute."""
    overlap, sides = summaries["overlap"], summaries.get_sides("mean")
    proportion = (
        overlap.estimate.value
        * overlap.total_weight
        * sum(safe_divide(1.0, s.total_weight) for s in sides)
    )
    count = safe_divide(proportion, sum(safe_divide(1.0, side.sample_count) for side in sides))
    is_low = (proportion < MIN_OVERLAP_PROPORTION) | (count < _MIN_OVERLAP_COUNT)
    return np.asarray(is_low | (summaries["counterparts"].estimate.value <= 0))


def _get_slope(summaries: MetricSummaries) -> Estimate:
    return summaries["slope"].estimate


def _build_slope_terms(pair: Contrast, prepared: None) -> Terms:
    return {"slope": pair.outcome_slope, **build_mean_terms(pair)}


def _build_adjusted_interval(estimate: Estimate, summaries: MetricSummaries) -> StudentInterval:
    interval, slope = build_residualized_interval(estimate, summaries), summaries["slope"]
    if slope.is_soft:
        is_weak = (slope.effective_units < MIN_SOFT_UNITS) | (slope.total_weight <= 0)
        return replace(interval, reasons=None).exclude_where(is_weak, _WEAK_MEMBERSHIP_REASON)
    return interval.exclude_where(
        _lacks_overlap(summaries) | (slope.total_weight <= 0), _NO_OVERLAP_REASON
    )


def _build_percent_terms(pair: Contrast, prepared: None) -> Terms:
    """Where an amount is 0 or less there is no logarithm. The base is then the reference group's
    mean, with each row weighted by its propensity to be in the other group."""
    weights = pair.reference * (-pair.group_residual).clip(0)
    return _build_slope_terms(pair, None) | {
        "log slope": pair.log_slope,
        "has logs": Ratio(np.full(len(weights), pair.log_outcome is not None)),
        "matched reference mean": Ratio(weights * pair.outcome, weights),
    }


def _build_adjusted_percent(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    slope, has_logs = _get_slope(summaries), summaries["has logs"]
    if log_base := summaries.comparison.log_base:
        return convert_log_to_percent(_build_adjusted_interval(slope, summaries), log_base)
    if (has_logs.estimate.value == 1)[has_logs.total_weight > 0].all():
        log_slope = summaries["log slope"].estimate
        return convert_log_to_percent(_build_adjusted_interval(log_slope, summaries))
    base = summaries["matched reference mean"].estimate
    return require_positive_base(_build_adjusted_interval(100 * slope / base, summaries), base)


def _build_explained_percent(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    raw, base = summaries.compute_gap("mean"), summaries["reference mean"].estimate
    adjusted = _build_adjusted_percent(estimate, summaries)
    if log_base := summaries.comparison.log_base:
        raw = convert_log_to_percent(StudentInterval(raw), log_base).estimate
        return StudentInterval(raw - adjusted.estimate, reasons=adjusted.reasons)
    explained = StudentInterval(100 * raw / base - adjusted.estimate, reasons=adjusted.reasons)
    return require_positive_base(explained, base, min_z=2)


def _build_odds_terms(pair: Contrast, prepared: None) -> Terms:
    """Two cells of the table of group by outcome exclude each other, so the product of their
    probabilities is minus their covariance. Within categories alone, this is the estimator of
    Mantel and Haenszel (1959), "Statistical aspects of the analysis of data from retrospective
    studies of disease"."""
    is_positive, group, outcome = pair.outcome == 1, pair.group_residual, pair.outcome_residual
    # The residuals of the four cells' indicators.
    both = pair.residualize_positives(pair.group)
    group_only, outcome_only = group - both, outcome - both
    neither = -both - group_only - outcome_only
    numerator = both * pair.remove_spillover(pair.group & is_positive, -neither)
    denominator = group_only * pair.remove_spillover(pair.group & ~is_positive, -outcome_only)
    ratio = pair.divide_totals(numerator, denominator)
    weights = np.where(pair.group, -neither - ratio * outcome_only, both + ratio * group_only)
    gap = pair.divide_totals(group * outcome, np.square(group))
    score = weights * (outcome - gap * group) * pair.score_scale
    cells: Terms = {
        (name, value): Ratio(is_member & (is_positive == value))
        for name, is_member in pair.sides
        for value in (False, True)
    }
    return {"odds": Ratio(numerator, denominator, score), **cells}


def _build_odds_interval(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    cells = [summaries[side, value].estimate.value for side in SIDES for value in (False, True)]
    is_sparse = (
        (np.min(cells, axis=0) <= 0) | (estimate.value <= 0) | (summaries["odds"].total_weight <= 0)
    )
    is_sparse |= estimate.se > _MAX_LOG_ODDS_SE * estimate.value
    value = np.where(is_sparse, 1.0, estimate.value)
    log_odds = StudentInterval(estimate.transform(np.log(value), 1 / value))
    log_odds = log_odds.exclude_where(_lacks_overlap(summaries), _NO_OVERLAP_REASON)
    reason = "among like people, one of the groups has too few of one outcome to have odds"
    return log_odds.exclude_where(is_sparse, reason).transform(np.exp, np.exp)


def _build_regression_terms(coefficient: CoefficientTerms, prepared: None, scale: int) -> Terms:
    """`scale` is 0 for the outcome and 1 for its logarithm. If that is absent, 0 replaces it."""
    has_scale = scale < len(coefficient.terms)
    slope = coefficient.terms[scale if has_scale else 0]
    terms: Terms = {"slope": slope}
    if slope.score is not None and coefficient.leverage is not None:
        terms["corrected"] = slope._replace(score=slope.score * coefficient.leverage)
    return terms if has_scale else terms | {"fallback": slope}


def _build_regression_interval(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    """The standard error is the usual one, and the interval is corrected for leverage."""
    corrected = summaries.ratios.get("corrected", summaries["slope"]).estimate
    extra_se = np.sqrt((corrected.variance - estimate.variance).clip(0))
    reason = "the features determine the group, or leave no rows over"
    return StudentInterval(estimate, extra_se=extra_se).exclude_where(
        summaries["slope"].total_weight <= 1e-9, reason
    )


def _build_regression_percent(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    log_base = summaries.comparison.log_base
    interval = _build_regression_interval(estimate, summaries).exclude_where(
        "fallback" in summaries.ratios and log_base is None,
        "an amount is 0 or less, so there is no regression of its logarithm",
    )
    return convert_log_to_percent(interval, log_base or np.e)


def _derive_percent(metric: FittedMetric, meaning: str = _PERCENT_MEANING) -> FittedMetric:
    percent = metric.derive_form("percent")
    return replace(percent, meaning=f"{metric.meaning} {meaning}", combine_without_features=None)


_RATE = GroupMetric(
    "rate",
    "Rate",
    "The share of the group with the positive outcome, or its mean outcome.",
    "Why groups differ.",
    "outcome",
    family="data",
    terms=lambda rows: Ratio(rows.outcome),
    has_gap=False,
)
_RAW_GAP = replace(
    _RATE.derive_form("gap"),
    name="raw_gap",
    label="Raw gap",
    meaning="The group's rate minus the reference group's, with nothing adjusted.",
    cannot_show="Whether the groups differ in anything else that bears on the outcome.",
)
_declare_adjusted = partial(
    FittedMetric,
    estimator="adjusted_gap",
    nuisances=(PAIR_RESIDUALS,),
    checks=_build_overlap_checks,
)
EXPLAINED_GAP = _declare_adjusted(
    "explained_gap",
    "Explained gap",
    "The raw gap minus the like-for-like gap: the part that differences in the features account "
    "for.",
    "Whether the features are themselves fair grounds for a decision.",
    "outcome",
    terms=_build_slope_terms,
    combine=lambda summaries: summaries.compute_gap("mean") - _get_slope(summaries),
    interval=_build_adjusted_interval,
    supports_membership=True,
    combine_without_features=build_zero_gap,
)
ADJUSTED_GAP = replace(
    EXPLAINED_GAP,
    name="adjusted_gap",
    label="Like-for-like gap",
    meaning="The average gap between people of the two groups who have the same features.",
    cannot_show=_CAUSAL_LIMITATION,
    combine=_get_slope,
    combine_without_features=lambda summaries: summaries.compute_gap("mean"),
)
_REGRESSION_GAP = FittedMetric(
    "regression_gap",
    "Regression gap",
    "The group's coefficient in a plain regression on the features, with every category absorbed "
    "and every number as a straight line.",
    "The like-for-like gap, where the outcome follows curves or interactions.",
    "outcome",
    estimator="regression",
    nuisances=("regression",),
    terms=partial(_build_regression_terms, scale=0),
    checks=lambda coefficient, prepared: [],
    combine=_get_slope,
    interval=_build_regression_interval,
)
register_metrics(_RATE, _RAW_GAP, _RAW_GAP.derive_form("percent"))
register_metrics(
    EXPLAINED_GAP,
    replace(
        _derive_percent(EXPLAINED_GAP, "It is the difference of those two in per cent."),
        terms=_build_percent_terms,
        interval=_build_explained_percent,
    ),
    ADJUSTED_GAP,
    replace(
        _derive_percent(ADJUSTED_GAP), terms=_build_percent_terms, interval=_build_adjusted_percent
    ),
    _declare_adjusted(
        "adjusted_odds_ratio",
        "Like-for-like odds ratio",
        "The group's odds of the positive outcome over the reference group's, among people who "
        "have the same features. 1 means no gap.",
        _CAUSAL_LIMITATION,
        "ratio",
        needs=("classes",),
        terms=_build_odds_terms,
        combine=lambda summaries: summaries["odds"].estimate,
        interval=_build_odds_interval,
    ),
    _REGRESSION_GAP,
    replace(
        _derive_percent(_REGRESSION_GAP),
        terms=partial(_build_regression_terms, scale=1),
        interval=_build_regression_percent,
    ),
)
