"""The nuisance fit: no row's own outcome reaches its weight or its prediction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from evenhand._estimators.nuisance_fit import NuisanceFit, Responses
from evenhand._learners.folds import Folds
from evenhand._learners.index_models import predict_index
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import encode_levels
from evenhand._stats.sampling import Sample


def draw_rows(row_count, title_count, seed=0):
    rng = np.random.default_rng(seed)
    titles, (x, z) = (
        rng.integers(title_count, size=row_count),
        rng.normal(size=(2, row_count)),
    )
    signal = rng.normal(size=title_count)[titles] + (x > 0.5) * np.abs(z)
    group = 1.0 * (rng.random(row_count) < expit(signal))
    outcome = 2 * signal + group * (1 + x) + rng.normal(size=row_count)
    values = np.column_stack([titles, x, z])
    return Covariates(values, "txz", [True, False, False], [False] * 3), outcome, group


def fit_nuisances(covariates, outcome, group):
    responses = Responses(outcome, None, group[:, None])
    return NuisanceFit.fit(covariates, responses, Sample(len(outcome)))


def test_projection_is_symmetric_and_removes_absorbed_terms():
    covariates, outcome, group = draw_rows(600, 80)
    residualizer = fit_nuisances(covariates, outcome, group).residualizer
    matrix, (titles, x, _) = residualizer.residualize(np.eye(600)), covariates.values.T
    assert matrix == pytest.approx(matrix.T, abs=1e-9)
    assert matrix @ (np.sin(titles) + x) == pytest.approx(0, abs=1e-9)
    assert matrix.diagonal() @ residualizer.compute_covariance_scale() == pytest.approx(
        600, rel=0.02
    )


@pytest.mark.parametrize("title_count", [5, 300])
def test_row_outcome_does_not_leak_into_its_weight_or_offset(title_count):
    covariates, outcome, group = draw_rows(1_500, title_count)
    before = fit_nuisances(covariates, outcome, group)
    assert before.booster is not None
    # With so many rows moved, noise in the offset averages out and a leak would not.
    changes = np.random.default_rng(1).normal(0, 0.3, 1_500)
    after = fit_nuisances(covariates, outcome + changes, group)
    weights = [fit.residualizer.residualize(group) for fit in (before, after)]
    assert np.corrcoef(weights)[0, 1] > 0.995
    changes = before.residualizer.residualize(changes)
    slope = changes @ (after.outcome_offset - before.outcome_offset) / (changes @ changes)
    assert abs(slope) < 0.05


def test_outliers_in_one_fold_select_no_term():
    group = draw_rows(2_000, 3)[2]
    rng = np.random.default_rng(2)
    noise = Covariates(rng.normal(size=(2_000, 12)), "abcdefghijkl", [False] * 12, [False] * 12)
    outcome, product = rng.normal(size=2_000), noise.values[:, 0] * noise.values[:, 1]
    folds = Folds.from_rows(noise, group[:, None], outcome).model_folds

    def is_selected(row_mask):
        fit = fit_nuisances(noise, outcome + 3 * product * row_mask, group)
        return (0, 1) in [term.features for term in fit.terms]

    assert not is_selected(folds == 0)
    assert is_selected(folds < 2)


def test_index_equals_level_means_refitted_without_each_fold():
    covariates, outcome, group = draw_rows(400, 20)
    folds, titles = Folds.from_rows(covariates, group[:, None], outcome), covariates.get_levels(0)
    weights = np.random.default_rng(0).uniform(0.5, 2, 400)
    projection = covariates.build_projection([0], [], np.sqrt(weights))
    index = predict_index(projection, outcome, folds)
    for fold in range(folds.count):
        kept = weights * (folds.row_folds != fold)
        expected = np.bincount(titles, kept * outcome) / np.bincount(titles, kept)
        assert index[:, fold] == pytest.approx(expected[titles])


@given(st.integers(0, 1_000), st.integers(1, 60), st.booleans())
def test_folds_ignore_row_order_and_level_codes_and_keep_units_whole(seed, title_count, has_units):
    rng = np.random.default_rng(seed)
    titles, outcome = rng.integers(title_count, size=200), rng.normal(size=200)
    groups, tenure = 1.0 * rng.integers(2, size=(200, 1)), rng.integers(4, size=200)
    units = encode_levels(rng.integers(70, size=200)) if has_units else None

    def assign_folds(order, codes):
        values = np.column_stack([codes[titles], tenure])[order] * 1.0
        ordered_units = None if units is None else units[order]
        covariates = Covariates(values, "ab", [True, False], [False, True], ordered_units)
        return Folds.from_rows(covariates, groups[order], outcome[order]).model_folds

    folds, order = assign_folds(np.arange(200), np.arange(title_count)), rng.permutation(200)
    assert np.array_equal(assign_folds(order, rng.permutation(title_count)), folds[order])
    if has_units:
        assert len(set(zip(units, folds, strict=True))) == len(set(units))
