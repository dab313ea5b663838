import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evenhand._stats.estimate import Estimate
from evenhand._stats.intervals import (
    StudentInterval,
    adjust_p_value,
    compute_critical_value,
    compute_simultaneous_level,
    compute_wald_inference,
)
from evenhand._stats.sampling import Sample

seeds = st.integers(0, 10_000)


@given(seeds)
def test_mean_matches_one_sample_t_test(seed):
    values = np.random.default_rng(seed).exponential(size=12)
    actual, expected = (
        compute_wald_inference(Sample(12).estimate_mean(values), null=1.0),
        stats.ttest_1samp(values, 1.0),
    )
    assert actual.interval(0.9) == pytest.approx(tuple(expected.confidence_interval(0.9)))
    assert actual.p_value == pytest.approx(expected.pvalue)


@given(seeds)
def test_group_difference_matches_welch_test(seed):
    is_member = np.arange(30) < 8
    values, sample = np.random.default_rng(seed).normal(size=30) * (1 + 2 * is_member), Sample(30)
    gap = sample.estimate_ratio(values * is_member, is_member) - sample.estimate_ratio(
        values * ~is_member, ~is_member
    )
    welch = stats.ttest_ind(values[is_member], values[~is_member], equal_var=False)
    assert compute_wald_inference(gap).p_value == pytest.approx(welch.pvalue)


@given(seeds)
def test_same_row_difference_matches_paired_t_test(seed):
    before, change = np.random.default_rng(seed).normal(size=(2, 9))
    gap = Sample(9).estimate_mean(before + change) - Sample(9).estimate_mean(before)
    assert compute_wald_inference(gap).p_value == pytest.approx(stats.ttest_1samp(change, 0).pvalue)


@pytest.mark.parametrize(("shares_clusters", "df"), [(True, 5), (False, 4)])
def test_degrees_of_freedom_follow_cluster_count(shares_clusters, df):
    clusters = np.arange(60) // 10
    is_member = np.arange(60) % 2 == 0 if shares_clusters else clusters < 3
    values, sample = 1.0 * (clusters % 3), Sample(60, clusters=clusters)
    gap = sample.estimate_ratio(values * is_member, is_member) - 2 * sample.estimate_ratio(
        values / 2 * ~is_member, ~is_member
    )
    assert compute_critical_value(0.95, gap.df) == pytest.approx(stats.t.ppf(0.975, df))


def test_arithmetic_follows_the_chain_rule():
    def evaluate_formula(a, b):
        return (2 - a * b) / (b + 3) + 4 * -a

    a, b, step = Estimate(0.7, np.array([1.0, 0.0])), Estimate(1.9, np.array([0.0, 1.0])), 1e-7
    slopes = np.array(
        [evaluate_formula(0.7 + step, 1.9), evaluate_formula(0.7, 1.9 + step)]
    ) - evaluate_formula(0.7, 1.9)
    assert evaluate_formula(a, b).value == pytest.approx(evaluate_formula(0.7, 1.9))
    assert evaluate_formula(a, b).influence == pytest.approx(slopes / step, rel=1e-5)


@given(st.floats(-3, 3), st.floats(0, 1), st.floats(0, 1), st.integers(1, 20))
def test_p_values_agree_with_intervals(value, margin, extra_se, comparisons):
    estimate = Estimate(value, np.array([0.5]), df=30)[None]
    [inference] = StudentInterval(
        estimate, extra_se=extra_se, lower_margin=margin, upper_margin=0.1
    ).to_inferences()
    low, high = inference.interval(compute_simultaneous_level(0.95, comparisons))
    assert (adjust_p_value(inference.p_value, comparisons) >= 0.05) == (low <= 0 <= high)


def test_transform_preserves_interval_and_p_value():
    logarithm = StudentInterval(Estimate(np.array([-0.06, 0.5]), np.diag([0.02, 0.3]), df=9))
    percent = logarithm.transform(lambda b: 100 * np.expm1(b), lambda b: 100 * np.exp(b))
    assert percent.compute_bounds(0.95) == pytest.approx(
        100 * np.expm1(logarithm.compute_bounds(0.95))
    )
    assert percent.compute_p_values() == pytest.approx(logarithm.compute_p_values(), rel=1e-4)
    assert percent.estimate.se == pytest.approx([2 * np.exp(-0.06), 30 * np.exp(0.5)])


def test_decreasing_transform_swaps_bounds_and_respects_limits():
    source = StudentInterval(
        Estimate(np.array([0.1, 0.5]), np.diag([0.2, 0.1]), df=9), (0, 1), upper_margin=0.1
    )
    negated = source.transform(lambda x: -3 * x, lambda _: -3.0)
    assert negated.compute_bounds(0.95) == pytest.approx(-3 * source.compute_bounds(0.95)[::-1])


def test_skew_widens_one_bound():
    low, high = StudentInterval(
        Estimate(np.zeros(2), np.eye(2), 20), skew=np.array([0, 0.5])
    ).compute_bounds(0.95)
    assert low[1] == low[0]
    assert high[1] - high[0] == pytest.approx(0.5 * 1.96**2 / 3, rel=1e-3)
