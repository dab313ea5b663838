import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._result import Result
from evenhand._results.document import Row

STORED = Path(__file__).parent / "version_1"
ROW = Row("raw_gap", ("sex",), ("Female",), ("Male",), estimate=-0.1, low=-0.2, high=0.0, n=50)
DOCUMENT = Result([ROW], ["A note."], {"seed": 0}).to_dict()


def assert_contains(opened, stored):
    """A migration may add keys at any depth, and may lose or change none."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(opened[key], value)
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_contains(*pair)
    else:
        assert opened == stored


def test_document_has_the_promised_keys():
    promised = "metric attribute group reference feature estimate se low high p_value n note"
    [row] = DOCUMENT["rows"]
    assert list(row)[:12] == promised.split()
    assert (row["attribute"], row["group"], row["feature"]) == (["sex"], ["Female"], None)
    assert (DOCUMENT["schema_version"], DOCUMENT["notes"]) == (1, ["A note."])


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("audit", "The model's selection rate is lower for Female than for Male"),
        ("impact", "The rate for Female is below four-fifths"),
        ("sensitivity", "The influence of sex on score"),
    ],
)
def test_results_saved_in_version_1_still_open(name, headline, tmp_path):
    """These files stand for users' saved results. Never write them again."""
    path = STORED / f"{name}.json"
    result = eh.load(path)
    stored = json.loads(path.read_text(encoding="utf-8"))["rows"]
    assert [row.estimate for row in result.rows] == [row["estimate"] for row in stored]
    assert headline in " ".join(repr(result).split())
    result.save(tmp_path / "report.html")
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert result.plot().axes
    plt.close("all")


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("audit_explained", "Where family is Sales"),
        ("audit_by_year", "The gate fails"),
        ("audit_two_models", "With challenger, the selection rate gap"),
        ("audit_membership", "race is estimated from probabilities"),
        ("impact_funnel", "The rate for Female is below four-fifths"),
        ("impact_by_job", "Female in Clerk"),
        ("pay", "Mean pay is 13.0% lower for Female"),
        ("remedy_raises", "bring the like-for-like gap within 2%"),
        ("remedy_rule", "A rule meets the limit"),
        ("sensitivity", "The influence of sex on score"),
    ],
)
def test_results_saved_by_release_0_2_0_open_whole(name, finding, tmp_path):
    """These too stand for users' saved results. Never write them again."""
    path = STORED / "0.2.0" / f"{name}.json"
    result = eh.load(path)
    stored, opened = json.loads(path.read_text(encoding="utf-8")), result.to_dict()
    assert stored["run"]["version"] == "0.2.0"
    assert_contains(opened, stored)
    assert finding in " ".join(repr(result).split())
    result.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert finding in page and "<svg" in page
    assert result.plot().axes
    plt.close("all")


def test_document_is_strict_json():
    row = Row("impact_ratio", ("sex",), estimate=np.float32(0.5), high=math.inf, n=np.int64(3))
    [stored] = json.loads(Result([row], [], {}).to_json())["rows"]
    assert (stored["estimate"], stored["high"], stored["n"]) == (0.5, None, 3)


def test_frame_has_one_schema_whatever_the_rows():
    full, empty = (Result([row], [], {}).to_frame() for row in (ROW, Row("cmi", ("sex",))))
    assert full.schema == empty.schema
    assert full.schema["group"] == pl.List(pl.String)
    assert full["estimate"].to_list() == [-0.1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_ignores_unknown_keys(encoding, tmp_path):
    [row] = DOCUMENT["rows"]
    later = DOCUMENT | {"new": 1, "rows": [row | {"new": [1], "n": 50.0}, row | {"metric": "new"}]}
    (tmp_path / "a.json").write_text(json.dumps(later), encoding=encoding)
    assert eh.load(tmp_path / "a.json").rows[0] == ROW


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DOCUMENT | {"schema_version": 2}, "Upgrade Evenhand"),
        (DOCUMENT | {"rows": [{"metric": "rate", "attribute": "sex"}]}, "damaged"),
        (
            DOCUMENT | {"details": {"gate": 3}},
            "damaged .Expected `object`, got `int` - at `..details.gate`",
        ),
        ([1, 2], "not an Evenhand result"),
        (None, "Cannot read"),
    ],
)
def test_load_rejects_invalid_documents(content, message, tmp_path):
    if content is not None:
        (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(eh.InputError, match=message):
        eh.load(tmp_path / "a.json")
