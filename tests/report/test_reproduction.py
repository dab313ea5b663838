import json
import shlex

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._cli import main
from evenhand._report.reproduction import format_reproduction

NAMES = ["sex", "hired", "remote", "score"]
ROLES = {"outcome": "hired", "sensitive": "sex", "metrics": ["raw_gap", "adjusted_gap"]}


@pytest.fixture
def write_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    columns = rng.choice(["F", "M"], 300), *(rng.random((2, 300)) < 0.5), rng.random(300)
    table = pl.DataFrame(dict(zip(NAMES, columns, strict=True)))
    return lambda header=True: table.write_csv("t.csv", include_header=header)


@pytest.mark.parametrize(
    "options",
    [
        {"discover": False},
        {"adverse": False, "positive": False},
        {"by": "remote", "baseline": True},
        {"by": "remote", "baseline": False},
        {"features": []},
        {"person": False, "duplicates": "drop", "min_group_size": 200},
        {"missing": [-99, {"score": [0, 1], "remote": []}], "unknown": []},
        {"labels": {"sex": {"F": "Women", "sex": "Sex"}, "hired": "Got the job"}},
        {"where": "score > 0.1 and sex <> 'X'", "confidential": True},
        {"header": NAMES},
        {"header": False, "outcome": "2", "sensitive": "1"},
    ],
    ids=str,
)
def test_command_reproduces_result(write_table, capsys, options):
    write_table(header="header" not in options)
    result = eh.audit("t.csv", **ROLES | options)
    assert main([*shlex.split(format_reproduction(result.run))[1:], "--json"]) == 0
    reproduced, stored = json.loads(capsys.readouterr().out), result.to_dict()
    assert (reproduced["rows"], reproduced["details"]) == (stored["rows"], stored["details"])


def test_command_reads_piped_input_from_stdin(write_table, monkeypatch):
    write_table()
    with open("t.csv") as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert format_reproduction(eh.audit("-", **ROLES).run).startswith("evenhand audit - --")


def test_command_uses_double_quotes(write_table):
    write_table()
    command = format_reproduction(eh.audit("t.csv", where="sex <> 'X'", **ROLES).run)
    assert """--where "sex <> 'X'" """ in command
