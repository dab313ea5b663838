import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.analyses.lookup import assert_same_rows, build_count_table, get_row

RAW_METRICS = ["rate", "raw_gap"]


def test_multiclass_outcome_has_gap_per_class():
    table = {"g": [*"aaaabbbb"], "y": ["hire", "hire", "hold", "drop", "hire", *["drop"] * 3]}
    result = eh.audit(table, outcome="y", sensitive="g", metrics=RAW_METRICS)
    gaps = {row.outcome_class: row.estimate for row in result.rows if row.metric == "raw_gap"}
    assert gaps == {"hire": -0.25, "hold": -0.25, "drop": 0.5}
    single_class = eh.audit(table, outcome="y", positive="drop", sensitive="g", metrics=RAW_METRICS)
    assert get_row(single_class, "raw_gap", "b").estimate == 0.5


def test_cuts_bin_continuous_sensitive_column():
    table = {"age": np.arange(20, 70), "y": np.arange(20, 70) < 45}
    result = eh.audit(table, outcome="y", sensitive="age", cuts=40, metrics=RAW_METRICS)
    assert get_row(result, "rate", "40 and over").estimate == pytest.approx(5 / 30)
    assert get_row(result, "rate", "under 40").n == 20
    with pytest.raises(eh.InputError, match=r"continuous.*cuts.*sensitivity"):
        eh.audit(table, outcome="y", sensitive="age", metrics=RAW_METRICS)


def test_row_missing_one_sensitive_column_counts_in_the_other():
    table = {"g": [*"aabb"], "h": ["x", None, "x", "y"], "y": [1, 0, 0, 1]}
    result = eh.audit(table, outcome="y", sensitive=["g", "h"], metrics=RAW_METRICS)
    groups = [("a",), ("x",), ("a", "x")]
    assert [get_row(result, "rate", *group).estimate for group in groups] == [0.5, 0.5, 1]


def test_counts_match_expanded_pay_table():
    table = pl.DataFrame({"g": [*"aaabbb"], "y": [30, 40, 90, 20, 35, 50], "n": [9, 4, 1, 2, 7, 3]})
    options = {"outcome": "y", "sensitive": "g", "metrics": [*RAW_METRICS, "raw_gap_percent"]}
    expanded = eh.audit(table[np.repeat(np.arange(6), table["n"])], **options)
    assert_same_rows(eh.audit(table, counts="n", **options), expanded)


def test_simultaneous_intervals_use_sidak_level():
    table = build_count_table(a=(50, 100), b=(30, 90), c=(40, 80), d=(20, 70))
    options = {"outcome": "y", "sensitive": "g", "counts": "n", "metrics": "raw_gap"}
    joint = get_row(eh.audit(table, **options), "raw_gap", "b")
    marginal = get_row(eh.audit(table, level=0.95 ** (1 / 3), **options), "raw_gap", "b")
    assert (joint.simultaneous_low, joint.simultaneous_high) == (marginal.low, marginal.high)
    assert joint.adjusted_p_value == pytest.approx(1 - (1 - joint.p_value) ** 3)
