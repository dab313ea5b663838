"""The findings, notes and details of the metrics that adjust for features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from evenhand._analyses.adjusted import diagnostics
from evenhand._analyses.adjusted.comparisons import (
    ComparisonSet,
    MetricKey,
    NamedSums,
    ResultKey,
    SumsByKey,
    build_covariates,
)
from evenhand._analyses.adjusted.cross_fitting import (
    CrossFit,
    estimate_published_cmi,
    fit_learners,
    has_user_learner,
    sum_terms,
)
from evenhand._analyses.adjusted.partitioning import TRAINING_ROWS, FoldAssignment, count_blocks
from evenhand._analyses.adjusted.regression import fit_regressions, reconcile_regression
from evenhand._analyses.adjusted.residualized import ResidualEstimator, SumsByContrast
from evenhand._analyses.findings import Finding, PartialResult, build_rows, compare_strata
from evenhand._analyses.segments.search import (
    allocate_alpha,
    build_feature_schema,
    describe_segments,
)
from evenhand._arrays import Floats, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._estimators.residuals import MIN_STRATUM_GROUP_SIZE, SIDES
from evenhand._linear.covariates import find_unlearnable_category
from evenhand._metrics.fitted import (
    PAIR_RESIDUALS,
    POOLED_RESIDUALS,
    FittedComparison,
    FittedMetric,
)
from evenhand._metrics.outcome_gaps import ADJUSTED_GAP
from evenhand._options import CMI_METHODS, AuditOptions
from evenhand._parallel import run_in_background
from evenhand._results import notes
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.intervals import (
    Inference,
    IntervalEstimate,
    TransformedInterval,
    compute_pooling_weight,
)
from evenhand.details import Details, Regression

# The nuisances that mark a cross-fitted metric and a regression metric.
_CROSS_FITTED, _REGRESSION = "outcome", "regression"
# A category with this many levels for each person identifies people.
_UNIQUE_RATIO = 0.9


@dataclass(frozen=True, eq=False)
class AuditFit:
    """The fits that some metrics need, and their whole-table `sums`.

    `outcome_skip_reasons` says why an outcome class cannot be cross-fitted, by its index.
    """

    comparison_set: ComparisonSet
    sums: SumsByKey
    cross_fit: CrossFit | None
    contrast_sums: SumsByContrast
    regressions: Mapping[ResultKey, Regression]
    outcome_skip_reasons: Mapping[int, str]

    @classmethod
    def from_table(
        cls, table: Dataset, options: AuditOptions, metrics: Sequence[FittedMetric]
    ) -> AuditFit:
        comparison_set, has_user_fit = ComparisonSet.from_table(table), has_user_learner(options)
        cross_fitted, residualized, regressed = (
            [metric for metric in metrics if nuisances.intersection(metric.nuisances)]
            for nuisances in ({_CROSS_FITTED}, {PAIR_RESIDUALS, POOLED_RESIDUALS}, {_REGRESSION})
        )

        def sum_contrasts(user_fit: CrossFit | None = None) -> SumsByContrast:
            return _sum_contrasts(table, comparison_set, options, residualized, user_fit)

        reasons = _find_sparse_categories(table, comparison_set) if cross_fitted else {}
        has_learners = (
            (cross_fitted and len(reasons) < len(comparison_set.outcome_classes))
            or (has_user_fit and residualized)
            or options.cmi_method != CMI_METHODS[0]
        )
        # The projections are one or two long jobs, so the built-in learners run concurrently.
        is_concurrent = has_learners and not has_user_fit and count_blocks(table) <= 2
        fit, sources, regressions = None, list[SumsByKey](), dict[ResultKey, Regression]()
        with run_in_background(sum_contrasts) if is_concurrent else nullcontext() as wait:
            if has_learners:
                fit = fit_learners(table, comparison_set, options, cross_fitted)
                sources.append(sum_terms(table, fit))
            if regressed:
                regression_sums, regressions = fit_regressions(table, comparison_set, regressed)
                sources.append(regression_sums)
            contrast_sums = wait() if wait else sum_contrasts(fit if has_user_fit else None)
        sources += [{key: contrast.overall} for (key, _), contrast in contrast_sums.items()]
        sums: SumsByKey = {key: {} for key in comparison_set.list_estimable_keys()}
        for source in sources:
            sums |= {key: sums[key] | named_sums for key, named_sums in source.items()}
        return cls(comparison_set, sums, fit, contrast_sums, regressions, reasons)

    def get_comparison(self, key: ResultKey, metric: FittedMetric) -> FittedComparison:
        if self.cross_fit and _CROSS_FITTED in metric.nuisances:
            return self.cross_fit.comparisons[key]
        return self.comparison_set.build_comparison([metric])

    def build_finding(
        self, key: ResultKey, metric: FittedMetric, min_se: Floats | float = 0.0
    ) -> Finding:
        row = self.comparison_set.build_row(key, metric.name)
        reason = self.comparison_set.find_skip_reason(key)
        if _CROSS_FITTED in metric.nuisances:
            reason = reason or self.outcome_skip_reasons.get(key.outcome)
        if reason or metric.name not in self.sums[key]:
            reason = reason or "neither group is in the rows that are scored"
            return Finding(row, NotEstimable(reason))
        comparison, sums = self.get_comparison(key, metric), self.sums[key]
        [note] = (
            metric.caveat(comparison.collect_summaries(sums, metric.name))
            if metric.caveat
            else [None]
        )
        [inference] = comparison.compute_values(sums, metric.name, min_se).to_inferences(
            metric.parity_value
        )
        return Finding(replace(row, note=note), inference)

    def measure_strata(self, table: Dataset, key: ResultKey, metric: FittedMetric) -> PartialResult:
        """Return the findings in each stratum, if `metric` was summed by stratum."""
        contrast = self.contrast_sums.get((key, metric.nuisances[0]))
        if contrast is None or metric.name not in contrast.by_stratum:
            return PartialResult()
        return _measure_strata(table, self.comparison_set, (key, metric), contrast.by_stratum)


def measure_adjusted_metrics(
    table: Dataset, options: AuditOptions, metrics: Sequence[FittedMetric]
) -> PartialResult:
    """Return the results of `metrics` for a table whose groups are known."""
    comparison_set = ComparisonSet.from_table(table)
    metric_keys = comparison_set.list_metric_keys(metrics)
    skipped = {
        (key, metric): Finding(comparison_set.build_row(key, metric.name), NotEstimable(reason))
        for key, metric in metric_keys
        if (reason := comparison_set.find_skip_reason(key))
    }
    if len(skipped) == len(metric_keys):
        return PartialResult(list(skipped.values()))
    if options.explain:
        from evenhand._analyses.attribution.explain import attribute_gaps, resolve_players

        # Resolved now, so that invalid options fail before the learners are fitted.
        players = resolve_players(table, options)
    built_in = [m for m in metrics if m.name != "cmi" or options.cmi_method == CMI_METHODS[0]]
    fit = AuditFit.from_table(table, options, built_in)
    min_errors, learner_notes = dict[MetricKey, Floats](), list[str]()
    if fit.cross_fit and has_user_learner(options):
        min_errors, learner_notes = diagnostics.check_user_learners(table, options, fit.cross_fit)

    def build_finding(key: ResultKey, metric: FittedMetric) -> Finding:
        if fit.cross_fit and metric not in built_in:
            row = replace(comparison_set.build_row(key, metric.name), note=notes.POINT_ONLY)
            return Finding(row, estimate_published_cmi(table, options, fit.cross_fit, key))
        finding = fit.build_finding(key, metric, min_errors.get((key, metric), 0.0))
        scored_fraction = 1 - (options.split or 0) * (_REGRESSION not in metric.nuisances)
        return replace(finding, row=replace(finding.row, n=round(finding.row.n * scored_fraction)))

    findings = {item: skipped.get(item) or build_finding(*item) for item in metric_keys}
    findings = _report_unique_feature(table, findings)
    counts = {
        key: s.overlap_counts
        for (key, kind), s in fit.contrast_sums.items()
        if kind == PAIR_RESIDUALS
    }
    result = PartialResult(list(findings.values()))
    result += diagnostics.run_diagnostics(
        table, comparison_set, fit.cross_fit, counts, options.level
    )
    result += PartialResult(
        [], learner_notes, _describe_adjusted_gaps(table, options, fit, findings)
    )
    if table.strata:
        result = sum((fit.measure_strata(table, *item) for item in metric_keys), result)
        if unstratified := [metric.name for metric in metrics if not metric.is_residualized]:
            result.notes.append(notes.describe_unstratified(unstratified))
    if fit.regressions:
        result.details["regression"] = _describe_regressions(fit, findings)
    if options.explain:
        result += attribute_gaps(table, options, players, findings, fit)
    return result


def measure_membership_metrics(
    table: Dataset, options: AuditOptions, metrics: Sequence[FittedMetric]
) -> PartialResult:
    """Return the results of `metrics` for groups that are known only as probabilities."""
    comparison_set, result = ComparisonSet.from_table(table), PartialResult()
    supported = [
        metric
        for metric in metrics
        if metric.supports_membership and comparison_set.list_estimable_keys()
    ]
    contrast_sums = _sum_contrasts(table, comparison_set, options, supported, None)
    sums = {key: contrast.overall for (key, _), contrast in contrast_sums.items()}
    fit = AuditFit(comparison_set, sums, None, contrast_sums, {}, {})
    if supported:
        result += diagnostics.run_diagnostics(table, comparison_set, None, {}, options.level)
    reason = NotEstimable("it needs each person's group, and not only its probability")
    for key, metric in comparison_set.list_metric_keys(metrics):
        if metric.supports_membership:
            result += PartialResult([fit.build_finding(key, metric)])
            result += fit.measure_strata(table, key, metric)
        else:
            result += PartialResult([Finding(comparison_set.build_row(key, metric.name), reason)])
    return result


def _sum_contrasts(
    table: Dataset,
    comparison_set: ComparisonSet,
    options: AuditOptions,
    metrics: Sequence[FittedMetric],
    user_fit: CrossFit | None,
) -> SumsByContrast:
    if not metrics:
        return {}
    alpha = allocate_alpha(
        options, sum(key.group is not None for key in comparison_set.list_estimable_keys())
    )
    search = None if options.discover is False else (build_feature_schema(table), alpha)
    covariates = build_covariates(table)
    estimator = ResidualEstimator(comparison_set, covariates, metrics, table.strata, search)
    return estimator.sum_table(table, FoldAssignment.from_table(table, options), user_fit)


def _find_sparse_categories(table: Dataset, comparison_set: ComparisonSet) -> dict[int, str]:
    """Return a skip reason for each outcome class that depends on levels too small to cross-fit."""
    if not any(len(feature.levels or ()) > 2 for feature in table.features):
        return {}
    rows = table.largest_partition_rows.expand_counts(TRAINING_ROWS)
    covariates, sqrt_weights = build_covariates(table, rows), rows.sample.sqrt_weights
    return {
        index: notes.describe_fine_category(table.features[feature].name)
        for index, outcome in enumerate(comparison_set.build_targets(rows).outcomes)
        if (feature := find_unlearnable_category(covariates, outcome, sqrt_weights)) is not None
    }


def _report_unique_feature(
    table: Dataset, findings: dict[MetricKey, Finding]
) -> dict[MetricKey, Finding]:
    """If a category has a level for each person, give it as the reason for missing estimates."""
    min_levels = _UNIQUE_RATIO * table.person_count
    names = [feature.name for feature in table.features if len(feature.levels or ()) >= min_levels]
    if not names:
        return findings
    reason = NotEstimable(notes.describe_unique_feature(names[0]))
    return findings | {
        item: replace(finding, inference=reason)
        for item, finding in findings.items()
        if isinstance(finding.inference, NotEstimable)
    }


def _describe_adjusted_gaps(
    table: Dataset, options: AuditOptions, fit: AuditFit, findings: Mapping[MetricKey, Finding]
) -> Details:
    """Return the robustness and the segments of each adjusted gap."""
    gaps = {key: finding for (key, metric), finding in findings.items() if metric is ADJUSTED_GAP}
    if not gaps:
        return {}
    details, segments = Details(robustness=[]), []
    for key, row in zip(gaps, build_rows(list(gaps.values()), options.level), strict=True):
        if (
            row.estimate is not None
            and (contrast := fit.contrast_sums[key, PAIR_RESIDUALS]).variances
        ):
            details["robustness"].append(contrast.variances.describe_robustness(row))
            segments += [(row, segment) for segment in contrast.segments]
    if options.discover is not False:
        details["segments"] = describe_segments(table, options.where, segments)
    return details


def _describe_regressions(fit: AuditFit, findings: Mapping[MetricKey, Finding]) -> list[Regression]:
    """Return each regression, reconciled with any adjusted gap on the same scale."""
    inferences = {(key, metric.name): f.inference for (key, metric), f in findings.items()}
    entries = []
    for key, entry in fit.regressions.items():
        suffix = "_percent" if entry["scale"] == "log" else ""
        regression = inferences.get((key, f"regression_gap{suffix}"))
        adjusted = inferences.get((key, f"adjusted_gap{suffix}"))
        if isinstance(regression, Inference) and isinstance(adjusted, Inference):
            shifts = fit.contrast_sums[key, PAIR_RESIDUALS].shifts
            entry = reconcile_regression(entry, shifts, regression, adjusted)
        entries.append(entry)
    return entries


def _measure_strata(
    table: Dataset, comparison_set: ComparisonSet, metric_key: MetricKey, sums: NamedSums
) -> PartialResult:
    """Return one metric's gap in each stratum, its changes, and the test that it differs."""
    (key, metric), strata = metric_key, table.strata
    assert strata is not None
    comparison = comparison_set.build_comparison([metric])
    evidence, gaps = (
        comparison.collect_summaries(sums, metric.name),
        comparison.compute_values(sums, metric.name),
    )
    sides = [evidence[f"{side} mean"] for side in SIDES]
    sizes, row = (
        np.array([s.sample_count for s in sides]),
        comparison_set.build_row(key, metric.name),
    )
    rows = [
        row.updated(stratum=labels, n=round(size))
        for labels, size in zip(strata.labels, sizes.sum(axis=0).tolist(), strict=True)
    ]
    if "solvable" not in evidence.ratios:
        return compare_strata(strata, rows, gaps)
    is_unsolvable = evidence["solvable"].estimate.value < 0.5
    gaps = gaps.exclude_where(is_unsolvable, "too few people here have a like person")
    if not table.membership:
        unit_counts = np.array([side.effective_units for side in sides])
        gaps = _exclude_small_strata(
            replace(gaps, is_clustered=sides[0].is_clustered), sizes, unit_counts
        )
        gaps = _moderate_variances(gaps, unit_counts)
    # A difference between strata has its own correction for spillover.
    for_changes = _rescale_errors(gaps, evidence["change scale"].estimate.value, 0.0)
    return compare_strata(strata, rows, gaps, metric.parity_value, for_changes)


def _exclude_small_strata(
    gaps: IntervalEstimate, sizes: Floats, unit_counts: Floats
) -> IntervalEstimate:
    """`sizes` and `unit_counts` have shape (2, strata). These reasons precede those of `gaps`."""
    exclusions = (
        (sizes[0] <= 0, "the group has nobody in this stratum"),
        (sizes[1] <= 0, "the reference group has nobody in this stratum"),
        (
            sizes.min(axis=0) < MIN_STRATUM_GROUP_SIZE,
            f"one of the two groups has fewer than {MIN_STRATUM_GROUP_SIZE} people in this stratum",
        ),
        (unit_counts.min(axis=0) < 2, "one of the two groups has too few independent people here"),
        (gaps.is_missing, gaps.reasons),
    )
    gaps = replace(gaps, reasons=None)
    for condition, reason in exclusions:
        gaps = gaps.exclude_where(condition, reason)
    return gaps


def _moderate_variances(gaps: IntervalEstimate, unit_counts: Floats) -> IntervalEstimate:
    """Raise a small stratum's variance toward the pooled one, as for a small group's mean."""
    variance = (gaps.source if isinstance(gaps, TransformedInterval) else gaps).estimate.variance
    size = safe_divide(unit_counts.prod(axis=0), unit_counts.sum(axis=0)) * ~gaps.is_missing
    expected = safe_divide(safe_divide(np.nan_to_num(variance) @ size**2, size.sum()), size)
    extra_variance = compute_pooling_weight(unit_counts.min(axis=0)) * (expected - variance).clip(0)
    return _rescale_errors(gaps, 1.0, extra_variance)


def _rescale_errors(
    gaps: IntervalEstimate, factor: Floats | float, extra_variance: Floats | float
) -> IntervalEstimate:
    """Multiply the errors by `factor`, and add `extra_variance` on the interval's scale."""
    estimate = gaps.estimate.transform(gaps.estimate.value, factor)
    if not isinstance(gaps, TransformedInterval):
        return replace(gaps, estimate=estimate.add_variance(extra_variance))
    slope = safe_divide(gaps.estimate.se, gaps.source.estimate.se)
    source = _rescale_errors(gaps.source, factor, extra_variance)
    return replace(gaps, estimate=estimate.add_variance(extra_variance * slope**2), source=source)
