import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from evenhand._stats import sums as sums_module
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Ratio, Sums

ROW_COUNT = 90
designs = st.sets(st.sampled_from(["weights", "counts", "clusters"]))
seeds = st.integers(0, 10_000)


def draw_sample(seed, design=()):
    rng = np.random.default_rng(seed)
    columns = {
        "weights": rng.lognormal(size=ROW_COUNT),
        "counts": rng.integers(1, 5, ROW_COUNT).astype(float),
        "clusters": rng.integers(20, size=ROW_COUNT),
    }
    sample = Sample(ROW_COUNT, **{name: columns[name] for name in design})
    return sample, rng.integers(-1, 3, ROW_COUNT), rng.exponential(size=ROW_COUNT)


def sum_by_group(sample, codes, *ratio, by_unit=False):
    return Sums.from_ratios(
        {"": Ratio(*ratio)}, Partition.from_sample(sample).split_blocks(codes, 3), by_unit
    )


def approximate(estimate):
    return pytest.approx(np.array([estimate.value, estimate.se, estimate.df]), rel=1e-6)


@given(seeds, designs, st.booleans(), st.booleans())
def test_joint_sums_match_separate_ratios(seed, design, by_unit, sparse):
    sample, codes, values = draw_sample(seed, design)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums_module, "_MAX_DENSE_ENTRIES", 0 if sparse else 2**16)
        means = sum_by_group(sample, codes, values, by_unit=by_unit)[""].estimate
    first, second = (sample.estimate_ratio(values * (codes == g), codes == g) for g in (0, 1))
    assert approximate(means[0]) == approximate(first).expected
    assert approximate((means[[0]] - means[[1]])[0]) == approximate(first - second).expected


@given(seeds, designs)
def test_indicator_membership_matches_known_groups(seed, design):
    sample, codes, values = draw_sample(seed, design)
    partition = Partition.from_sample(sample).with_membership(
        1.0 * (codes == np.arange(3)[:, None])
    )
    soft = Sums.from_ratios({"": Ratio(values)}, partition)[""].estimate
    hard = sum_by_group(sample, codes, values)[""].estimate
    assert approximate(soft[0] - soft[2]) == approximate(hard[0] - hard[2]).expected


@given(seeds)
def test_counts_match_expanded_table(seed):
    sample, _, values = draw_sample(seed, ["weights", "counts"])
    counts = sample.counts.astype(int)
    expanded = Sample(counts.sum(), sample.weights.repeat(counts)).estimate_mean(
        values.repeat(counts)
    )
    assert approximate(sample.estimate_mean(values)) == approximate(expanded).expected


def test_clustered_covariance_matches_sandwich():
    sample, codes, values = draw_sample(1, ["weights", "clusters"])
    means = sum_by_group(sample, codes, values)[""].estimate
    fit = sm.WLS(values, np.eye(4)[codes], sample.weights).fit(
        cov_type="cluster", cov_kwds={"groups": sample.clusters, "use_correction": False}
    )
    uncorrected = means.influence / np.sqrt(1 + 1 / means.df)[:, None]
    assert means.value == pytest.approx(fit.params[:3])
    assert uncorrected @ uncorrected.T == pytest.approx(fit.cov_params()[:3, :3])


@given(seeds, st.sets(st.sampled_from(["weights", "counts"])), st.integers(1, ROW_COUNT - 1))
def test_parts_add_with_large_offset_and_terms_outside_denominator(seed, design, split_index):
    sample, codes, values = draw_sample(seed, design)

    def sum_rows(rows):
        selected = values[rows]
        terms = {"far": Ratio(selected + 1e6), "tiny": Ratio(1e-6 * selected, selected > 1)}
        terms["scored"] = Ratio(selected, selected - 0.2, np.sin(selected), np.sqrt(selected))
        return Sums.from_ratios(
            terms, Partition.from_sample(sample.take(rows)).split_blocks(codes[rows], 3)
        )

    full, joined = (
        sum_rows(slice(None)),
        sum_rows(slice(split_index)) + sum_rows(slice(split_index, None)),
    )
    for name in full:
        assert approximate(joined[name].estimate) == approximate(full[name].estimate).expected
    assert joined["far"].residual_moments == pytest.approx(full["far"].residual_moments, rel=1e-6)
    gaps = (sums["far"].estimate - 1e6 * sums["tiny"].estimate for sums in (full, joined))
    assert next(gaps).se == pytest.approx(next(gaps).se, rel=1e-6)


def test_explicit_score_gives_hc2_error_in_each_stratum():
    sample, codes, outcome = draw_sample(3)
    exposure = np.random.default_rng(4).normal(size=ROW_COUNT)
    squares = np.bincount(codes + 1, exposure**2)[codes + 1]
    factor = exposure / np.sqrt(1 - exposure**2 / squares)
    terms = exposure * outcome, exposure**2, factor * outcome, factor * exposure
    slopes = sum_by_group(sample, codes, *terms)[""].estimate
    for stratum in range(3):
        fit = sm.OLS(outcome[codes == stratum], exposure[codes == stratum]).fit(cov_type="HC2")
        slope = slopes[stratum]
        assert (slope.value, slope.se) == pytest.approx(
            (fit.params[0], fit.bse[0] * np.sqrt(1 + 1 / slope.df))
        )


def test_score_without_slope_is_not_centred():
    score = np.array([1.0, -2.0, 3.0])
    terms = {"": Ratio(np.arange(3.0), None, score)}
    estimate = Sums.from_ratios(terms, Partition.from_sample(Sample(3)), by_unit=True)[""].estimate[
        0
    ]
    assert estimate.value == 1
    assert estimate.influence == pytest.approx(score / 3 * np.sqrt(3 / 2))


def test_constant_has_zero_variance():
    sample, codes, _ = draw_sample(2, ["weights"])
    means = sum_by_group(sample, codes, np.full(ROW_COUNT, 0.1))[""].estimate
    assert (means.value == 0.1).all()
    assert not means.variance.any()


def test_combining_separate_sums_raises():
    first, second = (sum_by_group(*draw_sample(seed))[""].estimate for seed in (0, 1))
    with pytest.raises(ValueError, match="only if their terms were summed together"):
        first - second


@given(seeds)
def test_sorted_rows_give_same_totals_with_empty_blocks(seed):
    rng = np.random.default_rng(seed)
    codes, values = rng.choice(rng.integers(9, size=4), 2_000), rng.normal(size=2_000)
    order = np.argsort(codes)
    partition = Partition.from_sample(Sample(2_000)).split_blocks(codes, 9).take(order)
    for term in (values, values > 0):
        assert partition.sum_by_block(term[order]) == pytest.approx(np.bincount(codes, term, 9))
