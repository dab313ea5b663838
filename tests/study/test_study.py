"""Studies: drafting, running, saving and reproducing."""

import json
import re
import shlex
import tomllib

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._cli import main
from evenhand._report.html import render_report
from evenhand._report.reproduction import format_reproduction
from tests.questions.helpers import draw_payroll

STUDY = """analysis = "pay"
data = "in/payroll.csv"
output = ["report.html"]

sensitive = "Geschlecht"
pay = "Grundgehalt"
features = ["Stufe"]
jobs = 1
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Holds a German payroll and its study. The working directory is another."""
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "pay study"
    (directory / "in").mkdir(parents=True)
    table, rng = draw_payroll(300)
    table.select(
        Personalnummer=pl.int_range(1_000, 1_300),
        Geschlecht=pl.col("sex").replace({"F": "weiblich", "M": "männlich"}),
        Stufe="tier",
        Grundgehalt="pay",
        Lage=(pl.col("pay") / pl.col("pay").median().over("tier")).round(3),
        **{"Büro\n# Etage": rng.integers(4, size=300)},
    ).write_csv(directory / "in/payroll.csv")
    (directory / "study.toml").write_text(STUDY, encoding="utf-8")
    return directory


def test_study_gives_the_result_of_the_call(directory):
    result = eh.run_study(directory / "study.toml")
    options = {"sensitive": "Geschlecht", "pay": "Grundgehalt", "features": "Stufe", "jobs": 1}
    assert result.rows == eh.pay(directory / "in/payroll.csv", **options).rows
    assert "evenhand run study.toml" in (directory / "report.html").read_text(encoding="utf-8")
    assert re.search(r"Study +study.toml", repr(result))


def test_study_saved_on_windows(directory):
    expected = eh.run_study(directory / "study.toml", output=[])
    text = STUDY.replace('"in/payroll.csv"', r"'in\payroll.csv'")
    (directory / "study.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert eh.run_study(directory / "study.toml", output=[]).rows == expected.rows


def test_flags_override_keys_and_are_reproduced(directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    assert main(["run", "study.toml", "--no-features", "--where", "Stufe <> 'G0'", "--json"]) == 0
    first = json.loads(capsys.readouterr().out)
    assert (first["run"]["features"], first["run"]["rows_used"] < 300) == ([], True)
    assert main([*shlex.split(format_reproduction(first["run"]))[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == first["rows"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("features", "featurs", "line 7: pay has no key 'featurs'. Did you mean 'features'"),
        ('["Stufe"]', '["Stufe", "Eintritt"]', "line 7: There is no column 'Eintritt'"),
        ('"Grundgehalt"', '"Gehalt"', "line 6: There is no column 'Gehalt'"),
        ("jobs = 1", "level = 95", "line 8: level is 95"),
        ("jobs = 1", '[labels]\nSex = "S"', "line 8: There is no column 'Sex'"),
        ("jobs = 1", "jobs = one", r"not valid TOML: .*line 8"),
        ('"pay"\n', '"wages"\n', "line 1: analysis must be one of"),
        ("in/payroll", "in/payrol", "line 2: There is no file"),
        ('["report.html"]', "3", "line 3: output is 3"),
        ("report.html", "in/payroll.csv", "is the input"),
        ('pay = "Grundgehalt"', "", "pay is not set"),
        (
            'features = ["Stufe"]',
            "people = true",
            r'If all these are fair grounds: features = \["Stufe"',
        ),
    ],
)
def test_fault_in_a_study_names_its_line(directory, old, new, message):
    (directory / "study.toml").write_text(STUDY.replace(old, new), encoding="utf-8")
    with pytest.raises(eh.InputError, match=message):
        eh.run_study(directory / "study.toml")


def test_saved_study_repeats_the_command(directory, capsys):
    flags = (
        "--outcome Grundgehalt --sensitive Geschlecht --exclude Lage --metrics raw_gap,adjusted_gap"
    )
    flags += (
        " --labels Geschlecht:weiblich=Frauen --missing Lage=-1 --gate raw_gap_percent=50 --json"
    )
    paths = ["--save-study", str(directory / "saved.toml"), "--output", "r.json"]
    assert main(["audit", str(directory / "in/payroll.csv"), *flags.split(), *paths]) == 0
    saved = tomllib.loads((directory / "saved.toml").read_text(encoding="utf-8"))
    assert (saved["data"], saved["output"]) == ("in/payroll.csv", ["../r.json"])
    expected = json.loads(capsys.readouterr().out)
    result = eh.run_study(directory / "saved.toml")
    assert (result.to_dict()["rows"], result.to_dict()["details"]) == (
        expected["rows"],
        expected["details"],
    )
    result.save_study("again.toml")
    assert eh.run_study("again.toml").rows == result.rows


def test_run_on_a_frame_has_no_study(tmp_path):
    result = eh.audit(draw_payroll()[0], outcome="pay", sensitive="sex", metrics="rate")
    with pytest.raises(eh.InputError, match="A study names a file"):
        result.save_study(tmp_path / "s.toml")


@pytest.mark.parametrize("analysis", ["pay", "audit", "remedy"])
def test_draft_runs_as_it_stands(directory, analysis):
    path = directory / "draft.toml"
    command = [
        "init",
        str(directory / "in/payroll.csv"),
        "--analysis",
        analysis,
        "--output",
        str(path),
    ]
    assert main(command) == 0
    text = path.read_text(encoding="utf-8")
    study = tomllib.loads(text)
    assert (study["data"], study["sensitive"], study["person"]) == (
        "in/payroll.csv",
        "Geschlecht",
        "Personalnummer",
    )
    assert study["features"] == ["Stufe", "Büro\n# Etage"][: 2 if analysis == "audit" else 1]
    assert '# "Lage",  # it nearly gives the outcome' in text
    assert "# Geschlecht: categories, 2 values such as" in text
    assert not re.search(r"\d{5}", text)
    assert "draft.toml" in render_report(eh.run_study(path, jobs=1))
    assert main(command) == 2
    assert path.read_text(encoding="utf-8") == text


def test_draft_is_finished_by_removing_comment_marks(tmp_path):
    rng = np.random.default_rng(0)
    table = {"Sex": rng.choice(["H", "M"], 200), "Salario": rng.uniform(3e4, 6e4, 200)}
    pl.DataFrame(table).write_csv(tmp_path / "t.csv")
    text = eh.draft_study(tmp_path / "t.csv", "pay", directory=tmp_path)
    assert "TO DO: A pay gap is in per cent" in text
    (tmp_path / "s.toml").write_text(
        text.replace('# reference = "H"', 'reference = "H"'), encoding="utf-8"
    )
    assert eh.run_study(tmp_path / "s.toml").rows[0].reference == ("H",)


@pytest.mark.parametrize("analysis", ["audit", "impact", "pay", "remedy", "sensitivity"])
def test_draft_of_unrecognised_columns_says_what_to_set(tmp_path, analysis):
    pl.DataFrame({"q1": ["a", "b"] * 20, "q2": range(40)}).write_csv(tmp_path / "t.csv")
    text = eh.draft_study(tmp_path / "t.csv", analysis)
    assert "sensitive" not in tomllib.loads(text)
    assert "# TO DO: The column that holds the groups" in text
