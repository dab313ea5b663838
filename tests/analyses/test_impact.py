import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn.metrics import demographic_parity_ratio
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

import evenhand as eh
from benchmarks.generators.models import MODEL_SETTINGS
from tests.analyses.lookup import assert_same_rows, build_count_table, get_row


def run_impact(table, **options):
    return eh.impact(table, decision="y", adverse=False, sensitive="g", counts="n", **options)


def get_categories(result, table=0):
    entries = result.details["impact"]["tables"][table]["categories"]
    return {" ".join(entry["group"]): entry for entry in entries}


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 1)), max_size=60))
def test_minimum_ratio_matches_fairlearn(rows):
    table = pd.DataFrame([("a", 1), ("b", 0), *rows], columns=["g", "y"])
    result = eh.impact(table, decision="y", adverse=False, sensitive="g")
    min_ratio = min(row.estimate for row in result.rows if row.metric == "impact_ratio")
    expected = demographic_parity_ratio(table["y"], table["y"], sensitive_features=table["g"])
    assert min_ratio == pytest.approx(expected, abs=1e-10)


def test_ratio_has_score_interval_and_exact_test():
    row = get_row(run_impact(build_count_table(a=(48, 80), b=(21, 70))), "impact_ratio", "b")
    score = confint_proportions_2indep(21, 70, 48, 80, method="score", compare="ratio")
    assert (row.estimate, row.reference) == (0.5, ("a",))
    assert (row.low, row.high) == pytest.approx(score, abs=0.01)
    assert row.p_value == pytest.approx(stats.fisher_exact([[21, 49], [48, 32]]).pvalue)


def test_two_groups_need_no_multiplicity_adjustment():
    row = get_row(run_impact(build_count_table(a=(48, 80), b=(21, 70))), "impact_ratio", "b")
    joint = row.simultaneous_low, row.simultaneous_high, row.adjusted_p_value
    assert joint == pytest.approx((row.low, row.high, row.p_value))


def test_adjusted_p_value_counts_all_pairs():
    result = run_impact(build_count_table(a=(48, 80), b=(30, 70), c=(40, 80), d=(9, 20)))
    row = get_row(result, "impact_ratio", "b")
    assert row.adjusted_p_value == pytest.approx(1 - (1 - row.p_value) ** 6)


def test_highest_group_interval_allows_for_rivals():
    row = get_row(run_impact(build_count_table(a=(11, 20), b=(10, 20))), "impact_ratio", "a")
    assert row.low < 0.7
    assert row.estimate == row.high == 1


@given(st.integers(1, 10**6), st.integers(1, 10**6), st.integers(1, 7))
def test_ratio_of_exactly_four_fifths_is_not_flagged(successes, failures, multiplier):
    size = 5 * successes + failures
    for selected, flagged in (
        (4 * successes * multiplier, False),
        (4 * successes * multiplier - 1, True),
    ):
        result = run_impact(
            build_count_table(a=(5 * successes, size), b=(selected, size * multiplier))
        )
        assert get_categories(result)["b"]["below_four_fifths"] is flagged
        assert bool(get_row(result, "impact_ratio", "b").note) is flagged


def test_weighted_four_fifths_is_not_flagged_and_has_no_exact_test():
    table = build_count_table(a=(5, 7), b=(4, 7)).with_columns(w=0.1)
    result = run_impact(table, weights="w")
    assert get_categories(result)["b"]["below_four_fifths"] is False
    assert any("No exact test" in note for note in result.notes)


def test_scoring_rate_counts_scores_strictly_above_median():
    table = {"g": [*"aaaabbb"], "s": [1, 5, 5, 9, 5, 7, 8]}
    result = eh.impact(table, score="s", adverse=False, sensitive="g")
    assert result.details["impact"]["median"] == 5
    assert get_row(result, "scoring_rate", "a").estimate == 0.25
    assert get_row(result, "impact_ratio", "a").estimate == 0.375


def test_median_includes_unknown_categories():
    table = {"g": [*"aabb", None, None, None], "s": [1, 8, 2, 3, 7, 9, 10]}
    result = eh.impact(table, score="s", adverse=False, sensitive="g")
    assert result.details["impact"]["median"] == 7
    assert [category["selected"] for category in get_categories(result).values()] == [1, 0]


def test_each_table_counts_its_unknowns():
    table = {
        "sex": ["F", "F", "M", "M", None, None],
        "race": ["x", None, "y", "x", "y", None],
        "y": [1, 0, 1, 0, 1, 1],
    }
    result = eh.impact(table, decision="y", adverse=False, sensitive=["sex", "race"])
    tables = result.details["impact"]["tables"]
    assert [(entry["attribute"], entry["unknown"]) for entry in tables] == [
        (["sex"], 2),
        (["race"], 2),
        (["sex", "race"], 3),
    ]


def test_exclude_small_omits_categories_under_two_percent():
    table = build_count_table(a=(480, 961), exactly=(5, 20), under=(19, 19))
    included, excluded = run_impact(table), run_impact(table, exclude_small=True)
    assert get_row(included, "impact_ratio", "a").reference == ("under",)
    assert any("exclude_small" in note for note in included.notes)
    assert get_row(excluded, "impact_ratio", "exactly").estimate == pytest.approx(0.25 * 961 / 480)
    small = get_categories(excluded)["under"]
    assert (small["n"], small["rate"], small["impact_ratio"]) == (19, 1, None)
    assert "under 2%" in get_row(excluded, "impact_ratio", "under").note


def test_ratio_is_not_estimable_without_selections():
    result = run_impact(build_count_table(a=(0, 30), b=(0, 20)))
    assert [row.estimate for row in result.rows[:5]] == [0, 0, None, None, None]
    assert "rate of 0" in result.rows[3].note


@pytest.mark.parametrize("setting", ["classifier", "weighted_model", "clustered_model"])
def test_counts_match_expanded_table(setting):
    setting = MODEL_SETTINGS[setting]
    table = setting.draw(120).with_columns(times=pl.int_range(pl.len()) % 4)
    expanded = table[np.repeat(np.arange(len(table)), table["times"])]
    options = {"score": "prediction", "sensitive": "group", **setting.design}
    options |= {"adverse": False, "duplicates": "keep"}
    counted = eh.impact(table, counts="times", **options)
    assert_same_rows(counted, eh.impact(expanded, **options), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give either decision"),
        ({"decision": "stage", "score": "s"}, "but not both"),
        ({"score": "s", "positive": 1}, "not to a score"),
        ({"decision": "stage"}, "the values 'hired', 'held', 'out'. Which counts as 1"),
        ({"score": "stage"}, "not a number"),
        ({"score": "s", "gate": "tpr_gap=0.1"}, "Choose from: impact_ratio"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    table = {"g": [*"aab"], "stage": ["hired", "held", "out"], "s": [1, 2, 3]}
    with pytest.raises(eh.InputError, match=message):
        eh.impact(table, sensitive="g", **options)


def test_median_of_two_people_is_rejected():
    with pytest.raises(eh.InputError, match="median of 2 people would give away their scores"):
        eh.impact(
            {"sex": ["F", "M"], "test": [61.5, 80.0]}, score="test", adverse=False, sensitive="sex"
        )
