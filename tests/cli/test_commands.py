import hashlib
import html
import inspect
import json
import re
import shlex

import pytest

import evenhand as eh
from evenhand._cli.arguments import COMMANDS, parse_arguments

IMPACT = "impact hiring.csv --decision hired --sensitive sex"


@pytest.mark.parametrize("command", ["audit", "impact", "sensitivity"])
def test_every_keyword_has_a_flag(command):
    parameters = inspect.signature(getattr(eh, command)).parameters
    keywords = parameters.keys() - {"data", "learner", "group_learner", "model"}
    assert {item.name for item in COMMANDS[command].flags} == keywords | {
        "output",
        "json",
        "save_study",
    }
    for name in keywords:
        assert parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        assert f"\n    {name}: " in getattr(eh, command).__doc__


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--reference Female", "reference", "Female"),
        ("--reference <=50K", "reference", "<=50K"),
        ("--reference SEX=a=b --reference age=old", "reference", {"sex": "a=b", "age": "old"}),
        ("--cuts age=40,55 --cuts age=65", "cuts", {"age": ["40", "55", "65"]}),
        ("--feature-groups home=wed,kids", "feature_groups", {"home": ["wed", "kids"]}),
        ("--positive 1 --positive 2", "positive", ["1", "2"]),
        ("--gate raw_gap=0.1,cmi=0.2", "gate", ["raw_gap=0.1", "cmi=0.2"]),
        ("--level 0.9 --level 0.9", "level", 0.9),
        ("--metrics rate,cmi --metrics parity", "metrics", ["rate", "cmi", "parity"]),
    ],
)
def test_flags_become_keywords(flags, name, value):
    assert (
        parse_arguments(f"audit t.csv --sensitive sex --sensitive age {flags}".split())[name]
        == value
    )


def test_json_on_stdout_equals_python_result(evenhand):
    status, out, err = evenhand("audit hiring.csv --outcome hired --sensitive sex --json --jobs 1")
    expected = eh.audit("hiring.csv", outcome="hired", sensitive="sex", jobs=2)
    assert status == 0
    assert json.loads(out)["rows"] == expected.to_dict()["rows"]
    assert "applicant_id" in err


def test_show_prints_and_converts_a_saved_result(evenhand, working_directory):
    first = evenhand(f"{IMPACT} --output a.json --output a.html")
    again = evenhand("show a.json --output b.html")
    assert again.out == first.out
    assert (working_directory / "b.html").read_bytes() == (
        working_directory / "a.html"
    ).read_bytes()


def test_report_has_reproduction_command(evenhand, working_directory):
    first = evenhand(
        "audit hiring.csv --outcome hired --sensitive sex --sensitive years_experience --cuts "
        "years_experience=5 --reference sex=Female --metrics raw_gap --seed 3 --gate raw_gap=0.9 "
        "--missing=-99 --json --output a.html"
    )
    report = (working_directory / "a.html").read_text(encoding="utf-8")
    assert hashlib.sha256((working_directory / "hiring.csv").read_bytes()).hexdigest() in report
    [command] = re.findall("<pre>evenhand (.*)</pre>", report)
    assert evenhand(*shlex.split(html.unescape(command)), "--json").out == first.out


@pytest.mark.parametrize(("selected", "status"), [(500, 0), (200, 3), (400, 4)])
def test_gate_sets_exit_status(evenhand, working_directory, selected, status):
    rows = f"F,1,{selected}\nF,0,{1000 - selected}\nM,1,500\nM,0,500\n"
    (working_directory / "hiring.csv").write_text(f"sex,hired,n\n{rows}")
    done = evenhand(f"{IMPACT} --counts n --gate impact_ratio=0.8 --output a.html")
    assert done.status == status
    assert (working_directory / "a.html").exists()


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("sex,yy\nF,1\nM,0", "", "no column 'y', given as outcome. Did you mean 'yy'?"),
        ("sex,y,x,y\nF,1,2,3\nM,0,1,2", "", "the columns named 'y' differ"),
        ("sex,y\nF,1\nM,1", "", "'y' is constant"),
        ("sex,y\nF,1\nM,0", "--positive 2", "never occurs"),
        ("sex,y\nF,1\nF,0", "", "one group only"),
        ("", "", "is empty"),
        ("sex,y,x\nF,1,inf\nM,0,2", "", "infinite"),
        ("sex,y,a,b\nF,1,1,2\nM,0,2,1", "--features a,c", "no column 'c'"),
        ("sex,y\nF,1\nM,0", "--positiv 1", "Did you mean --positive?"),
        ("sex,y\nF,1\nM,0", "--outcome z", "--outcome is given as both 'y' and 'z'"),
        ("sex,y\nF,1\nM,0", "--level 95", "level is 95.0. Give a number between 0 and 1"),
        ("sex,y\nF,1\nM,0", "race", "Repeat a flag"),
        ("sex,y\nF,1\nM,0", "--reference F --reference M", "name the column"),
        ("sex,y\nF,1\nM,0", "--cuts 1 --cuts sex=2", "Name the column in every"),
        ("sex,y\nF,1\nM,0", "--feature-groups a", "Give a name and its columns"),
        ("sex,y\nF,1\nM,0", "--output t.csv", "is the input"),
        ("sex,y\nF,1\nM,0", "--output a\x1b[2J.pdf", r"a\x1b[2J.pdf"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(evenhand, working_directory, table, flags, message):
    (working_directory / "t.csv").write_text(table)
    status, out, err = evenhand(f"audit t.csv --outcome y --sensitive sex {flags}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert (working_directory / "t.csv").read_text() == table


def test_output_path_is_validated_before_the_analysis(evenhand):
    assert "folder" in evenhand("audit absent.csv --outcome y --sensitive s --output no/a.html").err


def test_questions_are_answered_with_flags(evenhand, working_directory):
    (working_directory / "t.csv").write_text("sex,y\nF,in\nM,out\nF,out")
    status, out, err = evenhand("impact t.csv --decision y --sensitive sex")
    assert (status, out) == (2, "")
    assert "The table raises 2 questions." in err
    assert "  If it is 'in': --positive in\n" in err
    assert "  If it is a benefit: --no-adverse\n" in err
    assert evenhand("impact t.csv --decision y --sensitive sex --positive in --no-adverse")[0] == 0
