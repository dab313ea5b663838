"""The audit of a model's predictions, and the comparison of several models."""

from dataclasses import replace

from evenhand._metrics import list_base_metrics
from evenhand._metrics.model import OVERALL_METRICS
from evenhand._report import blocks, estimates, explanation
from evenhand._report.blocks import Chart, Finding, Line, Panel, Section, Series, Table
from evenhand._report.estimates import MARKS, Rows, any_clear, build_line, find_worst
from evenhand._report.view import ReportRow, ResultKey, View, group_by
from evenhand._report.words import format_p_value, join_words, lower_first
from evenhand.details import CalibrationCurve, Frontier, ModelCurve

_MAX_COMPARED_MODELS, _MAX_TAG_LENGTH = 4, 22
_SUBJECT_TEMPLATES = {
    "selection_rate": "The share that the model selects",
    "tpr": "Among people with {}, the share selected (true positive rate)",
    "fpr": "Among people without it, the share selected (false positive rate)",
    "mean_score": "The average prediction",
    "bias": "The average of prediction minus outcome",
    "mae": "The average size of the error",
}
_AMPLIFICATION_CLAIMS = {
    "widens": "The model widens the gap",
    "narrows": "The model narrows the gap",
    "unclear": "It is unclear whether the model widens the gap",
}


def _list_level_metrics() -> list[str]:
    return [metric.name for metric in list_base_metrics("model") if metric.form == "value"]


def _list_leading_metrics(view: View) -> list[str]:
    """Return up to three level metrics: a classifier's, or else a regressor's, or else any."""
    present = {name.removesuffix("_gap") for name in view.metrics}
    choices = ("selection_rate", "tpr", "fpr"), ("mean_score", "bias", "mae"), _list_level_metrics()
    return next(filter(None, ([n for n in names if n in present] for names in choices)), [])[:3]


def build_finding(view: View, key: ResultKey) -> Finding | None:
    gaps = {n: rows for n in _list_level_metrics() if (rows := view.select_rows(key, f"{n}_gap"))}
    if not (leading := [name for name in _list_leading_metrics(view) if name in gaps]):
        return None
    lead, sentences = find_worst(gaps[leading[0]]), []
    clear = [name for name in dict.fromkeys([*leading, *gaps]) if any_clear(gaps[name])]
    main = (clear or leading)[0]
    worst = find_worst(gaps[main])
    if main not in leading:
        sentences.append(estimates.describe_gap(worst, f"The {view.get_noun(main)}", main))
    if len(gaps[leading[0]]) > 1:
        sentences.append(estimates.describe_overview(gaps[leading[0]], view.get_noun(leading[0])))
    for name in leading:
        subject = view.adapt_wording(_SUBJECT_TEMPLATES.get(name, f"The {view.get_noun(name)}"))
        if name == "fpr" and "tpr" not in leading:
            subject = subject.replace(" it,", " {},")
        # "The positive outcome" would read as a benefit, even of a default or an arrest.
        if "{}" in subject:
            subject = subject.format(
                f"the outcome {view.format_event('outcome', key.outcome_class)}"
            )
        # Stay with the lead's pair of groups, unless only another pair has a clear gap.
        gap = lead.find_sibling(f"{name}_gap")
        if gap is None or (not gap.margin and name in clear):
            gap = find_worst(gaps[name])
        sentences.append(estimates.describe_gap(gap, subject, name, long_unit=name == leading[0]))
    if "tpr" in gaps and "fpr" in gaps:
        sentences.append(_describe_equalized_odds([*gaps["tpr"], *gaps["fpr"]]))
    sentences += _describe_amplification(view, lead)
    sentences += explanation.describe_top_features(view, lead, of_model=True)
    # The false negative rate is one minus the true positive rate.
    described = {main, *leading, *(["fnr"] if "tpr" in leading else [])}
    if others := [view.get_noun(name) for name in clear if name not in described]:
        sentences.append(f"The groups also differ clearly in {join_words(others)}.")
    headline = f"By {key.name}, the model shows no clear gap"
    if not any(row.is_estimated for rows in gaps.values() for row in rows):
        headline = f"By {key.name}, none of the model's gaps can be estimated"
    elif clear:
        owner = f"With {key.model}, the" if key.model else "The model's"
        noun = view.get_noun(main) + (f" of {key.outcome_class}" if key.outcome_class else "")
        headline = f"{owner} {noun} is {estimates.describe_contrast(gaps[main])}"
        headline += estimates.describe_worse_off(gaps[main])
    tile_metrics = [f"{name}_gap" for name in dict.fromkeys([main, *leading])][: len(leading)]
    figures = estimates.list_worst_figures(gaps[main], tile_metrics)
    minor = key.is_intersection or key.model is not None
    severity = leading[0] in clear, bool(clear), *worst.severity
    finding = Finding(headline, sentences, figures, minor=minor, severity=severity)
    return explanation.add_segments(view, key, finding, "model")


def _describe_equalized_odds(gaps: Rows) -> str:
    opening = "Equalized odds, which needs both of these rates to be equal across groups,"
    if any_clear(gaps):
        return f"{opening} does not hold."
    if any(gap.estimate is None for gap in gaps):
        return f"{opening} cannot be checked for every group."
    return f"{opening} is not ruled out."


def _describe_amplification(view: View, lead: ReportRow) -> list[str]:
    entry = lead.find_entry(view.details.get("amplification", []))
    if not entry or not (row := lead.find_estimate("amplification")):
        return []
    data_gap, model_gap = map(row.scale.format_amount, (entry["data_gap"], entry["model_gap"]))
    return [
        f"{_AMPLIFICATION_CLAIMS[entry['verdict']]} for {lead.group_name}: it is {data_gap} in the "
        f"true outcomes and {model_gap} in the model's output, a difference of "
        f"{row.format_estimate()}."
    ]


def build_gaps_section(view: View) -> Section:
    metrics = [f"{name}_gap" for name in _list_leading_metrics(view)]
    text = "Each gap is the group's value minus the reference group's."
    if "tpr_gap" in metrics and "fpr_gap" in metrics:
        text += " Equalized odds holds when the true and false positive rate gaps are both zero."
    tables = estimates.build_metric_tables(view.select_by_key(*metrics), "The model's gaps")
    return Section("model_gaps", "The model's gaps", f"{text} {MARKS}", tables)


def build_rates_section(view: View) -> Section:
    text = "Each group's own values, and the number of people that each is measured on."
    rows = view.select_by_key(*_list_leading_metrics(view))
    tables = estimates.build_metric_tables(rows, "The model")
    return Section("model_rates", "The model, group by group", text, tables)


def build_amplification_section(view: View) -> Section:
    text = (
        "The gap in the true outcomes, the gap in the model's output for the same people, and "
        "what the model adds (plotted). The model widens a gap if its own is clearly the larger."
    )
    tables = []
    for rows in view.select_by_key("amplification"):
        first, scale, lines = rows[0], rows[0].scale, []
        entries = first.key.filter_entries(view.details.get("amplification", []))
        for row in rows:
            gaps, verdict = ["", ""], ""
            if entry := row.find_entry(entries):
                gaps = [scale.format(entry["data_gap"]), scale.format(entry["model_gap"])]
                verdict = entry["verdict"]
            lines.append(build_line(row, row.group_name, verdict, before=gaps))
        title = f"The data's gap and the model's by {first.grouping_name}"
        columns = ["Data", "Model", "Added", first.interval_header, "Effect"]
        caption = scale.unit and f"In {scale.unit}."
        tables.append(Table(title, columns, lines, scale, first.key.priority, caption))
    return Section("amplification", "The model beside the data", text, tables)


def build_thresholds_section(view: View) -> Section:
    text = (
        f"A band is the {view.confidence} interval at each threshold alone, so a threshold that is "
        "picked from these curves needs checking on other people. The dashed upright is the "
        "threshold in use. Only the largest groups are drawn."
    )
    entries = [entry for entry in view.details.get("model_curves", []) if entry["points"][1:]]
    entries.sort(key=lambda entry: (entry["attribute"], entry.get("group") or []))
    charts = []
    for metric, curves in group_by(entries, lambda entry: entry["metric"]).items():
        panels = [_build_threshold_panel(view, curve) for curve in curves]
        charts.append(Chart(f"{view.get_label(metric)} by threshold", panels))
    return Section("model_thresholds", "The model at other thresholds", text, charts)


def _build_threshold_panel(view: View, entry: ModelCurve) -> Panel:
    row, band = view.get_subject(entry), estimates.build_threshold_band(entry["points"])
    series, model = [band], view.get_model(row.model)
    if model and (threshold := model["threshold"]) is not None:
        series.append(Series([threshold, threshold], [min(band.low), max(band.high)], "dashed"))
    title, y_label = f"Everyone{row.key.suffix}", "Accuracy"
    if row.group:
        series.append(Series([band.x[0], band.x[-1]], [0, 0], "dashed"))
        title, y_label = row.pair_name, "Gap, points"
    return Panel(title, series, "Threshold", y_label, blocks.TENTHS, row.scale)


def build_calibration_section(view: View) -> Section:
    text = (
        "People with like probabilities, and the share of them who have the positive outcome, with "
        f"its {view.confidence} interval. On the dashed line, probabilities can be taken at face "
        "value. A steeper curve means that they are too timid, and a flatter one too extreme."
    )
    by_key = group_by(view.details.get("calibration_curves", []), ResultKey.from_entry)
    charts = [
        Chart(f"Calibration by {key.name}", [_build_calibration_panel(view, e) for e in entries])
        for key, entries in by_key.items()
    ]
    return Section("calibration", "Calibration by group", text, charts)


def _build_calibration_panel(view: View, entry: CalibrationCurve) -> Panel:
    points = ((b["predicted"], b["observed"], b["low"], b["high"]) for b in entry["bins"])
    row, band = view.get_subject(entry), estimates.build_band(points)
    title, diagonal = row.group_name, [0, max(*band.x, *band.high)]
    if slope := row.find_estimate("calibration_slope"):
        title += f": slope {slope.amount} ({slope.scale.format_interval(slope.low, slope.high)})"
    series = [band, Series(band.x, band.y, "dots"), Series(diagonal, diagonal, "dashed")]
    scale = blocks.WHOLE_PERCENTAGE
    return Panel(title, series, "Predicted", "Observed", scale, scale)


def _get_first_model(view: View) -> str:
    """Return the name of the model that the others are compared with."""
    return next(iter(view.details["models"]))


def build_comparison_finding(view: View) -> Finding | None:
    """Return which models are on the frontier of accuracy and gap."""
    overall = [row for row in view.model_comparisons if row.metric in OVERALL_METRICS]
    if not (entries := view.details.get("trade_offs")):
        return _build_difference_finding(view, [*view.rows, *overall])
    entry = max(entries, key=lambda entry: (len(entry["attribute"]) == 1, _get_gap_range(entry)))
    key = ResultKey(tuple(entry["attribute"]), entry.get("outcome_class"))
    first, *others = points = entry["points"]
    sentences = []
    for point in sorted(others, key=lambda point: len(point["beaten_by"]))[:_MAX_COMPARED_MODELS]:
        model_key = key._replace(model=point["model"])
        rows = [row for row in overall if row.key == model_key._replace(attribute=())][:1]
        # A model can close the first one's gap and open another.
        groups = dict.fromkeys([tuple(first["group"]), tuple(point["group"])])
        rows += filter(None, (view.find_row(entry["metric"], model_key, g) for g in groups))
        sentences += [_describe_difference(view, row) for row in rows if row.is_estimated]
    sentences += [
        f"{point['model']} is beaten on both counts by {join_words(point['beaten_by'], 3)}."
        for point in points
        if point["beaten_by"]
    ][:_MAX_COMPARED_MODELS]
    undominated = [point["model"] for point in points if not point["beaten_by"]]
    claim = f"no model beats {join_words(undominated, 3)}"
    if len(undominated) == len(points):
        claim = "no model beats another"
    elif len(undominated) == 1:
        claim = f"{undominated[0]} does best"
    claim += (
        f" on both {view.get_noun(entry['accuracy_metric'])} and {view.get_noun(entry['metric'])}"
    )
    return Finding(f"By {key.name}, and going by the estimates, {claim}", sentences)


def _get_gap_range(entry: Frontier) -> float:
    gaps = [point["gap"] for point in entry["points"]]
    return max(gaps) - min(gaps)


def _build_difference_finding(view: View, rows: Rows) -> Finding | None:
    """Return each model's clearest difference in one metric, where there is no accuracy."""
    margins = {
        row: abs(difference.margin)
        for row in sorted(rows, key=lambda row: row.reference is None)
        if (difference := row.find_estimate(f"{row.metric}_difference"))
    }
    if not margins:
        return None
    lead, first_model = next(iter(margins)), _get_first_model(view)
    by_model = group_by((row for row in margins if row.metric == lead.metric), lambda r: r.model)
    clearest = [max(rows, key=lambda row: (margins[row], row.n)) for rows in by_model.values()]
    models = join_words([row.model or "" for row in clearest if margins[row]], 3)
    subject = f"With {models}, the" if models else "No model's"
    sentences = [_describe_difference(view, row) for row in clearest[:_MAX_COMPARED_MODELS]]
    return Finding(f"{subject} {lead.noun} clearly differs from that of {first_model}", sentences)


def _describe_difference(view: View, row: ReportRow) -> str:
    pair = replace(row, model=None).pair_name if row.reference != row.group else row.group_name
    text = f"With {row.model}, the {row.noun}{f' for {pair}' * bool(row.group)} is {row.amount}"
    if difference := row.find_estimate(f"{row.metric}_difference"):
        text += f", which differs from that of {_get_first_model(view)} by "
        text += difference.format_estimate() + estimates.describe_uncertainty(difference)
    return f"{text}."


def build_comparison_section(view: View) -> Section:
    text = (
        "Each model's own figure, and its difference from the first model's on the same people "
        f"(plotted). {MARKS}"
    )
    content: list[blocks.Block] = []
    if "models" in view.details:
        overall = group_by(view.model_comparisons, lambda row: row.metric)
        content += [
            _build_model_table(view, overall[n], "main") for n in OVERALL_METRICS if n in overall
        ]
        panels = [_build_frontier_panel(view, e) for e in view.details.get("trade_offs", [])]
        caption = (
            "A ring marks a model that another beats on both, going by the estimates. Each "
            "model stands for its group whose gap is surely largest."
        )
        content.append(Chart("Accuracy against gap", panels, caption))
        metrics = [f"{name}_gap" for name in _list_leading_metrics(view)]
        gaps = (row for row in view.rows if row.metric in metrics and row.feature is None)
        for (metric, attribute), rows in group_by(gaps, lambda r: (r.metric, r.attribute)).items():
            is_main = metric == metrics[0] and len(attribute) == 1
            content.append(_build_model_table(view, rows, "main" if is_main else "more"))
    return Section("models", "The models compared", text, content)


def _build_model_table(view: View, rows: Rows, priority: blocks.Priority) -> Table:
    """Return `rows` of one metric, each with its difference from the first model's."""
    metric, lines = rows[0].metric, []
    for pair_rows in group_by(rows, lambda row: (row.group, row.outcome_class)).values():
        subject = replace(pair_rows[0], model=None)
        heading = subject.pair_name if subject.group else subject.outcome_class or ""
        for row in pair_rows:
            value, name = build_line(row, "").cells[0], row.model or ""
            line = Line(name, [value, "", "(first)" * (name == _get_first_model(view)), ""])
            if difference := row.find_sibling(f"{metric}_difference"):
                p_value = format_p_value(difference.adjusted_p_value)
                line = build_line(difference, name, p_value, before=[value])
            lines.append(replace(line, heading=heading, metric=metric))
    difference = replace(rows[0], metric=f"{metric}_difference", model=None, outcome_class=None)
    by = f" by {difference.key.name}" * bool(difference.attribute)
    columns, scale = ["Value", "Difference", difference.interval_header, "p"], difference.scale
    caption = scale.unit and f"Differences are in {scale.unit}."
    return Table(f"{rows[0].label}{by}, model by model", columns, lines, scale, priority, caption)


def _build_frontier_panel(view: View, entry: Frontier) -> Panel:
    gap = view.get_subject(entry)
    accuracy = replace(gap, metric=entry["accuracy_metric"], reference=None)
    by_position = group_by(
        entry["points"], lambda p: (abs(p["gap"]), p["accuracy"], bool(p["beaten_by"]))
    )
    series = []
    for (x, y, is_dominated), points in by_position.items():
        tag = ", ".join(point["model"] for point in points)
        if len(tag) > _MAX_TAG_LENGTH:
            tag = f"{tag[:10]}…{tag[11 - _MAX_TAG_LENGTH :]}"
        series.append(Series([x], [y], "rings" if is_dominated else "dots", tag=tag))
    # A vertical rule at parity shows the remaining gap, and pads the axis for the tags.
    low, high = (extreme(y for _, y, _ in by_position) for extreme in (min, max))
    padding = (high - low) / 5 or abs(high) / 100
    series.append(
        Series([gap.definition.parity_value] * 2, [low - padding, high + padding], "dashed")
    )
    x_label, x_scale = gap.label, replace(gap.scale, signed=False, suffix="")
    if not gap.definition.is_ratio:
        x_label = f"Size of {lower_first(x_label)}" + ", points" * (x_scale.factor == 100)
    y_label = view.get_label(accuracy.metric.removeprefix("overall_"))
    return Panel(f"By {gap.key.name}", series, x_label, y_label, x_scale, accuracy.scale)
