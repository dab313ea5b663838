"""The gaps within strata: where a gap is, whether it has changed, forest plots and trends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from evenhand._phrasing import format_count, format_group
from evenhand._report import blocks, estimates
from evenhand._report.blocks import Finding, Line, Priority, Section, Series, Table
from evenhand._report.estimates import MARKS, MAX_NAMED_GROUPS, Rows, any_clear
from evenhand._report.view import ADJUSTED, MAX_UNSORTED, RAW, ReportRow, ResultKey, View, group_by
from evenhand._report.words import describe_p_value, join_words, upper_first
from evenhand._stats.intervals import adjust_p_value

MAX_STRATUM_LINES = 300
_MAX_SECTION_LINES, _MAX_PANELS, _MAX_METRICS, _MAX_HEADLINE_LIST_LENGTH = 2_000, 12, 3, 60
# Intervals are drawn up to this many median widths beyond the range of the estimates.
_MAX_DRAWN_WIDTHS = 2
_FULL_TABLE_HAS = "The table of all estimates (FILE.csv, or to_frame()) has"
# The first set whose first metric a result has is presented.
_METRIC_SETS = (
    ("impact_ratio",),
    ("selection_rate_gap", "tpr_gap", "fpr_gap"),
    ("mean_score_gap", "bias_gap", "mae_gap"),
    ("mean_pay_gap", "median_pay_gap", f"{ADJUSTED}_percent"),
    (ADJUSTED, RAW),
)


def _select_metrics(view: View, key: ResultKey) -> list[str]:
    """Return the gaps to present: those with an interval in some stratum, or else the first."""
    by_metric = view.by_stratum[key]
    first_rows = (rows[0] for rows in by_metric.values())
    gaps = (row.metric for row in first_rows if row.reference and row.definition.form != "change")
    preferred = next((names for names in _METRIC_SETS if names[0] in by_metric), gaps)
    names = [name for name in preferred if name in by_metric][:_MAX_METRICS]
    estimated = {name for name, rows in by_metric.items() if any(r.low is not None for r in rows)}
    # One gap in per cent is many gaps in money, so strata are compared in per cent.
    forms = (f"{name}_percent" if f"{name}_percent" in estimated else name for name in names)
    return [name for name in forms if name in estimated] or names[:1]


def _get_heterogeneity_p_value(view: View, gaps: Rows) -> float | None:
    """Return the smallest p-value that the strata of `gaps` differ, adjusted over the groups."""
    rows = {gap.group: gap for gap in gaps}.values()
    tests = (t for t in view.details.get("heterogeneity", []) if t["metric"] == gaps[0].metric)
    p_values = [test["p_value"] for test in tests if any(row.matches_entry(test) for row in rows)]
    return adjust_p_value(min(p_values), len(p_values)) if p_values else None


def _is_heterogeneous(view: View, gaps: Rows) -> bool:
    return view.is_significant(_get_heterogeneity_p_value(view, gaps))


def build_findings(view: View) -> tuple[list[Finding], list[Finding]]:
    """Return the findings on gaps that the whole table masks, which lead, and the others."""
    masked: list[Finding] = []
    others: list[Finding] = []
    for key, by_metric in view.by_stratum.items():
        if not (names := _select_metrics(view, key)):
            continue
        # The strata of a raw gap add nothing to those of a like-for-like gap.
        names = names[:1] if names[0].startswith(ADJUSTED) else names
        candidates = (by_metric[name] for name in names)
        gaps = max(candidates, key=lambda rows: (_is_heterogeneous(view, rows), any_clear(rows)))
        gaps = [gap for gap in gaps if gap.group != gap.reference] or gaps
        lead = estimates.find_worst(gaps)
        overall = view.find_row(lead.metric, key, lead.group)
        is_masked = lead.margin and overall and not overall.margin and _is_heterogeneous(view, gaps)
        if changes := [rows for name in names if (rows := by_metric.get(f"{name}_change"))]:
            others.append(_build_change_finding(view, max(changes, key=any_clear)))
        # An impact analysis has its own finding on the pooled strata.
        if lead.margin or view.kind != "impact":
            findings = masked if is_masked and not key.is_intersection else others
            findings.append(_build_gap_finding(view, gaps))
    return masked, others


def _join_strata(rows: Rows) -> str:
    names = list(dict.fromkeys(row.stratum_name for row in rows))
    if len(names) == 1 or len(join_words(names)) <= _MAX_HEADLINE_LIST_LENGTH:
        return join_words(names)
    return f"{names[0]} and {format_count(len(names) - 1, 'other stratum', 'other strata')}"


def _rank_clear(rows: Rows) -> list[ReportRow]:
    return sorted((row for row in rows if row.margin), key=lambda row: row.severity, reverse=True)


def _build_gap_finding(view: View, gaps: Rows) -> Finding:
    key, clear, p_value = gaps[0].key, _rank_clear(gaps), _get_heterogeneity_p_value(view, gaps)
    subject = f"the {gaps[0].noun.removesuffix(', per cent')} by {key.name}"
    by, differs = view.strata_name, view.is_significant(p_value)
    headline = (
        f"{upper_first(subject)} {'differs' if differs else 'does not clearly differ'} by {by}"
    )
    if p_value is None:
        headline = f"By {by}, {subject} is clear in {'some strata' if clear else 'no stratum'}"
    if clear and (differs or p_value is None):
        lead = clear[0]
        similar = [gap for gap in clear if gap.group == lead.group and gap.margin * lead.margin > 0]
        headline += estimates.describe_worse_off([lead], f" in {_join_strata(similar)}", True)
    sentences = [
        f"In {gap.stratum_name}, for {gap.pair_name}, it is {gap.format_estimate()}."
        for gap in clear[: MAX_NAMED_GROUPS if differs else 1]
    ]
    tally = "In no single stratum do the groups differ clearly"
    if clear:
        total = format_count(len(gaps), "comparison")
        tally = f"Within strata, the groups differ clearly in {len(clear):,} of {total}"
    if unknown_count := sum(gap.low is None for gap in gaps):
        tally += f"; {format_count(unknown_count, 'comparison')} cannot be made"
    sentences.append(f"{tally}.")
    if p_value is not None:
        verdict = "are beyond chance" if differs else "could be chance"
        sentences.append(f"The differences between strata {verdict} ({describe_p_value(p_value)}).")
    return Finding(headline, sentences, minor=key.is_intersection or not (clear or differs))


def _build_change_finding(view: View, changes: Rows) -> Finding:
    key, clear = changes[0].key, _rank_clear(changes)
    noun = view.get_noun(changes[0].definition.base or "").removesuffix(", per cent")
    subject = f"The {noun} by {key.name}"
    if not (estimated := [row for row in changes if row.low is not None]):
        return Finding(f"{subject} cannot be compared with the baseline's", [], minor=True)
    headline = f"{subject} shows no clear change from the baseline"
    if clear:
        trend = _classify_change(view, clear[0])
        rows = [
            r for r in clear if r.group == clear[0].group and _classify_change(view, r) == trend
        ]
        headline = (
            f"{subject} is {trend} in {_join_strata(rows)} than in {_name_baseline(view, rows)}"
        )
    sentences = [_describe_change(view, row) for row in clear[:MAX_NAMED_GROUPS] or estimated[-1:]]
    if len(changes) > 1:
        sentences.append(f"The change is clear in {len(clear):,} of {len(changes):,} comparisons.")
    return Finding(headline, sentences, minor=key.is_intersection)


def _name_baseline(view: View, changes: Rows) -> str:
    """Return the name of the baseline of `changes`, or "the baseline" if they have several."""
    baselines = {view.baselines[change.stratum] for change in changes}
    return view.format_stratum(baselines.pop()) if len(baselines) == 1 else "the baseline"


def _find_endpoints(view: View, change: ReportRow) -> list[ReportRow]:
    """Return the gaps in the baseline and in the stratum of `change`, or neither."""
    metric, strata = change.definition.base or "", (view.baselines[change.stratum], change.stratum)
    rows = (view.find_row(metric, change.key, change.group, stratum) for stratum in strata)
    endpoints = [row for row in rows if row and row.reference == change.reference]
    return endpoints if len(endpoints) == 2 else []


def _classify_change(view: View, change: ReportRow) -> str:
    """A gap narrows or widens only if the larger of its two values is clearly on one side."""
    before, after = [row.margin * change.margin for row in _find_endpoints(view, change)] or (0, 0)
    if (before < 0) != (after > 0):
        return "narrower" if before < 0 else "wider"
    return change.direction


def _describe_change(view: View, change: ReportRow) -> str:
    opening = f"the change in {change.stratum_name} is"
    if values := [f"{row.amount} in {row.stratum_name}" for row in _find_endpoints(view, change)]:
        opening = f"it is {' and '.join(values)}, a change of"
    uncertainty = estimates.describe_uncertainty(change)
    return f"For {change.pair_name} {opening} {change.format_estimate()}{uncertainty}."


def build_outcome_shares_section(view: View) -> Section:
    """Return each stratum's proportion of rows with an outcome, which recent periods often lack."""
    entries = view.details["strata"]["strata"] if "strata" in view.details else []
    shares = {tuple(entry["stratum"]): entry.get("outcome_share", 1.0) for entry in entries}
    has_missing = any(share < 1 for share in shares.values())
    lowest = set(sorted(shares, key=shares.__getitem__)[:MAX_STRATUM_LINES])
    lines = [
        Line(view.format_stratum(stratum), [blocks.PERCENTAGE.format(share)])
        for stratum, share in shares.items()
        if has_missing and stratum in lowest
    ]
    text = "Error rates use only the rows that have an outcome. Selection rates and scores use all."
    table = Table("Share of each stratum with an outcome", ["Share"], lines)
    return Section("outcome_shares", "Rows with an outcome", text, [table])


def _list_comparisons(view: View) -> Iterator[tuple[Rows, Priority]]:
    """Yield each group's rows in all strata: its gaps, and then their changes."""
    for key, by_metric in view.by_stratum.items():
        for index, name in enumerate(_select_metrics(view, key)):
            metric_rows = by_metric[name] + by_metric.get(f"{name}_change", [])
            for rows in group_by(metric_rows, lambda row: (row.metric, row.group)).values():
                # A group that is highest in every stratum has a ratio of 1 in each.
                if any(row.group != row.reference for row in rows):
                    yield rows, "report" if index else key.priority


def build_forest_section(view: View) -> Section:
    tables: list[Table] = []
    for rows, priority in _list_comparisons(view):
        max_count = MAX_STRATUM_LINES
        # Once the section is long, only clear gaps get a line.
        if sum(len(table.lines) for table in tables) >= _MAX_SECTION_LINES:
            max_count = min(sum(bool(row.margin) for row in rows), MAX_UNSORTED)
        if max_count and (not tables or any(row.is_estimated for row in rows)):
            tables.append(_build_forest_plot(view, rows, priority, max_count))
    marks = MARKS.replace("zero", "1") if view.kind == "impact" else MARKS
    text = (
        "Each gap within each stratum. The intervals are joint over all strata and groups, so a "
        f"stratum does not stand out just because there are many. {marks} {_FULL_TABLE_HAS} every "
        "measure."
    )
    return Section("strata", f"The gaps by {view.strata_name}" if tables else "", text, tables)


def _build_forest_plot(view: View, rows: Rows, priority: Priority, max_count: int) -> Table:
    """Return one group's gap in the whole table and in its `max_count` most severe strata."""
    first, shown, captions = rows[0], list(rows), []
    if (p_value := _get_heterogeneity_p_value(view, rows)) is not None:
        captions.append(f"Test that it is the same in every stratum: {describe_p_value(p_value)}.")
    if len(rows) > max_count:
        kept = set(sorted(rows, key=lambda row: (bool(row.margin), *row.severity))[-max_count:])
        shown = [row for row in rows if row in kept]
        omitted = format_count(len(rows) - max_count, "more stratum", "more strata")
        captions.append(f"{_FULL_TABLE_HAS} {omitted}.")
    if len(shown) > MAX_UNSORTED and not view.details["strata"]["time"]:
        shown.sort(key=lambda row: (row.estimate is None, row.value))
    if overall := view.find_row(first.metric, first.key, first.group):
        shown.insert(0, overall)
    lines = [
        replace(estimates.build_line(r, r.stratum_name, f"{r.n:,}"), metric=None) for r in shown
    ]
    if (clipped := _clip_intervals(lines)) != lines:
        captions.append("The longest intervals are drawn cut short.")
    pair = first.pair_name if len({row.reference for row in rows}) == 1 else first.group_name
    title = f"{first.label} by {view.strata_name}: {pair}"
    if first.definition.form == "change":
        title = f"{first.label} from {_name_baseline(view, rows)}: {pair}"
    columns = [estimates.list_headers(first)[0], "Joint interval", "People"]
    guides = list(dict.fromkeys([first.definition.parity_value, first.scale.boundary]))
    return Table(title, columns, clipped, first.scale, priority, " ".join(captions), guides)


def _clip_intervals(lines: Sequence[Line]) -> list[Line]:
    """Return `lines` clipped, so that a tiny stratum's interval does not flatten the others."""
    widths = [
        line.high - line.low for line in lines if line.low is not None and line.high is not None
    ]
    if not widths:
        return list(lines)
    padding = _MAX_DRAWN_WIDTHS * median(widths)
    values = [line.estimate for line in lines if line.estimate is not None]
    minimum, maximum = min(values) - padding, max(values) + padding
    return [line.clip_interval(minimum, maximum) for line in lines]


def build_trends_section(view: View) -> Section:
    panels = []
    if view.by_stratum and view.details["strata"]["time"]:
        gaps = (rows for rows, _ in _list_comparisons(view) if rows[0].definition.form != "change")
        panels = [panel for rows in gaps for panel in _build_trend_panels(view, rows)]
    caption = "A band joins the periods' joint intervals. A period with no estimate is skipped."
    if len(panels) > _MAX_PANELS:
        caption += f" {_FULL_TABLE_HAS} {len(panels) - _MAX_PANELS:,} more."
    chart = blocks.Chart("The gaps from period to period", panels[:_MAX_PANELS], caption)
    text = "To judge a change, use its own interval, which baseline gives."
    return Section("trends", "Trends", text, [chart])


def _build_trend_panels(view: View, gaps: Rows) -> Iterator[blocks.Panel]:
    """Yield a panel of `gaps` over the periods for each value of the other columns of `by`."""
    first, summary = gaps[0], view.details["strata"]
    axis = summary["columns"].index(summary["time"] or "")
    other_columns = estimates.omit_label(summary["columns"], axis)
    by_labels = group_by(gaps, lambda row: estimates.omit_label(row.stratum or (), axis))
    for labels, rows in by_labels.items():
        points = [
            (x, row.value, low, high)
            for x, row in enumerate(rows)
            if (low := row.bounds[0]) is not None and (high := row.bounds[1]) is not None
        ]
        if len(points) < 2:
            continue
        band = estimates.build_band(points)
        parity = Series([0, len(rows) - 1], [first.definition.parity_value] * 2, "dashed")
        series = [band, Series(band.x, band.y, "dots"), parity]
        scope = f", in {format_group(other_columns, labels)}" if labels else ""
        title = f"{first.pair_name}{scope}: {first.noun}"
        x_label, y_label = summary["columns"][axis], estimates.list_headers(first)[0]
        x_scale = blocks.Scale(0, tick_labels=tuple((row.stratum or ())[axis] for row in rows))
        yield blocks.Panel(title, series, x_label, y_label, x_scale, first.scale)
