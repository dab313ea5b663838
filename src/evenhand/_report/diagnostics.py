"""Checks on the estimates' assumptions: plain regression, overlap, learners and membership."""

from collections.abc import Sequence

from evenhand._phrasing import format_count
from evenhand._report import blocks
from evenhand._report.blocks import (
    TENTHS,
    WHOLE_PERCENTAGE,
    Bar,
    Line,
    Scale,
    Section,
    Series,
    Table,
)
from evenhand._report.estimates import build_line, find_worst, list_headers
from evenhand._report.view import ADJUSTED, RAW, REGRESSION, ReportRow, ResultKey, View, group_by
from evenhand._report.words import join_words, upper_first
from evenhand.details import Learner, Overlap, Regression

_MAX_PANELS, _MAX_NAMED_CAUSES = 6, 3
_CAUSE_TEMPLATES = {
    "curve": "the curve in {}",
    "interaction": "the interaction of {}",
    "code": "reading {} as a code",
}
_LEADING_METRICS = ("impact_ratio", RAW, ADJUSTED, "selection_rate_gap", "mean_score_gap")


def describe_regression(view: View, lead: ReportRow) -> list[str]:
    """Return the regression gap of the `lead` comparison, and the causes of any disagreement."""
    entries = lead.key.filter_entries(view.details.get("regression", []))
    lead_entry, sentences = lead.find_entry(entries), []
    if gap := lead.find_estimate(REGRESSION):
        text = f"A plain regression on the same features gives {gap.format_estimate()}"
        if gap.percent_row and gap.percent_row.value * gap.value < 0:
            text += ", the latter from a regression of the logarithm"
        if lead_entry and lead_entry["disagrees"]:
            text += f". {_describe_causes(lead_entry, gap)}"
        elif lead_entry and lead_entry["scale"] == "log" and _differs_from_adjusted(gap):
            text += (
                ". It agrees in per cent but not in amount: the features multiply the "
                "amount, and a regression of the amount itself can only add them"
            )
        sentences.append(f"{text}.")
    for entry in entries:
        gap = view.find_row(REGRESSION, lead.key, entry.get("group"))
        if entry["disagrees"] and entry is not lead_entry and gap:
            text = f"For {gap.pair_name} the regression gives {gap.format_estimate()}"
            sentences.append(f"{text}. {_describe_causes(entry, gap)}.")
    return sentences[:_MAX_NAMED_CAUSES]


def _differs_from_adjusted(gap: ReportRow) -> bool:
    """Return whether `gap` is more than a standard error from the like-for-like gap."""
    other = gap.find_estimate(ADJUSTED)
    return other is not None and abs(gap.value - other.value) > max(gap.se or 0, other.se or 0)


def _list_shifts(entry: Regression) -> list[tuple[str, float]]:
    """Return the cause, in words, and the size of each shift of the regression's gap."""
    return [
        (_CAUSE_TEMPLATES.get(shift["kind"], "{}").format(shift["term"]), shift["shift"])
        for shift in entry["differences"]
    ]


def _get_shift_scale(entry: Regression, gap: ReportRow) -> Scale:
    """A small change in a logarithm is a change in per cent."""
    return Scale(1, 100, unit="points", signed=True) if entry["scale"] == "log" else gap.scale


def _describe_causes(entry: Regression, gap: ReportRow) -> str:
    shifts = sorted(_list_shifts(entry), key=lambda pair: -abs(pair[1]))[:_MAX_NAMED_CAUSES]
    opening, scale = "It differs from the like-for-like gap", _get_shift_scale(entry, gap)
    if not shifts:
        return f"{opening}, and no single curve or interaction accounts for that"
    causes = [f"{cause} ({scale.format_amount(shift)})" for cause, shift in shifts]
    return f"{opening}, which also allows for {join_words(causes)}"


def build_regression_section(view: View) -> Section:
    text = (
        "A least-squares fit of the outcome on the group and the features, with an effect of its "
        "own for each level of each category. It takes every number's effect to be a straight "
        "line, and the same for everyone."
    )
    tables = []
    for entries in group_by(view.details.get("regression", []), ResultKey.from_entry).values():
        tables.append(_build_coefficient_table(view, entries))
        tables += [_build_shift_table(view, entry) for entry in entries if entry["disagrees"]]
    return Section("regression", "The plain regression", text, tables)


def _build_coefficient_table(view: View, entries: Sequence[Regression]) -> Table:
    """All `entries` come from one regression, which serves every group of an attribute."""
    entry, subject, lines = entries[0], view.get_subject(entries[0]), []
    gaps = view.select_rows(subject.key, REGRESSION)
    group_names = {" & ".join(gap.group or ()): gap.group_name for gap in gaps}
    for coefficient in entry["coefficients"]:
        term, estimate, se = coefficient["term"], coefficient["estimate"], coefficient["se"]
        scale = Scale(blocks.count_decimals(se or abs(estimate or 0), 3))
        lines.append(Line(group_names.get(term, term), [scale.format(estimate), scale.format(se)]))
    response = "the logarithm of " * (entry["scale"] == "log") + view.values["outcome"]["name"]
    all_pairs = f"each group against {subject.reference_name}{subject.key.suffix}"
    title = f"Regression of {response}: {all_pairs if entries[1:] else subject.pair_name}"
    absorbed = [f"{e['feature']} ({format_count(e['levels'], 'level')})" for e in entry["absorbed"]]
    captions = [f"Also held fixed: {join_words(absorbed)}."] if absorbed else []
    if entry["r_squared"] is not None:
        captions.append(f"R² is {entry['r_squared']:.3f}.")
    columns = ["Coefficient", "Standard error"]
    return Table(title, columns, lines, priority="report", caption=" ".join(captions))


def _build_shift_table(view: View, entry: Regression) -> Table:
    subject = view.get_subject(entry, metric=REGRESSION)
    scale = _get_shift_scale(entry, subject)
    lines = [
        Line(upper_first(cause), [scale.format_amount(shift)], bars=[Bar(0, shift)])
        for cause, shift in _list_shifts(entry)
    ]
    title = f"What separates the regression from the like-for-like gap: {subject.pair_name}"
    return Table(title, ["Shift"], lines, scale, "report")


def describe_overlap(view: View, gap: ReportRow) -> str:
    """Return a sentence, with a leading space, on how many people a like-for-like `gap` covers."""
    entry = gap.find_entry(view.details.get("overlap", []))
    if entry is None or "people" not in entry:
        return ""
    # A cluster may be one person, with a row for each year.
    counts_records = view.run["cluster"] and not view.run["person"]
    noun, pronoun = ("records", "that") if counts_records else ("people", "who")
    if entry["people"] == entry["total"]:
        return f" This speaks for all {entry['total']:,} {noun}."
    return (
        f" This speaks for the {entry['people']:,} of {entry['total']:,} {noun} {pronoun} have a "
        "counterpart in the other group."
    )


def build_overlap_section(view: View) -> Section:
    text = (
        "A like-for-like gap rests on people whose features occur in both groups. Each chart "
        "spreads two groups out by how strongly their features point to the first of them. Where "
        "only one outline rises, there is nobody to compare."
    )
    entries = [entry for entry in view.details.get("overlap", []) if entry["share"] is not None]
    lines, caption, scale = [], "", WHOLE_PERCENTAGE
    if len(entries) > _MAX_PANELS:
        for entry in entries:
            row, share = view.get_subject(entry), entry["share"]
            heading = f"By {row.grouping_name}"
            lines.append(Line(row.group_name, [scale.format(share)], heading, bars=[Bar(0, share)]))
        entries = sorted(entries, key=lambda entry: entry["share"])[:_MAX_PANELS]
        caption = f"The {_MAX_PANELS} comparisons with the least overlap are drawn."
    title = "People with counterparts in the other group"
    table = Table(title, ["Share"], lines, scale, "report", guides=(0, 1))
    panels = [_build_overlap_panel(view.get_subject(entry), entry) for entry in entries]
    chart = blocks.Chart("Overlap between the groups", panels, caption)
    return Section("overlap", "Who can be compared", text, [table, chart])


def _build_overlap_panel(subject: ReportRow, entry: Overlap) -> blocks.Panel:
    """Return the two groups' propensity histograms as step lines."""

    def trace_steps(counts: Sequence[float]) -> list[float]:
        return [0, *(count / (sum(counts) or 1) for count in counts for _ in range(2)), 0]

    histogram = entry["histogram"]
    x = [edge for edge in histogram["edges"] for _ in range(2)]
    series = [
        Series(x, trace_steps(histogram["group"]), "solid", subject.group_name),
        Series(x, trace_steps(histogram["reference"]), "dashed", subject.reference_name),
    ]
    title = f"{subject.pair_name}: {WHOLE_PERCENTAGE.format(entry['share'])} overlap"
    labels = "Resemblance to the first group", "Share of the group"
    return blocks.Panel(title, series, *labels, TENTHS, WHOLE_PERCENTAGE)


def build_learners_section(view: View) -> Section:
    text = (
        "Parity, opportunity and conditional information rest on learners: models that predict the "
        "outcome and the group from the features. Each is judged on rows it was not fitted to."
    )
    entries = view.details.get("learners", [])
    panels = [_build_calibration_panel(entry) for entry in entries if entry["calibration"]]
    caption = "Dots near the dashed line mean that predictions can be taken at face value."
    if len(panels) > _MAX_PANELS:
        caption += f" The first {_MAX_PANELS} of {len(panels)} learners are drawn."
    table, chart = (
        _build_loss_table(entries),
        blocks.Chart("Calibration", panels[:_MAX_PANELS], caption),
    )
    return Section("learners", "How well the learners fit", text, [table, chart])


def _build_loss_table(entries: Sequence[Learner]) -> Table:
    members = list(dict.fromkeys(name for entry in entries for name in entry["members"]))
    lines = []
    for entry in entries:
        scale = Scale(blocks.count_decimals(entry["baseline_loss"] or 1, 3))
        losses = entry["baseline_loss"], entry["loss"]
        cells = ["" if loss is None else scale.format(loss) for loss in losses]
        cells += [f"{entry['members'][m]:.0%}" if m in entry["members"] else "" for m in members]
        lines.append(Line(f"{entry['target']} ({entry['loss_name']})", cells))
    caption = (
        "A lower loss is better. The baseline is the loss of a guess that ignores the features. "
        "The percentages are the weights of the models that the learner combines."
    )
    title = "What each learner predicts, its loss and its members"
    columns = ["Baseline", "Loss", *map(upper_first, members)]
    return Table(title, columns, lines, priority="report", caption=caption)


def _build_calibration_panel(entry: Learner) -> blocks.Panel:
    x = [point["predicted"] for point in entry["calibration"]]
    y = [point["observed"] for point in entry["calibration"]]
    diagonal = [min(*x, *y), max(*x, *y)]
    series = [Series(diagonal, diagonal, "dashed"), Series(x, y, "dots")]
    title = f"Predicting {entry['target']}"
    return blocks.Panel(title, series, "Predicted", "Observed", TENTHS, TENTHS)


def _index_weighted_estimates(view: View) -> dict[ReportRow, float]:
    """Return the probability-weighted estimate of each leading comparison, or else of all."""
    weighted = {}
    for entry in view.details["membership"]["weighted"]:
        subject = view.get_subject(entry)
        row = view.find_row(subject.metric, subject.key, subject.group)
        if row and row.reference and row.reference == subject.reference:
            weighted[row] = entry["estimate"] or 0.0
    return {row: weighted[row] for row in weighted if row.metric in _LEADING_METRICS} or weighted


def build_membership_finding(view: View) -> blocks.Finding | None:
    """Return the assumptions of an analysis whose groups come from probabilities."""
    if (membership := view.details.get("membership")) is None:
        return None
    groups = membership["groups"]
    known, total = sum(g["known"] for g in groups), sum(g["people"] for g in groups)
    calibrated = "" if all(group["measured"] for group in groups) else " are calibrated, and"
    recorded = " or whether the group is recorded" * bool(known)
    sentences = [
        f"The figures assume that the probabilities{calibrated} say nothing more about the "
        f"outcome{',' if known else ' or'} the other columns{recorded} once the true group is "
        "known. The intervals allow for the uncertain groups, but not for a failure of that "
        "assumption."
    ]
    weighted = _index_weighted_estimates(view)
    if rows := [row for row in weighted if row.is_estimated]:
        worst = find_worst(row for row in rows if row.metric == rows[0].metric)
        sentences.append(
            "Weighting by the probabilities gives the other end: "
            f"{worst.scale.format_amount(weighted[worst])} in place of {worst.amount} for the "
            f"{worst.noun} of {worst.pair_name}. If neighbourhood matters as well as the group, "
            "and in the same direction, the truth lies between the two."
        )
    if mismatched := [group["group"][0] for group in groups if group["agrees"] is False]:
        sentences.append(
            f"The probabilities do not match the people known to be {join_words(mismatched)}: "
            "they are not calibrated, or those people are not typical."
        )
    elif any(group["agrees"] for group in groups):
        sentences.append("The probabilities agree with the groups that are known.")
    subject = f"about {max(total - known, 1):,} of {total:,} people" if known else "everyone"
    name = join_words(membership["attribute"])
    return blocks.Finding(f"For {subject}, {name} is estimated from probabilities", sentences)


def build_membership_section(view: View) -> Section:
    text = (
        "Weighting people by their probabilities mixes the groups, and so shrinks a gap that is "
        "due to the group itself. The estimates undo that mixing. The weighted figure is right "
        "only if the group says nothing more about the outcome once the probabilities are known."
    )
    tables = _build_membership_tables(view) if "membership" in view.details else []
    return Section("membership", "Groups from probabilities", text, tables)


def _build_membership_tables(view: View) -> list[Table]:
    tables, weighted = [], _index_weighted_estimates(view)
    for scale, rows in group_by(weighted, lambda row: row.scale).items():
        lines = []
        for row in rows:
            heading = row.label + (f" ({row.model})" if row.model else "")
            lines += [build_line(row, row.pair_name, scale.format(weighted[row]), heading=heading)]
        columns = list_headers(rows[0], "Weighted")
        tables.append(Table("Beside weighting by the probabilities", columns, lines))
    groups, lines = view.details["membership"]["groups"], []
    if all(group["observed"] is None for group in groups):
        return tables
    for group in groups:
        means = ("n/a" if m is None else f"{m:.2f}" for m in (group["observed"], group["expected"]))
        note = "They differ by more than chance." if group["agrees"] is False else None
        cells = [f"{group['people']:,}", f"{group['known']:,}", *means]
        lines.append(Line(group["group"][0], cells, note=note))
    title = "The probabilities against the known groups"
    columns = ["People", "Known", "Observed", "Expected"]
    text = "The known members' mean probability of their own group, and what calibration implies."
    return [*tables, Table(title, columns, lines, caption=text)]
