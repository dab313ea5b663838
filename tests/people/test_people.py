import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh


def make_payroll(row_count=1500, title_count=100, seed=0):
    """Return the table and its group-neutral log pay. Women get 6% less, in lower-paid titles."""
    rng = np.random.default_rng(seed)
    title, tenure = rng.integers(title_count, size=row_count), rng.integers(30, size=row_count)
    level = rng.normal(0, 0.1, title_count)[title] + 0.2 * (title % 5)
    is_woman = rng.random(row_count) < expit(1.2 - 3 * level)
    neutral = 10.5 + level + 0.1 * np.sqrt(tenure)
    table = {
        "employee_id": [f"{number:05}" for number in range(row_count)],
        "sex": np.where(is_woman, "F", "M"),
        "title": [f"title {code}" for code in title],
        "department": [f"department {code % 5}" for code in title],
        "tenure": tenure,
        "pay": np.exp(neutral - 0.06 * is_woman + rng.normal(0, 0.05, row_count)).round(),
    }
    return pl.DataFrame(table), neutral - 0.06 * is_woman.mean()


def compare_people(table, **options):
    roles = {"pay": "pay", "sensitive": "sex", "features": ["title", "department", "tenure"]}
    return eh.pay(table, people=True, jobs=1, **roles | options).people


def test_expected_pay_is_accurate_and_group_neutral():
    table, neutral = make_payroll()
    people = compare_people(table)
    errors = np.log(people["expected"].to_numpy()) - neutral
    assert errors.std() < 0.018
    is_woman = (table["sex"] == "F").to_numpy()
    assert abs(errors[is_woman].mean() - errors[~is_woman].mean()) < 0.004
    assert people["residual"].to_numpy() == pytest.approx(table["pay"] - people["expected"])


@pytest.mark.parametrize("year_count", [1, 3])
def test_expected_pay_is_out_of_fold(year_count):
    table = make_payroll(900, 200)[0]
    table = pl.concat(table.with_columns(year=2020 + year) for year in range(year_count))
    reduced = table.with_columns(
        pl.col("pay") * pl.when(employee_id="00007").then(0.6).otherwise(1)
    )
    before, after = (compare_people(frame).row(7, named=True) for frame in (table, reduced))
    assert after["expected"] == pytest.approx(before["expected"], rel=0.01)
    assert after["unusually_low"]


def test_singleton_title_is_shrunk_and_flagged():
    table, neutral = make_payroll()
    person = compare_people(table.with_columns(table["title"].scatter(3, "new"))).row(3, named=True)
    assert np.log(person["expected"]) == pytest.approx(neutral[3], abs=0.25)
    assert (person["alone_in"], person["unusually_low"]) == ("title", None)
    assert person["matched_outside"] == "title"


def test_comparators_are_nearest_in_other_group(tmp_path):
    table = make_payroll(title_count=20)[0]
    table.write_csv(tmp_path / "staff.csv")
    people = compare_people(tmp_path / "staff.csv", where="tenure > 2")
    queries, comparators = table[people["row"]], table[people["comparator_1"]]
    assert queries["employee_id"].equals(people["employee_id"])
    assert comparators["employee_id"].equals(people["employee_id_1"])
    assert (queries["sex"] != comparators["sex"]).all()
    assert queries["title"].equals(comparators["title"])
    pairs = queries.join(queries, on="title").filter(pl.col("sex") != pl.col("sex_right"))
    min_distances = pairs.group_by("employee_id").agg(
        (pl.col("tenure") - pl.col("tenure_right")).abs().min()
    )
    assert (queries["tenure"] - comparators["tenure"]).abs().mean() < 1.05 * min_distances[
        "tenure"
    ].mean()


@pytest.mark.parametrize(
    "coding", [{"positive": "denied", "adverse": True}, {"positive": "approved"}]
)
def test_refusals_are_sorted_by_absolute_residual(coding):
    rng, row_count = np.random.default_rng(1), 4000
    minority, score = rng.random(row_count) < 0.3, rng.normal(size=row_count)
    product = rng.choice(["home", "car"], row_count)
    risk = -1.5 - 2 * score + 1.5 * (product == "car")
    denied = rng.random(row_count) < expit(risk + 0.5 * minority)
    loans = pl.DataFrame(
        {
            "race": np.where(minority, "B", "A"),
            "score": score,
            "product": product,
            "action": np.where(denied, "denied", "approved"),
        }
    )
    roles = {"outcome": "action", "sensitive": "race", "metrics": "raw_gap", "jobs": 1}
    people = eh.audit(loans, **roles, **coding, people=True).people
    refusals = people.head(denied.sum())
    rows, matches = refusals["row"].to_numpy(), refusals["comparator_1"].to_numpy()
    assert denied[rows].all()
    assert 1 - refusals["residual"].abs().to_numpy() == pytest.approx(
        expit(risk + 0.15)[rows], abs=0.08
    )
    assert refusals["residual"].abs().is_sorted(descending=True)
    assert not (denied | minority)[matches].any()
    assert (product[rows] == product[matches]).all()
    assert np.abs(score[rows] - score[matches])[:100].max() < 0.05


def test_people_table_is_optional_and_validates_input():
    table = make_payroll(200, 5)[0]
    assert eh.pay(table, pay="pay", sensitive="sex", jobs=1).people is None
    with pytest.raises(eh.InputError, match="no feature to compare people by"):
        compare_people(table.select("sex", "pay"), features=[])
    with pytest.raises(eh.InputError, match="an amount, or yes or no"):
        eh.audit(
            table.drop("title"), outcome="department", sensitive="sex", metrics="rate", people=True
        )
