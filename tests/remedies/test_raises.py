import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.simulate._settings import payroll

ROLES = {"outcome": "pay", "sensitive": "group", "reference": "A", "jobs": 1}
ROLES["features"] = ["title", "rating", "tenure"]
METRIC = "adjusted_gap_percent"


def draw_staff(size=1500, **setting):
    return pl.DataFrame(payroll(40, **{"percent": -6} | setting).draw(size, seed=1))


def audit_raised_payroll(table, raises, metric=METRIC, **options):
    raised = table.with_columns(pl.col("pay") + raises)
    rows = eh.audit(raised, **ROLES, metrics=metric, **options).rows
    return {(row.group[0], *(row.stratum or ())): row.estimate for row in rows}


def test_plan_meets_limit_at_less_than_uniform_cost(tmp_path):
    table = draw_staff()
    result = eh.remedy(table, **ROLES, limit={METRIC: 2})
    plan, people = result.details["remedy"], result.people
    [gap] = audit_raised_payroll(table, people["raise"]).values()
    assert -2 <= gap < -1.7
    assert plan["gaps"][0]["after"] == pytest.approx(gap, abs=1e-6)
    assert plan["gaps"][0]["promised"] == pytest.approx(gap, abs=0.3)
    assert (plan["cost"], plan["people"]) == pytest.approx(
        (people["raise"].sum(), (people["raise"] > 0).sum())
    )
    flat = table.filter(group="B")["pay"].sum() * (
        (100 + gap) / (100 + plan["gaps"][0]["before"]) - 1
    )
    assert plan["cost"] < flat == pytest.approx(plan["flat_cost"], rel=0.06)
    assert 0 == people["raise"].min() == people.filter(group="A")["raise"].max()
    assert people["raise_percent"].max() <= 20
    lifted = people.filter(pl.col("raise_percent").is_between(0.01, 19.9))
    assert np.ptp((lifted["new_pay"] / lifted["expected"]).to_numpy()) < 1e-4
    curve = [point["gap"] for point in plan["curve"]]
    assert curve == sorted(curve)
    assert (curve[0], curve[-1]) == pytest.approx((plan["gaps"][0]["before"], gap), abs=0.3)
    result.save(tmp_path / "plan.json")
    assert "bring the like-for-like gap within 2%" in repr(eh.load(tmp_path / "plan.json"))


def test_plan_meets_limit_in_every_group_and_category():
    table = draw_staff(2400, groups=3, shape="curved").with_columns(site=pl.int_range(pl.len()) % 3)
    table = table.with_columns(pl.col("pay") * pl.when(site=0, group="B").then(1.13).otherwise(1))
    result = eh.remedy(table, **ROLES, by="site", limit={METRIC: 2})
    gaps = audit_raised_payroll(table, result.people["raise"], by="site")
    assert len(gaps) == 8
    assert max(map(abs, gaps.values())) <= 2
    assert gaps["B", "0"] > 1


def test_limit_in_money_with_hours():
    table = draw_staff()
    hours = pl.Series("hours", np.resize([1, 0.5, 1], len(table)))
    paid = table.with_columns(hours, pay=pl.col("pay") * hours)
    people = eh.remedy(paid, **ROLES, hours="hours", limit={"adjusted_gap": 500}).people
    assert -500 <= audit_raised_payroll(table, people["raise"] / hours, "adjusted_gap")["B",] < -300


@pytest.mark.parametrize(
    ("bound", "reason"),
    [({"budget": 200_000}, "budget runs out"), ({"max_raise": 2}, "capped at 2%")],
)
def test_unreachable_limit_gives_reason(bound, reason):
    result = eh.remedy(draw_staff(), **ROLES, limit={METRIC: 1}, **bound)
    plan, people = result.details["remedy"], result.people
    assert not plan["reached"]
    assert reason in plan["gaps"][0]["reason"]
    assert plan["gaps"][0]["before"] < plan["gaps"][0]["after"] < -1
    assert people["raise_percent"].max() <= bound.get("max_raise", 20)
    if "budget" in bound:
        assert 199_900 < people["raise"].sum() <= 200_000


def test_fair_payroll_gets_no_raise():
    result = eh.remedy(draw_staff(percent=0), **ROLES, limit={METRIC: 2})
    assert result.people["raise"].max() == 0
    assert "No raise is needed" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": {"raw_gap_percent": 2}}, "Choose from: adjusted_gap_percent, adjusted_gap.$"),
        ({"limit": {"adjusted_gap": 9, "adjusted_gap_percent": 2}}, "one limit, on adjusted_gap_p"),
        ({"budget": -1}, "budget of 0 or more"),
        ({"use_group": True}, "no part in a plan"),
        ({"outcome": "hired"}, "give prediction"),
        ({"features": "side"}, "no like people"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    table = draw_staff(300).with_columns(hired=(pl.col("tenure") > 9).cast(int), side="group")
    with pytest.raises(eh.InputError, match=message):
        eh.remedy(table, **ROLES | {"limit": {METRIC: 2}} | options)
