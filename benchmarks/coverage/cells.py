"""The types that a suite of the coverage study consists of.

A suite is a module of this package that is named in `SUITES`. It defines `CELLS`. It may define
`run_checks(cells)`, which returns further checks of its summary, and `IS_SHARP = True`, which adds
the checks of mean coverage and width. With `CHECKS_ALL_CELLS = True`, `run_checks` is also called
on the tuning and held-out cells together.
"""

import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from importlib import import_module
from types import ModuleType

from evenhand import Result
from evenhand._results.document import Row

SUITES = (
    *("payrolls", "requisitions", "membership", "placebo", "strata"),
    *("acic", "heterogeneous"),
    *("data", "information", "robustness", "sampled", "attribution", "models", "sensitivity"),
    *("comparisons", "segments", "hiring"),
    *("remedies", "pay", "forms"),
)
# A suite, a cell's index in it, and the start and stop of a range of replications.
Batch = tuple[str, int, int, int]


@dataclass(frozen=True)
class Trial:
    """One estimate of one replication, with its true value and any baseline method's estimate."""

    row: Row
    truth: float
    baseline: Row | None = None


@dataclass(frozen=True)
class Cell:
    """A setting at one size. `replicate(n, seed)` draws a table and analyses it with one job.

    No method may be tuned on a cell that is `held_aside`. One that `is_enumerated` is a fixed list
    of tables, and takes each one's index in place of a seed.
    """

    setting: str
    n: int
    replicate: Callable[[int, int], list[Trial]]
    replications: int = 200
    held_aside: bool = False
    is_enumerated: bool = False


def match_truth(result: Result, truth: Mapping[tuple[str, str], float]) -> list[Trial]:
    """Pair each value of `truth`, keyed by metric and `get_subject`, with its row."""
    rows = {(row.metric, get_subject(row)): row for row in result.rows}
    return [Trial(rows[key], value) for key, value in truth.items()]


def get_subject(row: Row) -> str:
    """Return the feature of `row`, or else its group, or else its attribute."""
    return row.feature or " & ".join(row.group or row.attribute)


def derive_seed(cell: Cell, replication: int) -> int:
    """Return a seed that differs between cells, so that their errors are independent."""
    if cell.is_enumerated:
        return replication
    return zlib.crc32(f"{cell.setting} {cell.n} {replication}".encode()) // 2


def import_suite(suite: str) -> ModuleType:
    return import_module(f"benchmarks.coverage.{suite}")


def get_cells(suite: str) -> list[Cell]:
    return import_suite(suite).CELLS


def run_batch(_: None, batch: Batch) -> list[dict]:
    """Run the replications of `batch`, and return one JSON record per trial."""
    suite, index, start, stop = batch
    cell, start_time = get_cells(suite)[index], time.process_time()
    seeds = (derive_seed(cell, replication) for replication in range(start, stop))
    trials = [trial for seed in seeds for trial in cell.replicate(cell.n, seed)]
    cell_fields = {"setting": cell.setting, "size": cell.n, "held_aside": cell.held_aside}
    cell_fields["seconds"] = (time.process_time() - start_time) / len(trials)
    return [cell_fields | _to_record(trial) for trial in trials]


def _to_record(trial: Trial) -> dict:
    record = asdict(trial.row) | {"subject": get_subject(trial.row), "truth": float(trial.truth)}
    if trial.baseline is not None:
        record |= {
            f"rival_{key}": getattr(trial.baseline, key) for key in ("estimate", "low", "high")
        }
    return record
