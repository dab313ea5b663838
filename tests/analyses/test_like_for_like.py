"""The adjusted gap on payrolls and hiring tables with many rare levels."""

import numpy as np
import polars as pl
import pyfixest
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from statsmodels.stats.contingency_tables import StratifiedTable

import evenhand as eh
from evenhand._analyses.adjusted import partitioning
from evenhand._io import limits
from tests.estimators.calibration import assert_calibrated


def draw_payroll(row_count, title_count, seed=0, percent=0.0, curve=0.0):
    """Women hold the worse paid titles, and within a title get `percent` more."""
    rng = np.random.default_rng(seed)
    title, title_effect = rng.integers(title_count, size=row_count), rng.normal(size=title_count)
    tenure, site = rng.uniform(0, 20, row_count).round(1), rng.integers(4, size=row_count)
    curvature = curve * ((tenure - 10) / 6) ** 2
    is_woman = rng.random(row_count) < expit(-1.2 * title_effect[title] - curvature + curve)
    logs = 11 + 0.3 * title_effect[title] + 0.01 * tenure + 0.03 * site + 0.1 * curvature
    pay = np.exp(logs + rng.normal(0, 0.06, row_count)) * (1 + is_woman * percent / 100)
    return pl.DataFrame(
        {
            "sex": np.where(is_woman, "F", "M"),
            "title": [f"job {code}" for code in title],
            "tenure": tenure,
            "site": np.array(list("nesw"))[site],
            "pay": pay.round(),
        }
    )


def run_audit(table, **options):
    defaults = {"outcome": "pay", "sensitive": "sex", "reference": "M", "jobs": 1}
    return eh.audit(table, **defaults | options)


def compute_gaps(table, **options):
    return {row.metric: row for row in run_audit(table, **options).rows if row.group == ("F",)}


@pytest.mark.parametrize(("row_count", "title_count", "percent"), [(150, 30, 0), (1500, 300, -6)])
def test_adjusted_gap_is_calibrated_and_nearly_as_precise_as_regression(
    row_count, title_count, percent
):
    names = ["adjusted_gap_percent", "regression_gap_percent"]
    runs = [
        compute_gaps(draw_payroll(row_count, title_count, seed, percent), metrics=names)
        for seed in range(24)
    ]
    adjusted, regression = ([run[name] for run in runs] for name in names)
    assert_calibrated(adjusted, percent, alpha=0.01)
    widths = [np.mean([row.high - row.low for row in rows]) for rows in (adjusted, regression)]
    assert widths[0] < 1.2 * widths[1]


def test_nonlinear_feature_biases_only_regression_and_is_reported():
    result = run_audit(draw_payroll(3000, 100, curve=1.0))
    rows = {row.metric: row for row in result.rows}
    assert rows["regression_gap_percent"].high < -3
    assert rows["adjusted_gap_percent"].low < 0 < rows["adjusted_gap_percent"].high
    [entry] = result.details["regression"]
    assert entry["disagrees"]
    assert entry["differences"][0]["term"] == "tenure"
    adjusted, regression = (
        np.log1p(rows[f"{m}_gap_percent"].estimate / 100) for m in ("adjusted", "regression")
    )
    assert sum(term["shift"] for term in entry["differences"]) == pytest.approx(
        adjusted - regression
    )


@pytest.mark.parametrize("design", [{}, {"weights": "w"}, {"cluster": "team"}])
def test_regression_matches_statsmodels(design):
    rng = np.random.default_rng(0)
    table = draw_payroll(900, 60, percent=-4).with_columns(
        sex=pl.when(pl.int_range(900) % 7 == 0).then(pl.lit("X")).otherwise("sex"),
        w=rng.uniform(0.5, 3, 900),
        team=rng.integers(90, size=900),
    )
    metrics = ["regression_gap", "regression_gap_percent"]
    rows = compute_gaps(table, features=["title", "site", "tenure"], metrics=metrics, **design)
    frame, term = table.to_pandas(), "C(sex, Treatment('M'))"
    errors = {"cov_type": "HC1"}
    if "cluster" in design:
        errors = {"cov_type": "cluster", "cov_kwds": {"groups": frame["team"]}}
    amount, log = (
        smf.wls(
            f"{y} ~ {term} + title + site + tenure",
            frame,
            weights=frame["w"] if "weights" in design else 1,
        ).fit(**errors)
        for y in ("pay", "np.log(pay)")
    )
    assert rows["regression_gap"].estimate == pytest.approx(amount.params[f"{term}[T.F]"], rel=1e-9)
    assert rows["regression_gap"].se == pytest.approx(amount.bse[f"{term}[T.F]"], rel=0.01)
    percent = 100 * np.expm1(log.params[f"{term}[T.F]"])
    assert rows["regression_gap_percent"].estimate == pytest.approx(percent, abs=1e-8)


@pytest.mark.filterwarnings("ignore")
def test_regression_with_two_large_categories_matches_pyfixest():
    stores = np.random.default_rng(1).integers(1500, size=15_000)
    table = draw_payroll(15_000, 2000).with_columns(
        store=stores, woman=(pl.col("sex") == "F") * 1.0
    )
    formula, frame = "pay ~ woman + tenure | title + store + site", table.to_pandas()
    demeaner = pyfixest.MapDemeaner(fixef_tol=1e-10)
    expected = pyfixest.feols(formula, frame, demeaner=demeaner).coef()["woman"]
    actual = compute_gaps(table.drop("woman"), metrics="regression_gap")["regression_gap"]
    assert actual.estimate == pytest.approx(expected, rel=1e-8)


def test_integer_code_matches_text_category():
    table = draw_payroll(1500, 60)
    codes = np.random.default_rng(0).permutation(9000) + 1000
    coded = table.with_columns(title=pl.Series(codes[table["title"].str.slice(4).cast(int)]))
    assert compute_gaps(coded.rename({"title": "x7"})) == compute_gaps(table)


def test_overlap_counts_people_in_mixed_levels():
    table = draw_payroll(1500, 300)
    mixed = table.filter(pl.col("sex").n_unique().over("title") == 2)
    [overlap] = run_audit(table).details["overlap"]
    assert (overlap["people"], overlap["total"]) == (len(mixed), 1500)


def test_gaps_are_unestimable_without_overlap():
    separated = draw_payroll(900, 100).with_columns(title=pl.col("title") + pl.col("sex"))
    rows = compute_gaps(separated)
    for name in ("adjusted_gap", "adjusted_gap_percent", "explained_gap", "regression_gap"):
        assert rows[name].estimate is None
    assert "no like people" in rows["adjusted_gap"].note


@pytest.mark.parametrize(("name", "base"), [("log_pay", np.e), ("log10(pay)", 10)])
def test_log_outcome_percent_is_exponentiated(name, base):
    table = draw_payroll(3000, 20, percent=-6)
    logged = table.with_columns(pl.col("pay").log(base)).rename({"pay": name})
    rows, plain = compute_gaps(logged, outcome=name), compute_gaps(table)
    assert rows["adjusted_gap_percent"].estimate == pytest.approx(-6, abs=0.5)
    assert rows["regression_gap_percent"].estimate == pytest.approx(
        plain["regression_gap_percent"].estimate
    )
    assert rows["raw_gap_percent"].estimate == pytest.approx(
        100 * (base ** rows["raw_gap"].estimate - 1)
    )


def test_adjusted_percent_handles_zero_amounts():
    table = draw_payroll(6000, 20, percent=-20)
    rows = compute_gaps(table.with_columns(pay=pl.col("pay") * (pl.int_range(6000) % 50 > 0)))
    assert rows["adjusted_gap_percent"].estimate == pytest.approx(-20, abs=1.2)
    assert "0 or less" in rows["regression_gap_percent"].note


@pytest.mark.parametrize("other_count", [1, 40])
def test_outlier_in_other_group_barely_moves_gap(other_count):
    table = draw_payroll(800 + other_count, 10)
    table = table.with_columns(
        sex=pl.when(pl.int_range(len(table)) < other_count).then(pl.lit("X")).otherwise("sex")
    )
    before = compute_gaps(table)
    table[0, "pay"] = 5_000_000.0
    for name, row in compute_gaps(table).items():
        # The plain regression is one fit to all groups, as auditors run it.
        if other_count == 1 or not name.startswith("regression"):
            assert abs(row.estimate - before[name].estimate) <= 0.5 * before[name].se, name


def test_decomposition_sums_to_raw_gap_and_proxy_explains_nothing():
    rng = np.random.default_rng(0)
    east = rng.random(3000) < 0.5
    is_woman = rng.random(3000) < 0.15 + 0.7 * east
    pay = 50_000 - 5000 * is_woman + rng.normal(0, 3000, 3000)
    rows = compute_gaps(
        pl.DataFrame({"sex": np.where(is_woman, "F", "M"), "east": east, "pay": pay})
    )
    for form in ("", "_percent"):
        raw, explained, adjusted = (
            rows[f"{m}_gap{form}"] for m in ("raw", "explained", "adjusted")
        )
        assert explained.estimate + adjusted.estimate == pytest.approx(raw.estimate)
    assert -500 < rows["explained_gap"].low < 0 < rows["explained_gap"].high < 500
    assert rows["prob_parity"].estimate == pytest.approx(-5000 * 0.49, abs=300)


@pytest.mark.parametrize("kind", ["copies", "counts", "panel"])
def test_repeated_rows_do_not_leak_across_folds(kind):
    rng = np.random.default_rng(2)
    is_woman = rng.random(400) < 0.5
    people = pl.DataFrame(rng.normal(size=(400, 2)), schema=["test", "interview"]).with_columns(
        sex=np.where(is_woman, "F", "M"), hired=1 * (rng.random(400) < 0.7 - 0.4 * is_woman)
    )
    table, options = pl.concat([people] * 5), {"duplicates": "keep"}
    if kind == "counts":
        table, options = people.with_columns(n=5), {"counts": "n"}
    if kind == "panel":
        table = table.with_columns(
            employee_id=pl.int_range(2000) % 400, year=pl.int_range(2000) // 400
        )
    rows = compute_gaps(table, outcome="hired", **options)
    assert abs(rows["prob_parity"].estimate) < 0.03
    assert rows["prob_parity"].low <= 0 <= rows["prob_parity"].high
    assert abs(rows["parity"].estimate) < 0.15


def test_blocks_of_sorted_table_match_whole_table(monkeypatch, tmp_path):
    table = draw_payroll(12_000, 1500, percent=-3).sort("sex")
    whole = run_audit(table)
    monkeypatch.setattr(partitioning, "BLOCK_ROWS", 4000)
    monkeypatch.setattr(partitioning, "SMALL_LEVEL_FRACTION", 0.5)
    monkeypatch.setattr(limits, "PARTITION_ROWS", 3000)
    table.write_parquet(tmp_path / "long.parquet", row_group_size=3000)
    blocked = run_audit(tmp_path / "long.parquet")
    for actual, baseline in zip(blocked.rows, whole.rows, strict=True):
        exact = actual.metric.startswith(("regression", "ra"))
        assert actual.estimate == pytest.approx(
            baseline.estimate, abs=baseline.se * (1e-6 if exact else 1)
        )
        assert actual.se == pytest.approx(baseline.se, rel=0.1)
    people = [result.details["overlap"][0]["people"] for result in (blocked, whole)]
    assert people[0] == pytest.approx(people[1], rel=0.03)


def draw_requisitions(row_count, opening_count, odds_ratio, seed=0):
    rng = np.random.default_rng(seed)
    opening, opening_effect = (
        rng.integers(opening_count, size=row_count),
        rng.normal(size=opening_count),
    )
    is_woman = rng.random(row_count) < expit(-opening_effect[opening])
    hired = rng.random(row_count) < expit(
        1.2 * opening_effect[opening] + np.log(odds_ratio) * is_woman
    )
    return pl.DataFrame(
        {"sex": np.where(is_woman, "F", "M"), "req_id": opening, "hired": 1 * hired}
    )


def test_odds_ratio_matches_mantel_haenszel():
    table = draw_requisitions(6000, 1000, 0.6)
    cells = np.zeros((2, 2, 1000))
    np.add.at(cells, (1 * (table["sex"] == "M").to_numpy(), 1 - table["hired"], table["req_id"]), 1)
    expected = StratifiedTable(cells[:, :, cells.sum(axis=(0, 1)) > 1])
    rows = compute_gaps(table, outcome="hired")
    actual = rows["adjusted_odds_ratio"]
    assert np.log(actual.estimate) == pytest.approx(
        expected.logodds_pooled, abs=expected.logodds_pooled_se
    )
    assert actual.se / actual.estimate == pytest.approx(expected.logodds_pooled_se, rel=0.2)
    assert actual.low < 0.6 < actual.high
    assert rows["parity"].estimate is None
    assert "the levels of 'req_id' hold too few people" in rows["parity"].note


def test_odds_ratio_is_unestimable_with_nearly_empty_cell():
    rng = np.random.default_rng(0)
    columns = {
        "sex": rng.choice(["F", "M"], 150),
        "job": rng.choice(list("abcdefghijklmnopqrst"), 150),
    }
    table = pl.DataFrame(columns | {"x": rng.normal(size=150), "hired": rng.random(150) < 0.04})
    assert table.filter("hired")["sex"].n_unique() == 2
    row = compute_gaps(table, outcome="hired", metrics="adjusted_odds_ratio")["adjusted_odds_ratio"]
    assert row.estimate is None and "too few of one outcome" in row.note


def test_user_learner_is_used_only_if_predictive():
    from sklearn.dummy import DummyRegressor
    from sklearn.neighbors import KNeighborsRegressor

    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 4000)
    pay = 10 * np.sin(300 * x) + rng.normal(size=4000)
    table = pl.DataFrame({"sex": rng.choice(["F", "M"], 4000), "x": x, "pay": pay})
    default, poor, good = (
        compute_gaps(table, metrics="adjusted_gap", learner=learner)["adjusted_gap"]
        for learner in (None, DummyRegressor(), KNeighborsRegressor(3))
    )
    assert poor == default
    assert good.se < default.se / 2
    assert good.low < 0 < good.high


def test_county_payroll_gaps_match_known_values(real_data):
    options = {"outcome": "salary", "sensitive": "gender", "exclude": "overtime"}
    rows = compute_gaps(real_data / "county_payroll.csv", **options)
    assert np.log1p(rows["regression_gap_percent"].estimate / 100) == pytest.approx(
        -0.004, abs=5e-5
    )
    assert -1 < rows["adjusted_gap_percent"].low < 0 < rows["adjusted_gap_percent"].high < 1


@pytest.mark.parametrize("seed", range(3))
def test_outcome_dependent_weights_do_not_leak_outcome(seed):
    setting = eh.simulate.SETTINGS["categorical"]
    table = setting.draw(20_000, seed).with_columns(
        w=1.3 + 0.01 * pl.col("outcome") + 0.003 * pl.col("group").cast(int)
    )
    [row] = eh.audit(table, **setting.options, weights="w", metrics="adjusted_gap", jobs=1).rows
    assert abs(row.estimate) < 3 * row.se
    assert 0.005 < row.se < 0.007
