"""Common files and columns that could be misread without any error."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

import evenhand as eh
from evenhand import InputError

NAN = float("nan")


def get_impact_ratios(result):
    return {row.group[0]: row.estimate for row in result.rows if row.metric == "impact_ratio"}


@pytest.mark.parametrize("label", ["Yes", "x", 1, True])
def test_single_label_with_blanks_raises_a_question(label):
    data = {"sex": ["F"] * 10 + ["M"] * 10, "hired": [label] + [None] * 14 + [label] * 5}
    with pytest.raises(InputError, match=r"(?s)'hired' has one value.* beside blanks.*blanks="):
        eh.impact(data, decision="hired", sensitive="sex")
    result = eh.impact(data, decision="hired", sensitive="sex", positive=label)
    assert get_impact_ratios(result) == {"F": pytest.approx(0.2), "M": 1}
    filtered = eh.impact(
        data, decision="hired", sensitive="sex", positive=label, where="hired is not null"
    )
    assert get_impact_ratios(filtered) == {"F": 1, "M": 1}


@pytest.mark.parametrize(
    "word",
    [
        "Unknown",
        "DECLINED",
        "Prefer not to say",
        "Decline to self-identify",
        "I do not wish to answer",
        "I don't wish to answer",
        "Not specified",
        "Race Not Available",
        "Unknown/Declined",
    ],
)
def test_undisclosed_group_is_unknown(word, around, read, small_parts):
    small_parts(4)
    [grouping] = read(around(sex=["Not Hispanic", "Other"] * 2 + [word] * 3)).groupings
    assert (grouping.sample_counts, grouping.unknown_count) == ((2, 2), 3)
    [bands] = read(around(sex=["30", word, "50"]), cuts=40).groupings
    assert (bands.sample_counts, bands.unknown_count) == ((1, 1), 1)


@pytest.mark.parametrize(
    ("strings", "numbers"),
    [
        (["7.5 yrs", "1 yr", "3", "n/a"], [7.5, 1, 3, NAN]),
        (["7,5 Jahre", "12 Jahre"], [7.5, 12]),
        (["43k", "$52.5K", "1.2M", "900"], [43_000, 52_500, 1_200_000, 900]),
        (["123k p.a.", "£45.5K pa", "1.2M p.a.", "900"], [123_000, 45_500, 1_200_000, 900]),
        (["80kgs", "7 kg"], [80, 7]),
        (["1.2bn", "900M"], [1.2e9, 9e8]),
        (['="123"', '="1,200.5"', "'7", "=8", '=""', "9"], [123, 1_200.5, 7, 8, NAN, 9]),
        (["1970-W01", "1970W02", "1970-W02-1", "1970W027", "Week 3, 1970"], [0, 7, 4, 10, 14]),
        (["$25/hr", "$31.50/hr"], [25, 31.5]),
        (["3 years 6 months", "2y 3m", "6 months", "P1Y6M"], [3.5, 2.25, 0.5, 1.5]),
        (["37:30", "8:15:00", "1h 30m"], [37.5, 8.25, 1.5]),
        (["2 days 12:00:00", "1 days 00:00:00"], [2.5, 1]),
        (["1,200.50-", "3"], [-1_200.5, 3]),
        (["1970-02", "1971/01", "1970M03", "1970-Mar", "1970Q2"], [31, 365, 59, 59, 90]),
        (["02/1970", "Mar 1970", "Feb-70", "March 1970", "Q2 1970"], [31, 59, 31, 59, 90]),
        (["02JAN1970", "03jan70", "01FEB1970:10:00:00"], [1, 2, 31]),
    ],
)
def test_units_durations_and_periods_are_parsed(strings, numbers, around, read):
    np.testing.assert_allclose(read(around(x=strings)).load_rows().features[:, 0], numbers)


@pytest.mark.parametrize(
    "strings",
    [
        ["1.1", "1.10", "1.2"],
        ["1 Poor", "2 Fair", "3 Good"],
        ["1A", "2A", "2B"],
        ["'80s", "'90s"],
        ["2019-20", "2020-21"],
    ],
)
def test_numeric_looking_codes_remain_distinct(strings, around, read):
    assert read(around(x=strings)).features[0].levels == tuple(strings)
    assert len(read(around(sex=strings)).groupings[0].labels) == len(strings)


def test_formula_escaped_file_equals_plain_file(write, read, assert_same):
    rows = [("F", 1, "007", "2024-01-31", 1.5), ("M", 0, "010", "2024-02-29", 20)] * 3

    def write_formatted(template):
        lines = [",".join(map(template.format, row)) for row in rows]
        return write("\n".join(["sex,y,zone,day,x", *lines, ""]))

    clean = read(write_formatted("{}"))
    for template in ('="{}"', '"=""{}"""'):
        guarded = read(path := write_formatted(template))
        assert_same(guarded, clean)
        assert guarded.to_user_frame().equals(clean.to_user_frame())
        assert_same(read(pd.read_csv(path)), clean)


def test_where_compares_weeks_and_quarters(around, read):
    for strings in (["2018-W02", "2018-W03", "2018-W10"], ["2018Q1", "2018Q2", "2019Q1"]):
        dataset = read(around(x=np.repeat(strings, 2)), reading={"where": f"x >= '{strings[1]}'"})
        assert dataset.load_rows().row_indices.tolist() == [2, 3, 4, 5]


def test_labels_with_units_are_not_parsed_as_numbers(around, read):
    dataset = read(around(sex=["20s", "30s"], y=["36 months", "60 months"]), positive="60 months")
    assert dataset.groupings[0].labels == (("20s",), ("30s",))
    assert dataset.load_rows().values["outcome"].tolist() == [0, 1]
    assert read(around(sex=["M", "F", "U"])).groupings[0].unknown_count == 1


def test_rare_group_with_blank_outcome_is_not_a_footnote(read):
    data = {"sex": ["Male", "Male", "Female", "Non-binary"], "y": ["x", None, "x", None]}
    assert read(data, positive="x").row_count == 4


def test_mixed_units_raise_input_error(around, read):
    strings = [f"{n} per hour" for n in range(30)] + [f"{n}000 per year" for n in range(30, 55)]
    with pytest.raises(InputError, match="row 31: '30000 per year' is not a number"):
        read(around(x=strings))


def test_long_decimal_identifiers_remain_distinct(around, read):
    frame = around(c=[Decimal(10**20 + index) for index in (0, 1, 0)])
    for data in (frame, frame.to_pandas()):
        assert read(data, cluster="c").load_rows().sample.clusters.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("column", "roles", "message"),
    [
        ([1.0, 1e200], {}, r"row 2: the value is beyond ±1e\+30"),
        ([1e-200, 3e-200], {"weights": "x"}, "too small to work with"),
        ([1.0, 1e20], {"counts": "x"}, "row 2: the count is over"),
    ],
)
def test_extreme_magnitudes_raise_input_error(column, roles, message, around, read):
    with pytest.raises(InputError, match=message):
        read(around(x=column), **roles)


def test_duplicate_column_names_are_compared_by_content(write, read):
    text = "sex,y,a,y,a,b,b\nF,1,1,1,1,1,2\nM,0,2,0,2,2,1\n"
    dataset = read(write(text))
    assert dataset.run_record["features"] == ["a", "b", "b [column 7]"]
    assert dataset.run_record["columns_left_out"]["y [column 4]"] == "repeated column"
    assert read(write(text), features="a").run_record["features"] == ["a"]
    with pytest.raises(InputError, match="the columns named 'b' differ"):
        read(write(text), features="b")


def test_name_columns_are_excluded_and_notes_omit_feature_values(around, read):
    dataset = read(
        around(first=["Ada", "Al", "Al"], last=["Ng", "Ng", "Wu"], x=["Rare", "RARE", "b"])
    )
    assert dataset.run_record["features"] == ["x"]
    assert "rare" not in f"{dataset.notes} {dataset.run_record}".lower()


@pytest.mark.parametrize("header", ["sex,y,x", ["sex", "y", "x"]])
def test_header_option_names_the_columns(header, write, read):
    path = write("\ufeffF,1,\nM,0,2\nM,1,3\n")
    assert read(path, reading={"header": header}).groupings[0].labels == (("M",), ("F",))
    assert read(path, reading={"header": "none"}, sensitive=1, values={"outcome": 2}).row_count == 3
    with pytest.raises(InputError, match="header has 2 names, but the file has 3 columns"):
        read(path, reading={"header": "sex,y"})


def test_footnote_without_separators_is_dropped(write, read):
    dataset = read(write("x,sex,y\n1,F,1\n2,M,0\n\nSource: HR system, May 2024\nConfidential\n"))
    assert (dataset.row_count, dataset.run_record["rows_dropped"]) == (2, {"total or footnote": 2})


@pytest.mark.parametrize(("text", "value"), [("n/a", NAN), ("1,5", 1.5), ("2.25", 2.25)])
def test_workbook_with_merged_cells_and_repeated_header_is_read(text, value, tmp_path, read):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet, duration_format = book.add_worksheet(), book.add_format({"num_format": "[h]:mm"})
        header = ["sex", "y", "x", "worked"]
        rows = [header, ["F", 1, 2.375], [None, 0, 1.125], header, ["M", 1, text], ["M", 0, 4]]
        sheet.merge_range(3, 1, 4, 1, "F")
        for index, row in enumerate(rows, 2):
            sheet.write_row(index, 1, row)
        sheet.write_column(3, 4, [1.5, 0.25], duration_format)
        sheet.write(7, 4, 8)
    dataset = read(tmp_path / "t.xlsx", features="x")
    np.testing.assert_array_equal(dataset.load_rows().features[:, 0], [2.375, 1.125, value, 4])
    assert (dataset.groupings[0].sample_counts, dataset.run_record["rows_read"]) == ((2, 2), 4)


def test_partly_labelled_spss_column_is_numeric(around, read, tmp_path):
    frame = around(age=[20.0, 35, 50, 89, 98, 99]).to_pandas()
    labels = {"age": {89: "89 or older", 98: "Don't know", 99: "Skipped"}}
    pyreadstat.write_sav(frame, str(tmp_path / "t.sav"), variable_value_labels=labels)
    ages = read(tmp_path / "t.sav").load_rows().features[:, 0]
    np.testing.assert_array_equal(ages, [20, 35, 50, 89, NAN, NAN])


def test_pandas_periods_and_intervals_are_read(around, read_features, tmp_path):
    frame = around(x=[1, 9, 9]).to_pandas()
    frame = frame.assign(x=pd.cut(frame.x, [0, 5, 10]).astype("interval"))
    frame["month"] = pd.period_range("1970-01", periods=3, freq="M")
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        assert read_features(data).tolist() == [[1, 0], [0, 31], [0, 59]]


def test_directory_is_read_recursively(around, read, tmp_path):
    for directory in ("table/k=1", "elsewhere"):
        (tmp_path / directory).mkdir(parents=True)
        around(x=[1, 2]).write_parquet(tmp_path / directory / "000000_0")
    (tmp_path / "table/k=2").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "table/README").write_text("Exported weekly")
    assert read(tmp_path / "table").row_count == 4
    (tmp_path / "table/metadata").mkdir()
    (tmp_path / "table/metadata/v1.metadata.json").touch()
    with pytest.raises(InputError, match="an Iceberg table"):
        read(tmp_path / "table")


SEX = pd.Series(["F"] * 4 + ["M"] * 4, name="sex")
HIRED = pd.Series([1, 0, 0, 0, 1, 1, 1, 1], name="hired")


@pytest.mark.parametrize(
    ("data", "sensitive", "decision"),
    [
        ({"sex": SEX, "hired": HIRED[::-1]}, "sex", "hired"),
        (None, SEX, HIRED[::-1]),
        (None, SEX.to_numpy(), HIRED.tolist()),
        (None, SEX.astype("category").array, HIRED.astype("Int64").array),
        (None, SEX.to_frame(), pl.Series(HIRED)),
        (SEX.to_frame(), "sex", HIRED[::-1]),
        (pl.DataFrame({"hired": HIRED}), SEX, "hired"),
        (pl.DataFrame({"hired": HIRED}), SEX.tolist(), "hired"),
    ],
)
def test_arrays_are_accepted_instead_of_column_names(data, sensitive, decision):
    result = eh.impact(data, sensitive=sensitive, decision=decision, adverse=False)
    assert get_impact_ratios(result) == {"F": 0.25, "M": 1}
    assert isinstance(result.run["options"]["decision"], str)


def test_array_equal_to_a_column_is_not_a_feature(read):
    frame = pd.DataFrame({"sex": SEX, "y": HIRED, "x": range(8)})
    assert read(frame, sensitive=frame.sex.to_numpy()).run_record["features"] == ["x"]
    assert read(frame, sensitive=frame.x > 4).run_record["features"] == ["sex"]
    assert read(frame, sensitive=["sex", frame.x > 4]).sensitive == ("sex", "x")
    assert frame.x.tolist() == [*range(8)]


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        (HIRED.set_axis(range(1, 9)), "index of .* does not match"),
        (np.ones(7), "does not form a table"),
        (np.ones((8, 2)), "decision has 2 columns"),
    ],
)
def test_misaligned_arrays_raise_input_error(decision, message):
    with pytest.raises(InputError, match=message):
        eh.impact(sensitive=SEX, decision=decision)
