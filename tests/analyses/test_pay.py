import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from evenhand._cli import main
from evenhand._metrics.catalog import QUARTILES

ROLES = {"pay": "pay", "sensitive": "sex", "jobs": 1}


def draw_staff(size=400, seed=0):
    rng = np.random.default_rng(seed)
    woman, family = rng.random(size) < 0.6, rng.choice(["Office", "Sales", "Works"], size)
    grade = rng.binomial(4, np.where(woman & (family == "Office"), 0.3, 0.5))
    pay = 30_000 * 1.2**grade * rng.lognormal(0, 0.03, size)
    return pl.DataFrame(
        {
            "sex": np.where(woman, "F", "M"),
            "family": family,
            "grade": grade,
            "pay": (pay * np.where(woman & (family == "Sales"), 0.8, 1)).round(),
            "bonus": (rng.random(size) < 0.6) * rng.lognormal(7 - woman / 4, 1).round(),
        }
    )


def get_figures(result, stratum=None):
    rows = (r for r in result.rows if r.group == ("F",) and r.stratum == stratum)
    return {row.outcome_class or row.metric: row.estimate for row in rows}


def compute_expected_figures(table, sex="sex", pay="pay", bonus="bonus"):
    actual, women = {}, pl.col(sex) == "F"
    for kind, column, among in (
        ("pay", pay, table),
        ("bonus", bonus, table.filter(pl.col(bonus) > 0)),
    ):
        for average in ("mean", "median"):
            values, men = (getattr(among.filter(f)[column], average)() for f in (women, ~women))
            actual[f"{average}_{kind}_gap"] = 100 * (men - values) / men
    ranked = table.with_columns(woman=women.mean().over(pay)).sort(pay)["woman"].to_numpy()
    bands = 4 * np.arange(len(ranked)) // len(ranked)
    actual |= {name: ranked[bands == band].mean() for band, name in enumerate(QUARTILES)}
    return actual | {"bonus_share": (table.filter(women)[bonus] > 0).mean()}


def assert_figures(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_figures_match_direct_computation():
    table = draw_staff(403)
    result = eh.pay(table, bonus="bonus", by="family", **ROLES)
    assert_figures(get_figures(result), compute_expected_figures(table))
    for name, part in table.group_by("family"):
        assert_figures(get_figures(result, name), compute_expected_figures(part))


def test_county_payroll_figures(real_data):
    table = pl.read_csv(real_data / "county_payroll.csv")
    result = eh.pay(table, pay="salary", bonus="overtime", sensitive="gender", features=[], jobs=1)
    assert_figures(
        get_figures(result), compute_expected_figures(table, "gender", "salary", "overtime")
    )


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(10, 14), st.integers(1, 9)), min_size=6, max_size=14))
def test_counts_match_expanded_rows_with_ties(cells):
    pay, counts = zip(*cells, strict=True)
    sex = ["FM"[index % 2] for index in range(len(pay))]
    table = pl.DataFrame({"sex": sex, "pay": pay, "bonus": pay, "n": counts})
    people = table[np.repeat(np.arange(len(pay)), counts)].drop("n")
    for data, design in ((table, {"counts": "n"}), (people.reverse(), {})):
        assert_figures(
            get_figures(eh.pay(data, bonus="bonus", **design, **ROLES)),
            compute_expected_figures(people),
        )


def test_category_is_flagged_and_its_gap_divided():
    result = eh.pay(draw_staff(3000), by="family", features="grade", **ROLES)
    flags = {item["stratum"][0]: item["flagged"] for item in result.details["pay"]["categories"]}
    assert flags == {"Office": True, "Sales": True, "Works": False}
    like = [get_figures(result, (name,))["adjusted_gap_percent"] for name in ("Office", "Sales")]
    assert like == pytest.approx([0, -20], abs=0.7)
    assert "2 of 3 categories have a gap of 5% or more" in repr(result)


def test_exactly_five_per_cent_is_flagged_either_way():
    pay = [95, 100] * 3 + [105, 100] * 3 + [95.1, 100] * 3
    table = pl.DataFrame(
        {"sex": list("FM") * 9, "pay": pay, "job": np.repeat([*"abc"], 6)}, strict=False
    )
    categories = eh.pay(table, by="job", **ROLES).details["pay"]["categories"]
    assert [item["flagged"] for item in categories] == [True, True, False]


def test_pay_is_divided_by_hours():
    table = draw_staff().with_columns(hours=pl.when(sex="F", grade=1).then(0.5).otherwise(1.0))
    paid = table.with_columns(pay=pl.col("pay") * pl.col("hours"), annual_pay="pay")
    result = eh.pay(paid, hours="hours", **ROLES)
    assert get_figures(result) == pytest.approx(get_figures(eh.pay(table.drop("hours"), **ROLES)))
    assert result.run["features"] == []
    with pytest.raises(eh.InputError, match="already per hour or full-time"):
        eh.pay(table.rename({"pay": "hourly"}), **ROLES | {"pay": "hourly"}, hours="hours")


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("pay", 0, "zero or negative in 2 rows, first in data row 8"),
        ("pay", -5, "zero or negative"),
        ("pay", 17.5, "mix hourly rates with monthly or annual salaries.*2 rows"),
        ("bonus", None, "blank in 2 rows.*and 0 in others"),
    ],
)
def test_invalid_amounts_are_rejected(column, value, message):
    table = draw_staff()
    table = table.with_columns(table[column].scatter([7, 9], value))
    with pytest.raises(eh.InputError, match=message):
        eh.pay(table, bonus="bonus", **ROLES)


def test_blanks_alone_mean_no_bonus_and_an_executive_is_no_error():
    table = draw_staff()
    table = table.with_columns(table["pay"].scatter(0, 2e7))
    blank = table.with_columns(pl.col("bonus").replace(0, None))
    assert_figures(
        get_figures(eh.pay(blank, bonus="bonus", **ROLES)), compute_expected_figures(table)
    )
    nobody = eh.pay(table.with_columns(bonus=0), bonus="bonus", **ROLES)
    assert "nobody with a bonus" in next(r for r in nobody.rows if "bonus" in r.metric).note


def test_amounts_of_under_three_people_are_suppressed():
    table = draw_staff()
    table = table.with_columns(table["sex"].scatter([0, 1], "X"))
    result = eh.pay(table, bonus="bonus", by="family", **ROLES)
    assert {row.estimate for row in result.rows if row.group == ("X",) and row.stratum is None} == {
        None
    }
    assert get_figures(result)["median_pay_gap"] is not None


def test_small_category_does_not_suppress_others():
    table = draw_staff()
    table = table.with_columns(table["family"].scatter([0, 1], "Board"))
    categories = eh.pay(table, by="family", **ROLES).details["pay"]["categories"]
    assert [item["stratum"] for item in categories if item["flagged"] is None] == [["Board"]]


def test_command_writes_a_report_and_people_and_loads_no_learner(tmp_path):
    draw_staff().with_row_index("employee_id").write_csv(tmp_path / "staff.csv")
    words = "pay staff.csv --pay pay --bonus bonus --sensitive sex --by family --jobs 1"
    words += " --features grade --people people.xlsx --output pay.json"
    script = f"import sys, evenhand._cli as c; c.main({words!r}.split()); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert not {"sklearn", "xgboost"} & {*loaded.split()}
    assert pl.read_excel(tmp_path / "people.xlsx").columns[:2] == ["row", "employee_id"]
    assert main(["show", str(tmp_path / "pay.json"), "--output", str(tmp_path / "pay.html")]) == 0
    page = (tmp_path / "pay.html").read_text()
    assert (
        page.index('id="statutory"') < page.index('id="quartiles"') < page.index('id="categories"')
    )
    assert "log loss" not in page


def test_study_and_a_plan_name_a_gap_that_the_average_hides():
    table = draw_staff(900).drop("bonus")
    study = " ".join(repr(eh.pay(table, features=["family", "grade"], **ROLES)).split())
    assert re.search(r"Where family is Sales, it is (19|20)\.\d% lower like for like", study)
    given = {"outcome": "pay", "sensitive": "sex", "limit": {"adjusted_gap_percent": 10}, "jobs": 1}
    given["features"] = ["family", "grade"]
    warning = "The plan does not even out the gap where family is Sales"
    assert warning in " ".join(repr(eh.remedy(table, **given)).split())
    assert warning not in " ".join(repr(eh.remedy(table, **given, by="family")).split())


def test_category_shows_a_group_that_is_too_small_to_compare_like_for_like():
    table = draw_staff().drop("bonus").with_row_index()
    few = pl.col("index").is_in(table.filter(family="Works")["index"][:4].to_list())
    table = table.with_columns(sex=pl.when(few).then(pl.lit("X")).otherwise("sex")).drop("index")
    assert "Gaps by category: sex = X" in eh.pay(table, **ROLES, by="family")._repr_html_()


def render_text(result):
    return " ".join(str(result).split())


def test_bonus_figures_say_that_they_lack_people_on_leave():
    table = draw_staff().with_row_index()
    on_leave = pl.col("index") < 5
    blank = table.with_columns(pay=pl.when(~on_leave).then("pay"))
    assert "count people on leave too" in render_text(eh.pay(blank, **ROLES, bonus="bonus"))
    assert "on leave" not in render_text(eh.pay(blank, **ROLES))
    with pytest.raises(eh.InputError, match="count people on leave too"):
        eh.pay(blank.fill_null(0), **ROLES, bonus="bonus")


def test_study_of_basic_pay_says_that_the_directive_tests_total_pay():
    table = draw_staff().rename({"pay": "basic"})
    text = render_text(
        eh.pay(table, pay="basic", bonus="bonus", sensitive="sex", by="family", jobs=1)
    )
    assert "The pay gaps are in basic, with no bonus added" in text


def test_unclear_gap_says_how_large_it_may_be():
    result = eh.pay(draw_staff().filter(family="Works"), **ROLES, features="grade")
    [gap] = [row for row in result.rows if row.metric == "adjusted_gap_percent"]
    assert f"chance (95% interval {-gap.low:.1f}% lower to {gap.high:.1f}% higher)" in render_text(
        result
    )


def test_plan_says_where_it_raises_the_reference_group():
    ahead = (pl.col("sex") == "F") & (pl.col("family") == "Works")
    table = draw_staff().with_columns(pay=pl.col("pay") * (1 + 0.1 * ahead)).drop("bonus")
    limit = {"adjusted_gap_percent": 2}
    plan = eh.remedy(
        table, outcome="pay", sensitive="sex", by="family", features="grade", limit=limit, jobs=1
    )
    assert "paid less like for like. In Works, that is sex = M." in render_text(plan)
