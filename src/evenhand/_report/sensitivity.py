"""A sensitivity analysis: direct and indirect gaps, indices and proxies."""

from dataclasses import replace

from evenhand._metrics.catalog import SENSITIVITY_METRICS
from evenhand._report import estimates
from evenhand._report.blocks import PERCENTAGE, Finding, KeyFigure, Line, Scale, Section, Table
from evenhand._report.estimates import MARKS, add_bar, build_line, list_headers
from evenhand._report.view import ResultKey, View, group_by
from evenhand._report.words import format_p_value

_PATH_GAPS = ("direct_gap", "indirect_gap")
_HEADLINE_TEMPLATES = {
    "no influence detected": "No influence of {} is detected",
    "direct": "The influence of {} is direct",
    "through other inputs": "The influence of {} goes through other inputs",
    "joint": "The influence of {} is joint with other inputs",
    "cannot tell": "The data leave the influence of {} unclear",
}
_INDEX_LABELS = {
    "sobol": "Explained on its own",
    "sobol_total": "Involved by any path",
    "sobol_total_ind": "By a direct path",
}


def build_finding(view: View, key: ResultKey) -> Finding | None:
    diagnoses = key.filter_entries(view.details.get("diagnosis", []))
    intersections = key.filter_entries(view.details.get("intersections", []))
    if not diagnoses and not intersections:
        return None
    target = view.values["target"]["name"] if "target" in view.values else "the model's output"
    subject = f"{key.name} on {target}"
    headline = f"The combined influence of {subject}"
    for entry in diagnoses:
        headline = _HEADLINE_TEMPLATES[entry["verdict"]].format(subject)
        if len(entry["paths"]) > 1:
            paths = sorted(entry["paths"], key=lambda path: path != entry["verdict"])
            headline = f"The influence of {subject} is {paths[0]}, and also {paths[1]}"
    sentences = [entry["text"] for entry in diagnoses] + [entry["text"] for entry in intersections]
    figures, meaning = [], f"Share of the variance of {target}"
    for row in view.select_rows(key, *_INDEX_LABELS):
        if row.is_estimated:
            value, interval = PERCENTAGE.format(row.estimate), row.format_interval(PERCENTAGE)
            figures.append(KeyFigure(_INDEX_LABELS[row.metric], meaning, value, interval))
    if gaps := [row for row in view.select_rows(key, *_PATH_GAPS) if row.is_estimated]:
        direct, indirect = map(max(gaps, key=lambda row: abs(row.margin)).find_estimate, _PATH_GAPS)
        if direct and indirect:
            total = direct.scale.format_amount(direct.value + indirect.value)
            direct_text = "none" if direct.bounds == (0, 0) else direct.format_estimate()
            decomposition = (
                f"The mean of {target} for {direct.group_name}, less that for "
                f"{direct.reference_name}, is {total}. Of that, {direct_text} is direct and "
                f"{indirect.format_estimate()} goes through other inputs."
            )
            sentences.insert(0, decomposition)
        figures = [*estimates.list_key_figures([direct, indirect]), *figures[:1]]
    return Finding(headline, sentences, figures)


def build_paths_section(view: View) -> Section:
    text = f"The two parts add up to the gap in the mean, in the target's units. {MARKS}"
    tables = estimates.build_metric_tables(view.select_by_key(*_PATH_GAPS), "Paths")
    return Section("paths", "Direct and indirect gaps", text, tables)


def build_indices_section(view: View) -> Section:
    metrics = [name for name in SENSITIVITY_METRICS if name not in _PATH_GAPS]
    indices = (row for rows in view.select_by_key(*metrics) for row in rows)
    sensitive, tables = set(view.run["sensitive"]), []
    by_input = group_by(indices, lambda row: (set(row.attribute) <= sensitive, row.group_name))
    for (is_sensitive, name), rows in by_input.items():
        # The labels speak of fairness, which would mislead for an input that is not sensitive.
        lines = [
            build_line(r, r.label if is_sensitive else r.metric, format_p_value(r.adjusted_p_value))
            for r in rows
        ]
        table = Table(f"Indices of {name}", list_headers(rows[0], "p"), lines, rows[0].scale)
        tables.append(table if is_sensitive else replace(table, priority="more"))
    tables.sort(key=lambda table: table.priority != "main")
    if tables:
        tables[-1] = replace(tables[-1], caption=view.details.get("transform", ""))
    text = f"An index runs from 0, for no influence, to 1, for all of the variation. {MARKS}"
    return Section("indices", "Sensitivity indices", text, tables)


def build_inputs_section(view: View) -> Section:
    """Return the ranking of the inputs, if `all_inputs` analysed more than the sensitive ones."""
    keys, tables = [key for key in view.keys if len(key.attribute) == 1], []
    for metric in ("sobol", "sobol_total_ind"):
        rows = [row for key in keys for row in view.select_rows(key, metric)]
        if rows and len(keys) > len(view.run["sensitive"]):
            rows.sort(key=lambda row: -row.value)
            lines = [add_bar(build_line(row, row.group_name)) for row in rows]
            title = f"{rows[0].label}, by input"
            tables.append(Table(title, list_headers(rows[0]), lines, rows[0].scale))
    return Section("inputs", "All inputs, ranked", "The inputs in order of influence.", tables)


def build_proxies_section(view: View) -> Section:
    text = (
        "The inputs that the target responds to and that tell most about each sensitive attribute,"
        " from 0 (nothing) to 1 (all)."
    )
    scale, tables = Scale(2), []
    for entry in view.details.get("diagnosis", []):
        lines = [
            add_bar(Line(p["feature"], [scale.format(p["association"])], estimate=p["association"]))
            for p in entry["proxies"]
        ]
        title = f"Strongest proxies for {view.get_subject(entry).group_name}"
        tables.append(Table(title, ["Association"], lines, scale, "report"))
    return Section("proxies", "Proxies", text, tables)
