"""Names are only text: with roles declared, no number depends on them."""

import re

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import evenhand as eh
from evenhand._report.html import render_report
from tests.questions.helpers import PAY_ROLES, draw_payroll, get_text

LABELS = {
    "sex": ["Female", "Male"],
    "title": ["Clerk", "Nurse", "Guard"],
    "site": ["Bonn", "Linz", "Graz"],
}
LABELS["status"] = ["Rejected", "Hired"]


def draw_named_table(seed):
    """`title` and `site` have equal level sizes, so that only their contents can order them."""
    rng, row_count = np.random.default_rng(seed), 240
    person = np.arange(row_count) % 120
    codes = {"sex": rng.integers(2, size=120)[person]}
    codes |= {name: rng.permutation(np.arange(row_count) % 3) for name in ("title", "site")}
    tenure = rng.uniform(0, 20, row_count)
    index = tenure / 10 + codes["title"] / 2 + codes["sex"] / 3
    codes["status"] = 1 * (rng.random(row_count) < expit(index - 1.5))
    numbers = {"employee_id": person, "tenure": tenure, "store": rng.integers(4, size=row_count)}
    numbers["salary"] = 40_000 * np.exp(index / 5 + rng.normal(0, 0.05, row_count))
    return codes, numbers


def list_numbers(analysis, seed, rename):
    codes, numbers = draw_named_table(seed)
    columns = {
        name: [rename(LABELS[name][code]) for code in column_codes]
        for name, column_codes in codes.items()
    }
    table = {rename(name): column for name, column in (columns | numbers).items()}
    roles = {
        "sensitive": "sex",
        "reference": "Male",
        "person": "employee_id",
        "categorical": "store",
    }
    roles |= {
        "amount": {"outcome": "salary"},
        "decision": {"outcome": "status", "positive": "Hired"},
        "pay": {"pay": "salary", "by": "site"},
        "impact": {"decision": "status", "positive": "Hired", "by": "site"},
    }[analysis]
    options = {key: rename(value) for key, value in roles.items()} | {"adverse": False, "jobs": 1}
    if analysis != "impact":
        options["features"] = list(map(rename, ["title", "site", "store", "tenure"]))
    result = getattr(eh, analysis, eh.audit)(table, **options)
    original = {rename(label): label for labels in LABELS.values() for label in labels}
    numbers = {}
    for row in result.rows:
        labels = [original[label] for label in (*(row.group or ()), *(row.stratum or ()))]
        for field in ("estimate", "low", "high", "p_value", "n"):
            if (value := getattr(row, field)) is not None:
                numbers[row.metric, row.outcome_class, *labels, field] = value
    return numbers


@pytest.mark.parametrize("analysis", ["amount", "decision", "pay", "impact"])
@settings(max_examples=3)
@given(seed=st.integers(0, 1_000))
def test_opaque_names_give_the_same_numbers(analysis, seed):
    tokens, rng = {}, np.random.default_rng(seed)

    def obscure(name):
        return tokens.setdefault(name, "q" + "".join(rng.choice(list("bcdfghjk"), 8)))

    named, opaque = list_numbers(analysis, seed, str), list_numbers(analysis, seed, obscure)
    assert opaque == pytest.approx(named, rel=1e-6, abs=1e-9)


def test_feature_names_are_printed_as_written():
    rng = np.random.default_rng(0)
    is_woman = rng.random(600) < 0.5
    first, second = rng.normal(-1.0 * is_woman), rng.normal(-0.8 * is_woman)
    table = {"sex": np.where(is_woman, "F", "M"), "(x1)": first, "skills and effort": second}
    table["pay"] = 50 + 3 * first + 2 * second**2 + rng.normal(size=600)
    result = eh.audit(table, features=list(table)[1:3], explain=True, jobs=1, **PAY_ROLES)
    assert re.search(r"parts? (in|of) that (is|are those of) \(x1\)", get_text(result))
    assert "skills and effort" in render_report(result)
    assert "effort and skills" not in render_report(result) + result.to_json()


def test_header_with_a_line_break_is_accepted_as_suggested(tmp_path):
    draw_payroll()[0].rename({"pay": "Base\npay"}).write_csv(tmp_path / "t.csv")
    with pytest.raises(eh.InputError) as raised:
        eh.audit(tmp_path / "t.csv", outcome="Basepay", sensitive="sex")
    suggestion = re.search(r"Did you mean '(.*?)'\?", str(raised.value))[1]
    result = eh.audit(tmp_path / "t.csv", outcome=suggestion, sensitive="sex", metrics="rate")
    assert result.run["values"]["outcome"]["name"] == "Base\npay"


def test_feature_with_a_value_for_each_person_is_named_as_the_cause():
    table = draw_payroll(200)[0].with_columns(badge=pl.format("b{}", pl.int_range(200)))
    result = eh.audit(table, features=["tier", "badge"], metrics="adjusted_gap", **PAY_ROLES)
    assert "the feature 'badge' has another value for nearly every person" in result.rows[0].note


@pytest.mark.parametrize("cached", ["", 0, 7])
def test_formula_without_cached_value_raises_input_error(cached, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([["sex", "pay", "extra"], ["F", 5], ["M", 6], ["M", 8]]):
            sheet.write_row(index, 0, row)
        sheet.write(1, 2, 3)
        sheet.write_formula(2, 2, "=B3+1", None, cached)
    assert eh.audit(tmp_path / "t.xlsx", exclude="extra", **PAY_ROLES).run["rows_used"] == 3
    if cached:
        assert eh.audit(tmp_path / "t.xlsx", **PAY_ROLES).run["features"] == ["extra"]
    else:
        with pytest.raises(eh.InputError, match=r"'extra' .* never computed, as in cell C3"):
            eh.audit(tmp_path / "t.xlsx", **PAY_ROLES)


def test_labels_replace_codes_in_every_output(tmp_path):
    table = (
        draw_payroll()[0]
        .rename({"sex": "SEX"})
        .with_columns(pl.col("SEX").replace({"M": "1", "F": "2"}))
    )
    labels = {"sex": {2: "Women", 1: "Men"}, "tier": {"G0": "Entry", "tier": "Pay grade"}}
    options = {"outcome": "pay", "sensitive": "SEX", "reference": 1, "by": "tier", "jobs": 1}
    result = eh.audit(table, labels=labels, gate={"raw_gap_percent": 1}, **options)
    result.save(tmp_path / "r.json")
    for text in (get_text(result), render_report(eh.load(tmp_path / "r.json"))):
        assert "Women" in text and "Pay grade" in text
        assert not re.search("SEX = [12]", text)
    assert {row.group for row in result.rows} >= {("1",), ("2",)}
    with pytest.raises(eh.InputError, match="no column 'sexe', given as labels"):
        eh.audit(table, labels={"sexe": "Sex"}, **options)
