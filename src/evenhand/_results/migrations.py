"""The migration of documents that releases 0.1.0 and 0.2.0 stored to the current form.

A migration only adds keys and notes. Where an earlier release meant something else by a number,
it records that in one of three keys of `run`, which no current analysis writes:

* `invalid_reason`: why the impact ratios must not be used. It replaces their headline.
* `metric_meanings`: the definitions, by metric, that differ from the registry's.
* `two_sided_ratio_limit`: the gate held each impact ratio between the limit and its reciprocal.
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from evenhand._phrasing import format_group
from evenhand.details import Overlap, Run

# Keys that every current `run` has, with the values that mean what their absence meant. No release
# omitted those from `analysis` onward, but a result that is assembled by hand may.
RUN_DEFAULTS: Run = {
    "cluster": None,
    "person": [],
    "labels": {"columns": {}, "values": {}},
    "analysis": "audit",
    "level": 0.95,
    "rows_dropped": {},
    "features": [],
    "columns_left_out": {},
    "columns": {},
    "input": {},
    "values": {},
    "options": {},
}
# Below this proportion of overlap, the reader is told whom a like-for-like gap speaks for.
_MIN_FULL_OVERLAP = 0.9
_ADJUSTED_GAP_WARNING = (
    "Evenhand 0.1.0 made this result. Its like-for-like gap can be far off where a feature has "
    "many levels, such as job title: run the audit again."
)


def migrate_document(document: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed JSON `document` with everything that the current release would write.

    `document` is not modified. The migration is idempotent, and leaves a current document equal.
    Unreleased builds share a version with a release, so each step tests for the key that it adds.
    """
    run = dict(document["run"])
    run |= {key: deepcopy(value) for key, value in RUN_DEFAULTS.items() if key not in run}
    details = dict(document.get("details", {}))
    migrated = document | {"run": run, "details": details}
    # A value of another type is left for the validation that follows to report.
    if isinstance(details.get("gate"), dict):
        _migrate_gate(migrated)
    if isinstance(details.get("impact"), dict):
        tables = [t | {"benchmark": t.get("benchmark")} for t in details["impact"]["tables"]]
        details["impact"] = details["impact"] | {"tables": tables}
    # No sensitivity analysis has `adverse`, and those of 0.1.0 need no further step.
    if run.get("version") == "0.1.0" and run["analysis"] != "sensitivity" and "adverse" not in run:
        _infer_adverse(run)
        metrics = dict.fromkeys(row["metric"] for row in document["rows"])
        if meanings := _describe_percent_metrics(metrics):
            run["metric_meanings"] = meanings
        if metrics.keys() & {"adjusted_gap", "adjusted_gap_percent"}:
            overlap_warnings = _list_overlap_warnings(details.get("overlap", []))
            migrated["notes"] = [_ADJUSTED_GAP_WARNING, *overlap_warnings, *document["notes"]]
    return migrated


def _migrate_gate(document: dict[str, Any]) -> None:
    """Give a scope to the checks of 0.1.0 and 0.2.0, each of which judged one row of the result."""
    run, gate = document["run"], document["details"]["gate"]
    if all("scope" in check for check in gate["checks"]):
        return
    checks = [
        {"scope": "stratum" if check.get("stratum") else "table", "of_harm": False, "segment": None}
        | check
        for check in gate["checks"]
    ]
    document["details"]["gate"] = gate | {"checks": checks}
    if "impact_ratio" in gate["limits"] and run["options"].get("reference"):
        run["two_sided_ratio_limit"] = True


def _infer_adverse(run: dict[str, Any]) -> None:
    """Set `run["adverse"]`, which 0.1.0 lacked, from the name and labels of the first column."""
    from evenhand._vocabulary import recognize_adverse

    adverse = None
    if column := next(iter(run["values"].values()), None):
        positives = [column["positive"]] if column["positive"] else []
        negatives = [label for label in column["classes"] if label not in positives]
        adverse = recognize_adverse(column["name"], positives, negatives)
    # A current impact table of a harm counts those who are spared. One of 0.1.0 never did.
    run["adverse"] = None if run["analysis"] == "impact" else adverse
    if run["analysis"] == "impact" and adverse:
        run["invalid_reason"] = "these ratios read a harm as a benefit, and must be run again"


def _describe_percent_metrics(names: Iterable[str]) -> dict[str, str]:
    """Return the meanings in 0.1.0, which divided a gap by the reference group's overall mean."""
    from evenhand._metrics import METRICS

    definition = "It is given in per cent of the reference group's mean."
    return {
        name: f"{METRICS[metric.base or name].meaning} {definition}"
        for name in names
        if (metric := METRICS.get(name)) and metric.form == "percent"
    }


def _list_overlap_warnings(entries: Iterable[Overlap]) -> list[str]:
    """Return a note for each poor overlap. A finding needs counts of people, which 0.1.0 lacks."""
    return [
        f"The like-for-like gap for {format_group(entry['attribute'], entry['group'] or [])} "
        f"speaks mainly of the {entry['share']:.0%} of people who have counterparts in the other "
        "group."
        for entry in entries
        if entry["share"] is not None and entry["share"] < _MIN_FULL_OVERLAP
    ]
