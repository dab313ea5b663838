"""Single-index models for the adjusted gap: each predicts by a function of one linear index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from evenhand._arrays import Bools, Floats, safe_divide
from evenhand._learners.boosting import find_fine_categories
from evenhand._learners.folds import Folds
from evenhand._learners.glm import LogisticLoss, fit_ridge
from evenhand._linear.basis import MAX_STANDARD_SCORE, Basis
from evenhand._linear.covariates import Covariates
from evenhand._linear.irls import NewtonState, NewtonStep, solve_newton
from evenhand._linear.projection import Projection
from evenhand._linear.selection import sort_by_fold

# The mean leverage of the smaller categories under which the closed form is accurate enough.
_NEGLIGIBLE_LEVERAGE, _DELETION_STEPS = 0.02, 6
# A pair's propensity model stays small, so that a row's own proxy hardly moves its prediction.
_MAX_TERMS, _ROWS_PER_TERM, _MIN_LEVEL_PROPORTION, _RIDGE = 40, 100, 0.03, 2.0


def predict_index(
    projection: Projection, target: Floats, folds: Folds, residual: Floats | None = None
) -> Floats:
    """Return shape (rows, folds): the fitted values of `target` with each fold left out.

    This is the deletion formula of least squares: the fold's rows are moved by the amounts that
    leave them no residual. For one category those have a closed form. Crossed categories with many
    levels take some steps of conjugate gradients from there. `residual` is the target's, if it is
    known already.
    """
    residual = projection.residualize(target) if residual is None else residual
    levels, weights = projection.fixed_effects.leading[0].levels, projection.sqrt_weights**2
    cells = levels * folds.count + folds.row_folds
    others_in_fold = np.bincount(cells, weights)[cells] - weights
    leverage = projection.leverage + safe_divide(
        others_in_fold, np.bincount(levels, weights)[levels]
    )
    is_held_out = folds.row_folds[:, None] == np.arange(folds.count)
    preconditioner = is_held_out / (1 - leverage).clip(0.02)[:, None]
    fitted, errors = (target - residual)[:, None], is_held_out * residual[:, None]
    direction = preconditioner * errors
    if projection.crossed_leverage < _NEGLIGIBLE_LEVERAGE:
        return np.asarray(fitted - direction + projection.residualize(direction))
    norms = weights @ (direction * errors)
    for _ in range(_DELETION_STEPS):
        image = projection.residualize(direction)
        step_size = safe_divide(norms, weights @ (direction * image) + 1e-9 * norms)
        fitted = fitted - step_size * (direction - image)
        errors = errors - step_size * image * is_held_out
        norms, previous_norms = weights @ (preconditioner * errors**2), norms
        direction = preconditioner * errors + safe_divide(norms, previous_norms) * direction
    return fitted


def build_link_terms(index: Floats, is_probability: bool) -> list[Floats]:
    """Return polynomial terms in `index`, each of its shape.

    Effects that add in log odds or in log pay do not add in a rate or an amount. The resulting
    interactions involve every job title, so only a function of the whole index can follow them.
    """
    if is_probability:
        centred = index.clip(-0.2, 1.2) - 0.5
        squared = np.square(centred)
        return [squared, squared * centred]
    scores = safe_divide(index - index.mean(), index.std())
    return [np.square(scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE))]


def residualize_out_of_fold(
    projection: Projection, predictions: Sequence[Floats], folds: Folds
) -> list[Floats]:
    """Return a residual of shape (rows,) for each (rows, folds) array that `projection` lacks.

    Each fold's prediction is projected on all rows before its own rows are taken from it. A level's
    out-of-fold mean differs between folds, and once projected would reveal the row's own value.
    """
    if not predictions:
        return []
    row_count, stacked = len(folds.row_folds), np.hstack(predictions)
    projected = projection.residualize(stacked).reshape(row_count, len(predictions), folds.count)
    selected = projected[np.arange(row_count), :, folds.row_folds]
    residuals = projection.residualize(selected).T
    return [
        residual
        for residual, prediction in zip(residuals, predictions, strict=True)
        if residual.std() > max(1e-5 * prediction[:, 0].std(), 1e-9)
    ]


def predict_logistic(
    covariates: Covariates,
    columns: Sequence[Floats],
    outcome: Floats,
    weights: Floats,
    folds: Folds,
    row_mask: Bools,
) -> Floats:
    """Return probabilities of shape (rows, folds), from models of the rows in `row_mask`.

    Each has the dense `columns`, the numbers, and the levels of all but the fine categories.
    Where a binary outcome is nearly determined, least squares misestimates the direction of its
    index, and no link term can correct that.
    """
    fine = find_fine_categories(covariates)
    features = [index for index in range(len(covariates.names)) if index not in fine]
    rows = np.flatnonzero(row_mask)
    order, held_out = sort_by_fold(folds.model_folds[rows], folds.count)
    rows = rows[order]
    if any(weights[rows[fold]].sum() >= 0.99 * weights[rows].sum() for fold in held_out):
        return np.zeros((len(outcome), folds.count))
    values = covariates.values[:, features]
    basis = Basis.fit(values, [covariates.is_categorical[index] for index in features])
    dense = np.array(columns, dtype=np.float32).reshape(len(columns), len(outcome))
    dense = safe_divide(dense - dense.mean(axis=1, keepdims=True), dense.std(axis=1, keepdims=True))
    dense = dense.astype(np.float32)
    # A penalty for each feature and each dense column, after the intercept.
    blocks = np.append(basis.feature_indices + 1, len(features) + 1 + np.arange(len(dense)))
    training = basis.transform(values[rows]).append_terms(dense[:, rows])
    objective = LogisticLoss(outcome[rows].astype(np.float32))
    coefficients = fit_ridge(training, blocks, objective, weights[rows], held_out)[0]
    scores = (
        basis.transform(values).append_terms(dense).compute_scores(coefficients).T.astype(float)
    )
    return np.asarray(expit(np.take_along_axis(scores, folds.get_model_indices(), axis=1)))


def build_main_effects(covariates: Covariates) -> Floats:
    """Return the numbers and the common levels, standardised, in shape (terms, rows)."""
    terms = []
    for column, is_category in zip(covariates.values.T, covariates.is_categorical, strict=True):
        if is_category:
            levels = (column == code for code in range(round(1 / _MIN_LEVEL_PROPORTION)))
            terms += [level for level in levels if level.mean() >= _MIN_LEVEL_PROPORTION]
        elif len(observed := column[~np.isnan(column)]):
            low, median, high = np.quantile(observed, [0.005, 0.5, 0.995])
            terms.append(np.nan_to_num(column, nan=median).clip(low, high))
    values = np.array(terms, dtype=float).reshape(len(terms), len(covariates.values))
    values -= values.mean(axis=1, keepdims=True)
    return np.asarray(safe_divide(values, values.std(axis=1, keepdims=True)))


@dataclass(frozen=True, eq=False)
class PairPropensity:
    """A group's propensity within a pair of groups, when no row is known to be in the pair.

    It is a logistic fit to proxies for the indicators of the group and of the pair, which steps
    toward Σ z (group − q pair) = 0. With negative proxies that may have no root, so convergence is
    not required: any q gives a valid instrument. `loadings` is the inverse information times the
    `terms` z.
    """

    values: Floats
    terms: Floats
    loadings: Floats

    @classmethod
    def fit(
        cls, group: Floats, pair: Floats, initial: Floats, effects: Floats, weights: Floats
    ) -> PairPropensity:
        """`initial` has approximate propensities, among all rows, of the group and of the other."""
        offset, weights = np.log(initial[0] / initial[1]), weights / weights.mean()
        proportion = safe_divide(weights @ group, weights @ pair)
        scores = np.abs(effects @ (weights * (group - pair * proportion)))
        selected = np.argsort(-scores)[: min(_MAX_TERMS, len(group) // _ROWS_PER_TERM)]
        terms = np.vstack([np.ones(len(group)), offset - offset.mean(), effects[selected]])
        values = inverse = np.empty(0)

        def compute_step(state: NewtonState) -> NewtonStep:
            nonlocal values, inverse
            values = expit(offset + state.coefficients @ terms)
            # Proxies can be negative, so the information takes the pair's initial propensity.
            curvature = weights * values * (1 - values) * np.maximum(initial.sum(axis=0), 0.1)
            inverse = np.linalg.inv(terms * curvature @ terms.T + _RIDGE * np.eye(len(terms)))
            gradient = terms @ (weights * (group - values * pair)) - _RIDGE * state.coefficients
            return NewtonStep(inverse @ gradient, max_norm=1.0)

        start = np.zeros(len(terms))
        solve_newton(compute_step, start, max_iterations=30, tolerance=2e-3, must_converge=False)
        return cls(values, terms, inverse @ terms * weights * values * (1 - values))

    def predict(self, products: Floats) -> Floats:
        """From the pair's indicator times a column, return that column's fit within the pair."""
        return np.asarray(self.loadings @ products @ self.terms)
