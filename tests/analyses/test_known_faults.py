"""Faults that users have reported in other fairness tools, each with the right value."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import evenhand as eh
from benchmarks.generators.models import MODEL_SETTINGS
from tests.analyses.lookup import build_count_table, get_row


@pytest.fixture(params=["data", "model", "impact"])
def compute_rates(request):
    """Compute each group's mean of the column y, by each of three analyses."""

    def compute_rates(table, sensitive="g"):
        analysis, role, metric = {
            "data": (eh.audit, "outcome", "rate"),
            "model": (eh.audit, "prediction", "selection_rate"),
            "impact": (eh.impact, "decision", "selection_rate"),
        }[request.param]
        options = {"metrics": [metric, "raw_gap"]} if role == "outcome" else {"adverse": False}
        result = analysis(table, sensitive=sensitive, **{role: "y"}, **options)
        return {row.group: row.estimate for row in result.rows if row.metric == metric}, result

    return compute_rates


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "", "nan"])
def test_missing_group_is_counted_as_unknown(missing, compute_rates):
    table = pd.DataFrame({"g": ["a", "a", "b", missing, missing], "y": [1, 0, 1, 0, 0]})
    estimates, result = compute_rates(table)
    assert estimates == {("a",): 0.5, ("b",): 1}
    assert result.run["rows_dropped"] == {"missing group": 2}
    assert "Left out 2 rows with a missing group." in result.notes


@pytest.mark.parametrize("separator", [",", "_", " & ", "|"])
def test_intersections_with_separator_characters_remain_distinct(separator, compute_rates):
    first, second = (f"a{separator}b", "c"), ("a", f"b{separator}c")
    table = pd.DataFrame([(*first, 1), (*second, 0)], columns=["g", "h", "y"])
    estimates, _ = compute_rates(table, ["g", "h"])
    assert (estimates[first], estimates[second]) == (1, 0)


def test_long_labels_with_a_common_prefix_remain_distinct(compute_rates):
    names = ["Native Hawaiian or Other Pacific Islander " * 10 + suffix for suffix in "AB"]
    estimates, _ = compute_rates({"g": names, "y": [1, 0]})
    assert estimates == {(names[0],): 1, (names[1],): 0}


@pytest.mark.parametrize(
    ("yes", "no"), [("yes", "no"), ("Y", "N"), (True, False), ("TRUE", "FALSE")]
)
def test_boolean_labels_give_correct_rates(yes, no, compute_rates):
    estimates, _ = compute_rates({"g": [*"aaaabb"], "y": [yes, yes, yes, no, no, yes]})
    assert estimates == {("a",): 0.75, ("b",): 0.5}


def test_scores_are_not_read_as_labels():
    table = pd.DataFrame({"g": [*"aaabbb"], "p": [0.9, 0.6, 0.2, 0.7, 0.1, 0.3]})
    result = eh.audit(table, prediction="p", sensitive="g")
    assert get_row(result, "selection_rate", "a").estimate == pytest.approx(2 / 3)
    deciles = table.assign(p=[9, 6, 2, 7, 1, 3])
    with pytest.raises(eh.InputError, match=r"holds scores, not labels.*threshold"):
        eh.audit(deciles, prediction="p", sensitive="g")
    with pytest.raises(eh.InputError, match="not yes or no"):
        eh.impact(table, decision="p", adverse=False, sensitive="g")


def test_true_positive_rate_is_undefined_without_positives():
    table = {"g": [*"aaabb"], "y": [1, 1, 0, 0, 0], "p": [0.9, 0.2, 0.6, 0.1, 0.3]}
    result = eh.audit(table, outcome="y", prediction="p", sensitive="g")
    for metric in ("tpr", "tpr_gap", "fnr", "ppv", "auc", "auc_gap"):
        row = get_row(result, metric, "b")
        assert row.estimate is None
        assert "undefined" in row.note
    assert get_row(result, "fpr", "b").estimate == 0


def test_impact_ratio_is_zero_without_selections():
    result = eh.impact(
        build_count_table(a=(20, 40), b=(0, 12)),
        decision="y",
        adverse=False,
        sensitive="g",
        counts="n",
    )
    ratio, rate = get_row(result, "impact_ratio", "b"), get_row(result, "selection_rate", "b")
    assert (ratio.estimate, ratio.low, rate.low) == (0, 0, 0)
    assert 0.4 < ratio.high < 0.6
    assert rate.high == pytest.approx(0.2425, abs=1e-4)
    assert "below four-fifths" in ratio.note


def test_opposite_gaps_do_not_cancel():
    cells = [("a", 1, 1, 600), ("a", 1, 0, 400), ("a", 0, 1, 400), ("a", 0, 0, 600)]
    cells += [("b", 1, 1, 800), ("b", 1, 0, 200), ("b", 0, 1, 200), ("b", 0, 0, 800)]
    table = pd.DataFrame(cells, columns=["g", "y", "p", "n"])
    roles = {"outcome": "y", "prediction": "p", "sensitive": "g", "counts": "n"}
    result = eh.audit(table, metrics="equalized_odds", gate="equalized_odds=0.1", **roles)
    gaps = {row.metric: row.estimate for row in result.rows}
    assert gaps == pytest.approx({"tpr_gap": 0.2, "fpr_gap": -0.2})
    assert [check["verdict"] for check in result.details["gate"]["checks"]] == ["fail", "fail"]


def test_single_row_group_is_reported_and_unused_level_is_not(compute_rates):
    groups = pd.Categorical([*"aaab"], categories=["unused", "b", "a"])
    estimates, result = compute_rates(pd.DataFrame({"g": groups, "y": [1, 0, 0, 1]}))
    assert estimates == {("a",): pytest.approx(1 / 3), ("b",): 1}
    assert all(row.p_value is None or row.p_value > 0.2 for row in result.rows)
    assert "b" in repr(result)


def test_empty_intersection_is_reported_with_zero_count(compute_rates):
    estimates, result = compute_rates({"g": [*"aab"], "h": [*"xyx"], "y": [1, 0, 1]}, ["g", "h"])
    assert estimates["b", "y"] is None
    row = next(row for row in result.rows if row.group == ("b", "y"))
    assert (row.n, row.note) == (0, "not estimable: the group has no rows")


def test_largest_gap_interval_covers_zero_for_equal_groups():
    rejection_count = 0
    for seed in range(300):
        table = MODEL_SETTINGS["three_equal"].draw(600, seed)
        options = {"prediction": "prediction", "metrics": "selection_rate_gap", "jobs": 1}
        [largest] = eh.audit(table, sensitive="group", **options).details["largest_gap"]
        assert largest["low"] <= largest["estimate"] <= largest["high"]
        rejection_count += largest["low"] > 0
    assert stats.binomtest(rejection_count, 300, 0.05, alternative="greater").pvalue > 0.01


def test_clustered_regression_gap_is_not_estimable_when_a_category_determines_the_group():
    rng, person = np.random.default_rng(0), np.arange(60).repeat(2)
    table = {"employee_id": person, "sex": np.where(person % 2, "F", "M")}
    table |= {"hired_on": 40_191 + 397 * person, "pay": rng.normal(50_000, 5_000, len(person))}
    options = {"outcome": "pay", "sensitive": "sex", "reference": "M", "categorical": "hired_on"}
    result = eh.audit(table, metrics=["raw_gap", "regression_gap"], **options)
    assert result.run["cluster"] == "employee_id"
    assert get_row(result, "raw_gap", "F").estimate is not None
    row = get_row(result, "regression_gap", "F")
    assert row.estimate is None
    assert row.note.startswith("not estimable")


def test_integer_that_recurs_only_within_a_person_stays_a_quantity():
    rng, person = np.random.default_rng(0), np.arange(60).repeat(2)
    table = {"employee_id": person, "sex": np.where(person % 2, "F", "M")}
    table["hired_on"] = (40_000 + rng.choice(4_000, 60, replace=False))[person]
    table["pay"] = rng.normal(50_000, 5_000, len(person))
    result = eh.audit(table, outcome="pay", sensitive="sex", reference="M")
    assert abs(get_row(result, "adjusted_gap", "F").estimate) < 3_000
