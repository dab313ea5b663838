"""The 77 settings of the ACIC 2016 benchmark: real features, with simulated groups and outcomes.

Dorie, Hill, Shalit, Scott and Cervone (2019), "Automated versus do-it-yourself methods for causal
inference". Each setting is one table. Its values are in standard deviations of its outcome.
"""

from functools import cache, partial

import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import Check, compute_pooled_mean, count_draws, coverage, metric
from benchmarks.speed.timing import get_data_path
from evenhand._results.document import Row

_ROW_COUNT, _SETTING_COUNT = 4_802, 77


@cache
def read_benchmark() -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    return (
        pl.read_parquet(get_data_path("acic2016/features.parquet")),
        pl.read_parquet(get_data_path("acic2016/outcomes.parquet")),
        pl.read_csv(get_data_path("acic2016/truth.csv")),
    )


def replicate(first_setting: int, row_count: int, index: int) -> list[Trial]:
    features, outcomes, truths = read_benchmark()
    setting = first_setting + 2 * index
    truth = truths.row(by_predicate=pl.col("setting") == setting, named=True)
    scale = truth["outcome_sd"]
    table = features.hstack(outcomes.filter(setting=setting).select("group", "outcome"))
    table = table.with_columns(pl.col("outcome").cast(pl.Float64) / scale)
    result = eh.audit(table, outcome="outcome", sensitive="group", reference="0", jobs=1)
    rows, true_gap = {row.metric: row for row in result.rows}, truth["true_gap"] / scale
    oracle = Row("oracle_gap", ("group",), estimate=truth["oracle_estimate"] / scale)
    return [Trial(rows["adjusted_gap"], true_gap, rows["regression_gap"]), Trial(oracle, true_gap)]


def run_checks(cells: pl.DataFrame) -> list[Check]:
    """The truth is that of these rows, so an interval for their population covers it over 95%."""
    gaps, oracle = cells.filter(metric == "adjusted_gap"), cells.filter(metric == "oracle_gap")
    ratio = (
        compute_pooled_mean(gaps, pl.col("error") ** 2)
        / compute_pooled_mean(oracle, pl.col("error") ** 2)
    ) ** 0.5
    count, description = count_draws(gaps), "Error ÷ that of the estimate that knows both nuisances"
    return [
        Check(
            "`adjusted_gap`: mean coverage",
            compute_pooled_mean(gaps, coverage),
            count,
            at_least=0.93,
        ),
        Check(description, ratio, count, at_most=1.25, format_spec=".2f"),
    ]


CHECKS_ALL_CELLS = True
CELLS = [
    Cell(name, _ROW_COUNT, partial(replicate, first), count, first == 2, is_enumerated=True)
    for name, first in (("odd", 1), ("even", 2))
    for count in [len(range(first, _SETTING_COUNT + 1, 2))]
]
