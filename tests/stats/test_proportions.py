import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from statsmodels.stats.proportion import proportion_confint

from evenhand._stats.contingency import ContingencyTables
from evenhand._stats.estimate import Estimate
from evenhand._stats.intervals import ScoreInterval

RATES = np.linspace(0.02, 0.98, 49)
samples = st.integers(1, 200).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))


def compute_fisher_p_value(*counts):
    return ContingencyTables(*np.array(counts, float)[:, None]).compute_fisher_p_values()[0]


def build_proportion(successes, trials):
    values = np.atleast_1d(successes / trials)
    return ScoreInterval(
        Estimate(values, np.zeros((len(values), 1))), trials=np.full(len(values), trials)
    )


@pytest.mark.parametrize(("successes", "trials"), [(0, 12), (12, 12), (96, 339), (400, 1000)])
def test_proportion_matches_wilson_interval(successes, trials):
    wilson = proportion_confint(successes, trials, method="wilson")
    assert build_proportion(successes, trials).compute_bounds(0.95)[:, 0] == pytest.approx(wilson)


@given(samples, st.sampled_from([0.8, 0.95, 0.999]))
def test_proportion_contains_wilson_interval(sample, level):
    low, high = build_proportion(*sample).compute_bounds(level)
    wilson = proportion_confint(*sample, 1 - level, method="wilson")
    assert 0 <= low <= wilson[0] + 1e-12
    assert wilson[1] - 1e-12 <= high <= 1


@pytest.mark.parametrize("trials", [5, 12, 20, 50])
def test_exact_coverage_of_proportion(trials):
    successes = np.arange(trials + 1)
    lows, highs = build_proportion(successes, trials).compute_bounds(0.95)
    coverage = [stats.binom.pmf(successes, trials, p) @ ((lows <= p) & (p <= highs)) for p in RATES]
    assert min(coverage) > 0.91
    assert 0.95 <= np.mean(coverage) <= 0.98


@pytest.mark.parametrize(("trials", "other_trials"), [(20, 20), (5, 60)])
@pytest.mark.parametrize(("level", "min_coverage"), [(0.95, 0.92), (0.995, 0.989)])
def test_exact_coverage_of_difference(trials, other_trials, level, min_coverage):
    successes, other_successes = np.arange(trials + 1), np.arange(other_trials + 1)
    a, b = np.meshgrid(successes, other_successes, indexing="ij")
    gaps = build_proportion(a.ravel(), trials) - build_proportion(b.ravel(), other_trials)
    bounds = gaps.compute_bounds(level).T.reshape(*a.shape, 2)
    coverage = [
        stats.binom.pmf(successes, trials, p)
        @ ((bounds[..., 0] <= p - q) & (p - q <= bounds[..., 1]))
        @ stats.binom.pmf(other_successes, other_trials, q)
        for p in RATES[::4]
        for q in RATES[::4]
    ]
    assert min(coverage) > min_coverage
    assert level - 0.002 < np.mean(coverage) < 1 - (1 - level) / 2.5


@pytest.mark.parametrize("counts", [(56, 70, 48, 80), (96, 339, 189, 2041), (30, 60, 10, 40)])
def test_difference_approximates_score_interval(counts):
    successes, trials = np.reshape(counts, (2, 2)).T
    observed = -np.diff(successes / trials)[0]

    def compute_excess(gap):
        """Return the score statistic of a true `gap`, less its critical value."""
        fit = optimize.minimize_scalar(
            lambda p: -stats.binom.logpmf(successes, trials, [p + gap, p]).sum(),
            bounds=(max(-gap, 0), min(1 - gap, 1)),
        )
        rates = np.array([fit.x + gap, fit.x])
        return abs(observed - gap) / np.sqrt((rates * (1 - rates) / trials).sum()) - 1.96

    score = [optimize.brentq(compute_excess, observed, observed + side) for side in (-0.3, 0.3)]
    gap = build_proportion(*counts[:2]) - build_proportion(*counts[2:])
    assert gap.compute_bounds(0.95)[:, 0] == pytest.approx(score, abs=0.003)


@given(samples, samples, st.sampled_from([0.8, 0.95, 0.999]))
def test_difference_p_value_agrees_with_interval(first, second, level):
    [gap] = (build_proportion(*first) - build_proportion(*second)).to_inferences()
    low, high = gap.interval(level)
    assert -1 <= low <= gap.value <= high <= 1
    assert (gap.p_value < 1 - level) == (not low <= 0 <= high)
    [mirrored] = (build_proportion(*second) - build_proportion(*first)).to_inferences()
    assert mirrored.interval(level) == pytest.approx((-high, -low))


@given(samples, samples)
def test_fisher_p_value_matches_scipy(first, second):
    table = [[successes, trials - successes] for successes, trials in (first, second)]
    assert compute_fisher_p_value(*first, *second) == pytest.approx(
        stats.fisher_exact(table).pvalue
    )


def test_fisher_p_value_with_hundred_million_trials():
    trials, successes, difference = 50_000_000, 10_000_000, 8_000
    normal = 2 * stats.norm.sf(difference / np.sqrt(2 * trials * 0.2 * 0.8))
    assert compute_fisher_p_value(
        successes, trials, successes + difference, trials
    ) == pytest.approx(normal, rel=0.01)
    assert compute_fisher_p_value(successes, trials, 2 * successes, trials) == 0
