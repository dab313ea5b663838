"""Run the coverage study, and write its tables and figure into docs/.

Finished batches are stored under a digest of the code. So the same command resumes after an
interruption, and a larger --scale adds to the stored replications.
"""

import argparse
import hashlib
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from joblib import Parallel, delayed

import evenhand
from benchmarks.coverage.cells import SUITES, Batch, get_cells, run_batch
from benchmarks.coverage.report import build_tables, write_report
from benchmarks.coverage.summary import load_summaries, store_summary, summarise
from evenhand._parallel import run_jobs, use_workers

_BATCH_SIZE = 10
_PRINTED_COLUMNS = (
    "setting",
    "n",
    "metric",
    "subject",
    "replications",
    "declined",
    "truth",
    "coverage",
)
_PRINTED_COLUMNS += ("bias", "spread", "se", "error_ratio", "width_ratio")


def main() -> None:
    options = _build_parser().parse_args()
    is_dry_run = bool(options.n or options.replications or options.tuning)
    cache_directory, summaries = options.store or Path("build/coverage") / _hash_sources(), {}
    for suite in [] if options.report_only else options.suite or SUITES:
        if not (trials := _run_suite(suite, cache_directory / suite, options)):
            continue
        summaries[suite] = summary = summarise(trials)
        minutes = sum(trial["seconds"] for trial in trials) / 60
        print(f"{suite}: {minutes:.1f} CPU-minutes", file=sys.stderr)
        if is_dry_run:
            selected = summary.filter(pl.col("metric").str.contains(options.show)).select(
                _PRINTED_COLUMNS
            )
            print(selected.write_csv(separator="\t", float_precision=3))
        else:
            store_summary(suite, summary, keep_others=bool(options.setting))
    if is_dry_run:
        print(*build_tables(summaries)[0].values(), sep="\n\n")
    else:
        sys.exit(0 if write_report(load_summaries()) else 1)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--setting", action="append", help="redo only these")
    parser.add_argument("--scale", type=float, default=1, help="multiply the replications by this")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--scheduler", help="run on this Dask cluster")
    parser.add_argument("--store", type=Path, help="keep batches here, whatever the code")
    parser.add_argument("--report-only", action="store_true", help="redraw from the summaries")
    trial = parser.add_argument_group("trials, which print and leave docs/ alone")
    trial.add_argument("--tuning", action="store_true", help="skip the settings held aside")
    trial.add_argument("--n", action="append", type=int, help="only these numbers of rows")
    trial.add_argument("--replications", type=int, help="this many in every cell")
    trial.add_argument("--show", default="", help="list the cells of metrics that match this")
    return parser


def _hash_sources() -> str:
    directories = Path(evenhand.__file__).parent, Path(__file__).parent
    directories += (Path(__file__).parents[1] / "generators",)
    sources = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _run_suite(suite: str, cache_directory: Path, options: argparse.Namespace) -> list[dict]:
    """Return the trial records of `suite`, running the batches not in `cache_directory`."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    files = {}
    for index, cell in enumerate(get_cells(suite)):
        is_selected = cell.setting in (options.setting or [cell.setting])
        is_selected &= cell.n in (options.n or [cell.n]) and not (
            options.tuning and cell.held_aside
        )
        total = options.replications or max(math.ceil(options.scale * cell.replications), 2)
        total = cell.replications if cell.is_enumerated else total
        for start in range(0, total if is_selected else 0, _BATCH_SIZE):
            stop = min(start + _BATCH_SIZE, total)
            name = f"{cell.setting}-{cell.n}-{start}-{stop}.json".replace("/", "_")
            files[suite, index, start, stop] = cache_directory / name
    missing = [batch for batch, path in files.items() if not path.exists()]
    for done_count, (batch, trials) in enumerate(
        zip(missing, _run_batches(missing, options), strict=True), 1
    ):
        temporary_path = files[batch].with_suffix(".part")
        temporary_path.write_text(json.dumps(trials))
        temporary_path.replace(files[batch])
        print(f"\r{suite}: {done_count} of {len(missing)} batches", end="", file=sys.stderr)
    print(file=sys.stderr)
    return [trial for path in files.values() for trial in json.loads(path.read_text())]


def _run_batches(batches: list[Batch], options: argparse.Namespace) -> Iterator[list[dict]]:
    if options.scheduler:
        with use_workers(None, options.scheduler):
            yield from run_jobs(run_batch, None, batches)
    else:
        # Processes, since small audits spend their time in the interpreter.
        parallel = Parallel(options.jobs, return_as="generator", batch_size=1)
        yield from parallel(delayed(run_batch)(None, batch) for batch in batches)


if __name__ == "__main__":
    main()
