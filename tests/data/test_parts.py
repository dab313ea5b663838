"""Reading a table in partitions gives the same dataset as reading it at once."""

import pickle

import numpy as np
import polars as pl
import pytest

from evenhand import InputError
from evenhand._io import delimited, limits

ROLES = {"sensitive": ["sex", "team"]}


@pytest.fixture(params=["polars", "pandas", "csv", "parquet", "directory"])
def convert_frame(request, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_CELLS_IN_MEMORY", 150)

    def convert_frame(frame):
        if request.param == "directory":
            for number, part in enumerate(frame.iter_slices(6)):
                part.write_parquet(tmp_path / f"part.{number}.parquet")
            (tmp_path / "_SUCCESS").touch()
            return tmp_path
        if request.param in ("csv", "parquet"):
            getattr(frame, f"write_{request.param}")(tmp_path / "t")
            return tmp_path / "t"
        return frame.to_pandas() if request.param == "pandas" else frame

    return convert_frame


def test_partitioned_dataset_equals_unpartitioned(
    convert_frame, staff, read, assert_same, small_parts
):
    is_late = pl.int_range(pl.len()) >= 32
    staff = staff.with_columns(
        pl.when(is_late).then("pay"),
        pl.when(~pl.int_range(pl.len()).is_between(16, 31)).then("y"),
        pl.when(is_late).then(pl.col("sex").replace("Male", "Other")).otherwise("sex"),
    )
    expected = read(staff, **ROLES)
    small_parts(16)
    dataset = read(convert_frame(staff), **ROLES)
    assert_same(dataset, expected)
    assert (dataset.notes, dataset.run_record["rows_dropped"]) == (
        expected.notes,
        expected.run_record["rows_dropped"],
    )
    assert len(dataset.to_user_frame()) == expected.row_count
    parts = [pickle.loads(pickle.dumps(part))() for part in dataset.row_loaders]
    assert len(parts) == 4
    np.testing.assert_array_equal(
        np.vstack([p.features for p in parts]), expected.load_rows().features
    )


@pytest.mark.parametrize(
    ("row_count", "max_cells", "is_cached"), [(16, 999, 1), (16, 99, 0), (10, 999, 0)]
)
def test_few_small_partitions_are_cached(
    around, read, small_parts, monkeypatch, row_count, max_cells, is_cached
):
    small_parts(row_count)
    monkeypatch.setattr(limits, "MAX_CACHED_CELLS", max_cells)
    dataset = read(around(x=np.arange(50) / 7))
    assert {part() is part() for part in dataset.row_loaders} == {is_cached}


def test_error_in_later_partition_reports_its_input_row(convert_frame, around, read, small_parts):
    small_parts(16)
    with pytest.raises(InputError, match="data row 41: 'oops' is not a number"):
        read(convert_frame(around(x=[*map(str, range(0, 120, 3)), "oops"])))


def test_clustered_rows_have_one_loader(around, read, assert_same, small_parts):
    frame = around(c=np.arange(50) % 7, w=np.arange(1, 51))
    expected = read(frame, cluster="c", weights="w")
    small_parts(16)
    dataset = read(frame, cluster="c", weights="w")
    assert len(dataset.row_loaders) == 1
    assert_same(dataset, expected)


def test_pickled_parquet_loaders_contain_no_rows(around, read, small_parts, tmp_path):
    around(x=np.random.default_rng(0).random(20_000)).write_parquet(tmp_path / "t.parquet")
    small_parts(10_000)
    assert all(len(pickle.dumps(part)) < 5_000 for part in read(tmp_path / "t.parquet").row_loaders)


def test_hive_keys_are_columns(around, read, tmp_path):
    frame = around(sex=["a/b c", "a/b c", "M", None], y=[0, 1, 1, 0], zip=["01", "01", "02", "02"])
    directory = tmp_path / "year=2020" / "data"
    frame.to_pandas().to_parquet(directory, partition_cols=["sex", "zip"])
    dataset = read(directory)
    assert (dataset.groupings[0].labels, dataset.groupings[0].unknown_count) == (
        (("a/b c",), ("M",)),
        1,
    )
    assert [(f.name, f.levels) for f in dataset.features] == [("zip", ("01", "02"))]


def test_inconsistent_directory_raises_input_error(around, read, tmp_path):
    around(x=[1, 2]).write_parquet(tmp_path / "a.parquet")
    around(z=[1, 2]).write_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match="differ in the columns 'x', 'z'"):
        read(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta table"):
        read(tmp_path)
