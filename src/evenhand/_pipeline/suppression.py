"""The rule on small numbers, applied to an audit's rows and details."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from evenhand._analyses.breakdown import get_stratum_codes, map_parts
from evenhand._analyses.segments import MIN_SEGMENT_GROUP_SIZE
from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows, Strata
from evenhand._metrics import get_metric
from evenhand._metrics.outcome_gaps import ADJUSTED_GAP
from evenhand._phrasing import format_count, spell_count
from evenhand._pipeline.disclosure import find_publishable, find_publishable_in_strata
from evenhand._results.document import FIGURES, NOT_ESTIMABLE, ResultDocument, Row, parse_subject
from evenhand.details import Details, Estimated

Labels = tuple[str, ...]
# An attribute and one of its labels.
Group = tuple[Labels, Labels | None]

_BLANK_LEARNER: dict[str, object] = {
    "member_losses": {},
    "loss": None,
    "baseline_loss": None,
    "calibration": [],
}
_EVERYONE: Group = (), None
_TOO_FEW = "amounts of under {} people are withheld"
_SUBTRACTION = "withheld, as subtraction would give amounts of under {} people"
# A pay study's figures that are ratios of whole groups' totals.
_RATIOS_OF_TOTALS = "mean_pay_gap", "explained_gap_percent", "mean_bonus_gap"
_ADJUSTED_GAPS = (ADJUSTED_GAP.name, "regression_gap")
# The metric whose withholding takes an entry of the details with it, unless the entry names one.
_METRIC_BY_DETAIL = {
    "attribution": None,
    "regression": "regression_gap",
    "segments": None,
    "robustness": ADJUSTED_GAP.name,
    "amplification": "amplification",
}


def suppress_amounts(result: ResultDocument, table: Dataset) -> ResultDocument:
    """Return `result` without any figure that would disclose an amount of too few people."""
    units, min_size = _list_amount_units(table, result.details), spell_count(table.min_group_size)
    if table.min_group_size == 1:
        return result
    if table.min_group_size > MIN_SEGMENT_GROUP_SIZE:
        result = _withhold_segments(result, units)
    # A group that comes from probabilities has no figure unless it is worth many people.
    if table.membership or not any(get_metric(row.metric).unit in units for row in result.rows):
        return result
    reasons = _find_withheld_groups(table, result.run["options"]["weights"] is not None)
    reasons_by_stratum = (
        _find_withheld_in_strata(table, table.strata, reasons) if table.strata else {}
    )
    can_subtract = any(
        _SUBTRACTION in group_reasons.values()
        for group_reasons in (reasons, *reasons_by_stratum.values())
    )
    if result.run["analysis"] in ("pay", "remedy"):
        # Its gaps are ratios, which give an amount only beside a total. So totals are withheld.
        reasons = _select_small_groups(reasons)
        reasons_by_stratum = {
            stratum: small
            for stratum, group_reasons in reasons_by_stratum.items()
            if (small := _select_small_groups(group_reasons))
        }
        if can_subtract:
            result = _withhold_pay_totals(result, _SUBTRACTION.format(min_size))
    if not reasons and not reasons_by_stratum:
        return result
    baselines = _map_baselines(table.strata)
    uninformative = _find_uninformative_gaps(result.rows)

    def find_reason(row: Row) -> str | None:
        if get_metric(row.metric).unit not in units:
            return None
        strata = [row.stratum]
        if get_metric(row.metric).form == "change":
            strata.append(baselines[row.stratum])
        causes = {
            (reasons if stratum is None else reasons_by_stratum.get(stratum, {})).get(
                (row.attribute, group)
            )
            for stratum in strata
            for group in (row.group, row.reference)
        }
        if _TOO_FEW in causes:
            return _TOO_FEW
        key = row.metric.removesuffix("_percent"), row.attribute, row.group, row.stratum
        return _SUBTRACTION if _SUBTRACTION in causes and key not in uninformative else None

    rows = [
        _blank_row(r, cause.format(min_size)) if (cause := find_reason(r)) else r
        for r in result.rows
    ]
    notes = _describe_suppression(reasons, min_size)
    if reasons_by_stratum:
        notes.append(
            f"Some amounts are withheld in {len(reasons_by_stratum):,} of the strata: those of "
            f"under {min_size} people, and those from which subtraction would give them."
        )
    details: Any = result.details.copy()
    for name, metric in _METRIC_BY_DETAIL.items():
        if name in details:
            details[name] = [
                entry
                for entry in details[name]
                if not find_reason(replace(parse_subject(entry), metric=metric or entry["metric"]))
            ]
    if "learners" in details and "outcome" in units and _EVERYONE in reasons:
        details["learners"] = [
            learner if learner["attribute"] else learner | _BLANK_LEARNER
            for learner in details["learners"]
        ]
    return replace(result, rows=rows, notes=[*result.notes, *notes], details=details)


def _withhold_segments(result: ResultDocument, units: Collection[str]) -> ResultDocument:
    segments = result.details.get("segments", [])
    kept = [entry for entry in segments if get_metric(entry["metric"]).unit not in units]
    if len(kept) == len(segments):
        return result
    note = (
        f"Withheld {format_count(len(segments) - len(kept), 'segment')}, since one may hold as few "
        f"as {MIN_SEGMENT_GROUP_SIZE} people of a group."
    )
    return replace(result, notes=[*result.notes, note], details=result.details | {"segments": kept})


def _withhold_pay_totals(result: ResultDocument, reason: str) -> ResultDocument:
    """Withhold every figure in money. A plan of raises must give its costs, so there the figures
    that add up everyone's pay are withheld instead."""
    details, is_plan = result.details.copy(), result.run["analysis"] == "remedy"
    if "segments" in details and not is_plan:
        blank = Estimated(estimate=None, low=None, high=None)
        details["segments"] = [{**entry, **blank, "rest": blank} for entry in details["segments"]]

    def is_withheld(row: Row) -> bool:
        if is_plan:
            return row.metric in _RATIOS_OF_TOTALS and row.stratum is None
        return get_metric(row.metric).unit == "outcome"

    rows = [_blank_row(row, reason) if is_withheld(row) else row for row in result.rows]
    return replace(result, rows=rows, details=details)


def _select_small_groups(reasons: dict[Group, str]) -> dict[Group, str]:
    return {group: cause for group, cause in reasons.items() if cause == _TOO_FEW}


def _list_amount_units(table: Dataset, details: Details) -> set[str]:
    """Return the metric units that are amounts. A proportion or a probability is none."""
    outcome = table.value_columns.get("outcome")
    units = {"outcome", "percent"} if outcome and outcome.kind == "continuous" else set()
    models = [details["model"], *details.get("models", {}).values()] if "model" in details else []
    is_probability = {model["kind"] for model in models} - {"labels"} == {"probabilities"}
    return units if is_probability else units | {"score"}


def _find_withheld_groups(table: Dataset, weighted: bool) -> dict[Group, str]:
    """Single columns are preferred to intersections, then reference groups, then large groups."""
    rows_are_people, min_size = table.cluster_column is None and not weighted, table.min_group_size
    has_small_cells = any(
        g.unknown_count or any(0 < n < min_size for n in g.sample_counts) for g in table.groupings
    )
    if rows_are_people and not has_small_cells:
        return {}
    groups, members, [head_counts] = _tabulate_cells(table)
    return _assign_reasons(
        groups, members @ head_counts, find_publishable(members, head_counts, min_size), min_size
    )


def _find_withheld_in_strata(
    table: Dataset, strata: Strata, withheld: Collection[Group]
) -> dict[Labels, dict[Group, str]]:
    groups, members, head_counts = _tabulate_cells(table, len(strata))
    overall = np.array([group not in withheld for group in groups])
    shown = find_publishable_in_strata(
        members, head_counts, overall, table.cluster_column is not None, table.min_group_size
    )
    sizes = head_counts @ members.T
    shown |= sizes == 0
    return {
        strata.labels[index]: _assign_reasons(
            groups, sizes[index], shown[index], table.min_group_size
        )
        for index in np.flatnonzero(~shown[:, :-1].all(axis=1))
    }


def _assign_reasons(
    groups: Sequence[Group], sizes: Floats, shown: Bools, min_size: int
) -> dict[Group, str]:
    return {
        group: _TOO_FEW if size < min_size else _SUBTRACTION
        for group, size, is_shown in zip(groups, sizes, shown, strict=True)
        if not is_shown
    }


def _map_baselines(strata: Strata | None) -> dict[Labels | None, Labels]:
    if strata is None:
        return {}
    return {
        labels: strata.labels[index]
        for labels, index in zip(strata.labels, strata.baseline_indices, strict=True)
    }


def _tabulate_cells(table: Dataset, strata: int = 1) -> tuple[list[Group], Bools, Floats]:
    """Return the groups, their masks of shape (groups, cells), and counts by stratum and cell."""
    groupings = table.groupings
    shape = (strata, *(len(grouping.labels) + 1 for grouping in groupings))
    counts = sum(
        map_parts(table.row_loaders, partial(_count_cells, shape), "Counting"), Counter[int]()
    )
    stratum, cell = np.divmod(list(counts), math.prod(shape[1:]))
    cells, cell = np.unique(cell, return_inverse=True)
    head_counts = np.zeros((strata, len(cells)))
    head_counts[stratum, cell] = list(counts.values())
    codes = np.array(np.unravel_index(cells, shape[1:])) - 1
    order = sorted(
        (len(grouping.columns), code != grouping.reference_index, -size, index, code)
        for index, grouping in enumerate(groupings)
        for code, size in enumerate(grouping.sample_counts)
    )
    groups: list[Group] = [(groupings[i].columns, groupings[i].labels[c]) for *_, i, c in order]
    members = [*(codes[index] == code for *_, index, code in order), np.ones(len(cells), bool)]
    return [*groups, _EVERYONE], np.array(members), head_counts


def _count_cells(shape: tuple[int, ...], rows: Rows) -> Counter[int]:
    """Count the people in each stratum and combination of groups. Unknown is one more group."""
    sample, used = rows.sample, rows.sample.sample_weight > 0
    strata = get_stratum_codes(rows)[used] if shape[0] > 1 else 0
    cells = np.ravel_multi_index([strata, *(codes[used] + 1 for codes in rows.groups)], shape)
    counts = None if sample.counts is None else sample.counts[used]
    if "person" in rows.values:
        persons = rows.values["person"][used].astype(np.intp)
        cells, counts = np.unique(np.stack([cells, persons]), axis=1)[0], None
    elif sample.clusters is not None:
        clusters = sample.clusters[used]
        # Clusters that each stay within one group may be people, who are then counted once.
        if any(_are_nested(clusters, codes[used]) for codes in rows.groups):
            cells, counts = np.unique(np.stack([cells, clusters]), axis=1)[0], None
    distinct, cell_indices = np.unique(cells, return_inverse=True)
    return Counter(
        dict(zip(distinct.tolist(), np.bincount(cell_indices, counts).tolist(), strict=True))
    )


def _are_nested(clusters: Ints, codes: Ints) -> bool:
    """Return whether nearly all rows have the code of their cluster's last row."""
    last = np.zeros(clusters.max(initial=0) + 1, dtype=codes.dtype)
    last[clusters] = codes
    return len(codes) > 0 and bool(np.mean(last[clusters] == codes) > 0.98)


def _find_uninformative_gaps(rows: Sequence[Row]) -> set[tuple[object, ...]]:
    """Return the keys of the like-for-like gaps that are useless for subtraction, and may stay.

    Taken for the raw gap, each would miss its group's total by more than a typical amount.
    """
    rows_by_key = {
        (r.metric, r.attribute, r.group, r.stratum): r
        for r in rows
        if r.estimate and r.feature is None
    }
    keys: set[tuple[object, ...]] = set()
    for key, row in rows_by_key.items():
        raw, mean = (rows_by_key.get((name, *key[1:])) for name in ("raw_gap", "rate"))
        if row.metric in _ADJUSTED_GAPS and raw and mean:
            error = ((row.estimate or 0) - (raw.estimate or 0)) * mean.n
            if abs(error) > abs(mean.estimate or 0):
                keys.add(key)
    return keys


def _blank_row(row: Row, note: str) -> Row:
    return row.updated(**dict.fromkeys(FIGURES), note=NOT_ESTIMABLE + note if row.n else row.note)


def _describe_suppression(reasons: dict[Group, str], min_size: str) -> list[str]:
    kinds = Counter(cause for group, cause in reasons.items() if group != _EVERYONE)
    notes = []
    if small_count := kinds[_TOO_FEW]:
        notes.append(
            f"Amounts are withheld for {format_count(small_count, 'group')} of under {min_size} "
            "people."
        )
    if larger_count := kinds[_SUBTRACTION]:
        notes.append(
            f"Amounts are withheld for {format_count(larger_count, 'larger group')}, since "
            "subtraction would give those of a few people whose group is rare or unknown. To see "
            "them, leave those people out with where, or audit one sensitive column."
        )
    return notes
