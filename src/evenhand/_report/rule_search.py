"""The search for a decision rule: the rule, its cost in accuracy, and whom it affects."""

from collections.abc import Iterator

from evenhand._report import blocks, estimates
from evenhand._report.blocks import PERCENTAGE, Finding, Line, Scale, Section, Series, Table
from evenhand._report.estimates import MARKS, MAX_NAMED_GROUPS, Rows
from evenhand._report.view import ReportRow, View, get_metric, group_by
from evenhand._report.words import join_words, lower_first, upper_first
from evenhand.details import RuleSearch

_KIND_LABELS = {
    "current": "Current rule",
    "threshold": "One new threshold",
    "group_thresholds": "A threshold for each group",
    "drop": "Refit without some columns",
    "refit": "Refit",
    "refit_group_thresholds": "Refit, with a threshold for each group",
    "constrained": "Refit under the limit",
}


def build_findings(view: View) -> list[Finding]:
    search, current_model = view.details["search"], view.values["prediction"]["name"]
    headline, _, reason = search["summary"].rstrip(".").partition(": ")
    before = [_find_widest_gap(view, name, current_model) for name in search["limits"]]
    if (kind := search["kind"]) is None or kind == "current":
        sentences = [f"{upper_first(reason)}."] if reason else []
        sentences += [_describe_gap(search, gap, "is") for gap in before if gap]
        verdict = "pass" if kind else "inconclusive" if search["rows_needed"] else "fail"
        return [Finding(headline, sentences, verdict=verdict)]
    accuracy = _select_overall(view, "accuracy_difference")[0]
    after = [_find_widest_gap(view, name, accuracy.model) for name in search["limits"]]
    sentences = [
        f"{_describe_gap(search, new, 'becomes')} Under the current rule it is {old.amount}"
        + (f", for {old.group_name}." if old.group != new.group else ".")
        for old, new in zip(before, after, strict=True)
        if old and new
    ]
    sentences += [
        f"The limit holds with {view.confidence} confidence on new people who are like these.",
        _describe_overall_change(view, "accuracy", "Accuracy"),
    ]
    change = accuracy.amount, accuracy.format_interval()
    figures = estimates.list_key_figures(after[:2])
    figures.append(blocks.KeyFigure("Accuracy", "against the current rule", *change))
    if harmed := [*dict.fromkeys(view.get_subject(e).group_name for e in search["levels_down"])]:
        headline += f", but only by making {join_words(harmed, MAX_NAMED_GROUPS)} worse off"
    rule_name = lower_first(_KIND_LABELS.get(kind, kind))
    return [
        Finding(headline, sentences, figures, "inconclusive" if harmed else "pass"),
        Finding(f"The rule: {rule_name}", list(_describe_rule(view, search))),
        _build_changes_finding(view, search),
    ]


def _select_overall(view: View, metric: str) -> list[ReportRow]:
    return [row for row in view.model_comparisons if row.metric == metric]


def _find_widest_gap(view: View, metric: str, model: str | None) -> ReportRow | None:
    gaps = (r for r in view.rows if (r.metric, r.model) == (metric, model) and r.is_estimated)
    return max(gaps, key=lambda gap: abs(gap.value - gap.definition.parity_value), default=None)


def _describe_gap(search: RuleSearch, gap: ReportRow, verb: str) -> str:
    limit = gap.scale.format_limit(search["limits"][gap.metric])
    subject = f"The {gap.noun} for {gap.group_name} against {gap.reference_name}"
    return f"{subject} {verb} {gap.format_estimate()}; the limit is {limit}."


def _describe_overall_change(view: View, metric: str, subject: str) -> str:
    before, after = (PERCENTAGE.format(row.value) for row in _select_overall(view, metric))
    change = _select_overall(view, f"{metric}_difference")[0].format_estimate()
    return f"{subject} goes from {before} to {after}: {change}."


def _describe_rule(view: View, search: RuleSearch) -> Iterator[str]:
    kind, attribute = search["kind"], join_words(view.attribute_columns)
    uses_score = kind in ("threshold", "group_thresholds")
    score = view.values["prediction"]["name"] if uses_score else "the refitted probability"
    bound = "most" if uses_score and view.is_reversed else "least"
    opening = f"{view.adapt_wording('It selects')} where {score} is at {bound}"
    if entries := search["thresholds"]:
        thresholds = [f"{e['threshold']} for {view.get_subject(e).group_name}" for e in entries]
        yield f"{opening} {join_words(thresholds)}."
        yield (
            f"It reads {attribute}, and so treats people differently by group. That is unlawful in "
            f"much hiring and lending. Where the group is unknown it uses {search['threshold']:g}."
        )
    elif search["threshold"] is not None:
        yield f"{opening} {search['threshold']}, whatever the group."
    if kind == "drop":
        yield f"It leaves out {join_words(search['dropped'])}, where most of the gap comes from."
    if not uses_score:
        yield f"It reads {join_words(search['reads'], 12)}."
    if kind == "constrained":
        yield (
            f"It never reads {attribute}, but it estimates each person's group from those columns, "
            "and moves their score by that estimate. Ask counsel whether that is lawful for you. "
            "To bar it, give rules=['threshold', 'drop'], or --rules threshold,drop."
        )
    if search["cost"] != 0.5:
        yield (
            "It does not aim at plain accuracy. It weighs the two kinds of error as the current "
            f"threshold does, which draws the line at a {search['cost']:.0%} chance of the outcome."
        )


def _build_changes_finding(view: View, search: RuleSearch) -> Finding:
    selected = view.adapt_wording("selected")
    sentences = [
        f"The gap in the {row.noun} closes only because {row.group_name} is made worse off: "
        f"{row.reference_name} gains little or nothing."
        for row in map(view.get_subject, search["levels_down"])
    ]
    headline = (
        "The gap closes by making a group worse off" if sentences else "Whose decisions change"
    )
    changes = [change for change in search["changes"] if len(change["attribute"]) == 1]
    changes.sort(key=lambda change: -(change["added"] + change["removed"]) / change["n"])
    sentences += [
        f"{upper_first(view.get_subject(change).pair_name)}: of {change['n']:,} people, about "
        f"{change['added']:,} are newly {selected}, and {change['removed']:,} no longer are."
        for change in changes[:MAX_NAMED_GROUPS]
    ]
    subject = f"The share of all who are {selected}"
    return Finding(
        headline, [*sentences, _describe_overall_change(view, "selection_rate", subject)]
    )


def build_sections(view: View) -> list[Section]:
    search, by_metric = view.details["search"], group_by(view.rows, lambda r: r.metric).values()
    gaps = [_build_metric_table(view, rows) for rows in by_metric if not rows[0].is_level]
    levels = [_build_metric_table(view, rows) for rows in by_metric if rows[0].is_level]
    if search["kind"] not in (None, "current"):
        levels.insert(0, _build_changes_table(view, search))
    frontier: list[blocks.Block] = []
    if len(search["frontier"]) > 1:
        frontier = [_build_rules_table(view, search), _build_frontier_chart(view, search)]
    holdout_text = f"A refitted model is measured on people whom it was not fitted to. {MARKS}"
    text = "A rule stops short of the limit by its margin of error, so as to hold on new people."
    return [
        Section("limits", "The gaps beside their limits", holdout_text, gaps),
        Section("frontier", "Accuracy against the gap", text, frontier),
        Section("changes", "Group by group", "Each group's own rates.", levels),
    ]


def _build_metric_table(view: View, rows: Rows) -> Table:
    """Return `rows` of one metric, under the current rule and under the new one."""
    first, is_ratio, lines = rows[0], rows[0].definition.is_ratio, []
    for group_rows in group_by(rows, lambda row: (row.attribute, row.group)).values():
        for row in group_rows:
            label = "Now" if row.model == view.values["prediction"]["name"] else "With the rule"
            against = f" against {row.reference_name}" if row.reference and not is_ratio else ""
            lines.append(estimates.build_line(row, label, heading=row.group_name + against))
    columns = estimates.list_headers(first)
    if limit := view.details["search"]["limits"].get(first.metric):
        guides = [limit, 1] if is_ratio else [-limit, 0, limit]
        return Table(first.label, columns, lines, first.scale, guides=guides)
    return Table(first.label, columns, lines, first.scale, "more")


def _get_limit_scale(metric: str) -> Scale:
    return Scale(2) if get_metric(metric).is_ratio else Scale(1, factor=100, unit="points")


def _build_rules_table(view: View, search: RuleSearch) -> Table:
    lines = []
    for point in search["frontier"]:
        if point["standing"] != "explored":
            cells = [
                PERCENTAGE.format(point["accuracy"]),
                PERCENTAGE.format(point["selection_rate"]),
            ]
            cells += [_get_limit_scale(name).format(gap) for name, gap in point["worst"].items()]
            label = _KIND_LABELS.get(point["kind"], point["kind"])
            lines += [Line(label + " (recommended)" * (point["standing"] == "recommended"), cells)]
    columns = ["Accuracy", view.adapt_wording("selected").capitalize()]
    columns += map(view.get_label, search["limits"])
    title = "The current rule, and those that meet the limit"
    caption = "Gaps are the widest, in points, and ratios the lowest."
    return Table(title, columns, lines, priority="main" if lines[1:] else "report", caption=caption)


def _build_frontier_chart(view: View, search: RuleSearch) -> blocks.Chart:
    points, panels, tags = search["frontier"], [], {"current": "Now", "recommended": "Rule"}
    tagged = [point for point in points if point["standing"] in tags]
    for name, limit in search["limits"].items():
        is_ratio = get_metric(name).is_ratio
        gaps: list[float] = []
        accuracies: list[float] = []
        for x, y in sorted(((p["worst"][name], p["accuracy"]) for p in points), reverse=is_ratio):
            if not accuracies or y > accuracies[-1]:
                gaps.append(x)
                accuracies.append(y)
        drawn = accuracies + [point["accuracy"] for point in tagged]
        series = [
            Series(gaps, accuracies, "solid", "Best found"),
            Series([limit] * 2, [min(drawn), max(drawn)], "dashed", "Limit"),
        ]
        for point in tagged:
            tag = tags[point["standing"]]
            series.append(Series([point["worst"][name]], [point["accuracy"]], "dots", tag=tag))
        labels = "Lowest ratio" if is_ratio else "Widest gap, points", "Accuracy"
        scales = _get_limit_scale(name), PERCENTAGE
        panels.append(blocks.Panel(view.get_label(name), series, *labels, *scales))
    caption = "The line joins the rules that no other beats on both counts."
    if search["cost"] != 0.5:
        caption += (
            " The rule can lie below it, since it weighs the two kinds of error as the current "
            "threshold does, and accuracy weighs them alike."
        )
    return blocks.Chart("The frontier", panels, caption)


def _build_changes_table(view: View, search: RuleSearch) -> Table:
    lines = []
    for change in search["changes"]:
        cells = [f"{count:,}" for count in (change["n"], change["added"], change["removed"])]
        lines.append(Line(view.get_subject(change).group_name, cells))
    columns = ["People", view.adapt_wording("Newly selected"), "No longer"]
    caption = (
        "As for new people. The table of people has the final rule's decisions, which can differ "
        "a little if it was refitted on them."
    )
    return Table("Decisions that change", columns, lines, priority="report", caption=caption)
