"""Wall time and peak memory of work that runs in a process of its own."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.speed.timing import Timing, time_call

# A process starts with its parent's peak memory, so a small intermediate process measures it.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_REPEAT_BELOW_SECONDS = 2


@dataclass(frozen=True)
class ProcessCost:
    seconds: float
    gigabytes: float
    output: str


def run_python(*arguments: object) -> ProcessCost:
    argv = [sys.executable, "-c", _MEASURE_SCRIPT, sys.executable, *map(str, arguments)]
    completed = subprocess.run(argv, capture_output=True, text=True)
    if completed.returncode:
        raise RuntimeError(completed.stderr)
    output, _, last_line = completed.stdout.rstrip().rpartition("\n")
    seconds, peak_memory = map(float, last_line.split())
    return ProcessCost(seconds, peak_memory / (1e9 if sys.platform == "darwin" else 1e6), output)


def run_command(*arguments: object, **options: object) -> ProcessCost:
    """Measure an `evenhand` command, including start-up, loading and printing."""
    return run_python("-m", "evenhand", *arguments, *_format_flags(options))


@contextmanager
def start_local_cluster() -> Iterator[str]:
    """Yield the address of a Dask scheduler with a worker for each of two cores."""
    from distributed import LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **settings) as cluster:
        yield cluster.scheduler_address


def time_command(
    label: str,
    command: str,
    data: pl.DataFrame | Path,
    options: dict,
    check: Callable[[eh.Result], bool],
    scheduler: str | None = None,
    **limits: float,
) -> Timing:
    """Time `command` reading Parquet and saving the result and the report.

    If `data` is a frame, also time the Python call without `scheduler`, which must agree.
    """
    with tempfile.TemporaryDirectory() as directory:
        result_path, path = Path(directory, "result.json"), data
        if isinstance(data, pl.DataFrame):
            data.write_parquet(path := Path(directory, "table.parquet"))
        files = {"output": [result_path, Path(directory, "report.html")]}
        files |= {"people": Path(directory, "people.csv")} if options.get("people") else {}
        cost, result = (
            run_command(command, path, **options | files, scheduler=scheduler),
            eh.load(result_path),
        )
        row_count = pl.scan_parquet(path).select(pl.len()).collect().item()
    seconds, is_consistent = None, True
    if isinstance(data, pl.DataFrame):
        seconds, python_result = time_call(lambda: getattr(eh, command)(data, **options))
        if seconds < _REPEAT_BELOW_SECONDS:
            seconds = min(seconds, time_call(lambda: getattr(eh, command)(data, **options))[0])
        is_consistent, result = have_equal_estimates(python_result, result), python_result
    return Timing(
        label,
        row_count,
        seconds,
        cost.seconds,
        cost.gigabytes,
        is_consistent and check(result),
        **limits,
    )


def have_equal_estimates(*results: eh.Result) -> bool:
    first, second = (
        np.array([(row.estimate, row.se) for row in result.rows], float) for result in results
    )
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)


def _format_flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            yield from (f"{flag}={key}={item}" for key, item in value.items())
        elif isinstance(value, list):
            yield from (f"{flag}={item}" for item in value)
        elif value is not None:
            yield flag if value is True else f"{flag}={value}"
