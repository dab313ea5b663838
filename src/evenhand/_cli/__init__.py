"""The `evenhand` command: its entry point, and its standard streams."""

import io
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import TextIO

from evenhand._cli.arguments import parse_arguments, replace_keywords
from evenhand._errors import ConvergenceError, InputError
from evenhand._report.words import escape_controls

_BAD_INPUT_STATUS = 2
_INTERRUPTED_STATUS = 130
_MIN_WIDTH, _MAX_WIDTH = 40, 100


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse_arguments(argv)
        # Imported late, so that --help does not wait for it.
        from evenhand._cli.commands import run_command

        return run_command(**options)
    except (InputError, ConvergenceError) as error:
        # Questions are in the user's terms already, and are the only messages of several lines.
        is_asking = isinstance(error, InputError) and error.questions
        lines = str(error).split("\n") if is_asking else [replace_keywords(str(error))]
        message, status = "error: " + "\n".join(map(escape_controls, lines)), _BAD_INPUT_STATUS
    except KeyboardInterrupt:
        # Running fits are waited for. A second Ctrl-C ends the process at once.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        message, status = "stopped.", _INTERRUPTED_STATUS
    # Out here the work has been released, and with it any progress bar.
    write_line(f"evenhand: {message}", sys.stderr)
    return status


def write_line(text: str, stream: TextIO | None) -> None:
    """Print `text`, if there is any. A closed pipe is no error, and keeps a gate's exit status."""
    if not text or stream is None:
        return
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # Python flushes the stream again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is sys.stdout:
            raise InputError(
                f"Cannot write to standard output: {error.strerror}. Send it elsewhere."
            ) from None


def get_terminal_width() -> int:
    return min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)


def allows_bold() -> bool:
    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    return on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
