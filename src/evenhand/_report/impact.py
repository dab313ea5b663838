"""Impact ratios, judged by the four-fifths rule and by significance: overall, pooled, by stage."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from evenhand._phrasing import format_count
from evenhand._report import estimates, words
from evenhand._report.blocks import (
    PERCENTAGE,
    TENTHS,
    Bar,
    Finding,
    KeyFigure,
    Line,
    Priority,
    Scale,
    Section,
    Table,
)
from evenhand._report.estimates import Rows, build_line, join_groups, list_key_figures
from evenhand._report.view import FOUR_FIFTHS, ReportRow, ResultKey, View
from evenhand._report.words import describe_p_value, format_p_value
from evenhand.details import Category, CategoryTable, Funnel, FunnelStage, Pooling

_RATIO, _POOLED = "impact_ratio", "pooled_impact_ratio"
_RATIO_GUIDES = (FOUR_FIFTHS, 1.0)
# A ratio within this distance of four-fifths is borderline.
_BORDERLINE_DISTANCE = 0.02
# Two ratios within this distance agree, even if they fall on two sides of a limit.
_AGREEMENT_DISTANCE = 0.05
# The texts that 6 RCNY §§ 5-301 and 5-303 require, by their keys in `about`.
_REQUIRED_TEXTS = {
    "date": "The date of the audit",
    "source": "The source of the data",
    "explanation": "An explanation of the data",
    "distribution_date": "The tool's distribution date",
    "auditor": "The independent auditor",
}


class _TestedRatio(NamedTuple):
    """An impact ratio, with the counts of its `category` and of its `reference`."""

    row: ReportRow
    category: Category
    reference: Category

    @property
    def is_below(self) -> bool:
        return bool(self.category["below_four_fifths"])

    @property
    def is_higher(self) -> bool:
        return self.row.value > 1

    @property
    def is_jointly_significant(self) -> bool:
        """Whether the ratio is significant after the adjustment for multiple comparisons."""
        return self.row.view.is_significant(self.row.adjusted_p_value)

    @property
    def severity(self) -> tuple[float, ...]:
        """A low ratio in a handful of people must not lead, so the upper bound breaks ties."""
        failure_count = self.is_jointly_significant + self.row.is_significant + self.is_below
        upper_bound = self.row.bounds[1] or 1
        return failure_count * (0.5 if self.is_higher else 1), -upper_bound, -self.row.value

    @property
    def benchmark(self) -> str:
        row = self.row
        return (
            f"the rate for {row.reference_name}" if row.has_chosen_reference else "the highest rate"
        )

    @property
    def verdict(self) -> str:
        """The outcome of both tests, to follow "the rate is"."""
        row = self.row
        size = f"{_negate(self.is_below)}below four-fifths of {self.benchmark}"
        size = f"above {self.benchmark}" if self.is_higher else size
        size += " (borderline)" * (abs(row.value - FOUR_FIFTHS) < _BORDERLINE_DISTANCE)
        test = f"{_negate(row.is_significant)}significant"
        if row.p_value is None:
            test = "untested"
        elif row.view.is_borderline(row.p_value):
            test += " (borderline)"
        elif row.is_significant and not self.is_jointly_significant:
            test += " on its own"
        conjunction = "and" if (self.is_below or self.is_higher) == row.is_significant else "but"
        return f"{size}, {conjunction} the difference is {test}"


def _negate(holds: bool) -> str:
    """Return the prefix of a predicate: "not " unless it `holds`."""
    return "" if holds else "not "


def _index_categories(table: CategoryTable) -> dict[tuple[str, ...] | None, Category]:
    return {tuple(category["group"]): category for category in table["categories"]}


def build_ratio_finding(view: View, key: ResultKey) -> Finding | None:
    if not (tables := key.filter_entries(view.details["impact"]["tables"])):
        return None
    categories, rows = _index_categories(tables[0]), view.select_rows(key, _RATIO)
    exclusions = _describe_exclusions(tables[0], rows)
    ratios = [
        _TestedRatio(row, categories[row.group], categories[row.reference])
        for row in rows
        if row.is_estimated and row.group != row.reference
    ]
    if not ratios:
        reasons = [f"The reason: {row.reason}." for row in rows if row.estimate is None][:1]
        return Finding(f"By {key.name}, no ratio can be given", [*reasons, *exclusions])
    worst, *others = sorted(ratios, key=lambda ratio: ratio.severity, reverse=True)
    row, metric = worst.row, view.details["impact"]["rate_metric"]
    sentences = [
        f"The {view.get_noun(metric)} is {_describe_rate(worst.category, row.group_name)}. "
        f"The {'reference' if row.has_chosen_reference else 'highest'} is "
        f"{_describe_rate(worst.reference, row.reference_name)}.",
        _describe_four_fifths_test(worst),
        _describe_significance_test(view, worst),
        *([] if "strata" in view.details else _describe_shortfall(view, row)),
    ]
    if gap := row.find_estimate("standardised_difference"):
        opening = "In standard deviations of the score, the means differ by"
        sentences.append(f"{opening} {gap.format_estimate()}.")
    figures = list_key_figures([row, *row.find_levels(metric)])
    if view.counts_spared:
        harm_sentence, figures[1:] = _describe_harm(view, worst)
        sentences.insert(0, harm_sentence)
    headline = _summarize_ratios(view, worst, others)
    if _list_disagreements(view, key):
        headline = f"Without regard to {view.strata_name}, {words.lower_first(headline)}"
    sentences += _describe_other_ratios(others) + exclusions
    return Finding(headline, sentences, figures, severity=worst.severity)


def _summarize_ratios(view: View, worst: _TestedRatio, others: Sequence[_TestedRatio]) -> str:
    row, name, verdict = worst.row, worst.row.group_name, worst.verdict
    if reason := view.run.get("invalid_reason"):
        return f"By {row.key.name}, {reason}"
    if not worst.is_below and not row.is_significant:
        if "borderline" in verdict:
            return f"By {row.key.name}, the rate for {name} is {verdict}"
        claim = f"no group is below four-fifths of {worst.benchmark}"
        return f"By {row.key.name}, {claim}, and no difference is significant"
    text = f"The rate for {name} is {verdict}"
    if view.counts_spared and not worst.is_higher:
        rates = f"{_format_harm_rate(worst.category)} against {_format_harm_rate(worst.reference)}"
        text = f"Harm falls most on {name}, at {rates}. Their rate of being spared is {verdict}"
    elif worst.is_jointly_significant:
        text += f": {row.reference_name if worst.is_higher else name} is worse off"
    if count := sum(ratio.is_below or ratio.row.is_significant for ratio in others):
        text += f"; {format_count(count, 'more group fails', 'more groups fail')} a test"
    return text


def _describe_rate(category: Category, name: str) -> str:
    rate = PERCENTAGE.format(category["rate"] or 0)
    return f"{rate} for {name} ({category['selected']:,} of {category['n']:,})"


def _format_harm_rate(category: Category) -> str:
    return PERCENTAGE.format(1 - (category["rate"] or 0))


def _describe_harm(view: View, ratio: _TestedRatio) -> tuple[str, list[KeyFigure]]:
    """Return a sentence and tiles with the rates of harm, since `ratio` is of those spared."""
    if "score" in view.values:
        cut_off = "median" if view.options.get("threshold") is None else "threshold"
        noun = f"share at or {'below' if view.is_reversed else 'above'} the {cut_off}"
    else:
        noun = view.format_rate([*view.values][-1])
    names = ratio.row.group_name, ratio.row.reference_name
    figures, rates = [], []
    for name, category in zip(names, (ratio.category, ratio.reference), strict=True):
        counts = f"{category['n'] - category['selected']:,} of {category['n']:,} people"
        figures += [KeyFigure(words.upper_first(noun), name, _format_harm_rate(category), counts)]
        rates.append(1 - (category["rate"] or 0))
    text = " and ".join(f"{figure.value} for {figure.subject}" for figure in figures)
    text += f": {rates[0] / rates[1]:.2f} times as high" if rates[1] > 1e-12 else ""
    return f"The {noun} is {text}. The ratios compare those who were spared.", figures


def _describe_four_fifths_test(ratio: _TestedRatio) -> str:
    (low, high), estimate = ratio.row.bounds, ratio.row.format_estimate()
    text = f"Four-fifths test: an impact ratio of {estimate} is {_negate(ratio.is_below)}below 0.8."
    fails_both_tests = ratio.is_below and ratio.is_jointly_significant
    if (low or 0) < FOUR_FIFTHS <= (high or 1) and not fails_both_tests:
        text += " The rule goes by the counts; in the long run the ratio could lie on either side."
    return text


def _describe_significance_test(view: View, ratio: _TestedRatio) -> str:
    row = ratio.row
    if row.p_value is None:
        return "Significance test: there are too few rows or clusters to make one."
    shortfall = row.find_sibling("shortfall") or row
    benchmark = f" from {shortfall.reference_name}" * (shortfall.reference != row.reference)
    text = (
        f"Significance test: the difference{benchmark} is {_negate(row.is_significant)}significant "
        f"at the {view.alpha * 100:.10g}% level ({describe_p_value(row.p_value)})"
    )
    if row.is_significant and (adjusted := row.adjusted_p_value or 0) >= view.alpha:
        text += f", but not with allowance for every comparison ({describe_p_value(adjusted)})"
    return f"{text}."


def _describe_shortfall(view: View, row: ReportRow) -> list[str]:
    """Return the standard deviations and the shortfall of the group of `row`, if both are known."""
    deviations, shortfall = map(row.find_estimate, ("standard_deviations", "shortfall"))
    if not deviations or not shortfall:
        return []
    side, noun = ("below", "shortfall") if shortfall.value >= 0 else ("above", "surplus")
    return [
        f"The number {'spared' if view.counts_spared else 'selected'} for {row.group_name} is "
        f"{abs(deviations.value):.2f} standard deviations {side} what chance would give: a {noun} "
        f"of {TENTHS.format(abs(shortfall.value))} people."
    ]


def _describe_other_ratios(ratios: Sequence[_TestedRatio]) -> list[str]:
    cases = {
        (True, True): "Also below four-fifths, and significant",
        (False, True): "Not below four-fifths, but significant",
        (True, False): "Below four-fifths, but not significant",
    }
    return [
        f"{text}: {join_groups(names)}."
        for case, text in cases.items()
        if (
            names := [
                r.row.group_name for r in ratios if (r.is_below, r.row.is_significant) == case
            ]
        )
    ]


def _describe_exclusions(table: CategoryTable, ratios: Rows) -> list[str]:
    small_count = sum(category["excluded"] for category in table["categories"])
    missing_count = sum(row.estimate is None for row in ratios) - small_count
    counts = {
        f"{format_count(table['unknown'], 'person', 'people')} of unknown category": table[
            "unknown"
        ],
        f"{format_count(small_count, 'category', 'categories')} under 2% of the table": small_count,
        f"{format_count(missing_count, 'category', 'categories')} with no ratio": missing_count,
    }
    parts = [text for text, count in counts.items() if count > 0]
    return [f"Not in these ratios: {words.join_words(parts)}."] if parts else []


def build_ratios_section(view: View) -> Section:
    text = (
        "Each category's rate, and that rate divided by the highest or a chosen reference's. The "
        "dashed rule is at four-fifths, and a dot is hollow if its interval includes that. The "
        "last column applies the four-fifths rule to the counts themselves. These are figures, not "
        "legal conclusions."
    )
    tables = [_build_ratio_table(view, table) for table in view.details["impact"]["tables"]]
    return Section("impact", "Impact ratios", text, tables)


def _build_ratio_line(row: ReportRow, counts: Category | FunnelStage, *after: str) -> Line:
    """Return the counts, rate, ratio and p-value. A dot is hollow if 0.8 is in the interval."""
    p_value = format_p_value(None if row.group == row.reference else row.p_value)
    before = [f"{counts['n']:,}", f"{counts['selected']:,}", PERCENTAGE.format(counts["rate"])]
    line = build_line(row, row.group_name, p_value, *after, before=before)
    return replace(line, hollow=line.low is not None and line.low < FOUR_FIFTHS <= (line.high or 1))


def _build_ratio_table(view: View, table: CategoryTable) -> Table:
    key, metric = ResultKey.from_entry(table), view.details["impact"]["rate_metric"]
    rows, categories, lines = view.select_rows(key, _RATIO), _index_categories(table), []
    for row in rows:
        category = categories[row.group]
        flag = {True: "yes", False: "no", None: ""}[category["below_four_fifths"]]
        line = _build_ratio_line(row, category, flag)
        note = row.reason if category["excluded"] else None if flag == "yes" else line.note
        lines.append(replace(line, note=note))
    columns = ["Records" if view.run["person"] else "People"]
    columns += [
        "Spared" if view.counts_spared else "Selected" if metric == "selection_rate" else "Above"
    ]
    columns += ["Rate", "Ratio", rows[0].interval_header, "p", "<0.8"]
    caption = f"Category unknown: {format_count(table['unknown'], 'person', 'people')}."
    if key == view.keys[0]:
        caption += (
            " Each p-value tests one category against the one that its ratio is to, with no "
            "allowance for the other comparisons."
        )
    title = f"{view.get_label(metric)} and impact ratio by {key.name}"
    return Table(title, columns, lines, rows[0].scale, "main", caption, _RATIO_GUIDES)


def build_shortfall_section(view: View) -> Section:
    text = (
        "How far each group's selections lie from those that it would have at the rate of itself "
        "and its reference together, within any strata. Two or three standard deviations are "
        "often taken as unlikely to be chance."
    )
    noun, tables = "Pooled shortfall" if "strata" in view.details else "Shortfall", []
    for key in view.keys:
        if rows := view.select_rows(key, "shortfall"):
            title = f"{noun} in people by {rows[0].grouping_name}"
            columns = ["Deviations", "p", "Shortfall", rows[0].interval_header]
            lines = [_build_shortfall_line(row) for row in rows]
            tables.append(Table(title, columns, lines, TENTHS, key.priority))
        differences = view.select_rows(key, "standardised_difference")
        tables += estimates.build_metric_tables([differences], "Scores")
    return Section("shortfall", "Standard deviations and shortfall", text, tables)


def _build_shortfall_line(row: ReportRow) -> Line:
    test, line = row.find_sibling("standard_deviations") or row, build_line(row, row.group_name)
    cells = [Scale(2, signed=True).format(test.estimate, coarse=True), format_p_value(test.p_value)]
    cells += [TENTHS.format(row.estimate, coarse=True), TENTHS.format_interval(*row.bounds)]
    return replace(line, cells=cells, note=line.note or test.note)


def _find_pooling(view: View, row: ReportRow) -> Pooling | None:
    return row.find_entry(view.details["impact"].get("pooling", []))


def _is_heterogeneous(view: View, row: ReportRow) -> bool:
    """Return whether the strata of a pooled `row` differ, after a Bonferroni correction."""
    entry, test_count = _find_pooling(view, row), len(view.details["impact"].get("pooling", []))
    p_value = entry["homogeneity_p_value"] if entry else None
    return p_value is not None and p_value * test_count < view.alpha


def _get_upper_bound(row: ReportRow) -> float:
    return row.bounds[1] or math.inf


def _list_disagreements(view: View, key: ResultKey) -> dict[ReportRow, ReportRow]:
    """Return each pooled ratio, with the overall one, if they differ in a test or in direction."""

    def classify_ratio(row: ReportRow) -> tuple[bool, bool, float]:
        direction = row.is_significant * math.copysign(1, row.value - 1)
        return row.value < FOUR_FIFTHS, row.value > 1 / FOUR_FIFTHS, direction

    return {
        pooled: overall
        for pooled in view.select_rows(key, _POOLED)
        if pooled.is_estimated
        and (overall := pooled.find_estimate(_RATIO))
        and overall.reference == pooled.reference
        and abs(pooled.value - overall.value) > _AGREEMENT_DISTANCE
        and classify_ratio(pooled) != classify_ratio(overall)
        and (pooled.is_significant or overall.is_significant)
    }


def _describe_tests(view: View, row: ReportRow) -> str:
    """Return the outcome of both tests on the estimate of `row`, to follow "the ratio is"."""
    test = "untested"
    if row.p_value is not None:
        test = f"{_negate(row.is_significant)}significant ({describe_p_value(row.p_value)})"
    if row.is_significant and (row.adjusted_p_value or 0) >= view.alpha:
        test += ", though not with allowance for every comparison"
    return f"{_negate(row.value < FOUR_FIFTHS)}below four-fifths, and {test}"


def build_disagreement_finding(view: View, key: ResultKey) -> Finding | None:
    """Return a case of Simpson's paradox. A stage has none if the whole funnel has one."""
    disagreements = _list_disagreements(view, key)
    if not disagreements or (key.stage and _list_disagreements(view, key._replace(stage=None))):
        return None
    p_values = {
        pair[0]: min(row.p_value for row in pair if row.p_value is not None)
        for pair in disagreements.items()
    }
    pooled, *others = sorted(p_values, key=p_values.__getitem__)
    overall, entry, scale = disagreements[pooled], _find_pooling(view, pooled), pooled.scale
    assert entry is not None
    name, by, mix_ratio = pooled.group_name, view.strata_name, entry["ratio_of_mix"]
    sentences = [f"Overall, the ratio of {overall.amount} is {_describe_tests(view, overall)}."]
    sentences += _describe_pooling(view, pooled)
    if (mix_ratio - 1) * (overall.value - pooled.value) > _AGREEMENT_DISTANCE**2 / 2:
        sentences.append(
            f"The two groups are spread differently: {name}, more than {pooled.reference_name}, "
            f"is found where {'few' if mix_ratio < 1 else 'many'} are "
            f"{'spared' if view.counts_spared else 'selected'}. Were both treated alike within "
            f"every stratum, that alone would give a ratio of {scale.format(mix_ratio)}."
        )
    sentences.append(
        f"The pooled ratio compares people of the same {by}. The overall one also counts how "
        "they came to be there, which matters if they were steered."
    )
    if others:
        sentences += [f"The two also disagree for {join_groups([r.group_name for r in others])}."]
    headline = (
        f"The overall and the pooled figures disagree for {name}{key.suffix}: the ratio to "
        f"{pooled.reference_name} is {overall.amount} overall, but {pooled.amount} within {by}"
    )
    figures = list_key_figures([overall, pooled])
    return Finding(headline, sentences, figures, severity=(-p_values[pooled],))


def build_pooled_finding(view: View, key: ResultKey) -> Finding | None:
    """Return the lowest pooled ratio of those that agree with their overall one."""
    disagreements = _list_disagreements(view, key)
    rows = [row for row in view.select_rows(key, _POOLED) if row not in disagreements]
    if key.stage or not rows:
        return None
    if not (estimated := [row for row in rows if row.is_estimated]):
        headline = f"By {key.name}, there is no pooled ratio for {rows[0].group_name}"
        return Finding(headline, [f"The reason: {rows[0].reason}."], minor=True)
    worst = min(estimated, key=_get_upper_bound)
    headline = f"Within {view.strata_name}, the ratio for {worst.group_name} is "
    headline += _describe_tests(view, worst)
    headline += ", but it differs between strata" * _is_heterogeneous(view, worst)
    sentences = _describe_pooling(view, worst)
    if names := [r.group_name for r in estimated if r is not worst and _is_heterogeneous(view, r)]:
        sentences.append(f"Strata also differ for {join_groups(names)}.")
    severity = (-_get_upper_bound(worst),)
    return Finding(headline, sentences, minor=key.is_intersection, severity=severity)


def _describe_pooling(view: View, row: ReportRow) -> list[str]:
    entry = _find_pooling(view, row)
    assert entry is not None
    sentences = [
        f"Pooled over {format_count(entry['strata'], 'stratum', 'strata')}, the ratio to "
        f"{row.reference_name} is {row.format_estimate()}: {_describe_tests(view, row)}.",
        *_describe_shortfall(view, row),
    ]
    if (p_value := entry["homogeneity_p_value"]) is None:
        sentences.append("The strata are too few or too small to test whether pooling is fair.")
    elif _is_heterogeneous(view, row):
        sentences.append(
            f"The disparity differs between strata ({describe_p_value(p_value)}), so no one ratio "
            "is a fair summary: read the strata's own."
        )
    else:
        test = describe_p_value(p_value)
        sentences.append(f"The strata do not clearly differ in their disparity ({test}).")
    if entry["people_left_out"]:
        omitted = format_count(entry["people_left_out"], "person", "people")
        sentences.append(f"Not pooled: {omitted} in strata that lack one of the two groups.")
    return sentences


def build_pooled_section(view: View) -> Section:
    text = (
        "Each group is compared with the reference within each stratum, and the ratios are pooled "
        "by Mantel and Haenszel's method. A small p under “Same in all” says that the strata "
        "differ, so that no one ratio speaks for them all."
    )
    tables = []
    for rows in view.select_by_key(_POOLED):
        first, lines = rows[0], []
        for row in rows:
            entry, overall = _find_pooling(view, row), row.find_sibling(_RATIO) or row
            tests = map(
                format_p_value, [row.p_value, entry["homogeneity_p_value"] if entry else None]
            )
            before = [row.scale.format(overall.estimate)]
            lines.append(build_line(row, row.group_name, *tests, before=before))
        title = f"Pooled impact ratio by {first.grouping_name}"
        columns = ["Overall", "Pooled", first.interval_header, "p", "Same in all"]
        tables += [Table(title, columns, lines, first.scale, first.key.priority, "", _RATIO_GUIDES)]
    return Section("pooled", "Pooled impact ratios", text, tables)


def _get_stage_ratio(view: View, funnel: Funnel, stage: str | None) -> ReportRow:
    """Return the impact ratio of the funnel's group at `stage`, or end to end for None."""
    row = view.find_row(_RATIO, ResultKey.from_entry(funnel)._replace(stage=stage), funnel["group"])
    assert row is not None
    return row


def build_funnel_finding(view: View, key: ResultKey) -> Finding | None:
    """Return the stages of the group with the lowest upper bound, end to end or at one stage."""
    funnels = key.filter_entries(view.details["impact"].get("funnels", []))
    if not (funnels := [funnel for funnel in funnels if funnel["loses_most"]]):
        return None

    def get_lowest_bound(funnel: Funnel) -> tuple[float, float]:
        rows = (_get_stage_ratio(view, funnel, stage) for stage in (None, funnel["loses_most"]))
        return min((_get_upper_bound(row), row.value) for row in rows)

    funnel = min(funnels, key=get_lowest_bound)
    overall, worst = (_get_stage_ratio(view, funnel, s) for s in (None, funnel["loses_most"]))
    verb = "are spared" if view.counts_spared else "pass"
    sentences = [
        f"At {stage['stage']}, {PERCENTAGE.format(stage['rate'])} {verb} "
        f"({stage['selected']:,} of {stage['n']:,}): {overall.scale.format(stage['ratio'])} times "
        f"the rate for {overall.reference_name}."
        for stage in funnel["stages"]
        if stage["rate"] is not None and stage["ratio"] is not None
    ]
    verdict = f"{worst.format_estimate()}: {_describe_tests(view, worst)}"
    sentences.append(f"The impact ratio at {worst.stage} is {verdict}.")
    flagged = [
        f"{row.group_name} at {row.stage}"
        for row in view.rows
        if row.metric == _RATIO and row.stage and row.attribute == key.attribute
        if row is not worst and row.value < FOUR_FIFTHS and row.is_significant
    ]
    if flagged:
        sentences.append(f"Also below four-fifths, and significant: {join_groups(flagged)}.")
    headline = f"The stage where {worst.group_name} loses the most is {worst.stage}"
    headline += ", which could be chance" * ((worst.adjusted_p_value or 0) >= view.alpha)
    severity = (-get_lowest_bound(funnel)[0],)
    return Finding(headline, sentences, minor=key.is_intersection, severity=severity)


def build_funnel_section(view: View) -> Section:
    text = (
        "Each stage's rates and ratios are among those who reached it. The funnel shows the share "
        "of each group that is left after each stage."
    )
    tables = []
    for key in view.keys:
        if funnels := key.filter_entries(view.details["impact"].get("funnels", [])):
            tables += [build(view, key, funnels) for build in (_build_funnel, _build_stage_table)]
    return Section("funnel", "Stage by stage", text, tables)


def _build_funnel(view: View, key: ResultKey, funnels: Sequence[Funnel]) -> Table:
    lines = []
    for funnel in funnels:
        name, remaining = view.get_subject(funnel).group_name, 1.0
        for stage in funnel["stages"]:
            if (rate := stage["rate"]) is None:
                break
            previous, remaining = remaining, remaining * (1 - rate if view.counts_spared else rate)
            passed = stage["n"] - stage["selected"] if view.counts_spared else stage["selected"]
            cells = [f"{stage['n']:,}", f"{passed:,}", PERCENTAGE.format(remaining)]
            note = "Loses the most here." if stage["stage"] == funnel["loses_most"] else None
            bars = [Bar(0, previous, solid=False), Bar(0, remaining)]
            lines.append(Line(stage["stage"], cells, name, note, bars=bars))
    columns = ["Reached", "Went on", "Left"]
    return Table(f"Funnel by {key.name}", columns, lines, PERCENTAGE, "report", guides=(0.0, 1.0))


def _build_stage_table(view: View, key: ResultKey, funnels: Sequence[Funnel]) -> Table:
    lines = []
    for stages in zip(*(funnel["stages"] for funnel in funnels), strict=True):
        for funnel, stage in zip(funnels, stages, strict=True):
            line = _build_ratio_line(_get_stage_ratio(view, funnel, stage["stage"]), stage)
            lines.append(replace(line, heading=stage["stage"]))
    first, outcome = view.select_rows(key, _RATIO)[0], "Spared" if view.counts_spared else "Passed"
    title = f"Impact ratio at each stage by {key.name}"
    columns = ["Reached", outcome, "Rate", "Ratio", first.interval_header, "p"]
    return Table(title, columns, lines, first.scale, key.priority, guides=_RATIO_GUIDES)


def build_local_law_144_section(view: View) -> Section:
    """Return the checklist, which the terminal shows once `about` has a required text."""
    text = (
        "What New York City's rules ask of the published summary of a bias audit. The texts stand "
        "at the top of this report, and the figures under “Impact ratios”. Only their presence is "
        "checked."
    )
    tables, required = view.details["impact"]["tables"], dict(_REQUIRED_TEXTS)
    if any(category["excluded"] for table in tables for category in table["categories"]):
        required["justification"] = "Why small categories are left out"
    supplied = {name.replace(" ", "_").replace("-", "_") for name in view.about} & {*required}
    items = {f"{label} ({name})": name in supplied for name, label in required.items()}
    items["Sex, race or ethnicity, and both together"] = any(t["attribute"][1:] for t in tables)
    items["Numbers, rates and ratios of all categories"] = True
    items["Ratios to the highest rate"] = not any(table.get("reference") for table in tables)
    if "score" in view.values:
        items["Scoring rates above the median"] = view.options.get("threshold") is None
    lines = [Line(label, ["given" if is_met else "missing"]) for label, is_met in items.items()]
    lines += [
        Line(f"Category unknown, by {words.join_words(t['attribute'])}", [f"{t['unknown']:,}"])
        for t in tables
    ]
    count = sum(not is_met for is_met in items.values())
    title = f"Local Law 144 summary: {format_count(count, 'item') if count else 'nothing'} missing"
    caption = "Give each text as --about NAME=TEXT, with the name in brackets."
    caption *= len(supplied) < len(required)
    priority: Priority = "main" if supplied else "report"
    checklist = Table(title, ["Status"], lines, priority=priority, caption=caption)
    return Section("local_law_144", "Summary for Local Law 144", text, [checklist])
