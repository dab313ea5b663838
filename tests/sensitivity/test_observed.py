"""Each estimator against its definition, computed by brute force."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import binomtest, rankdata

from evenhand._analyses.sensitivity.column import Column
from evenhand._analyses.sensitivity.observed import (
    KERNEL_BANDWIDTH,
    Dispersion,
    RankDispersion,
    compute_associations,
    embed_columns,
    estimate_first_order,
    estimate_hsic,
    estimate_intersection,
)
from evenhand._analyses.sensitivity.resampling import Outputs
from evenhand._stats.sampling import Sample
from evenhand.simulate.sensitivity import compute_normal_hsic

tied_rows = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=12, max_size=40)


def unpack_rows(rows):
    cells, target = np.array(rows).T
    assume(np.bincount(cells, minlength=3).min() > 1 and np.ptp(target))
    return cells, target.astype(float)


def assert_covers(inferences, truth, max_width):
    lows, highs = np.array([inference.interval(0.95) for inference in inferences]).T
    assert np.mean(highs - lows) < max_width
    is_covered = ((lows <= truth) & (truth <= highs)).tolist()
    assert binomtest(sum(is_covered), len(is_covered), 0.95, alternative="less").pvalue > 0.005


@given(tied_rows)
def test_within_cell_dispersion_equals_pooled_unbiased_variance(rows):
    cells, target = unpack_rows(rows)

    def pool_variances(values):
        return sum(np.mean(cells == c) * values[cells == c].var(ddof=1) for c in range(3))

    assert Dispersion(target).measure_within(cells).terms.mean() == pytest.approx(
        pool_variances(target)
    )
    by_threshold = np.mean([pool_variances(1.0 * (target <= t)) for t in target])
    assert RankDispersion(target).measure_within(cells).terms.mean() == pytest.approx(by_threshold)


@given(tied_rows, st.sampled_from([Dispersion, RankDispersion]), st.randoms())
def test_index_is_inside_interval_and_invariant_to_order_and_scale(rows, dispersion_type, random):
    cells, target = unpack_rows(rows)
    order = random.sample(range(len(rows)), len(rows))
    index = estimate_first_order(dispersion_type(target), [Column.from_values(cells, True)])
    other = estimate_first_order(
        dispersion_type(3 * target[order] + 7), [Column.from_values(-cells[order], True)]
    )
    low, high = index.interval(0.95)
    assert 0 <= low <= index.value <= high <= 1
    assert (other.value, *other.interval(0.95)) == pytest.approx((index.value, low, high), abs=1e-7)


@pytest.mark.parametrize("dispersion_type", [Dispersion, RankDispersion])
def test_interval_covers_zero_for_rare_heteroscedastic_group(dispersion_type):
    rng = np.random.default_rng(0)
    groups = rng.random((200, 500)) < 0.05
    scales = 1 + 3 * groups if dispersion_type is Dispersion else np.ones(groups.shape)
    targets = scales * rng.normal(size=groups.shape)
    pairs = zip(targets, groups, strict=True)
    assert_covers(
        [estimate_first_order(dispersion_type(t), [Column.from_values(1.0 * g)]) for t, g in pairs],
        0,
        0.15 if dispersion_type is Dispersion else 0.015,
    )


def test_index_given_outcome_covers_zero_for_perfect_regressor():
    rng = np.random.default_rng(0)
    group = 1.0 * (rng.random(20_000) < 0.5)
    outcome = rng.normal(size=20_000) * (1 + group) + 2 * group
    index = estimate_first_order(
        Dispersion(outcome), [Column.from_values(group)], Column.from_values(outcome)
    )
    assert index.interval(0.95)[0] == 0


def test_hsic_equals_bias_corrected_kernel_alignment():
    rng = np.random.default_rng(0)
    x, job = rng.normal(size=120), rng.integers(0, 3, 120)
    y = np.round(x**2 + job)

    def compute_kernel(values):
        ranks = (rankdata(values) - 0.5) / len(values)
        return np.exp(-((ranks - ranks[:, None]) ** 2) / (2 * KERNEL_BANDWIDTH**2))

    centering = np.eye(120) - 1 / 120
    first, second = (
        centering @ k @ centering
        for k in (compute_kernel(x) * (job == job[:, None]), compute_kernel(y))
    )
    norm = np.linalg.norm(first) * np.linalg.norm(second)
    plug_in, null_mean = (
        np.sum(first * second) / norm,
        np.trace(first) * np.trace(second) / norm / 120,
    )
    index = compute_hsic(x, y, Column.from_values(job, True))
    assert index.value == pytest.approx(plug_in - null_mean * (1 - plug_in), abs=1e-5)


def compute_hsic(x, y, *others):
    sample = Sample(len(x))
    return estimate_hsic(
        embed_columns([Column.from_values(x), *others], sample),
        embed_columns([Column.from_values(y)], sample),
        sample,
    )


def compute_association(*columns):
    return compute_associations(columns, (0,), Sample(len(columns[0].codes)))[1]


def test_hsic_test_has_nominal_size_and_detects_uncorrelated_dependence():
    draws = np.random.default_rng(0).normal(size=(300, 2, 200))
    rejected = sum(compute_hsic(x, y).p_value < 0.05 for x, y in draws)
    assert binomtest(rejected, 300, 0.05).pvalue > 0.005
    assert all(compute_hsic(x, np.abs(x) * y).p_value < 0.01 for x, y in draws[:10])


def test_hsic_standard_error_includes_rank_influence():
    draws = np.random.default_rng(0).normal(size=(200, 2, 500))
    indices = [compute_hsic(x, 0.96 * x + 0.28 * y) for x, y in draws]
    standard_deviation = np.std([index.value for index in indices])
    assert np.mean([index.se for index in indices]) == pytest.approx(standard_deviation, rel=0.12)
    assert_covers(indices, compute_normal_hsic(0.96), 1.15 * 3.92 * standard_deviation)


def test_intersection_covers_zero_for_additive_dependent_inputs():
    rng = np.random.default_rng(0)
    indices = []
    for _ in range(60):
        group = 1.0 * (rng.random(2_000) < 0.4)
        age = rng.normal(size=2_000) + group
        target = np.sin(2 * age) + age**2 + group + 0.3 * rng.normal(size=2_000)
        indices.append(
            estimate_intersection(
                Dispersion(target), [Column.from_values(group), Column.from_values(age)]
            )
        )
    assert_covers(indices, 0, 0.01)


def test_intersection_of_product_is_one():
    x, y = np.random.default_rng(0).normal(size=(2, 20_000))
    index = estimate_intersection(Dispersion(x * y), [Column.from_values(x), Column.from_values(y)])
    assert index.value > 0.97
    assert index.interval(0.95)[1] == 1


def test_association_estimates_r_squared_and_is_zero_under_independence():
    x, noise, independent = np.random.default_rng(0).normal(size=(3, 20_000))
    assert compute_association(
        Column.from_values(0.6 * x + 0.8 * noise), Column.from_values(x)
    ) == pytest.approx(0.36, abs=0.02)
    assert compute_association(Column.from_values(x), Column.from_values(np.abs(x))) > 0.2
    assert compute_association(Column.from_values(x), Column.from_values(independent)) == 0


def test_main_effect_terms_match_numerical_integration():
    rng = np.random.default_rng(0)
    values, probabilities = rng.normal(size=(30, 3)), rng.dirichlet(np.ones(3), 30)
    levels = (np.arange(50_000) + 0.5) / 50_000
    steps = [
        v[np.searchsorted(p.cumsum(), levels)] for v, p in zip(values, probabilities, strict=True)
    ]
    terms = Outputs(values, (probabilities, probabilities)).compute_main_effect_terms(values[:, 0])
    assert terms.mean() == pytest.approx(np.mean(steps, axis=0).var(), rel=1e-3)
