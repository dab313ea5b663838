"""The residuals of a nuisance fit, with leverage corrections, as the metrics receive them.

Traces come from random probes: Hutchinson (1989), "A stochastic estimator of the trace of the
influence matrix for Laplacian smoothing splines".
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._estimators.moments import MomentEquation, Spillover
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Ratio

# Every metric imports this module, and these would load SciPy's solvers at start-up.
if TYPE_CHECKING:
    from evenhand._estimators.nuisance_fit import NuisanceFit
    from evenhand._linear.projection import Projection

SIDES = ("group", "reference")
MIN_STRATUM_GROUP_SIZE = 3
_CACHED_INDICATORS = 6


@dataclass(frozen=True, eq=False)
class Residualizer:
    """A projection, with the corrections for its leverage.

    `units` has one code for the copies of a row or for a cluster. `correlations` holds the
    within-unit correlation of the outcome's residuals, and that of the group's.

    `probes` has random signs for each row and then, if there are units, as many for each unit.
    """

    projection: Projection
    sample: Sample
    units: Ints | None
    correlations: tuple[float, float]
    probes: Floats

    def residualize(self, columns: Floats) -> Floats:
        """Return the residuals of `columns`, of shape (rows,) or (rows, columns)."""
        return self.projection.residualize(columns)

    def build_instrument(self, group_residual: Floats) -> Floats:
        """Return the weights of the outcome in the gap, up to a constant factor.

        A row's residual keeps only 1 − h of its variance, where h is its leverage. Undoing that
        keeps small job titles and extreme rows from counting too little in a gap that varies.
        """
        return self.residualize(group_residual / self._residual_fractions)

    def compute_covariance_scale(self, from_outcome_noise: bool = False) -> Floats:
        """Return the factors that turn a product of residuals into a row's conditional covariance.

        Rows that have no residual are assumed to be like the rest. The covariance comes from the
        group's noise, unless `from_outcome_noise`.
        """
        factors = self.sample.sample_weight / self._counts / self._residual_fractions
        correlation = self.correlations[not from_outcome_noise]
        retained = self._average_probes(factors @ np.square(self._probe_residuals), correlation)
        # The people behind one row differ in ways that no feature can absorb.
        retained += float(factors @ (self._counts - 1))
        return np.asarray(
            self.sample.sample_weight.sum() / max(retained, 1e-9) / self._residual_fractions
        )

    def compute_score_scale(self, instrument: Floats) -> Floats:
        """Return the factors that give a projected `instrument` times a residual its variance.

        They are MacKinnon and White's HC2 for the largest category and the dense terms. A common
        factor makes the variance exact on the probes, as Bell and McCaffrey's does for clusters.
        """
        scale = 1 / np.sqrt(self._residual_fractions)
        weighted = (self.sample.sample_weight * instrument)[:, None]
        # Copies share a fit, but count as so many people in a variance.
        correlation = 0.0 if self.sample.clusters is None else self.correlations[0]
        expected, estimated = (
            self._average_probes(self._sum_squares(weighted * noise), correlation)
            for noise in (self.probes, scale[:, None] * self._probe_residuals)
        )
        excess = (expected / estimated - 1) / self._counts.mean() if estimated > 0 else 0.0
        return np.asarray(scale * np.sqrt(1 + excess))

    @cached_property
    def _probe_residuals(self) -> Floats:
        return self.residualize(self.probes)

    def _average_probes(self, statistics: Floats, correlation: float) -> float:
        """Return the mean of a quadratic statistic under noise with this `correlation` in units."""
        probe_count = len(statistics) // (1 if self.units is None else 2)
        independent, shared = statistics[:probe_count].mean(), statistics[-probe_count:].mean()
        return float((1 - correlation) * independent + correlation * shared)

    @cached_property
    def _counts(self) -> Floats:
        """The number of independent people behind each row."""
        counts = self.sample.counts
        return (
            np.ones(self.sample.row_count) if counts is None or self.units is not None else counts
        )

    @cached_property
    def _residual_fractions(self) -> Floats:
        """One less each person's leverage. A level's only row has no residual to correct."""
        return np.asarray((1 - self.projection.leverage / self._counts).clip(0.25))

    def _sum_squares(self, scores: Floats) -> Floats:
        if self.sample.clusters is not None:
            scores = np.column_stack([np.bincount(self.sample.clusters, s) for s in scores.T])
        return np.asarray(np.square(scores).sum(axis=0))


@dataclass(eq=False)
class ContrastCache:
    """The arrays that contrasts of one outcome with one fit have in common."""

    residuals: dict[str, dict[bytes, Floats]] = field(default_factory=dict)
    covariance_scales: dict[bool, Floats] = field(default_factory=dict)
    outcome_residual: Floats | None = None
    score_scale: Floats | None = None
    stratified: Contrast | None = None


@dataclass(frozen=True, eq=False)
class Contrast:
    """The rows of two groups, or of all groups with two marked. `strata` divides the rows.

    `counterparts` marks the rows in the region of common support. Contrasts of one outcome
    with one `fit` can share their `cache`.
    """

    outcome: Floats
    group: Bools
    reference: Bools
    fit: NuisanceFit
    counterparts: Bools | None = None
    strata: Partition | None = None
    cache: ContrastCache = field(default_factory=ContrastCache)

    @property
    def sides(self) -> list[tuple[str, Bools]]:
        return list(zip(SIDES, (self.group, self.reference), strict=True))

    @property
    def log_outcome(self) -> Floats | None:
        return self.fit.responses.log_outcome

    def residualize(self, column: Floats | Bools) -> Floats:
        residualize = self.fit.residualizer.residualize
        if column.dtype != bool:
            return residualize(column.astype(float))
        return self._get_cached("rows", column.astype(bool), lambda mask: residualize(1.0 * mask))

    def residualize_positives(self, member: Bools) -> Floats:
        """Return the residual of the indicator of `member` rows whose binary outcome is 1."""
        return self._get_cached("positives", member, self.fit.residualize_positives)

    def _get_cached(self, name: str, mask: Bools, compute: Callable[[Bools], Floats]) -> Floats:
        """Several metrics need the same residuals, and every comparison needs the reference's."""
        recent, key = self.cache.residuals.setdefault(name, {}), np.packbits(mask).tobytes()
        recent[key] = recent.pop(key) if key in recent else compute(mask)
        if len(recent) > _CACHED_INDICATORS:
            del recent[next(iter(recent))]
        return recent[key]

    def stratify(self, strata: Partition) -> Contrast:
        """Return this contrast by `strata`. The last result is reused, with its joint solution."""
        last = self.cache.stratified
        if last is None or not np.array_equal(last.group, self.group):
            last = self.cache.stratified = replace(self, strata=strata, cache=ContrastCache())
        return last

    @cached_property
    def group_residual(self) -> Floats:
        return self.residualize(self.group)

    @cached_property
    def instrument(self) -> Floats:
        return self.fit.residualizer.build_instrument(self.group_residual)

    @property
    def outcome_residual(self) -> Floats:
        if self.cache.outcome_residual is None:
            self.cache.outcome_residual = self.residualize(self.outcome) - self.fit.outcome_offset
        return self.cache.outcome_residual

    @cached_property
    def log_residual(self) -> Floats:
        """Zero if the outcome has no logarithm."""
        if self.log_outcome is None:
            return np.zeros(len(self.outcome))
        return self.residualize(self.log_outcome) - self.fit.log_offset

    @cached_property
    def score_scale(self) -> Floats:
        """The correction of each row's score for leverage, and for spillover between strata."""
        if self.cache.score_scale is None:
            self.cache.score_scale = self.fit.residualizer.compute_score_scale(self.instrument)
        if self.strata is None:
            return self.cache.score_scale
        factors = np.sqrt(self.spillover.gap_factors)[self.strata.blocks]
        return np.asarray(self.cache.score_scale * factors)

    @cached_property
    def spillover(self) -> Spillover:
        is_eligible = self._has_min_size(self.group) & self._has_min_size(self.reference)
        return Spillover.from_equation(self._build_local_equation(self.group), 0, is_eligible)

    @cached_property
    def equation(self) -> MomentEquation:
        return self._build_equation(self.group)

    @cached_property
    def outcome_slope(self) -> Ratio:
        return self._build_slope(self._local_outcome_residual)

    @cached_property
    def log_slope(self) -> Ratio:
        return self._build_slope(self.equation.remove_spillover(self.log_residual))

    def remove_spillover(self, indicator: Bools, residual: Floats) -> Floats:
        """Return `residual` as if every stratum had the row's own slope on `indicator`."""
        if self.strata is None:
            return residual
        return self._build_equation(indicator).remove_spillover(residual)

    def compute_covariances(self, member: Bools, positives: bool = False) -> Floats:
        """Return terms whose mean is the outcome's mean conditional covariance with the indicator
        of `member` rows or, with `positives`, of those among them whose outcome is 1."""
        scales = self.cache.covariance_scales
        if positives not in scales:
            scales[positives] = self.fit.residualizer.compute_covariance_scale(positives)
        if positives:
            residual = self.remove_spillover(member & (self.outcome == 1), self.outcome_residual)
            return np.asarray(self.residualize_positives(member) * residual * scales[positives])
        if np.array_equal(member, self.group) or np.array_equal(member, ~self.group):
            residual = self._local_outcome_residual
        else:
            residual = self.remove_spillover(member, self.outcome_residual)
        return np.asarray(self.residualize(member) * residual * scales[positives])

    def divide_totals(self, numerator: Floats, denominator: Floats) -> Floats:
        """Return, for each row, the ratio of two totals over its stratum."""
        totals = map(self.equation.sum_by_cell, (numerator, denominator))
        return np.asarray(safe_divide(*totals)[self._partition.blocks])

    @cached_property
    def _partition(self) -> Partition:
        return self.strata or Partition.from_sample(self.fit.residualizer.sample)

    @cached_property
    def _local_outcome_residual(self) -> Floats:
        residual = self.outcome_residual
        return residual if self.strata is None else self.equation.remove_spillover(residual)

    def _build_slope(self, local_residual: Floats) -> Ratio:
        solution = self.equation.solve_locally(local_residual)
        return self.equation.build_ratio(0, solution, solution.moments * self.score_scale)

    def _build_local_equation(self, indicator: Bools) -> MomentEquation:
        residual = self.residualize(indicator)
        instrument = self.instrument if indicator is self.group else residual
        columns = instrument[None], 1.0 * indicator[None], residual[None]
        return MomentEquation(self.fit.residualizer.residualize, self._partition, *columns)

    def _build_equation(self, indicator: Bools) -> MomentEquation:
        equation = self._build_local_equation(indicator)
        if self.strata is None:
            return equation
        is_solvable = self.spillover.is_solvable & self._has_min_size(indicator)
        return replace(equation, is_solvable=is_solvable[:, None])

    def _has_min_size(self, row_mask: Bools) -> Bools:
        return (
            self._partition.sum_by_block(self._partition.sample_count * row_mask)
            >= MIN_STRATUM_GROUP_SIZE
        )


@dataclass(frozen=True, eq=False)
class CoefficientTerms:
    """A group's coefficient in the plain regression, as terms that sum to it, on the outcome's
    own scale and then, if every amount is above 0, in logarithms. The interval takes their scores
    times any `leverage`, and the standard error is the usual one."""

    terms: list[Ratio]
    leverage: Floats | None = None
