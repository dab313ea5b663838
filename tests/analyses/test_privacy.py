"""No result tells the amount of one or two people, directly or by subtraction."""

import itertools
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

import evenhand as eh
from evenhand._pipeline.disclosure import find_publishable
from evenhand._report.html import render_report

SECRET = 1_234_567.0
PAY = {"outcome": "pay", "jobs": 1}


def payroll(*extra, n=240):
    """Two sexes at three sites, and a person on SECRET for each (sex, site) in `extra`."""
    rng = np.random.default_rng(0)
    sex, site = rng.choice(["F", "M"], n), rng.choice(["north", "south", "east"], n)
    years = rng.uniform(0, 10, n) + 3 * (site == "east") - 3 * (site == "south")
    pay = 40_000 + 2_000 * years + rng.normal(0, 1_000, n)
    people = [*zip(sex, site, years, pay, strict=True), *((*item, 5.0, SECRET) for item in extra)]
    return pl.DataFrame(people, schema=["sex", "site", "years", "pay"], orient="row")


def isolates_small_set(members, people):
    """By ranks: does some combination of the sets hold one or two people and nobody else?"""
    rank = np.linalg.matrix_rank
    few = [[i] for i in np.flatnonzero((people > 0) & (people < 3))]
    few += map(list, itertools.combinations(np.flatnonzero(people == 1), 2))
    members = members * (people > 0)
    return len(members) and any(
        rank(members * ~np.isin(range(len(people)), c)) < rank(members) for c in few
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 1, 2, 3, 40, 40]), min_size=12, max_size=12))
def test_published_sets_are_safe_and_maximal(sizes):
    row, column = np.divmod(np.arange(12), 4)
    sets = np.array(
        [*(row == i for i in range(3)), *(column == j for j in range(4)), *np.eye(12, dtype=bool)]
    )
    people = np.array(sizes, dtype=float)
    shown = find_publishable(sets, people)
    assert not isolates_small_set(sets[shown], people)
    for index in np.flatnonzero(~shown):
        assert isolates_small_set(np.vstack([sets[shown], sets[index]]), people)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("learner", [None, LinearRegression()])
def test_tiny_group_has_its_count_and_no_amount_in_any_output(size, learner):
    table = payroll(*[("X", "north")] * size)
    result = eh.audit(table, sensitive="sex", gate={"raw_gap": 9_000}, learner=learner, **PAY)
    values = [row for row in result.rows if row.group == ("X",)]
    assert {(row.estimate, row.se, row.low, row.p_value) for row in values} == {(None,) * 4}
    assert (values[0].n, values[0].note) == (
        size,
        "not estimable: amounts of under three people are withheld",
    )
    for text in (result.to_json(), repr(result), render_report(result)):
        assert not re.search(r"(?<![\d.])1,?[12]\d\d,?\d\d\d(?!\d)", text)
    # An amount is fitted only by a learner that the user gives.
    fits = [item for item in result.details.get("learners", []) if item["attribute"] is None]
    withheld = [] if learner is None else [([], None)]
    assert [(fit["calibration"], fit["baseline_loss"]) for fit in fits] == withheld


def test_three_people_are_shown():
    result = eh.audit(payroll(*[("X", "north")] * 3), sensitive="sex", metrics="rate", **PAY)
    assert [row.estimate for row in result.rows if row.group == ("X",)] == [SECRET]


@pytest.mark.parametrize("extra", [[("F", "west")], [("F", None)], [("F", "west"), ("M", None)]])
def test_margins_minus_cells_disclose_nobody(extra):
    table = payroll(*extra)
    result = eh.audit(table, sensitive=["sex", "site"], metrics=["rate", "raw_gap"], **PAY)
    shown = [row for row in result.rows if row.estimate is not None]
    sets = [
        np.all([table[c].eq_missing(v) for c, v in zip(row.attribute, row.group, strict=True)], 0)
        for row in shown
    ]
    rank = np.linalg.matrix_rank
    assert rank(np.array(sets)[:, : -len(extra)]) == rank(np.array(sets))
    assert {row.group for row in shown} >= {("F",), ("M",)}
    assert any("subtraction" in note for note in result.notes)


def test_group_withheld_against_subtraction_keeps_its_like_for_like_gap():
    result = eh.audit(payroll(("F", "west")), sensitive=["sex", "site"], **PAY)
    by_site = {(r.metric, r.group[0]): r for r in result.rows if r.attribute == ("site",)}
    [site] = [s for (m, s), r in by_site.items() if m == "rate" and "subtraction" in (r.note or "")]
    assert by_site["raw_gap", site].estimate is None
    assert by_site["adjusted_gap", site].estimate is not None


def test_tiny_reference_group_withholds_every_gap():
    table = payroll(("X", "north"))
    result = eh.audit(table, sensitive="sex", reference="X", metrics=["rate", "raw_gap"], **PAY)
    assert {row.metric for row in result.rows if row.estimate is not None} == {"rate"}


def test_one_person_in_four_years_is_one_person():
    table = payroll(("X", "north")).with_row_index("employee_id")
    result = eh.audit(
        pl.concat([table] * 4), sensitive="sex", cluster="employee_id", metrics="rate", **PAY
    )
    assert [row.estimate for row in result.rows if row.group == ("X",)] == [None]


def test_zero_weight_rows_do_not_count_toward_group_size():
    table = payroll(*[("X", "north")] * 3).with_columns(w=pl.int_range(pl.len()) < 241)
    table = table.cast({"w": pl.Float64})
    result = eh.audit(table, sensitive="sex", weights="w", metrics="rate", **PAY)
    assert [row.estimate for row in result.rows if row.group == ("X",)] == [None]


def test_predicted_amount_is_withheld_too():
    table = payroll(("X", "north")).select("sex", "pay", guess=pl.col("pay") * 0.9)
    result = eh.audit(table, sensitive="sex", prediction="guess", **PAY)
    assert {row.estimate for row in result.rows if row.group == ("X",)} == {None}
    assert [item["group"] for item in result.details["amplification"]] in ([["F"]], [["M"]])


@pytest.mark.parametrize(("usual", "rare"), [(0, 1), (1, 0), (40, 60)])
def test_no_coefficient_rests_on_one_person(usual, rare):
    hours = pl.when(pl.col("pay") == SECRET).then(rare).otherwise(usual)
    table = payroll(("M", "north")).with_columns(hours=hours + 0.0)
    result = eh.audit(table, **PAY, sensitive="sex", features=["years", "hours"], reference="M")
    [entry] = result.details["regression"]
    assert [item["term"] for item in entry["coefficients"]] == ["F", "years"]


def test_min_group_size_and_confidential():
    table = payroll(*[("X", "north")] * 4)
    options = {"sensitive": "sex", "metrics": "rate", **PAY}

    def get_amount(result):
        return next(row.estimate for row in result.rows if row.group == ("X",))

    assert get_amount(eh.audit(table, min_group_size=4, **options)) == SECRET
    assert get_amount(eh.audit(table, min_group_size=5, **options)) is None
    confidential = eh.audit(table[:-3], confidential=True, **options)
    assert get_amount(confidential) == SECRET
    assert repr(confidential).startswith("Confidential")
    assert '<p class="kicker">Confidential' in render_report(confidential)
    with pytest.raises(eh.InputError, match="give confidential instead"):
        eh.audit(table, min_group_size=1, **options)


def test_several_tiny_cells_are_not_isolated_together():
    """Everyone less the large cell is three lone people, who are too few if five are needed."""
    sets, people = np.array([[1, 1, 1, 1], [1, 0, 0, 0]], dtype=bool), np.array([50.0, 1, 1, 1])
    assert find_publishable(sets, people, 3).tolist() == [True, True]
    assert find_publishable(sets, people, 5).tolist() == [True, False]


def test_no_published_total_gives_a_lone_executives_pay():
    staff = payroll().select(
        "sex",
        "years",
        category=pl.lit("Staff"),
        pay=pl.col("pay") * (1 - 0.05 * (pl.col("sex") == "F")),
    )
    executive = pl.DataFrame({"sex": "M", "years": 5.0, "category": "Board", "pay": SECRET})
    table, options = (
        pl.concat([staff, executive]),
        {"sensitive": "sex", "by": "category", "features": "years"},
    )
    limit = {"adjusted_gap_percent": 1}
    plan = eh.remedy(table, limit=limit, **options, **PAY)
    overall = {row.metric: row.estimate for row in plan.rows if row.stratum is None}
    assert (
        plan.details["remedy"]["payroll"],
        overall["mean_pay_gap"],
        overall["explained_gap_percent"],
    ) == (None,) * 3
    assert plan.details["remedy"]["reached"]
    assert "of the payroll" not in render_report(plan)
    study = eh.pay(table, pay="pay", **options)
    assert {row.estimate for row in study.rows if row.metric == "adjusted_gap"} == {None}
    assert next(row.estimate for row in study.rows if row.metric == "mean_pay_gap") is not None
    shown = eh.remedy(table, limit=limit, confidential=True, **options, **PAY)
    assert shown.details["remedy"]["payroll"] == pytest.approx(table["pay"].sum(), rel=0.005)
