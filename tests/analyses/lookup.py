"""Helpers that look up rows of a result, compare results and build tables of counts."""

import polars as pl
import pytest

NUMERIC_FIELDS = (
    "estimate",
    "se",
    "low",
    "high",
    "p_value",
    "simultaneous_low",
    "simultaneous_high",
)


def get_row(result, metric, *group, outcome_class=None):
    """Return the only row of `result` for `metric`, the labels `group` and `outcome_class`."""
    key = metric, group, outcome_class
    [row] = [row for row in result.rows if (row.metric, row.group, row.outcome_class) == key]
    return row


def render_text(result):
    """Return the terminal summary of `result`, with whitespace collapsed."""
    return " ".join(repr(result).split())


def assert_same_rows(result, other, tolerance=1e-8, fields=(*NUMERIC_FIELDS, "n", "note")):
    """Assert that the rows have equal subjects, and `fields` that agree within `tolerance`."""
    assert len(result.rows) == len(other.rows) > 0
    names = ("metric", "attribute", "group", "reference", "outcome_class", *fields)
    for pair in zip(result.rows, other.rows, strict=True):
        actual, expected = ({name: getattr(row, name) for name in names} for row in pair)
        numbers = {
            name: pytest.approx(value, abs=tolerance, rel=tolerance)
            for name, value in expected.items()
            if isinstance(value, float)
        }
        assert actual == expected | numbers


def build_count_table(**groups):
    """Return a table with columns g, y and n, from each group's (selected count, size)."""
    rows = [
        (group, decision, count)
        for group, (selected_count, size) in groups.items()
        for decision, count in ((1, selected_count), (0, size - selected_count))
        if count
    ]
    return pl.DataFrame(rows, ["g", "y", "n"], orient="row")
