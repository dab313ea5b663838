"""The search over families of rules, and its findings and details."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand._analyses.findings import Finding
from evenhand._analyses.limits import round_rows_up
from evenhand._analyses.rules.families import (
    Candidate,
    CommonThreshold,
    ConstrainedClassifier,
    GroupThresholds,
    RuleObjective,
    ThresholdSweep,
)
from evenhand._analyses.rules.limits import FairnessLimits, RuleEvidence, get_rate_metric
from evenhand._analyses.rules.refitting import FOLD_COUNT, Refit, Refitter
from evenhand._analyses.rules.rule import Formula, RuleInputs, ThresholdFormula
from evenhand._arrays import Bools, Floats
from evenhand._data.dataset import Dataset
from evenhand._metrics.catalog import IMPACT_RATIO
from evenhand._parallel import run_in_background
from evenhand._phrasing import format_group
from evenhand.details import GroupThreshold, LevelledDown, RulePoint, RuleSearch

# A simpler family is preferred while it loses less utility than this: 0.2 points of accuracy.
_UTILITY_TOLERANCE = 0.001
_MAX_ATTEMPTS = 6
_FRONTIER_POINT_COUNT = 6
# The utilization that the margin of error may have, in the estimate of the rows needed.
_TARGET_MARGIN = 2 / 3
# A gap closes by levelling down if the worst-off group's gain is under this fraction of the change.
_MIN_GAIN_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class VerifiedRule:
    """A `candidate` of the family `kind`, whose `evidence` shows that it meets every limit."""

    kind: str
    candidate: Candidate
    evidence: RuleEvidence


class RuleSearcher:
    """Collects the rules that meet `limits`.

    `decisions` are the current rule's, at `threshold`. `is_user_threshold` is false if that
    threshold is only a default.
    """

    def __init__(
        self,
        limits: FairnessLimits,
        inputs: RuleInputs,
        decisions: Bools,
        threshold: float,
        is_user_threshold: bool,
    ) -> None:
        self.limits, self.inputs, self.decisions = limits, inputs, decisions
        selected = limits.sum_selected(decisions)
        self.current = Candidate(ThresholdFormula(threshold), selected, 0.0, lambda: decisions)
        self._sweep = ThresholdSweep(limits, inputs.score, threshold)
        self._is_user_threshold = is_user_threshold
        self._families: list[CommonThreshold | ConstrainedClassifier] = []
        self.verified_rules: list[VerifiedRule] = []
        self.dropped_features: list[int] = []
        if limits.rows.sample.clusters is not None:
            limits.z *= self._estimate_design_factor()

    def _estimate_design_factor(self) -> float:
        """Return the factor by which clusters widen the current rule's margin of error."""
        limits, selected = self.limits, self.current.selected
        estimate = limits.compute_utilizations(selected, with_margin=False).max()
        margin = limits.compute_utilizations(selected).max() - estimate
        measured = RuleEvidence(limits, self.decisions, self.decisions).utilization
        return float(max((measured - estimate) / margin, 1)) if measured < np.inf else 1.0

    @cached_property
    def objective(self) -> RuleObjective:
        """Accuracy, unless the current threshold implies clearly unequal costs of error."""
        exact, implied_cost = self._sweep.exact, self._sweep.estimate_default_probability()
        accuracy = RuleObjective(self.limits, 0.5, self.current.selected)
        is_attainable = accuracy.is_allowed(exact[accuracy.compute_utility(exact).argmax()])
        if abs(implied_cost - 0.5) <= 0.1 or (is_attainable and not self._is_user_threshold):
            return accuracy
        return RuleObjective(self.limits, implied_cost, self.current.selected)

    @cached_property
    def margins(self) -> Floats:
        """Each comparison's utilization if every cell had the current overall error rates."""
        weights = self.limits.weights
        equalized = weights * self.current.selected.sum(axis=0) / weights.sum(axis=0)
        return self.limits.split_utilizations(equalized)[1]

    def verify_current_rule(self) -> bool:
        """Verify the current rule, and return whether it meets the limits."""
        if self.limits.compute_utilizations(self.current.selected, with_margin=False).max() <= 1:
            self._verify_candidate("current", self.current)
        return bool(self.verified_rules)

    def search_score_rules(self, kinds: Collection[str]) -> None:
        """Search those of `kinds` that threshold the user's score."""
        for kind, family in (("threshold", CommonThreshold), ("group_thresholds", GroupThresholds)):
            if kind in kinds:
                self._search_family(family(kind, self.objective, self._sweep, self.inputs))

    def search_refitted_rules(self, kinds: Collection[str], refitter: Refitter) -> None:
        """Search those of `kinds` that need a refitted model."""

        def search_thresholds(kind: str, family: type[CommonThreshold], refit: Refit) -> None:
            sweep = ThresholdSweep(self.limits, refit.out_of_fold, self.objective.cost)
            self._search_family(family(kind, self.objective, sweep, self.inputs, refit.model))

        if "drop" in kinds:
            self.dropped_features = refitter.select_dropped_features(self.decisions)
        dropped, is_constrained = self.dropped_features, "constrained" in kinds
        columns = [column for column in range(len(refitter.features)) if column not in dropped]
        # The fits run concurrently, since each has steps that use only one core.
        with run_in_background(
            lambda: refitter.fit_outcome(columns) if dropped else None
        ) as get_reduced:
            fits = (refitter.outcome, refitter.fit_propensities()) if is_constrained else None
            if reduced := get_reduced():
                search_thresholds("drop", CommonThreshold, reduced)
        if fits:
            search_thresholds("refit", CommonThreshold, refitter.outcome)
        if "group_thresholds" in kinds:
            search_thresholds("refit_group_thresholds", GroupThresholds, refitter.outcome)
        if fits:
            self._search_family(ConstrainedClassifier(self.objective, *fits))

    def _search_family(self, family: CommonThreshold | ConstrainedClassifier) -> None:
        """Start at a planned utilization of 1, and tighten it until a rule is verified.

        The bound is never loosened, since that would select rules for their favourable noise.
        """
        self._families.append(family)
        bound = 1.0
        for attempt in range(_MAX_ATTEMPTS):
            if (candidate := family.find_best(bound)) is None:
                return
            planned = candidate.planned_utilization
            utilization = planned if planned > 1 else self._verify_candidate(family.kind, candidate)
            if utilization <= 1 or (attempt and planned > bound + 0.01):
                return
            bound = min(bound, planned) - max(min(utilization - 1, 0.3), 0.01 * 2**attempt)

    def _verify_candidate(self, kind: str, candidate: Candidate) -> float:
        """Return the actual utilization of `candidate`, and keep it if that is at most 1."""
        evidence = RuleEvidence(self.limits, self.decisions, candidate.decide_rows())
        if evidence.utilization <= 1:
            self.verified_rules.append(VerifiedRule(kind, candidate, evidence))
        return evidence.utilization

    def recommend_rule(self) -> VerifiedRule | None:
        """Return the first, and so simplest, verified rule whose utility is near the greatest."""
        if len(self.verified_rules) < 2:
            return next(iter(self.verified_rules), None)
        selected = np.array([rule.candidate.selected for rule in self.verified_rules])
        utilities = self.objective.compute_utility(selected)
        return self.verified_rules[
            int(np.argmax(utilities >= utilities.max() - _UTILITY_TOLERANCE))
        ]

    def trace_frontiers(self) -> Iterator[tuple[str, Floats]]:
        """Yield the kind and selected weight of each family's rules, from no limit to no gap."""
        for family in self._families:
            if (loosest := family.find_best(1e6)) is None:
                continue
            ends = loosest.planned_utilization, self.margins.max()
            stricter = map(family.find_best, np.linspace(*ends, _FRONTIER_POINT_COUNT)[1:])
            yield from ((family.kind, rule.selected) for rule in (loosest, *stricter) if rule)

    def estimate_sample_factor(self, rules: Sequence[Floats]) -> float | None:
        """Return the multiple of the sample size that would verify one of `rules`, if any would.

        If the margins alone exceed a limit, it is the multiple for a rule without gaps.
        """
        if self.margins.max() > 1:
            return float((self.margins.max() / _TARGET_MARGIN) ** 2)
        min_ratio = math.inf
        for estimates, margins in map(self.limits.split_utilizations, rules):
            if estimates.max() < 1:
                min_ratio = min(min_ratio, float((margins / (1 - estimates)).max()))
        return max(min_ratio, 1) ** 2 / _TARGET_MARGIN**2 if min_ratio < 10 else None


def list_rule_findings(
    search: RuleSearcher, rule: VerifiedRule | None, prediction_name: str
) -> list[Finding]:
    """Return the findings of the current rule and, if it is a different one, of `rule`."""
    decisions, labels = search.decisions, [prediction_name]
    evidence = rule.evidence if rule else RuleEvidence(search.limits, decisions, decisions)
    if rule and rule.kind != "current":
        labels.append("remedy" if prediction_name != "remedy" else "new remedy")
    findings = [f for entry in enumerate(labels) for f in evidence.list_group_findings(*entry)]
    fold_count = FOLD_COUNT if rule and rule.candidate.formula.required_inputs.features else None
    for name in ("accuracy", "selection_rate"):
        findings += evidence.list_overall_findings(name, labels, fold_count)
    return findings


def describe_search(search: RuleSearcher, rule: VerifiedRule | None, table: Dataset) -> RuleSearch:
    """Return `details["search"]`, where `rule` is the recommended rule or None."""
    limits, current = search.limits, search.current.selected
    explored = list(search.trace_frontiers())
    frontier = [_describe_point(limits, "current", current, "current")]
    frontier += [_describe_point(limits, kind, selected, "explored") for kind, selected in explored]
    for verified in (verified for verified in search.verified_rules if verified.kind != "current"):
        status = "recommended" if verified is rule else "proven"
        frontier.append(_describe_point(limits, verified.kind, verified.candidate.selected, status))
    details: RuleSearch = {
        "limits": dict(limits.limits),
        "kind": rule.kind if rule else None,
        "summary": "A rule meets the limit.",
        "rows_needed": None,
        "cost": search.objective.cost,
        "reads": [],
        "dropped": [table.features[column].name for column in search.dropped_features],
        "threshold": None,
        "thresholds": [],
        "changes": [],
        "levels_down": [],
        "frontier": frontier,
    }
    if rule is None:
        factor = search.estimate_sample_factor([current, *(selected for _, selected in explored)])
        details["rows_needed"], details["summary"] = _explain_failure(search, factor, table)
        return details
    if rule.kind == "current":
        details["summary"] = "The current rule already meets the limit."
    formula = rule.candidate.formula
    details["reads"] = list_rule_inputs(table, formula)
    if isinstance(formula, ThresholdFormula):
        orient = float if formula.refitted else table.value_columns["prediction"].convert_scale
        grouping, details["threshold"] = limits.groupings[-1], orient(formula.default_threshold)
        details["thresholds"] = [
            GroupThreshold(
                attribute=list(grouping.columns),
                group=list(grouping.labels[group]),
                threshold=orient(formula.cell_thresholds[key]),
            )
            for key, group in zip(limits.cell_keys.tolist(), limits.cell_groups[-1], strict=True)
            if key in formula.cell_thresholds
        ]
    details["changes"] = list(rule.evidence.count_changes())
    details["levels_down"] = list(_detect_levelling_down(limits, current, rule.candidate.selected))
    return details


def list_rule_inputs(table: Dataset, formula: Formula) -> list[str]:
    """Return the names of the columns that `formula` reads: score, features, sensitive columns."""
    reads = formula.required_inputs
    features = sorted(
        (table.features[index] for index in reads.features), key=lambda f: f.input_index
    )
    score = [table.value_columns["prediction"].name] * reads.score
    return [*score, *(feature.name for feature in features), *table.sensitive * reads.group]


def _explain_failure(
    search: RuleSearcher, sample_factor: float | None, table: Dataset
) -> tuple[int | None, str]:
    """Return the number of rows needed, if more rows would help, and the summary."""
    if sample_factor is None:
        advice = "" if table.features else " Name the model's inputs as features."
        return None, (
            "No rule meets the limit: none that was tried closes the gap, short of treating nearly "
            f"everyone alike.{advice} A looser limit may be met."
        )
    limits, widest = search.limits, int(search.margins.argmax())
    groups = [(limits.groupings[index], group) for index, group in limits.get_comparison(widest)[1]]
    grouping, group = min(groups, key=lambda entry: entry[0].sample_counts[entry[1]])
    name = format_group(grouping.columns, grouping.labels[group])
    if not all(row_mask.any() for row_mask in limits.mask_compared_rows(widest)):
        return None, (
            f"These rows cannot support the limit: the comparison with {name} is undefined, as "
            "everyone in a group has the same outcome. Merge groups, or limit another metric."
        )
    row_count = round_rows_up(math.ceil(table.sample_count * sample_factor))
    return row_count, (
        f"These rows cannot support the limit: about {row_count:,} would, and there are "
        f"{table.sample_count:,}. The least sure comparison rests on {name}, with "
        f"{grouping.sample_counts[group]:,}. Add rows, loosen the limit, or merge small groups."
    )


def _describe_point(limits: FairnessLimits, kind: str, selected: Floats, status: str) -> RulePoint:
    """Return a point of the frontier, with the worst estimate of each limited metric."""
    ends = np.cumsum([len(first) for first, _ in limits.pairs.values()])[:-1]
    by_limit = np.split(limits.compute_utilizations(selected, with_margin=False), ends)
    worst = {}
    for (name, limit), utilizations in zip(limits.limits.items(), by_limit, strict=True):
        utilization = float(utilizations.max())
        worst[name] = 1 - utilization * (1 - limit) if name == IMPACT_RATIO else utilization * limit
    negative_rate = limits.weights[:, 0].sum() / limits.weights.sum()
    return {
        "kind": kind,
        "standing": status,
        "accuracy": float(negative_rate + 2 * limits.compute_utility(selected, 0.5)),
        "selection_rate": float(limits.compute_selection_rate(selected)),
        "worst": worst,
    }


def _detect_levelling_down(
    limits: FairnessLimits, before: Floats, after: Floats
) -> Iterator[LevelledDown]:
    """Yield each best-off group that loses on a limited metric while the worst-off hardly gains."""
    grouping_indices, codes = np.transpose(limits.groups)
    for metric in map(get_rate_metric, limits.limits):
        sign = -1 if metric.is_worse_when_higher(limits.adverse) else 1
        old, new = sign * limits.compute_rates(metric.name, np.array([before, after]))[0]
        for index, grouping in enumerate(limits.groupings):
            members = np.flatnonzero(grouping_indices == index)
            worst, best = members[old[members].argmin()], members[old[members].argmax()]
            gain, loss = new[worst] - old[worst], old[best] - new[best]
            if loss > abs(gain) and gain < _MIN_GAIN_FRACTION * (gain + loss):
                yield {
                    "metric": metric.name,
                    "attribute": list(grouping.columns),
                    "group": list(grouping.labels[codes[best]]),
                    "reference": list(grouping.labels[codes[worst]]),
                }
