import pickle

import numpy as np
import pytest
from scipy.special import expit

from evenhand._learners import boosting
from evenhand._learners.boosting import FixedEffectsBooster, OffsetBooster
from evenhand._learners.folds import Folds
from evenhand._learners.glm import LogisticLoss, SquaredLoss
from evenhand._linear.covariates import Covariates


def fit_regression(booster, target, round_count, held_out_count=0, stops_early=False):
    ones, held_out = np.ones(len(target)), slice(held_out_count)
    return booster.fit(SquaredLoss(target), ones, 0 * ones, held_out, round_count, stops_early)


def test_trees_ignore_held_out_rows_and_earlier_fits():
    rng = np.random.default_rng(0)
    features = np.c_[rng.normal(size=3000), rng.integers(30, size=3000)]
    target = np.sin(features).sum(axis=1) + rng.normal(size=3000)
    booster = OffsetBooster(features, [False, True])
    expected = fit_regression(booster, target, 20, 600).predict(features)
    fit_regression(booster, -target, 5)
    target[:600] = 1000 * rng.normal(size=600)
    assert np.array_equal(fit_regression(booster, target, 20, 600).predict(features), expected)


@pytest.mark.parametrize("is_category", [False, True])
@pytest.mark.parametrize("observed_count", [0, 20])
def test_column_can_be_missing_in_all_training_rows(is_category, observed_count):
    features = np.c_[np.linspace(-1, 1, 500), np.full(500, np.nan)]
    features[:observed_count, 1] = np.arange(observed_count)
    booster = OffsetBooster(features, [False, is_category])
    trees = fit_regression(booster, np.sign(features[:, 0]), 40, 50, stops_early=True)
    assert trees.predict(features[:50]) == pytest.approx(-1, abs=0.01)


def test_rarest_of_many_levels_get_separate_bins():
    # The last level's rows are all odd, so the sample that sets the bins skips them.
    codes = np.arange(50_000) % 600
    codes[1:200:2] = 600
    target = 1.0 * (codes == 600) - 1.0 * (codes == 599)
    trees = fit_regression(OffsetBooster(codes[:, None] * 1.0, [True]), target, 30)
    scores = trees.predict(np.array([[598.0], [599.0], [600.0]]))
    assert scores == pytest.approx([0, -1, 1], abs=0.02)


def test_trees_fit_residual_of_offset_and_can_be_pickled():
    rng = np.random.default_rng(0)
    features = np.c_[rng.normal(size=20_000), rng.integers(2, size=20_000)]
    offset = 2 * features[:, 0]
    objective = LogisticLoss(1.0 * (rng.random(20_000) < expit(offset + features[:, 1])))
    booster = OffsetBooster(features, [False, False])
    trees = booster.fit(objective, np.ones(20_000), offset, slice(0), 15)
    margin = pickle.loads(pickle.dumps(trees)).predict(features)
    assert np.array_equal(margin, trees.predict(features))
    slopes = np.linalg.lstsq(np.c_[np.ones(20_000), features], margin)[0]
    assert slopes == pytest.approx([0, 0, 1], abs=0.08)


@pytest.mark.parametrize(("level_count", "matrices_per_fold"), [(3, 1), (60, 2)])
def test_fixed_effects_booster_reuses_matrices_unless_they_depend_on_target(
    level_count, matrices_per_fold, monkeypatch
):
    rng, calls, bin_features = np.random.default_rng(0), [], boosting._bin_features
    values = np.c_[rng.normal(size=600), rng.integers(level_count, size=600)]
    covariates = Covariates(values, "ab", [False, True], [False, False])
    first, second = np.sin(values).T + rng.normal(size=(2, 600))
    folds = Folds.from_rows(covariates, np.zeros((600, 1)), first)
    booster = FixedEffectsBooster(covariates, np.ones(600), folds, np.ones(600, dtype=bool))
    monkeypatch.setattr(boosting, "_bin_features", lambda *a: calls.append(1) or bin_features(*a))
    booster.predict(first, (10, 10))
    predictions = booster.predict(second, (20, 20))
    assert len(calls) == matrices_per_fold * folds.count
    # A pickled booster has no matrices, so it bins the features again.
    expected = pickle.loads(pickle.dumps(booster)).predict(second, (20, 20))
    assert np.array_equal(predictions, expected)
