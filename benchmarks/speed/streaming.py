"""Commands on ten million rows, in a directory of Parquet files."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

import evenhand as eh
from benchmarks.speed.process import have_equal_estimates, start_local_cluster, time_command
from benchmarks.speed.tables import make_applicants, make_payroll
from benchmarks.speed.timing import Timing, matches_truth, scale_row_count

_FILE_COUNT, _FILE_ROWS, _IMPACT_RATIO = 10, 1_000_000, 0.75


def run_benchmarks() -> Iterator[Timing]:
    yield from _time_hiring()
    with tempfile.TemporaryDirectory() as directory:
        for index in range(_FILE_COUNT):
            setting, table = make_payroll(
                scale_row_count(_FILE_ROWS), scale_row_count(20_000), seed=index
            )
            table.write_parquet(Path(directory, f"part-{index}.parquet"))
        results = []

        def check_result(result: eh.Result) -> bool:
            results.append(result)
            return matches_truth(result, setting.truth) and have_equal_estimates(results[0], result)

        audit = "audit", Path(directory), setting.options, check_result
        yield time_command("Pay audit, 20,000 titles", *audit, max_seconds=120, max_gigabytes=4)
        with start_local_cluster() as scheduler:
            timing = time_command("The same on Dask", *audit, scheduler=scheduler)
        yield replace(timing, remark="The same numbers. The workers' memory is not counted.")


def _time_hiring() -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory, limits = Path(directory_name), {"max_seconds": 10, "max_gigabytes": 1}
        for index in range(_FILE_COUNT):
            table = make_applicants(
                scale_row_count(_FILE_ROWS),
                scale_row_count(_FILE_ROWS) // 100,
                _IMPACT_RATIO,
                index,
            )
            table.write_parquet(directory / f"part-{index}.parquet")
        for column, reference, group in (("sex", "Male", "Female"), ("race", "Ash", "Fir")):
            roles = {"decision": "hired", "sensitive": column, "reference": reference}
            check_result = partial(
                matches_truth, truth={("pooled_impact_ratio", group): _IMPACT_RATIO}
            )
            label = f"Impact by {column} in 10,000 requisitions"
            yield time_command(
                label, "impact", directory, roles | {"by": "requisition"}, check_result, **limits
            )

        def check_rates(result: eh.Result) -> bool:
            rates = pl.scan_parquet(directory).group_by("race").agg((pl.col("score") >= 0.2).mean())
            return matches_truth(
                result, {("selection_rate", race): rate for race, rate in rates.collect().rows()}
            )

        roles = {"outcome": "hired", "prediction": "score", "sensitive": ["sex", "race"]}
        roles |= {"threshold": 0.2, "metrics": "model"}
        yield time_command("Model audit by sex and race", "audit", directory, roles, check_rates)
