"""Timers, and the records of what the benchmarks measure."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import evenhand as eh

T = TypeVar("T")

ADULT = {"outcome": "income", "positive": ">50K", "sensitive": "sex"}
LAW = {"outcome": "pass_bar", "positive": 1, "sensitive": "race"}
_MIN_ROWS = 5_000
scale = 1.0


@dataclass(frozen=True)
class Comparison:
    """Evenhand and a peer, timed on the same task in the same run.

    `target_speedup` is the minimum goal for `peer_seconds / seconds`.
    """

    label: str
    peer: str
    seconds: float
    peer_seconds: float
    target_speedup: float
    remark: str = ""
    is_correct: bool = True


@dataclass(frozen=True)
class Timing:
    """One task timed as a Python call and as a command. The limits apply to the command."""

    label: str
    row_count: int
    python_seconds: float | None
    seconds: float
    gigabytes: float
    is_correct: bool
    max_seconds: float | None = None
    max_gigabytes: float | None = None
    remark: str = ""


def scale_row_count(row_count: int) -> int:
    """Return `row_count` times `scale`, but never reduced below `_MIN_ROWS`."""
    return max(int(row_count * scale), min(row_count, _MIN_ROWS))


def matches_truth(result: eh.Result, truth: Mapping[tuple[str, str], float]) -> bool:
    """Return whether each unstratified row covers its `truth` or is within 4 standard errors."""
    pairs = [
        (row, truth[key])
        for row in result.rows
        if not row.stratum and (key := (row.metric, (row.group or row.attribute)[0])) in truth
    ]
    return bool(pairs) and all(
        row.estimate is not None
        and (row.low <= true_value <= row.high or abs(row.estimate - true_value) <= 4 * row.se)
        for row, true_value in pairs
    )


def time_call(function: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """Return the minimum wall time of `repeats` calls, and the last call's result."""
    times = []
    for _ in range(repeats if scale == 1 else 1):
        start_time = time.perf_counter()
        output = function()
        times.append(time.perf_counter() - start_time)
    return min(times), output


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    return time_call(function, repeats)[0]


def get_data_path(name: str) -> Path:
    directory = os.environ.get("EVENHAND_DATA")
    if not directory:
        raise SystemExit("Set EVENHAND_DATA to the folder that holds the public data sets.")
    return Path(directory) / name
