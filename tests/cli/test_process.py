"""What only a real process shows: imports, pipes, a terminal and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys

import pytest

import evenhand as eh

EVENHAND = [sys.executable, "-m", "evenhand"]
IMPACT = ["impact", "hiring.csv", "--decision", "hired", "--sensitive", "sex"]
SLOW_TO_LOAD = {"sklearn", "xgboost", "matplotlib", "pandas", "jinja2", "joblib", "scipy.stats"}


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [(["--help"], {"numpy", "polars", "rich"} | SLOW_TO_LOAD), (IMPACT, SLOW_TO_LOAD)],
)
def test_quick_command_imports_no_slow_library(words, unwanted):
    command = [sys.executable, "-X", "importtime", *EVENHAND[1:], *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "evenhand._cli" in loaded
    assert loaded & unwanted == set()


def test_standard_input_and_an_ascii_terminal():
    done = subprocess.run(
        [*EVENHAND, "impact", "-", *IMPACT[2:], "--output", "a.json"],
        input="sex,hired\nZoë,1\nZoë,0\nMax,1\n".encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        check=True,
    )
    assert rb"Zo\xeb" in done.stdout
    assert ("Zoë",) in {row.group for row in eh.load("a.json").rows}


def test_broken_pipe_keeps_gate_status(working_directory):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*EVENHAND, *IMPACT, "--gate", "impact_ratio=0.99", "--output", "a.json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    verdict = json.loads((working_directory / "a.json").read_text())["details"]["gate"]["verdict"]
    assert done.returncode == {"fail": 3, "inconclusive": 4}[verdict]
    assert b"Traceback" not in done.stderr


def test_long_run_shows_progress_and_stops_on_sigint(working_directory):
    pty = pytest.importorskip("pty")
    table = eh.simulate.HIRING.draw(20_000, seed=0)
    noise = {f"noise{i}": table["years_experience"].shuffle(i) for i in range(10)}
    table.with_columns(**noise).write_parquet("wide.parquet")
    words = "audit wide.parquet --outcome hired --sensitive sex --explain --jobs 2 --output a.html"
    screen, terminal = pty.openpty()
    with (
        subprocess.Popen(
            [*EVENHAND, *words.split()],
            stderr=terminal,
            stdout=subprocess.PIPE,
            env=os.environ | {"TERM": "xterm"},
            # A test run in the background would pass on an ignored Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        open(screen, "rb", buffering=0) as display,
    ):
        os.close(terminal)
        shown = b""
        while b"%" not in shown:
            shown += display.read(4096)
        process.send_signal(signal.SIGINT)
        while b"evenhand: stopped." not in shown:
            shown += display.read(4096)
        assert (process.wait(60), process.stdout.read()) == (130, b"")
    assert b"Traceback" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is left hidden"
    assert sorted(os.listdir(working_directory)) == ["hiring.csv", "wide.parquet"]
