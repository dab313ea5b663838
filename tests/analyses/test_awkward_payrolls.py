"""The adjusted gap on edge-case tables whose true gap is -2."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from evenhand import simulate
from evenhand._linear.covariates import Covariates
from evenhand._linear.projection import Projection
from evenhand._linear.selection import build_block


def draw_payroll(rng, signal, features, noise=2.0, gap=-2.0):
    is_woman = rng.random(len(signal)) < expit(signal)
    pay = 50 + 5 * signal + gap * is_woman + noise * rng.normal(size=len(signal))
    return pl.DataFrame({"sex": np.where(is_woman, "F", "M"), "pay": pay, **features})


def compute_gap(table, metric="adjusted_gap", **options):
    roles = {"outcome": "pay", "sensitive": "sex", "reference": "M"}
    result = eh.audit(table, metrics=[metric], discover=False, jobs=1, **roles, **options)
    return next(row for row in result.rows if row.metric == metric)


def assert_near_truth(row, max_width):
    assert abs(row.estimate + 2) < 3 * row.se
    assert row.high - row.low < max_width


@pytest.mark.parametrize(("row_count", "level_count"), [(1_000, 5), (5_000, 5), (3_000, 8)])
def test_three_way_category_interaction_is_adjusted_for(row_count, level_count):
    rng = np.random.default_rng(1)
    codes = rng.integers(level_count, size=(3, row_count))
    signal = rng.normal(size=(level_count,) * 3)[tuple(codes)]
    features = dict(zip("abc", np.array(list("stuvwxyz"))[codes], strict=True))
    assert_near_truth(compute_gap(draw_payroll(rng, signal, features)), 0.8)


def test_integer_code_with_rare_values_is_read_as_category():
    rng = np.random.default_rng(0)
    codes = rng.integers(1_000, size=1_000)
    table = draw_payroll(rng, rng.normal(size=1_000)[codes], {"k": codes})
    row = compute_gap(table)
    assert_near_truth(row, 1.5)
    assert row.estimate == pytest.approx(compute_gap(table, categorical=["k"]).estimate)


def draw_wide_payroll(feature_count):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(feature_count, 100))
    features = {f"x{index}": column for index, column in enumerate(numbers)}
    return draw_payroll(rng, numbers.sum(axis=0) / np.sqrt(feature_count), features, noise=1.0)


def test_many_numeric_features_are_all_adjusted_for():
    assert_near_truth(compute_gap(draw_wide_payroll(50)), 2.5)


def test_more_features_than_rows_leave_no_overlap():
    row = compute_gap(draw_wide_payroll(120))
    assert row.estimate is None
    assert "no like people" in row.note


@pytest.mark.parametrize("metric", ["regression_gap", "regression_gap_percent", "adjusted_gap"])
def test_noiseless_outcome_gives_no_significant_gap(metric):
    rng = np.random.default_rng(0)
    titles = rng.integers(20, size=600)
    table = draw_payroll(rng, titles / 7 - 1.3, {"title": titles}, noise=0.0, gap=0.0)
    row = compute_gap(table, metric)
    assert row.low <= 0 <= row.high
    assert row.p_value > 0.05


def test_cluster_column_can_be_a_feature():
    rng = np.random.default_rng(0)
    stores = rng.integers(40, size=1_000)
    table = draw_payroll(rng, rng.normal(size=40)[stores], {"store": stores, "site": stores})
    row = compute_gap(table, cluster="store", features=["store"])
    assert_near_truth(row, 0.8)
    assert row.se == pytest.approx(compute_gap(table, cluster="site", features=["store"]).se)
    assert compute_gap(table.drop("site"), cluster="store") == row


def test_level_slopes_handle_duplicate_category():
    rng = np.random.default_rng(0)
    titles, first = rng.integers(30, size=3_000), rng.normal(size=3_000)
    second = first + 0.3 * rng.normal(size=3_000)
    slopes = rng.normal(size=(2, 30))[:, titles]
    features = {"title": titles, "job": titles, "first": first, "second": second}
    signal = (slopes[0] * first + 3 * slopes[1] * (second - first)) / 2
    assert_near_truth(compute_gap(draw_payroll(rng, signal, features)), 0.6)


def test_projection_stays_idempotent_with_nearly_collinear_level_slopes():
    rng = np.random.default_rng(0)
    titles = np.repeat(np.arange(200), 4)
    first = np.tile([0.0, 1.0, 2.0, 4.0], 200)
    second = first + 2e-6 * rng.normal(size=800)
    values = np.column_stack([titles, first, second])
    covariates = Covariates(values, list("tab"), [True, False, False], [False] * 3)
    projection = covariates.build_projection([0], [], np.ones(800))
    for number in (1, 2):
        projection = projection.absorb_block(build_block(covariates, (0, number), projection))
    residual = projection.residualize(rng.normal(size=800))
    assert np.abs(projection.residualize(residual) - residual).max() < 1e-6


def test_term_that_corrupts_projection_is_reverted(monkeypatch):
    absorb_block, corrupted = Projection.absorb_block, []

    def absorb_and_corrupt(projection, block):
        corrupted.append(absorbed := absorb_block(projection, block))
        return replace(absorbed, whitener=30 * absorbed.whitener)

    monkeypatch.setattr(Projection, "absorb_block", absorb_and_corrupt)
    rng = np.random.default_rng(0)
    titles, tenure = rng.integers(30, size=2_000), rng.normal(size=2_000)
    table = draw_payroll(rng, tenure, {"title": titles, "tenure": tenure})
    row = compute_gap(table.with_columns(pl.col("pay") + rng.normal(size=30)[titles] * tenure))
    assert corrupted
    assert_near_truth(row, 0.8)


def test_crossed_small_levels_do_not_shrink_unexplained_gap():
    setting = simulate.payroll(2_000, stores=50, percent=-20, shape="curved")
    audits = (
        eh.audit(setting.draw(3_000, seed), **setting.options, metrics="unexplained_gap")
        for seed in range(3)
    )
    mean = np.mean([result.rows[0].estimate for result in audits])
    assert mean == pytest.approx(setting.truth["unexplained_gap", "B"], rel=0.06)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_separated_groups_add_caveat_to_forced_zero(is_mixed):
    rng = np.random.default_rng(0)
    job, is_woman = rng.integers(6, size=2_000), rng.random(2_000) < 0.5
    columns = {
        "sex": np.where(is_woman if is_mixed else job < 3, "F", "M"),
        "job": np.array(list("abcdef"))[job],
        "promoted": rng.random(2_000) < 0.2 + 0.06 * job,
    }
    roles = {"outcome": "promoted", "sensitive": "sex", "metrics": ["unexplained_gap", "cmi"]}
    rows = eh.audit(pl.DataFrame(columns), **roles).rows
    assert ["toward zero" in (row.note or "") for row in rows] == [not is_mixed] * 2


def test_report_shows_one_coefficient_table_for_all_groups(tmp_path):
    setting = simulate.payroll(20, groups=4)
    eh.audit(setting.draw(1_000), **setting.options).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("R² is") == 1
    assert "each group against" in page
