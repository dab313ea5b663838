from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand import InputError


def get_sizes(grouping):
    return dict(zip(grouping.labels, grouping.sample_counts, strict=True))


def get_reference(grouping):
    return grouping.labels[grouping.reference_index]


LONG_PREFIX = "a long name that differs only at its very end, " * 3
label = st.sampled_from(
    ["a,b", "a", "b,c", "c", LONG_PREFIX + "1", LONG_PREFIX + "2", "NA", "None", None]
)


@given(st.lists(st.tuples(label, label, st.integers(1, 5)), max_size=30))
def test_groupings_match_direct_counts(around, read, rows):
    rows = [("a,b", "c", 1), ("a", "b,c", 1), *rows]
    first, second, counts = map(list, zip(*rows, strict=True))
    dataset = read(around(p=first, q=second, n=counts), sensitive=["p", "q"], counts="n")
    used = [row for row in rows if row[:2] != (None, None)]
    assert dataset.run_record["rows_dropped"].get("missing group", 0) == len(rows) - len(used)
    for grouping, codes, columns in zip(
        dataset.groupings,
        dataset.load_rows().groups,
        (slice(1), slice(1, 2), slice(2)),
        strict=True,
    ):
        expected = Counter()
        for row in rows:
            expected[None if None in row[columns] else row[columns]] += row[2]
        assert grouping.unknown_count == expected.pop(None, 0)
        assert {name: n for name, n in get_sizes(grouping).items() if n} == expected
        assert grouping.sample_counts[grouping.reference_index] == max(grouping.sample_counts)
        decoded = [None if code < 0 else grouping.labels[code] for code in codes]
        assert decoded == [None if None in row[columns] else row[columns] for row in used]


@pytest.mark.parametrize("unknown", [None, np.nan, pd.NA, "", " ", "nan", "?", "N/A", "NULL"])
def test_missing_group_is_counted_as_unknown(unknown, read):
    dataset = read(pd.DataFrame({"sex": ["F", "M", unknown], "y": [0, 1, 1]}, dtype=object))
    assert get_sizes(dataset.groupings[0]) == {("F",): 1, ("M",): 1}
    assert (dataset.groupings[0].unknown_count, dataset.run_record["rows_dropped"]) == (
        1,
        {"missing group": 1},
    )
    assert dataset.notes == ["Left out 1 row with a missing group."]


def test_na_is_a_group_unless_declared_missing(around, read):
    frame = around(sex=["EU", "NA", "AS"])
    assert "'NA' is read as a value of its own" in read(frame).notes[0]
    assert read(frame, reading={"missing": "NA"}).groupings[0].unknown_count == 1


def test_invisible_characters_are_ignored_in_labels(around, read):
    dataset = read(around(sex=["Male\x00", "Male", "\ufeffMale", "Fe\u200bmale", "Female"]))
    assert get_sizes(dataset.groupings[0]) == {("Male",): 3, ("Female",): 2}


def test_spellings_of_one_group_are_merged(around, read):
    dataset = read(around(sex=["male", " MALE ", "Male", "Male", "Zoe\u0308", "Zoë"]))
    assert get_sizes(dataset.groupings[0]) == {("Male",): 4, ("Zoë",): 2}
    assert "'male', 'MALE', 'Male' as 'Male'" in dataset.notes[0]


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ([10.0, 2.0, 2.5, None], ["2", "2.5", "10"]),
        (["1.0", "2", "1"], ["1", "2"]),
        ([True, False, True], ["True", "False"]),
        ([2**60, 2**60 + 1], [str(2**60), str(2**60 + 1)]),
        (pl.Series(["b", "a", "a"], dtype=pl.Enum(["unused", "b", "a"])), ["a", "b"]),
    ],
)
def test_group_labels_are_formatted_and_ordered(column, labels, around, read):
    frame = around(sex=column)
    for data in (frame, frame.to_pandas()):
        assert [label for (label,) in read(data).groupings[0].labels] == labels


def test_empty_groups_are_retained(around, read):
    frame = around(sex=["F", "M", "M", "X"], race=["a", "b", "b", "a"], y=[0, 1, 0, None])
    sex, _, intersection = read(frame, sensitive=["sex", "race"]).groupings
    assert get_sizes(sex) == {("M",): 2, ("F",): 1, ("X",): 0}
    assert (len(intersection.labels), get_sizes(intersection)["F", "b"]) == (6, 0)


@pytest.mark.parametrize(
    "cuts", [{"AGE": [65, 40, 30]}, ["30", "40", "65"], np.array([30, 40, 65])]
)
def test_cuts_define_half_open_bins(cuts, around, read):
    dataset = read(around(age=[39.9, 40, 64, 20, None]), sensitive="age", cuts=cuts)
    assert list(get_sizes(dataset.groupings[0]).items()) == [
        (("under 30",), 1),
        (("30 to under 40",), 1),
        (("40 to under 65",), 2),
        (("65 and over",), 0),
    ]
    assert dataset.load_rows().groups[0].tolist() == [1, 2, 2, 0]


def test_reference_is_largest_group_matching_the_declaration(around, read):
    frame = around(sex=list("FFFMMMM"), band=[1.0, 2, 2, 1, 1, 1, 2])

    def list_references(declared):
        dataset = read(frame, sensitive=["sex", "band"], reference=declared)
        return [get_reference(grouping) for grouping in dataset.groupings]

    assert list_references(None) == [("M",), ("1",), ("M", "1")]
    assert list_references({"sex": "f"}) == [("F",), ("1",), ("F", "2")]
    assert list_references({"sex": "M", "band": 2.0}) == [("M",), ("2",), ("M", "2")]


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"sensitive": "same"}, "'same' has one group only, 'F'"),
        ({"sensitive": ["sex", "void"]}, "'void' has no values"),
        ({"sensitive": "void"}, "No row can be used: 60 rows with a missing group"),
        ({"sensitive": "age"}, "(?s)'age' is continuous.*`sensitivity`.*cuts={'age'"),
        ({"sensitive": "born"}, "'born' holds dates"),
        ({"sensitive": "age", "cuts": 99}, "one group only, 'under 99'.*Move the cuts"),
        ({"sensitive": "age", "cuts": "old"}, "Give one or more numbers"),
        ({"cuts": 40}, "'F' is not a number"),
        ({"cuts": {"age": 40}}, "'age', which is not a sensitive column"),
        ({"sensitive": ["sex", "age"], "cuts": 40}, "cuts must name its column"),
        ({"reference": "W"}, "reference 'W' is not a group of 'sex'.*'F', 'M'"),
        ({"sensitive": ["p", "q"]}, "more than 2,000 groups"),
    ],
)
def test_invalid_groups_raise_input_error(roles, message, around, read):
    codes = [f"g{index}" for index in range(60)]
    born = pl.Series(range(60), dtype=pl.Int32).cast(pl.Date)
    frame = around(
        same=["F"] * 60, void=[None] * 60, age=range(18, 78), born=born, p=codes, q=codes
    )
    with pytest.raises(InputError, match=message):
        read(frame, **roles)
