"""Tests and estimates of the difference between the gap inside a segment and the gap outside it.

A gap that is a constant percentage differs in amount between jobs, and a constant odds ratio
differs in percentage points. So a segment must differ on every scale on which a gap could be
constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import expit, logit, ndtri

from evenhand._arrays import Bools, Floats, safe_divide
from evenhand._estimators.moments import MomentEquation
from evenhand._estimators.residuals import Contrast
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._stats.intervals import (
    UNBOUNDED,
    IntervalEstimate,
    StudentInterval,
    convert_log_to_percent,
)
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Ratio, Sums


class SegmentGap(Protocol):
    """One comparison of two groups. Rows that are neither `inside` nor `outside` are excluded."""

    @property
    def sample(self) -> Sample: ...

    @property
    def group_masks(self) -> Sequence[Bools]:
        """The rows of the group, and those of the reference."""

    def compute_terms(self, row_mask: Bools) -> Floats:
        """Return the terms, of shape (rows, terms), for a search among the rows of `row_mask`."""

    def screen_rules(self, inside: Floats, outside: Floats) -> tuple[Floats, Bools]:
        """From sums of shape (terms, rules), return a rough z and whether inside is wider."""

    def test_difference(self, inside: Bools, outside: Bools) -> float:
        """Return the z of the difference between the two gaps, under the sampling design."""

    def estimate_gaps(self, inside: Bools, outside: Bools) -> list[IntervalEstimate]:
        """Return the two gaps in the metric's units and then, if that is defined, in percent."""


def _combine_scales(z_scores: Floats) -> Floats:
    """Return the z nearest 0 along the first axis, or 0 if the signs disagree.

    This is the intersection-union test of Berger (1982), "Multiparameter hypothesis testing and
    acceptance sampling".
    """
    return np.asarray(z_scores.min(axis=0).clip(0) + z_scores.max(axis=0).clip(max=0))


@dataclass(frozen=True, eq=False)
class AdjustedSegmentGap:
    """The like-for-like gap within segments, from the audit's own residualization."""

    contrast: Contrast
    sample: Sample
    is_binary: bool
    log_base: float | None

    @property
    def group_masks(self) -> list[Bools]:
        return [self.contrast.group, self.contrast.reference]

    def compute_terms(self, row_mask: Bools) -> Floats:
        instrument, (outcomes, effects) = self.contrast.group_residual * row_mask, self._scales
        weighted, squares = (
            self.sample.sample_weight * instrument,
            self.sample.squared_weight * instrument**2,
        )
        residuals = self._compute_null_residuals(instrument)
        # There is no leverage correction, because the test residualizes a rule's instrument.
        by_scale = [weighted * residuals, weighted * effects, squares * np.square(residuals)]
        return np.vstack([squares, weighted * outcomes[0], *by_scale]).T

    def screen_rules(self, inside: Floats, outside: Floats) -> tuple[Floats, Bools]:
        total = inside + outside
        scores, information, _ = np.split(inside[2:], 3)
        total_scores, total_information, total_noise = np.split(total[2:], 3)
        fraction, mean_noise = (
            safe_divide(information, total_information),
            safe_divide(total_noise, total[0]),
        )
        inner_noise, outer_noise = (
            np.maximum(sums[-len(fraction) :], mean_noise * sums[0]) for sums in (inside, outside)
        )
        variances = (1 - fraction) ** 2 * inner_noise + fraction**2 * outer_noise
        z_scores = safe_divide(scores - fraction * total_scores, np.sqrt(variances.clip(0)))
        gaps = safe_divide(inside[1], fraction[0]), safe_divide(outside[1], 1 - fraction[0])
        return _combine_scales(z_scores), np.abs(gaps[0]) > np.abs(gaps[1])

    def test_difference(self, inside: Bools, outside: Bools) -> float:
        """A score test, whose variance is estimated under the null hypothesis.

        A few large residuals or clusters therefore cannot make it significant (Efron, 1969,
        "Student's t-test under symmetry conditions").
        """
        equation = self._build_equation(inside, outside)
        # The two instruments, made orthogonal to the nuisance regressors but not to each other's.
        instruments, jacobian = equation.instruments, equation.jacobian[0]
        projection = jacobian[:2, 2:] @ np.linalg.pinv(jacobian[2:, 2:])
        inner, outer = instruments[:2] - projection @ instruments[2:]
        weights, effects, pooled = self.sample.sample_weight, self._scales[1], inner + outer
        fractions = safe_divide(effects @ (weights * inner), effects @ (weights * pooled))
        multipliers = inner - fractions[:, None] * pooled
        residuals = self._compute_null_residuals(pooled)
        terms = {
            scale: Ratio(scores, None, scores * self.contrast.score_scale)
            for scale, scores in enumerate(multipliers * residuals)
        }
        sums = Sums.from_ratios(terms, Partition.from_sample(self.sample))
        totals = [sums[scale].estimate[0] * weights.sum() for scale in terms]
        min_variances = self._compute_min_variance(multipliers, residuals, inside)
        errors = np.sqrt(np.maximum([total.variance for total in totals], min_variances))
        return float(
            _combine_scales(safe_divide(np.array([total.value for total in totals]), errors))
        )

    def estimate_gaps(self, inside: Bools, outside: Bools) -> list[IntervalEstimate]:
        equation = self._build_equation(inside, outside)
        multipliers = (equation.inverse[0] @ equation.instruments)[:2]

        def estimate_slopes(outcome: Floats) -> StudentInterval:
            slopes, _, residual = equation.solve(outcome)
            squares = np.square(multipliers)
            proportions = safe_divide(squares, (squares @ self.sample.sample_weight)[:, None])
            scores = multipliers * residual * self.contrast.score_scale
            # Both slopes depend on all rows, like two groups with soft membership.
            partition = Partition.from_sample(self.sample).with_membership(
                np.ones((2, len(outcome)))
            )
            ratio = Ratio(proportions * slopes[:2, :1], proportions, scores)
            estimate = Sums.from_ratios({"slope": ratio}, partition)["slope"].estimate
            min_variance = self._compute_min_variance(multipliers, residual, inside)
            estimate = estimate.add_variance((min_variance - estimate.variance).clip(0))
            return StudentInterval(estimate, (-1.0, 1.0) if self.is_binary else UNBOUNDED)

        gaps = estimate_slopes(self.contrast.outcome_residual)
        if self.log_base:
            return [gaps, convert_log_to_percent(gaps, self.log_base)]
        if self.contrast.log_outcome is None:
            return [gaps]
        return [gaps, convert_log_to_percent(estimate_slopes(self._scales[0][0]))]

    @cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        """The residualized outcome and effect of a constant gap, each of shape (scales, rows)."""
        contrast = self.contrast
        outcome, group = contrast.outcome, contrast.group
        additive, residual = contrast.group_residual, contrast.outcome_residual
        if contrast.log_outcome is not None:
            weighted = self.sample.sample_weight * additive
            amounts = outcome - group * safe_divide(weighted @ residual, weighted @ additive)
            # After a constant amount is removed, both groups have one distribution on any scale.
            # The log scale has the lowest variance.
            min_amount = np.quantile(outcome, 0.01) / 2
            clipped = amounts.clip(min_amount)
            logs, effect = self._residualize_columns(
                [np.log(clipped), group * (amounts > min_amount) / clipped]
            )
            outcomes = np.array([contrast.log_residual, logs - contrast.fit.log_offset])
            return outcomes, np.array([additive, effect])
        effects = [additive]
        if self.is_binary and not self.log_base:
            columns = [group * outcome, group * self._compute_odds_effect()]
            ratio, odds = self._residualize_columns(columns)
            effects += [ratio, additive - ratio, odds]
        elif outcome.min() >= 0 and not self.log_base:
            effects.extend(self._residualize_columns([group * outcome]))
        return np.broadcast_to(residual, (len(effects), len(residual))), np.array(effects)

    def _compute_odds_effect(self) -> Floats:
        """Return p0 (1 − p1) by row, to which the gap is proportional at a constant odds ratio.

        p0 and p1 are the positive rates of the reference and of the group. The row's own residual
        corrects their product to first order.
        """
        contrast, residual = self.contrast, self.contrast.group_residual
        probability = (contrast.outcome - contrast.outcome_residual).clip(0.02, 0.98)
        weighted, propensity = (
            self.sample.sample_weight * residual,
            (contrast.group - residual).clip(0, 1),
        )
        information = weighted @ (residual * probability * (1 - probability))
        log_ratio = np.clip(safe_divide(weighted @ contrast.outcome_residual, information), -4, 4)
        p0, p1 = (expit(logit(probability) + log_ratio * (code - propensity)) for code in (0, 1))
        return np.asarray(p0 * (1 - p1) + (contrast.outcome - p1) * (p0 * (1 - p0) / p1 - p0))

    def _residualize_columns(self, columns: Sequence[Floats]) -> Floats:
        """Return the residuals of `columns` in shape (columns, rows)."""
        return self.contrast.fit.residualizer.residualize(np.array(columns, dtype=float).T).T

    def _compute_null_residuals(self, instrument: Floats) -> Floats:
        """Return the residuals on each scale from one gap for the rows of `instrument`."""
        (outcomes, effects), weighted = self._scales, self.sample.sample_weight * instrument
        residuals = (
            outcomes - safe_divide(outcomes @ weighted, effects @ weighted)[:, None] * effects
        )
        # Residuals of the size of rounding error are no evidence.
        return np.asarray(residuals * (residuals.std(axis=1) > 1e-6 * self._outcome_sd)[:, None])

    @cached_property
    def _outcome_sd(self) -> float:
        logs = self.contrast.log_outcome
        return float((self.contrast.outcome if logs is None else logs).std()) or np.inf

    def _build_equation(self, inside: Bools, outside: Bools) -> MomentEquation:
        """Return the equations of the gaps `inside` and `outside`, then of the nuisance parameters.

        Those are the gap of any excluded rows and the segment's intercept. Each cell has its own
        regressor, which gives every row's weight in each gap.
        """
        contrast, excluded = self.contrast, ~(inside | outside)
        cells = np.array([inside, outside, *[excluded] * bool(excluded.any())])
        regressors = np.vstack([cells * contrast.group, inside])
        residuals = self._residualize_columns([*regressors, *(cells * contrast.group_residual)])
        intercept = residuals[len(cells)]
        # The projection may already span the segment's intercept.
        count = len(cells) + bool(intercept @ intercept > 2e-6 * inside.sum())
        instruments = np.vstack([residuals[-len(cells) :], residuals[len(cells) : count]])
        return MomentEquation(
            contrast.fit.residualizer.residualize,
            Partition.from_sample(self.sample),
            instruments,
            regressors[:count],
            residuals[:count],
        )

    def _compute_min_variance(
        self, multipliers: Floats, residuals: Floats, inside: Bools
    ) -> Floats:
        """Return a lower bound on the variance of each sum of `multipliers * residuals`.

        A small sample from a skewed distribution often misses the tail and understates variance.
        So the segment's noise is at least that of its two groups pooled, and that of all rows.
        """
        noise = np.square(np.atleast_2d(residuals) * self.contrast.score_scale)
        weights, squares = (
            self.sample.sample_weight,
            self.sample.squared_weight * np.square(multipliers),
        )
        mean_noise = noise @ weights / weights.sum()
        inner_noise = np.maximum(noise @ (weights * inside) / weights[inside].sum(), mean_noise)
        return np.asarray(inner_noise * (squares @ inside) + mean_noise * (squares @ ~inside))


@dataclass(frozen=True, eq=False)
class ModelSegmentGap:
    """A model's gap in `metric` within segments: the difference of two group means.

    The rows are those of two groups, and `is_member` marks the one that is not the reference.
    """

    metric: GroupMetric
    observed: ObservedRows
    is_member: Bools
    sample: Sample

    @cached_property
    def _ratio(self) -> Ratio:
        ratio = self.metric.terms(self.observed)
        assert isinstance(ratio, Ratio)
        return ratio

    @cached_property
    def group_masks(self) -> list[Bools]:
        is_counted = True if self._ratio.denominator is None else self._ratio.denominator > 0
        return [self.is_member & is_counted, ~self.is_member & is_counted]

    @cached_property
    def _terms(self) -> Floats:
        values, weights = self._ratio.numerator, self.sample.sample_weight
        moments = weights, self.sample.squared_weight, weights * values, weights * values * values
        return np.column_stack([moment * mask for moment in moments for mask in self.group_masks])

    def compute_terms(self, row_mask: Bools) -> Floats:
        return self._terms

    def screen_rules(self, inside: Floats, outside: Floats) -> tuple[Floats, Bools]:
        z_scores, gaps = self._compare_gaps(inside, outside)
        return _combine_scales(z_scores), np.abs(gaps[0]) > np.abs(gaps[1])

    def test_difference(self, inside: Bools, outside: Bools) -> float:
        """The difference gets the metric's own test, and the other scales get its design effect."""
        [gaps] = self.estimate_gaps(inside, outside)
        [p_value] = (gaps[:1] - gaps[1:]).compute_p_values()
        sums = ((row_mask @ self._terms)[:, None] for row_mask in (inside, outside))
        z_scores = self._compare_gaps(*sums)[0][:, 0]
        deflation = 1.0 if p_value < 1e-150 else safe_divide(-ndtri(p_value / 2), abs(z_scores[0]))
        return float(_combine_scales(z_scores) * min(deflation, 1.0))

    def estimate_gaps(self, inside: Bools, outside: Bools) -> list[IntervalEstimate]:
        cells = np.where(inside | outside, 2 * ~self.is_member + outside, -1)
        partition = Partition.from_sample(self.sample).split_blocks(cells, 4)
        values = self.metric.compute_values(self.metric.compute_sums([self.observed], partition))
        return [values[:2] - values[2:]]

    def _compare_gaps(self, inside: Floats, outside: Floats) -> tuple[Floats, Floats]:
        """Return the z of the gaps' difference, of shape (scales, rules), and the gaps (2, rules).

        The scales of a proportion are the difference, the ratio of positive rates, the ratio of
        negative rates and the odds ratio.
        """
        moments = np.array([inside, outside]).reshape(2, 4, 2, -1).swapaxes(0, 1)
        weights, squared_weights, sums, squared_sums = moments
        sizes, means = safe_divide(weights**2, squared_weights).clip(1), safe_divide(sums, weights)
        if self._ratio.numerator.dtype == bool:
            # Agresti and Caffo's added success and failure give a proportion of 0 a variance.
            p = ((means * sizes + 1) / (sizes + 2)).clip(1e-12, 1 - 1e-12)
            q = 1 - p
            variances = p * q
            scales = [
                (p, 1),
                (np.log(p), 1 / p),
                (-np.log(q), 1 / q),
                (np.log(p / q), 1 / variances),
            ]
        else:
            variances = (safe_divide(squared_sums, weights) - means**2).clip(0)
            pooled = (variances * weights).sum((0, 1)) / weights.sum((0, 1))
            variances, scales = np.maximum(variances, pooled), [(means, 1)]
            if self._ratio.numerator.min() >= 0:
                scales.append((np.log(means.clip(1e-300)), safe_divide(1.0, means)))
        z_scores = [
            safe_divide(
                value[0, 0] - value[0, 1] - value[1, 0] + value[1, 1],
                np.sqrt((derivative**2 * variances / sizes).sum((0, 1))),
            )
            for value, derivative in scales
        ]
        return np.array(z_scores), means[:, 0] - means[:, 1]
