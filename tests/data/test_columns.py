"""What a column is read as, and which columns are features."""

import numpy as np
import pandas as pd
import pytest

from evenhand import InputError
from evenhand._data import features
from evenhand._io import limits

NAN = float("nan")
NUMERIC_STRINGS = [str(7 * number) for number in range(40)]


@pytest.mark.parametrize(
    ("strings", "numbers"),
    [
        (["52,000", "1,234,567.5", "12,34,567"], [52_000, 1_234_567.5, 1_234_567]),
        (["$52,000", "-$5", "$-5", "($1,200)", "7"], [52_000, -5, -5, -1_200, 7]),
        (["1.234,5 €", "12.500 €"], [1_234.5, 12_500]),
        (["CHF 1'234.50", "CHF 2"], [1_234.5, 2]),
        (["1\u202f234,5", "−2"], [1_234.5, -2]),
        (["12%", "12.3 %", "0"], [0.12, 0.123, 0]),
        (["0.125", "12.500"], [0.125, 12.5]),
        ([" 1 ", "１２", "1e3", ".5", "+2"], [1, 12, 1_000, 0.5, 2]),
        (["?", "N/A", "", "NA", "None", "#DIV/0!", "-", "3"], [*[NAN] * 7, 3]),
        (["2/1/1970", "31/1/1970", "?"], [1, 30, NAN]),
        (["1/2/1970", "1/31/70 4:05 PM"], [1, 30]),
        (["02-JAN-70", "Friday, January 2nd, 1970", "1970-01-03T23:00:00Z"], [1, 1, 2]),
    ],
)
def test_formatted_numbers_and_dates_are_parsed(strings, numbers, around, read):
    np.testing.assert_array_equal(read(around(x=strings)).load_rows().features[:, 0], numbers)


@pytest.mark.parametrize(
    "strings",
    [
        ["01234", "1234", "90210"],
        ["NA", "None", "EU"],
        ["1", "2", "3+"],
        ["18-24", "25-34"],
        ["12345678901234567", "12345678901234568"],
    ],
)
def test_non_numeric_text_is_categorical(strings, around, read):
    assert read(around(x=strings)).features[0].levels == tuple(strings)


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        (
            [*NUMERIC_STRINGS, "ask Ada"],
            r"'x', data row 41: 'ask Ada' is not a number.*missing=.*categorical=",
        ),
        ([f"2020-01-{day}" for day in range(1, 33)], "row 32: '2020-01-32' is not a date"),
        (["01/02/2024", "03/04/2024"], r"(?s)dates such as '01/02/2024'.*date_order="),
        (["12%", "12"], "row 2: '12' is not in %"),
        (["$12", "€12"], "row 2: '€12' is not in \\$"),
        ([1.0, float("inf")], "'x', data row 2: the value is infinite"),
        (["1", "-inf"], "'x', data row 2: the value is infinite"),
    ],
)
def test_ambiguous_or_invalid_value_raises_input_error(strings, message, around, read):
    with pytest.raises(InputError, match=message):
        read(around(x=strings))


def test_reading_options_resolve_ambiguous_values(around, read):
    def read_last_value(strings, **reading):
        return read(around(x=strings), reading=reading).load_rows().features[-1, 0]

    assert np.isnan(read_last_value([*NUMERIC_STRINGS, "Refused"], missing="refused"))
    assert np.isnan(read_last_value([1, 2, -99], missing=[-99]))
    assert np.isnan(read_last_value([1.0, 2.0, float("inf")], missing="inf"))
    assert read_last_value([5, 9, 9], categorical="X") == 0
    assert [read_last_value(["1/1/1970", "1/2/1970"], date_order=o) for o in ("dmy", "mdy")] == [
        31,
        1,
    ]


def test_run_record_describes_each_reader(staff, around, read):
    assert read(staff).run_record["columns"] == {
        "y": "numbers",
        "sex": "categories",
        "pay": "numbers",
        "score": "numbers",
        "team": "categories",
        "postcode": "categories",
        "remote": "categories",
        "joined": "dates, as days",
    }
    assert "mixes numbers and words" in read(around(x=["1", "2", "some"])).notes[0]


def test_codes_are_ordered_by_frequency_then_first_appearance(around, read):
    for strings in (["z", "a", "m", "m"], ["a", "z", "b", "b"]):
        assert read(around(x=strings)).load_rows().features[:, 0].tolist() == [1, 2, 0, 0]


def test_identifiers_are_excluded_and_reported(around, read):
    rng, row_count = np.random.default_rng(0), 300
    retained = {
        "salary": rng.choice(100_000, row_count, replace=False),
        "sorted": np.sort(rng.normal(size=row_count)),
        "class_rank": np.arange(1, row_count + 1),
        "dept_id": rng.integers(0, 8, row_count),
        "job_ad_id": np.arange(row_count) // 4,
        "paid": rng.choice(100_000, row_count, replace=False),
        "number_of_claims": rng.integers(0, 200, row_count),
        "has_email": rng.integers(0, 2, row_count),
        "ticked": ["x", None] * (row_count // 2),
    }
    excluded = {
        "rownames": (np.arange(row_count) * 3, "row number"),
        "n": (np.arange(row_count), "row number"),
        "EmployeeNumber": (rng.choice(100_000, row_count, replace=False), "identifier"),
        "applicant_id": ([*map(str, range(1, row_count)), "TEMP"], "identifier"),
        "First Name": (rng.choice(["Ada", "Alan"], row_count), "identifier"),
        "contact": ([f"p{index}@example.org" for index in range(row_count)], "identifier"),
        "same": ([1] * row_count, "constant"),
        "void": ([None] * row_count, "empty"),
    }
    frame = around(**retained, **{name: column for name, (column, _) in excluded.items()})
    dataset = read(frame)
    assert dataset.run_record["features"] == list(retained)
    assert dataset.run_record["columns_left_out"] == {
        name: reason for name, (_, reason) in excluded.items()
    }
    assert all(repr(name) in " ".join(dataset.notes) for name in excluded)
    assert read(frame, features=["n", "contact"]).run_record["features"] == ["n", "contact"]
    assert read(frame, exclude="salary").run_record["columns_left_out"]["salary"] == "excluded"
    assert read(frame, use_features=False).load_rows().features.shape == (row_count, 0)


def test_consecutive_years_are_not_row_numbers(around, read):
    assert read(around(year=np.arange(1980, 2020))).run_record["features"] == ["year"]


def test_column_lookup_prefers_exact_match_then_ignores_case(around, read):
    frame = around(Pay=[1, 2], PAY=[3, 4])
    dataset = read(frame, sensitive=" SEX", features="PAY")
    assert (dataset.sensitive, dataset.run_record["features"]) == (("sex",), ["PAY"])
    assert dataset.resolve_column("Y", "feature_groups") == "y"
    with pytest.raises(InputError, match="'pay' may be 'Pay', 'PAY'"):
        read(frame, features="pay")


def test_column_names_are_not_regular_expressions(around, read, read_features, tmp_path):
    frame = around(**{"^x.*$": [1, 2], "*": ["a", "b"], "xx": [3, 4]})
    frame.write_csv(tmp_path / "t.csv")
    frame.write_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.csv", tmp_path / "t.parquet"):
        assert read_features(data).tolist() == [[1, 0, 3], [2, 1, 4]]
        assert read(data).to_user_frame().equals(frame)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"sensitive": "sx"}, "no column 'sx', given as sensitive. Did you mean 'sex'"),
        ({"exclude": "salry"}, "no column 'salry', given as exclude"),
        ({"sensitive": []}, "No sensitive column"),
        ({"features": ["y"]}, "'y' is given as both outcome and features"),
        ({"cluster": "sex"}, "'sex' is given as both cluster and sensitive"),
        ({"values": {"outcome": "y", "prediction": "Y"}}, "both outcome and prediction"),
        ({"values": {"outcome": "joined"}}, "'joined' holds dates"),
    ],
)
def test_invalid_roles_raise_input_error(roles, message, staff, read):
    with pytest.raises(InputError, match=message):
        read(staff, **roles)


def test_sensitive_inputs_become_the_first_features(around, read):
    frame = around(age=[31.5, 45.25, 28.0], x=[1, 2, 4], same=[1, 1, 1])
    roles = {"sensitive_as": "inputs", "values": {"target": "y"}}
    dataset = read(frame, sensitive=["age", "sex"], features=["x", "sex"], **roles)
    assert dataset.groupings == dataset.load_rows().groups == ()
    assert dataset.load_rows().features.tolist() == [[31.5, 0, 1], [45.25, 1, 2], [28, 0, 4]]
    # A constant input stays, so that its indices can say why they have no value.
    assert read(frame, sensitive="same", **roles).features[0].name == "same"


def test_column_and_level_limits_raise_input_error(around, read, monkeypatch):
    with pytest.raises(InputError, match="20,001 columns, and the limit is 20,000"):
        read(pd.DataFrame(np.zeros((1, 20_001))))
    monkeypatch.setattr(limits, "MAX_LEVELS", 3)
    with pytest.raises(InputError, match="'x' has more than 3 categories"):
        read(around(x=list("abcdd")))


def test_large_matrix_is_float32_unless_values_would_merge(around, read, monkeypatch):
    monkeypatch.setattr(features, "_MAX_DOUBLE_CELLS", 1)
    assert read(around(x=[0.5, 7.0])).load_rows().features.dtype == np.float32
    assert read(around(x=[1e9, 1e9 + 1])).load_rows().features.dtype == np.float64


@pytest.mark.parametrize("last_label", ["b", None, "c"])
def test_label_after_the_sampled_prefix_is_encoded(around, read, last_label):
    dataset = read(around(x=["a", "b", "a"] * 1_000 + [last_label]))
    assert dataset.build_feature_frame(dataset.load_rows().features)["x"].to_list()[-3:] == [
        "b",
        "a",
        last_label,
    ]
