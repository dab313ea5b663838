import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import evenhand as eh
from evenhand._learners.cross_fitting import Design
from evenhand._learners.ensemble import fit_means
from evenhand._learners.folds import assign_folds
from evenhand._learners.glm import LogisticLoss, OddsRatioLoss, SquaredLoss, fit_ridge
from evenhand._linear.basis import Basis, TermMatrix
from evenhand._parallel import use_workers
from evenhand._stats.sampling import Sample


@pytest.fixture(autouse=True)
def use_one_job():
    with use_workers(1):
        yield


def fit_ensemble(features, target, categorical=None, binary=True):
    categorical = categorical or [False] * features.shape[1]
    design = Design(features, categorical, np.arange(len(target)) % 5, Sample(len(target)))
    return design, fit_means(design, [target], [binary])[0]


def fit_and_compute_rmse(probability, features, categorical=None):
    target = 1.0 * (np.random.default_rng(1).random(len(probability)) < probability)
    fitted = fit_ensemble(features, target, categorical)[1]
    return np.sqrt(np.mean((fitted.out_of_fold - probability) ** 2)), fitted


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(6_000, 4))


def test_ensemble_fits_curves_and_products(x):
    probability = expit(x[:, 0] - x[:, 1] ** 2 + x[:, 2] * x[:, 3] + 1)
    assert fit_and_compute_rmse(probability, x)[0] < 0.03


def test_boosting_gets_most_weight_on_step_function(x):
    probability = np.where((x[:, 0] > 0.3) & (x[:, 1] < 0) | (x[:, 2] > 1.5), 0.85, 0.15)
    rmse, fitted = fit_and_compute_rmse(probability, x)
    assert rmse < 0.09
    assert fitted.predictor.scorer.member_weights["boosting"] > 0.7


def test_ensemble_fits_switching_slope_on_long_table():
    x = np.random.default_rng(0).normal(size=(60_000, 4))
    probability = expit(x[:, 0] + 1.2 * (x[:, 1] > 0.5) * x[:, 2])
    rmse, fitted = fit_and_compute_rmse(probability, x)
    outcome = np.random.default_rng(1).random(60_000) < probability
    with threadpool_limits(1):
        reference = HistGradientBoostingClassifier(random_state=0).fit(x[12_000:], outcome[12_000:])
        reference_errors = reference.predict_proba(x[:12_000])[:, 1] - probability[:12_000]
    assert rmse < 1.2 * np.sqrt(np.mean(reference_errors**2))
    assert fitted.predictor.predict(x, np.arange(60_000) % 5) == pytest.approx(
        fitted.out_of_fold, abs=1e-5
    )


def test_ensemble_handles_many_levels_and_missing_values(x):
    rng = np.random.default_rng(2)
    level = np.minimum(rng.zipf(1.3, len(x)), 900) - 1
    is_missing = x[:, 1] > 1
    probability = expit(rng.normal(size=900)[level] + 2 * is_missing + x[:, 0] / 2)
    features = np.column_stack([level, np.where(is_missing, np.nan, x[:, 2]), x[:, 0]])
    assert (
        fit_and_compute_rmse(probability, features, [True, False, False])[0]
        < 0.45 * probability.std()
    )


def test_ensemble_is_robust_to_outliers(x):
    probability = expit(x[:, 0] ** 2 - 1)
    x[:8, 0] = 1e9
    rmse, fitted = fit_and_compute_rmse(probability, x)
    assert rmse < 0.04
    assert max(fitted.predictor.scorer.member_losses.values()) < 0.72


def test_out_of_fold_predictions_are_uncorrelated_with_noise():
    rng = np.random.default_rng(3)
    features = np.column_stack([rng.integers(60, size=(600, 2)), rng.normal(size=(600, 20))])
    correlations = []
    for _ in range(8):
        noise = rng.normal(size=600)
        fitted = fit_ensemble(features, noise, [True] * 2 + [False] * 20, binary=False)[1]
        correlations.append(np.mean((fitted.out_of_fold - noise.mean()) * noise))
    assert np.mean(correlations) < 0.005


def test_predictor_reproduces_out_of_fold_predictions(x):
    x[:, 3] = np.floor(np.abs(x[:, 3]) * 3)
    target = np.sign(x[:, 0]) * (x[:, 3] == 1) + x[:, 1] ** 2 + x[:, 2]
    design, fitted = fit_ensemble(x, target, [False, False, False, True], binary=False)
    assert fitted.predictor.predict(x, design.folds) == pytest.approx(fitted.out_of_fold, abs=1e-4)


def test_ridge_matches_logistic_regression_on_training_rows(x):
    target = 1.0 * (np.random.default_rng(4).random(len(x)) < expit(x @ [1, -1, 0.5, 2]))
    columns = np.vstack([np.ones(len(x)), x.T]).astype(np.float32)
    folds = [slice(0, 1_000), slice(1_000, 6_000)]
    fold_coefficients, _ = fit_ridge(
        TermMatrix.from_dense(columns),
        np.array([0, 1, 1, 1, 1]),
        LogisticLoss(target),
        np.ones(6_000),
        folds,
    )
    for coefficients, rows in zip(fold_coefficients, reversed(folds), strict=True):
        reference = LogisticRegression().fit(x[rows], target[rows], sample_weight=1.5)
        assert coefficients == pytest.approx([*reference.intercept_, *reference.coef_[0]], abs=0.03)


def test_objective_derivative_matches_finite_difference():
    rng = np.random.default_rng(5)
    score, (a, b), margins = rng.normal(size=50), rng.integers(2, size=(2, 50)), rng.random((2, 50))
    for objective in (LogisticLoss(a), SquaredLoss(margins[0]), OddsRatioLoss(a, b, *margins)):
        slope = (
            objective.compute_losses(score - 1e-5) - objective.compute_losses(score + 1e-5)
        ) / 2e-5
        assert objective.compute_derivatives(score)[0] == pytest.approx(slope, abs=1e-5)


def test_folds_are_stratified_and_keep_clusters_whole():
    strata = np.repeat([0, 1, 2], [500, 50, 10])
    folds = assign_folds(strata, Sample(560), 5, seed=1)
    assert np.bincount(strata * 5 + folds).tolist() == [100] * 5 + [10] * 5 + [2] * 5
    clusters = np.random.default_rng(0).integers(40, size=560)
    folds = assign_folds(strata, Sample(560, clusters=clusters), 5, seed=1)
    assert len(set(zip(clusters, folds, strict=True))) == 40


def test_minor_groups_get_accurate_linear_fits():
    random = np.random.default_rng(0)
    group = np.maximum(random.integers(-40, 30, size=14_000), 0)
    x = random.normal(size=14_000) + np.linspace(0, 1, 30)[group]
    hired = random.random(14_000) < 1 / (1 + np.exp(-x - (group == 29)))
    table = {"group": [f"g{code}" for code in group], "x": x, "hired": 1 * hired}
    result = eh.audit(table, outcome="hired", sensitive="group", metrics=["parity", "cmi"], jobs=1)
    rows = {row.group: row for row in result.rows}
    # The best rule selects about where x is above 0, and the last group's x is higher by 1.
    assert rows["g29",].low < 0.841 - 0.5 < rows["g29",].high < rows["g29",].low + 0.15
    assert rows[None].p_value < 0.05
    linear_fits = [
        learner for learner in result.details["learners"] if learner["members"] == {"linear": 1.0}
    ]
    assert len(linear_fits) == 29
    assert sum(learner["loss"] - learner["baseline_loss"] for learner in linear_fits) < -0.02


@given(st.integers(0, 1000), st.lists(st.integers(1, 12), min_size=1, max_size=4))
def test_sparse_term_matrix_matches_dense_array(seed, sizes):
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.integers(size, size=200) for size in sizes]).astype(float)
    features[rng.random(features.shape) < 0.05] = np.nan
    basis = Basis.fit(features[:100], [size % 4 > 0 for size in sizes])
    dense = np.ones((len(basis.feature_indices), 200), dtype=np.float32)
    for encoder, values, span in zip(basis.encoders, features.T, basis.spans, strict=True):
        encoder.write_terms(values, dense[span])
    extra_terms, weights = rng.random((2, 200), dtype=np.float32), rng.random(200)
    columns, dense = (
        basis.transform(features).append_terms(extra_terms),
        np.vstack([dense, extra_terms]),
    )
    coefficients = rng.normal(size=(3, len(dense)))
    assert np.array_equal(columns.take(slice(5, 150, 3)).to_dense(), dense[:, 5:150:3])
    assert columns.compute_scores(coefficients) == pytest.approx(coefficients @ dense, abs=1e-4)
    assert columns.compute_sums(weights) == pytest.approx(dense @ weights, abs=1e-3)
    assert columns.compute_gram(weights) == pytest.approx(dense * weights @ dense.T, abs=1e-3)
