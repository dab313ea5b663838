"""The nuisance functions of the adjusted gap: the outcome and the group, given the features.

The gap solves wᵀ(Y − ĝ − θA) = 0, with w = MA. The projection M removes every level of every
category in sample and unshrunk, since shrinking outcome and group in the same levels biases θ. It
also removes the selected terms, and cross-fitted predictions of the group. The offset ĝ is a
cross-fitted prediction of M(Y − θ₀A), where θ₀ is a first estimate.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._estimators.moments import MomentEquation, Spillover
from evenhand._estimators.residuals import Residualizer
from evenhand._learners.boosting import FixedEffectsBooster
from evenhand._learners.folds import Folds, mix_bits
from evenhand._learners.index_models import (
    build_link_terms,
    predict_index,
    predict_logistic,
    residualize_out_of_fold,
)
from evenhand._linear.covariates import Covariates
from evenhand._linear.projection import Projection
from evenhand._linear.selection import (
    Specification,
    Term,
    TermSelector,
    list_free_terms,
    list_step_terms,
)
from evenhand._stats.sampling import Partition, Sample

_MAX_SCREENING_ROWS, _MAX_SCREENING_CELLS = 100_000, 3_000_000
# The residual degrees of freedom that steps and boosting need.
_MIN_FLEXIBLE_DF = 200
# The chi-squared statistic of a binary outcome's link terms that shows a poor linear fit.
_LINK_THRESHOLD = 6
# Boosting trains on this many rows for each row of the smaller group, within these limits.
_TRAINING_ROW_RATIO, _TRAINING_ROW_LIMITS = 8, (5_000, 150_000)
# The outcome's trees are undersmoothed: what they miss biases the gap, and their noise does not.
_OUTCOME_ROUNDS, _GROUP_ROUNDS = (40, 200), (20, 20)
# The trees' target scale, and the largest increase in residual variance allowed.
# A binary outcome carries less information, so its trees are shrunk more.
_AMOUNT_TREE_SCALING, _BINARY_TREE_SCALING = (1.0, 0.05), (1.5, 0.1)
# The z statistic that a prediction of the group, or a user's of the outcome, needs to be used.
_MIN_PREDICTION_Z = 3.0
# The standard deviations of a chi-squared statistic by which the strata's gaps must differ.
_HETEROGENEITY_THRESHOLD = 4
# The residual degrees of freedom that link terms need.
_MIN_LINK_DF = 30
# Where tiny levels cross, one row's index is nearly another's 0 or 1. An S-shaped curve in it would
# leak that value back to its row through the projection.
_MAX_CROSSED_LEVERAGE = 0.05
# Rows times probes, which gives a trace an error of about 1%.
_PROBE_CELLS, _MAX_PROBES = 20_000, 200


class NetOutcome(NamedTuple):
    """θ₀ in a shape that broadcasts to the groups, the net outcome's `values`, and its residual."""

    gaps: Floats
    values: Floats
    residual: Floats


@dataclass(frozen=True, eq=False)
class Responses:
    """The `outcome`, its logarithm if it has one, and `groups` of shape (rows, columns): indicators
    or their stand-ins. A user's learners may supply out-of-fold predictions of both."""

    outcome: Floats
    log_outcome: Floats | None
    groups: Floats
    supplied_outcome: Floats | None = None
    supplied_groups: Floats | None = None
    strata: Partition | None = None

    @property
    def modelled_outcome(self) -> Floats:
        return self.outcome if self.log_outcome is None else self.log_outcome

    @cached_property
    def is_binary(self) -> bool:
        return _is_indicator(self.outcome)

    def subtract_gaps(self, outcome: Floats, projection: Projection) -> NetOutcome:
        """Return `outcome` less θ₀ times the groups."""
        residuals = projection.residualize(np.column_stack([outcome, self.groups])).T
        gaps = self._estimate_gaps(residuals[0], residuals[1:], projection)
        values = outcome - (self.groups * gaps).sum(axis=1)
        if gaps.ndim == 1:
            return NetOutcome(gaps, values, residuals[0] - gaps @ residuals[1:])
        return NetOutcome(gaps, values, projection.residualize(values))

    def _estimate_gaps(
        self, outcome_residual: Floats, group_residuals: Floats, projection: Projection
    ) -> Floats:
        """θ₀ differs between strata if they differ significantly, since the learners would
        otherwise fit that difference as noise."""
        pooled = projection.regress(outcome_residual, group_residuals)
        if self.strata is None:
            return pooled
        columns = group_residuals, self.groups.T, group_residuals
        equation = MomentEquation(projection.residualize, self.strata, *columns)
        errors = outcome_residual - pooled @ group_residuals
        information = np.einsum("sjj->js", equation.jacobian)
        is_informative = information > 1e-3 * information.mean(axis=1, keepdims=True) + 1e-9
        scores = np.array([equation.sum_by_cell(z * errors) for z in group_residuals])
        variances = [
            self.strata.sum_by_block(self.strata.squared_weight * z**2) for z in group_residuals
        ]
        statistic = safe_divide(
            scores**2, np.square(errors).mean() * is_informative * variances
        ).sum()
        df = is_informative.sum()
        if statistic <= df + _HETEROGENEITY_THRESHOLD * np.sqrt(2 * df):
            return pooled
        spillovers = [
            Spillover.from_equation(equation, *pair) for pair in enumerate(is_informative)
        ]
        is_solvable = np.transpose([spillover.is_solvable for spillover in spillovers])
        gaps = replace(equation, is_solvable=is_solvable).solve(outcome_residual).gaps.T
        return np.where(is_solvable[self.strata.blocks], gaps, pooled)


@dataclass(frozen=True, eq=False)
class LinearIndex:
    """Each response's fitted values in `projection`, of shape (rows, folds), without each fold."""

    projection: Projection
    responses: Responses
    folds: Folds

    @property
    def is_usable(self) -> bool:
        return self.projection.degrees_of_freedom >= _MIN_LINK_DF

    @property
    def is_usable_for_probabilities(self) -> bool:
        return self.is_usable and self.projection.crossed_leverage <= _MAX_CROSSED_LEVERAGE

    @cached_property
    def net_outcome(self) -> NetOutcome:
        """The modelled outcome less the groups' gaps."""
        return self.responses.subtract_gaps(self.responses.modelled_outcome, self.projection)

    @cached_property
    def outcome_index(self) -> Floats:
        return self._predict_index(self.net_outcome)

    @cached_property
    def group_indices(self) -> list[Floats]:
        return [predict_index(self.projection, g, self.folds) for g in self.responses.groups.T]

    @cached_property
    def outcome_link_fit(self) -> Floats:
        """What the link terms explain of the residual of `net_outcome`."""
        terms = residualize_out_of_fold(self.projection, self.build_outcome_terms(), self.folds)
        return self.projection.predict(self.net_outcome.residual, terms)

    def build_group_terms(self, column: int) -> list[Floats]:
        if not self.is_usable_for_probabilities:
            return []
        return build_link_terms(self.group_indices[column], is_probability=True)

    def build_outcome_terms(self) -> list[Floats]:
        """Return the link terms of the modelled outcome."""
        is_binary = self.responses.is_binary
        is_usable = self.is_usable_for_probabilities if is_binary else self.is_usable
        return build_link_terms(self.outcome_index, is_binary) if is_usable else []

    def build_amount_terms(self) -> list[Floats]:
        """Return the link terms of an amount whose logarithm is the modelled outcome."""
        if not self.is_usable:
            return []
        logs = self.responses.modelled_outcome
        amounts = np.exp(self.outcome_index.clip(logs.min(), logs.max()) - logs.mean())
        index = self._predict_index(
            self.responses.subtract_gaps(self.responses.outcome, self.projection)
        )
        return [amounts, *build_link_terms(index, False)]

    def _predict_index(self, net: NetOutcome) -> Floats:
        return predict_index(self.projection, net.values, self.folds, net.residual)


@dataclass(frozen=True, eq=False)
class NuisanceFit:
    """M is `residualizer`. The offsets are already projected, and are fitted on first use.

    `terms` joined the plain regression, and moved its gap in the modelled outcome by `shifts`.
    `booster` is None where no test finds that the plain regression misses anything.
    """

    residualizer: Residualizer
    index: LinearIndex
    booster: FixedEffectsBooster | None = None
    terms: Sequence[Term] = ()
    shifts: Sequence[float] = ()

    @classmethod
    def fit(
        cls, covariates: Covariates, responses: Responses, sample: Sample, can_boost: bool = True
    ) -> NuisanceFit:
        units, group, sqrt_weights = covariates.units, responses.groups[:, 0], sample.sqrt_weights
        outcome, weights = responses.modelled_outcome, np.square(sqrt_weights)
        folds = Folds.from_rows(covariates, responses.groups, outcome)
        plain = covariates.build_projection(covariates.categories, covariates.numbers, sqrt_weights)
        standardized = _standardize_columns([outcome, group], sqrt_weights)
        specification = Specification.from_projection(plain, standardized)
        correlations = _compute_correlations(specification, covariates)
        specification = specification.add_columns(list_free_terms(covariates, plain))
        index = LinearIndex(specification.projection, responses, folds)

        unit_size = 1.0 if units is None else float(np.bincount(units)[units].mean())
        max_rows = min(_MAX_SCREENING_ROWS, _MAX_SCREENING_CELLS / len(covariates.names))
        screening_mask = folds.sample_rows(max_rows)
        targets = _build_selection_targets(index)
        design_effect = 1 + (unit_size - 1) * max(correlations)
        selector = TermSelector(
            covariates, targets, folds.model_folds, screening_mask, design_effect
        )
        specification = selector.select_blocks(selector.select_columns(specification))
        booster = None
        if specification.projection.degrees_of_freedom >= _MIN_FLEXIBLE_DF and (
            any(term.block is not None for term in specification.terms)
            or selector.detects_misfit(plain)
            or (
                responses.is_binary
                and _compute_link_statistic(index) > _LINK_THRESHOLD * design_effect
            )
        ):
            # A search on a stand-in would fit its noise, which the moment equation corrects for.
            if covariates.numbers and _is_indicator(group):
                steps = list_step_terms(covariates, group, weights, screening_mask)
                specification = specification.add_columns(steps)
            if can_boost:
                smaller_size = min(group.sum(), len(group) - group.sum())
                max_rows = np.clip(_TRAINING_ROW_RATIO * smaller_size, *_TRAINING_ROW_LIMITS)
                booster = FixedEffectsBooster(
                    covariates, weights, folds, folds.sample_rows(max_rows)
                )

        projection = _add_group_predictions(specification.projection, index, booster)
        probes = _draw_probes(folds, units is not None)
        shifts = np.multiply(specification.shifts, safe_divide(outcome.std(), group.std())).tolist()
        residualizer = Residualizer(projection, sample, units, correlations, probes)
        return cls(residualizer, index, booster, specification.terms, shifts)

    def restrict(self, projection: Projection) -> NuisanceFit:
        """Return a faster fit for a `projection` off some of the features. Its only predictions
        are the outcome's link terms, from two folds."""
        index = LinearIndex(projection, self.responses, self.index.folds.merge_into_halves())
        return NuisanceFit(replace(self.residualizer, projection=projection), index)

    @property
    def responses(self) -> Responses:
        return self.index.responses

    @cached_property
    def outcome_offset(self) -> Floats:
        responses = self.responses
        return self._fit_offset(responses.outcome, self._outcome_terms, responses.supplied_outcome)

    @cached_property
    def log_offset(self) -> Floats:
        terms = self._residualize_out_of_fold(self.index.build_outcome_terms())
        return self._fit_offset(self.responses.modelled_outcome, terms, None)

    def residualize_positives(self, member: Bools) -> Floats:
        """Return the residual of `member` times a binary outcome.

        Its conditional mean is near the product of theirs, which no additive fit holds. The
        outcome's trees are left out: their noise would be in both factors of a covariance.
        """
        projection = self.residualizer.projection
        columns = np.column_stack([member * self.responses.outcome, member])
        residual, member_residual = projection.residualize(columns).T
        if not self.index.is_usable_for_probabilities:
            return np.asarray(residual)
        propensity = predict_index(
            projection, 1.0 * member, self.index.folds, member_residual
        ).clip(0, 1)
        products = self._residualize_out_of_fold([propensity * self._outcome_probability])
        return np.asarray(
            residual - projection.predict(residual, [*products, *self._outcome_terms])
        )

    @cached_property
    def _outcome_terms(self) -> list[Floats]:
        """The projected predictions of the outcome, other than boosting's."""
        responses, has_logs = self.responses, self.responses.log_outcome is not None
        terms = self.index.build_amount_terms() if has_logs else self.index.build_outcome_terms()
        if responses.is_binary and (booster := self.booster):
            columns = [term.column for term in self.terms if term.column is not None]
            rows = booster.weights, booster.folds, booster.row_mask
            terms.append(predict_logistic(booster.covariates, columns, responses.outcome, *rows))
        return self._residualize_out_of_fold(terms)

    @cached_property
    def _outcome_probability(self) -> Floats:
        projection, outcome = self.residualizer.projection, self.responses.outcome
        index = predict_index(projection, outcome, self.index.folds)
        return (index + projection.predict(outcome, self._outcome_terms)[:, None]).clip(0, 1)

    def _residualize_out_of_fold(self, predictions: Sequence[Floats]) -> list[Floats]:
        return residualize_out_of_fold(self.residualizer.projection, predictions, self.index.folds)

    def _fit_offset(self, outcome: Floats, terms: list[Floats], supplied: Floats | None) -> Floats:
        projection, responses = self.residualizer.projection, self.responses
        gaps, net_outcome, residual = responses.subtract_gaps(outcome, projection)
        if supplied is not None and responses.supplied_groups is not None:
            net_supplied = supplied - (responses.supplied_groups * gaps).sum(axis=1)
            prediction = projection.residualize(net_supplied)
            if _is_predictive(prediction, outcome, residual, terms, projection):
                terms = [*terms, prediction]
        offset = projection.predict(residual, terms)
        if self.booster is None:
            return offset
        boosted = self.booster.predict(net_outcome, _OUTCOME_ROUNDS)
        for trees in self._residualize_out_of_fold([boosted]):
            trees -= projection.predict(trees, terms)
            scaling = _BINARY_TREE_SCALING if responses.is_binary else _AMOUNT_TREE_SCALING
            offset += _choose_tree_scale(trees, residual - offset, projection, *scaling) * trees
        return offset


def _compute_correlations(plain: Specification, covariates: Covariates) -> tuple[float, float]:
    outcome, group = plain.residuals.T
    return (
        _compute_unit_correlation(outcome - plain.coefficient * group, covariates.units),
        _compute_unit_correlation(group, covariates.units),
    )


def _build_selection_targets(index: LinearIndex) -> Floats:
    """Return the net outcome and the groups, less what their link terms explain."""
    projection, groups = index.projection, index.responses.groups.T
    targets = [index.net_outcome.values - index.outcome_link_fit]
    for column, group in enumerate(groups):
        terms = residualize_out_of_fold(projection, index.build_group_terms(column), index.folds)
        targets.append(group - projection.predict(group, terms))
    return _standardize_columns(targets, projection.sqrt_weights)


def _compute_link_statistic(index: LinearIndex) -> float:
    """Return the sum of squares that the outcome's link terms explain, over the noise variance."""
    projection, fitted = index.projection, index.outcome_link_fit
    errors = index.net_outcome.residual - fitted
    explained, unexplained = np.square([fitted, errors]) @ np.square(projection.sqrt_weights)
    return float(safe_divide(explained * projection.degrees_of_freedom, unexplained))


def _add_group_predictions(
    projection: Projection, index: LinearIndex, booster: FixedEffectsBooster | None
) -> Projection:
    """Return `projection` with cross-fitted predictions of the groups as further columns."""
    groups, supplied = index.responses.groups, index.responses.supplied_groups
    links = [term for i in range(groups.shape[1]) for term in index.build_group_terms(i)]
    columns = residualize_out_of_fold(projection, links, index.folds)
    candidates = []
    if booster is not None and groups.shape[1] == 1:
        boosted = booster.predict(groups[:, 0], _GROUP_ROUNDS)
        candidates += [(0, c) for c in residualize_out_of_fold(projection, [boosted], index.folds)]
    if supplied is not None:
        candidates += enumerate(projection.residualize(supplied).T)
    for column, prediction in candidates:
        group = groups[:, column]
        if _is_predictive(prediction, group, projection.residualize(group), columns, projection):
            columns.append(prediction)
    return projection.add_columns(columns)


def _is_predictive(
    prediction: Floats,
    target: Floats,
    residual: Floats,
    others: Sequence[Floats],
    projection: Projection,
) -> bool:
    """Whether a projected `prediction` is significantly correlated with the `residual` of `target`,
    after regression on `others`."""
    if prediction.std() <= 1e-6 * target.std() or not np.ptp(target):
        return False
    errors = residual - projection.predict(residual, others)
    scores = np.square(projection.sqrt_weights) * prediction * errors
    return bool(scores.sum() > _MIN_PREDICTION_Z * np.linalg.norm(scores))


def _choose_tree_scale(
    trees: Floats,
    residual: Floats,
    projection: Projection,
    target_scale: float,
    max_variance_increase: float,
) -> float:
    """Return the least-squares coefficient of `trees`, moved toward `target_scale`. Least
    squares alone would shrink their signal with their noise."""
    trees, residual = trees * projection.sqrt_weights, residual * projection.sqrt_weights
    coefficient = max(safe_divide(trees @ residual, trees @ trees), 0.0)
    squared_error = np.square(residual - coefficient * trees).sum()
    max_increase = np.sqrt(max_variance_increase * safe_divide(squared_error, trees @ trees))
    return float(np.clip(target_scale, coefficient, coefficient + max_increase))


def _standardize_columns(columns: Sequence[Floats], sqrt_weights: Floats) -> Floats:
    values = np.column_stack(columns)
    centred = values - np.average(values, axis=0, weights=np.square(sqrt_weights))
    scale = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
    return np.asarray(centred / scale * sqrt_weights[:, None])


def _compute_unit_correlation(residual: Floats, units: Ints | None) -> float:
    """Return the correlation of `residual` between two rows of one unit, from 0 to 1."""
    if units is None:
        return 0.0
    squares = np.bincount(units, residual**2)
    max_products = squares @ (np.bincount(units) - 1)
    products = np.square(np.bincount(units, residual)).sum() - squares.sum()
    return float(np.clip(products / max_products, 0, 1)) if max_products > 0 else 0.0


def _draw_probes(folds: Folds, has_units: bool) -> Floats:
    """Return random signs, hashed from each row and then, if `has_units`, from each unit."""
    probe_count = min(-(-_PROBE_CELLS // len(folds.row_hashes)), _MAX_PROBES)
    offsets = np.arange(1, probe_count + 1, dtype=np.uint64)
    hashes = [folds.row_hashes, folds.unit_hashes][: 1 + has_units]
    return np.hstack([2.0 * (mix_bits(h[:, None] + offsets) >> 63) - 1 for h in hashes])


def _is_indicator(values: Floats) -> bool:
    return bool(((values == 0) | (values == 1)).all())
