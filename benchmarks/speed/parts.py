"""Each part of the benchmark, as a Markdown table. A part imports only what it times."""

import math
import traceback
from importlib import import_module

from benchmarks.pages import table
from benchmarks.speed import timing
from benchmarks.speed.timing import Comparison, Timing

# In order of importance. Each is a module whose `run_benchmarks` yields comparisons or timings.
PARTS = (
    "payroll",
    "data",
    "commands",
    "streaming",
    "attribution",
    "groups",
    "models",
    "strata",
    "segments",
    "questions",
    "remedies",
    "sensitivity",
    "membership",
)


def run_part(part: str, scale: float) -> tuple[str, bool]:
    """Return the Markdown table, and whether `part` finished with every result correct."""
    timing.scale = scale
    records, failure = [], ""
    try:
        records.extend(import_module(f"benchmarks.speed.{part}").run_benchmarks())
    except Exception as error:
        traceback.print_exc()
        failure = f"\n\n**The run failed here**, with `{type(error).__name__}`."
    rows = [
        _format_comparison(record) if isinstance(record, Comparison) else _format_timing(record)
        for record in records
    ]
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    text = table(header, ([row[name] for name in header] for row in rows)) if rows else ""
    return text + failure, not failure and all(record.is_correct for record in records)


def _format_comparison(record: Comparison) -> dict[str, str]:
    ratio = record.peer_seconds / record.seconds
    return {
        "Work": record.label,
        "Evenhand": _format_duration(record.seconds),
        "Peer": record.peer,
        "Its time": _format_duration(record.peer_seconds),
        "Ratio": f"**{_format_number(ratio)}**",
        "Goal": _format_goal(f"{record.target_speedup:,g}", ratio >= record.target_speedup),
        "Remark": _format_remark(record),
    }


def _format_timing(record: Timing) -> dict[str, str]:
    limits = (
        (record.seconds, record.max_seconds, "s"),
        (record.gigabytes, record.max_gigabytes, "GB"),
    )
    return {
        "Work": record.label,
        "Rows": f"{record.row_count:,}",
        "Python": _format_duration(record.python_seconds) if record.python_seconds else "",
        "Command": _format_duration(record.seconds),
        "Peak memory": f"{record.gigabytes:.2f} GB",
        "Goal": "; ".join(
            _format_goal(f"{limit:g} {unit}", used <= limit)
            for used, limit, unit in limits
            if limit
        ),
        "Remark": _format_remark(record),
    }


def _format_goal(description: str, is_met: bool) -> str:
    return f"{description}, {'met' if is_met else '**missed**'}"


def _format_remark(record: Comparison | Timing) -> str:
    return record.remark if record.is_correct else f"**The answer is off.** {record.remark}"


def _format_number(number: float) -> str:
    """Format `number` to two significant figures."""
    decimals = 1 - math.floor(math.log10(number))
    return f"{round(number, decimals):,.{max(decimals, 0)}f}"


def _format_duration(seconds: float) -> str:
    return (
        f"{_format_number(seconds / 3600)} h" if seconds > 3600 else f"{_format_number(seconds)} s"
    )
