"""Values of the public data sets that follow from counting or least squares."""

import pytest

import evenhand as eh
from tests.analyses.lookup import get_row

BERKELEY = {"outcome": "Admit", "positive": "Admitted", "sensitive": "Gender", "counts": "Freq"}


@pytest.mark.parametrize(
    ("file", "outcome", "positive", "sensitive", "group", "reference", "gap"),
    [
        ("adult.csv", "income", ">50K", "sex", "Male", "Female", 0.19452),
        ("law_school.csv", "pass_bar", 1, "race", "White", "Non-White", 0.19826),
    ],
)
def test_raw_gaps(file, outcome, positive, sensitive, group, reference, gap, real_data):
    roles = {"outcome": outcome, "positive": positive, "sensitive": sensitive}
    result = eh.audit(real_data / file, reference=reference, metrics="raw_gap", **roles)
    assert get_row(result, "raw_gap", group).estimate == pytest.approx(gap, abs=5e-6)


def test_compas_error_rates(real_data):
    roles = {"outcome": "two_year_recid", "prediction": "decile_score", "sensitive": "race"}
    result = eh.audit(real_data / "compas.csv", threshold=5, metrics="model", **roles)
    estimates = [
        get_row(result, metric, group).estimate
        for metric in ("fpr", "fnr")
        for group in ("African-American", "Caucasian")
    ]
    assert estimates == pytest.approx([0.44847, 0.23454, 0.27985, 0.47723], abs=5e-6)


def test_hmda_impact_ratio(real_data):
    result = eh.impact(real_data / "hmda.csv", decision="deny", positive="no", sensitive="afam")
    [table] = result.details["impact"]["tables"]
    denied = [
        (category["n"] - category["selected"], category["n"]) for category in table["categories"]
    ]
    assert denied == [(189, 2041), (96, 339)]
    ratio = get_row(result, "impact_ratio", "yes").estimate
    assert ratio == pytest.approx((243 / 339) / (1852 / 2041), abs=1e-12)


@pytest.mark.parametrize(("cluster", "se"), [(None, 0.0078), ("job_ad_id", 0.0062)])
def test_resume_gap_and_clustered_error(cluster, se, real_data):
    roles = {"outcome": "received_callback", "sensitive": "race", "reference": "white"}
    [row] = eh.audit(real_data / "resume.csv", cluster=cluster, metrics="raw_gap", **roles).rows
    assert row.estimate == pytest.approx(-0.03203, abs=5e-6)
    assert row.se == pytest.approx(se, abs=5e-5)
    assert row.high - row.low == pytest.approx(2 * 1.96 * se, rel=0.02)


def test_salary_means_and_gaps(real_data):
    metrics = ["rate", "raw_gap", "raw_gap_percent"]
    result = eh.audit(
        real_data / "salaries.csv", outcome="salary", sensitive="sex", metrics=metrics
    )
    female, male = 101_002.41, 115_090.42
    expected = [male, female, female - male, 100 * (female / male - 1)]
    assert [row.estimate for row in result.rows] == pytest.approx(expected, abs=0.01)


def test_berkeley_raw_gap(real_data):
    [row] = eh.audit(real_data / "berkeley.csv", metrics="raw_gap", **BERKELEY).rows
    assert (row.group, row.n) == (("Female",), 4526)
    assert row.estimate == pytest.approx(-0.1416, abs=5e-5)


def test_berkeley_gaps_given_department(real_data):
    metrics = ["prob_parity", "adjusted_gap"]
    result = eh.audit(real_data / "berkeley.csv", metrics=metrics, jobs=1, **BERKELEY)
    blind_gap, adjusted = (get_row(result, metric, "Female") for metric in metrics)
    assert (blind_gap.estimate, adjusted.estimate) == pytest.approx((-0.1557, 0.0184), abs=0.005)
    assert adjusted.se == pytest.approx(0.0147, rel=0.1)
