from collections import Counter

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._data.dataset import open_dataset
from evenhand._data.roles import Roles
from evenhand._options import ReadOptions


@pytest.fixture(scope="module")
def staff():
    rng, row_count = np.random.default_rng(0), 600
    return pl.DataFrame(
        {
            "sex": rng.choice(["F", "M"], row_count),
            "pay": rng.normal(50, 5, row_count),
            "site": rng.choice(
                ["Site 10", "Site 2", "SITE 2", ""], row_count, p=[0.4, 0.4, 0.1, 0.1]
            ),
            "year": rng.choice([2025, 2024], row_count),
            "day": np.datetime64("2024-01-01") + rng.integers(0, 366, row_count).astype("m8[D]"),
            "tenure": rng.uniform(0, 9, row_count),
            "code": np.arange(row_count) * 7,
        }
    )


def read_strata(staff, **options):
    return open_dataset(staff, Roles("sex", {"outcome": "pay"}, **options), ReadOptions()).strata


def test_strata_are_in_natural_order_and_include_blanks(staff):
    strata = read_strata(staff, by="site")
    assert strata.labels == (("Site 2",), ("Site 10",), ("(blank)",))
    assert strata.sample_counts[1:] == (
        (staff["site"] == "Site 10").sum(),
        (staff["site"] == "").sum(),
    )
    assert (sum(strata.sample_counts), strata.time_column_index) == (600, None)


@pytest.mark.parametrize(
    ("period", "first", "count"),
    [("month", "2024-01", 12), ("quarter", "2024-Q1", 4), ("year", "2024", 1)],
)
def test_dates_are_binned_by_period(staff, period, first, count):
    day = pl.col("day")
    serial = (day - pl.date(1899, 12, 30)).dt.total_days()
    formatted = [
        day.dt.strftime(date_format) for date_format in ("%d/%m/%Y", "%G-W%V-%u", "%Y%m%d")
    ]
    for column in (day, *formatted, serial, serial + 0.75):
        strata = read_strata(staff.with_columns(column), by="day", period=period)
        assert (strata.labels[0], len(strata), strata.time_column_index) == ((first,), count, 0)


def test_iso_weeks_retain_their_labels_and_years():
    table = pl.DataFrame(
        {"sex": ["F", "M"] * 2, "pay": [1.0, 2, 3, 4], "week": ["2019-W01"] * 2 + ["2020-W53"] * 2}
    )
    strata = read_strata(table, by="week")
    assert (strata.labels, strata.time_column_index) == ((("2019-W01",), ("2020-W53",)), 0)
    assert read_strata(table, by="week", period="year").labels == (("2019",), ("2020",))


def test_numbers_are_dates_only_if_period_requires_it(small_parts):
    table = pl.DataFrame({"sex": ["F", "M"] * 2, "pay": [1.0, 2, 3, 4], "zip": 45_292})
    table = table.with_columns(hire_date="zip", days=19_723, late=pl.Series([45_292] * 3 + [7]))
    assert read_strata(table, by="zip,hire_date", period="year").labels == (("45292", "2024"),)
    with pytest.raises(eh.InputError, match=r"none in 'days'.*serials of 1980 to 2050"):
        read_strata(table, by="days", period="year")
    small_parts(2)
    with pytest.raises(eh.InputError, match="row 4: the value is not one of Excel's serial dates"):
        read_strata(table, by="late", period="year")


def test_partial_baseline_applies_within_other_columns(staff):
    assert read_strata(staff, by=["site", "year"], baseline=2024).baseline_indices == (
        -1,
        0,
        -1,
        2,
        -1,
        4,
    )
    assert read_strata(staff, by="site,year", baseline="site 10,2024").baseline_indices == (
        2,
        2,
        -1,
        2,
        2,
        2,
    )


def test_by_columns_are_always_features(staff):
    roles = Roles("sex", {"outcome": "pay"}, by="year", features="tenure", exclude="year")
    features = open_dataset(staff, roles, ReadOptions()).features
    assert [(feature.name, feature.levels is None) for feature in features] == [
        ("tenure", True),
        ("year", False),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "sight"}, "no column 'sight', given as by"),
        ({"by": "tenure"}, "'tenure' is continuous"),
        ({"by": "code"}, "600 strata of 600 people, too fine"),
        ({"by": "day"}, "holds dates. Give period"),
        ({"by": "sex"}, "both sensitive and by"),
        ({"by": "site", "period": "year"}, "there are none in 'site'"),
        ({"by": "year", "baseline": 2023}, "baseline 2023 is not a value of 'year'"),
        ({"by": "year", "baseline": [2024, 2025]}, "names one stratum"),
        ({"baseline": 2024}, "baseline needs by"),
        ({"by": "day", "period": "week"}, "month, quarter, year"),
    ],
)
def test_invalid_strata_raise_input_error(staff, options, message):
    with pytest.raises(eh.InputError, match=message):
        eh.audit(staff, outcome="pay", sensitive="sex", metrics="raw_gap", **options)


def test_stratum_limit_raises_input_error():
    table = pl.DataFrame({"sex": ["F", "M"] * 15_003, "pay": 1.0, "job": np.arange(30_006) // 3})
    with pytest.raises(eh.InputError, match="more than 10,000 strata"):
        read_strata(table, by="job")


def test_stratum_gap_equals_gap_of_filtered_rows(staff):
    options = {"outcome": "pay", "sensitive": "sex", "reference": "M", "metrics": "raw_gap"}
    rows = eh.audit(staff, by="year", baseline=2024, **options).rows
    filtered = [eh.audit(staff, where=f"year = {year}", **options).rows[0] for year in (2024, 2025)]
    assert [row.stratum for row in rows] == [None, ("2024",), ("2025",), ("2025",)]
    for row, expected in zip(rows[1:3], filtered, strict=True):
        assert (row.estimate, row.se, row.n) == pytest.approx(
            (expected.estimate, expected.se, expected.n)
        )
    assert rows[3].metric == "raw_gap_change"
    assert rows[3].estimate == pytest.approx(filtered[1].estimate - filtered[0].estimate)
    assert rows[3].se == pytest.approx(np.hypot(filtered[0].se, filtered[1].se))


@pytest.mark.parametrize("level_count", [5, 70])
def test_combinations_of_two_columns_match_direct_counts(level_count, around, read):
    """70 levels in each column make too many combinations to enumerate."""
    codes = np.random.default_rng(0).integers(level_count, size=600)
    sites, jobs = codes.astype(str), ((codes * 3 + np.arange(600) % 2) % level_count).astype(str)
    dataset = read(around(site=sites, job=jobs), by=["site", "job"])
    strata, expected = dataset.strata, list(zip(sites, jobs, strict=True))
    assert dict(zip(strata.labels, strata.sample_counts, strict=True)) == Counter(expected)
    assert [strata.labels[int(code)] for code in dataset.load_rows().values["stratum"]] == expected
