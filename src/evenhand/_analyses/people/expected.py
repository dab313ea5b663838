"""Each person's expected outcome, from a group-neutral model fitted without their own rows.

The terms are those that the like-for-like gap selects. Each block of them is shrunk as a random
effect, so that the only holder of a job title is predicted from their department and the other
features. The groups are in the fit, so that other features do not proxy for them, and everyone is
then predicted at the same mixture of groups: Pope and Sydnor (2011), "Implementing
anti-discrimination policies in statistical profiling models".
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit

from evenhand._arrays import Bools, Floats, Ints
from evenhand._estimators.nuisance_fit import NuisanceFit
from evenhand._learners.folds import encode_rows
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import LevelBlock, LevelSolver, build_level_matrix
from evenhand._linear.irls import NewtonState, NewtonStep, solve_newton

_FOLD_COUNT, _PENALTY_UPDATES, _TRACE_PROBES = 20, 6, 8
# The range of a block's penalty, in people. The minimum keeps the system solvable for a level that
# has only held-out rows.
_PENALTY_RANGE = 0.01, 1e4
_FIXED_TERM_PENALTY = 1e-6


@dataclass(frozen=True, eq=False)
class Expectation:
    """`effects`, of shape (rows, features), has each feature's part of the linear predictor."""

    values: Floats
    effects: Floats


def predict_expected(
    outcome: Floats, groups: Floats, covariates: Covariates, fit: NuisanceFit, *, is_binary: bool
) -> Expectation:
    """Return out-of-fold predictions. `groups` has an indicator for each non-reference group."""
    sample = fit.residualizer.sample
    weights = sample.sample_weight / (
        sample.sample_weight.mean() if sample.weights is not None else 1
    )
    design = _Design(covariates, fit, groups - np.average(groups, axis=0, weights=weights))
    inverse_link = expit if is_binary else np.asarray
    offset = 0.0 if is_binary else float(np.average(outcome, weights=weights))
    target = outcome - offset

    def refit_coefficients(
        solver: LevelSolver, row_weights: Floats, initial: Floats, step_count: int
    ) -> Floats:
        """Take Newton steps with a fixed Hessian. One is exact unless the outcome is binary."""

        def compute_step(state: NewtonState) -> NewtonStep:
            residuals = target - inverse_link(design.matvec(state.coefficients))
            gradient = design.rmatvec(row_weights * residuals) - penalties * state.coefficients
            return NewtonStep(solver.solve(gradient[:, None])[:, 0])

        state = solve_newton(compute_step, initial, max_iterations=step_count, tolerance=None)
        return state.coefficients

    penalties = design.expand_penalties(np.ones(design.block_count))
    coefficients: Floats = np.zeros(len(penalties))
    gram = design.compute_gram(curvature := weights / 4 if is_binary else weights)
    for _ in range(_PENALTY_UPDATES + 2 * is_binary):
        solver = design.build_solver(gram, penalties)
        coefficients = refit_coefficients(solver, weights, coefficients, 1)
        fitted = inverse_link(design.matvec(coefficients))
        if is_binary:
            gram = design.compute_gram(curvature := weights * (fitted * (1 - fitted)).clip(1e-4))
        rss = None if is_binary else float(weights @ np.square(target - fitted))
        penalties = _update_penalties(design, solver, penalties, coefficients, rss, weights.sum())

    folds, scores = _assign_folds(design.primary_levels, covariates, groups), np.empty(len(outcome))
    for held_out in (folds == fold for fold in np.unique(folds)):
        solver = design.build_solver(gram - design.compute_gram(curvature, held_out), penalties)
        refitted = refit_coefficients(solver, weights * ~held_out, coefficients, 1 + 2 * is_binary)
        scores[held_out] = design.matvec(refitted * design.is_neutral)[held_out]
    effects = design.matvec(coefficients[:, None] * design.feature_masks)
    return Expectation(inverse_link(scores) + offset, effects)


def _update_penalties(
    design: _Design,
    solver: LevelSolver,
    penalties: Floats,
    coefficients: Floats,
    rss: float | None,
    sample_size: float,
) -> Floats:
    """Return the noise variance over each block's variance, by column.

    This is the evidence update of MacKay (1992), "Bayesian interpolation". `rss`, the residual sum
    of squares, is None for a binary outcome, whose dispersion is known.
    """
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(penalties), _TRACE_PROBES))
    column_df = 1 - penalties * (probes * solver.solve(probes)).mean(axis=1)
    noise = 1.0 if rss is None else rss / max(sample_size - column_df.sum(), 1)
    block_df = np.bincount(design.block_indices, column_df)
    squared_norms = np.bincount(design.block_indices, coefficients**2)
    # One extra degree of freedom keeps a block's variance from collapsing to 0 by chance.
    ratios = (block_df.clip(0) + 1) * noise / (squared_norms + noise / 10 + 1e-12)
    return design.expand_penalties(ratios.clip(*_PENALTY_RANGE))


def _assign_folds(levels: Ints, covariates: Covariates, groups: Floats) -> Ints:
    """Return each row's fold, stratified by `levels`. One person's rows share a fold."""
    units = np.arange(len(levels)) if covariates.units is None else covariates.units
    _, first_rows, unit_codes = np.unique(units, return_index=True, return_inverse=True)
    content_codes = encode_rows(np.hstack([covariates.values, groups])[first_rows])
    folds = np.empty(len(first_rows), dtype=np.intp)
    folds[np.lexsort((content_codes, levels[first_rows]))] = np.arange(len(folds)) % _FOLD_COUNT
    return np.asarray(folds[unit_codes])


class _Design:
    """The design matrix X: sparse blocks of levels, then dense terms.

    Attributes:
        primary_levels: Each row's level in the largest block.
        block_indices: Each column's penalty block. The last block has the linear terms, the
            intercept and the groups, which are not shrunk.
        is_neutral: By column, False for the group indicators.
        feature_masks: Of shape (columns, features), whether a column belongs to that feature alone.
    """

    def __init__(self, covariates: Covariates, fit: NuisanceFit, groups: Floats) -> None:
        blocks, ones = fit.residualizer.projection.fixed_effects.blocks, np.ones(len(groups))
        self.primary_levels = blocks[0].levels
        self._levels = build_level_matrix(blocks, [block.size for block in blocks], ones)
        columns: dict[tuple[int, ...], list[Floats]] = {}
        for term in fit.terms:
            if term.column is not None:
                columns.setdefault(term.features, []).append(term.column)
        # Each dense matrix, with the one feature that it belongs to or else -1.
        terms = [
            (features[0] if len(features) == 1 else -1, np.column_stack(values))
            for features, values in columns.items()
        ]
        self.block_count = len(blocks) + len(terms) + 1
        for feature in covariates.numbers:
            matrix = covariates.build_linear_columns([feature])
            terms.append((feature, matrix / matrix.std(axis=0).clip(1e-300)))
        terms += [(-1, ones[:, None]), (-1, groups)]
        self._dense = np.hstack([matrix for _, matrix in terms])
        sizes = [block.size for block in blocks] + [matrix.shape[1] for _, matrix in terms]
        self.block_indices = np.arange(len(sizes)).clip(max=self.block_count - 1).repeat(sizes)
        self.is_neutral = np.arange(sum(sizes)) < sum(sizes[:-1])
        owners = [_find_feature(block, covariates) for block in blocks]
        owners += [feature for feature, _ in terms]
        self.feature_masks = np.repeat(owners, sizes)[:, None] == np.arange(len(covariates.names))

    def expand_penalties(self, block_penalties: Floats) -> Floats:
        """Return the penalty of each column."""
        return np.asarray(np.append(block_penalties[:-1], _FIXED_TERM_PENALTY)[self.block_indices])

    def matvec(self, coefficients: Floats) -> Floats:
        """Return X @ `coefficients`."""
        split = self._levels.shape[1]
        return np.asarray(self._levels @ coefficients[:split] + self._dense @ coefficients[split:])

    def rmatvec(self, values: Floats) -> Floats:
        """Return X' @ `values`."""
        return np.concatenate([self._levels.T @ values, self._dense.T @ values])

    def compute_gram(self, weights: Floats, rows: Bools | slice = slice(None)) -> sparse.csr_array:
        """Return X' diag(`weights`) X over `rows`."""
        levels, dense, weights = self._levels[rows], self._dense[rows], weights[rows, None]
        weighted = dense * weights
        cross = levels.T @ weighted
        blocks = [[levels.T @ (levels * weights), cross], [cross.T, dense.T @ weighted]]
        return sparse.block_array([[*map(sparse.csr_array, row)] for row in blocks], format="csr")

    def build_solver(self, gram: sparse.csr_array, penalties: Floats) -> LevelSolver:
        penalized = (gram + sparse.diags_array(penalties)).tocsr()
        return LevelSolver(penalized, int(self.primary_levels.max()) + 1, 1e-6)


def _find_feature(block: LevelBlock, covariates: Covariates) -> int:
    """Return the feature whose levels `block` holds, or -1 for an interaction."""
    if block.values is None:
        for feature in np.flatnonzero(
            np.logical_or(covariates.is_categorical, covariates.is_integer)
        ):
            if np.array_equal(covariates.get_levels(int(feature)), block.levels):
                return int(feature)
    return -1
