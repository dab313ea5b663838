"""Conditional mutual information between outcome and group, and a test that it is zero.

The test is the generalised covariance measure of Shah and Peters (2020), "The hardness of
conditional independence testing and the generalised covariance measure", unweighted and weighted.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, safe_divide, sum_by_code
from evenhand._estimators.residuals import Contrast
from evenhand._metrics import register_metric
from evenhand._metrics.fitted import (
    POOLED_RESIDUALS,
    FittedMetric,
    JointNuisances,
    MetricSummaries,
    TrainingRows,
    describe_low_overlap,
)
from evenhand._stats import allowances
from evenhand._stats.estimate import Estimate, Values
from evenhand._stats.intervals import IntervalEstimate, StudentInterval, compute_two_sided_p
from evenhand._stats.sums import Ratio, Terms


class _TrainingStatistics(NamedTuple):
    mean_associations: Floats
    effective_size: float
    in_sample: bool
    optimism: float

    @property
    def group_count(self) -> int:
        return len(self.mean_associations)


def _list_tested_groups(group_count: int) -> range:
    """Two groups give the same test, so only the first is tested."""
    return range(1 if group_count == 2 else group_count)


def _summarise_training(joint: JointNuisances, training: TrainingRows) -> _TrainingStatistics:
    size = float(training.weights.sum())
    means = np.array([(values * training.weights).sum() / size for values in joint.associations])
    return _TrainingStatistics(means, size, training.in_sample, training.optimism)


def _build_information_terms(joint: JointNuisances, prepared: _TrainingStatistics) -> Terms:
    """Each row's log of P(outcome | group, x) / P(outcome | x)."""
    groups, rows = np.nonzero(joint.members)
    p, pooled_p = joint.joints[groups, rows] / joint.propensities[groups, rows], joint.mean[rows]
    ratio = np.where(joint.outcome[rows] == 1, p / pooled_p, (1 - p) / (1 - pooled_p))
    logs = sum_by_code(rows, joint.members[groups, rows] * np.log(ratio), len(joint.outcome))
    return {"information": Ratio(logs, joint.has_group)}


def _build_test_terms(joint: JointNuisances, prepared: _TrainingStatistics) -> Iterator[Terms]:
    """Yield each group's residual covariance, weighted by how its odds ratio varies, and the
    variances of both tests under independence."""
    has_group, mean = joint.has_group, joint.mean
    residual, noise = joint.outcome - mean, has_group * mean * (1 - mean) * joint.weights
    total = joint.propensities.sum(axis=0)
    yield {"weight": Ratio(1.0 * has_group * joint.weights, has_group)}
    for group in _list_tested_groups(prepared.group_count):
        p = joint.propensities[group] / total
        product = (joint.members[group] - has_group * p) * residual
        deviation = joint.associations[group] - prepared.mean_associations[group]
        yield {("weighted", group): Ratio(deviation * product, has_group)}
        for test, weight in (("unweighted", 1.0), ("weighted", deviation)):
            yield {(test, group, "null"): Ratio(weight**2 * p * (1 - p) * noise, has_group)}


def _build_covariance_terms(rows: Contrast, members: Sequence[Bools]) -> Iterator[Terms]:
    """Yield the unweighted test's statistics from `rows`: the learners' residuals share a bias."""
    residual_variance, total_variance = np.zeros(len(rows.outcome)), np.zeros(len(rows.outcome))
    for group in _list_tested_groups(len(members)):
        covariances, p = rows.compute_covariances(members[group]), members[group].mean()
        residual_variance += np.square(rows.residualize(members[group]))
        total_variance += p * (1 - p)
        yield {("unweighted", group): Ratio(covariances, None, covariances * rows.score_scale)}
    yield {"residual variance": Ratio(residual_variance, total_variance)}


@dataclass(frozen=True, eq=False, kw_only=True)
class _InformationInterval(StudentInterval):
    """The lower bound is 0 unless a separate test rejects independence."""

    independence_p_values: Floats

    def compute_half_width(self, z: Floats) -> Floats:
        includes_zero = (z < 0) & (self.independence_p_values >= compute_two_sided_p(z))
        return np.where(includes_zero, self.estimate.value, super().compute_half_width(z))

    def compute_p_values(self, null: float = 0.0) -> Floats:
        return self.independence_p_values


def _build_information_interval(estimate: Estimate, summaries: MetricSummaries) -> IntervalEstimate:
    """At independence the influence values vanish, and the remaining error is of order 1/n.

    Odds ratios fitted in sample add (groups - 1) / 2n, by Wilks' theorem. A weak pattern goes
    undetected. A detected one is fitted with error, which lowers the estimate by up to the
    learner's optimism.
    """
    training, weight = summaries.prepared, summaries["information"].total_weight
    n = safe_divide(weight, summaries["weight"].estimate.value)
    estimate = estimate - training.in_sample * safe_divide(training.group_count - 1, 2 * n)
    estimate = estimate + np.maximum(-estimate.value, 0.0)
    margin = bound_undetected_information(training.group_count, n.clip(max=training.effective_size))
    return _InformationInterval(
        estimate,
        (0.0, math.log(2)),
        upper_margin=margin + training.optimism,
        independence_p_values=_test_independence(summaries),
    ).exclude_where(weight <= 0, "no row that is scored is in a group that was learnt")


def bound_undetected_information(group_count: int, row_count: Values) -> Floats:
    """Return the information, in nats, that a learner can fail to detect in `row_count` rows."""
    scale = allowances.UNDETECTED_INFORMATION * math.sqrt(group_count - 1)
    return np.asarray(safe_divide(scale, row_count))


def _test_independence(summaries: MetricSummaries) -> Floats:
    """Return the smallest p-value of both tests in all groups, with Šidák's adjustment."""
    from scipy.special import ndtr

    def compute_z(test: str, group: int) -> Floats:
        covariance, null = summaries[test, group].estimate, summaries[test, group, "null"]
        # With few events the observed variance can be far too small; the model's is not.
        variance = np.maximum(
            covariance.variance, safe_divide(null.estimate.value, null.total_weight)
        )
        return np.asarray(covariance.value / np.sqrt(variance.clip(1e-24)))

    groups = _list_tested_groups(summaries.prepared.group_count)
    p_values = [compute_two_sided_p(compute_z("unweighted", group)) for group in groups]
    # Each fold's weights are fitted on the other folds, which can double the variance.
    p_values += [ndtr(-compute_z("weighted", group) / math.sqrt(2)) for group in groups]
    smallest = np.min(p_values, axis=0).clip(max=1 - 1e-16)
    return np.asarray(-np.expm1(len(p_values) * np.log1p(-smallest)))


def _get_information(summaries: MetricSummaries) -> Estimate:
    return summaries["information"].estimate


register_metric(
    FittedMetric(
        "cmi",
        "Conditional information",
        "How much the group tells about the outcome once the features are known. It sees gaps of "
        "opposite sign, which cancel in an average.",
        "Which group is favoured.",
        "nats",
        needs=("classes",),
        nuisances=("outcome", "propensity", "association", POOLED_RESIDUALS),
        is_per_attribute=True,
        prepare=_summarise_training,
        terms=_build_information_terms,
        checks=_build_test_terms,
        residualized_checks=_build_covariance_terms,
        combine=_get_information,
        interval=_build_information_interval,
        caveat=lambda sums: describe_low_overlap(sums["residual variance"].estimate.value),
        combine_without_features=_get_information,
    )
)
