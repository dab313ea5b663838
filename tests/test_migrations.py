"""Documents of earlier releases. The files in `version_1` stand for users' own: never edit them."""

import copy
import json
from pathlib import Path

import pytest

import evenhand as eh
from evenhand._report.html import render_report
from evenhand._results.migrations import migrate_document

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"
FIXTURE_NAMES = sorted(
    path.relative_to(FIXTURE_DIRECTORY).as_posix() for path in FIXTURE_DIRECTORY.rglob("*.json")
)
TABLE = {"sex": list("FFMM") * 40, "hired": [0, 1, 1, 1] * 39 + [0] * 4}


def read_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text(encoding="utf-8"))


def render_text(document):
    return " ".join(repr(eh.Result.from_dict(document)).split())


def assert_contains(migrated, stored):
    """Assert that `migrated` has every key and value of `stored`, at any depth."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(migrated[key], value)
    elif isinstance(stored, list):
        for migrated_item, stored_item in zip(migrated, stored, strict=True):
            assert_contains(migrated_item, stored_item)
    else:
        assert migrated == stored


def test_fixtures_cover_both_releases():
    assert {read_fixture(name)["run"]["version"] for name in FIXTURE_NAMES} >= {"0.1.0", "0.2.0"}


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_migration_is_lossless_and_idempotent(name):
    stored = read_fixture(name)
    migrated = migrate_document(stored)
    assert stored == read_fixture(name)
    assert migrate_document(copy.deepcopy(migrated)) == migrated
    assert set(migrated.pop("notes")) >= set(stored.pop("notes"))
    assert_contains(migrated, stored)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_stored_result_opens_and_renders(name):
    result = eh.load(FIXTURE_DIRECTORY / name)
    assert "not a finding of discrimination" in " ".join(repr(result).split())
    assert "<svg" in render_report(result)


@pytest.mark.parametrize(
    ("analysis", "options"),
    [
        (eh.audit, {"outcome": "hired", "metrics": "raw_gap", "gate": {"raw_gap": 0.1}}),
        (eh.impact, {"decision": "hired", "reference": "M", "gate": {"impact_ratio": 0.8}}),
        (eh.sensitivity, {"target": "hired", "metrics": "sobol"}),
    ],
    ids=["audit", "impact", "sensitivity"],
)
def test_current_document_is_unchanged(analysis, options):
    document = analysis(TABLE, sensitive="sex", jobs=1, **options).to_dict()
    assert migrate_document(copy.deepcopy(document)) == document


def test_gate_checks_get_scope():
    checks = migrate_document(read_fixture("0.2.0/audit_by_year.json"))["details"]["gate"]["checks"]
    scopes = {(bool(check["stratum"]), check["scope"], check["of_harm"]) for check in checks}
    assert scopes == {(False, "table", False), (True, "stratum", False)}


@pytest.mark.parametrize(("reference", "limit"), [(None, "at least"), ("Male", "between 1.25 and")])
def test_ratio_limit_of_0_2_0_is_two_sided_with_reference(reference, limit):
    document = read_fixture("0.2.0/impact_by_job.json")
    document["run"]["options"]["reference"] = reference
    assert f"Gate: impact ratio {limit} 0.8" in render_text(document)


def test_audit_of_0_1_0_warns_of_adjusted_gap():
    page = render_report(eh.load(FIXTURE_DIRECTORY / "audit.json"))
    assert "Evenhand 0.1.0 made this result" in page
    # The glossary, which comes later, says what a metric does not show.
    assert "the features explain" not in page.partition('<section id="meanings"')[0]
    assert all(f"<code>{name}</code>" in page for name in ("prob_parity", "unexplained_gap"))


@pytest.mark.parametrize(("name", "adverse"), [("hired", False), ("fired", True), ("y", None)])
def test_audit_of_0_1_0_infers_adverse_from_column_name(name, adverse):
    document = read_fixture("audit.json")
    document["run"]["values"]["outcome"]["name"] = name
    assert migrate_document(document)["run"]["adverse"] is adverse


@pytest.mark.parametrize(("share", "is_mentioned"), [(0.4, True), (0.99, False)])
def test_audit_of_0_1_0_notes_poor_overlap(share, is_mentioned):
    document = read_fixture("audit.json")
    document["details"]["overlap"][0]["share"] = share
    assert (f"mainly of the {share:.0%}" in render_text(document)) == is_mentioned


def test_audit_of_0_1_0_keeps_meaning_of_percent_gap():
    document = read_fixture("audit.json")
    [row] = [r for r in document["rows"] if r["metric"] == "adjusted_gap" and not r["feature"]]
    document["rows"] = [row | {"metric": "adjusted_gap_percent"}]
    text = render_text(document)
    assert "in per cent of the reference group's mean" in text
    assert "like person" not in text


@pytest.mark.parametrize(("name", "is_harm"), [("hired", False), ("terminated", True)])
def test_impact_of_0_1_0_is_invalid_for_harm(name, is_harm):
    document = read_fixture("impact.json")
    document["run"]["values"]["decision"]["name"] = name
    text = render_text(document)
    assert ("these ratios read a harm as a benefit" in text) == is_harm
    assert ("worse off" in text) != is_harm
    assert "spared" not in text
