import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from evenhand._errors import ConvergenceError
from evenhand._linear.irls import NewtonStep, fit_logistic, solve_newton


def test_batched_logistic_fit_matches_scikit_learn():
    rng = np.random.default_rng(0)
    terms, weights = rng.normal(size=(200, 3)), rng.uniform(0.5, 2, (2, 200))
    target = 1.0 * (terms @ [3, -1, 0] + rng.logistic(size=(2, 200)) > 0)
    fitted = fit_logistic(terms, target, weights, np.ones(3), max_iterations=30, tolerance=1e-9)
    for index in range(2):
        model = LogisticRegression(fit_intercept=False, tol=1e-10)
        model.fit(terms, target[index], weights[index])
        np.testing.assert_allclose(fitted[index], model.coef_[0], atol=1e-5)


def step_toward_targets(state):
    return NewtonStep(np.array([[0.5], [10.0]]) - state.coefficients, max_norm=1.0)


def test_iteration_limit_raises_with_count_and_tolerance():
    with pytest.raises(ConvergenceError, match=r"0\.001 in 4 iterations"):
        solve_newton(step_toward_targets, np.zeros((2, 1)), max_iterations=4, tolerance=1e-3)


def test_convergence_is_reported_for_each_problem():
    state = solve_newton(
        step_toward_targets, np.zeros((2, 1)), max_iterations=4, tolerance=1e-3, must_converge=False
    )
    assert state.is_converged.tolist() == [True, False]
    assert state.coefficients.tolist() == [[0.5], [4.0]]


def test_line_search_shortens_only_rejected_steps():
    def compute_step(state):
        return NewtonStep(np.ones((3, 1)), is_acceptable=lambda t: t[:, 0] <= [1, 0.3, -1])

    state = solve_newton(compute_step, np.zeros((3, 1)), max_iterations=2, tolerance=None)
    assert state.coefficients[:, 0].tolist() == [2.0, 0.4, 0.0]
