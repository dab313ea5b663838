"""A gate: its verdict, and the table of its checks."""

from collections.abc import Sequence
from dataclasses import replace

from evenhand._phrasing import format_count
from evenhand._report import estimates
from evenhand._report.blocks import Finding, Section, Table
from evenhand._report.estimates import MAX_NAMED_GROUPS
from evenhand._report.strata import MAX_STRATUM_LINES
from evenhand._report.view import ReportRow, View, group_by
from evenhand._report.words import join_words, upper_first
from evenhand._results.document import NOT_ESTIMABLE
from evenhand.details import CheckVerdict, GateCheck

_VERDICT_ORDER = "fail", "inconclusive", "undecided", "pass"


def _get_row(view: View, check: GateCheck) -> ReportRow:
    """Return the figures of `check` as a row, which need not be among the result's rows."""
    figures = {"estimate": check["estimate"], "low": check["low"], "high": check["high"]}
    return view.get_subject(check, **figures, note=check["reason"])


def _describe_scope(view: View, check: GateCheck) -> str:
    """Return the words that say which people `check` is about, or none for all of them."""
    match check["scope"]:
        case "pooled":
            return f" within {view.strata_name}"
        case "undecided strata":
            return " in the undecided strata together"
        case "segment":
            return f" where {check['segment']}"
    return f" in {view.format_stratum(tuple(labels))}" if (labels := check.get("stratum")) else ""


def _rank_checks(view: View, verdict: CheckVerdict) -> list[GateCheck]:
    """Return the checks that have this `verdict`, by descending severity."""
    checks = [check for check in view.details["gate"]["checks"] if check["verdict"] == verdict]
    return sorted(checks, key=lambda check: _get_row(view, check).severity, reverse=True)


def build_finding(view: View) -> Finding | None:
    if (gate := view.details.get("gate")) is None:
        return None
    headline, _, reason = gate["summary"].partition(": ")
    checks = [] if gate["verdict"] == "pass" else _rank_checks(view, gate["verdict"])
    sentences = [upper_first(reason)]
    sentences += [_describe_check(view, check) for check in checks[:MAX_NAMED_GROUPS]]
    if undecided := _rank_checks(view, "undecided"):
        names = dict.fromkeys(view.get_subject(check).stratum_name for check in undecided)
        sentences.append(f"Undecided alone: {join_words([*names], MAX_NAMED_GROUPS)}.")
    if gate["verdict"] == "fail" and checks and "invalid_reason" not in view.run:
        headline += _describe_worse_off(view, checks)
    return Finding(headline, sentences, verdict=gate["verdict"])


def _describe_worse_off(view: View, checks: Sequence[GateCheck]) -> str:
    """Return who is harmed in those `checks` that share the first one's metric, key and scope."""
    worst, scope = _get_row(view, checks[0]), _describe_scope(view, checks[0])
    if not worst.reference or worst.estimate is None or worst.definition.form == "change":
        return ""
    rows = (_get_row(view, check) for check in checks if _describe_scope(view, check) == scope)
    gaps = [row for row in rows if (row.metric, row.key) == (worst.metric, worst.key)]
    scope = scope or " overall" * ("strata" in view.details)
    model = f" for {worst.model}" * bool(worst.model)
    return model + estimates.describe_worse_off(gaps, scope, always_name=True)


def _describe_check(view: View, check: GateCheck) -> str:
    row = _get_row(view, check)
    subject = f"The {row.noun.removesuffix(', per cent')} for {row.group_name}"
    if check["of_harm"]:
        subject = f"The rate of harm for {row.reference_name}, over that for {row.group_name},"
    elif check["scope"] in ("pooled", "undecided strata") and row.reference:
        subject += f" against {row.reference_name}"
    subject += row.key.suffix + _describe_scope(view, check)
    if row.estimate is None:
        return f"{subject} is not given: {(row.note or '').removeprefix(NOT_ESTIMABLE)}."
    limit = row.scale.format_limit(check["limit"])
    return f"{subject} is {row.amount} ({row.format_interval()}); the limit is {limit}."


def build_section(view: View) -> Section:
    text = (
        "A check passes if its whole interval is inside the limit (dashed), fails if the whole "
        "interval is outside, and is otherwise inconclusive."
    )
    if view.stratum_rows:
        text += " Strata whose intervals hold both the limit and no gap are undecided, and are"
        text += " judged together."
    checks = view.details["gate"]["checks"] if "gate" in view.details else []
    by_metric = group_by(checks, lambda check: (check["metric"], check["of_harm"]))
    return Section("gate", "The gate", text, [_build_table(view, c) for c in by_metric.values()])


def _is_trivial(check: GateCheck) -> bool:
    """Return whether `check` is the uninformative ratio of a stratum's highest group to itself."""
    is_highest = check["group"] is not None and check["group"] == check["reference"]
    return is_highest and check["verdict"] in ("pass", "undecided")


def _build_table(view: View, checks: Sequence[GateCheck]) -> Table:
    """Return the table of `checks`, which share a metric and a limit."""
    stratum_checks = [check for check in checks if check.get("stratum") and not _is_trivial(check)]
    stratum_checks.sort(key=lambda check: _VERDICT_ORDER.index(check["verdict"]))
    lines = []
    for check in [c for c in checks if not c.get("stratum")] + stratum_checks[:MAX_STRATUM_LINES]:
        row, verdict = _get_row(view, check), check["verdict"]
        line = estimates.build_line(row, row.group_name + _describe_scope(view, check), verdict)
        heading = f"By {row.grouping_name}" if row.group else ""
        heading = f"Within strata{row.key.suffix}" if row.stratum else heading
        is_open = verdict not in ("pass", "fail")
        note = line.note if is_open and not check["rows_needed"] else None
        lines.append(replace(line, heading=heading, hollow=is_open, note=note))
    scale, limit = row.scale, checks[0]["limit"]
    relation, guides = "at most", (limit, 0.0)
    if row.metric == "impact_ratio" and not view.run.get("two_sided_ratio_limit"):
        relation, guides = "at least", (limit, 1.0)
    elif row.definition.is_ratio:
        relation, guides = f"between {1 / limit:.3g} and", (limit, 1 / limit)
    elif scale.signed:
        relation, guides = "within", (-limit, limit)
    noun = "lower rate of harm over the higher," if checks[0]["of_harm"] else row.noun
    title, caption = f"Gate: {noun} {relation} {scale.format_limit(limit)}", ""
    if omitted := stratum_checks[MAX_STRATUM_LINES:]:
        caption = f"The JSON has {format_count(len(omitted), 'more check')} within strata."
    columns, is_ranked = estimates.list_headers(row, "Verdict"), bool(stratum_checks)
    return Table(title, columns, lines, scale, "main", caption, guides, is_ranked=is_ranked)
