"""Every metric can be estimated within strata, and subtracted between strata and models."""

import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

from evenhand._analyses.adjusted.comparisons import ComparisonSet, build_covariates
from evenhand._analyses.adjusted.cross_fitting import fit_learners
from evenhand._analyses.adjusted.residualized import ResidualEstimator
from evenhand._analyses.audit import build_outcome_requests, list_available_metrics
from evenhand._analyses.breakdown import UNSTRATIFIED, Breakdown
from evenhand._analyses.group_sums import SumRequest, sum_groups
from evenhand._analyses.model_audit import build_model_requests, read_models
from evenhand._data.dataset import Dataset
from evenhand._data.questions import Requirements, read_declared
from evenhand._metrics import get_metric
from evenhand._metrics.by_group import ObservedRows
from evenhand._options import AuditOptions


def draw_table(n, seed=0):
    """Return `n` rows in which `year` and `site` are independent of the other columns."""
    random = np.random.default_rng(seed)
    group = random.random(n) < 0.4
    x = random.normal(size=n) - 0.6 * group
    return pl.DataFrame(
        {
            "year": random.integers(3, size=n) + 0.5,
            "x": x,
            "group": np.where(group, "b", "a"),
            "hired": 1 * (random.random(n) < expit(x - 0.5 * group)),
            "score": expit(x + random.normal(0, 0.5, n)),
            "site": random.integers(6, size=n),
        }
    )


def open_table(frame, **options):
    roles = {"outcome": "hired", "prediction": "score", "features": ["year", "x"]}
    options = AuditOptions(sensitive="group", reference="a", **roles | options)
    return read_declared(frame, options, Requirements(values=("outcome", "prediction"))), options


def get_years(rows):
    """Features are ordered by their contents, so find the years as the only positive column."""
    return rows.features[:, (rows.features > 0).all(axis=0).argmax()].astype(int)


@dataclass(frozen=True, kw_only=True)
class CodedBreakdown(Breakdown):
    """Takes strata from `get_codes` instead of a `by` column. A code of -1 masks a row."""

    get_codes: Callable
    code_count: int

    @property
    def stratum_count(self):
        return self.code_count

    def partition_by_stratum(self, rows):
        return (
            super().partition_by_stratum(rows).split_blocks(self.get_codes(rows), self.code_count)
        )


BY_YEAR = CodedBreakdown(get_codes=get_years, code_count=3)


def list_metrics(table, family, is_fitted):
    metrics = map(get_metric, list_available_metrics(table, None))
    return [m for m in metrics if m.family == family and bool(m.nuisances) == is_fitted]


def estimate_group_gaps(table, breakdown=UNSTRATIFIED):
    requests = build_outcome_requests(table, list_metrics(table, "data", False))
    requests += build_model_requests(read_models(table, None), list_metrics(table, "model", False))
    sums = sum_groups(table, requests, breakdown)
    return {
        name: values.estimate_gaps() for [group_sums] in sums for name, values in group_sums.items()
    }


def fit_nuisances(table, options):
    metrics = [
        metric for metric in list_metrics(table, "data", True) if metric.nuisances[0] == "outcome"
    ]
    return fit_learners(table, ComparisonSet.from_table(table), options, metrics)


def estimate_fitted_metrics(table, fit, breakdown=UNSTRATIFIED, by_unit=False):
    metrics = [
        metric for metric in list_metrics(table, "data", True) if "residuals" in metric.nuisances[0]
    ]
    targeting, key = (
        ResidualEstimator(fit.comparison_set, build_covariates(table), metrics),
        fit.comparison_set.list_estimable_keys()[0],
    )
    [fitted_rows] = targeting.fit_rows(fit.rows)
    row_mask = np.ones(table.row_count, dtype=bool)
    comparisons = [
        (fit.comparisons[key], fit.comparison_set.build_inputs(key, fit.targets, fit.nuisances))
    ] + [
        (targeting.build_comparison(key, nuisance), replace(contrast, counterparts=row_mask))
        for (contrast_key, nuisance), contrast in fitted_rows.contrasts.items()
        if contrast_key == key
    ]
    return {
        name: comparison.compute_values(sums, name)
        for comparison, inputs in comparisons
        for sums in [
            comparison.compute_sums(inputs, breakdown.partition_by_stratum(fit.rows), by_unit)
        ]
        for name in comparison.metrics
        if name != "adjusted_odds_ratio"
    }


def stack_estimates(values):
    return np.array([values.estimate.value, values.estimate.se, values.estimate.df])


def split_into_parts(monkeypatch, table, count):
    parts = np.array_split(np.arange(table.row_count), count)
    readers = [lambda rows=rows: table.load_rows().take(rows) for rows in parts]
    monkeypatch.setattr(Dataset, "row_loaders", readers)


@pytest.fixture(scope="module")
def fitted_table():
    table, options = open_table(draw_table(3_000))
    return table, fit_nuisances(table, options)


@pytest.mark.parametrize("design", [{}, {"cluster": "site"}, {"weights": "year"}])
def test_stratum_matches_filtered_table(design):
    frame = draw_table(900).with_columns(period="year")
    design |= {"features": ["period", "x"]}
    strata = estimate_group_gaps(open_table(frame, **design)[0], BY_YEAR)
    filtered = estimate_group_gaps(open_table(frame.filter(year=1.5), **design)[0])
    assert len(strata) >= 12
    for name, gaps in strata.items():
        assert stack_estimates(gaps[[1]]) == pytest.approx(
            stack_estimates(filtered[name]), rel=1e-6
        ), name


def test_stratified_gaps_in_parts_match_single_part(monkeypatch):
    table, _ = open_table(draw_table(900))
    overall = estimate_group_gaps(table, BY_YEAR)
    split_into_parts(monkeypatch, table, 7)
    for name, gaps in estimate_group_gaps(table, BY_YEAR).items():
        assert gaps.compute_bounds(0.95) == pytest.approx(
            overall[name].compute_bounds(0.95), abs=1e-7
        ), name


def test_change_within_shared_clusters_matches_paired_t_test():
    sites, years, groups = (axis.ravel() for axis in np.indices((6, 3, 2)))
    pay = np.random.default_rng(0).normal(size=36) + 5 * sites * groups
    columns = {"site": sites, "year": years + 0.5, "group": np.array(["a", "b"])[groups]}
    frame = pl.concat([pl.DataFrame(columns | {"hired": pay, "score": pay, "x": pay**2})] * 6)
    table, _ = open_table(
        frame, cluster="site", features="year", prediction=None, duplicates="keep"
    )
    [[sums]] = sum_groups(table, build_outcome_requests(table, [get_metric("rate")]), BY_YEAR)
    gaps = sums["rate"].estimate_gaps()
    change = (gaps[[2]] - gaps[[0]]).estimate[0]
    by_site = np.diff(pay.reshape(6, 3, 2))[..., 0]
    paired = stats.ttest_rel(by_site[:, 2], by_site[:, 0])
    assert (change.value / change.se, change.df) == pytest.approx((paired.statistic, 5))


def test_six_clusters_give_fitted_gap_five_degrees_of_freedom():
    table, options = open_table(draw_table(3_000), cluster="site")
    for name, values in estimate_fitted_metrics(table, fit_nuisances(table, options)).items():
        assert stats.t.ppf(0.975, values.estimate.df) == pytest.approx(2.57, abs=0.02), name


def test_model_difference_se_matches_simulated_sd():
    def read_two_models(rows):
        score, outcome = rows.values["prediction"], rows.values["outcome"] == 1
        noisy = (score + np.sin(1e4 * score) / 10).clip(0, 1)
        return [ObservedRows(outcome, values >= 0.5, values) for values in (score, noisy)]

    metrics, estimates = [get_metric(name) for name in ("tpr", "calibration", "auc")], []
    for seed in range(100):
        [[sums]] = sum_groups(
            open_table(draw_table(400, seed))[0], [SumRequest(metrics, read_two_models)]
        )
        pairs = [
            [values.metric.compute_values(values.sums, model) for model in (0, 1)]
            for values in sums.values()
        ]
        changes = [(new[[1]] - new[[0]]) - (old[[1]] - old[[0]]) for old, new in pairs]
        estimates.append([stack_estimates(change)[:2, 0] for change in changes])
    values, errors = np.transpose(estimates)
    assert errors.mean(axis=1) == pytest.approx(values.std(axis=1), rel=0.2)


def test_fitted_strata_average_to_overall_estimate_without_changes(fitted_table):
    overall, strata = (
        estimate_fitted_metrics(*fitted_table),
        estimate_fitted_metrics(*fitted_table, BY_YEAR),
    )
    assert len(strata) == 7
    for name, values in strata.items():
        expected = overall[name].estimate[0]
        assert values.estimate.value.mean() == pytest.approx(expected.value, abs=expected.se / 5)
        assert values.estimate.se.mean() == pytest.approx(expected.se * 3**0.5, rel=0.1), name
        assert (values[[1, 2]] - values[[0, 0]]).compute_p_values().min() > 0.005, name


def test_estimates_by_unit_match_summed_estimates(fitted_table):
    table, fit = fitted_table
    summed = estimate_fitted_metrics(table, fit)
    for name, gaps in estimate_fitted_metrics(table, fit, by_unit=True).items():
        assert gaps.estimate.influence.shape == (1, 3_000)
        assert stack_estimates(gaps) == pytest.approx(stack_estimates(summed[name])), name


def test_masked_row_has_zero_influence(fitted_table):
    masked = CodedBreakdown(
        get_codes=lambda rows: np.where(get_years(rows) == 1, 0, -1), code_count=1
    )
    gap = estimate_fitted_metrics(*fitted_table, masked, by_unit=True)["adjusted_gap"].estimate[0]
    assert gap.value == pytest.approx(
        estimate_fitted_metrics(*fitted_table, BY_YEAR)["adjusted_gap"].estimate[1].value
    )
    assert ((gap.influence != 0) == (get_years(fitted_table[1].rows) == 1)).all()


def test_memory_does_not_grow_with_rows_times_strata():
    table, _ = open_table(draw_table(100_000))
    breakdown = CodedBreakdown(
        get_codes=lambda rows: np.arange(rows.sample.row_count) % 10_000, code_count=10_000
    )
    requests = build_outcome_requests(table, [get_metric("rate")])
    sum_groups(table, requests, breakdown)[0][0]["rate"].estimate_gaps()
    tracemalloc.start()
    [[sums]] = sum_groups(table, requests, breakdown)
    low, _ = sums["rate"].estimate_gaps().compute_bounds(0.95)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(low) == 10_000
    assert peak < 30e6
