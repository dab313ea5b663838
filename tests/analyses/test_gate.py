import subprocess
import sys

import polars as pl
import pytest

import evenhand as eh
from evenhand._analyses.limits import parse_limits
from tests.analyses.lookup import build_count_table, get_row

ROLES = {"sensitive": "g", "counts": "n"}


def run_gap_gate(table, limit=0.1):
    return eh.audit(table, prediction="y", gate={"selection_rate_gap": limit}, **ROLES)


def run_ratio_gate(table, **options):
    return eh.impact(
        table, decision="y", adverse=False, gate="impact_ratio=0.8", **ROLES, **options
    )


def verdict(result):
    return result.details["gate"]["verdict"]


@pytest.mark.parametrize("gated", [run_gap_gate, run_ratio_gate])
@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ((980, 2000), "pass"),
        ((400, 2000), "fail"),
        ((1600, 2000), "fail"),
        ((5, 10), "inconclusive"),
        ((3, 10), "inconclusive"),
    ],
)
def test_verdicts(gated, second, expected):
    assert verdict(gated(build_count_table(a=(1000, 2000), b=second))) == expected


def test_gate_uses_simultaneous_intervals():
    result = run_gap_gate(
        build_count_table(a=(500, 1000), **dict.fromkeys("bcdef", (250, 500))), 0.06
    )
    assert get_row(result, "selection_rate_gap", "b").high < 0.06
    assert verdict(result) == "inconclusive"


@pytest.mark.parametrize("gated", [run_gap_gate, run_ratio_gate])
@pytest.mark.parametrize(("selected", "settled"), [(92, "pass"), (68, "fail")])
def test_rows_needed_decide_the_gate(gated, selected, settled):
    table = build_count_table(a=(100, 200), b=(selected, 200))
    times = gated(table).details["gate"]["rows_needed"] / 400
    fewer, more = (table.with_columns((pl.col("n") * times * by).round()) for by in (0.7, 1.3))
    assert (verdict(gated(fewer)), verdict(gated(more))) == ("inconclusive", settled)


def test_estimate_on_the_limit_has_no_rows_needed():
    gate = run_ratio_gate(build_count_table(a=(50, 100), b=(40, 100))).details["gate"]
    assert (gate["verdict"], gate["rows_needed"]) == ("inconclusive", None)


def test_group_that_cannot_be_estimated_never_passes():
    cells = [(g, y, y, 5000) for g in "ab" for y in (0, 1)] + [("c", 0, 0, 5000)]
    table = pl.DataFrame(cells, ["g", "y", "p", "n"], orient="row")
    options = {"outcome": "y", "prediction": "p", "gate": "equalized_odds=0.5", **ROLES}
    assert verdict(eh.audit(table[:4], **options)) == "pass"
    gate = eh.audit(table, **options).details["gate"]
    [check] = [check for check in gate["checks"] if check["verdict"] != "pass"]
    assert (gate["verdict"], gate["rows_needed"]) == ("inconclusive", None)
    assert (check["metric"], check["group"]) == ("tpr_gap", ["c"])


def test_failure_outweighs_an_open_check():
    assert (
        verdict(run_gap_gate(build_count_table(a=(1000, 2000), b=(100, 1000), c=(1, 2)))) == "fail"
    )


def test_categories_left_out_on_request_are_not_gated():
    table = build_count_table(a=(1000, 2000), b=(1000, 2000), c=(0, 30))
    assert verdict(run_ratio_gate(table)) == "fail"
    assert verdict(run_ratio_gate(table, exclude_small=True)) == "pass"
    alone = run_ratio_gate(build_count_table(a=(1000, 2000), c=(0, 30)), exclude_small=True)
    assert verdict(alone) == "inconclusive"


def test_gated_metric_is_computed_though_not_asked_for():
    table = build_count_table(a=(1000, 2000), b=(400, 2000))
    assert (
        verdict(eh.audit(table, outcome="y", metrics="rate", gate="raw_gap=0.1", **ROLES)) == "fail"
    )


def test_pay_is_gated_in_units_or_in_per_cent():
    table = {"g": [*"aabb"], "y": [49_000, 51_000, 46_000, 48_000], "n": [100] * 4}
    limits = {"raw_gap": 5_000, "raw_gap_percent": 5}
    gate = eh.audit(table, outcome="y", metrics="rate", gate=limits, **ROLES).details["gate"]
    assert [check["verdict"] for check in gate["checks"]] == ["pass", "fail"]


def test_stricter_of_two_limits_holds():
    texts = ["equalized_odds=0.1", " tpr_gap = 0.05", "impact_ratio=0.9", "impact_ratio=0.8"]
    limits = parse_limits(texts, ["tpr_gap", "fpr_gap", "impact_ratio"])
    assert limits == {"tpr_gap": 0.05, "fpr_gap": 0.1, "impact_ratio": 0.9}


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("tpr=0.1", "cannot limit 'tpr'.*Choose from: tpr_gap"),
        ("tpr_gap", "largest size allowed"),
        ("tpr_gap=-0.1", "above 0"),
        ("tpr_gap=nan", "above 0"),
        ("tpr_gap=5", "five points is tpr_gap=0.05"),
        ("raw_gap=1", "nothing could fail"),
        ({"tpr_gap": None}, "above 0"),
        ("impact_ratio=80", "between 0 and 1"),
    ],
)
def test_invalid_gate_is_rejected(gate, message):
    with pytest.raises(eh.InputError, match=message):
        parse_limits(gate, ["tpr", "tpr_gap", "raw_gap", "impact_ratio"])


@pytest.mark.parametrize(("second", "status"), [((990, 2000), 0), ((90, 2000), 3), ((4, 9), 4)])
def test_exit_statuses(second, status, tmp_path):
    build_count_table(a=(1000, 2000), b=second).write_csv(tmp_path / "t.csv")
    command = (
        "-m evenhand impact t.csv --decision y --sensitive g --counts n --gate impact_ratio=.8"
        " --no-adverse"
    )
    run = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True)
    assert run.returncode == status


def build_two_years(rate_now):
    """Group b is selected as often as a in 2024, and at `rate_now` in 2025."""
    years = {2024: 2000, 2025: round(4000 * rate_now)}
    return pl.concat(
        build_count_table(a=(2000, 4000), b=(hits, 4000)).with_columns(year=year)
        for year, hits in years.items()
    )


@pytest.mark.parametrize(("rate_now", "expected"), [(0.5, "pass"), (0.25, "fail")])
def test_impact_can_limit_the_change_in_a_ratio(rate_now, expected):
    options = {"by": "year", "baseline": 2024, "gate": "impact_ratio_change=0.2"}
    result = eh.impact(build_two_years(rate_now), decision="y", adverse=False, **ROLES, **options)
    [check] = result.details["gate"]["checks"]
    assert check["estimate"] == pytest.approx(rate_now / 0.5 - 1)
    assert verdict(result) == expected
    assert "Gate: impact ratio, change within ±0.2" in repr(result)


@pytest.mark.parametrize("name", ["regression_gap", "cmi", "parity", "pooled_impact_ratio"])
def test_change_that_is_never_estimated_cannot_be_limited(name):
    with pytest.raises(eh.InputError, match=f"cannot limit '{name}_change'"):
        parse_limits(f"{name}_change=0.1", [name], allows_changes=True)


@pytest.mark.parametrize("name", ["standardised_difference", "adjusted_odds_ratio_change"])
def test_unbounded_metric_accepts_limit_over_one(name):
    assert parse_limits(f"{name}=1.5", [name.removesuffix("_change")], allows_changes=True) == {
        name: 1.5
    }


def test_higher_harmful_score_is_reported_as_worse():
    scores = [index / 100 for index in range(1000)]
    lower = [item - 1 for item in scores]
    table = pl.DataFrame({"g": ["a"] * 1000 + ["b"] * 1000, "risk": scores + lower})
    options = {"reference": "a", "adverse": True, "gate": "standardised_difference=0.9"}
    text = " ".join(repr(eh.impact(table, score="risk", sensitive="g", **options)).split())
    assert "The gate passes * " in text
    assert "g = a is worse off" in text and "g = b is worse off" not in text
