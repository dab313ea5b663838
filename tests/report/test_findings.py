"""The wording of findings, mostly for hand-built results whose numbers are known."""

import re
from dataclasses import replace

import pytest

import evenhand as eh
from evenhand._report.outline import list_findings
from evenhand._report.view import View
from evenhand._result import Result
from evenhand._results.document import Row
from tests.analyses.lookup import build_count_table

RUN = {"values": {"outcome": {"name": "hired", "kind": "binary", "positive": "1"}}}
RUN["adverse"] = False


def make_gap(metric, estimate, half_width=0.02, group="Female"):
    low, high = estimate - half_width, estimate + half_width
    return Row(metric, ("sex",), (group,), ("Male",), estimate=estimate, low=low, high=high)


def render_rows(*rows, details=None):
    return " ".join(repr(Result(list(rows), [], RUN, details or {})).split())


@pytest.mark.parametrize(
    ("raw", "adjusted", "headline"),
    [
        (-0.1, -0.05, "is lower for Female than for Male, and a gap remains like for like"),
        (0.1, 0.01, "is higher for Female than for Male, with no clear gap like for like"),
        (-0.1, 0.05, "is lower for Female than for Male, but higher like for like"),
        (0.01, -0.05, 'No clear gap overall, but like for like the "hired" rate is lower'),
        (0.01, 0.01, 'No clear raw gap in the "hired" rate between Female and Male'),
    ],
)
def test_headline_follows_raw_and_adjusted_gaps(raw, adjusted, headline):
    assert headline in render_rows(make_gap("raw_gap", raw), make_gap("adjusted_gap", adjusted))


def test_unclear_gap_has_caveat():
    text = render_rows(make_gap("raw_gap", 0.01))
    assert "which could be chance" in text
    assert "may still be as large as its interval allows" in text
    assert "not a finding of discrimination" in text


def test_missing_estimate_gives_reason():
    missing = Row("adjusted_gap", ("sex",), ("Female",), ("Male",), note="not estimable: too few")
    assert "cannot be estimated: too few." in render_rows(make_gap("raw_gap", 0.1), missing)


def test_largest_margin_leads_over_largest_estimate():
    text = render_rows(
        make_gap("raw_gap", -0.5, 0.49, "Few"), make_gap("raw_gap", -0.1, 0.01, "Many")
    )
    assert "than for Male: Many and Few are worse off" in text
    assert "rate for Many, less that for Male" in text


def test_multiple_gaps_use_simultaneous_intervals():
    fields = vars(make_gap("raw_gap", 0.03))
    rows = [
        Row(**fields | {"group": (name,), "simultaneous_low": -0.01, "simultaneous_high": 0.07})
        for name in ("Female", "Other")
    ]
    assert "None of the 2 other groups differs clearly from Male" in render_rows(*rows)


def test_secondary_metric_in_headline_has_estimate():
    text = render_rows(make_gap("selection_rate_gap", 0.01), make_gap("ppv_gap", -0.1))
    assert "The model's positive predictive value is lower for Female than for Male" in text
    assert "is -10.0 percentage points (95% interval -12.0 to -8.0)" in text


def test_ratio_is_not_rounded_to_four_fifths():
    table = {"sex": ["F", "F", "M", "M"], "in": [1, 0, 1, 0], "n": [39_990, 60_010, 50_000, 50_000]}
    text = " ".join(
        repr(eh.impact(table, decision="in", adverse=False, sensitive="sex", counts="n")).split()
    )
    assert "an impact ratio of 0.7998 " in text
    assert "below four-fifths of the highest rate (borderline), and the difference is sig" in text


def render_impact(**groups):
    """Return the summary for `groups`, each given as (selected, applicants)."""
    table = build_count_table(**groups)
    return " ".join(
        repr(eh.impact(table, decision="y", adverse=False, sensitive="g", counts="n")).split()
    )


@pytest.mark.parametrize(
    ("selected", "total", "verdict"),
    [
        (215, 500, "is below four-fifths of the highest rate, and the difference is significant:"),
        (
            4,
            10,
            "is below four-fifths of the highest rate, but the difference is not significant *",
        ),
        (
            1060,
            2000,
            "not below four-fifths of the highest rate, but the difference is significant:",
        ),
        (272, 500, "but the difference is significant (borderline)"),
        (277, 500, "and the difference is not significant (borderline)"),
        (295, 500, "no group is below four-fifths of the highest rate, and no difference is sig"),
    ],
)
def test_impact_finding_states_both_tests(selected, total, verdict):
    text = render_impact(first=(900, 1500), second=(selected, total))
    assert verdict in text
    assert "Four-fifths test: " in text
    assert "Significance test: " in text


def test_most_severe_finding_leads_with_key_figures():
    rows = [
        (sex, race, y, n)
        for sex in ("Female", "Male")
        for race, hired in (("White", 300), ("Black", 150), ("Tiny", 0))
        for y, n in ((1, hired), (0, 500 - hired if hired else 1))
    ]
    table = dict(zip(("sex", "race", "y", "n"), map(list, zip(*rows, strict=True)), strict=True))
    result = eh.impact(table, decision="y", adverse=False, sensitive=["sex", "race"], counts="n")
    first = list_findings(View(result))[0]
    assert first.headline.startswith("The rate for Black is below four-fifths")
    assert (first.figures[0].subject, first.figures[0].value) == ("Black against White", "0.500")


def test_p_value_near_alpha_is_borderline():
    text = render_rows(replace(make_gap("raw_gap", -0.021), adjusted_p_value=0.04))
    assert "Female is worse off (borderline)" in text
    assert "which is borderline (p = 0.040)" in text


def test_failed_gate_names_harmed_group():
    table = build_count_table(first=(900, 1500), second=(100, 500))
    result = eh.impact(
        table, decision="y", adverse=False, sensitive="g", counts="n", gate="impact_ratio=0.8"
    )
    assert list_findings(View(result))[0].headline == "The gate fails: second is worse off"


def test_adverse_outcome_is_named_by_column():
    table = {"sex": list("FFMM") * 50, "default": [0, 1] * 100, "flag": [0, 1, 1, 1] * 50}
    result = eh.audit(table, outcome="default", prediction="flag", sensitive="sex", metrics="model")
    assert 'Among people with the outcome "default", the share' in " ".join(str(result).split())


def test_overlap_counts_people_in_panel():
    panel = eh.simulate.payroll(10, percent=-4, sampling="panel").draw(400, seed=0)
    text = " ".join(str(eh.audit(panel, outcome="pay", sensitive="group", jobs=1)).split())
    assert re.search(r"speaks for (all|the \d+ of) 100 people", text)
    assert "400 people" not in text


def test_change_in_percentage_is_in_points():
    panel = eh.simulate.payroll(10, percent=-4, sampling="panel").draw(400, seed=0)
    result = eh.audit(panel, outcome="pay", sensitive="group", by="year", baseline=2021, jobs=1)
    assert re.search(r"a change of [-+]?[\d.]+ points", " ".join(str(result).split()))
