import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr

from evenhand._analyses.sensitivity.column import Column
from evenhand._analyses.sensitivity.surrogate import build_design, fit_surrogate
from evenhand._analyses.sensitivity.transform import (
    AdditiveRegression,
    Conditional,
    fit_conditionals,
    propagate_replacements,
)
from evenhand._stats.sampling import Sample


def fit_last_conditional(*values):
    columns = [Column.from_values(row_values) for row_values in values]
    predictors = list(range(len(columns) - 1))
    return Conditional(
        columns[-1],
        AdditiveRegression(columns, Sample(len(values[0]))),
        predictors,
        np.random.default_rng(0),
    )


@given(st.integers(0, 1_000), st.sampled_from([0, 1, 6]), st.sampled_from([0, 0.3]))
def test_quantile_at_uniform_residual_returns_observed_value(seed, digits, missing_rate):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200)
    y = np.where(rng.random(200) < missing_rate, np.nan, np.round(x + rng.normal(size=200), digits))
    conditional = fit_last_conditional(x, y)
    assert np.array_equal(
        conditional.compute_quantiles(conditional.uniform_residuals), conditional.column.codes
    )


def test_uniform_residual_of_normal_input_is_cdf_of_noise():
    x, independent, noise = np.random.default_rng(0).normal(size=(3, 5_000))
    conditional = fit_last_conditional(x, independent, x**2 + noise)
    assert np.abs(conditional.uniform_residuals - ndtr(noise)).mean() < 0.02
    assert conditional.parents == {0}


def test_probabilities_match_smooth_propensity():
    rng = np.random.default_rng(0)
    x = rng.normal(size=10_000)
    in_sample, leave_one_out = fit_last_conditional(
        x, 1.0 * (rng.random(10_000) < expit(2 * x))
    ).estimate_probabilities()
    assert np.abs(in_sample[:, 1] - expit(2 * x)).mean() < 0.03
    assert leave_one_out.sum(axis=1) == pytest.approx(1)


def test_additive_fit_matches_least_squares():
    rng = np.random.default_rng(0)
    x, level = rng.normal(size=2_500), rng.integers(4, size=2_500)
    y = x + (level == 2) + rng.normal(size=2_500)
    columns = [
        Column.from_values(x),
        Column.from_values(level, is_categorical=True),
        Column.from_values(y),
    ]
    terms, y = np.column_stack([x, np.eye(4)[level]]), (y - y.mean()) / y.std()
    regression = AdditiveRegression(columns, Sample(2_500))
    for fit in (
        regression.fit_column(columns[2], [0, 1])[0],
        regression.fit_target(y[:, None], [0, 1]),
    ):
        predicted = fit.predict([column.codes for column in columns])[:, 0]
        assert predicted == pytest.approx(terms @ np.linalg.lstsq(terms, y)[0])


def test_additive_regression_does_not_materialize_design_matrix():
    values = np.random.default_rng(0).normal(size=(10, 50_000))
    columns = [Column.from_values(row_values) for row_values in values]
    tracemalloc.start()
    AdditiveRegression(columns, Sample(50_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # There are ten terms for each value.
    assert peak < 6 * values.nbytes


def test_replacement_propagates_to_dependent_inputs_only():
    s, first, second, independent = np.random.default_rng(0).normal(size=(4, 5_000))
    x = s + first
    columns = [Column.from_values(row_values) for row_values in (s, x, x + second, independent)]
    conditionals = fit_conditionals(
        AdditiveRegression(columns, Sample(5_000)), [1, 2, 3], [0], np.random.default_rng(0)
    )
    replacements = propagate_replacements(
        dict(conditionals), columns, {0: np.roll(columns[0].codes, 1)[:, None]}
    )
    assert set(replacements) == {0, 1, 2}
    expected = np.roll(s, 1) + first + second
    assert np.median(np.abs(columns[2].values[replacements[2][:, 0]] - expected)) < 0.05


@pytest.mark.parametrize(("noise", "min_ratio", "max_ratio"), [(0, 1, 1), (3, 0, 0.3)])
def test_replicates_separate_learner_error_from_noise(noise, min_ratio, max_ratio):
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 10, (3, 2_000))
    target = rng.normal(size=(10, 10, 10))[*inputs] + noise * rng.normal(size=2_000)
    columns = [Column.from_values(row_values) for row_values in inputs]
    fitted, _ = fit_surrogate(build_design(columns, Sample(2_000), 0), columns, target, False)
    assert min_ratio - 1e-9 <= fitted.learner_error / fitted.residual_variance <= max_ratio
