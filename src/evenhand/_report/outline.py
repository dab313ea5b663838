"""What the report of each kind of analysis contains, in reading order."""

from collections.abc import Callable, Iterable, Iterator

from evenhand._io.options import to_list
from evenhand._phrasing import format_count
from evenhand._report import (
    diagnostics,
    estimates,
    explanation,
    gate,
    impact,
    model,
    outcome,
    pay,
    rule_search,
    sensitivity,
    strata,
)
from evenhand._report.blocks import Block, Chart, Finding, Priority, Section, Table
from evenhand._report.view import ADJUSTED, ResultKey, View
from evenhand._report.words import join_words

Facts = list[tuple[str, str]]

_MAX_NAMED_FEATURES, _MAX_SUMMARY_LINES = 12, 25
_TITLES = {
    "impact": "Impact ratios",
    "sensitivity": "Sensitivity analysis",
    "pay": "Pay study",
    "raise_plan": "Pay study and plan of raises",
    "rule_search": "Search for a fairer rule",
}
_OPTION_LABELS = {
    "hours": "Divided by",
    "bonus": "Bonus",
    "where": "Only rows",
    "model": "Model",
    "weights": "Weights",
    "counts": "Counts",
    "person": "Person",
    "cluster": "Clusters",
}
# Each builder gives at most one finding for each `ResultKey`.
_FINDING_BUILDERS: dict[str, list[Callable[[View, ResultKey], Finding | None]]] = {
    "audit": [model.build_finding, outcome.build_finding],
    "impact": [
        impact.build_disagreement_finding,
        impact.build_ratio_finding,
        impact.build_pooled_finding,
        impact.build_funnel_finding,
    ],
    "sensitivity": [sensitivity.build_finding],
}
_SECTION_BUILDERS: dict[str, list[Callable[[View], Section]]] = {
    "audit": [
        model.build_comparison_section,
        model.build_gaps_section,
        model.build_rates_section,
        model.build_amplification_section,
        model.build_thresholds_section,
        model.build_calibration_section,
        outcome.build_gaps_section,
        explanation.build_segments_section,
        explanation.build_robustness_section,
        strata.build_outcome_shares_section,
        strata.build_forest_section,
        strata.build_trends_section,
        outcome.build_split_section,
        outcome.build_rates_section,
        diagnostics.build_membership_section,
        estimates.build_intersections_section,
        explanation.build_attribution_section,
        diagnostics.build_regression_section,
        outcome.build_thresholds_section,
        estimates.build_truth_section,
        diagnostics.build_overlap_section,
        diagnostics.build_learners_section,
    ],
    "impact": [
        impact.build_ratios_section,
        impact.build_pooled_section,
        impact.build_funnel_section,
        impact.build_shortfall_section,
        impact.build_local_law_144_section,
        strata.build_forest_section,
        strata.build_trends_section,
        diagnostics.build_membership_section,
        estimates.build_intersections_section,
    ],
    "sensitivity": [
        sensitivity.build_paths_section,
        sensitivity.build_indices_section,
        sensitivity.build_inputs_section,
        sensitivity.build_proxies_section,
    ],
}
# These sections repeat some of a metric's rows, so the metric still needs a table of its own.
_REPEATING_SECTIONS = ("membership", "models", "attribution", "truth")


def get_title(view: View) -> str:
    audit_title = "Model audit" if "prediction" in view.values else "Fairness audit"
    return view.about.get("title") or _TITLES.get(view.kind, audit_title)


def list_header_facts(view: View) -> Facts:
    """Return the user's `about` texts, the data, and each column's role, as (label, text)."""
    run, about = view.run, view.about
    names = (name for name in about if name not in ("title", "legend"))
    facts = [(name.replace("_", " ").capitalize(), about[name]) for name in names]
    if "study" in run:
        facts.append(("Study", run["study"]["name"]))
    if "rows_used" in run:
        used, read = run["rows_used"], format_count(run["rows_read"], "row")
        rows = read if used == run["rows_read"] else f"{used:,} of {read} used"
        facts.append(("Data", f"{view.input_name}, {rows}"))
    is_funnel = view.kind == "impact" and len(view.values) > 1
    for number, role in enumerate(view.values, 1):
        label = "Pay" if view.is_pay else role.partition(":")[0].capitalize()
        facts.append((f"Stage {number}" if is_funnel else label, _describe_column(view, role)))
    sensitive = run.get("sensitive") or view.attribute_columns
    facts.append(("Sensitive", join_words(sensitive)))
    if features := [name for name in run["features"] if name not in sensitive]:
        facts.append(("Features", join_words(features, _MAX_NAMED_FEATURES)))
    if summary := view.details.get("strata"):
        count = format_count(len(summary["strata"]), "stratum", "strata")
        facts.append(("By", f"{view.strata_name} ({count})"))
    clusters = [name for name in to_list(run["cluster"]) if name not in run["person"]]
    options = view.options | {"person": join_words(run["person"]), "cluster": join_words(clusters)}
    return facts + [(text, str(options[n])) for n, text in _OPTION_LABELS.items() if options.get(n)]


def _describe_column(view: View, role: str) -> str:
    """Return the name of the column in `role`, with its direction and any threshold."""
    column = view.values[role]
    name: str = column["name"]
    adverse = view.adverse if role == next(iter(view.values)) else None
    direction = {True: ", a harm", False: ", a benefit", None: ""}[adverse]
    if applicants := view.options.get("applicants"):
        return f"{name}, out of {applicants}{direction}"
    if column["kind"] == "binary":
        return f"{name} ({column['positive']} counts as positive{direction})"
    if column["kind"] == "classes":
        return f"{name}, class by class"
    if adverse is not None and not view.is_pay:
        name += f" (higher is {'worse' if adverse != column.get('reversed', False) else 'better'})"
    high, low = ("below", "above") if view.is_reversed else ("above", "below")
    summary = view.get_model(column["name"])
    if role.startswith("prediction") and summary and summary["threshold"] is not None:
        return f"{name}, counted as positive at {summary['threshold']:g} or {high}"
    if view.kind == "impact" and (threshold := view.options.get("threshold")) is not None:
        return f"{name}, counted {low if view.counts_spared else f'at or {high}'} {threshold:,.8g}"
    if view.kind == "impact" and (median := view.details["impact"]["median"]) is not None:
        return f"{name}, counted {low if view.counts_spared else high} its median of {median:,.8g}"
    return name


def list_findings(view: View) -> list[Finding]:
    """Return any gate's finding, and then the others. Every output shows the same ones."""
    if view.kind == "rule_search":
        return rule_search.build_findings(view)
    findings = pay.build_findings(view) if view.is_pay else _list_group_findings(view)
    return [*filter(None, [gate.build_finding(view)]), *findings]


def _list_group_findings(view: View) -> list[Finding]:
    findings = []
    for build_finding in _FINDING_BUILDERS.get(view.kind, []):
        key_findings = filter(None, (build_finding(view, key) for key in view.keys))
        findings += sorted(key_findings, key=lambda finding: finding.severity, reverse=True)
    findings = findings or [estimates.build_fallback_finding(view, key) for key in view.keys]
    masked, by_stratum = strata.build_findings(view)
    if view.kind == "impact":  # Its pooled ratios summarize the strata, and so come first.
        findings += [*masked, *by_stratum]
    else:
        # The comparison of models follows the gap that all of them have.
        findings[1:1] = filter(None, [model.build_comparison_finding(view)])
        findings = [*masked, *findings[:1], *by_stratum, *findings[1:]]
    return [*findings, *filter(None, [diagnostics.build_membership_finding(view)])]


def list_caveats(view: View) -> Iterator[str]:
    """Yield what a reader must know before acting on the findings."""
    yield "These are associations in this table, not a finding of discrimination."
    if view.kind == "rule_search":
        yield "The prediction must come from a model that was not trained on these rows."
    if view.is_pay:
        yield from pay.list_caveats(view)
    if {ADJUSTED, f"{ADJUSTED}_percent"} & {*view.metrics}:
        yield (
            "The features may themselves reflect unequal treatment."
            if view.kind == "audit" and "robustness" in view.details
            else "Something that the table lacks may account for a like-for-like gap, and the "
            "features may themselves reflect unequal treatment."
        )
    gaps = [] if view.kind == "impact" else [row for row in view.rows if row.reference]
    if view.kind != "sensitivity" and any(g.adverse is None and not g.outcome_class for g in gaps):
        yield "To have the report say whom a gap harms, say with adverse whether more is a harm."
    if any(gap.is_estimated and gap.feature is None and gap.is_unclear for gap in gaps):
        yield "A gap that could be chance may still be as large as its interval allows."
    yield from dict.fromkeys(entry["assumes"] for entry in view.details.get("diagnosis", []))
    if view.joint_families or view.stratum_rows:
        yield (
            "Where there are several comparisons the intervals are joint: widened so that all "
            f"hold at once with {view.confidence} confidence."
        )


def list_sections(view: View) -> list[Section]:
    """Return the sections that have content."""
    if view.kind == "rule_search":
        return _filter_sections(rule_search.build_sections(view))
    sections = pay.build_sections(view) if view.is_pay else _list_group_sections(view)
    return _filter_sections([gate.build_section(view), *sections])


def _list_group_sections(view: View) -> list[Section]:
    sections = [build_section(view) for build_section in _SECTION_BUILDERS.get(view.kind, [])]
    tables = list_tables(section for section in sections if section.name not in _REPEATING_SECTIONS)
    shown = {line.metric for table in tables for line in table.lines}
    if view.kind == "impact":
        shown |= {view.details["impact"]["rate_metric"], "standard_deviations", "unknown_count"}
    sections.append(estimates.build_further_section(view, shown))
    return [*sections, explanation.build_further_attribution_section(view)]


def list_tables(sections: Iterable[Section]) -> list[Table]:
    return [block for section in sections for block in section.blocks if isinstance(block, Table)]


def _filter_sections(sections: list[Section], omitted: Priority | None = None) -> list[Section]:
    """Return `sections` without blocks of priority `omitted`, empty blocks and empty sections."""

    def is_kept(block: Block) -> bool:
        is_empty = isinstance(block, Table) and not block.lines
        is_empty |= isinstance(block, Chart) and not block.panels
        return block.priority != omitted and not is_empty

    filtered = (section._replace(blocks=[*filter(is_kept, section.blocks)]) for section in sections)
    return [section for section in filtered if section.blocks]


def abridge_sections(view: View, sections: list[Section], max_lines: int) -> list[Section]:
    """Drop the "more" blocks if the tables exceed `max_lines`, unless `metrics` was given."""
    is_long = sum(len(table.lines) for table in list_tables(sections)) > max_lines
    is_abridged = is_long and not view.options.get("metrics")
    return _filter_sections(sections, "more") if is_abridged else sections


def list_summary_sections(view: View) -> tuple[list[Section], bool]:
    """Return the sections for a terminal or a notebook, and whether they were abridged."""
    sections = _filter_sections(list_sections(view), "report")
    abridged = abridge_sections(view, sections, _MAX_SUMMARY_LINES)
    return abridged, abridged != sections
