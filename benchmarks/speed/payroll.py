"""Payrolls with many titles, against pyfixest's regression of log pay with fixed effects."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from pyfixest import feols

import evenhand as eh
from benchmarks.speed.process import run_command, run_python
from benchmarks.speed.tables import PAYROLLS, make_payroll
from benchmarks.speed.timing import Comparison, matches_truth, scale_row_count, time_call

_FORMULA = "log_pay ~ b + rating + tenure | title"
_SCRIPT = f"""
import sys, numpy as np, pandas as pd, pyfixest
table = pd.read_csv(sys.argv[1])
table = table.assign(log_pay=np.log(table["pay"]), b=1.0 * (table["group"] == "B"))
print(pyfixest.feols({_FORMULA!r}, table, vcov="hetero").coef()["b"])
"""


def run_benchmarks() -> Iterator[Comparison]:
    yield _compare_commands(*PAYROLLS[0])
    yield from (_compare_regressions(*shape) for shape in PAYROLLS)


def _compare_regressions(row_count: int, title_count: int, store_count: int) -> Comparison:
    setting, table = make_payroll(scale_row_count(row_count), title_count, store_count)
    table = table.drop("manager", strict=False)
    repeats = 1 if store_count else 7
    elapsed, result = time_call(
        partial(eh.audit, table, **setting.options, metrics="regression_gap_percent"), repeats
    )
    frame = table.with_columns(log_pay=pl.col("pay").log(), b=1.0 * (pl.col("group") == "B"))
    fit = partial(
        feols, _FORMULA + " + store" * bool(store_count), frame.to_pandas(), vcov="hetero"
    )
    with warnings.catch_warnings(action="ignore"):
        peer_elapsed, fitted = time_call(fit, repeats)
    label = f"`regression_gap_percent`, {len(table):,} rows, {title_count:,} titles"
    label += f", {store_count} stores" * bool(store_count)
    return Comparison(
        label,
        "`feols`",
        elapsed,
        peer_elapsed,
        2,
        is_correct=_matches_coefficient(result, fitted.coef()["b"]),
    )


def _compare_commands(row_count: int, title_count: int, store_count: int) -> Comparison:
    setting, table = make_payroll(row_count, title_count, store_count)
    with tempfile.TemporaryDirectory() as directory:
        table.write_csv(path := Path(directory, "payroll.csv"))
        pairs = [
            (run_command("audit", path, **setting.options), run_python("-c", _SCRIPT, path))
            for _ in range(4)
        ]
        result = eh.audit(path, **setting.options)
    elapsed, peer_elapsed = (
        min(cost.seconds for cost in costs) for costs in zip(*pairs, strict=True)
    )
    is_correct = matches_truth(result, setting.truth) and _matches_coefficient(
        result, float(pairs[0][1].output)
    )
    label = f"Default audit, whole command, {row_count:,} rows"
    return Comparison(label, "a pyfixest script", elapsed, peer_elapsed, 2, is_correct=is_correct)


def _matches_coefficient(result: eh.Result, coefficient: float) -> bool:
    [row] = (row for row in result.rows if row.metric == "regression_gap_percent")
    return abs(row.estimate - 100 * np.expm1(coefficient)) < 0.01 * row.se
