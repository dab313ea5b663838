"""Less common ways to write a total, an amount and a date."""

import polars as pl
import pytest

import evenhand as eh
from evenhand._io.text import parse_dates, parse_numbers


@pytest.mark.parametrize("label", ["Grand Total (40)", "Sum of pay", "Avg", "Gesamtergebnis"])
def test_total_row_is_not_a_group(label):
    table = pl.DataFrame({"sex": ["F", "M"] * 20 + [label], "pay": [*range(40, 80), 2_380]})
    result = eh.audit(table, outcome="pay", sensitive="sex")
    assert {row.group for row in result.rows} - {None} == {("F",), ("M",)}


def test_parsers_accept_regional_formats():
    assert parse_numbers(pl.Series(["~12", "Rs. 1,23,000"]), ".").tolist() == [12, 123_000]
    assert parse_numbers(pl.Series(["52.000,- €"]), ",").tolist() == [52_000]
    assert parse_dates(pl.Series(["Feb '70", "1970年01月03日"]), "dmy").tolist() == [31, 2]
