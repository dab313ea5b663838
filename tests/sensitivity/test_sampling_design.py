"""Weights and clusters."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest

import evenhand as eh
from evenhand.simulate.sensitivity import CASES

OBSERVED_METRICS = ["sobol", "cvm", "hsic"]


def estimate_rows(table, **arguments):
    rows = eh.sensitivity(table, jobs=1, **arguments).rows
    return {row.metric: row for row in rows if row.attribute == rows[-1].attribute}


@pytest.mark.parametrize("with_model", [True, False])
def test_weights_correct_sampling_on_target(with_model):
    case = CASES["minority: both"]
    rows = estimate_rows(
        case.draw_weighted(10_000), weights="weight", **case.get_arguments(with_model)
    )
    for (metric, _), truth in case.truth.items():
        assert rows[metric].estimate == pytest.approx(truth, abs=3 * rows[metric].se), metric
        assert rows[metric].se < 0.1 * truth, metric
    assert rows["indirect_gap"].estimate == pytest.approx(1.5, abs=0.05)


def test_integer_weights_match_counts():
    table = CASES["intersectional"].draw(5_000).with_columns(w=np.arange(5_000) % 3 + 1)
    table = table.with_columns(target=pl.col("target") * pl.col("w") + pl.col("s1"))
    arguments = {"sensitive": ["s1", "s2"], "target": "target"}
    arguments["metrics"] = [*OBSERVED_METRICS, "sobol_intersection"]
    weighted, counted = (
        estimate_rows(table, **arguments, **{role: "w"}) for role in ("weights", "counts")
    )
    for metric, row in weighted.items():
        assert row.estimate == pytest.approx(counted[metric].estimate, abs=3e-4)
        assert row.se > 1.1 * counted[metric].se


def test_duplicates_within_cluster_leave_intervals_unchanged():
    case = CASES["minority: both"]
    table, arguments = case.draw(1_000), case.get_arguments(True)
    copied = pl.concat([table.with_row_index("family")] * 4)
    original, clustered = (
        estimate_rows(table, **arguments),
        estimate_rows(copied, cluster="family", **arguments),
    )
    for metric in (*OBSERVED_METRICS, "indirect_gap"):
        actual, expected = clustered[metric], original[metric]
        assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), rel=2e-3)
    assert clustered["sobol_total_ind"].se == pytest.approx(
        original["sobol_total_ind"].se, rel=0.25
    )


@pytest.mark.parametrize("role", ["cluster", "weights"])
def test_tests_have_nominal_size_under_sampling_design(role):
    case, column = CASES["no influence"], {"cluster": "person", "weights": "weight"}[role]
    draw = case.draw_clustered if role == "cluster" else case.draw_weighted
    arguments = case.get_arguments(False) | {
        role: column,
        "metrics": OBSERVED_METRICS,
        "duplicates": "keep",
    }
    runs = [estimate_rows(draw(600, seed), **arguments) for seed in range(60)]
    for metric in OBSERVED_METRICS:
        rejection_count = sum(rows[metric].p_value < 0.05 for rows in runs)
        assert binomtest(rejection_count, 60, 0.05, alternative="greater").pvalue > 0.01, metric
        # 150 independent rows, one for each cluster, would reach 0.17.
        assert np.mean([rows[metric].high for rows in runs]) < 0.15


def test_resampling_requires_ten_clusters():
    table = CASES["causal: both"].draw(400).with_columns(site=np.arange(400) % 4)
    rows = estimate_rows(table, sensitive="s", target="target", cluster="site")
    assert rows["sobol"].estimate > 0.5
    assert "at least 10 clusters" in rows["sobol_total"].note
