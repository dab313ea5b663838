"""Direction, reference, blanks and codes are recognised or asked about, and never guessed."""

import pickle

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import evenhand as eh
from evenhand._vocabulary import find_male_label, is_not_stated, recognize_adverse
from tests.analyses.lookup import build_count_table
from tests.questions.helpers import (
    PAY_ROLES,
    answer_question,
    draw_payroll,
    get_estimates,
    get_text,
    list_questions,
)


@pytest.mark.parametrize(
    ("name", "positives", "negatives", "expected"),
    [
        ("reject", ["1"], [], True),
        ("loan_denied", ["True"], [], True),
        ("two_year_recid", ["1"], [], True),
        ("riskScore", [], [], True),
        ("Gekündigt", ["ja"], ["nein"], True),
        ("outcome", ["Laid off"], ["Stayed"], True),
        ("hired", ["No"], ["Yes"], True),
        ("not_selected", ["1"], [], True),
        ("terminated", ["0"], ["1"], False),
        ("no_default", ["1"], [], False),
        ("decision", ["Aprobado"], ["Denegado"], False),
        ("status", ["Active"], ["Terminated"], False),
        ("status", ["Hired", "Offer Declined"], ["Rejected"], False),
        ("Gehalt", [], [], False),
        ("status", ["Hired", "Declined"], [], None),
        ("denied", ["3"], ["1"], None),
        ("fraud_check_passed", ["1"], [], None),
        ("separated", ["1"], [], None),
        ("determination", ["1"], [], None),
    ],
)
def test_direction_is_recognised_from_whole_names(name, positives, negatives, expected):
    assert recognize_adverse(name, positives, negatives) is expected


def test_impact_asks_for_an_unknown_direction():
    table = build_count_table(older=(100, 500), younger=(40, 500))
    result = answer_question(
        eh.impact, table, "direction", 1, decision="y", sensitive="g", counts="n"
    )
    assert get_estimates(result, "impact_ratio")["older"] == pytest.approx(0.8 / 0.92)
    recognised = eh.impact(
        table.rename({"y": "entlassen"}), decision="entlassen", sensitive="g", counts="n"
    )
    assert recognised.rows == result.rows
    assert "'1' in 'entlassen' is read as a harm" in get_text(recognised)


def test_audit_omits_worst_off_group_without_a_direction():
    table = build_count_table(older=(100, 500), younger=(40, 500))
    result = eh.audit(table, outcome="y", sensitive="g", counts="n", gate={"raw_gap": 0.05})
    assert {(e["group"], e["worse"]) for e in result.details["worst_off"]} == {(None, None)}
    assert "worse off" not in get_text(result) + result._repr_html_()
    assert "The gate fails: it is lower for younger" in get_text(result)


@pytest.mark.parametrize("is_probability", [False, True])
def test_backward_score_raises_a_question(is_probability):
    rng = np.random.default_rng(0)
    group = rng.choice(["a", "b"], 1_000)
    score = rng.normal(-0.5 * (group == "b"))
    defaulted = rng.random(1_000) < expit(-1.5 * score)
    score, threshold = (expit(score), 0.4) if is_probability else (700 + 50 * score.round(1), 700)
    table = {"g": group, "defaulted": defaulted, "s": score}
    options = {"outcome": "defaulted", "prediction": "s", "sensitive": "g", "threshold": threshold}
    result = answer_question(eh.audit, table, "score_order", metrics="model", **options)
    group_scores, group_outcomes = score[group == "b"], defaulted[group == "b"]
    assert get_estimates(result, "auc")["b"] == pytest.approx(
        roc_auc_score(group_outcomes, -group_scores)
    )
    assert get_estimates(result, "selection_rate")["b"] == pytest.approx(
        np.mean(group_scores <= threshold)
    )
    expected_mean = 1 - group_scores.mean() if is_probability else group_scores.mean()
    assert get_estimates(result, "mean_score")["b"] == pytest.approx(expected_mean)
    assert result.details["model"]["threshold"] == threshold
    worst = {entry["metric"]: entry["group"] for entry in result.details["worst_off"]}
    assert worst["mean_score_gap"] == worst["selection_rate_gap"] == ["b"]
    rule = eh.remedy(table, limit={"selection_rate_gap": 0.5}, reverse_score=True, **options).rule
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(rule)).predict(table), score <= threshold
    )


def test_backward_labels_raise_a_question():
    rng = np.random.default_rng(0)
    defaulted = rng.random(600) < 0.3
    table = {"g": rng.choice(["a", "b"], 600), "y": 1 * defaulted, "p": 1 * ~defaulted}
    options = {"outcome": "y", "prediction": "p", "sensitive": "g", "metrics": "accuracy"}
    result = answer_question(eh.audit, table, "score_order", **options)
    assert get_estimates(result, "accuracy") == {"a": 1, "b": 1}


def test_prediction_labels_can_be_named():
    table = {"g": [*"aaabbb"], "y": [1, 0, 1, 0, 1, 0], "p": ["High", "Low", "Medium"] * 2}
    options = {"outcome": "y", "prediction": "p", "sensitive": "g", "metrics": "tpr"}
    result = eh.audit(table, prediction_positive=["High", "Medium"], **options)
    assert get_estimates(result, "tpr") == {"a": 1, "b": 0}


def test_rank_raises_a_question():
    table = {"g": ["a"] * 60 + ["b"] * 40, "q": np.r_[1:41, 81:101, 41:81]}
    result = answer_question(eh.impact, table, "direction", score="q", sensitive="g")
    assert get_estimates(result, "scoring_rate") == {"a": pytest.approx(2 / 3), "b": 0.25}
    assert "counted below its median of 50.5" in get_text(result)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Female", "Male", "Non-binary"], "Male"),
        (["Femenino", "Masculino"], "Masculino"),
        (["weiblich", "maennlich"], "maennlich"),
        (["Kobieta", "Mężczyzna"], "Mężczyzna"),
        (["F", "M", "X"], "M"),
        (["w", "m", "d"], "m"),
        (["H", "F"], "H"),
        (["H", "M"], None),
        (["V", "M"], None),
        (["F", "H", "M"], None),
        (["1", "2"], None),
    ],
)
def test_male_label_is_recognised_only_if_unambiguous(labels, expected):
    assert find_male_label(labels) == expected


def test_pay_asks_for_an_unrecognised_reference():
    table = {"sex": ["M"] * 6 + ["H"] * 4, "pay": [90.0] * 6 + [100.0] * 4}
    result = answer_question(eh.pay, table, "reference", 1, pay="pay", sensitive="sex")
    assert get_estimates(result, "mean_pay_gap") == {"M": pytest.approx(10)}


def test_not_stated_labels_are_unknown():
    labels = ["Opted out", "Did not respond", "keine Angabe", "k. A.", "Prefiero no decirlo", "--"]
    assert [label for label in labels if not is_not_stated(label)] == []
    assert list(filter(is_not_stated, ["KA", "None", "Other", "Not Hispanic", "Non-binary"])) == []
    table = build_count_table(a=(40, 100), b=(36, 100), zz=(70, 100))
    options = {"decision": "y", "sensitive": "g", "counts": "n", "adverse": False}
    result = eh.impact(table, unknown="ZZ", **options)
    assert get_estimates(result, "impact_ratio") == {"a": 1, "b": 0.9}
    assert result.details["impact"]["tables"][0]["unknown"] == 100


@pytest.mark.parametrize("code", [8888, 9999, 1111, 999, -1, -9, 54321])
def test_code_in_a_sensitive_column_raises_a_question(code):
    age = np.r_[np.tile(np.arange(22, 82), 5), [code] * 40]
    table = {"age": age, "approved": (age < 62) | (age > 81) | (age % 2 == 0)}
    options = {"decision": "approved", "sensitive": "age", "cuts": 62}
    result = answer_question(eh.impact, table, "codes", **options)
    assert get_estimates(result, "impact_ratio")["62 and over"] == 0.5
    assert result.run["rows_dropped"] == {"missing group": 40}
    assert eh.impact(table, unknown=[], **options).run["rows_used"] == 340


@pytest.mark.parametrize(("labels", "count"), [([1, 2, 9], 1), ([1, 2, 99], 1), (range(1, 10), 0)])
def test_outlying_group_code_raises_a_question(labels, count):
    table = {"g": np.tile(labels, 20), "y": np.resize([0, 1, 1, 0, 1], 20 * len(labels))}
    assert len(list_questions(table, outcome="y", sensitive="g")) == count


@pytest.mark.parametrize("code", [8888, 1111, -99])
def test_code_in_a_feature_raises_a_question(code):
    table, rng = draw_payroll(1_500)
    years = rng.uniform(0, 30, 1_500) * np.where(table["sex"] == "F", 0.7, 1)
    is_blank = rng.random(1_500) < 0.05
    table = table.with_columns(pl.col("pay") * 1.01**years)
    options = PAY_ROLES | {"features": ["tier", "x"], "metrics": "regression_gap_percent"}
    coded, clean = (table.with_columns(x=np.where(is_blank, v, years)) for v in (code, np.nan))
    assert (
        answer_question(eh.audit, coded, "codes", **options).rows == eh.audit(clean, **options).rows
    )
    assert list_questions(coded, missing={"x": []}, **options) == []


def test_blank_decisions_raise_a_question():
    table = {"sex": ["F"] * 50 + ["M"] * 50}
    table["result"] = (
        ["Offer"] * 6 + ["Waitlist"] * 2 + [None] * 79 + ["Offer"] * 10 + ["Waitlist"] * 3
    )
    options = {"decision": "result", "positive": "Offer", "sensitive": "sex"}
    result = answer_question(eh.impact, table, "blanks", **options)
    assert get_estimates(result, "impact_ratio") == {"F": pytest.approx(0.6), "M": 1}
    assert eh.impact(table, blanks="exclude", **options).run["rows_used"] == 21


def test_blanks_are_negative_beside_yes_and_no():
    table = {"sex": ["F", "M"] * 4, "hired": [1, 1, 0, 1, None, None, None, 0]}
    result = answer_question(eh.audit, table, "blanks", outcome="hired", sensitive="sex")
    assert get_estimates(result, "rate") == {"F": 0.25, "M": 0.5}


def test_group_named_total_is_dropped_only_if_it_is_the_sum():
    def run_impact(applied, hired):
        table = {"g": ["None", "Partial", "Total"], "n": [1_000, 200, applied]}
        return eh.impact(
            table | {"hired": [400, 76, hired]}, decision="hired", applicants="n", sensitive="g"
        )

    assert get_estimates(run_impact(100, 5), "impact_ratio")["Total"] == 0.125
    assert "Total" not in get_estimates(run_impact(1_200, 476), "impact_ratio")
    with pytest.raises(eh.InputError, match="'Total' in 'g' outnumbers"):
        run_impact(1_500, 500)


def test_one_error_lists_all_questions():
    table, rng = draw_payroll()
    table = table.with_columns(
        sex=pl.col("sex").replace({"F": "V"}),
        start=rng.choice(["01/02/2020", "03/04/2021"], len(table)),
    )
    options = {"pay": "pay", "sensitive": "sex", "people": True}
    with pytest.raises(eh.InputError, match="raises 4 questions") as raised:
        eh.pay(pl.concat([table, table]), **options)
    questions = pickle.loads(pickle.dumps(raised.value)).questions
    assert [question.option for question in questions] == [
        "date_order",
        "duplicates",
        "reference",
        "features",
    ]
    for question in questions:
        options |= question.answers[0].options
    assert eh.pay(pl.concat([table, table]), **options, jobs=1).run["rows_used"] == table.n_unique()


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("adult", {"outcome": "income", "positive": ">50K", "sensitive": ["sex", "race"]}, []),
        (
            "berkeley",
            {"outcome": "Admit", "positive": "Admitted", "sensitive": "Gender", "counts": "Freq"},
            [],
        ),
        ("boston_loans", {"outcome": "reject", "sensitive": "black"}, [["action", "approve"]]),
        ("compas", {"outcome": "two_year_recid", "sensitive": ["race", "sex"]}, []),
        ("county_payroll", {"outcome": "salary", "sensitive": "gender"}, []),
        ("credit_default", {"outcome": "default payment", "sensitive": "SEX"}, []),
        ("gss_wages", {"outcome": "realrinc", "sensitive": "gender"}, []),
        ("hmda", {"outcome": "deny", "positive": "no", "sensitive": "afam"}, []),
        ("law_school", {"outcome": "pass_bar", "sensitive": ["race", "male"]}, []),
        ("resume", {"outcome": "received_callback", "sensitive": ["race", "gender"]}, []),
        ("ricci", {"outcome": "Promoted", "sensitive": "Race"}, [["Combine"]]),
        ("salaries", {"outcome": "salary", "sensitive": "sex"}, []),
    ],
)
def test_public_tables_raise_the_expected_questions(name, options, expected, real_data):
    questions = list_questions(real_data / f"{name}.csv", **options)
    assert [question.columns for question in questions] == expected
