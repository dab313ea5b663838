"""A gate's verdict. It passes only where the evidence shows a pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from evenhand._analyses import Estimation
from evenhand._analyses.impact.selections import SelectionStep
from evenhand._arrays import Floats
from evenhand._data.rows import Rows
from evenhand._metrics import get_metric
from evenhand._metrics.catalog import IMPACT_RATIO, POOLED_IMPACT_RATIO
from evenhand._metrics.fitted import PAIR_RESIDUALS
from evenhand._pipeline.gate.comparisons import (
    GatedRow,
    is_within_limit,
    list_ratio_rows,
    pool_undecided,
)
from evenhand._pipeline.gate.left_out import LeftOutRows
from evenhand._results.document import Row, parse_subject
from evenhand.details import Details, Estimated, Gate, GateCheck, Verdict

_OPENINGS = {
    "pass": "The gate passes",
    "fail": "The gate fails",
    "inconclusive": "The gate is inconclusive",
}
# Of the people in two groups, the proportion that a like-for-like gap must speak for.
_MIN_OVERLAP = 0.5
_WORST_FIRST: tuple[Verdict, ...] = "fail", "inconclusive", "pass"


def judge_gate(
    estimation: Estimation,
    rows: Sequence[Row],
    shown_rows: Sequence[Row],
    details: Details,
    level: float,
) -> Gate:
    """Hold `rows` against the limits. `shown_rows` are the same after suppression."""
    table, limits = estimation.table, estimation.limits
    gated = [
        GatedRow(
            row,
            "stratum" if row.stratum else "table",
            is_withheld=shown.estimate is None and row.estimate is not None,
        )
        for row, shown in zip(rows, shown_rows, strict=True)
        if row.metric in limits.keys() - {IMPACT_RATIO, POOLED_IMPACT_RATIO} and row.feature is None
    ]
    gated += pool_undecided(gated, limits, table, level)
    if limits.keys() & {IMPACT_RATIO, POOLED_IMPACT_RATIO}:
        for source in estimation.ratio_sources:
            gated += list_ratio_rows(source, limits, level)
    gated = [*_add_objections(estimation, gated, details), *_list_segments(details, limits)]
    checks = [
        comparison.to_check(limits[comparison.row.metric], table.sample_count)
        for comparison in gated
    ]
    gate = _summarize(checks, limits)
    return _add_model_verdicts(gate, details) if estimation.models else gate


def _add_objections(
    estimation: Estimation, gated: Sequence[GatedRow], details: Details
) -> Iterator[GatedRow]:
    overlaps = {
        (tuple(entry["attribute"]), tuple(entry["group"] or ())): entry["share"]
        for entry in details.get("overlap", [])
    }
    cache: dict[object, LeftOutRows] = {}
    for comparison in gated:
        row, limit = comparison.row, estimation.limits[comparison.row.metric]
        is_overall = comparison.scope == "table" or row.metric == POOLED_IMPACT_RATIO
        if not is_overall or row.stage or comparison.judge(limit) == "fail":
            yield comparison
            continue
        is_like_for_like = {PAIR_RESIDUALS, "regression"} & set(get_metric(row.metric).nuisances)
        overlap = overlaps.get((row.attribute, row.group or ()), 1.0) if is_like_for_like else 1.0
        objection = None
        if overlap < _MIN_OVERLAP:
            objection = f"the like-for-like gap speaks for only {overlap:.0%} of the people"
        elif comparison.judge(limit) == "pass":
            rivals = _list_rivals(gated, row)
            left_out, is_rate = _get_left_out(estimation, comparison, cache)
            if not is_within_limit(row.metric, limit, *left_out.widen(comparison, is_rate, rivals)):
                objection = (
                    "the rows left out, for a blank value or group, could put it past the limit"
                )
        yield replace(comparison, objection=objection)


def _get_left_out(
    estimation: Estimation, gated: GatedRow, cache: dict[object, LeftOutRows]
) -> tuple[LeftOutRows, bool]:
    """Return the rows left out of a comparison, and whether it is a plain one of rates."""
    row, table = gated.row, estimation.table
    model = next((model for model in estimation.models if model.label == row.model), None)
    metric, step = get_metric(row.metric), None
    if row.metric in (IMPACT_RATIO, POOLED_IMPACT_RATIO):
        source = next(source for source in estimation.ratio_sources if source.model == row.model)
        table, step = source.table, replace(source.steps[0], is_inverted=gated.of_harm)
    elif model and row.metric == "selection_rate_gap" and row.outcome_class is None:
        table, step = table.with_unlabelled, SelectionStep(False, model=model)
    role = "outcome" if "outcome" in table.value_columns else next(iter(table.value_columns))
    if model and metric.family == "model" and not metric.needs_outcome:
        table, role = table.with_unlabelled, model.role
    read = partial(_read_selection, step) if step else partial(_read_role, role)
    key = id(table), row.model, gated.of_harm, None if step else role
    is_rate = step is not None or (
        row.metric == "raw_gap" and table.value_columns[role].kind == "binary"
    )
    return cache.setdefault(key, LeftOutRows(table, read)), is_rate


def _read_role(role: str, rows: Rows) -> Floats:
    return rows.values[role]


def _read_selection(step: SelectionStep, rows: Rows) -> Floats:
    [observed] = step(rows)
    return np.where(
        True if observed.outcome is None else observed.outcome, observed.selected, np.nan
    )


def _list_rivals(gated: Sequence[GatedRow], row: Row) -> list[tuple[str, ...]]:
    rows = (
        comparison.row
        for comparison in gated
        if comparison.scope == "table" and comparison.row.metric == row.metric
    )
    return [other.group for other in rows if other.attribute == row.attribute and other.group]


def _list_segments(details: Details, limits: Mapping[str, float]) -> Iterator[GatedRow]:
    """Yield the segments whose gap, or that of the people outside them, is past a limit."""
    for entry in details.get("segments", []):
        inside, outside = entry["text"], f"not ({entry['text']})"
        sides: list[tuple[str, str, Estimated | None]] = [
            ("", inside, entry),
            ("", outside, entry["rest"]),
            ("_percent", inside, entry["percent"]),
            ("_percent", outside, entry["rest_percent"]),
        ]
        for suffix, text, gap in sides:
            metric, estimate = entry["metric"] + suffix, gap and gap["estimate"]
            if gap is None or estimate is None or metric not in limits:
                continue
            if not is_within_limit(metric, limits[metric], estimate):
                bounds = {"simultaneous_low": gap["low"], "simultaneous_high": gap["high"]}
                row = parse_subject(entry).updated(metric=metric, estimate=estimate, **bounds)
                yield GatedRow(row, "segment", segment=text)


def _summarize(all_checks: list[GateCheck], limits: Mapping[str, float]) -> Gate:
    """One failure fails the gate, and a pass needs every check."""
    checks = [check for check in all_checks if check["verdict"] != "undecided"]
    failed = [check for check in checks if check["verdict"] == "fail"]
    unsettled = [check for check in checks if check["verdict"] == "inconclusive"]
    unchecked = [name for name in limits if all(check["metric"] != name for check in checks)]
    verdict: Verdict
    rows_needed = None
    if failed:
        verdict, reason = "fail", f"{_count_checks(failed, checks)} wholly outside the limit."
    elif unchecked:
        verdict, reason = (
            "inconclusive",
            f"there are no groups to compare on {', '.join(unchecked)}.",
        )
    elif unsettled:
        rows_needed, advice = _advise_sample_size(unsettled)
        verdict, reason = "inconclusive", f"{_count_checks(unsettled, checks)} still open. {advice}"
    else:
        verdict, reason = "pass", "every simultaneous interval is inside its limit."
    if any(check["scope"] == "undecided strata" for check in checks):
        reason += " Strata that are too small to judge alone are judged together."
    return {
        "verdict": verdict,
        "limits": dict(limits),
        "rows_needed": rows_needed,
        "summary": f"{_OPENINGS[verdict]}: {reason}",
        "checks": all_checks,
    }


def _advise_sample_size(unsettled: Sequence[GateCheck]) -> tuple[int | None, str]:
    """Return the rows that would settle the gate, and what to say of that."""
    advice = "If the estimates hold, about {:,} rows in all would settle {}."
    sizes = {True: list[int](), False: list[int]()}
    for check in unsettled:
        if size := check["rows_needed"]:
            sizes[is_within_limit(check["metric"], check["limit"], check["estimate"] or 0)].append(
                size
            )
    if sizes[False]:
        return min(sizes[False]), advice.format(min(sizes[False]), "it")
    rows_needed = max(sizes[True], default=0)
    if len(sizes[True]) == len(unsettled):
        return rows_needed, advice.format(rows_needed, "it")
    cause = next(check["reason"] for check in unsettled if not check["rows_needed"])
    blocked = f"More rows would not settle {'every one' if unsettled[1:] else 'it'}: {cause}."
    return None, f"{blocked} {advice.format(rows_needed, 'the rest')}" if rows_needed else blocked


def _count_checks(subset: Collection[object], checks: Collection[object]) -> str:
    if len(checks) == 1:
        return "the comparison is"
    return f"{len(subset)} of {len(checks)} comparisons {'is' if len(subset) == 1 else 'are'}"


def _add_model_verdicts(gate: Gate, details: Details) -> Gate:
    """Return `gate` with the threshold that it judged, and each of several models' verdicts."""
    gate, models = gate.copy(), details.get("models", {})
    metrics = [metric for metric in map(get_metric, gate["limits"]) if metric.family != "data"]
    thresholds = {model["threshold"] for model in [details["model"], *models.values()]} - {None}
    uses_threshold = any("score" not in metric.needs for metric in metrics)
    on_amounts = details["model"]["kind"] == "regression" and {*gate["limits"]} == {"amplification"}
    gate["threshold"] = (
        thresholds.pop() if thresholds and uses_threshold and not on_amounts else None
    )
    if gate["threshold"] is not None:
        gate["summary"] += f" Decisions are judged at a threshold of {gate['threshold']:g}."
    if models and metrics:
        gate["models"] = {name: _get_model_verdict(gate, name) for name in models}
        verdicts = "; ".join(f"{name}: {verdict}" for name, verdict in gate["models"].items())
        gate["summary"] += f" Model by model, {verdicts}."
    return gate


def _get_model_verdict(gate: Gate, model: str) -> Verdict:
    verdicts = {check["verdict"] for check in gate["checks"] if check.get("model") == model}
    return next((verdict for verdict in _WORST_FIRST if verdict in verdicts), "inconclusive")
