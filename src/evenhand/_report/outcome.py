"""The audit of an outcome: the raw, explained and like-for-like gaps."""

from evenhand._report import diagnostics, estimates, explanation
from evenhand._report.blocks import (
    TENTHS,
    WHOLE_PERCENTAGE,
    Bar,
    Chart,
    Finding,
    Line,
    Panel,
    Scale,
    Section,
    Series,
    Table,
)
from evenhand._report.estimates import MARKS, Rows, any_clear
from evenhand._report.view import (
    ADJUSTED,
    EXPLAINED,
    MAIN_GAPS,
    RAW,
    REGRESSION,
    ReportRow,
    ResultKey,
    View,
)
from evenhand._report.words import describe_p_value, join_words


def build_finding(view: View, key: ResultKey) -> Finding | None:
    adjusted_gaps = view.select_rows(key, ADJUSTED)
    if not (gaps := view.select_rows(key, RAW) or adjusted_gaps):
        return None
    # A clear like-for-like gap says more than a raw one about who is harmed.
    lead_gaps = adjusted_gaps if any_clear(adjusted_gaps) else gaps
    lead = estimates.find_worst(lead_gaps)
    raw, explained, adjusted = map(lead.find_sibling, MAIN_GAPS)
    rate = view.format_rate("outcome", key.outcome_class)
    sentences = []
    if raw and len(gaps) > 1 and (any_clear(gaps) or not lead.margin):
        sentences.append(estimates.describe_overview(gaps, rate))
    elif len(gaps) > 1:
        sentences.append(f"The clearest case is {lead.pair_name}.")
    if raw:
        sentences.append(estimates.describe_gap(raw, f"The {rate}", "rate"))
    if explained and explained.is_estimated:
        sentences.append(_describe_explained_gap(explained, raw, adjusted))
    sentences += explanation.describe_top_features(view, lead, of_model=False)
    if adjusted and (lead.is_estimated or not raw):
        sentences.append(_describe_adjusted_gap(view, adjusted, raw))
    if not any_clear(adjusted_gaps) or not lead.margin:
        sentences += _describe_dependence(view, key)
    elif len(adjusted_gaps) > 1:
        tally = estimates.describe_tally(adjusted_gaps)
        sentences.append(f"Across the groups, like for like, it is {tally}.")
    sentences += diagnostics.describe_regression(view, lead)
    rows = filter(None, [raw, explained, adjusted])
    if truths := [f"{r.noun} {r.scale.format(v)}" for r in rows if (v := r.true_value) is not None]:
        sentences.append(
            f"This table was generated, so the true values are known: {join_words(truths)}."
        )
    sentences += explanation.describe_robustness(view, key)
    headline = (
        _summarize_gaps(gaps, adjusted_gaps, rate) if gaps[1:] else _summarize_gap(lead, rate)
    )
    if lead.margin:
        scope = " overall" * (lead is raw and adjusted is not None)
        if len(gaps) == 1 and raw and raw.margin * lead.margin < 0:
            scope = " like for like"
        headline += estimates.describe_worse_off(lead_gaps, scope)
    figures = estimates.list_worst_figures(lead_gaps, MAIN_GAPS)
    minor = key.is_intersection or "prediction" in view.values
    severity = bool(lead.margin), bool(adjusted and adjusted.margin), *lead.severity
    finding = Finding(headline, sentences, figures, minor=minor, severity=severity)
    return explanation.add_segments(view, key, finding, "data")


def _summarize_gap(lead: ReportRow, rate: str) -> str:
    """Return the headline for two groups. `rate` names the mean of the outcome."""
    raw, adjusted = lead.find_sibling(RAW), lead.find_sibling(ADJUSTED)
    between = f"in the {rate} between {lead.group_name} and {lead.reference_name}"
    pair = f"for {lead.group_name} than for {lead.reference_name}"
    if lead.estimate is None:
        return f"The gap {between} cannot be given"
    if raw and raw.margin:
        return f"The {rate} is {raw.direction} {pair}{_describe_adjustment(raw, adjusted)}"
    if adjusted and adjusted.margin:
        opening = "No clear gap overall, but like" if raw else "Like"
        return f"{opening} for like the {rate} is {adjusted.direction} {pair}"
    is_borderline = any(row.is_borderline for row in (raw, adjusted) if row)
    return f"No clear {lead.noun} {between}{' (borderline)' * is_borderline}"


def _describe_adjustment(raw: ReportRow, adjusted: ReportRow | None) -> str:
    if adjusted is None:
        return ""
    if adjusted.estimate is None:
        return "; they cannot be compared like for like"
    if not adjusted.margin:
        return (
            f", with {'a borderline' if adjusted.is_borderline else 'no clear'} gap like for like"
        )
    if adjusted.direction == raw.direction:
        return ", and a gap remains like for like"
    return f", but {adjusted.direction} like for like"


def _summarize_gaps(gaps: Rows, adjusted_gaps: Rows, rate: str) -> str:
    """Return the headline for more than two groups."""
    has_adjusted = any(row.is_estimated for row in adjusted_gaps)
    if not has_adjusted and not any(row.is_estimated for row in gaps):
        return f"By {gaps[0].key.name}, no gap can be given"
    if any_clear(adjusted_gaps):
        return f"Like for like, the {rate} is {estimates.describe_contrast(adjusted_gaps)}"
    if any_clear(gaps):
        ending = ", with no clear gap like for like" * has_adjusted
        return f"The {rate} is {estimates.describe_contrast(gaps)}{ending}"
    scope = ", overall or like for like" if gaps[0].metric == RAW else " like for like"
    return f"By {gaps[0].key.name}, the {rate} shows no clear gap{scope * has_adjusted}"


def _describe_explained_gap(
    gap: ReportRow, raw: ReportRow | None, adjusted: ReportRow | None
) -> str:
    opening, estimate = "The groups' differences in the features", gap.format_estimate()
    if not gap.margin:
        return f"{opening} explain no clear part of the gap: {estimate}."
    # A proportion of a raw gap that may be zero is unbounded.
    if raw is None or not raw.estimate or not raw.margin:
        return f"{opening} account for a gap of {estimate}."
    if (proportion := gap.value / raw.estimate) < 0:
        return f"{opening} account for a gap of {estimate}, which runs against the raw gap."
    extent = f"about {WHOLE_PERCENTAGE.format(proportion)} of" if proportion < 0.995 else "all of"
    if proportion > 1 and adjusted and adjusted.margin:
        extent = "more than"
    # The gaps in per cent have other denominators, so their proportion differs.
    basis = " in amount" * (proportion < 0.995 and bool(raw.find_sibling(f"{RAW}_percent")))
    return f"{opening} explain {estimate}: {extent} the raw gap{basis}."


def _describe_adjusted_gap(view: View, gap: ReportRow, raw: ReportRow | None) -> str:
    if gap.estimate is None:
        advice = " Exclude any features that only record the group, alone or together."
        advice *= "no like people" in gap.reason
        return f"The like-for-like gap cannot be estimated: {gap.reason}.{advice}"
    claim = "the gap is"
    if raw and raw.margin * gap.margin < 0:
        claim = "the gap reverses, to"
    elif gap.margin:
        claim = f"it is {gap.direction} for {gap.group_name}:"
    return (
        f"Like for like, among people with the same features, {claim} {gap.format_estimate()}"
        f"{estimates.describe_uncertainty(gap)}.{diagnostics.describe_overlap(view, gap)}"
    )


def _describe_dependence(view: View, key: ResultKey) -> list[str]:
    """Return a sentence if the conditional mutual information is significant."""
    row = view.find_row("cmi", key, None)
    if row is None or not view.is_significant(row.adjusted_p_value):
        return []
    return [
        f"Even with the features known, the outcome is still linked to {row.group_name} "
        f"({describe_p_value(row.adjusted_p_value or 0)}): gaps of opposite sign can cancel "
        "in an average."
    ]


def build_gaps_section(view: View) -> Section:
    title = "The gaps in the true outcome" if "prediction" in view.values else "The gaps"
    decomposition = (
        " It is the sum of the gap that the features explain and the like-for-like gap, which "
        "compares people whose features are the same."
    )
    text = (
        "Each gap is the group's value minus the reference group's. The raw gap adjusts for "
        f"nothing.{decomposition * (EXPLAINED in view.metrics)} {MARKS}"
    )
    metrics = [name + suffix for suffix in ("", "_percent") for name in (*MAIN_GAPS, REGRESSION)]
    return Section("gaps", title, text, _build_tables(view, metrics, "Gaps"))


def build_rates_section(view: View) -> Section:
    title = "Averages by group" if view.is_continuous else "Rates by group"
    text = "Each group's own outcome, and the number of people behind it."
    return Section("rates", title, text, _build_tables(view, ["rate"], "Rate"))


def _build_tables(view: View, metrics: list[str], title: str) -> list[Table]:
    """In the audit of a model, the tables of the outcome have lower priority."""
    rows, has_model = view.select_by_key(*metrics), "prediction" in view.values
    return estimates.build_metric_tables(rows, title, "more" if has_model else None)


def build_split_section(view: View) -> Section:
    """Return the decomposition of the raw gap: by `explained_gap`, or else by `prob_parity`."""
    metrics, headers = (EXPLAINED, ADJUSTED), ("Explained", "Like for like")
    if EXPLAINED not in view.metrics and "prob_parity" in view.metrics:
        metrics, headers = ("prob_parity", "unexplained_gap"), ("Group-blind", "Rest")
    first, second = map(view.get_noun, metrics)
    caption = (
        f"Dark bar: the {first}. Light bar: the {second}. Dot: the raw gap, hollow if it could "
        "be chance."
    )
    tables = []
    for gaps in view.select_by_key(RAW):
        if view.select_rows(gaps[0].key, metrics[0]):
            lines = [_build_split_line(gap, gap.find_sibling(metrics[0]) or gap) for gap in gaps]
            title = f"Parts of the raw gap by {gaps[0].grouping_name}"
            tables += [Table(title, [*headers, "Raw gap"], lines, gaps[0].scale, "report", caption)]
    text = f"The raw gap is the sum of two parts: the {first} and the {second}."
    return Section("split", "How the raw gap divides", text, tables)


def _build_split_line(raw: ReportRow, part: ReportRow) -> Line:
    if raw.estimate is None or part.estimate is None:
        return Line(raw.group_name, ["n/a", "", ""], note=raw.note or part.note)
    first, second = part.estimate, raw.estimate - part.estimate
    start = first if first * second > 0 else 0.0
    cells = [raw.scale.format(value) for value in (first, second, raw.estimate)]
    bars = [Bar(0, first), Bar(start, start + second, solid=False)]
    return Line(raw.group_name, cells, estimate=raw.estimate, hollow=not raw.margin, bars=bars)


def build_thresholds_section(view: View) -> Section:
    text = (
        "Suppose that a rule sees the features but not the group, and selects everyone whose "
        "chance of the outcome reaches a threshold. This is the gap in who is selected."
    )
    panels, scale = [], Scale(1, factor=100, signed=True)
    for entry in view.details.get("threshold_curves", []):
        if entry["points"]:
            band = estimates.build_threshold_band(entry["points"])
            title, series = (
                view.get_subject(entry).pair_name,
                [band, Series([0, 1], [0, 0], "dashed")],
            )
            panels.append(Panel(title, series, "Threshold", "Parity gap, points", TENTHS, scale))
    caption = f"A band is the {view.confidence} interval at each threshold alone."
    if len(panels) < sum(map(len, view.select_by_key("parity"))):
        caption += " Only the largest groups are drawn."
    chart = Chart("Parity gap by threshold", panels, caption)
    return Section("thresholds", "Parity across thresholds", text, [chart])
