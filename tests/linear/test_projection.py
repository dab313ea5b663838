"""The projections against dense linear algebra, and the rules that choose what they hold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand._errors import ConvergenceError
from evenhand._learners.folds import find_dependent_units
from evenhand._linear import fixed_effects
from evenhand._linear.covariates import Covariates, find_code_features
from evenhand._linear.fixed_effects import FixedEffects, LevelBlock, encode_levels, run_level_test
from evenhand._linear.projection import Projection
from evenhand._stats.sampling import Sample


@given(st.integers(0, 1000), st.lists(st.integers(1, 40), max_size=3), st.booleans())
def test_projection_residuals_match_dense_least_squares(seed, sizes, is_iterative):
    random = np.random.default_rng(seed)
    codes = [encode_levels(random.integers(size, size=120)) for size in sizes]
    codes += [levels // 2 for levels in codes[:1]]
    sqrt_weights, columns = random.uniform(0.5, 2, 120), random.normal(size=(120, 2))
    columns, targets = np.column_stack([columns, columns.sum(axis=1)]), random.normal(size=(120, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixed_effects, "_MAX_FACTORED_LEVELS", -1 if is_iterative else 1000)
        patch.setattr(fixed_effects, "_FACTORING_COST_RATIO", 0)
        patch.setattr("evenhand._linear.projection._TILE_CELLS", 100 if seed % 2 else 1000)
        projection = Projection(FixedEffects(list(map(LevelBlock, codes[1:])), sqrt_weights))
        for chunk in np.split(columns.T, [1]):
            projection = projection.add_columns(chunk)
        projection = projection.absorb_block(LevelBlock(codes[0])) if codes else projection
    dense = np.column_stack([np.ones(120), columns, *(np.eye(c.max() + 1)[c] for c in codes)])
    dense *= sqrt_weights[:, None]
    expected = targets - dense @ np.linalg.lstsq(dense, targets)[0]
    assert projection.compute_residuals(targets) == pytest.approx(expected, abs=1e-5)


def test_iterative_projection_is_idempotent(monkeypatch):
    monkeypatch.setattr(fixed_effects, "_MAX_FACTORED_LEVELS", -1)
    monkeypatch.setattr(fixed_effects, "_FACTORING_COST_RATIO", 0)
    random = np.random.default_rng(0)
    blocks = [
        LevelBlock(encode_levels(random.integers(size, size=5000))) for size in (300, 20, 100)
    ]
    projection = Projection(FixedEffects(blocks, np.ones(5000))).add_columns(
        random.normal(size=(2, 5000))
    )
    residual = projection.compute_residuals(
        projection.compute_residuals(random.normal(size=(5000, 3)))
    )
    assert np.abs(projection.compute_residuals(residual) - residual).max() < 1e-13


def test_unconverged_solver_raises_with_iteration_count_and_tolerance(monkeypatch):
    monkeypatch.setattr(fixed_effects, "_MAX_FACTORED_LEVELS", -1)
    monkeypatch.setattr(fixed_effects, "_FACTORING_COST_RATIO", 0)
    monkeypatch.setattr(fixed_effects, "_MAX_ITERATIONS", 3)
    random = np.random.default_rng(0)
    blocks = [LevelBlock(encode_levels(random.integers(size, size=500))) for size in (100, 50)]
    with pytest.raises(ConvergenceError, match="tolerance of 1e-08 in 3 iterations"):
        Projection(FixedEffects(blocks, np.ones(500))).residualize(random.normal(size=500))


@pytest.mark.parametrize("has_slopes", [False, True])
def test_level_test_statistic_is_standard_normal_under_null(has_slopes):
    random, levels, statistics = np.random.default_rng(0), np.arange(1200) // 4, []
    projection = Projection(FixedEffects([LevelBlock(levels)] * has_slopes, np.ones(1200)))
    for _ in range(300):
        residual, values = projection.compute_residuals(random.normal(size=(1200, 2))).T
        block = LevelBlock(levels, values if has_slopes else None)
        statistics.append(run_level_test(block, np.ones(1200), residual, None)[1])
    assert abs(np.mean(statistics)) < 0.2
    assert 0.7 < np.std(statistics) < 1.15


@pytest.mark.parametrize("seed", range(3))
def test_code_features_are_distinguished_from_quantities(seed):
    random = np.random.default_rng(seed)
    job, store = random.integers(60, size=2000), random.integers(90, size=2000)
    age, irrelevant = random.integers(20, 65, size=(2, 2000))
    savings = 100 * random.lognormal(1, 1.2, 2000).round()
    scattered = random.choice(np.arange(1000, 10_000), 60, replace=False)[job]
    pay = random.normal(size=90)[store] - ((age - 45) / 15) ** 2 + random.normal(size=2000)
    values = np.column_stack([scattered, store, age, irrelevant, savings]).astype(float)
    covariates = Covariates(values, "abcde", [False] * 5, [True] * 5)
    assert sorted(find_code_features(covariates, pay[:, None], np.ones(2000))) == [0, 1]


def test_equal_rows_are_copies_only_beyond_chance_agreement():
    random = np.random.default_rng(0)
    responses = 1.0 * (random.random((400, 2)) < 0.4)
    fine, coarse = random.normal(size=(400, 1)), 1.0 * random.integers(6, size=(400, 1))
    repeated_rows = np.repeat(np.arange(400), 2)
    assert find_dependent_units(fine, responses, Sample(400)) is None
    assert find_dependent_units(coarse, responses, Sample(400)) is None
    units = find_dependent_units(fine[repeated_rows], responses[repeated_rows], Sample(800))
    assert (units[::2] == units[1::2]).all()
    assert len(set(units)) == 400
