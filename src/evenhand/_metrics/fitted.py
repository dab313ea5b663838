"""Metrics that need fitted nuisance functions, and the inputs of their declarations."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._estimators.residuals import SIDES, CoefficientTerms, Contrast
from evenhand._metrics import Estimator, Family, Form, Metric
from evenhand._stats import allowances
from evenhand._stats.estimate import Estimate, Values
from evenhand._stats.intervals import (
    UNBOUNDED,
    IntervalEstimate,
    Messages,
    StudentInterval,
    convert_log_to_percent,
)
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, RatioSummary, Sums, Terms

# The nuisances of a fit to two groups' rows, and of a fit to all groups' rows.
PAIR_RESIDUALS, POOLED_RESIDUALS = "pair residuals", "pooled residuals"
# A gap given the features needs this proportion of the group's variance to be left by them.
MIN_OVERLAP_PROPORTION = 0.01


@dataclass(frozen=True, eq=False)
class GroupNuisances:
    """A group's indicator, P(group | x), and E[outcome × indicator | x], each in shape (rows,)."""

    is_member: Bools
    propensity: Floats
    joint: Floats


@dataclass(frozen=True, eq=False)
class PairNuisances:
    """The outcome, its `mean` given the features, and the two groups that are compared."""

    outcome: Floats
    mean: Floats
    group: GroupNuisances
    reference: GroupNuisances

    def list_populations(self, only_positives: bool) -> list[tuple[str, Floats | Bools, Floats]]:
        """Return each side's name, its indicator, and that indicator's mean given the features."""
        return [
            (name, side.is_member * self.outcome, side.joint)
            if only_positives
            else (name, side.is_member, side.propensity)
            for name, side in zip(SIDES, (self.group, self.reference), strict=True)
        ]

    @property
    def sides(self) -> list[tuple[str, Bools]]:
        return list(zip(SIDES, (self.group.is_member, self.reference.is_member), strict=True))


@dataclass(frozen=True, eq=False)
class JointNuisances:
    """A binary outcome, all groups, and their distribution given the features.

    Attributes:
        members: The groups' indicators. This and the next three have shape (groups, rows).
        propensities: P(group | x).
        joints: P(outcome = 1, group | x).
        associations: Log odds ratios of outcome and group, given x.
        weights: The sampling weights.
    """

    outcome: Floats
    members: Floats | Bools
    propensities: Floats
    joints: Floats
    associations: Sequence[Floats]
    weights: Values = 1.0

    @property
    def mean(self) -> Floats:
        return np.asarray(self.joints.sum(axis=0) / self.propensities.sum(axis=0))

    @property
    def has_group(self) -> Bools:
        return np.asarray(self.members.any(axis=0))


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The rows that the learners were trained on.

    Attributes:
        weights: Scaled to sum to the effective sample size.
        profiles: A code for each combination of the discrete features.
        threshold: The probability at which a row is selected. None for a continuous outcome.
        in_sample: Whether these rows alone are scored.
        scored_per_trained: The number of scored rows over the number of training rows.
        optimism: The overfit of the associations.
    """

    weights: Floats
    profiles: Ints
    threshold: float | None
    in_sample: bool = True
    scored_per_trained: float = 1.0
    optimism: float = 0.0


@dataclass(frozen=True, eq=False)
class MetricSummaries:
    """A metric's ratios and checks by name, with the result of its `prepare` function."""

    ratios: Mapping[Hashable, RatioSummary]
    prepared: Any
    comparison: FittedComparison

    def __getitem__(self, name: Hashable) -> RatioSummary:
        return self.ratios[name]

    def get_sides(self, term: str = "") -> list[RatioSummary]:
        """Return the group's and the reference's summaries of `term`."""
        return [self[f"{side} {term}".strip()] for side in SIDES]

    def compute_gap(self, term: str = "") -> Estimate:
        """Return the group's ratio of `term` minus the reference's."""
        group, reference = self.get_sides(term)
        return group.estimate - reference.estimate

    def compute_row_effect(self, term: str = "") -> Floats:
        """Return how far one row moves a gap in rates: no events do not prove a rate of 0."""
        group, reference = self.get_sides(term)
        return np.asarray(
            np.hypot(
                safe_divide(1.0, group.effective_units), safe_divide(1.0, reference.effective_units)
            )
        )


def build_mean_terms(rows: PairNuisances | Contrast) -> Terms:
    """Return each side's mean outcome, so that `compute_gap("mean")` is the raw gap."""
    return {f"{name} mean": Ratio(mask * rows.outcome, mask) for name, mask in rows.sides}


def _build_mean_checks(pair: PairNuisances, prepared: object) -> list[Terms]:
    return [build_mean_terms(pair)]


def build_zero_gap(summaries: MetricSummaries) -> Estimate:
    """Return a gap of 0, which is what an empty set of features accounts for."""
    return summaries.compute_gap("mean") * 0.0


def build_cross_fitted_interval(
    estimate: Estimate, summaries: MetricSummaries, extra_se: Values = 0.0
) -> StudentInterval:
    """Return Student's interval, widened for the learners' errors and for any `extra_se`."""
    comparison, raw_se = summaries.comparison, summaries.compute_gap("mean").se
    # The product of the learners' errors is the only error where influence values vanish.
    remainder = allowances.REMAINDER * raw_se / math.sqrt(comparison.training_size)
    # Scoring more rows shrinks the sampling error, but not the learners' bias.
    bias_factor = math.sqrt(max(comparison.scored_per_trained - 1, 0))
    bias = allowances.LEARNER_BIAS * estimate.se * bias_factor
    return build_gap_interval(estimate, summaries, np.sqrt(remainder**2 + bias**2 + extra_se**2))


def build_residualized_interval(estimate: Estimate, summaries: MetricSummaries) -> StudentInterval:
    """Return Student's interval, widened by one row's effect if the outcome is binary."""
    extra_se = summaries.compute_row_effect("mean") if summaries.comparison.is_binary else 0.0
    return build_gap_interval(estimate, summaries, extra_se)


def build_gap_interval(
    estimate: Estimate, summaries: MetricSummaries, extra_se: Values
) -> StudentInterval:
    """Return Student's interval with `extra_se`, where both groups have weight."""
    limits = (-1.0, 1.0) if summaries.comparison.is_binary else UNBOUNDED
    is_empty = np.minimum(*(side.total_weight for side in summaries.get_sides("mean"))) <= 0
    reason = "one of the two groups has no weight in the rows that are scored"
    return StudentInterval(estimate, limits, extra_se=extra_se).exclude_where(is_empty, reason)


def require_positive_base(
    percent: IntervalEstimate, base: Estimate, min_z: float = 4
) -> IntervalEstimate:
    """Return `percent` where its denominator `base` is over `min_z` standard errors above 0."""
    reason = "the reference group's mean is not clearly above zero"
    return percent.exclude_where(base.value <= min_z * base.se, reason)


def describe_low_overlap(residual_proportion: Floats) -> Messages:
    """Return a caveat where the features leave too small a proportion of the group's variance."""
    caveat = "the features give the group away, which forces this value toward zero"
    return np.where(residual_proportion < MIN_OVERLAP_PROPORTION, caveat, np.array(None))


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedMetric(Metric):
    """A metric of two groups or, if it `is_per_attribute`, of all groups.

    Its `estimator` sets the type of the rows that its functions take: `PairNuisances` or
    `JointNuisances` for "cross_fitted", `CoefficientTerms` for "regression", and else `Contrast`.

    Attributes:
        prepare: Runs once, on the training rows.
        terms: Takes each part's rows and the result of `prepare`. The terms are summed together,
            so `combine` can do arithmetic on them.
        checks: Takes the same, and gives more sets of terms, for the interval alone.
        residualized_checks: Gives more such sets, from a `Contrast` and each group's indicator.
        combine_without_features: Gives the value when no feature is known. `explain` attributes
            the metrics that have it.
        caveat: Gives the note of each stratum's row.
        has_percent: Whether `{name}_percent` is registered too.
        supports_membership: Whether the groups' probabilities suffice.
    """

    terms: Callable[[Any, Any], Terms]
    combine: Callable[[MetricSummaries], Estimate] = MetricSummaries.compute_gap
    interval: Callable[[Estimate, MetricSummaries], IntervalEstimate] = build_cross_fitted_interval
    prepare: Callable[[Any, TrainingRows], object] | None = None
    checks: Callable[[Any, Any], Iterable[Terms]] = _build_mean_checks
    residualized_checks: Callable[[Contrast, Sequence[Bools]], Iterable[Terms]] | None = None
    combine_without_features: Callable[[MetricSummaries], Estimate] | None = None
    caveat: Callable[[MetricSummaries], Messages] | None = None
    has_percent: bool = False
    is_per_attribute: bool = False
    supports_membership: bool = False
    estimator: Estimator = "cross_fitted"
    family: Family = "data"
    form: Form = "gap"
    nuisances: tuple[str, ...] = ("outcome", "propensity")

    @property
    def is_residualized(self) -> bool:
        """Whether its terms are made of residuals, and not of the learners' predictions."""
        return self.estimator in ("adjusted_gap", "conditional_covariances")

    def iterate_forms(self) -> Iterator[Metric]:
        yield self
        if self.has_percent:
            yield replace(
                self.derive_form("percent"),
                terms=lambda pair, prepared: self.terms(pair, prepared) | build_mean_terms(pair),
                combine=lambda sums: 100 * self.combine(sums) / sums["reference mean"].estimate,
                interval=self._build_percent_interval,
                combine_without_features=None,
            )

    def _build_percent_interval(
        self, estimate: Estimate, summaries: MetricSummaries
    ) -> IntervalEstimate:
        gap = self.interval(self.combine(summaries), summaries)
        if log_base := summaries.comparison.log_base:
            return convert_log_to_percent(gap, log_base)
        assert isinstance(gap, StudentInterval)
        base = summaries["reference mean"].estimate
        extra_se = safe_divide(100 * gap.extra_se, base.value)
        percent = StudentInterval(estimate, reasons=gap.reasons, extra_se=extra_se)
        return require_positive_base(percent, base)


@dataclass(frozen=True, eq=False)
class FittedComparison:
    """What the training rows fix for some `metrics`, so that any rows can be summed separately.

    `training_size` is the effective number of training rows, reduced for a rare binary outcome. An
    outcome that is a logarithm has a `log_base`.
    """

    metrics: Mapping[str, FittedMetric]
    prepared: Mapping[str, object]
    training_size: float
    scored_per_trained: float
    is_binary: bool
    log_base: float | None = None

    @classmethod
    def from_training(
        cls,
        metrics: Sequence[FittedMetric],
        rows: PairNuisances | JointNuisances,
        training: TrainingRows,
    ) -> FittedComparison:
        """Prepare `metrics` on the training `rows`. A function that several share runs once."""
        results = {f: f(rows, training) for f in {metric.prepare for metric in metrics} if f}
        prepared = {metric.name: metric.prepare and results[metric.prepare] for metric in metrics}
        size, is_binary = float(training.weights.sum()), training.threshold is not None
        if is_binary:
            rate = float(training.weights @ rows.outcome) / size
            size = 1 + 4 * rate * (1 - rate) * size
        by_name = {metric.name: metric for metric in metrics}
        return cls(by_name, prepared, size, training.scored_per_trained, is_binary)

    def compute_sums(
        self,
        rows: PairNuisances | JointNuisances | Contrast | CoefficientTerms,
        partition: Partition,
        by_unit: bool = False,
        checks: bool = True,
    ) -> dict[Hashable, Sums]:
        """Sum `rows`, with one cell for each stratum. The result adds over parts, key by key.

        A metric's key is its name. A set of checks, which metrics can share, has a tuple as key.
        """
        sums: dict[Hashable, Sums] = {}
        for name, metric in self.metrics.items():
            sums[name] = Sums.from_ratios(
                metric.terms(rows, self.prepared[name]), partition, by_unit
            )
            if checks and (metric.checks.__name__, 0) not in sums:
                for index, terms in enumerate(metric.checks(rows, self.prepared[name])):
                    sums[metric.checks.__name__, index] = Sums.from_ratios(
                        terms, partition, by_unit
                    )
        return sums

    def collect_summaries(self, sums: Mapping[Hashable, Sums], name: str) -> MetricSummaries:
        """Return the summaries of the metric `name` and of every check in `sums`."""
        checks = [check for key, check in sums.items() if isinstance(key, tuple)]
        # A ChainMap writes only to its first mapping, and nothing writes to this one.
        ratios: Mapping[Hashable, RatioSummary] = ChainMap(sums[name], *checks)  # type: ignore[arg-type]
        return MetricSummaries(ratios, self.prepared[name], self)

    def compute_values(
        self, sums: Mapping[Hashable, Sums], name: str, min_se: Values = 0.0
    ) -> IntervalEstimate:
        """Return the metric `name` in every stratum, with a standard error of at least `min_se`."""
        metric, summaries = self.metrics[name], self.collect_summaries(sums, name)
        estimate = metric.combine(summaries)
        deficit = np.maximum(min_se**2 - estimate.variance, 0)
        return metric.interval(estimate.add_variance(deficit), summaries)
