"""What accounts for a gap: features (attribution), segments, and omitted columns (robustness)."""

from dataclasses import replace

from evenhand._metrics.model import ATTRIBUTED_GAPS
from evenhand._phrasing import format_count
from evenhand._report.blocks import (
    PERCENTAGE,
    WHOLE_PERCENTAGE,
    Bar,
    Finding,
    Line,
    Priority,
    Section,
    Table,
)
from evenhand._report.estimates import add_bar, build_line, find_worst, list_headers
from evenhand._report.view import (
    ADJUSTED,
    EXPLAINED,
    ReportRow,
    ResultKey,
    View,
    get_metric,
    group_by,
)
from evenhand._report.words import join_words
from evenhand.details import Robustness, Segment

_MAX_NAMED_FEATURES, _MAX_NAMED_SEGMENTS = 3, 3
_MAX_FEATURE_LINES, _MAX_FURTHER_TABLES = 12, 12


def _list_attributed_metrics(view: View) -> list[str]:
    """Return the metrics that have contributions: a model's first, then the leading one."""
    names = dict.fromkeys(metric for metric, *_ in view.contributions)
    leading = [name for name in (*ATTRIBUTED_GAPS, EXPLAINED, "prob_parity") if name in names]
    return list(dict.fromkeys([*leading, *names]))


def _list_contributions(view: View, total: ReportRow) -> list[ReportRow]:
    """Return the contributions to `total`, largest first, and any remainder last."""
    rows = view.contributions.get((total.metric, total.key, total.group), [])
    return sorted(rows, key=lambda row: (row.is_remainder, -abs(row.value)))


def describe_top_features(view: View, lead: ReportRow, of_model: bool) -> list[str]:
    """Return a sentence on the largest contributions to the model's gap, or to the outcome's."""
    metrics = [n for n in _list_attributed_metrics(view) if (n in ATTRIBUTED_GAPS) == of_model]
    if not metrics or not (total := lead.find_estimate(metrics[0])):
        return []
    rows = [r for r in _list_contributions(view, total) if r.is_estimated and not r.is_remainder]
    clear = [row for row in rows if row.margin][:_MAX_NAMED_FEATURES]
    gap = "that" if total.metric == EXPLAINED else f"the {total.noun}"
    parts = [f"{row.feature} ({row.amount})" for row in clear or rows[:1]]
    if not clear:
        return [f"No single column's part in {gap} is clear. The largest is {p}." for p in parts]
    text = f"The largest clear parts of {gap} are those of {join_words(parts)}"
    if len(parts) == 1:
        text = f"The one column with a clear part in {gap} is {parts[0]}"
    clear_sum = sum(row.value for row in clear)
    other_sum = sum(row.value for row in rows) - clear_sum
    is_offset = clear_sum and other_sum / clear_sum < -0.1
    return [f"{text}; other columns pull the other way." if is_offset else f"{text}."]


def _partition_totals(view: View) -> tuple[list[ReportRow], list[ReportRow]]:
    """Return the estimates that have contributions: those of the leading metric, and the rest."""
    totals = [row for row in view.rows if row.feature is None and _list_contributions(view, row)]
    leading = _list_attributed_metrics(view)[:1]
    by_leading = group_by(totals, lambda row: row.metric in leading)
    return by_leading.get(True, []), by_leading.get(False, [])


def build_attribution_section(view: View) -> Section:
    totals, others = _partition_totals(view)
    text = (
        "Each bar is one column's part of the gap: its Shapley value, which shares out what "
        "related columns account for together. A column with a part need not cause it."
    )
    if len(others) > _MAX_FURTHER_TABLES:
        text += " The parts of the other measures are in the JSON and CSV forms."
    tables = [
        _build_attribution_table(view, r, r.key.priority if r.margin or not totals[1:] else "more")
        for r in totals
    ]
    owner = _get_gap_owner(view, totals[0]) if totals else "the"
    return Section("attribution", f"Which columns account for {owner} gap", text, tables)


def build_further_attribution_section(view: View) -> Section:
    _, totals = _partition_totals(view)
    totals = totals if len(totals) <= _MAX_FURTHER_TABLES else []
    text = "Each bar is how far one column moves the measure from its value with no features."
    tables = [_build_attribution_table(view, total, "report") for total in totals]
    return Section("attribution_further", "The columns' parts in the other measures", text, tables)


def _get_gap_owner(view: View, total: ReportRow) -> str:
    """Return the determiner of a heading. The audit of a model has two gaps to tell apart."""
    if total.metric in ATTRIBUTED_GAPS:
        return "the model's"
    return "the outcome's" if "prediction" in view.values else "the"


def _build_attribution_table(view: View, total: ReportRow, priority: Priority) -> Table:
    rows, scale = _list_contributions(view, total), total.scale
    lines = [add_bar(build_line(row, row.feature or "")) for row in rows]
    omitted = [row for row in rows if not row.is_remainder][_MAX_FEATURE_LINES:]
    if len(omitted) > 1:
        cells = [scale.format(sum(row.value for row in omitted)), ""]
        end = _MAX_FEATURE_LINES + len(omitted)
        lines[_MAX_FEATURE_LINES:end] = [Line(f"({len(omitted)} other columns)", cells)]
    # No column is a part of the like-for-like gap: holding one fixed moves it.
    opening = "How each column moves" if total.metric == ADJUSTED else "Each column's part in"
    title = f"{opening} {_get_gap_owner(view, total)} {total.noun}: {total.pair_name}"
    caption, entry = "", total.find_entry(view.details.get("attribution", []))
    if entry and entry["baseline"] is not None and entry["total"] is not None:
        first, last = map(scale.format_amount, (entry["baseline"], entry["total"]))
        caption = f"With no features it is {first}, and the parts bring it to {last}."
        if abs(entry["baseline"]) <= 1e-9 * abs(entry["total"]):
            caption = f"The parts add up to {last}."
        if not entry["exact"]:
            subsets = format_count(entry["subsets"], "subset")
            caption += f" They are estimated from {subsets} of the columns."
    return Table(title, list_headers(rows[0]), lines, scale, priority, caption)


def get_segment_gaps(view: View, entry: Segment) -> tuple[ReportRow, ReportRow]:
    """Return the gaps inside and outside the segment, in per cent if `entry` has those."""
    row = view.get_subject(entry)
    if entry["percent"] and entry["rest_percent"]:
        row = replace(row, metric=f"{row.metric}_percent")
        return row.replace_estimate(entry["percent"]), row.replace_estimate(entry["rest_percent"])
    return row.replace_estimate(entry), row.replace_estimate(entry["rest"])


def describe_complement(segment_count: int) -> str:
    """Return the words for everyone who is in no segment."""
    return "outside the segments" if segment_count > 1 else "elsewhere"


def add_segments(view: View, key: ResultKey, finding: Finding, family: str) -> Finding:
    """Return `finding` with the segments of the metrics of `family`: "data" or "model"."""
    entries = key.filter_entries(view.details.get("segments", []))
    if not (entries := [e for e in entries if get_metric(e["metric"]).family == family]):
        return finding
    sentences = list(finding.sentences)
    for entry in entries[:_MAX_NAMED_SEGMENTS]:
        inside, outside = get_segment_gaps(view, entry)
        sentences.append(
            f"Where {entry['text']} ({format_count(entry['n'], 'person', 'people')}), the "
            f"{view.get_noun(entry['metric'])} for {inside.pair_name} is {inside.amount} "
            f"({inside.scale.format_interval(inside.low, inside.high)}, allowing for the search); "
            f"{describe_complement(len(entries))} it is {outside.amount}."
        )
    if omitted := entries[_MAX_NAMED_SEGMENTS:]:
        sentences.append(f"The table of segments has {len(omitted)} more.")
    inside, outside = get_segment_gaps(view, entries[0])
    noun, is_wider = view.get_noun(entries[0]["metric"]), abs(inside.value) > abs(outside.value)
    claim = f"the {noun} for {inside.group_name} is {'wider' if is_wider else 'narrower'}"
    # The direction is stated only if the gap outside the segment does not share it.
    if inside.margin and inside.margin * outside.margin <= 0:
        claim = f"the {noun.removesuffix(' gap')}"
        if family == "data":
            claim = f"like for like the {view.format_rate('outcome', key.outcome_class)}"
        claim += f" is {inside.direction} for {inside.group_name}"
    headline = f"{finding.headline}. Where {entries[0]['text']}, {claim}"
    severity = True, True, *finding.severity[2:]
    return finding._replace(headline=headline, sentences=sentences, severity=severity)


def build_segments_section(view: View) -> Section:
    text = (
        "A search of rules with up to three conditions found these segments, whose gap clearly "
        "differs from the rest. The intervals allow for every rule that could have been tried."
    )
    tables: list[Table] = []
    for subject, entries in group_by(view.details.get("segments", []), view.get_subject).items():
        lines = []
        for entry in entries:
            inside, _ = get_segment_gaps(view, entry)
            line = build_line(inside, f"Where {entry['text']}", f"{entry['n']:,}")
            lines.append(replace(line, note=f"As where: {entry['rule']}", metric=None))
        _, outside = get_segment_gaps(view, entries[0])
        lines.append(replace(build_line(outside, "Elsewhere", ""), metric=None))
        title = f"{subject.label} by segment: {subject.pair_name}"
        columns = [list_headers(outside)[0], "Joint interval", "People"]
        tables.append(Table(title, columns, lines, outside.scale, "more" if tables else "main"))
    return Section("segments", "Where the gap differs", text, tables)


def _index_robustness(view: View, key: ResultKey) -> dict[ReportRow, Robustness]:
    """Return the robustness value of each clear like-for-like gap of `key` that has one."""
    entries, gaps = view.details.get("robustness", []), view.select_rows(key, ADJUSTED)
    return {gap: entry for gap in gaps if gap.margin and (entry := gap.find_entry(entries))}


def _format_r_squared(value: float) -> str:
    return (WHOLE_PERCENTAGE if value >= 0.095 else PERCENTAGE).format(value, coarse=True)


def describe_robustness(view: View, key: ResultKey) -> list[str]:
    """Return a sentence on the omitted column that would remove the worst like-for-like gap."""
    if not (entries := _index_robustness(view, key)):
        return []
    entry = entries[lead := find_worst(entries)]
    has_several = len(view.select_rows(key, ADJUSTED)) > 1
    gap = "the like-for-like gap" + f" for {lead.group_name}" * has_several
    requirement = (
        f"explain {_format_r_squared(entry['value'])} of what the features leave unexplained in "
        f"both {view.values['outcome']['name']} and {join_words(key.attribute)}"
    )
    if not entry["benchmarks"]:
        return [f"To remove {gap}, a column that the table lacks would have to {requirement}."]
    name, strength = entry["benchmarks"][0]["feature"], entry["benchmarks"][0]["value"]
    verdict = f"would not account for {gap}"
    if strength >= entry["value"]:
        verdict = f"could remove {gap}"
    elif strength >= entry["interval_value"]:
        verdict = f"could make {gap} unclear"
    return [
        f"A column that the table lacks, if as strong as {name} (the strongest here), "
        f"{verdict}. To remove the gap it must {requirement}; for {name} that share is "
        f"{_format_r_squared(strength)}."
    ]


def build_robustness_section(view: View) -> Section:
    text = (
        "A missing column can account for a like-for-like gap only if it bears on both the outcome "
        "and the group. Each figure is a share of what the other features leave unexplained. "
        "Strength is the one share of both that would move the gap as far."
    )
    pairs = (pair for key in view.keys for pair in _index_robustness(view, key).items())
    tables = [_build_robustness_table(gap, entry) for gap, entry in pairs]
    return Section("robustness", "How easily the gap could be explained away", text, tables)


def _build_robustness_table(gap: ReportRow, entry: Robustness) -> Table:
    required = {"To remove the gap": entry["value"], "To make it unclear": entry["interval_value"]}
    lines = []
    for label, value in required.items():
        cells = [_format_r_squared(value)] * 3
        lines.append(Line(label, cells, "What a missing column needs", bars=[Bar(0, value)]))
    for column in entry["benchmarks"]:
        cells = [*map(_format_r_squared, (column["outcome"], column["group"], column["value"]))]
        heading, bar = "The strongest columns in the table", Bar(0, column["value"], solid=False)
        lines.append(Line(column["feature"], cells, heading, bars=[bar]))
    title = f"Strength of a missing column: {gap.pair_name}"
    return Table(title, ["Outcome", "Group", "Strength"], lines, WHOLE_PERCENTAGE, "report")
