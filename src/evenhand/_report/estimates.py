"""The sentences and tables that suit any metric.

The features' modules build on these. A metric that none of them presents is still shown, by
`build_fallback_finding` and `build_further_section`, so a new metric needs no edit in this package.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from evenhand._phrasing import format_count, format_group
from evenhand._report import blocks, words
from evenhand._report.blocks import Bar, Cell, Finding, KeyFigure, Line, Section, Series, Table
from evenhand._report.view import MAIN_GAPS, ReportRow, ResultKey, View, group_by
from evenhand.details import ThresholdPoint

MAX_NAMED_GROUPS = 3
MARKS = "A dot is an estimate and a line its interval; the dot is hollow if the line reaches zero."
_MAX_HEADLINE_LIST_LENGTH, _MAX_SENTENCE_LIST_LENGTH = 40, 130
_MIN_SHADED_COUNT = 20

Rows = Sequence[ReportRow]


def any_clear(gaps: Iterable[ReportRow]) -> bool:
    """Return whether the interval of some gap excludes parity."""
    return any(gap.margin for gap in gaps)


def find_worst(gaps: Iterable[ReportRow]) -> ReportRow:
    return max(gaps, key=lambda gap: gap.severity)


def list_key_figures(rows: Iterable[ReportRow | None]) -> list[KeyFigure]:
    """Return a tile for each of `rows` that has an estimate."""
    figures = []
    for row in rows:
        if row and row.is_estimated:
            percent = row.percent_row.amount if row.percent_row else ""
            figures += [
                KeyFigure(row.label, row.pair_name, row.amount, row.format_interval(), percent)
            ]
    return figures


def list_worst_figures(gaps: Rows, metrics: Sequence[str]) -> list[KeyFigure]:
    """Return the tiles of `metrics` for the group with the worst gap.

    There are none if no gap among several is clear: the largest of many chance gaps would mislead.
    """
    if len(gaps) > 1 and not any_clear(gaps):
        return []
    return list_key_figures(map(find_worst(gaps).find_sibling, metrics))


def describe_worse_off(gaps: Rows, scope: str = "", always_name: bool = False) -> str:
    """Return the end of a headline that says who is harmed by `gaps`, of which one is clear.

    If the outcome has no direction, nobody is harmed. The text is then empty, or with
    `always_name` it names the group with the worst gap. `scope` follows the claim.
    """
    worst = find_worst(gaps)
    if worst.adverse is None and not worst.definition.measures_error:
        return f": it is {worst.direction} for {worst.group_name}{scope}" * always_name
    harmed = sorted((gap for gap in gaps if gap.harm > 0), key=lambda gap: -gap.harm)
    names = [gap.group_name for gap in harmed] or [worst.reference_name]
    if len(names) > 1 and len(words.join_words(names)) > _MAX_HEADLINE_LIST_LENGTH:
        names[1:] = [format_count(len(names) - 1, "other group")]
    subject = f"{words.join_words(names)} {'is' if len(names) == 1 else 'are'}"
    claim = "served worse" if worst.definition.measures_error else f"worse off{scope}"
    return f": {subject} {claim}{' (borderline)' * worst.is_borderline}"


def describe_uncertainty(gap: ReportRow) -> str:
    """Return the clause that follows a `gap` that is borderline or unclear."""
    if gap.is_borderline:
        return f", which is borderline ({words.describe_p_value(gap.adjusted_p_value or 0)})"
    return "" if gap.margin or gap.estimate == 0 else ", which could be chance"


def describe_gap(gap: ReportRow, subject: str, level_metric: str, long_unit: bool = True) -> str:
    """Return a sentence with both groups' `level_metric`, named `subject`, and their `gap`."""
    group, reference = gap.group_name, gap.reference_name
    if gap.estimate is None:
        return f"{subject} cannot be compared between {group} and {reference}: {gap.reason}."
    levels = [row.amount for row in gap.find_levels(level_metric) if row and row.is_estimated]
    opening = f"{subject} for {group}, less that for {reference}, is"
    if len(levels) == 2:
        opening = f"{subject} is {levels[0]} for {group} and {levels[1]} for {reference}, a gap of"
    return f"{opening} {gap.format_estimate(long_unit=long_unit)}{describe_uncertainty(gap)}."


def join_groups(names: Sequence[str], max_length: int = _MAX_SENTENCE_LIST_LENGTH) -> str:
    """Return the list of `names`, or their number if the list exceeds `max_length` characters."""
    text = words.join_words(names, MAX_NAMED_GROUPS)
    return text if len(names) == 1 or len(text) <= max_length else f"{len(names)} groups"


def _list_directions(gaps: Rows, max_length: int) -> list[str]:
    """Return phrases such as "higher for A and B" for the clear `gaps`, largest margin first."""
    clear = sorted((gap for gap in gaps if gap.margin), key=lambda gap: -abs(gap.margin))
    return [
        f"{direction} for {join_groups([row.group_name for row in rows], max_length)}"
        for direction, rows in group_by(clear, lambda gap: gap.direction).items()
    ]


def describe_overview(gaps: Rows, subject: str) -> str:
    """Return the sentence on several `gaps` that precedes the figures of the worst."""
    if any_clear(gaps):
        return f"Compared with {gaps[0].reference_name}, the {subject} is {describe_tally(gaps)}."
    return (
        f"None of the {len(gaps)} other groups differs clearly from {gaps[0].reference_name}. The "
        "figures that follow are for the one that comes nearest."
    )


def describe_tally(gaps: Rows) -> str:
    """Return which groups differ from the reference, to follow "it is"."""
    parts = [f"clearly {text}" for text in _list_directions(gaps, _MAX_SENTENCE_LIST_LENGTH)]
    unknown_count = sum(gap.bounds == (None, None) for gap in gaps)
    if unclear_count := sum(not gap.margin for gap in gaps) - unknown_count:
        parts.append(f"not clearly different for {format_count(unclear_count, 'other group')}")
    if unknown_count:
        parts.append(f"not known for {format_count(unknown_count, 'group')}")
    return "; ".join(parts)


def describe_contrast(gaps: Rows) -> str:
    """Return the clear `gaps` for a headline, to follow "the rate is"."""
    first, *others = _list_directions(gaps, _MAX_HEADLINE_LIST_LENGTH)
    second = f", and {others[0]}," if others else ""
    return f"{first}{second} than for {gaps[0].reference_name}"


def build_fallback_finding(view: View, key: ResultKey) -> Finding:
    """List the metrics of `key`, for a result that has no other finding."""
    by_metric = [rows for name in view.metrics if (rows := view.select_rows(key, name))]
    headline, sentences = f"By {key.name}", [_describe_metric(view, rows) for rows in by_metric]
    for rows in by_metric:
        if any(row.reference and row.margin for row in rows):
            headline += f", the {rows[0].noun} is clear{describe_worse_off(rows, always_name=True)}"
            break
    return Finding(headline, sentences)


def _describe_metric(view: View, rows: Rows) -> str:
    worst = find_worst(rows)
    text = f"{f' for {worst.pair_name}' if worst.group else ''}: {worst.format_estimate()}"
    estimated = sorted((row for row in rows if row.is_estimated), key=lambda row: row.value)
    if rows[0].is_level and len(estimated) > 1:
        ends = estimated[0], estimated[-1]
        text = ": from " + " to ".join(f"{r.format_estimate()} for {r.group_name}" for r in ends)
    return f"{worst.label}{text}. {view.get_meaning(worst.metric)}"


def build_line(
    row: ReportRow, label: str, *after: str, before: Sequence[str] = (), heading: str = ""
) -> Line:
    """Return a line with the cells `before`, the estimate, its interval, and the cells `after`."""
    if row.estimate is None:
        return Line(label, [*before, "n/a", "", *after], heading, row.note, metric=row.metric)
    scale, (low, high), hollow = row.scale, row.bounds, row.is_unclear
    if row.group and row.group == row.reference:
        role = "(reference)" if row.has_chosen_reference else "(highest)"
        cells = [*before, scale.format(row.estimate), role, *after]
        return Line(label, cells, heading, estimate=row.estimate, metric=row.metric)
    cells = [*before, scale.format(row.estimate, coarse=hollow), scale.format_interval(low, high)]
    return Line(
        label, [*cells, *after], heading, row.note, row.estimate, low, high, hollow, (), row.metric
    )


def add_bar(line: Line) -> Line:
    """Return `line` with a light bar from 0 to its estimate."""
    return line if line.estimate is None else replace(line, bars=[Bar(0, line.estimate, False)])


def list_headers(row: ReportRow, *after: str) -> list[str]:
    """Return the column headers that match `build_line`."""
    return [row.scale.unit.capitalize() or "Estimate", row.interval_header, *after]


def build_band(points: Iterable[Sequence[float]]) -> Series:
    """Return a line with a confidence band from `points` of (x, y, low, high)."""
    x, y, low, high = map(list, zip(*points, strict=True))
    return Series(x, y, low=low, high=high)


def build_threshold_band(points: Iterable[ThresholdPoint]) -> Series:
    return build_band((p["threshold"], p["estimate"], p["low"], p["high"]) for p in points)


def build_metric_tables(
    rows_by_key: Iterable[Rows], title: str, priority: blocks.Priority | None = None
) -> list[Table]:
    """Return a table for each key and scale. `priority` defaults to that of the key."""
    return [
        _build_metric_table(rows, title, priority or rows[0].key.priority)
        for key_rows in rows_by_key
        for rows in group_by(key_rows, lambda r: (r.scale, r.is_level, not r.group)).values()
    ]


def _build_metric_table(rows: Rows, title: str, priority: blocks.Priority) -> Table:
    first = rows[0]
    has_one_group = len({row.group for row in rows}) == 1
    has_one_metric = len({row.metric for row in rows}) == 1
    has_one_pair = has_one_group and first.reference
    if has_one_metric and (first.definition.is_ratio or not has_one_pair):
        title = first.label
    elif first.scale.suffix and not first.is_level and first.reference:
        title += " in per cent"
    if has_one_pair:
        title += f": {first.pair_name}"
    else:
        title += f" by {first.grouping_name}" if first.group else f" on {first.key.name}"
    lines = []
    for row in rows:
        label = row.label.removesuffix(", per cent")
        cell = f"{row.n:,}" if row.is_level else words.format_p_value(row.adjusted_p_value)
        heading = "" if has_one_group or has_one_metric else label
        line = build_line(row, label if has_one_group else row.group_name, cell, heading=heading)
        lines.append(add_bar(line) if row.is_level else line)
    columns = list_headers(first, "People" if first.is_level else "p")
    return Table(
        title, columns, lines, first.scale, priority, guides=[first.definition.parity_value]
    )


def build_further_section(view: View, shown_metrics: Collection[str | None]) -> Section:
    """Return the tables of every metric that is not among `shown_metrics`."""
    metrics = [name for name in view.metrics if name not in shown_metrics]
    threshold = view.run.get("data_threshold")
    rule = f" Parity and opportunity select at a chance of {threshold:g}." if threshold else ""
    text = f"Other ways to compare the groups, each defined under “What the measures mean”.{rule}"
    # A summary omits a table that has no estimate, unless its metrics were requested.
    tables = [
        table
        if view.options.get("metrics") or any(line.estimate is not None for line in table.lines)
        else replace(table, priority="report")
        for key in view.keys
        for table in _build_further_tables(view, key, metrics)
    ]
    return Section("further", "Further measures", text, tables)


def _build_further_tables(view: View, key: ResultKey, metrics: list[str]) -> Iterator[Table]:
    """Yield a table for each metric that has both levels and gaps, and then those of the rest."""
    unpaired = metrics
    for name in metrics:
        levels, gaps = view.select_rows(key, name), view.select_rows(key, f"{name}_gap")
        if levels and gaps and levels[0].is_level:
            yield _build_level_and_gap_table(levels, gaps)
            unpaired = [other for other in unpaired if other not in (name, gaps[0].metric)]
    yield from build_metric_tables([view.select_rows(key, *unpaired)], "Further measures", "more")


def _build_level_and_gap_table(levels: Rows, gaps: Rows) -> Table:
    first, values = gaps[0], {row.group: build_line(row, "").cells[0] for row in levels}
    lines = [Line(first.reference_name, [values.get(first.reference, ""), "", "(reference)", ""])]
    for gap in gaps:
        p_value = words.format_p_value(gap.adjusted_p_value)
        lines.append(build_line(gap, gap.group_name, p_value, before=[values.get(gap.group, "")]))
    columns = ["Value", "Gap", first.interval_header, "p"]
    return Table(f"{levels[0].label} by {first.key.name}", columns, lines, first.scale, "more")


def build_truth_section(view: View) -> Section:
    """Return the estimates of a generated table beside their true values."""
    text = (
        "This table was generated, so the true values are known. An interval should miss its "
        "true value only now and then."
    )
    rows = [row for row in view.rows if row.feature is None and row.true_value is not None]
    rows.sort(key=lambda row: row.metric not in MAIN_GAPS)
    by_scale = group_by(rows, lambda row: (row.metric in MAIN_GAPS, row.scale))
    tables = [_build_truth_table(rows) for rows in by_scale.values()]
    return Section("truth", "The planted truth", text, tables)


def _build_truth_table(rows: Rows) -> Table:
    first, lines = rows[0], []
    for row in rows:
        value = row.true_value or 0.0
        label = row.label if row.reference or not row.group else row.pair_name
        line = build_line(row, label, row.scale.format(value))
        covers = line.low is not None and line.high is not None and line.low <= value <= line.high
        lines.append(replace(line, cells=[*line.cells, "yes" if covers else "no"]))
    is_main = first.metric in MAIN_GAPS
    subject = "The gaps" if is_main else "Further gaps" if first.reference else first.label
    title, columns = f"{subject} beside the truth", list_headers(first, "Truth", "Inside")
    return Table(title, columns, lines, first.scale, "main" if is_main else "more")


def build_intersections_section(view: View) -> Section:
    """Return a heatmap of the first level metric of each family, for each intersection."""
    text = (
        "A darker cell has a higher value. Under each value is the number of people. A cell of "
        f"fewer than {_MIN_SHADED_COUNT} is not shaded, since its value is mostly chance."
    )
    rows = (row for key_rows in view.select_by_key(*view.metrics) for row in key_rows)
    levels = (row for row in rows if row.key.is_intersection and row.is_level)
    heatmaps = [
        _build_heatmap([row for row in family_rows if row.metric == family_rows[0].metric])
        for family_rows in group_by(levels, lambda row: (row.key, row.definition.family)).values()
    ]
    return Section("intersections", "Map of the intersections", text, heatmaps)


def omit_label(labels: Sequence[str], index: int) -> tuple[str, ...]:
    return (*labels[:index], *labels[index + 1 :])


def _build_heatmap(rows: Rows) -> blocks.Heatmap:
    key, groups = rows[0].key, [row.group or () for row in rows]
    levels = [list(dict.fromkeys(labels)) for labels in zip(*groups, strict=True)]
    # The attribute with the fewest labels forms the columns, to fit a page.
    column_labels = min(levels, key=len)
    axis = levels.index(column_labels)
    shaded = {r.group: r.value for r in rows if r.is_estimated and r.n >= _MIN_SHADED_COUNT}
    minimum = min(shaded.values(), default=0)
    value_range = max(shaded.values(), default=0) - minimum or 1
    cells: dict[tuple[str, ...], list[Cell]] = {}
    for group, row in zip(groups, rows, strict=True):
        empty_cells = [Cell("n/a", "n = 0", None)] * len(column_labels)
        shade = (shaded[group] - minimum) / value_range if group in shaded else None
        cell = Cell(row.scale.format(row.estimate), f"n = {row.n:,}", shade)
        row_cells = cells.setdefault(omit_label(group, axis), empty_cells)
        row_cells[column_labels.index(group[axis])] = cell
    columns = [format_group([key.attribute[axis]], [label]) for label in column_labels]
    row_attribute = omit_label(key.attribute, axis)
    named_cells = [(format_group(row_attribute, labels), cells[labels]) for labels in cells]
    return blocks.Heatmap(f"{rows[0].label} by {key.name}", columns, named_cells)
