"""Penalised generalised linear models: their losses, cross-fitted ridge, and stacking.

A score is the linear predictor. `held_out` has a slice of rows for each fold, so rows must be
sorted by fold. Every fit uses `solve_newton` with a small iteration limit that does not raise:
its result is a prediction that is judged out of fold, so any iterate is valid.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Self

import numpy as np
from scipy.linalg import lapack

from evenhand._arrays import Bools, Floats, Ints
from evenhand._linear.basis import TermMatrix
from evenhand._linear.irls import NewtonState, NewtonStep, solve_newton
from evenhand._linear.selection import sum_other_folds

SCORE_LIMIT = 12.0
_MAX_RIDGE_ITERATIONS, _MAX_STACK_ITERATIONS = 14, 12
_HESSIAN_SAMPLE_ROWS = 16_000
# The relative change in the rows' curvatures at which the Hessians are computed again.
_MAX_CURVATURE_CHANGE = 0.2
_EXCLUSION_PENALTY = 1e15
_STACK_PRIOR_PRECISION = 2.0


@dataclass(frozen=True, eq=False)
class Objective(ABC):
    """A loss for each row as a function of its score. Every field has shape (rows,)."""

    # The precision of the prior on a constant score, which keeps that finite in a tiny group.
    intercept_penalty: ClassVar[float] = 0.01
    # Members' scores are clipped here, so that one confident error cannot dominate the stack.
    score_limit: ClassVar[float] = SCORE_LIMIT

    @abstractmethod
    def compute_losses(self, score: Floats) -> Floats: ...

    @abstractmethod
    def compute_derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        """Return minus the first derivative of the loss, and the expected second derivative."""

    def compute_dispersion(self, mean_loss: Floats) -> Floats:
        """Return the divisor that makes the loss a negative log likelihood."""
        return np.ones_like(mean_loss)

    def compute_initial_scores(self, weights: Floats) -> Floats:
        """Return a constant score for each fold of `weights`, of shape (folds, rows)."""
        return np.zeros(len(weights))

    def compute_mean_loss(self, score: Floats, weights: Floats) -> float:
        return float(np.average(self.compute_losses(score), weights=weights))

    def take(self, rows: Ints | Bools | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True, eq=False)
class LogisticLoss(Objective):
    """The score is the log odds that `target` is 1."""

    target: Floats

    def compute_losses(self, score: Floats) -> Floats:
        softplus: Floats = np.log1p(np.exp(-np.abs(score))) + np.maximum(score, 0)
        return softplus - self.target * score

    def compute_derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        # Several times faster than SciPy's expit, and this is the innermost loop.
        probability = 1 / (1 + np.exp(np.minimum(-score, 60)))
        return self.target - probability, probability * (1 - probability)

    def compute_initial_scores(self, weights: Floats) -> Floats:
        return np.log((weights @ self.target + 0.5) / (weights @ (1 - self.target) + 0.5))


@dataclass(frozen=True, eq=False)
class SquaredLoss(Objective):
    """`target`, on a scale near 1, is the score plus noise."""

    score_limit: ClassVar[float] = np.inf

    target: Floats

    def compute_losses(self, score: Floats) -> Floats:
        return np.square(self.target - score) / 2

    def compute_derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        return self.target - score, np.ones(len(self.target))

    def compute_dispersion(self, mean_loss: Floats) -> Floats:
        return np.maximum(2 * mean_loss, 1e-8)


@dataclass(frozen=True, eq=False)
class OddsRatioLoss(Objective):
    """The score is the log odds ratio of two binary variables whose margins are given."""

    intercept_penalty: ClassVar[float] = 0.1

    first: Floats
    second: Floats
    first_margin: Floats
    second_margin: Floats

    def compute_losses(self, score: Floats) -> Floats:
        joint = compute_joint_probability(self.first_margin, self.second_margin, score)
        return -np.log(self._compute_likelihood(joint))

    def compute_derivatives(self, score: Floats) -> tuple[Floats, Floats]:
        a, b = self.first_margin, self.second_margin
        joint = compute_joint_probability(a, b, score)
        information = 1 / (1 / joint + 1 / (a - joint) + 1 / (b - joint) + 1 / (1 - a - b + joint))
        agreement = (2 * self.first - 1) * (2 * self.second - 1)
        return agreement * information / self._compute_likelihood(joint), information

    def _compute_likelihood(self, joint: Floats) -> Floats:
        """Return the probability of each row's observed cell."""
        a, b, margin_a, margin_b = self.first, self.second, self.first_margin, self.second_margin
        if_independent = (1 - a + (2 * a - 1) * margin_a) * (1 - b + (2 * b - 1) * margin_b)
        return if_independent + (2 * a - 1) * (2 * b - 1) * (joint - margin_a * margin_b)


def compute_joint_probability(a: Floats, b: Floats, log_odds_ratio: Floats) -> Floats:
    """Return the probability that two binary variables with means `a` and `b` are both 1.

    Plackett (1965), "A class of bivariate distributions".

    >>> compute_joint_probability(np.array([0.5]), np.array([0.5]), np.log([9.0]))
    array([0.375])
    """
    ratio = np.exp(np.clip(log_odds_ratio, -SCORE_LIMIT, SCORE_LIMIT), dtype=float)
    linear, constant = 1 + (a + b) * (ratio - 1), ratio * a * b
    sqrt_discriminant = np.sqrt(np.maximum(linear**2 - 4 * (ratio - 1) * constant, 0))
    # Rounding must not empty any of the four cells.
    lower, upper = np.maximum(a + b - 1, 0) + 1e-13, np.minimum(a, b) - 1e-13
    return np.asarray(np.clip(2 * constant / (linear + sqrt_discriminant), lower, upper))


def fit_ridge(
    terms: TermMatrix,
    blocks: Ints,
    objective: Objective,
    weights: Floats,
    held_out: Sequence[slice],
    *,
    sparsity: float = 1.0,
    is_allowed: Bools | None = None,
    initial: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return coefficients (folds, terms) and scores (folds, rows), fitting all folds in one pass.

    `blocks` has each term's block, and the intercept is block 0. Each block has one penalty, set
    by MacKay's evidence rule. A single term stays in the model only if its squared z statistic is
    over `sparsity`. `is_allowed` (folds, terms) marks the terms that each fold may use, and
    `initial` has starting coefficients for the leading terms.
    """
    dtype, fold_count = terms.values.dtype, len(held_out)
    training_weights = np.tile(weights.astype(dtype), (fold_count, 1))
    for fold, rows in enumerate(held_out):
        training_weights[fold, rows] = 0
    start = np.zeros((fold_count, len(terms)))
    if initial is None:
        start[:, 0] = objective.compute_initial_scores(training_weights)
        score = np.broadcast_to(start[:, :1].astype(dtype), training_weights.shape)
    else:
        start[:, : initial.shape[1]] = initial
        score = terms.compute_scores(start)
    is_allowed = np.ones(start.shape, dtype=bool) if is_allowed is None else is_allowed
    prior = _RidgePrior(blocks, objective.intercept_penalty, sparsity, is_allowed)
    cache, total_weights = _GramCache(terms, held_out), training_weights.sum(axis=1, dtype=float)

    def sum_losses() -> Floats:
        losses = training_weights * objective.compute_losses(score)
        return np.asarray(losses.sum(axis=1), dtype=float)

    loss = sum_losses()

    def compute_step(state: NewtonState) -> NewtonStep:
        coefficients, is_first = state.coefficients, state.iteration_count == 0
        dispersion = objective.compute_dispersion(loss / total_weights)
        residual, curvature = objective.compute_derivatives(score)
        # The folds' curvatures are close enough for their mean to serve them all.
        grams = cache.get_grams(np.atleast_2d(curvature).mean(axis=0) * weights)
        hessians = grams / dispersion[:, None, None]
        gradient = terms.compute_sums(training_weights * residual) / dispersion[:, None]
        rhs = np.einsum("kij,kj->ki", hessians, coefficients) + gradient
        direction = prior.solve(hessians, rhs, update_count=1 if is_first else 3) - coefficients
        base_score, score_direction = score, terms.compute_scores(direction)
        max_cost = (loss / dispersion + prior.compute_penalty(coefficients)) * (1 + 1e-6)

        def is_acceptable(lengths: Floats) -> Bools:
            nonlocal score, loss
            score = base_score + lengths.astype(dtype) * score_direction
            loss, penalty = sum_losses(), prior.compute_penalty(coefficients + lengths * direction)
            return np.asarray(loss / dispersion + penalty <= max_cost)

        def measure_step(step: Floats) -> float:
            """Compare it with the coefficients' sampling error, once penalties are estimated."""
            size = np.sum(step[:, None] @ hessians @ step[:, :, None]) / fold_count
            return np.inf if is_first else float(size)

        return NewtonStep(direction, is_acceptable=is_acceptable, measure=measure_step)

    tolerance = max(0.3, len(weights) * 1e-4)
    coefficients = _iterate(compute_step, start, _MAX_RIDGE_ITERATIONS, tolerance)
    return coefficients, score


def approximate_ridge_scores(
    terms: TermMatrix,
    blocks: Ints,
    objective: Objective,
    weights: Floats,
    held_out: Sequence[slice],
    *,
    sparsity: float,
    is_allowed: Bools,
    initial: Floats,
) -> Floats:
    """Approximate the out-of-fold scores of `fit_ridge`, for a likelihood with no dispersion.

    Only the folds' mean model is scored on every row, and each fold takes one Newton step from it:
    Rad and Maleki (2020), "A scalable estimate of the out-of-sample prediction error via
    approximate leave-one-out cross-validation".
    """
    prior = _RidgePrior(blocks, objective.intercept_penalty, sparsity, is_allowed)
    cache, score = _GramCache(terms, held_out), terms.compute_scores(initial)
    loss, tolerance = weights @ objective.compute_losses(score), max(0.3, len(weights) * 1e-3)
    fold_coefficients: Floats = np.empty(0)

    def compute_step(state: NewtonState) -> NewtonStep:
        nonlocal fold_coefficients
        mean, (residual, curvature) = state.coefficients, objective.compute_derivatives(score)
        grams, residual = cache.get_grams(weights * curvature), weights * residual
        gradient = sum_other_folds(
            [terms.take(rows).compute_sums(residual[rows]) for rows in held_out]
        )
        fold_coefficients = prior.solve(grams, grams @ mean + gradient, update_count=2)
        direction = fold_coefficients.mean(axis=0) - mean
        size = direction @ grams.mean(axis=0) @ direction if state.iteration_count else np.inf
        if size < tolerance:
            return NewtonStep(np.zeros_like(mean))
        penalties = prior.penalties.min(axis=0) * is_allowed.any(axis=0)
        base_score, score_direction = score, terms.compute_scores(direction)
        max_cost = loss + penalties @ mean**2 / 2 + 1

        def is_acceptable(lengths: Floats) -> bool:
            """The folds' mean is not a descent direction for certain, so a short step passes."""
            nonlocal score, loss
            score = base_score + (length := lengths.item()) * score_direction
            loss = weights @ objective.compute_losses(score)
            cost = loss + penalties @ (mean + length * direction) ** 2 / 2
            return bool(cost <= max_cost or length <= 0.05)

        return NewtonStep(direction, is_acceptable=is_acceptable, measure=lambda _: size)

    _iterate(compute_step, initial, _MAX_RIDGE_ITERATIONS, tolerance)
    scores = map(TermMatrix.compute_scores, map(terms.take, held_out), fold_coefficients)
    return np.concatenate(list(scores), dtype=float)


@dataclass(frozen=True)
class Stack:
    """A linear combination of scores. `weights` that sum to over 1 undo the members' shrinkage."""

    intercept: float
    weights: Floats

    def combine_scores(self, member_scores: Floats) -> Floats:
        """Combine `member_scores`, of shape (members, rows)."""
        return self.intercept + self.weights @ member_scores


def fit_stack(scores: Floats, objective: Objective, weights: Floats) -> Stack:
    """Minimise the loss over non-negative weights for out-of-fold `scores` (members, rows), with a
    weak prior centred on equal weights."""
    from scipy.optimize import nnls

    means = scores @ weights / weights.sum()
    terms = np.vstack([np.ones(len(weights)), scores - means[:, None]])
    prior_mean = np.append(0.0, np.full(len(scores), 1 / len(scores)))
    precision = np.append(objective.intercept_penalty, np.full(len(scores), _STACK_PRIOR_PRECISION))
    start = np.append(means.mean(), prior_mean[1:])
    loss = float(weights @ objective.compute_losses(start @ terms))

    def compute_step(state: NewtonState) -> NewtonStep:
        current, dispersion = state.coefficients, objective.compute_dispersion(loss / weights.sum())
        residual, curvature = objective.compute_derivatives(current @ terms)
        hessian = (terms * (weights * curvature)) @ terms.T / dispersion
        rhs = hessian @ current + terms @ (weights * residual) / dispersion + precision * prior_mean
        penalized = hessian + np.diag(precision + 1e-10 * np.diag(hessian))
        cholesky = np.linalg.cholesky(penalized, upper=True)
        rhs = np.linalg.solve(cholesky.T, rhs)
        # The unconstrained intercept satisfies the first triangular equation for any slopes.
        slopes = nnls(cholesky[1:, 1:], rhs[1:])[0]
        intercept = (rhs[0] - cholesky[0, 1:] @ slopes) / cholesky[0, 0]
        direction = np.append(intercept, slopes) - current
        max_cost = loss / dispersion + precision @ (current - prior_mean) ** 2 / 2

        def is_acceptable(lengths: Floats) -> bool:
            nonlocal loss
            trial = current + lengths * direction
            loss = float(weights @ objective.compute_losses(trial @ terms))
            return bool(loss / dispersion + precision @ (trial - prior_mean) ** 2 / 2 <= max_cost)

        return NewtonStep(direction, None, is_acceptable, lambda step: step @ hessian @ step)

    coefficients = _iterate(compute_step, start, _MAX_STACK_ITERATIONS, 0.05)
    return Stack(float(coefficients[0] - coefficients[1:] @ means), coefficients[1:])


def _iterate(
    compute_step: Callable[[NewtonState], NewtonStep], start: Floats, limit: int, tolerance: float
) -> Floats:
    """Return the coefficients at convergence, or after `limit` iterations."""
    return solve_newton(
        compute_step, start, max_iterations=limit, tolerance=tolerance, must_converge=False
    ).coefficients


class _RidgePrior:
    """`penalties` of shape (folds, terms), updated to raise each fold's marginal likelihood."""

    def __init__(
        self, blocks: Ints, intercept_penalty: float, sparsity: float, is_allowed: Bools
    ) -> None:
        self._same_block = 1.0 * (blocks[:, None] == blocks)
        self._inflation = 1 + (sparsity - 1) / np.sqrt(self._same_block.sum(axis=0))
        self._is_estimated = is_allowed & (blocks > 0)
        initial = np.where(blocks > 0, 1.0, intercept_penalty)
        self.penalties = np.where(is_allowed, initial, _EXCLUSION_PENALTY)
        self._factored: tuple[Floats, list[Floats]] = np.empty(0), []

    def compute_penalty(self, coefficients: Floats) -> Floats:
        return np.asarray((self.penalties * coefficients**2).sum(axis=1) / 2)

    def solve(self, hessians: Floats, rhs: Floats, update_count: int) -> Floats:
        """Update the penalties, and return the posterior mean of the coefficients under them."""
        # The limit is low enough for a block to return once the others fit better.
        max_penalty = 100 * (1 + hessians.diagonal(axis1=1, axis2=2).max())
        means, variances = self._compute_posterior(hessians, rhs)
        # The likelihood of each coefficient given the others hardly depends on its own penalty:
        # Tipping and Faul (2003), "Fast marginal likelihood maximisation for sparse Bayesian
        # models". They call the weighted mean its quality.
        precision, quality = (1 / variances - self.penalties).clip(0), means / variances
        for _ in range(update_count):
            variances = 1 / (precision + self.penalties)
            degrees_of_freedom = (precision * variances).clip(1e-9) @ self._same_block
            squares = ((quality * variances) ** 2 + 1e-30) @ self._same_block
            updated = (self._inflation * degrees_of_freedom / squares).clip(0.01, max_penalty)
            self.penalties = np.where(self._is_estimated, updated, self.penalties)
        self._factored = hessians, list(self._factor_hessians(hessians))
        systems = zip(self._factored[1], rhs, strict=True)
        return np.array([lapack.dpotrs(*system, lower=True)[0] for system in systems])

    def _compute_posterior(self, hessians: Floats, rhs: Floats) -> tuple[Floats, Floats]:
        """Return each coefficient's mean and variance. A Cholesky factor costs a quarter of an
        inverse, and the previous one is reused if the `hessians` are unchanged."""
        means, variances = np.empty_like(rhs), np.empty_like(rhs)
        previous, factors = self._factored
        is_current = np.array_equal(previous, hessians)
        for fold, cholesky in enumerate(factors if is_current else self._factor_hessians(hessians)):
            inverse = lapack.dtrtri(cholesky, lower=True, overwrite_c=True)[0]
            means[fold] = (inverse @ rhs[fold]) @ inverse
            variances[fold] = np.einsum("ij,ij->j", inverse, inverse)
        return means, variances

    def _factor_hessians(self, hessians: Floats) -> Iterator[Floats]:
        for hessian, penalties in zip(hessians, self.penalties, strict=True):
            penalized = hessian.copy()
            penalized.flat[:: len(penalties) + 1] += penalties
            cholesky, status = lapack.dpotrf(penalized.T, lower=True, overwrite_a=True)
            if status:
                raise np.linalg.LinAlgError("the penalised Hessian is not positive definite")
            yield cholesky


class _GramCache:
    """Each fold's Gram matrix of its training rows. These only set the Newton direction, so they
    may be stale and, on a long table, come from a sample of the rows."""

    def __init__(self, terms: TermMatrix, held_out: Sequence[slice]) -> None:
        self._terms, self._stride = terms, max(terms.values.shape[1] // _HESSIAN_SAMPLE_ROWS, 1)
        self._samples = [slice(rows.start, rows.stop, self._stride) for rows in held_out]
        self._curvature: Floats = np.zeros(1)

    def get_grams(self, curvature: Floats) -> Floats:
        """Return shape (folds, terms, terms) for the weighted `curvature` of each row."""
        if np.abs(curvature - self._curvature).sum() >= _MAX_CURVATURE_CHANGE * curvature.sum():
            scaled = self._stride * curvature
            grams = [self._terms.take(rows).compute_gram(scaled[rows]) for rows in self._samples]
            self._grams, self._curvature = sum_other_folds(grams), curvature
            # Single precision could leave collinear terms with a negative eigenvalue.
            np.einsum("kii->ki", self._grams)[...] *= 1 + 1e-4
        return self._grams
