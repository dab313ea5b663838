"""The search for segments, against the audit that it adds to and against AIF360's bias scan."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.speed.timing import (
    ADULT,
    Comparison,
    get_data_path,
    measure_seconds,
    scale_row_count,
    time_call,
)
from evenhand.simulate import payroll

_TRUE_RULE = "\"workclass\" = 'Local-gov'"


def run_benchmarks() -> Iterator[Comparison]:
    for row_count in (1_500, 50_000):
        yield measure_overhead(scale_row_count(row_count))
    yield compare_bias_scan()


def measure_overhead(row_count: int) -> Comparison:
    setting, rng = payroll(row_count // 5), np.random.default_rng(7)
    frame = setting.draw(row_count, 0).with_columns(site=rng.choice(list("abcde"), row_count))
    outcome, group = setting.options["outcome"], pl.col(setting.options["sensitive"])
    is_disadvantaged = (pl.col("site") == "a") & (group != setting.options["reference"])
    frame = frame.with_columns(pl.col(outcome) * pl.when(is_disadvantaged).then(0.8).otherwise(1))
    audit = partial(eh.audit, frame, **setting.options)
    baseline_elapsed, (elapsed, result) = (
        measure_seconds(partial(audit, discover=False), 3),
        time_call(audit, 3),
    )
    assert result.details["segments"][0]["columns"] == ["site"]
    return Comparison(
        f"Pay audit that finds a segment, {row_count:,} rows",
        "without",
        elapsed,
        baseline_elapsed,
        0.75,
    )


def compare_bias_scan() -> Comparison:
    """Decisions are random, and women in local government have a third of the selection rate."""
    from aif360.detectors import bias_scan as scan

    adult = pl.read_csv(get_data_path("adult.csv")).drop(ADULT["outcome"])
    is_disadvantaged = (
        adult.sql(f"select {_TRUE_RULE} and sex = 'Female' from self").to_series().to_numpy()
    )
    is_selected = np.random.default_rng(7).random(len(adult)) < np.where(is_disadvantaged, 0.1, 0.3)
    frame = adult.with_columns(decision=is_selected)
    elapsed, result = time_call(
        lambda: eh.audit(frame, prediction="decision", sensitive="sex", discover=True), 3
    )
    assert result.details["segments"][0]["rule"] == _TRUE_RULE
    numbers = pl.selectors.numeric()
    binned = adult.with_columns(numbers.qcut(5, allow_duplicates=True)).cast(pl.String)
    binned, observed = binned.fill_null("?").to_pandas(), frame["decision"].to_pandas().astype(int)
    peer_elapsed, (subset, _) = time_call(
        lambda: scan(binned, observed, favorable_value=1, penalty=1.0, num_iters=1)
    )
    remark = f"Our whole audit; one of its ten restarts, which gives {len(subset)} conditions."
    return Comparison("Find a planted segment in Adult", "AIF360", elapsed, peer_elapsed, 2, remark)
