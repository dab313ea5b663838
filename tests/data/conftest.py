import numpy as np
import polars as pl
import pytest

from evenhand._data.dataset import open_dataset
from evenhand._data.roles import Roles
from evenhand._io import limits
from evenhand._options import ReadOptions


@pytest.fixture(scope="session")
def read():
    """Open a dataset. By default the sensitive column is "sex" and the outcome is "y"."""

    def read(data, *, reading=None, **roles):
        roles = {"sensitive": "sex", "values": {"outcome": "y"}, **roles}
        reading = dict(reading or {})
        return open_dataset(
            data, Roles(**roles, where=reading.pop("where", None)), ReadOptions(**reading)
        )

    return read


@pytest.fixture(scope="session")
def read_features(read):
    """Read the feature matrix, with columns in the order of the input."""

    def read_features(data):
        dataset = read(data)
        return dataset.load_rows().features[
            :, np.argsort([f.input_index for f in dataset.features])
        ]

    return read_features


@pytest.fixture(scope="session")
def around():
    """Build a frame of `columns`, plus a sensitive column "sex" and an outcome "y"."""

    def around(**columns):
        row_count = len(next(iter(columns.values())))
        base = {"sex": np.resize(["F", "M"], row_count), "y": np.resize([0, 1, 1], row_count)}
        return pl.DataFrame(base | columns)

    return around


@pytest.fixture(scope="session")
def assert_same():
    def assert_same(actual, expected):
        assert actual.groupings == expected.groupings
        assert actual.features == expected.features
        assert actual.value_columns == expected.value_columns
        actual_rows, expected_rows = actual.load_rows(), expected.load_rows()
        np.testing.assert_array_equal(actual_rows.features, expected_rows.features)
        np.testing.assert_equal(actual_rows.values, expected_rows.values)
        np.testing.assert_equal(actual_rows.groups, expected_rows.groups)
        np.testing.assert_array_equal(
            actual_rows.sample.sample_weight, expected_rows.sample.sample_weight
        )
        np.testing.assert_equal(actual_rows.sample.clusters, expected_rows.sample.clusters)

    return assert_same


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_parts(monkeypatch):
    return lambda row_count=16: monkeypatch.setattr(limits, "PARTITION_ROWS", row_count)


@pytest.fixture
def staff():
    """A typed frame with every type of column, and one missing value in each."""
    rng = np.random.default_rng(0)
    row_count = 70
    frame = pl.DataFrame(
        {
            "sex": rng.choice(["Female", "Male"], row_count),
            "y": rng.integers(0, 2, row_count),
            "pay": rng.integers(20_000, 200_000, row_count),
            "score": rng.normal(size=row_count),
            "team": rng.choice(["Zoë's", "a, b", 'say "hi"', "NA", "None"], row_count),
            "postcode": rng.choice(["01234", "02138", "90210"], row_count),
            "remote": rng.random(row_count) < 0.4,
            "joined": pl.Series(rng.integers(10_000, 20_000, row_count), dtype=pl.Int32).cast(
                pl.Date
            ),
        }
    )
    return frame.with_columns(
        pl.when(pl.int_range(row_count) != 3 + 5 * index).then(name)
        for index, name in enumerate(frame.columns)
    )
