"""Row selection by `where` and by the detection of totals, and columns of codes."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand import InputError

EMPLOYEES_CSV = """\
sex,y,Job family,job,hired,pay,remote
F,1,Sales,10,31/01/2019,"$1,000",yes
M,0,SALES,10,15/06/2020,"$2,000",no
F,0,IT,20,01/02/2021,"$3,000",yes
M,1,O'Neil,20,20/12/2022,"$4,000",
X,1,Agency,30,20/12/2023,by the day,no
"""


@pytest.mark.parametrize("partition_size", [2, 100])
@pytest.mark.parametrize(
    ("where", "expected_rows"),
    [
        ("\"job family\" = 'sales'", [0, 1]),
        ("`Job family` in ('it', 'o''neil')", [2, 3]),
        ("JOB < 30", [0, 1, 2, 3]),
        ("job = '20'", [2, 3]),
        ("hired between '2020-01-01' and '2021-06-01'", [1, 2]),
        ("job <> 30 and pay > 2500", [2, 3]),
        ("remote or remote is null", [0, 2, 3]),
        ("remote = 'NO'", [1, 4]),
        ("remote = false and sex <> 'N'", [1, 4]),
    ],
)
def test_where_selects_matching_rows(
    where, expected_rows, partition_size, write, read, small_parts
):
    small_parts(partition_size)
    dataset = read(
        write(EMPLOYEES_CSV), values={"decision": "y"}, features=[], reading={"where": where}
    )
    assert dataset.load_rows().row_indices.tolist() == expected_rows
    assert dataset.run_record["rows_dropped"] == {"excluded by where": 5 - len(expected_rows)}
    assert len(dataset.to_user_frame()) == len(expected_rows)


def test_where_compares_months(around, read):
    frame = around(month=["2023-12", "2024-01", "2024-02"], y=[0, 0, 1])
    assert read(frame, reading={"where": "month >= '2024-01'"}).row_count == 2


def test_excluded_rows_do_not_affect_groups_or_types(write, read):
    dataset = read(write(EMPLOYEES_CSV), features=["pay", "job"], reading={"where": "sex <> 'x'"})
    assert dataset.groupings[0].labels == (("F",), ("M",))
    assert [f.levels for f in dataset.features] == [None, ("10", "20")]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("jb = 1", "no column 'jb', given as where. Did you mean 'job'"),
        ('sex = "F"', "text goes in single quotes"),
        ("job =", "not a SQL condition"),
        ("job", "true or false"),
        ("job > 99", "No row meets where"),
        ("pay > 0", "'pay', data row 5: 'by the day' is not a number"),
        ("sex = 1", "'F' is not a number"),
        ("job > '9'", "Leave out the quotes"),
        ("hired > 2020", "Write a date as"),
        ("job > avg(job)", "avg is not among its functions"),
        ("job in (select job from read_csv('table.csv'))", "one SQL condition"),
        ("job >= 0 and exists (from \"read_csv\"('table.csv'))", "exists is not among"),
        ("job in (from \"read_csv\"('table.csv'))", '"read_csv" is not among'),
        ("job in (select job from `table.csv`)", "not a SQL condition"),
        ("job > 0) or (true", "is out of place"),
        ("job > 0; job", "is out of place"),
        ("job > 0 -- job", "is out of place"),
        (3, "one SQL condition"),
    ],
)
def test_invalid_condition_raises_input_error(where, message, write, read):
    with pytest.raises(InputError, match=message):
        read(write(EMPLOYEES_CSV), features=[], reading={"where": where})


@pytest.mark.parametrize("positive", [[1, 2], ["1", "2", "8"], "1,2"])
def test_positive_accepts_a_list_of_codes(positive):
    loans = {"race": ["A"] * 4 + ["B"] * 5, "action": [1, 2, 3, 6, 1, 3, 3, 3, 4]}
    result = eh.impact(
        loans,
        sensitive="race",
        decision="action",
        positive=positive,
        where="action in (1, 2, 3)",
        adverse=False,
    )
    rates = {row.group: row.estimate for row in result.rows if row.metric == "selection_rate"}
    assert rates == {("A",): pytest.approx(2 / 3), ("B",): 0.25}


def test_prediction_uses_the_positive_labels_of_the_outcome(around, read):
    frame = around(y=["a", "b", "c"], p=["b", "c", "a"])
    dataset = read(frame, values={"outcome": "y", "prediction": "p"}, positive=["a", "b"])
    assert dataset.load_rows().values["prediction"].tolist() == [1, 0, 1]
    assert dataset.value_columns["outcome"].positives == ("a", "b")


@pytest.mark.parametrize(
    "name", ["job", "JobCode", "occ10", "store_no", "DEPTNO", "zip", "requisition_id", "Manager ID"]
)
def test_numeric_code_is_encoded_like_text(name, around, read):
    codes = np.random.default_rng(0).integers(1_000, 3_000, 300)
    numbers, words = (read(around(**{name: c})) for c in (codes, [f"j{c}" for c in codes]))
    assert len(numbers.features[0].levels) == len(set(codes)) > 270
    np.testing.assert_array_equal(numbers.load_rows().features, words.load_rows().features)


@pytest.mark.parametrize(
    "name",
    ["job_tenure", "store_sales", "years_in_job", "YearsWithCurrManager", "job_level", "emp"],
)
def test_quantity_name_remains_numeric(name, around, read):
    [integer] = read(around(**{name: [3, 1, None, 40]})).features
    [fraction] = read(around(**{name: [3.0, 1.0, None, 0.5]})).features
    assert (integer.levels, integer.is_integer, fraction.is_integer) == (None, True, False)


def test_extra_columns_stay_aligned_with_used_rows(around, read, small_parts):
    small_parts(2)
    frame = around(
        y=[0, None, 1, 1], site=["a", "a", "b", "b"], hours=[1, 2, None, 4], p=[0, 0, 1, 0]
    )
    extras = {"hours": "HOURS"}
    dataset = read(frame, values={"outcome": "y", "prediction:new": "p"}, extras=extras)
    assert dataset.run_record["features"] == ["site"]
    expected = {"outcome": [0, 1, 1], "prediction:new": [0, 1, 0]}
    np.testing.assert_equal(dataset.load_rows().values, expected | {"hours": [1, np.nan, 4]})
    assert dataset.load_rows().row_indices.tolist() == [0, 2, 3]


STAFF_CSV = "dept,sex,tenure,y\n" + "".join(
    f"{'AB'[index % 3 % 2]},{'FM'[index % 2]},{index}.5,{1000 + index * index % 37}\n"
    for index in range(30)
)
OUTCOME_TOTAL = sum(1000 + index * index % 37 for index in range(30))


@pytest.mark.parametrize(
    "footer",
    [
        f"Total,Total,450,{OUTCOME_TOTAL}\n",
        f"Grand Total,,,{OUTCOME_TOTAL}\nAverage,,15,1012\n",
        f",,,{OUTCOME_TOTAL}\n",
        f"Total,F,,{OUTCOME_TOTAL - 15_000}\nTotal,M,,15000\n",
        f"A Total,F,,{OUTCOME_TOTAL - 15_000}\nB Total,M,,15000\nAll,All,,{OUTCOME_TOTAL}\n",
        ",,,\nSource: HR system,,,\n",
        ",,Confidential,\n",
        "Generated:,2024-01-31,,\n",
    ],
)
@pytest.mark.parametrize("use_features", [True, False])
def test_totals_and_footnotes_are_dropped(footer, use_features, write, read, assert_same):
    dataset = read(write(STAFF_CSV + footer), use_features=use_features)
    assert_same(dataset, read(write(STAFF_CSV, "clean.csv"), use_features=use_features))
    assert dataset.run_record["rows_read"] > dataset.row_count


def test_records_labelled_total_are_retained(read):
    frame = pl.read_csv((STAFF_CSV + "Total Rewards,F,1,1000\nTotal,M,2,1001\n").encode())
    assert read(pl.concat([frame, frame])).row_count == 64
    degrees = pl.DataFrame({"sex": ["Partial", "Total"] * 9, "y": [0, 1, 1] * 6})
    assert read(degrees).row_count == 18
