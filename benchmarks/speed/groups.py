"""Audits of many groups, against release 0.1.0."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.speed import timing
from benchmarks.speed.previous import time_previous_release
from benchmarks.speed.tables import make_table
from benchmarks.speed.timing import Comparison, scale_row_count, time_call

_ROLES = {"outcome": "outcome", "sensitive": "group"}
# Row count and group count.
SHAPES = ((20_000, 200), (200_000, 600))


def run_benchmarks() -> Iterator[Comparison]:
    for row_count, group_count in SHAPES:
        table = make_random_groups(row_count, group_count).to_pandas()
        eh.audit(table.head(2000), **_ROLES)
        elapsed, result = time_call(partial(eh.audit, table, **_ROLES))
        label = f"{group_count} groups, {len(table):,} rows"
        for peer in time_previous_release(table, _ROLES):
            yield Comparison(
                label,
                seconds=elapsed,
                target_speedup=5,
                is_correct=has_nominal_coverage(result),
                **peer,
            )


def make_random_groups(row_count: int, group_count: int) -> pl.DataFrame:
    codes = np.random.default_rng(2).integers(
        group_count * scale_row_count(row_count) // row_count, size=scale_row_count(row_count)
    )
    table = make_table(len(codes), 5, categorical=False).drop("score")
    return table.with_columns(group="g" + pl.Series(codes).cast(pl.String))


def has_nominal_coverage(result: eh.Result) -> bool:
    """The 100 largest groups get a like-for-like gap, and about 95% of those must cover 0."""
    gaps = [row for row in result.rows if row.metric == "adjusted_gap" and row.se is not None]
    is_complete = len(gaps) >= 99 or timing.scale < 1
    return is_complete and np.mean([row.low <= 0 <= row.high for row in gaps]) > 0.85
