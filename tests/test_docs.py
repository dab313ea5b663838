"""The examples in README.md and docs/ run as they are written.

A page's `python` and `sh` blocks run in order in one empty folder, and its Python blocks share
their names. A command must exit with 0, unless its line ends in `# exit status N`. The words of a
`text output` block must occur in what the block before it printed; `...` stands for anything.

Not run: commands that install, build or benchmark, and whatever needs a cluster.
"""

import contextlib
import io
import os
import re
import subprocess
import sysconfig
from dataclasses import fields
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from evenhand._cli.arguments import COMMANDS
from evenhand._metrics import METRICS
from evenhand._options import (
    AuditOptions,
    ImpactOptions,
    PayOptions,
    RemedyOptions,
    SensitivityOptions,
)
from evenhand._report.view import list_base_metrics
from evenhand._results.document import Row
from evenhand.details import Details

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SET_UP = re.compile(r"^(make|git|pipx?|uvx?|dask|python3? -m (pip|venv|benchmarks))\b|--scheduler")
CLUSTER = re.compile(r"\bdistributed\b|\bscheduler=")
STATUS = re.compile(r"(.*?)\s+# exit status (\d+).*")
NUMBER = re.compile(r"[<+-]?\d([\d,.]*\d)?")


def run_shell(block):
    lines = [line for line in block.replace("\\\n", " ").splitlines() if not SET_UP.search(line)]
    checked = (STATUS.sub(r'got=0; \1 || got=$?; test "$got" = \2', line) for line in lines)
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", "\n".join(checked)],
        env=os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"{block}\n{done.stdout}"
    return done.stdout


def run_python(block, names):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if not CLUSTER.search(block):
            exec(compile(block, "<example>", "exec"), names)
    plt.close("all")
    return printed.getvalue()


def mask_numbers(text):
    """The last digit of a fitted number may differ between machines, so numbers are masked."""
    return NUMBER.sub("#", " ".join(text.split()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": "__main__"}, ""
    for kind, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if kind == "sh":
            printed = run_shell(block)
        elif kind == "python":
            printed = run_python(block, names)
        elif kind == "text output":
            for part in block.split("..."):
                assert mask_numbers(part) in mask_numbers(printed), printed


def read_prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_readme_links_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in read_prose(PAGES[0])
    ] == []


ARGUMENTS = {
    field.name
    for options in (AuditOptions, ImpactOptions, PayOptions, RemedyOptions, SensitivityOptions)
    for field in fields(options)
}


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ("metrics.md pay.md sensitivity.md", list_base_metrics(METRICS)),
        ("reference.md", COMMANDS),
        ("reference.md input.md", ARGUMENTS),
        ("reference.md input.md", {f.name for c in COMMANDS.values() for f in c.flags}),
        ("reference-json.md", Row.__annotations__),
        ("reference-json.md", Details.__annotations__),
    ],
    ids=["metrics", "commands", "arguments", "flags", "rows", "details"],
)
def test_reference_names_everything(pages, names):
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in pages.split())
    assert [name for name in names if not re.search(f"`(--)?{name}`", text)] == []
