"""Damped Newton iteration, which for a generalised linear model is IRLS.

`solve_newton` is the only such loop in the package. For each problem of a batch it minimises

    F(b) = Σ_i w_i loss(y_i, offset_i + x_i · b) + b' P b / 2

by the updates b ← b + t d, where d = (X' W X + P)⁻¹ (X' (w r) − P b), r is the negative derivative
of the loss, W = diag(w × its second derivative) and t is a step length in [0, 1]. A model supplies
d, since only it knows whether X is dense, sparse or block diagonal. The loop owns the step limit,
the line search, the convergence test and the iteration limit.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evenhand._arrays import Bools, Floats
from evenhand._errors import ConvergenceError

STEP_LENGTHS = (1.0, 0.5, 0.2, 0.05, 0.0)


@dataclass(frozen=True, eq=False)
class NewtonState:
    """The iterate after `iteration_count` updates.

    `coefficients` has shape (*batch, terms) and `is_converged` shape (*batch,). A single problem
    has an empty batch shape.
    """

    coefficients: Floats
    is_converged: Bools
    iteration_count: int


def compute_max_norm(step: Floats) -> Floats:
    """Return the largest absolute entry of each problem's `step`, in shape (*batch,)."""
    return np.asarray(np.abs(step).max(axis=-1))


@dataclass(frozen=True, eq=False)
class NewtonStep:
    """A model's proposal for one update.

    Attributes:
        direction: The Newton direction d, of shape (*batch, terms).
        max_norm: If given, a longer `direction` is scaled down until no entry exceeds this. A
            scalar, or of shape (*batch,).
        is_acceptable: If given, the test of a backtracking line search over `STEP_LENGTHS`. It
            maps lengths of shape (*batch, 1) to whether each problem's F is low enough there. Its
            last call is at the lengths taken, so a model may keep what that call computed.
        measure: Maps the step taken to the size that is compared with the tolerance. A scalar
            size makes the whole batch converge together.
    """

    direction: Floats
    max_norm: Floats | float | None = None
    is_acceptable: Callable[[Floats], Bools | bool] | None = None
    measure: Callable[[Floats], Floats | float] = compute_max_norm


def solve_newton(
    compute_step: Callable[[NewtonState], NewtonStep],
    initial: Floats,
    *,
    max_iterations: int,
    tolerance: float | None,
    must_converge: bool = True,
) -> NewtonState:
    """Iterate from `initial`, of shape (*batch, terms), and return the last state.

    Args:
        compute_step: Proposes the update from a state. A converged problem no longer moves, so its
            direction may be any finite value. A zero direction converges at once.
        initial: The starting coefficients.
        max_iterations: The largest number of updates.
        tolerance: A problem has converged once its step measures less than this. `None` takes
            exactly `max_iterations` steps, for methods that are defined by their step count.
        must_converge: Pass `False` only if any iterate is valid, or if the caller reads
            `is_converged`.

    Raises:
        ConvergenceError: If `must_converge` and a problem has not reached `tolerance`.
    """
    state = NewtonState(initial, np.zeros(initial.shape[:-1], dtype=bool), 0)
    for iteration_count in range(1, max_iterations + 1):
        proposal = compute_step(state)
        step = _damp_step(proposal) * ~state.is_converged[..., None]
        is_converged = state.is_converged
        if tolerance is not None:
            is_converged = np.asarray(is_converged | (proposal.measure(step) < tolerance))
        state = NewtonState(state.coefficients + step, is_converged, iteration_count)
        if is_converged.all():
            return state
    if tolerance is not None and must_converge:
        raise ConvergenceError("Newton solver", max_iterations, tolerance)
    return state


def fit_logistic(
    terms: Floats,
    target: Floats,
    weights: Floats,
    penalties: Floats,
    *,
    offset: Floats | float = 0.0,
    max_iterations: int,
    tolerance: float | None,
) -> Floats:
    """Return ridge logistic coefficients of shape (*batch, terms), from zero in steps of at most 1.

    `terms` has shape (rows, terms) and is shared by the batch. `target`, with proportions in
    [0, 1], and `weights` have shape (*batch, rows). `penalties` is the diagonal of P.
    """

    def compute_step(state: NewtonState) -> NewtonStep:
        fitted = 1 / (1 + np.exp(-(offset + state.coefficients @ terms.T).clip(-700)))
        curvature = weights * fitted * (1 - fitted)
        hessian = (terms.T * curvature[..., None, :]) @ terms + np.diag(penalties)
        gradient = (weights * (target - fitted)) @ terms - penalties * state.coefficients
        return NewtonStep(np.linalg.solve(hessian, gradient[..., None])[..., 0], max_norm=1.0)

    initial = np.zeros((*target.shape[:-1], len(penalties)))
    return solve_newton(
        compute_step, initial, max_iterations=max_iterations, tolerance=tolerance
    ).coefficients


def _damp_step(proposal: NewtonStep) -> Floats:
    """Return the direction after the step limit and the line search."""
    step = proposal.direction
    if proposal.max_norm is not None:
        step = step / np.maximum(compute_max_norm(step) / proposal.max_norm, 1)[..., None]
    if proposal.is_acceptable is None:
        return step
    is_accepted, lengths = np.zeros(step.shape[:-1], dtype=bool), np.ones((*step.shape[:-1], 1))
    for length in STEP_LENGTHS:
        lengths = np.where(is_accepted[..., None], lengths, length)
        is_accepted = np.asarray(proposal.is_acceptable(lengths))
        if is_accepted.all():
            break
    return lengths * step
