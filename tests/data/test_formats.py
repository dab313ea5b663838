"""The same table gives the same arrays from every frame and file."""

import gzip
import hashlib
import io
import json
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import xlsxwriter

from evenhand import InputError, audit

FRAME_CONVERTERS = {
    "pandas": lambda frame: frame.to_pandas(),
    "pandas on Arrow": lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
    "pandas nullable": lambda frame: frame.to_pandas().convert_dtypes(),
    "pandas objects": lambda frame: pd.DataFrame(frame.to_dict(as_series=False), dtype=object),
    "Arrow": lambda frame: frame.to_arrow(),
    "lazy": lambda frame: frame.lazy(),
    "dictionary": lambda frame: frame.to_dict(as_series=False),
}
FILE_WRITERS = {
    "t.csv": pl.DataFrame.write_csv,
    "t.txt": lambda frame, path: frame.write_csv(path, separator="\t"),
    "t.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode())),
    "t[1].parquet": pl.DataFrame.write_parquet,
    "t.arrow": pl.DataFrame.write_ipc,
    "t.xlsx": pl.DataFrame.write_excel,
    "t.jsonl": pl.DataFrame.write_ndjson,
    "t.json": pl.DataFrame.write_json,
}


@pytest.mark.parametrize("kind", FRAME_CONVERTERS)
def test_every_frame_type_gives_same_table(kind, staff, read, assert_same):
    assert_same(read(FRAME_CONVERTERS[kind](staff)), read(staff))


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_every_file_format_gives_same_table(name, staff, read, assert_same, tmp_path, monkeypatch):
    staff = staff.with_columns(pl.col("score").round(12))  # a workbook keeps 15 digits
    path = tmp_path / name
    FILE_WRITERS[name](staff, path)
    table = read(path)
    assert_same(table, read(staff))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert table.run_record["input"] == {"name": name, "path": str(path), "sha256": digest}
    assert table.to_user_frame().equals(staff.drop_nulls(["sex", "y"]))

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    piped = read("-")
    assert_same(piped, table)
    assert piped.run_record["input"] == {"name": "standard input", "path": None, "sha256": digest}


def test_pandas_frame_is_read_without_pyarrow():
    program = (
        "import sys; sys.modules['pyarrow'] = None\n"
        "import pandas as pd\n"
        "from evenhand._data.dataset import Roles, open_dataset\n"
        "frame = pd.DataFrame({'sex': ['F', 'M', None], 'y': ['no', 'yes', 'no'],"
        " 'day': pd.to_datetime(['1970-01-02', '1970-01-05', None])})\n"
        "from evenhand._options import ReadOptions\n"
        "print(open_dataset(frame, Roles('sex', {'outcome': 'y'}), ReadOptions())"
        ".load_rows().features.tolist())"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout == "[[1.0], [4.0]]\n", process.stderr


@pytest.mark.parametrize(
    "convert", [lambda frame: frame, FRAME_CONVERTERS["pandas"], FRAME_CONVERTERS["Arrow"]]
)
def test_datetimes_durations_and_decimals_become_numbers(convert, around, read):
    timestamps = pl.Series([datetime(1970, 1, 2, 23), datetime(1969, 12, 31, 1)])
    frame = around(
        time=timestamps.dt.replace_time_zone("America/New_York"),
        wait=[timedelta(hours=12), timedelta(days=2)],
        rate=[Decimal("1.25"), Decimal("2.50")],
        tags=[["a"], ["b", "c"]],
    )
    table = read(convert(frame))
    assert table.load_rows().features.tolist() == [[1, 0.5, 1.25], [-1, 2, 2.5]]
    assert table.run_record["columns_left_out"] == {"tags": "lists, records or bytes"}
    with pytest.raises(InputError, match=r"'tags'.*lists, records or bytes"):
        read(convert(frame), features="tags")


@pytest.mark.parametrize("kind", ["pandas", "Arrow"])
def test_user_frame_keeps_its_type(kind, staff, read):
    frame = FRAME_CONVERTERS[kind](staff)
    user_frame = read(frame).to_user_frame()
    assert type(user_frame) is type(frame)
    assert pl.DataFrame(user_frame)["score"].equals(staff.drop_nulls(["sex", "y"])["score"])


def test_feature_frame_restores_labels(staff, read):
    table = read(staff)
    restored = table.build_feature_frame(table.load_rows().features)
    columns = ["score", "team", "postcode", "remote"]
    assert restored[columns].equals(staff.drop_nulls(["sex", "y"])[columns])


def test_pandas_columns_may_be_numbered(read):
    frame = pd.DataFrame([["F", 0, 2.5], ["M", 1, 3.5]])
    assert read(frame, sensitive=0, values={"outcome": 1}).run_record["features"] == ["2"]


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(**sheets):
        with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
            for title, rows in sheets.items():
                sheet = workbook.add_worksheet(title)
                for index, row in enumerate(rows):
                    sheet.write_row(index + 2, 1, row)
        return tmp_path / "book.xlsx"

    return write_workbook


SHEET_ROWS = [["Pay review"], [], ["sex", "y", "x", "void"], ["F", 1, 0.1234567], [], ["M", 0, "?"]]


def test_workbook_skips_title_margins_and_cover_sheet(write_workbook, read, capsys):
    table = read(write_workbook(Empty=[], Cover=[["Confidential"]], Data=SHEET_ROWS))
    np.testing.assert_array_equal(table.load_rows().features, [[0.1234567], [np.nan]])
    assert table.run_record["rows_read"] == 2
    assert "Read the sheet 'Data'." in table.notes
    assert not capsys.readouterr().err


def test_sheet_is_selected_by_name_or_number(write_workbook, read):
    path = write_workbook(Old=SHEET_ROWS, New=[*SHEET_ROWS, ["M", 1, 2]], Empty=[])
    assert [read(path, reading={"sheet": s}).row_count for s in ("old", "New", 2, "1")] == [
        2,
        3,
        3,
        2,
    ]
    with pytest.raises(InputError, match=r"'Old', 'New' all hold.*sheet="):
        read(path)
    with pytest.raises(InputError, match=r"no sheet 'Newer'.*'Old', 'New'"):
        read(path, reading={"sheet": "Newer"})
    with pytest.raises(InputError, match="is empty in 'Empty'"):
        read(path, reading={"sheet": "Empty"})


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_replace_codes(suffix, tmp_path, read):
    frame = pd.DataFrame({"sex": [1, 2, 2], "y": [0, 1, 1], "pay": [1.5, 2.5, None]})
    path = tmp_path / f"t.{suffix}"
    labels = {"sex": {1: "Female", 2: "Male"}, "y": {0: "No", 1: "Yes"}, "pay": {99: "Refused"}}
    getattr(pyreadstat, f"write_{suffix}")(frame, str(path), variable_value_labels=labels)
    table = read(path)
    assert table.groupings[0].labels == (("Male",), ("Female",))
    assert table.value_columns["outcome"].positive == "Yes"
    np.testing.assert_array_equal(table.load_rows().features, [[1.5], [2.5], [np.nan]])


def test_sas_transport_file_is_read(tmp_path, read):
    path = tmp_path / "t.xpt"
    pyreadstat.write_xport(pd.DataFrame({"sex": ["F", "M"], "y": [1.0, 0.0]}), str(path))
    assert read(path).load_rows().values["outcome"].tolist() == [1, 0]


def test_json_accepts_nan_and_missing_keys(write, read_features):
    records = [{"sex": "F", "y": 1, "x": float("nan")}, {"sex": "M", "y": 0, "x": 2, "z": 1.5}]
    for text in ("\n\n".join(map(json.dumps, records)), json.dumps(records, indent=1)):
        features = read_features(write(text, "t.json"))
        np.testing.assert_array_equal(features, [[np.nan, np.nan], [2, 1.5]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "'t.csv' is empty"),
        ("t.csv", b" \n\n", "'t.csv' is empty"),
        ("t.csv", b"sex,y\n", "column names but no rows"),
        ("t.csv", b"sex,y,y\nF,1,0\n", "the columns named 'y' differ"),
        ("t.csv", bytes(range(1, 256)) * 3, "not UTF-8, UTF-16 or Windows-1252"),
        ("t.csv.gz", gzip.compress(b"sex,y\n" + b"F,1\n" * 999, mtime=0)[:-9], "cannot be read"),
        ("t.parquet", b"PAR1\x15 cut short", "cannot be read"),
        ("t.xlsx", b"PK\x03\x04 cut short", "cannot be read"),
        ("t.sav", b"not SPSS", "cannot be read"),
        ("t.json", b"[]", "has no columns"),
        ("t.jsonl", b'{"sex": "F"}\n{"sex": }\n', "Line 2 of 't.jsonl' is not valid JSON"),
        ("t.jsonl", b'{"sex": "F"}\n7\n', "Line 2 of 't.jsonl' holds something other"),
    ],
)
def test_corrupt_file_raises_input_error(name, content, message, write, read):
    with pytest.raises(InputError, match=message):
        read(write(content, name))


def test_non_table_input_raises_input_error(write, read, tmp_path, monkeypatch):
    path = write("sex,y\nF,1\nM,0\n")
    repeated = pa.table([["F"], [1], [0]], names=["sex", "y", "y"])
    for data, message in [
        (tmp_path / "tabel.csv", r"no file .* Did you mean 'table.csv'"),
        (tmp_path, "holds no Parquet files"),
        (np.zeros((2, 2)), "data is of type ndarray"),
        ({"sex": ["F"] * 2, "y": [1] * 3}, "does not form a table"),
        (repeated, "duplicate column names"),
        (repeated.to_pandas(), "duplicate column names"),
    ]:
        with pytest.raises(InputError, match=message):
            read(data)
    with pytest.raises(InputError, match="not a workbook"):
        read(path, reading={"sheet": 1})
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match="'stats' extra"):
        read(write("x", "t.dta"))
    monkeypatch.setattr(sys, "stdin", type("Terminal", (), {"isatty": lambda self: True})())
    with pytest.raises(InputError, match="Nothing is piped"):
        read("-")


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"decimal": ";"}, "decimal is ';'"),
        ({"date_order": "ymd"}, "Give one of 'dmy', 'mdy'"),
        ({"separator": "::"}, "one ASCII character"),
        ({"encoding": "klingon"}, "'klingon' is unknown"),
        ({"encoding": "hex"}, "'hex' is unknown"),
    ],
)
def test_invalid_reading_option_raises_input_error(reading, message, staff, read):
    with pytest.raises(InputError, match=message):
        read(staff, reading=reading)


def test_unknown_option_error_suggests_closest(staff):
    with pytest.raises(InputError, match=r"no argument 'shet'\. Did you mean 'sheet'"):
        audit(staff, outcome="y", sensitive="sex", shet=1)
