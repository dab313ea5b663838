"""Text files as spreadsheets and people save them."""

import csv
import datetime
import io

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand import InputError
from evenhand._io import delimited

DATE_FORMATS = [
    "%Y-%m-%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%y",
    "%d %b %Y",
    "%B %d, %Y",
    "%Y/%m/%d %H:%M",
]
MONEY_FORMATS = ["{:.2f}", "{:,.2f}", "${:,.2f}", "{:,.2f} €", "{:.9e}"]

row_lists = st.lists(
    st.tuples(
        st.sampled_from(["Female", "Male"]),
        st.integers(0, 1),
        st.none() | st.integers(-9_999_999, 9_999_999).map(lambda cents: cents / 100),
        st.integers(0, 100).map(lambda percent: percent / 100),
        st.dates(datetime.date(1950, 1, 1), datetime.date(2035, 1, 1)),
        st.sampled_from(["Zoë", "a, b", "a;b", 'say "hi"', "two\nlines", "NA", "None", "F"]),
        st.sampled_from(["01234", "90210"]),
    ),
    max_size=25,
)
# These rows make the date order unambiguous, and each group's plain spelling the commonest.
FIXED_ROWS = [
    ("Female", 0, 1234.5, 0.5, datetime.date(2020, 1, 31), "Zoë", "01234"),
    ("Male", 1, 20.25, 0.25, datetime.date(1999, 12, 1), "NA", "90210"),
] * 26
NAMES = ["sex", "y", "pay", "share", "joined", "team", "postcode"]


@given(row_lists, st.data())
def test_formatted_csv_equals_typed_frame(tmp_path_factory, read, assert_same, rows, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    separator, money_format, date_format = (
        draw_choice(*",;\t|"),
        draw_choice(*MONEY_FORMATS),
        draw_choice(*DATE_FORMATS),
    )
    marks = str.maketrans(*draw_choice((",.", ",."), (",.", ".,"), (",.", "\xa0,")))
    blank, format_sex = (
        draw_choice("", "?", "N/A", "NA"),
        draw_choice(str, str.lower, " {} ".format, str.upper),
    )
    padding = draw_choice([], [""])
    formatted_rows = [
        [
            sex if index >= len(rows) else format_sex(sex),
            y,
            blank if pay is None else money_format.format(pay).translate(marks),
            f"{share:.0%}",
            joined.strftime(date_format),
            team,
            postcode,
            *padding,
        ]
        for index, (sex, y, pay, share, joined, team, postcode) in enumerate(rows + FIXED_ROWS)
    ]
    formatted_rows[1:1] = draw_choice([], [[]], [[""] * 7])
    title = draw_choice([], [["Pay review"], []], [["By", "sex", *[""] * 5]])
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=separator,
        lineterminator=draw_choice("\n", "\r\n"),
        quoting=draw_choice(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
    )
    writer.writerows([*title, NAMES + padding, *formatted_rows])
    path = tmp_path_factory.mktemp("messy") / "t.csv"
    path.write_bytes(text.getvalue().encode(draw_choice("utf-8", "utf-8-sig", "utf-16", "cp1252")))
    expected = pl.DataFrame(rows + FIXED_ROWS, NAMES, orient="row", infer_schema_length=None)
    assert_same(read(path, features=NAMES[2:]), read(expected, features=NAMES[2:]))


def test_spaces_after_separators_are_skipped(write, read):
    table = read(write('sex, y, team, pay\nF, 1, "a, b", 1.5\nM, 0, "c", 2\n'))
    assert table.features[1].levels == ("a, b", "c")
    assert table.load_rows().features[:, 0].tolist() == [1.5, 2]


def test_quote_inside_field_does_not_join_rows(write, read):
    table = read(write('sex,y,size\nF,1,5" wide\nM,0,6" wide\nM,1,small\n'))
    assert table.features[0].levels == ('5" wide', '6" wide', "small")


def test_repeated_headers_and_empty_rows_are_skipped(write, read):
    table = read(write("sex,y\nF,1\n,\n  \nsex,y\nM,0"))
    assert (table.run_record["rows_read"], table.groupings[0].sample_counts) == (2, (1, 1))


def test_decimal_after_many_integers_is_parsed(write, read):
    table = read(write("sex,y,x\n" + "F,0,1\nM,1,2\n" * 17_500 + "F,1,2.5\n"), features="x")
    assert table.load_rows().features[-1, 0] == 2.5


@pytest.mark.parametrize("use_features", [True, False])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("F,1,a\nM,0\nM,0,b\n", "Line 4 of 'table.csv' has 2 fields, but the header has 3"),
        ("F,1,a\nM,0,52,000\n", "Line 4 of 'table.csv' has 4 fields"),
        ("F,1\nM,0,a,b\n", "Line 3 of"),
        ('F,1,"a\nb"\nM,0\n', "Line 5 of"),
        ('F,1,a\nM,0,x "a,b" y\n', "Line 4 of"),
        ('F,1,a\nM,0,"b\nM,1,c\n', r"Line 4 of .* Check its quotes"),
    ],
)
def test_ragged_row_error_names_line(body, message, use_features, write, read):
    with pytest.raises(InputError, match=message):
        read(write("Title\nsex,y,x\n" + body), use_features=use_features)


def test_block_boundaries_preserve_values_and_line_numbers(
    staff, write, read, assert_same, monkeypatch
):
    staff = staff.with_columns(pl.col("team").str.replace("a, b", "a\n\nb"))
    text = staff.write_csv()
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", 97)
    assert_same(read(write(text), reading={"encoding": "utf-8"}), read(staff))
    with pytest.raises(InputError, match=f"Line {text.count(chr(10)) + 1} of"):
        read(write(text + "F,1\n"), reading={"encoding": "utf-8"})


def test_separator_and_encoding_options_override_detection(write, read):
    path = write("sex~y\nЖ~1\nМ~0\n".encode("cp1251"))
    table = read(path, reading={"separator": "~", "encoding": "cp1251"})
    assert table.groupings[0].labels == (("Ж",), ("М",))
    with pytest.raises(InputError, match="not text in the expected encoding"):
        read(path, reading={"encoding": "utf-8"})


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("label", ["é", "Männlich", "£", "Não", "Æøå’s"])
def test_encoding_is_detected_from_few_accents(label, encoding, write, read):
    table = read(write(f"sex,y\n{label},1\n{label},0\nM,0\n".encode(encoding)))
    assert table.groupings[0].labels[0] == (label,)


def test_missing_header_error_omits_row_values(write, read):
    with pytest.raises(InputError, match="has a header row") as error:
        read(write("Ada Lovelace,F,1\nAlan Turing,M,0\n"))
    assert "Ada" not in str(error.value)
    with pytest.raises(InputError, match="Did you mean 'gender'"):
        read(write("gender,hired\nF,1\n"), sensitive="gendre", values={"outcome": "hierd"})


def test_decimal_mark_is_inferred_from_other_columns(write, read):
    def read_pay(text, **reading):
        return (
            read(write(text), features="pay", reading=reading).load_rows().features[:, 0].tolist()
        )

    assert read_pay("sex;y;pay;x\nF;1;12.500;0,5\nM;0;1.250;1,5\n") == [12_500, 1_250]
    assert read_pay("sex;y;pay;x\nF;1;12,500;0,5\nM;0;1,250;1,5\n") == [12.5, 1.25]
    assert read_pay("sex,y,pay,x\nF,1,12.500,0.5\nM,0,1.250,1.5\n") == [12.5, 1.25]
    assert read_pay('sex,y,pay\nF,1,"52,000"\nM,0,900\n') == [52_000, 900]
    for ambiguous in ("sex,y,pay\nF,1,12.500\nM,0,900\n", "sex;y;pay\nF;1;12,500\nM;0;900\n"):
        with pytest.raises(InputError, match=r"(?s)'pay' has numbers such as '12.500'.*decimal="):
            read_pay(ambiguous)
        values = [read_pay(ambiguous, decimal=mark)[0] for mark in ".,"]
        np.testing.assert_array_equal(sorted(values), [12.5, 12_500])


@pytest.mark.parametrize(
    ("label", "encoding"), [("€5 band", "utf-8"), ("Ж", "utf-8"), ("é", "cp1252")]
)
def test_encoding_is_detected_in_non_prose_text(label, encoding, write, read):
    rows = "".join(f"{label if index % 3 else 'M'},{index % 2},{index}\n" for index in range(2_000))
    assert read(write(f"sex,y,x\n{rows}".encode(encoding))).groupings[0].labels[0] == (label,)
