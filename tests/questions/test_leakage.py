"""A column that follows from the outcome is asked about, whatever its name."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from tests.questions.helpers import (
    PAY_ROLES,
    answer_question,
    draw_payroll,
    get_estimates,
    list_questions,
)


def derive_columns(kind, table, rng):
    pay, row_count = table["pay"].to_numpy(), len(table)
    midpoint = table.select(pl.col("pay").median().over("tier")).to_series().to_numpy()
    deductions = pay * rng.uniform(0.1, 0.4, row_count)
    prior = pay / 12 * rng.lognormal(-0.03, 0.03, row_count)
    return {
        "ratio": {"a": (pay / midpoint).round(3)},
        "two ratios": {"a": (pay / midpoint).round(3), "b": (100 * pay / midpoint).round()},
        "range position": {"a": table.select(pl.col("pay").rank().over("tier")).to_series()},
        "logarithm": {"a": np.log(pay).round(3)},
        "prior year": {"a": prior},
        "prior year with blanks": {"a": np.where(rng.random(row_count) < 0.15, np.nan, prior)},
        "tax": {"a": 0.4 * (pay - 20_000) * rng.lognormal(0, 0.04, row_count)},
        "terms of a sum": {"a": deductions.round(2), "b": (pay - deductions).round(2)},
        "bracket": {"a": np.array(list("VWXYZ"))[5 * pay.argsort().argsort() // row_count]},
        "cut": {"a": np.searchsorted([55_000, 70_000], pay)},
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        *("ratio", "two ratios", "range position", "logarithm", "prior year"),
        *("prior year with blanks", "tax", "terms of a sum", "bracket", "cut"),
    ],
)
def test_derived_amount_raises_one_question(kind):
    table, rng = draw_payroll()
    derived = derive_columns(kind, table, rng)
    table = table.with_columns(**derived, noise=rng.normal(size=len(table)))
    [question] = list_questions(table, **PAY_ROLES)
    assert (question.option, question.columns) == ("exclude", list(derived))
    for answer in question.answers:
        assert list_questions(table, **PAY_ROLES, **answer.options) == []


def test_suggested_answer_recovers_the_planted_gap():
    table, rng = draw_payroll()
    table = table.with_columns(**derive_columns("ratio", table, rng))
    result = answer_question(eh.audit, table, "leakage", **PAY_ROLES, jobs=1)
    assert get_estimates(result, "adjusted_gap_percent")["F"] == pytest.approx(-6, abs=1)


def test_leakage_check_detects_copy_with_wrong_rows():
    table, rng = draw_payroll()
    pay = table["pay"].to_numpy()
    table = table.with_columns(a=np.where(rng.random(len(pay)) < 0.03, pay[::-1], pay) / 12)
    assert [question.columns for question in list_questions(table, **PAY_ROLES)] == [["a"]]


@pytest.mark.parametrize("rate", [0.05, 0.5])
@pytest.mark.parametrize("kind", ["opposite", "status", "date", "two blanks", "two zeros"])
def test_leakage_check_detects_column_filled_after_decision(kind, rate):
    rng, row_count = np.random.default_rng(2), 2_000
    hired = rng.random(row_count) < rate
    copy, amounts = hired ^ (rng.random(row_count) < 0.02), rng.uniform(100, 900, row_count)
    halves = dict(zip("ab", [amounts < 500, amounts >= 500], strict=True))
    columns = {
        "opposite": {"a": 1 - copy},
        "status": {"a": np.where(copy, "started", rng.choice(["left", "refused"], row_count))},
        "date": {"a": np.where(copy, rng.integers(19_000, 20_000, row_count), np.nan)},
        "two blanks": {n: np.where(copy & half, amounts, np.nan) for n, half in halves.items()},
        "two zeros": {n: amounts * copy * half for n, half in halves.items()},
    }[kind]
    table = {"sex": rng.choice(["F", "M"], row_count), "y": hired, **columns}
    [question] = list_questions(table, outcome="y", sensitive="sex")
    assert question.columns == list(columns)


def test_leakage_check_detects_amount_behind_binned_outcome():
    table = draw_payroll()[0].with_columns(high=pl.col("pay") > 62_000).drop("tier")
    [question] = list_questions(table, outcome="high", sensitive="sex")
    assert question.columns == ["pay"]


@pytest.mark.parametrize("seed", range(10))
def test_strong_cause_that_explains_the_gap_raises_no_question(seed):
    """It takes 80% of the variance and all of the gap, but the reverse regression clears it."""
    rng, row_count = np.random.default_rng(seed), 3_000
    is_woman = rng.random(row_count) < 0.5
    cause, tier = rng.normal(-0.6 * is_woman), rng.integers(8, size=row_count)
    table = {"sex": np.where(is_woman, "F", "M"), "x": cause, "z": tier}
    table["pay"] = 50 + 2 * cause + tier + rng.normal(size=row_count)
    table["y"] = rng.random(row_count) < expit(2 * cause)
    assert list_questions(table, exclude="y", **PAY_ROLES) == []
    assert list_questions(table, exclude="pay", outcome="y", sensitive="sex") == []


@pytest.mark.parametrize("effect", [2, 3, 4, 6, 20])
@pytest.mark.parametrize("level_count", [2, 4])
def test_leakage_check_accepts_strong_categorical_cause(effect, level_count):
    rng = np.random.default_rng(effect)
    cause = rng.integers(level_count, size=600)
    table = {"sex": rng.choice(["F", "M"], 600), "x": cause}
    table["pay"] = effect * cause + rng.normal(size=600)
    assert list_questions(table, **PAY_ROLES) == []


@pytest.mark.parametrize(("name", "count"), [("tenure", 0), ("Dienstjahre", 0), ("x", 1)])
def test_leakage_check_accepts_recognised_covariate(name, count):
    rng = np.random.default_rng(0)
    tenure = rng.uniform(0, 20, 600)
    table = {"sex": rng.choice(["F", "M"], 600), name: tenure, "pay": 900 * tenure}
    assert len(list_questions(table, **PAY_ROLES)) == count


def test_free_text_is_not_a_default_feature():
    table, rng = draw_payroll()
    remarks = ["Did well and was given the full rise this year", "Held back until the next review."]
    table = table.with_columns(a=rng.choice(remarks, len(table)))
    run = eh.audit(table, **PAY_ROLES, metrics="regression_gap").run
    assert (run["features"], run["columns_left_out"]) == (["tier"], {"a": "free text"})


def test_verdict_needs_named_features():
    table, rng = draw_payroll()
    table = table.with_columns(**derive_columns("ratio", table, rng))
    limit = {"adjusted_gap_percent": 2}
    calls = [
        lambda: eh.audit(table, gate=limit, **PAY_ROLES),
        lambda: eh.remedy(table, limit=limit, **PAY_ROLES),
        lambda: eh.pay(table, pay="pay", sensitive="sex", gate=limit),
        lambda: eh.pay(table, pay="pay", sensitive="sex", people=True),
    ]
    for call in calls:
        with pytest.raises(eh.InputError) as raised:
            call()
        [question] = raised.value.questions
        assert question.answers[0].options == {"features": ["tier"]}
    study = eh.pay(table, pay="pay", sensitive="sex")
    assert (study.run["features"], get_estimates(study, "adjusted_gap_percent")) == ([], {})


def test_rule_reads_no_column_that_is_not_named():
    rng, row_count = np.random.default_rng(0), 3_000
    is_woman, age = rng.random(row_count) < 0.5, rng.uniform(20, 60, row_count)
    score = expit(rng.normal(-0.5 * is_woman))
    table = {"sex": np.where(is_woman, "F", "M"), "age": age, "p": score}
    table["hired"] = rng.random(row_count) < expit(np.log(score / (1 - score)) + (age - 40) / 5)
    options = {"outcome": "hired", "prediction": "p", "sensitive": "sex", "jobs": 1}
    options["limit"] = {"selection_rate_gap": 0.1}
    result = eh.remedy(table, **options)
    assert result.run["features"] == []
    assert "age" not in result.details["search"]["reads"]
    with pytest.raises(eh.InputError, match="A refitted rule rests only on the features"):
        eh.remedy(table, rules="drop", **options)
