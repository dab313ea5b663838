import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import evenhand as eh
from evenhand._analyses.adjusted import comparisons, diagnostics, partitioning
from evenhand._analyses.findings import PartialResult
from evenhand._io import limits
from evenhand.simulate import SETTINGS
from tests.analyses.lookup import assert_same_rows, get_row
from tests.estimators.calibration import assert_calibrated, assert_coverage

LENDING = SETTINGS["lending"]
LEVEL = 0.995


def run_audit(table, **options):
    return eh.audit(table, **{"outcome": "outcome", "sensitive": "group", "jobs": 1} | options)


@pytest.fixture
def skip_diagnostics(monkeypatch):
    """Save the time of the threshold curves and proxy checks, which change no row."""
    monkeypatch.setattr(diagnostics, "run_diagnostics", lambda *_: PartialResult())


def pair_with_truth(result, setting):
    rows = {(row.metric, (row.group or row.attribute)[0]): row for row in result.rows}
    return [(rows[key], truth) for key, truth in setting.truth.items()]


def assert_near_truth(result, setting):
    """About a hundred estimates are checked, so the intervals are at 99.5%."""
    assert result.run["level"] == LEVEL
    for row, truth in pair_with_truth(result, setting):
        assert row.low <= truth <= row.high, row
        if row.metric in ("prob_parity", "unexplained_gap", "adjusted_gap"):
            assert row.high - row.low < 1.15 * 2 * 2.81 * row.se, row


@pytest.mark.parametrize(
    "name",
    [
        *("paper_1", "paper_2", "paper_3", "lending", "proxy"),
        *("five_groups", "pay", "weighted", "clustered"),
    ],
)
@pytest.mark.usefixtures("skip_diagnostics")
def test_intervals_contain_true_values(name):
    setting = SETTINGS[name]
    result = run_audit(setting.draw(8_000, seed=1), **setting.options, level=LEVEL, discover=False)
    assert_near_truth(result, setting)
    bounded_rows = [row for row in result.rows if row.metric != "adjusted_odds_ratio"]
    assert setting.noise or max(row.high - row.low for row in bounded_rows) < 0.45


@pytest.mark.parametrize("name", ["proxy", "categorical", "paper_2"])
@pytest.mark.usefixtures("skip_diagnostics")
def test_intervals_are_calibrated_over_repeated_samples(name):
    setting, samples = SETTINGS[name], []
    for seed in range(16):
        result = run_audit(setting.draw(1_000, seed), **setting.options, seed=seed, discover=False)
        samples.append(pair_with_truth(result, setting))
    for pairs in zip(*samples, strict=True):
        rows, [truth, *_] = zip(*pairs, strict=True)
        # The interval of `cmi` is cut off at 0, so its width does not give a z score.
        (assert_coverage if rows[0].metric == "cmi" else assert_calibrated)(rows, truth, 0.003)


def test_cmi_test_detects_effect_with_zero_mean():
    result = run_audit(SETTINGS["paper_2"].draw(5_000), metrics=["cmi", "adjusted_gap"])
    adjusted, information = result.rows
    assert abs(adjusted.estimate) < 3 * adjusted.se
    assert information.p_value < 1e-6


def test_custom_threshold_matches_its_true_value():
    setting = replace(LENDING, threshold=0.8)
    assert abs(setting.truth["parity", "1"] - LENDING.truth["parity", "1"]) > 0.03
    assert_near_truth(run_audit(setting.draw(20_000), **setting.options, level=LEVEL), setting)


def test_prob_parity_and_unexplained_gap_sum_to_raw_gap():
    result = run_audit(LENDING.draw(1_000))
    raw, prob_parity, unexplained = (
        get_row(result, metric, "0").estimate
        for metric in ("raw_gap", "prob_parity", "unexplained_gap")
    )
    assert prob_parity + unexplained == pytest.approx(raw)


def test_adjusted_gap_matches_ols_on_linear_data():
    rng = np.random.default_rng(0)
    cell, tenure = rng.integers(4, size=4_000), rng.normal(size=4_000)
    group = rng.random(4_000) < 0.25 + 0.15 * cell
    pay = 100 + 8 * cell + 3 * tenure - 2 * group + rng.normal(size=4_000) * 5
    table = pl.DataFrame(
        {"cell": cell.astype(str), "tenure": tenure, "group": 1 * group, "pay": pay}
    )
    expected = smf.ols("pay ~ group + C(cell) + tenure", table.to_pandas()).fit(cov_type="HC1")
    row = get_row(run_audit(table, outcome="pay", reference=0), "adjusted_gap", "1")
    # The step terms may cost 8% of the information.
    assert row.estimate == pytest.approx(expected.params["group"], abs=2 * 0.08**0.5 * row.se)
    assert 0.97 < row.se / expected.bse["group"] < 1.06


def test_results_depend_on_seed_and_not_on_jobs():
    table = SETTINGS["five_groups"].draw(3_000)
    assert run_audit(table, jobs=2).rows == run_audit(table).rows != run_audit(table, seed=1).rows


def test_counts_match_expanded_table():
    table = SETTINGS["categorical"].draw(2_000)
    counted = table.group_by(table.columns, maintain_order=True).len("people")
    expanded = counted[np.repeat(np.arange(len(counted)), counted["people"])].drop("people")
    assert_same_rows(run_audit(counted, counts="people"), run_audit(expanded), tolerance=1e-6)


def test_counts_too_large_to_expand_match_truth():
    setting = SETTINGS["categorical"]
    table = setting.draw(1_000_000)
    counted = table.group_by(table.columns, maintain_order=True).len("people")
    result = run_audit(counted, **setting.options, counts="people", level=LEVEL)
    assert_near_truth(result, setting)
    assert get_row(result, "adjusted_gap", "1").se < 0.001


def test_outcome_class_matches_binary_audit_of_that_class():
    table = LENDING.draw(3_000).with_columns(
        outcome=pl.when(pl.col("outcome") == 1)
        .then(pl.lit("granted"))
        .when(pl.int_range(3_000) % 2 == 0)
        .then(pl.lit("refused"))
        .otherwise(pl.lit("deferred"))
    )
    by_class = get_row(
        run_audit(table, metrics="prob_parity"), "prob_parity", "0", outcome_class="granted"
    )
    binary = get_row(
        run_audit(table, positive="granted", metrics="prob_parity"), "prob_parity", "0"
    )
    assert by_class.estimate == pytest.approx(binary.estimate, abs=0.3 * binary.se)


def test_split_scores_only_held_out_rows():
    table = LENDING.draw(10_000)
    split_result, full_result = (
        run_audit(table, **LENDING.options, split=split, level=LEVEL) for split in (0.5, None)
    )
    assert_near_truth(split_result, LENDING)
    errors = [get_row(result, "prob_parity", "1").se for result in (split_result, full_result)]
    assert errors[0] / errors[1] == pytest.approx(2**0.5, rel=0.1)


def test_long_table_trains_on_sample_and_scores_every_row(monkeypatch, tmp_path):
    monkeypatch.setattr(partitioning, "TRAINING_ROWS", 2_000)
    monkeypatch.setattr(limits, "PARTITION_ROWS", 8_000)
    LENDING.draw(40_000).write_parquet(tmp_path / "large.parquet", row_group_size=4_000)
    result = run_audit(tmp_path / "large.parquet", **LENDING.options, level=LEVEL)
    assert_near_truth(result, LENDING)
    metrics = ["prob_parity", "adjusted_gap"]
    sample = run_audit(LENDING.draw(8_000), **LENDING.options, metrics=metrics, discover=False)
    for metric in metrics:
        assert get_row(result, metric, "1").se < get_row(sample, metric, "1").se / 2
    assert any(re.search("trained on a sample of (7,99|8,00)", note) for note in result.notes)


def test_adjusted_gap_is_unestimable_without_overlap():
    table = LENDING.draw(1_000).with_columns(badge="b" + pl.col("group"))
    result = run_audit(table)
    row = get_row(result, "adjusted_gap", "0")
    assert row.estimate is None
    assert "no like people to compare" in row.note
    assert any("'badge' gives away the group" in note for note in result.notes)
    assert result.details["overlap"][0]["share"] == 0


def test_target_leakage_raises_input_error():
    with pytest.raises(eh.InputError, match="'paid_out' nearly gives the outcome 'outcome'"):
        run_audit(LENDING.draw(1_000).with_columns(paid_out=pl.col("outcome") * 250))


def test_small_group_is_reported_without_estimate():
    table = LENDING.draw(600).with_columns(
        group=pl.when(pl.int_range(600) < 3).then(pl.lit("few")).otherwise("group")
    )
    result = run_audit(table)
    assert get_row(result, "rate", "few").n == 3
    assert "the group has 3" in get_row(result, "prob_parity", "few").note
    assert get_row(result, "prob_parity", "0").estimate < -0.2


def test_only_largest_groups_are_fitted(monkeypatch):
    monkeypatch.setattr(comparisons, "_MAX_GROUPS", 3)
    setting = SETTINGS["five_groups"]
    result = run_audit(setting.draw(10_000), metrics="adjusted_gap")
    assert "not among the 3 largest" in get_row(result, "adjusted_gap", "4").note
    row = get_row(result, "adjusted_gap", "1")
    assert abs(row.estimate - setting.truth["adjusted_gap", "1"]) < 3 * row.se


def test_too_many_features_or_fits_raise_input_error():
    rng = np.random.default_rng(0)
    wide = LENDING.draw(30).hstack(pl.DataFrame(rng.normal(size=(30, 1_000))))
    with pytest.raises(eh.InputError, match="up to 1,000 features, and there are 1,004"):
        run_audit(wide)
    labels = (np.char.add("v", rng.integers(40, size=2_000).astype(str)) for _ in range(2))
    with pytest.raises(eh.InputError, match="outcome class, and there are 1,600"):
        run_audit(LENDING.draw(2_000).with_columns(group=next(labels), outcome=next(labels)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1.5}, "between 0 and 1"),
        ({"folds": 1}, "give split instead"),
        ({"split": 60}, "share of rows to train on"),
        ({"cmi_method": "magic"}, "Choose from: odds_ratio"),
        ({"jobs": 0}, "Give a number of cores"),
        ({"jobs": "2"}, "Give a number of cores"),
        ({"outcome": None}, "nothing to audit"),
        ({"cluster": "outcome2"}, "2 clusters, too few for 5 folds"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(eh.InputError, match=message):
        run_audit(LENDING.draw(200).with_columns(outcome2=pl.int_range(200) % 2), **options)


@pytest.mark.parametrize(
    ("file", "options", "ranges"),
    [
        (
            "adult.csv",
            {"outcome": "income", "positive": ">50K", "sensitive": "sex", "reference": "Female"},
            [(0.155, 0.19), (0.178, 0.19), (0, 0.13), (0.03, 0.08), (0.018, 0.031), (3e-4, 2e-3)],
        ),
        (
            "law_school.csv",
            {"outcome": "pass_bar", "sensitive": "race", "reference": "Non-White"},
            [(0.14, 0.21), (0.18, 0.2), (0.055, 0.11), (0.115, 0.145), (0, 0.03), (0, 0.001)],
        ),
    ],
)
@pytest.mark.usefixtures("skip_diagnostics")
def test_real_tables_lie_in_expected_ranges(real_data, file, options, ranges):
    rows = {row.metric: row for row in run_audit(real_data / file, **options, discover=False).rows}
    metrics = ("parity", "prob_parity", "opportunity", "prob_opportunity", "adjusted_gap", "cmi")
    for metric, (low, high) in zip(metrics, ranges, strict=True):
        assert low <= rows[metric].estimate <= high, metric
    assert file != "adult.csv" or rows["cmi"].p_value < 0.001


def test_berkeley_gap_reverses_within_departments(real_data):
    options = {"outcome": "Admit", "positive": "Admitted", "sensitive": "Gender", "counts": "Freq"}
    result = run_audit(real_data / "berkeley.csv", **options)
    assert get_row(result, "prob_parity", "Female").estimate == pytest.approx(-0.1557, abs=0.005)
    adjusted = get_row(result, "adjusted_gap", "Female")
    assert (adjusted.estimate, adjusted.se) == pytest.approx((0.0184, 0.0147), abs=0.002)
