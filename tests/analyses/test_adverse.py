"""Decisions and scores for which a positive value is adverse."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._report.reproduction import format_reproduction
from tests.analyses.lookup import render_text

ROLES = {"sensitive": "band", "counts": "n"}


def build_layoffs(name="terminated", labels=("Yes", "No")):
    """Return counts in which 20% of the older staff and 8% of the younger are dismissed."""
    bands = ["younger", "younger", "older", "older"]
    return {"band": bands, name: [*labels, *labels], "n": [48, 552, 100, 400]}


def test_adverse_ratio_equals_ratio_of_opposite_decision():
    gate = {"gate": {"impact_ratio": 0.95}}
    adverse_result = eh.impact(
        build_layoffs(), decision="terminated", adverse=True, **gate, **ROLES
    )
    retention_result = eh.impact(
        build_layoffs(), decision="terminated", positive="No", **gate, **ROLES
    )
    assert adverse_result.rows == retention_result.rows
    failed = [
        check for check in adverse_result.details["gate"]["checks"] if check["verdict"] == "fail"
    ]
    assert [(check["group"], check["of_harm"], check["estimate"]) for check in failed] == [
        (["older"], False, pytest.approx(0.8 / 0.92)),
        (["older"], True, pytest.approx(0.08 / 0.2)),
    ]
    assert "Harm falls most on older, at 20.0% against 8.0%" in render_text(adverse_result)


def test_adverse_false_treats_decision_as_benefit(tmp_path):
    pl.DataFrame(build_layoffs()).write_csv(tmp_path / "t.csv")
    result = eh.impact(tmp_path / "t.csv", decision="terminated", adverse=False, **ROLES)
    assert "The rate for younger is below four-fifths" in render_text(result)
    assert "--no-adverse" in format_reproduction(result.run)


def test_adverse_score_matches_negated_score():
    risk = np.random.default_rng(0).integers(1, 11, 400) + np.repeat([0, 2], 200)
    table = {"g": np.repeat(["a", "b"], 200), "risk": risk, "merit": -risk}
    adverse_result = eh.impact(table, score="risk", sensitive="g")
    for row, other_row in zip(
        adverse_result.rows,
        eh.impact(table, score="merit", sensitive="g", adverse=False).rows,
        strict=True,
    ):
        if row.metric == "standardised_difference":
            assert row.estimate == pytest.approx(-other_row.estimate)
        else:
            assert row == other_row


@pytest.mark.parametrize(
    ("name", "adverse", "expected_group", "expected_text"),
    [
        ("terminated", None, "older", "than for younger: older is worse off *"),
        ("y", True, "older", "than for younger: older is worse off *"),
        ("terminated", False, "younger", "younger is worse off *"),
    ],
)
def test_audit_names_worst_off_group(name, adverse, expected_group, expected_text):
    result = eh.audit(
        build_layoffs(name), outcome=name, adverse=adverse, metrics="raw_gap", **ROLES
    )
    assert [entry["group"] for entry in result.details["worst_off"]] == [[expected_group]]
    assert expected_text in render_text(result)


def test_adverse_rejects_multiclass_outcome():
    table = {"band": ["a", "b"] * 3, "grade": ["x", "y", "z"] * 2, "n": [1] * 6}
    with pytest.raises(eh.InputError, match="which class of 'grade' is meant"):
        eh.audit(table, outcome="grade", adverse=True, **ROLES)


def test_stored_result_without_direction_gets_warning():
    stored = eh.impact(build_layoffs(), decision="terminated", adverse=False, **ROLES).to_dict()
    del stored["run"]["adverse"]
    stored["run"]["version"] = "0.1.0"
    assert "these ratios read a harm as a benefit" in render_text(eh.Result.from_dict(stored))
