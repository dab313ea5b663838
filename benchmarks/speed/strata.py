"""The overhead of 200 strata in an audit."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.coverage.strata import Distribution
from benchmarks.speed.timing import Comparison, measure_seconds, scale_row_count, time_call

_STRATUM_COUNT = 200
_AUDITS = (("Pay audit", 100_000), ("Hiring audit", 20_000), ("Model audit", 1_000_000))


def run_benchmarks() -> Iterator[Comparison]:
    for label, row_count in _AUDITS:
        table = Distribution(_STRATUM_COUNT, titles=300, binary=label != "Pay audit").draw(
            scale_row_count(row_count), 0
        )
        table = table.drop("employee_id", "weight")
        roles = {"outcome": "outcome", "sensitive": "group", "categorical": "unit"}
        if label == "Model audit":
            table = table.with_columns(score=1 / (1 + (-pl.col("tenure")).exp()))
            roles |= {"prediction": "score", "metrics": "model"}
        baseline_elapsed = measure_seconds(partial(eh.audit, table, **roles), repeats=2)
        elapsed, result = time_call(partial(eh.audit, table, **roles, by="unit"), repeats=2)
        name = "selection_rate_gap" if label == "Model audit" else "adjusted_gap"
        overall, *stratum_rows = (row for row in result.rows if row.metric == name)
        estimates = [row.estimate for row in stratum_rows if row.estimate is not None]
        is_correct = (
            len(stratum_rows) == _STRATUM_COUNT
            and abs(np.mean(estimates) - overall.estimate) < 3 * overall.se
        )
        if label == "Model audit":
            # Units differ in who they employ, so raw gaps do not average to the whole table's.
            rates = table.group_by("unit", "group").agg((pl.col("score") >= 0.5).mean())
            means = rates.pivot("group", index="unit").select("B", "A").mean().row(0)
            is_correct = len(stratum_rows) == _STRATUM_COUNT and np.isclose(
                np.mean(estimates), means[0] - means[1]
            )
        yield Comparison(
            f"{label}, {len(table):,} rows",
            "without `by`",
            elapsed,
            baseline_elapsed,
            0.5,
            "",
            is_correct,
        )
