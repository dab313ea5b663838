"""The raw gap as explained plus like for like, and the regression beside it."""

from dataclasses import replace

import pytest

from evenhand._report.html import render_report
from evenhand._result import Result
from tests.report.test_findings import RUN, make_gap, render_rows

PAIR = {"attribute": ["sex"], "group": ["Female"], "reference": ["Male"], "outcome_class": None}
MAIN_GAPS = (
    make_gap("raw_gap", -0.1),
    make_gap("explained_gap", -0.06),
    make_gap("adjusted_gap", -0.04),
)


def make_regression_details(disagrees, *differences):
    entry = {
        "scale": "outcome",
        "coefficients": [{"term": "tenure", "estimate": 0.012345, "se": 0.00213}],
        "absorbed": [{"feature": "title", "levels": 300}],
        "r_squared": 0.5,
        "differences": [dict(zip(("term", "kind", "shift"), d, strict=True)) for d in differences],
        "disagrees": disagrees,
    }
    return {"regression": [PAIR | entry]}


@pytest.mark.parametrize(
    ("raw", "explained", "expected"),
    [
        (-0.1, -0.06, "explain -6.0 points (95% interval -8.0 to -4.0): about 60% of the raw gap"),
        (-0.1, 0.06, "runs against the raw gap"),
        (-0.1, -0.11, "all of the raw gap"),
        (-0.1, -0.15, "more than the raw gap"),
        (-0.1, -0.01, "explain no clear part"),
        (-0.01, -0.06, "(95% interval -8.0 to -4.0). "),
    ],
)
def test_explained_gap_is_described_as_proportion_of_raw_gap(raw, explained, expected):
    rows = (
        make_gap("raw_gap", raw),
        make_gap("explained_gap", explained),
        make_gap("adjusted_gap", raw - explained),
    )
    assert expected in render_rows(*rows)


def test_prob_parity_is_in_tables_but_not_findings():
    findings, _, tables = render_rows(*MAIN_GAPS, make_gap("prob_parity", -0.083)).partition(
        "These are assoc"
    )
    assert "-8.3" in tables
    assert "-8.3" not in findings


@pytest.mark.parametrize(("count", "expected"), [(1203, "the 1,203 of 1,500"), (1500, "all 1,500")])
def test_finding_gives_overlap_counts(count, expected):
    histogram = {"edges": [0, 1], "group": [1], "reference": [1]}
    entry = PAIR | {"share": 0.95, "histogram": histogram, "people": count, "total": 1500}
    assert f"This speaks for {expected} people" in render_rows(
        *MAIN_GAPS, details={"overlap": [entry]}
    )


def test_contributions_are_sorted_with_remainder_last():
    parts = {"age": -0.03, "noise": -0.01, "degree": -0.06, "(missed by the lighter fits)": 0.04}
    rows = [
        replace(make_gap("explained_gap", value), feature=name) for name, value in parts.items()
    ]
    findings, _, tables = render_rows(*MAIN_GAPS, *rows).partition("These are assoc")
    assert "are those of degree (-6.0 points) and age (-3.0 points)." in findings
    assert tables.index("noise") < tables.index("(missed by the lighter fits)")


def test_regression_disagreement_lists_causes():
    causes = ("age and grade", "interaction", 0.01), ("tenure", "curve", 0.04)
    rows = *MAIN_GAPS, make_gap("regression_gap", -0.09)
    text = render_rows(*rows, details=make_regression_details(True, *causes))
    assert "A plain regression on the same features gives -9.0 points" in text
    assert "the curve in tenure (+4.0 points) and the interaction of age and grade (+1.0" in text
    assert "the curve in" not in render_rows(*rows, details=make_regression_details(False, *causes))


def test_report_contains_regression_coefficients():
    page = render_report(
        Result(
            [*MAIN_GAPS, make_gap("regression_gap", -0.04)], [], RUN, make_regression_details(False)
        )
    )
    assert "<td>0.01235</td><td>0.00213</td>" in page
    assert "title (300 levels)" in page


def test_odds_ratio_is_judged_against_one():
    page = render_report(Result([make_gap("adjusted_odds_ratio", 0.99, 0.2)], [], RUN))
    assert 'class="hollow"' in page
    assert "worse off" not in render_rows(make_gap("adjusted_odds_ratio", 0.99, 0.2))
    assert "Female is worse off" in render_rows(make_gap("adjusted_odds_ratio", 0.5, 0.2))


def test_unknown_metric_is_shown():
    assert "+7.25" in render_rows(*MAIN_GAPS, make_gap("from_a_later_release", 7.25))
