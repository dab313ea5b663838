"""Outcomes, predictions, decisions, weights, counts and clusters."""

import numpy as np
import pytest

from evenhand import InputError


@pytest.mark.parametrize("positive", [None, 1, 1.0, "1", "1.0", True, "TRUE", np.int64(1)])
@pytest.mark.parametrize(
    "column",
    [[0, 1], [0.0, 1.0], [False, True], ["no", "Yes"], ["N", "Y"], ["F", "T"], ["0", "1.0"]],
)
def test_boolean_spellings_are_binary(column, positive, around, read):
    table = read(around(y=column), positive=positive)
    assert table.value_columns["outcome"].kind == "binary"
    assert table.load_rows().values["outcome"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("role", "column", "positive", "kind", "expected"),
    [
        ("outcome", ["no", "yes"], "NO", "binary", [1, 0]),
        ("outcome", [0, 1], 0, "binary", [1, 0]),
        ("outcome", [-1, 1], None, "binary", [0, 1]),
        ("outcome", ["yes", "Y", "no", "None"], None, "binary", [1, 1, 0]),
        ("outcome", ["hired", "not", "NA"], "Hired", "binary", [1, 0]),
        ("outcome", [1, 2, 3], None, "continuous", [1, 2, 3]),
        ("outcome", [1, 2, 3], "2", "binary", [0, 1, 0]),
        ("outcome", ["c", "a", "b", "b"], None, "classes", [1, 2, 0, 0]),
        ("outcome", ["c", "a", "b", "b"], "a", "binary", [0, 1, 0, 0]),
        ("decision", [0, 0], None, "binary", [0, 0]),
        ("decision", ["yes", "yes"], None, "binary", [1, 1]),
        ("decision", ["rejected", "rejected"], "hired", "binary", [0, 0]),
        ("prediction", [0.2, 0.8], None, "continuous", [0.2, 0.8]),
        ("prediction", [1, 2, 3], 2, "continuous", [1, 2, 3]),
        ("prediction", ["deny", "grant"], "grant", "binary", [0, 1]),
        ("score", [3, 7], 7, "continuous", [3, 7]),
        ("target", [0.5, 0.5], None, "continuous", [0.5, 0.5]),
    ],
)
def test_kind_is_inferred_from_role_and_values(
    role, column, positive, kind, expected, around, read
):
    table = read(around(y=column), values={role: "y"}, positive=positive)
    variable = table.value_columns[role]
    assert (variable.kind, variable.minimum, variable.maximum) == (
        kind,
        min(expected),
        max(expected),
    )
    assert table.load_rows().values[role].tolist() == expected


@pytest.mark.parametrize(
    ("outcome", "positive", "prediction", "expected"),
    [
        (["low", "high"], "high", ["HIGH", "low"], [1, 0]),
        (["low", "high"], "high", ["low", "low"], [0, 0]),
        (["low", "high"], "high", [True, False], [1, 0]),
        (["low", "high"], "low", [1, 0], [1, 0]),
        (["no", "yes"], "no", [1, 0], [0, 1]),
        ([0, 1], 0, [0, 1], [1, 0]),
        ([1, 2], 1, [1, 2], [1, 0]),
        ([1, 2], 2, [0, 1], [0, 1]),
        ([0, 1], None, [0.0, 0.5], [0, 0.5]),
        (["a", "b", "c"], None, ["c", "d", "a"], [2, 3, 0]),
        (["a", "b", "c"], "c", ["c", "d", "a"], [1, 0, 0]),
        ([1, 2, 3], 3, [1, 3, 2], [1, 3, 2]),
    ],
)
def test_prediction_uses_outcome_encoding(outcome, positive, prediction, expected, around, read):
    roles = {"values": {"prediction": "p", "outcome": "y"}, "positive": positive}
    assert (
        read(around(y=outcome, p=prediction), **roles).load_rows().values["prediction"].tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("role", "column", "positive", "message"),
    [
        ("outcome", ["<=50K", ">50K"], None, "'<=50K', '>50K'. Which counts as 1"),
        ("outcome", [1, 2], None, "'1', '2'. Which"),
        ("decision", ["F", "F"], None, "has the values 'F'. Which"),
        ("outcome", ["hired", "not"], "hird", "never occurs.*Did you mean 'hired'"),
        ("prediction", [0, 1], "hired", "never occurs"),
        ("outcome", [1, 1], None, "'y' is constant"),
        ("outcome", ["yes", "Y"], None, "'y' is constant"),
        ("outcome", [None, None], None, "No row can be used: 2 rows with a missing outcome"),
        ("outcome", ["0", "1", "pending"], 1, "row 3: 'pending' is not a number"),
        ("outcome", list(range(200)), 1, "more than 100 classes"),
        ("score", ["good", "bad"], None, "'good' is not a number"),
    ],
)
def test_invalid_values_raise_input_error(role, column, positive, message, around, read):
    with pytest.raises(InputError, match=message):
        read(around(y=column), values={role: "y"}, positive=positive)


def test_prediction_label_absent_from_outcome_is_rejected(around, read):
    frame = around(y=["low", "high"], p=["low", "hi"])
    with pytest.raises(InputError, match="'p' has 'hi', but the outcome 'y' has 'low', 'high'"):
        read(frame, values={"outcome": "y", "prediction": "p"}, positive="high")


def test_dropped_rows_are_counted_by_reason(around, read):
    frame = around(
        sex=["F", "M", "F", "M", None, "X"],
        y=[0, 1, None, 1, 1, 1],
        p=[0.1, 0.2, None, None, 0.5, 0.6],
        n=[2, 3, None, 1, 4, 0],
    )
    table = read(frame, values={"outcome": "y", "prediction": "p"}, counts="n")
    reasons = ["zero count", "missing outcome", "missing prediction", "missing group"]
    assert table.run_record["rows_dropped"] == dict.fromkeys(reasons, 1)
    assert (table.run_record["rows_read"], table.row_count, table.sample_count) == (6, 2, 5)
    assert (table.groupings[0].sample_counts, table.groupings[0].unknown_count) == ((3, 2), 4)


def test_counts_give_same_encoding_as_expanded_table(around, read):
    frame = around(x=["a", "a", "b", "c"], n=[1, 1, 5, 0])
    aggregated, expanded = (
        read(frame, counts="n"),
        read(frame[np.repeat(range(4), frame["n"])].drop("n")),
    )
    assert (aggregated.features, aggregated.groupings) == (expanded.features, expanded.groupings)


@pytest.mark.parametrize("ids", [["aB", "Ab", "aB"], [2**60, 2**60 + 1, 2**60], [7.0, 3.0, 7.0]])
def test_similar_cluster_ids_stay_distinct(ids, around, read):
    assert read(around(c=ids), cluster="c").load_rows().sample.clusters.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("role", "column", "message"),
    [
        ("weights", [1, -1], "row 2: the weight is negative"),
        ("weights", [1, None], "row 2: the weight is missing"),
        ("weights", ["1", "heavy"], "row 2: 'heavy' is not a number"),
        ("weights", [0, 0], "No row can be used: 2 rows with a zero weight"),
        ("counts", [1.0, 1.5], "row 2: the count is not a whole number"),
        ("counts", [1, -1], "row 2: the count is negative"),
        ("cluster", ["a", None], "row 2: the cluster is missing"),
        ("cluster", ["a", "a"], "All rows are in one cluster"),
    ],
)
def test_invalid_design_column_raises_input_error(role, column, message, around, read):
    with pytest.raises(InputError, match=message):
        read(around(w=column), **{role: "w"})
