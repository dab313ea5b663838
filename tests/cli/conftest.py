from typing import NamedTuple

import pytest

import evenhand as eh
from evenhand._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The working folder, with 300 applicants in hiring.csv."""
    monkeypatch.chdir(tmp_path)
    eh.simulate.HIRING.draw(300, seed=0).write_csv("hiring.csv")
    return tmp_path


@pytest.fixture
def evenhand(capsys):
    def evenhand(*words):
        try:
            status = main(words[0].split() + list(words[1:]))
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return evenhand
