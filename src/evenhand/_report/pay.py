"""A pay study and its plan of raises.

Every gap is shown with the statutory sign: above 0 means that the group is paid less.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from evenhand._phrasing import format_count
from evenhand._report import blocks, explanation
from evenhand._report.blocks import PERCENTAGE, Bar, Finding, Line, Scale, Section, Series, Table
from evenhand._report.estimates import MARKS, MAX_NAMED_GROUPS, Rows
from evenhand._report.view import ReportRow, ResultKey, View, group_by
from evenhand._report.words import join_words
from evenhand.details import PlannedGap

_MEAN, _MEDIAN, _QUARTILE = "mean_pay_gap", "median_pay_gap", "quartile_share"
_EXPLAINED, _ADJUSTED = "explained_gap_percent", "adjusted_gap_percent"
_STATUTORY_GAPS = (_MEAN, _MEDIAN, "mean_bonus_gap", "median_bonus_gap")
_GAP_SCALE = Scale(1, suffix="%")
_SIGN_CAVEAT = "A gap above 0 means that the group is paid less than the reference group."
_MAX_NAMED_CATEGORIES, _MAX_LISTED_CATEGORIES = 5, 30


def _find_gap(row: ReportRow, metric: str) -> ReportRow | None:
    """Return the sibling of `row` for `metric`, negated if it has the sign of an audit."""
    gap = row.find_sibling(metric)
    if gap is None or gap.estimate is None or metric.startswith(("mean", "median")):
        return gap
    low, high = (None if bound is None else -bound for bound in reversed(gap.bounds))
    gap = replace(gap, simultaneous_low=None, simultaneous_high=None)
    return replace(gap, estimate=-gap.value, low=low, high=high)


def _list_mean_gaps(view: View) -> list[ReportRow]:
    return [gap for gaps in view.select_by_key(_MEAN) for gap in gaps]


def _list_category_gaps(view: View, gap: ReportRow) -> tuple[list[ReportRow], list[ReportRow]]:
    """Return the mean gaps of the group of `gap` in all categories, and in the flagged ones.

    The flagged ones are sorted by descending size.
    """
    rows, flagged = [], []
    for entry in filter(gap.matches_entry, view.details["pay"]["categories"]):
        subject = view.get_subject(entry)
        rows.append(subject.find_sibling(_MEAN) or subject)
        if entry["flagged"]:
            flagged.append(rows[-1])
    return rows, sorted(flagged, key=lambda row: -abs(row.value))


def _describe_size(gap: float) -> str:
    return f"{_GAP_SCALE.format(abs(gap))} {'lower' if gap >= 0 else 'higher'}"


def list_caveats(view: View) -> Iterator[str]:
    yield _SIGN_CAVEAT
    if bonus := view.options.get("bonus"):
        yield (
            f"The pay gaps are in {view.values['outcome']['name']}, with no {bonus} added. The "
            "EU's pay gaps and its 5% test are of total pay."
        )


def build_findings(view: View) -> list[Finding]:
    gaps = sorted(_list_mean_gaps(view), key=lambda r: (r.estimate is None, len(r.attribute), -r.n))
    shown = [gap for gap in gaps if gap.is_estimated][:MAX_NAMED_GROUPS] or gaps[:1]
    findings = [_build_overall_finding(view, gap) for gap in shown]
    if view.details["pay"]["categories"]:
        findings += [_build_category_finding(view, gap, len(gaps) > 1) for gap in shown]
    return [*findings, _build_plan_finding(view)] if view.kind == "raise_plan" else findings


def _build_overall_finding(view: View, gap: ReportRow) -> Finding:
    if gap.estimate is None:
        return Finding(f"The pay gap for {gap.pair_name} cannot be given", [f"Why: {gap.reason}."])
    metrics = (*_STATUTORY_GAPS, _EXPLAINED, _ADJUSTED)
    rows = {name: row for name in metrics if (row := _find_gap(gap, name)) and row.is_estimated}
    sizes = {name: _describe_size(row.value) for name, row in rows.items()}
    headline = f"Mean pay is {sizes[_MEAN]} for {gap.group_name} than for {gap.reference_name}"
    sentences = [f"Median pay is {sizes[_MEDIAN]}."] if _MEDIAN in sizes else []
    sentences += _describe_shares(view, gap)
    if (mean := sizes.get("mean_bonus_gap")) and (median := sizes.get("median_bonus_gap")):
        sentences.append(f"Among those with a bonus, its mean is {mean} and its median {median}.")
    if adjusted := rows.get(_ADJUSTED):
        headline += f", and {sizes[_ADJUSTED]}" if adjusted.margin else ", with no clear gap"
        headline += " like for like"
        features = join_words(view.run["features"], _MAX_NAMED_CATEGORIES)
        sentences.append(
            f"Between people who are alike in {features}, pay is {sizes[_ADJUSTED]} for "
            f"{gap.group_name}{_describe_uncertainty(view, adjusted)}."
        )
        if explained := sizes.get(_EXPLAINED):
            sentences[-1] += f" Differences in those features explain the rest: {explained}."
    elif adjusted := gap.find_sibling(_ADJUSTED):
        sentences.append(f"The like-for-like gap cannot be given: {adjusted.reason}.")
    figures = [
        blocks.KeyFigure(
            row.label.removesuffix(", per cent"),
            gap.pair_name,
            _GAP_SCALE.format(row.value),
            row.format_interval(_GAP_SCALE),
        )
        for row in filter(None, map(rows.get, (_MEAN, _MEDIAN, _ADJUSTED)))
    ]
    segment_claim, segment_sentences = _describe_segments(view, gap)
    return Finding(headline + segment_claim, sentences + segment_sentences, figures)


def _describe_shares(view: View, gap: ReportRow) -> Iterator[str]:
    """Yield the group's shares of the outer quartiles, and both groups' shares with a bonus."""
    keys = (ResultKey(gap.attribute, quartile) for quartile in ("lower", "upper"))
    rows = [view.find_row(_QUARTILE, key, gap.group) for key in keys] + gap.find_levels(
        "bonus_share"
    )
    shares = (row and row.is_estimated and PERCENTAGE.format(row.estimate) for row in rows)
    lower, upper, group_bonus, reference_bonus = shares
    if lower and upper:
        yield (
            f"The share of {gap.group_name} is {lower} in the lowest-paid quarter, and {upper} in "
            "the highest-paid."
        )
    if group_bonus and reference_bonus:
        yield (
            f"The share with a bonus is {group_bonus} for {gap.group_name} and {reference_bonus} "
            f"for {gap.reference_name}."
        )


def _describe_uncertainty(view: View, gap: ReportRow) -> str:
    """Return the interval of an unclear `gap`, which is no proof of equal pay."""
    (low, high), text = gap.bounds, ", which could be chance"
    if low is not None and high is not None:
        text += f" ({view.confidence} interval {_describe_size(high)} to {_describe_size(low)})"
    return "" if gap.margin else text


def _describe_segments(view: View, gap: ReportRow) -> tuple[str, list[str]]:
    """Return the end of the headline, and the sentences, on the segments of the group of `gap`."""
    entries = [
        entry
        for entry in view.details.get("segments", [])
        if replace(gap, metric=entry["metric"]).matches_entry(entry)
        if entry["percent"] and entry["rest_percent"]
    ]
    claim, sentences, elsewhere = "", [], explanation.describe_complement(len(entries))
    for entry in entries[:MAX_NAMED_GROUPS]:
        inside, outside = (-row.value for row in explanation.get_segment_gaps(view, entry))
        if not claim:
            claim = f". Where {entry['text']}, it is {_describe_size(inside)} like for like"
            claim += f", and {elsewhere} {_describe_size(outside)}" * (abs(outside) > abs(inside))
        sentences.append(
            f"Where {entry['text']} ({format_count(entry['n'], 'person', 'people')}), pay is "
            f"{_describe_size(inside)} for {gap.group_name} like for like; {elsewhere} it is "
            f"{_describe_size(outside)}."
        )
    return claim, sentences


def _build_category_finding(view: View, gap: ReportRow, names_group: bool) -> Finding:
    (rows, flagged), threshold = _list_category_gaps(view, gap), view.details["pay"]["threshold"]
    judged_count = sum(row.is_estimated for row in rows)
    headline = (
        f"{len(flagged) or 'None'} of {format_count(judged_count, 'category', 'categories')} "
        f"{'have' if flagged[1:] else 'has'} a gap of {threshold:g}% or more"
    ) + f" for {gap.group_name}" * names_group
    adjusted = {r: other for r in rows if (other := _find_gap(r, _ADJUSTED)) and other.is_estimated}
    clear = {row for row in adjusted if adjusted[row].margin}
    # A gap that the features leave clearly unexplained most needs an answer.
    flagged.sort(key=lambda row: (row not in clear, -row.n))
    sentences = []
    for row in flagged[:_MAX_NAMED_CATEGORIES]:
        text = f"{row.stratum_name}: mean pay is {_describe_size(row.value)} for {row.group_name}"
        if row in adjusted:
            text += f"; like for like, {_describe_size(adjusted[row].value)}"
            text += ", which could be chance" * (row not in clear)
        sentences.append(f"{text}.")
    if omitted := flagged[_MAX_NAMED_CATEGORIES:]:
        sentences.append(f"The table of categories has the other {len(omitted)}.")
    unflagged = (row for row in rows if row in clear and row not in flagged)
    if masked := [row.stratum_name for row in unflagged if abs(adjusted[row].value) >= threshold]:
        names = join_words(masked, _MAX_NAMED_CATEGORIES)
        headline += f". Like for like, it is{' also' * bool(flagged)} that wide in {names}"
    if flagged:
        sentences.append(
            "Under article 10 of Directive (EU) 2023/970, such a gap in total pay between women "
            "and men calls for a joint pay assessment, unless it is justified on gender-neutral "
            "grounds, or remedied within six months of being reported."
        )
    if count := len(rows) - judged_count:
        sentences.append(
            f"Not judged: {format_count(count, 'further category', 'further categories')}, where a "
            "group is absent or the figure would tell the pay of a few people."
        )
    return Finding(headline, sentences)


def _get_plan_scales(view: View) -> tuple[Scale, Scale]:
    """Return the scales of the plan's costs and of its gaps."""
    plan = view.details["remedy"]
    cost_scale = Scale(0 if (plan["payroll"] or 100 * (plan["cost"] or 0)) >= 1e5 else 2)
    return cost_scale, Scale(2, suffix="%") if plan["metric"] == _ADJUSTED else cost_scale


def _build_plan_finding(view: View) -> Finding:
    plan, (_, gap_scale) = view.details["remedy"], _get_plan_scales(view)
    by = view.details["strata"]["columns"] if "strata" in view.details else []
    limit = f"{plan['limit']:,g}{gap_scale.suffix}"
    target = f"within {limit}{' overall and by category' * bool(by)}"
    raises = f"Raises for {format_count(plan['people'], 'person', 'people')}"
    headline = f"{raises} bring the like-for-like gap {target}"
    if not plan["reached"]:
        headline = f"The limit of {limit} is not reached{' everywhere' * bool(by)}"
    elif not plan["people"]:
        headline = f"No raise is needed: the like-for-like gap is {target}"
    sentences = list(_describe_plan(view, "They" if plan["reached"] else raises))
    if count := sum(entry["reached"] is None for entry in plan["gaps"]):
        gaps = format_count(count, "gap")
        sentences.append(f"{gaps} by category cannot be estimated, for lack of like people.")
        headline += ", where that can be judged" * plan["reached"]
    verdict = "pass" if plan["reached"] else "fail"
    uncovered = [e for e in view.details.get("segments", []) if not set(e["columns"]) <= set(by)]
    if plan["reached"] and uncovered:
        verdict = "inconclusive"
        headline += f". The plan does not even out the gap where {uncovered[0]['text']}"
        sentences.append("To hold the limit there too, name a column that marks them in by.")
    return Finding(headline, sentences, verdict=verdict)


def _describe_plan(view: View, subject: str) -> Iterator[str]:
    """Yield the plan's cost, its effect and the alternatives. `subject` names the raises."""
    plan, (cost_scale, gap_scale) = view.details["remedy"], _get_plan_scales(view)
    if plan["cost"] is None:
        yield "The cost is withheld, as it would tell the raises of a few people."
    elif plan["people"]:
        cost = cost_scale.format(plan["cost"])
        if plan["payroll"]:
            share = Scale(2, factor=100, suffix="%").format(plan["cost"] / plan["payroll"])
            cost += f", or {share} of the payroll"
        cap = f"{view.options['max_raise']:g}%"
        yield f"{subject} cost {cost}. Nobody's pay is cut, and none rises by more than {cap}."
    raised = plan["gaps"] if plan["people"] else []
    for entry in [entry for entry in raised if entry.get("stratum") is None][:MAX_NAMED_GROUPS]:
        if entry["before"] is not None and entry["after"] is not None:
            yield (
                "In a fresh audit of the raised payroll, the like-for-like gap for "
                f"{view.get_subject(entry).pair_name} goes from "
                f"{gap_scale.format(-entry['before'])} to {gap_scale.format(-entry['after'])}."
            )
    # Without this sentence, a plan that also raises men would be read as all for women.
    reversed_gaps = (entry for entry in raised if (entry["before"] or 0) > plan["limit"])
    by_reference = group_by(reversed_gaps, lambda entry: view.get_subject(entry).reference_name)
    for reference, entries in by_reference.items():
        opening = "Raises go to whichever side is paid less like for like."
        yield f"{opening} In {_join_categories(view, entries)}, that is {reference}."
    missed = (entry for entry in plan["gaps"] if entry["reached"] is False)
    for reason, entries in group_by(missed, lambda entry: entry["reason"]).items():
        yield f"The gap stays past the limit in {_join_categories(view, entries)}: {reason}."
    if plan["full_cost"] and plan["full_cost"] > 1.001 * (plan["cost"] or plan["full_cost"]):
        yield f"With no budget, the plan would cost {cost_scale.format(plan['full_cost'])}."
    if plan["flat_cost"]:
        scope = " of each category" * ("strata" in view.details)
        opening = f"Going as far with one flat percentage for the whole lower-paid group{scope}"
        yield f"{opening} would cost {cost_scale.format(plan['flat_cost'])}."
    gaps = (view.get_subject(entry).find_sibling(plan["metric"]) for entry in plan["gaps"])
    past_limit = [gap for gap in gaps if gap and abs(gap.value) > plan["limit"]]
    if count := sum(not gap.margin for gap in past_limit):
        unclear = (
            f"{count} of the {len(past_limit)} gaps" if count < len(past_limit) else "every gap"
        )
        yield (
            f"The plan acts on estimates, and {unclear} past the limit could be chance: review "
            "those people before you raise their pay."
        )


def _join_categories(view: View, entries: Iterable[PlannedGap]) -> str:
    strata = dict.fromkeys(view.get_subject(entry).stratum for entry in entries)
    names = [view.format_stratum(stratum) if stratum else "the whole payroll" for stratum in strata]
    return join_words(names, MAX_NAMED_GROUPS)


def _format_cell(row: ReportRow | None, scale: Scale = _GAP_SCALE) -> str:
    return scale.format(row.estimate if row else None)


def _build_line(row: ReportRow, label: str, heading: str = "", scale: Scale = _GAP_SCALE) -> Line:
    """Return a line on the statutory `scale`, where `estimates.build_line` takes the row's own."""
    (low, high), hollow = row.bounds, row.is_unclear
    cells = [scale.format(row.estimate), scale.format_interval(low, high)]
    return Line(label, cells, heading, row.note, row.estimate, low, high, hollow, (), row.metric)


def _build_share_line(row: ReportRow, heading: str = "") -> Line:
    line = _build_line(row, row.group_name, heading, PERCENTAGE)
    return replace(line, bars=[Bar(0, row.value, solid=False)])


def _build_gap_lines(gaps: Rows, labels: dict[str, str]) -> list[Line]:
    """Return a line for each of the mean `gaps` and each metric in `labels`."""
    rows = ((gap, _find_gap(gap, metric)) for gap in gaps for metric in labels)
    return [_build_line(row, labels[row.metric], gap.pair_name) for gap, row in rows if row]


def _clip_intervals(lines: Sequence[Line], limit: float) -> list[Line]:
    """Return `lines` clipped, so that one small category does not flatten the plot."""
    bound = max([3 * limit, *(1.3 * abs(line.estimate or 0) for line in lines)])
    return [line.clip_interval(-bound, bound) for line in lines]


def build_sections(view: View) -> list[Section]:
    gaps = [gap for gap in _list_mean_gaps(view) if gap.n]
    return [
        _build_statutory_section(view, gaps),
        _build_quartiles_section(view),
        _build_explained_section(view, gaps),
        _build_categories_section(view, gaps),
        *([_build_plan_section(view)] if view.kind == "raise_plan" else []),
    ]


def _build_statutory_section(view: View, gaps: Rows) -> Section:
    text = (
        f"{_SIGN_CAVEAT} The figures are exact for these people. An interval shows how far one "
        f"could move by chance, with other people under the same practices. {MARKS}"
    )
    labels, tables = {metric: view.get_label(metric) for metric in _STATUTORY_GAPS}, []
    for key, rows in group_by(gaps, lambda gap: gap.key).items():
        columns, lines = ["Gap", rows[0].interval_header], _build_gap_lines(rows, labels)
        tables.append(Table(f"Pay gaps by {key.name}", columns, lines, _GAP_SCALE, key.priority))
        lines = [_build_share_line(row) for row in view.select_rows(key, "bonus_share")]
        title, columns = (
            f"Who gets a bonus, by {key.name}",
            ["Share", f"{view.confidence} interval"],
        )
        tables.append(Table(title, columns, lines, PERCENTAGE, key.priority))
    return Section("statutory", "The statutory figures", text, tables)


def _build_quartiles_section(view: View) -> Section:
    shares = group_by((r for r in view.rows if r.metric == _QUARTILE), lambda row: row.attribute)
    text = "Everyone is ranked by pay and divided into four quarters of equal size."
    tables = [_build_quartile_table(view, rows) for rows in shares.values()]
    return Section("quartiles", "Pay quartiles", text, tables)


def _build_quartile_table(view: View, shares: Rows) -> Table:
    """Return a line for each quartile if there are two groups, and else for each group in it."""
    key = ResultKey(shares[0].attribute, None)
    reference = view.select_rows(key, _MEAN)[0].reference
    lines, columns, legend = [], ["Share", f"{view.confidence} interval"], ""
    for quartile, rows in group_by(shares, lambda row: row.outcome_class).items():
        name = f"{quartile} quartile".capitalize()
        if len(rows) != 2:
            lines += [_build_share_line(row, name) for row in rows]
            continue
        group, other = sorted(rows, key=lambda row: row.group == reference)
        bars = [Bar(0, group.value), Bar(group.value, 1, False)] if group.is_estimated else []
        cells = [*_build_share_line(group).cells, PERCENTAGE.format(other.estimate)]
        lines.append(Line(name, cells, note=group.note, bars=bars, metric=_QUARTILE))
        columns = [group.group_name, columns[1], other.group_name]
        legend = f"Dark bar: {group.group_name}. Light bar: {other.group_name}."
    title = f"Who is in each quartile, by {key.name}"
    return Table(title, columns, lines, PERCENTAGE, key.priority, guides=(0, 1), legend=legend)


def _build_explained_section(view: View, gaps: Rows) -> Section:
    text = (
        "The mean gap has two parts. One comes from differences in the features, such as job and "
        "experience. The other remains between people who are alike in them."
    )
    caption = "The JSON and CSV files give the two parts with the opposite sign, as an audit does."
    labels = {
        _MEAN: "Mean pay gap",
        _EXPLAINED: "Explained by the features",
        _ADJUSTED: "Like for like",
    }
    tables = []
    if gaps and _ADJUSTED in view.metrics:
        columns, lines = ["Gap", gaps[0].interval_header], _build_gap_lines(gaps, labels)
        tables += [Table("The two parts of the gap", columns, lines, _GAP_SCALE, "more", caption)]
    return Section("explained", "What the features explain", text, tables)


def _build_categories_section(view: View, gaps: Rows) -> Section:
    limit = view.details["pay"]["threshold"]
    text = (
        f"A category is flagged if its gap in mean pay is {limit:g}% or more in either direction. "
        "The like-for-like gap is the part that the features leave to be justified."
    )
    tables = [table for gap in gaps for table in _build_category_tables(view, gap, limit)]
    return Section("categories", "Categories of worker", text, tables)


def _build_category_tables(view: View, gap: ReportRow, limit: float) -> Iterator[Table]:
    rows = [r for r in view.by_stratum.get(gap.key, {}).get(_MEAN, []) if r.group == gap.group]
    _, flagged = _list_category_gaps(view, gap)
    shown = flagged + [row for row in rows if row.is_estimated and row not in flagged]
    if not shown:
        return
    has_features, lines = _ADJUSTED in view.metrics, []
    for index, row in enumerate(shown):
        drawn, cells = row, [f"{row.n:,}"]
        if has_features:
            drawn = _find_gap(row, _ADJUSTED) or ReportRow(_ADJUSTED, row.attribute, view=view)
            cells += [_format_cell(row), _format_cell(_find_gap(row, _EXPLAINED))]
        heading = "Flagged" if index < len(flagged) else f"Under {limit:g}%"
        line = _build_line(drawn, row.stratum_name, heading)
        lines.append(replace(line, cells=[*cells, *line.cells]))
    caption = ""
    if names := [row.stratum_name for row in rows if row.estimate is None]:
        if omitted := names[_MAX_LISTED_CATEGORIES:]:
            names[_MAX_LISTED_CATEGORIES:] = [f"and {len(omitted):,} more"]
        caption = f"Too few people of one group to judge: {'; '.join(names)}."
    plotted = "like-for-like" if has_features else "mean"
    yield Table(
        f"Gaps by category: {gap.pair_name}",
        ["People", "Mean gap", *["Explained", "Like for like"] * has_features, "Joint interval"],
        _clip_intervals(lines, limit),
        _GAP_SCALE,
        gap.key.priority,
        caption,
        guides=(0, -limit, limit),
        legend=f"The plot shows the {plotted} gap, and its dashed lines are at {limit:g}%.",
        is_ranked=True,
    )
    yield from _build_further_category_tables(view, gap, shown)


def _build_further_category_tables(view: View, gap: ReportRow, rows: Rows) -> Iterator[Table]:
    metrics = [m for m in (*_STATUTORY_GAPS[1:], f"{_MEAN}_change") if rows[-1].find_sibling(m)]
    lines = [Line(r.stratum_name, [_format_cell(r.find_sibling(m)) for m in metrics]) for r in rows]
    columns = [view.get_label(metric).replace(" gap", "") for metric in metrics]
    yield Table(f"Further gaps by category: {gap.pair_name}", columns, lines, priority="report")
    shares = [(_QUARTILE, k) for k in view.keys if k.attribute == gap.attribute and k.outcome_class]
    shares += [("bonus_share", gap.key)] * ("bonus_share" in view.metrics)
    lines = []
    for row in rows:
        share_rows = (view.find_row(metric, key, row.group, row.stratum) for metric, key in shares)
        lines.append(Line(row.stratum_name, [_format_cell(r, PERCENTAGE) for r in share_rows]))
    columns = [(key.outcome_class or "with a bonus").capitalize() for _, key in shares]
    title = f"{gap.group_name}: share of each category's own quartiles"
    yield Table(title, columns, lines, priority="report")


def _build_plan_section(view: View) -> Section:
    text = (
        "Wherever the like-for-like gap is past the limit, the lower-paid side is raised, first "
        "those furthest below their expected pay. Who gets how much is in a separate file."
    )
    table, chart = _build_plan_table(view), _build_cost_chart(view)
    return Section("plan", "The plan of raises", text, [table, chart])


def _build_plan_table(view: View) -> Table:
    plan, (_, scale), lines = view.details["remedy"], _get_plan_scales(view), []
    for entry in plan["gaps"]:
        subject = view.get_subject(entry)
        remedied = _find_gap(subject, plan["metric"].replace("adjusted", "remedied"))
        if remedied and remedied.is_estimated:
            label = subject.stratum_name if subject.stratum else "Whole payroll"
            line = _build_line(remedied, label, subject.pair_name, scale)
            gaps = entry["before"], entry["promised"], entry["after"]
            cells = [scale.format(None if gap is None else -gap) for gap in gaps]
            lines.append(replace(line, cells=[*cells, line.cells[1]], note=entry["reason"]))
    lines = [
        line for block in group_by(lines, lambda line: line.heading).values() for line in block
    ]
    title, limit = "The like-for-like gap, before and after", plan["limit"]
    columns, lines = ["Now", "Planned", "Fresh audit", "Interval"], _clip_intervals(lines, limit)
    legend = "The plot shows the gap in the fresh audit. The dashed lines are at the limit."
    return Table(title, columns, lines, scale, guides=(0, -limit, limit), legend=legend)


def _build_cost_chart(view: View) -> blocks.Chart:
    plan, scales, panels = view.details["remedy"], _get_plan_scales(view), []
    costs = [point["cost"] for point in plan["curve"]]
    curves = {
        "Whole payroll": [abs(point["gap"]) for point in plan["curve"]],
        "The category with the widest gap": [abs(p["category_gap"] or 0) for p in plan["curve"]],
    }
    for title, gaps in curves.items():
        if len(gaps) > 1 and any(gaps):
            limit = Series([0, costs[-1]], [plan["limit"]] * 2, "dashed", "Limit")
            # The last series is invisible, and extends both axes to the origin.
            series = [Series(costs, gaps), limit, Series([0], [0], "dashed")]
            panels.append(blocks.Panel(title, series, "Cost", "Size of the gap", *scales))
    caption = "A smaller budget stops earlier on the same plan."
    return blocks.Chart("What each budget buys", panels, caption)
