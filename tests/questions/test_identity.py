"""Rows that are one person's, paired or duplicated are recognised or asked about."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._io import limits
from tests.analyses.lookup import get_row
from tests.questions.helpers import PAY_ROLES, answer_question, draw_payroll, list_questions

OPTIONS = PAY_ROLES | {"metrics": ["rate", "raw_gap"]}


def draw_panel(key_name):
    """200 people in three years. The first is the only one of their group."""
    people, rng = draw_payroll(200)
    people = people.with_columns(
        pl.Series(key_name, rng.permutation(9_000)[:200]),
        sex=pl.when(pl.int_range(200) == 0).then(pl.lit("X")).otherwise("sex"),
        unit=rng.integers(20, size=200).astype(str),
    )
    years = (people.with_columns(pl.col("pay") + 500 * year, period=year) for year in range(3))
    return pl.concat(years)


def assert_counts_people(result):
    assert sum(get_row(result, "rate", group).n for group in "FMX") == 200
    assert get_row(result, "raw_gap", "F").n == 199
    assert get_row(result, "rate", "X").estimate is None


@pytest.mark.parametrize("name", ["employee_id", "EmpNo", "Personalnummer", "Matricule", "hr_id"])
@pytest.mark.parametrize("cluster", [None, "unit"])
def test_recognised_key_identifies_people(name, cluster):
    result = eh.audit(draw_panel(name), cluster=cluster, **OPTIONS)
    assert (result.run["person"], result.run["cluster"]) == ([name], cluster or name)
    assert_counts_people(result)


@pytest.mark.parametrize("cluster", [None, "unit"])
def test_unrecognised_key_raises_a_question(cluster):
    table = draw_panel("q7")
    result = answer_question(eh.audit, table, "person", cluster=cluster, **OPTIONS)
    assert_counts_people(result)
    assert result.rows == eh.audit(table, person="q7", cluster=cluster, **OPTIONS).rows
    assert get_row(eh.audit(table, person=False, **OPTIONS), "rate", "X").n == 3


def test_person_gives_the_interval_of_a_cluster():
    table = draw_panel("q7")
    results = (eh.audit(table, **OPTIONS, **{key: "q7"}) for key in ("person", "cluster"))
    first, second = (get_row(result, "raw_gap", "F") for result in results)
    assert (first.low, first.high) == pytest.approx((second.low, second.high))


def test_recognised_key_is_read_across_partitions(monkeypatch):
    monkeypatch.setattr(limits, "PARTITION_ROWS", 150)
    assert_counts_people(eh.audit(draw_panel("employee_id"), **OPTIONS))


def test_person_counts_depend_on_metric_and_stratum():
    table = draw_panel("employee_id").with_columns(
        y=pl.col("pay") > 60_000, p=pl.col("pay") > 58_000
    )
    options = {"outcome": "y", "prediction": "p", "sensitive": "sex", "reference": "M"}
    result = eh.audit(table, metrics=["tpr", "raw_gap"], by="period", baseline=0, **options)
    sizes = {(row.metric, row.stratum): row.n for row in result.rows if row.group == ("F",)}
    assert sizes["tpr", None] == table.filter("y", sex="F")["employee_id"].n_unique()
    assert sizes["raw_gap_change", ("2",)] == sizes["raw_gap", ("2",)] == 199


@pytest.mark.parametrize("name", ["employee_id", "q7"])
def test_key_numbered_within_another_column_identifies_people(name):
    table = draw_panel(name)
    person = pl.int_range(600) % 200
    table = table.with_columns((person % 50).alias(name), site=(person // 50).cast(pl.String) + "a")
    if name == "q7":
        result = answer_question(eh.audit, table, "person", **OPTIONS)
    else:
        result = eh.audit(table, **OPTIONS)
        assert eh.audit(table[:200], **OPTIONS).run["person"] == []
    assert result.run["person"] == ["site", name]
    assert_counts_people(result)


def test_non_identifying_keys_set_no_cluster():
    table = draw_panel("employee_id")
    placeholder = [0] * 100 + [*range(1, 501)]
    for data, options in [
        (table, {"where": "period = 1"}),
        (table.rename({"employee_id": "manager_id"}), {}),
        (table.with_columns(employee_id=pl.Series(placeholder)), {}),
    ]:
        assert eh.audit(data, **OPTIONS, **options).run["cluster"] is None


def test_paired_records_raise_a_question():
    rng = np.random.default_rng(0)
    merit = rng.normal(size=300).repeat(2)
    table = {"q7": np.arange(300).repeat(2), "sex": ["F", "M"] * 300}
    table["pay"] = 50 + 5 * merit + rng.normal(size=600)
    result = answer_question(eh.audit, table, "pairing", **OPTIONS)
    differences = table["pay"][::2] - table["pay"][1::2]
    expected = differences.std(ddof=1) / np.sqrt(300)
    assert get_row(result, "raw_gap", "F").se == pytest.approx(expected, rel=0.01)


def test_cluster_numbered_within_another_column_raises_a_question():
    rng, row_count = np.random.default_rng(0), 1_200
    site, unit = rng.integers(12, size=row_count), rng.integers(5, size=row_count)
    table = {"sex": rng.choice(["F", "M"], row_count), "site": site.astype(str), "unit": unit}
    table["pay"] = 50 + rng.normal(size=(12, 5))[site, unit] + rng.normal(size=row_count)
    result = answer_question(eh.audit, table, "cluster", cluster="unit", **OPTIONS)
    crossed = eh.audit(table | {"unit": 5 * site + unit}, cluster="unit", **OPTIONS)
    assert result.run["cluster"] == ["site", "unit"]
    assert get_row(result, "raw_gap", "F").se == pytest.approx(get_row(crossed, "raw_gap", "F").se)
    table["pay"] = 50 + 2 * unit + rng.normal(size=row_count)
    assert list_questions(table, cluster="unit", **OPTIONS) == []


@pytest.mark.parametrize("copied_rows", [40, 200])
def test_duplicated_rows_raise_a_question(copied_rows):
    table = draw_payroll(200)[0]
    copied = pl.concat([table, table[:copied_rows], table[:copied_rows]])
    result = answer_question(eh.audit, copied, "duplicates", **OPTIONS)
    assert result.rows == eh.audit(table, **OPTIONS).rows
    assert result.run["rows_dropped"] == {"duplicate": 2 * copied_rows}
    assert eh.audit(copied, duplicates="keep", **OPTIONS).run["rows_used"] == len(copied)


@pytest.mark.parametrize("segregation", [0.5, 0.9, 1.0])
@pytest.mark.parametrize("step", [1, 50, 2_000])
def test_rows_that_are_equal_by_chance_raise_no_question(step, segregation):
    rng, row_count = np.random.default_rng(step), 2_000
    tier = rng.integers(4, size=row_count)
    is_woman = (tier < 2) == (rng.random(row_count) < segregation)
    pay = step * ((40_000 + 5_000 * tier + rng.normal(0, 800, row_count)) // step)
    table = {"sex": np.where(is_woman, "F", "M"), "tier": tier, "pay": pay}
    assert list_questions(table, **OPTIONS) == []
