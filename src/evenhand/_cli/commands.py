"""Running a command: do the work, save and print."""

import os
import sys
from pathlib import Path
from typing import Any

import evenhand
from evenhand._cli import allows_bold, get_terminal_width, write_line
from evenhand._errors import InputError
from evenhand._io import write_atomically
from evenhand._report import terminal
from evenhand._report.files import check_study_output
from evenhand._report.reproduction import format_command, format_flags
from evenhand._report.words import escape_controls
from evenhand._result import Result
from evenhand._study import Outputs

_GATE_STATUS = {"pass": 0, "fail": 3, "inconclusive": 4}


def run_command(command: str, file: str = "", json: bool = False, **options: Any) -> int:
    """Run a command with its parsed flags, and return its exit status."""
    if command == "init":
        _write_draft(file, **options)
        return 0
    epilogue = ""
    if command == "run":
        from evenhand._study import Study

        result, outputs = Study.from_file(file).run(options)
    else:
        outputs = Outputs.pop_from(options)
        result, epilogue = _compute_result(command, file, outputs, options)
        outputs.write(result)
    _print_result(result, json)
    write_line(epilogue, sys.stderr if json else sys.stdout)
    for path in outputs.list_written(result):
        write_line(f"Saved {escape_controls(str(path))}", sys.stderr)
    search = result.details.get("search") if command != "show" else None
    if search and search["kind"] is None:
        return _GATE_STATUS["inconclusive" if search["rows_needed"] else "fail"]
    return _GATE_STATUS[result.details["gate"]["verdict"]] if "gate" in result.details else 0


def _compute_result(
    command: str, file: str, outputs: Outputs, options: dict[str, Any]
) -> tuple[Result, str]:
    """Return the result, and any words to close with."""
    if command == "demo":
        from evenhand._cli.demo import run_demo

        outputs.validate(None)
        return run_demo(report=not outputs.documents, **options)
    if command == "show":
        outputs.validate(file)
        return evenhand.load(file), ""
    try:
        return outputs.run(command, file, options), ""
    except InputError as error:
        if not error.questions:
            raise
        raise InputError.from_questions(*error.questions, format_options=format_flags) from None


def _write_draft(file: str, analysis: str, output: str | None = None, **options: Any) -> None:
    if output is None:
        write_line(evenhand.draft_study(file, analysis, **options).rstrip(), sys.stdout)
        return
    path = Path(os.path.expanduser(output))
    check_study_output(path, Path(file))
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists, and may hold your answers. Remove it, or give another name."
        )
    write_atomically(path, evenhand.draft_study(file, analysis, directory=path.parent, **options))
    write_line(
        escape_controls(f"Saved {path}. Check it, and then: {format_command('run', output, {})}"),
        sys.stderr,
    )


def _print_result(result: Result, as_json: bool) -> None:
    if as_json:
        write_line(result.to_json().rstrip(), sys.stdout)
    else:
        write_line(
            terminal.render_summary(result, get_terminal_width(), bold=allows_bold()), sys.stdout
        )
    if notes := terminal.render_notes(result, get_terminal_width()):
        write_line(notes if as_json else f"\n{notes}", sys.stderr)
