import csv
import json
import os
import re
import stat

import polars as pl
import pytest

import evenhand as eh
from evenhand._result import Result
from evenhand._results.document import Row

DATA = "sex,hired\nF,1\nF,0\nM,1\nM,1\nM,0\n"


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(DATA)
    return path


@pytest.fixture
def impact_result(source):
    return eh.impact(source, decision="hired", sensitive="sex")


def save_and_read_csv(result, directory):
    result.save(directory / "result.csv")
    with open(directory / "result.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_result_round_trips_through_json(result, tmp_path):
    result.save(tmp_path / "result.json")
    reloaded = eh.load(tmp_path / "result.json")
    assert reloaded.to_dict() == result.to_dict()
    assert reloaded._repr_html_() == result._repr_html_()


def test_csv_has_every_estimate_at_full_precision(get_result, tmp_path):
    result = get_result("intersections")
    for row, saved in zip(result.rows, save_and_read_csv(result, tmp_path), strict=True):
        assert (saved["metric"], float(saved["estimate"])) == (row.metric, row.estimate)
        if row.group and len(row.group) > 1:
            assert json.loads(saved["group"]) == list(row.group)


@pytest.mark.parametrize("label", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1+1"])
def test_csv_labels_are_not_formulas(label, tmp_path):
    row = Row("raw_gap", (label,), (label,), (label,), label, estimate=-0.5, note=label)
    [saved] = save_and_read_csv(Result([row], [], {}), tmp_path)
    labels = {saved[key] for key in ("attribute", "group", "reference", "feature", "note")}
    assert labels == {f"'{label}"}
    assert saved["estimate"] == "-0.5"


def test_save_rejects_input_path(impact_result, source, tmp_path):
    (tmp_path / "link.csv").symlink_to(source)
    impact_result.save(tmp_path / "result.json")
    for result in (impact_result, eh.load(tmp_path / "result.json")):
        for path in (source, tmp_path / "link.csv"):
            with pytest.raises(eh.InputError, match="is the input"):
                result.save(path)
    assert source.read_text() == DATA


@pytest.mark.parametrize("name", ["result.html", "result.json", "result.csv"])
def test_outputs_omit_input_directory(impact_result, name, tmp_path):
    impact_result.save(tmp_path / name)
    assert str(tmp_path) not in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pdf", "End it in .html"), ("no/a.html", "does not exist"), ("d.html", "ordinary file")],
)
def test_save_rejects_invalid_paths(impact_result, name, message, tmp_path):
    (tmp_path / "d.html").mkdir()
    with pytest.raises(eh.InputError, match=message):
        impact_result.save(tmp_path / name)


def test_outputs_omit_individual_rows(tmp_path):
    table = eh.simulate.HIRING.draw(300, seed=0).with_columns(
        name=pl.format("Person {}", "applicant_id"), savings=pl.col("applicant_id") * 7 + 0.123456
    )
    result = eh.audit(table, outcome="hired", sensitive="sex", jobs=1)
    for name in ("a.html", "a.json", "a.csv"):
        result.save(tmp_path / name)
        assert not re.search(r"Person \d|\d\.123456\b", (tmp_path / name).read_text("utf-8"))


def test_failed_write_keeps_existing_file(impact_result, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "old.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(eh.InputError, match="No space left"):
        impact_result.save(tmp_path / "old.json")
    assert (tmp_path / "old.json").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["data.csv", "old.json"]


def test_save_preserves_file_mode(impact_result, tmp_path):
    (path := tmp_path / "private.html").touch(mode=0o600)
    impact_result.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
