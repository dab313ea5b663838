import io
import sys
import time

import pytest

from evenhand import _parallel as progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def yield_slow_step(screen, seconds):
    deadline = time.monotonic() + seconds
    while not screen.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)
    yield "done"


@pytest.mark.parametrize(
    ("screen", "delay", "shown"),
    [(Terminal, 0.01, True), (Terminal, 60, False), (io.StringIO, 0.01, False)],
)
def test_progress_bar_needs_terminal_and_delay(screen, delay, shown, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := screen())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    steps = yield_slow_step(screen, 10 if shown else 0.1)
    assert list(progress.track_progress(steps, "Fitting [red]", 1)) == ["done"]
    assert "Fitting [red]" in screen.getvalue() if shown else screen.getvalue() == ""
