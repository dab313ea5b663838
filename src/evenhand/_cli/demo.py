"""An audit of generated applicants, whose true gaps are known."""

import hashlib
import itertools
import os
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

from evenhand._api import audit
from evenhand._cli import get_terminal_width
from evenhand._errors import InputError
from evenhand._io import write_atomically
from evenhand._options import RunOptions
from evenhand._report.files import has_sha256
from evenhand._report.html import render_report
from evenhand._report.reproduction import format_command
from evenhand._result import Result
from evenhand._results.document import describe_subject
from evenhand.details import Truth
from evenhand.simulate import HIRING

_MIN_ROWS, _MAX_ROWS = 200, 1_000_000


def run_demo(*, report: bool, rows: int = 5000, **run_options: Any) -> tuple[Result, str]:
    """Write the table here and audit that file. Returns the result and some closing words."""
    if not _MIN_ROWS <= rows <= _MAX_ROWS:
        raise InputError(f"rows is {rows}. Give a number from {_MIN_ROWS} to {_MAX_ROWS:,}.")
    seed = RunOptions(**run_options).seed
    table = _write_unique(".csv", HIRING.draw(rows, seed).write_csv())
    options: dict[str, Any] = HIRING.options | {"explain": True} | run_options
    result = _add_truth(audit(table, **options))
    written = [table, _write_unique(".html", render_report(result))] if report else [table]
    description = f"The table was generated. {HIRING.description}"
    epilogue = (
        f"\n{textwrap.fill(description, get_terminal_width())}\n\nWrote {' and '.join(written)}. "
        f"This gives the same numbers:\n\n  {format_command('audit', table, options)}"
    )
    return result, epilogue


def _add_truth(result: Result) -> Result:
    truth: list[Truth] = [
        {**describe_subject(row), "metric": row.metric, "value": value}
        for row in result.rows
        if row.feature is None
        and (value := HIRING.truth.get((row.metric, (row.group or row.attribute)[0]))) is not None
    ]
    return replace(result, details={**result.details, "truth": truth})


def _write_unique(suffix: str, text: str) -> str:
    """Write under the first name that is free, or that already holds this very text."""
    for number in itertools.count(1):
        path = Path(f"evenhand-demo{f'-{number}' if number > 1 else ''}{suffix}")
        if not os.path.lexists(path):
            write_atomically(path, text)
            break
        if has_sha256(path, hashlib.sha256(text.encode()).hexdigest()):
            break
    return str(path)
