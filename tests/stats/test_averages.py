import numpy as np
import pytest
from scipy import stats

from evenhand._stats.averages import compute_percent_gap, estimate_means, estimate_proportions
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Ratio, Sums


def summarise_groups(*groups, **design):
    codes = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    partition = Partition.from_sample(Sample(len(codes), **design)).split_blocks(codes, len(groups))
    return Sums.from_ratios({"": Ratio(np.concatenate(groups))}, partition)[""]


def subtract_groups(values):
    return values[[0]] - values[[1]]


def assert_nominal_coverage(intervals, truth, max_width_ratio, level=0.95):
    """Check coverage, and that the median width is under `max_width_ratio` times the optimum."""
    estimates, lows, highs = np.transpose(intervals)
    covered_count = int(((lows <= truth) & (truth <= highs)).sum())
    assert stats.binomtest(covered_count, len(intervals), level, alternative="less").pvalue > 0.001
    ideal_width = np.ptp(np.quantile(estimates, [(1 - level) / 2, (1 + level) / 2]))
    assert np.median(highs - lows) < max_width_ratio * ideal_width


def get_first_interval(values, level=0.95):
    return values.estimate.value[0], *values.compute_bounds(level)[:, 0]


def test_gap_of_symmetric_groups_matches_welch_test():
    groups = np.linspace(-1, 3, 40), np.linspace(-5, 5, 70)
    [gap] = subtract_groups(estimate_means(summarise_groups(*groups))).to_inferences()
    welch = stats.ttest_ind(*groups, equal_var=False)
    assert gap.interval(0.95) == pytest.approx(tuple(welch.confidence_interval()))
    assert gap.p_value == pytest.approx(welch.pvalue, rel=1e-5)


@pytest.mark.parametrize(("row_count", "max_width_ratio"), [(3, 3.5), (20, 1.4), (60, 1.25)])
def test_coverage_of_small_skewed_group(row_count, max_width_ratio):
    rng, results = np.random.default_rng(row_count), []
    for _ in range(400):
        pay = estimate_means(
            summarise_groups(0.8 * rng.lognormal(0, 0.8, row_count), rng.lognormal(0, 0.8, 300))
        )
        results.append(
            [
                get_first_interval(pay),
                get_first_interval(subtract_groups(pay)),
                get_first_interval(compute_percent_gap(pay[[0]], pay[[1]])),
            ]
        )
    truths = 0.8 * np.exp(0.32), -0.2 * np.exp(0.32), -20
    for intervals, truth in zip(np.swapaxes(results, 0, 1), truths, strict=True):
        assert_nominal_coverage(intervals, truth, max_width_ratio, 0.94)


def test_single_row_has_mean_but_no_interval():
    means = estimate_means(summarise_groups([5.0], [1.0, 2.0, 3.0]))
    results = means.to_inferences()[0], subtract_groups(means).to_inferences()[0]
    assert [(entry.value, entry.interval) for entry in results] == [(5, None), (3, None)]


def test_two_equal_rows_have_wide_interval():
    _, low, high = get_first_interval(estimate_means(summarise_groups([5.0, 5.0], np.arange(10.0))))
    assert high - low > 5


def test_percent_gap_rejects_reference_mean_near_zero():
    means = estimate_means(summarise_groups([1.0, 2.0], [-1.0, 0.0, 1.1]))
    assert (
        "not clearly above 0"
        in compute_percent_gap(means[[0]], means[[1]]).to_inferences()[0].reason
    )


def test_single_cluster_proportion_has_wide_interval():
    _, low, high = get_first_interval(
        estimate_proportions(
            summarise_groups(np.arange(10_000) % 2, clusters=np.zeros(10_000, int))
        )
    )
    assert high - low > 0.9


@pytest.mark.parametrize(
    ("clusters", "rate", "max_width_ratio"), [(4, 0.4, 1.7), (8, 0.1, 1.5), (25, 0.03, 1.4)]
)
def test_coverage_of_proportion_with_few_clusters(clusters, rate, max_width_ratio):
    rng, codes, results = np.random.default_rng(clusters), np.repeat(np.arange(clusters), 30), []
    for _ in range(300):
        cluster_rates = rng.beta(6 * rate, 6 * (1 - rate), clusters)
        results.append(
            get_first_interval(
                estimate_proportions(
                    summarise_groups(rng.random(len(codes)) < cluster_rates[codes], clusters=codes)
                )
            )
        )
    assert_nominal_coverage(results, rate, max_width_ratio, 0.94)


@pytest.mark.parametrize(("clusters", "max_width_ratio"), [(2, 20), (3, 5), (6, 2)])
def test_coverage_of_gap_with_few_shared_clusters(clusters, max_width_ratio):
    rng, codes, gaps = np.random.default_rng(clusters), np.arange(200 * clusters) % clusters, []
    for _ in range(250):
        is_selected = rng.random(len(codes)) < rng.beta(2, 2, clusters)[codes]
        gaps.append(
            subtract_groups(
                estimate_proportions(summarise_groups(*np.split(is_selected, 2), clusters=codes))
            )
        )
    assert_nominal_coverage(list(map(get_first_interval, gaps)), 0, max_width_ratio)
    assert_nominal_coverage([get_first_interval(gap, 0.995) for gap in gaps], 0, np.inf, 0.995)


def test_coverage_of_rare_proportion_with_unequal_weights():
    rng = np.random.default_rng(0)
    draws = (
        summarise_groups(rng.random(100) < 0.05, weights=rng.lognormal(size=100))
        for _ in range(500)
    )
    assert_nominal_coverage(
        [get_first_interval(estimate_proportions(entry)) for entry in draws], 0.05, 1.4
    )
