from dataclasses import replace

import polars as pl
import pytest

import evenhand as eh
from evenhand._cli import main

TABLE = pl.DataFrame({"sex": list("FFMM") * 20, "hired": [0, 1, 1, 1] * 20})
NAMES = ["=1+1", "{=A1}", "http://example.org", " @x", "007", "Zoë Secret"]
PEOPLE = pl.DataFrame({"row": range(6), "=name": NAMES, "residual": [-1.5, None, 0, 1, 2, 3]})


@pytest.fixture
def input_path(tmp_path):
    TABLE.write_csv(tmp_path / "staff.csv")
    return tmp_path / "staff.csv"


@pytest.fixture
def result(input_path):
    return replace(eh.impact(input_path, decision="hired", sensitive="sex"), people=PEOPLE)


def test_people_are_absent_from_other_outputs(result, tmp_path):
    result.save(tmp_path / "report.html")
    outputs = [result.to_json(), repr(result), (tmp_path / "report.html").read_text()]
    assert not any("Secret" in text for text in outputs)


def test_people_files_escape_formulas(result, tmp_path):
    result.save_people(tmp_path / "people.xlsx")
    result.save_people(tmp_path / "people.csv")
    assert pl.read_excel(tmp_path / "people.xlsx").equals(PEOPLE)
    written = pl.read_csv(tmp_path / "people.csv")
    assert written["'=name"].to_list() == ["'=1+1", *NAMES[1:3], "' @x", *NAMES[4:]]
    assert written["residual"].equals(PEOPLE["residual"])


def test_save_people_rejects_invalid_paths(result, input_path, tmp_path, capsys):
    with pytest.raises(eh.InputError, match="is the input"):
        result.save_people(input_path)
    with pytest.raises(eh.InputError, match=r"\.csv or \.xlsx"):
        result.save_people(tmp_path / "people.html")
    with pytest.raises(eh.InputError, match="holds no people"):
        replace(result, people=None).save_people(tmp_path / "people.csv")
    shared_path = str(tmp_path / "both.csv")
    command = ["audit", str(input_path), "--outcome", "hired", "--sensitive", "sex"]
    assert main([*command, "--people", shared_path, "--output", shared_path]) == 2
    assert "Give two files" in capsys.readouterr().err


def test_about_is_escaped_in_header(input_path, tmp_path, capsys):
    about = ["title=Q1, 2027", "legend=</style>Privileged", "data_source=<b>HR</b>"]
    command = ["impact", str(input_path), "--decision", "hired", "--sensitive", "sex"]
    main([*command, *(f"--about={entry}" for entry in about), "--output", str(tmp_path / "a.html")])
    page = (tmp_path / "a.html").read_text()
    assert "<h1>Q1, 2027</h1>" in page
    assert page.count("</style>") == 1
    assert "Data source</dt><dd>&lt;b&gt;HR" in page
    assert capsys.readouterr().out.startswith("</style>Privileged\n\nQ1, 2027\n  Data source")
    assert main([*command, "--about", "title"]) == 2
