"""The overhead of the checks for questions in an audit."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import polars as pl

import evenhand as eh
from benchmarks.speed import tables
from benchmarks.speed.timing import (
    ADULT,
    Comparison,
    get_data_path,
    measure_seconds,
    scale_row_count,
)
from evenhand._analyses.audit import open_table
from evenhand._data import questions
from evenhand._data.questions import identity
from evenhand._options import AuditOptions

_MAX_OVERHEAD = 0.1
_ROLES = {"outcome": "outcome", "sensitive": "group"}


def run_benchmarks() -> Iterator[Comparison]:
    yield _measure_overhead("Adult", pl.read_csv(get_data_path("adult.csv")), ADULT)
    county = pl.read_csv(get_data_path("county_payroll.csv"))
    yield _measure_overhead("County payroll", county, {"outcome": "salary", "sensitive": "gender"})
    for row_count, title_count in ((5_000, 900), (50_000, 3_000)):
        setting, table = tables.make_payroll(scale_row_count(row_count), title_count, 0)
        yield _measure_overhead(f"Pay audit, {row_count:,} rows", table, setting.options)
    table = tables.make_table(scale_row_count(50_000), 30, categorical=False).drop("score")
    yield _measure_overhead("Yes/no audit, 50,000 by 30 numbers", table, _ROLES)


def _measure_overhead(label: str, table: pl.DataFrame, options: dict) -> Comparison:
    """Time the checks during loading only, since a full audit's timing noise exceeds them."""

    def read_rows() -> None:
        open_table(table, AuditOptions(**options)).load_rows()

    checked_seconds = measure_seconds(read_rows, repeats=5)
    with (
        patch.object(identity, "list_key_candidates", lambda _: identity.KeyCandidates([], [])),
        patch.object(identity, "find_identity", lambda *_: ([], [])),
        patch.object(questions, "_ask_questions", lambda *_: ()),
    ):
        overhead = checked_seconds - measure_seconds(read_rows, repeats=5)
    total = measure_seconds(partial(eh.audit, table, **options), repeats=2)
    target_speedup = round(1 / (1 + _MAX_OVERHEAD), 2)
    return Comparison(label, "without the checks", total, total - overhead, target_speedup)
