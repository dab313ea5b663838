"""Residualize each block of rows, and sum the terms of the metrics that are made of residuals.

A metric needs either PAIR residuals, from a fit to the rows of two groups, or POOLED residuals,
from one fit to all groups. Strata use the same fits. Groups that are known only as probabilities
always share one fit.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from evenhand._analyses.adjusted.comparisons import (
    MIN_GROUP_SIZE,
    ComparisonSet,
    NamedSums,
    NuisancesByTarget,
    ResultKey,
    fill_covariates,
)
from evenhand._analyses.adjusted.cross_fitting import CrossFit
from evenhand._analyses.adjusted.diagnostics import ResidualVariances, find_counterparts
from evenhand._analyses.adjusted.partitioning import Block, FoldAssignment, map_blocks
from evenhand._analyses.adjusted.regression import describe_shifts
from evenhand._analyses.breakdown import get_stratum_codes, sum_by_key
from evenhand._analyses.segments.conditions import FeatureSchema
from evenhand._analyses.segments.gaps import AdjustedSegmentGap
from evenhand._analyses.segments.search import SegmentResult, search_segments
from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.membership import Membership
from evenhand._data.rows import Rows, Strata
from evenhand._estimators.membership import MembershipGaps, MembershipInstruments
from evenhand._estimators.nuisance_fit import NuisanceFit, Responses
from evenhand._estimators.residuals import Contrast, ContrastCache
from evenhand._learners.index_models import build_main_effects
from evenhand._linear.covariates import Covariates
from evenhand._metrics.fitted import (
    PAIR_RESIDUALS,
    POOLED_RESIDUALS,
    FittedComparison,
    FittedMetric,
)
from evenhand._metrics.outcome_gaps import ADJUSTED_GAP
from evenhand._parallel import run_jobs
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Sums
from evenhand.details import Shift

# The number of groups whose indicators select the terms of a pooled fit.
_MAX_SELECTING_GROUPS = 4
# An attribute's largest groups, whose comparisons use boosting. In a smaller group's, the bias that
# boosting would remove is small beside the standard error.
_MAX_BOOSTED_GROUPS = 8
# Tukey's fence for far-out values, in interquartile ranges.
_OUTER_FENCE = 3

# A result key, and PAIR or POOLED.
ContrastKey = tuple[ResultKey, str]


@dataclass(frozen=True)
class ContrastSums:
    """One contrast's sums, which add over blocks: `overall`, `by_stratum` and `overlap_counts`.

    The other fields come from the first block alone, which is a large enough random sample.
    """

    overall: NamedSums
    by_stratum: NamedSums = field(default_factory=dict)
    overlap_counts: Floats = field(default_factory=lambda: np.zeros(0))
    shifts: Sequence[Shift] = ()
    segments: Sequence[SegmentResult] = ()
    variances: ResidualVariances | None = None

    def __add__(self, other: ContrastSums) -> ContrastSums:
        return replace(
            self,
            overall=sum_by_key([self.overall, other.overall]),
            by_stratum=sum_by_key([self.by_stratum, other.by_stratum]),
            overlap_counts=self.overlap_counts + other.overlap_counts,
        )


SumsByContrast = dict[ContrastKey, ContrastSums]


@dataclass(frozen=True, eq=False)
class FittedRows:
    """One nuisance `fit` to the rows in `row_mask`, and the `keys` of the contrasts that use it.

    `covariates`, `outcome` and `group_codes` hold only those rows.
    """

    row_mask: Bools
    covariates: Covariates
    outcome: Floats
    group_codes: Ints
    reference: int
    fit: NuisanceFit
    keys: Sequence[ContrastKey]

    def iter_contrasts(self) -> Iterator[tuple[ContrastKey, Contrast]]:
        """Yield one contrast at a time, so that memory does not grow with the groups."""
        cache, is_reference = ContrastCache(), self.group_codes == self.reference
        for key, nuisance in self.keys:
            is_member = self.group_codes == key.group
            contrast = Contrast(self.outcome, is_member, is_reference, self.fit)
            clipped = None if key.group is None else _clip_other_groups(contrast)
            yield (key, nuisance), clipped or replace(contrast, cache=cache)

    @cached_property
    def contrasts(self) -> dict[ContrastKey, Contrast]:
        return dict(self.iter_contrasts())


@dataclass(frozen=True, eq=False)
class ResidualEstimator:
    """Estimates `metrics` on any block, on any worker. `covariates` has no rows.

    `segment_search` holds the columns to search and the error rate of each comparison's search.
    """

    comparison_set: ComparisonSet
    covariates: Covariates
    metrics: Sequence[FittedMetric]
    strata: Strata | None = None
    segment_search: tuple[FeatureSchema, float] | None = None

    def build_comparison(self, key: ResultKey, nuisance: str) -> FittedComparison:
        """Return the comparison of the metrics that match `key` and need `nuisance`."""
        metrics = [m for m in self.metrics if key.matches_metric(m) and nuisance in m.nuisances]
        return self.comparison_set.build_comparison(metrics)

    def sum_table(
        self, table: Dataset, assignment: FoldAssignment, user_fit: CrossFit | None = None
    ) -> SumsByContrast:
        """Sum all scored rows. The predictions of any `user_fit` are candidate regressors."""
        if user_fit:
            add_predictions = partial(_add_predictions, self.comparison_set)
            parts = user_fit.score_parts(table, add_predictions, "Reading")
        else:
            parts = assignment.iter_scored_rows(table)
        if table.membership:
            return sum_by_key(map_blocks(_sum_membership, (self, table.membership), table, parts))
        return sum_by_key(map_blocks(ResidualEstimator._sum_block, self, table, parts))

    def fit_rows(self, rows: Rows) -> Iterator[FittedRows]:
        """Yield the fits to `rows` one at a time, with nothing summed."""
        block = self._prepare_block(Block(rows, is_first=True))
        return filter(None, map(block.fit_task, block.tasks))

    def add_strata(self, covariates: Covariates, rows: Rows) -> Covariates:
        """Return `covariates` with the strata as a category, unless they are a feature already."""
        if self.strata is None or (name := " and ".join(self.strata.columns)) in covariates.names:
            return covariates
        return covariates.add_category(name, rows.values["stratum"])

    def partition_strata(self, rows: Rows, row_mask: Bools | slice) -> Partition | None:
        if self.strata is None:
            return None
        partition = Partition.from_sample(rows.sample.take(row_mask))
        return partition.split_blocks(get_stratum_codes(rows)[row_mask], len(self.strata))

    def _prepare_block(self, block: Block) -> _BlockEstimator:
        covariates = fill_covariates(self.covariates, block.rows, block.rows.responses)
        return _BlockEstimator(self, block.rows, block.is_first, covariates)

    def _sum_block(self, block: Block) -> SumsByContrast:
        estimator = self._prepare_block(block)
        # A pooled fit takes longest, so it starts first.
        keys = sorted(estimator.tasks, key=lambda key: key.group is not None)
        if len(keys) == 1:
            # Outside a job, its folds can use all cores.
            return estimator.sum_task(keys[0])
        outputs = run_jobs(_BlockEstimator.sum_task, estimator, keys, "Targeting")
        sums = dict(zip(keys, outputs, strict=True))
        return sum_by_key(sums[key] for key in estimator.tasks)


@dataclass(frozen=True, eq=False)
class _BlockEstimator:
    """The fits and sums of one block whose groups are known."""

    estimator: ResidualEstimator
    rows: Rows
    is_first: bool
    covariates: Covariates

    @cached_property
    def tasks(self) -> dict[ResultKey, list[ContrastKey]]:
        """The contrasts that each fit serves. A pooled fit has a key with no group."""
        keys = self.estimator.comparison_set.list_estimable_keys()
        tasks: dict[ResultKey, list[ContrastKey]] = {key: [] for key in keys}
        for nuisance in (PAIR_RESIDUALS, POOLED_RESIDUALS):
            for key in keys:
                if self.estimator.build_comparison(key, nuisance).metrics:
                    is_pooled = nuisance == POOLED_RESIDUALS or self._has_only_two_groups(
                        key.attribute
                    )
                    tasks[key._replace(group=None) if is_pooled else key].append((key, nuisance))
        return {key: contrast_keys for key, contrast_keys in tasks.items() if contrast_keys}

    def fit_task(self, task: ResultKey) -> FittedRows | None:
        """Return None if the block has no rows of the groups of `task`."""
        comparison_set, keys = self.estimator.comparison_set, self.tasks[task]
        grouping = comparison_set.attributes[task.attribute].grouping
        codes = self.rows.groups[task.attribute]
        if task.group is None:
            # Groups that are too small to compare would only add outliers.
            row_mask = ~np.isin(
                codes, np.flatnonzero(np.less(grouping.sample_counts, MIN_GROUP_SIZE))
            )
        else:
            row_mask = np.isin(codes, [task.group, grouping.reference_index])
        if not row_mask.any():
            return None
        outcome = comparison_set.get_outcome(self.rows, task.outcome)[row_mask]
        first_key, first_nuisance = keys[0]
        fit = self._fit_nuisances(
            first_key if first_nuisance == PAIR_RESIDUALS else task, outcome, row_mask
        )
        covariates = self.covariates.take(row_mask)
        return FittedRows(
            row_mask, covariates, outcome, codes[row_mask], grouping.reference_index, fit, keys
        )

    def sum_task(self, task: ResultKey) -> SumsByContrast:
        if (fitted := self.fit_task(task)) is None:
            return {}
        sums: SumsByContrast = {}
        for (key, nuisance), contrast in fitted.iter_contrasts():
            if nuisance == PAIR_RESIDUALS:
                sums[key, nuisance] = self._sum_pair(key, contrast, fitted)
            elif key.group is None:
                sums[key, nuisance] = self._sum_checks(key, contrast, fitted)
            else:
                sums[key, nuisance] = self._sum_contrast(key, nuisance, contrast)
        return sums

    def _has_only_two_groups(self, attribute: int) -> bool:
        """Whether the pooled fit of `attribute` is also that of its only pair."""
        groups = self.estimator.comparison_set.attributes[attribute].fitted_groups
        return len(groups) == 2 and bool((self.rows.groups[attribute] >= 0).all())

    @cached_property
    def _controls(self) -> Covariates:
        return self.estimator.add_strata(self.covariates, self.rows)

    def _fit_nuisances(self, key: ResultKey, outcome: Floats, row_mask: Bools) -> NuisanceFit:
        comparison_set = self.estimator.comparison_set
        fitted_groups = comparison_set.attributes[key.attribute].fitted_groups
        groups = fitted_groups[1 : 1 + _MAX_SELECTING_GROUPS] if key.group is None else [key.group]
        if key.group is None and len(fitted_groups) > 2:
            # One group's outliers must not select the terms that every comparison shares.
            outcome = outcome.clip(*_compute_fences(outcome))
        responses = Responses(
            outcome,
            comparison_set.compute_log_outcome(outcome),
            1.0 * (self.rows.groups[key.attribute][row_mask, None] == np.array(groups)),
            *self._get_user_predictions(key, groups, row_mask),
            self.estimator.partition_strata(self.rows, row_mask),
        )
        can_boost = key.group is None or key.group in fitted_groups[:_MAX_BOOSTED_GROUPS]
        sample = self.rows.sample.take(row_mask)
        return NuisanceFit.fit(self._controls.take(row_mask), responses, sample, can_boost)

    def _get_user_predictions(
        self, key: ResultKey, groups: Sequence[int], row_mask: Bools
    ) -> tuple[Floats | None, Floats | None]:
        """Return the predictions of the outcome and of `groups` that `_add_predictions` stored."""
        values, prefix = self.rows.values, f"propensity {key.attribute}"
        if (mean := values.get(f"mean {key.outcome}")) is None:
            return None, None
        propensities = np.column_stack([values[f"{prefix} {group}"] for group in groups])
        if key.group is not None:
            reference = self.estimator.comparison_set.attributes[
                key.attribute
            ].grouping.reference_index
            propensities = propensities / (propensities + values[f"{prefix} {reference}"][:, None])
        return mean[row_mask], propensities[row_mask]

    def _sum_contrast(self, key: ResultKey, nuisance: str, contrast: Contrast) -> ContrastSums:
        comparison = self.estimator.build_comparison(key, nuisance)
        overall = comparison.compute_sums(
            contrast, Partition.from_sample(contrast.fit.residualizer.sample)
        )
        if (strata := contrast.fit.responses.strata) is None:
            return ContrastSums(overall)
        stratified = contrast.stratify(strata)
        by_stratum = comparison.compute_sums(stratified, strata)
        spillover_terms = stratified.spillover.build_terms(stratified.equation)
        by_stratum["spillover", 0] = Sums.from_ratios(spillover_terms, strata)
        return ContrastSums(overall, by_stratum)

    def _sum_pair(self, key: ResultKey, pair: Contrast, fitted: FittedRows) -> ContrastSums:
        """Return the sums with the pair's overlap and, for the first block, its diagnostics."""
        values, covariates = self.rows.values, fitted.covariates
        person_codes = values["person"][fitted.row_mask] if "person" in values else None
        has_counterpart, overlap_counts = find_counterparts(pair, covariates, person_codes)
        pair = replace(pair, counterparts=has_counterpart)
        sums = replace(self._sum_contrast(key, PAIR_RESIDUALS, pair), overlap_counts=overlap_counts)
        if not self.is_first:
            return sums
        sums = replace(sums, shifts=describe_shifts(pair.fit, self._controls.names))
        if ADJUSTED_GAP not in self.estimator.metrics:
            return sums
        variances = ResidualVariances.from_pair(pair, covariates)
        return replace(sums, segments=self._search_segments(pair, covariates), variances=variances)

    def _search_segments(self, pair: Contrast, covariates: Covariates) -> list[SegmentResult]:
        if self.estimator.segment_search is None:
            return []
        columns, alpha = self.estimator.segment_search
        comparison_set, sample = self.estimator.comparison_set, pair.fit.residualizer.sample
        if sample.counts is None or not comparison_set.is_binary:
            # Copies of a row, or people who share one amount, are one independent unit.
            sample = Sample(sample.row_count, sample.sample_weight, None, covariates.units)
        gap = AdjustedSegmentGap(pair, sample, comparison_set.is_binary, comparison_set.log_base)
        return search_segments(gap, columns, covariates.values, alpha)

    def _sum_checks(self, key: ResultKey, contrast: Contrast, fitted: FittedRows) -> ContrastSums:
        """Sum the checks that a cross-fitted metric of all groups computes from residuals."""
        groups = self.estimator.comparison_set.attributes[key.attribute].fitted_groups
        members = [fitted.group_codes == group for group in groups]
        partition, sums = Partition.from_sample(fitted.fit.residualizer.sample), NamedSums()
        for name, metric in self.estimator.build_comparison(key, POOLED_RESIDUALS).metrics.items():
            if metric.residualized_checks:
                checks = metric.residualized_checks(replace(contrast, group=members[0]), members)
                for index, terms in enumerate(checks):
                    sums[name, "residuals", index] = Sums.from_ratios(terms, partition)
        return ContrastSums(sums)


def _sum_membership(shared: tuple[ResidualEstimator, Membership], block: Block) -> SumsByContrast:
    """Return the sums of one block whose groups are known only as probabilities."""
    (estimator, membership), rows = shared, block.rows
    comparison_set, sums = estimator.comparison_set, SumsByContrast()
    unmixed, reference = membership.unmix_rows(rows), membership.grouping.reference_index
    members = unmixed.weights
    names: list[Hashable] = [metric.name for metric in estimator.metrics]
    responses = np.column_stack([rows.responses, members.T])
    covariates = estimator.add_strata(fill_covariates(estimator.covariates, rows, responses), rows)
    main_effects = build_main_effects(covariates) if len(members) > 2 else None
    groups = np.delete(members, reference, axis=0).T
    layouts = Partition.from_sample(rows.sample), estimator.partition_strata(rows, slice(None))
    partitions = [
        replace(partition, estimated_membership=unmixed) for partition in layouts if partition
    ]
    for index in range(len(comparison_set.outcome_classes)):
        outcome = comparison_set.get_outcome(rows, index)
        log_outcome = comparison_set.compute_log_outcome(outcome)
        fit = NuisanceFit.fit(covariates, Responses(outcome, log_outcome, groups), rows.sample)
        instruments = MembershipInstruments(fit.residualizer, members, reference, main_effects)
        solutions = [MembershipGaps(instruments, partition, fit) for partition in partitions]
        for key in comparison_set.list_estimable_keys():
            if key.outcome == index and key.group is not None:
                named = [dict.fromkeys(names, gaps.sum_terms(key.group)) for gaps in solutions]
                sums[key, PAIR_RESIDUALS] = ContrastSums(
                    named[0], named[-1] if estimator.strata else {}
                )
    return sums


def _add_predictions(
    comparison_set: ComparisonSet, rows: Rows, nuisances: NuisancesByTarget
) -> Rows:
    """Return `rows` with the predictions among their values, to follow them into any block."""
    values = dict(rows.values)
    for (outcome, attribute), predictions in nuisances.items():
        values[f"mean {outcome}"] = predictions.mean
        for index, group in enumerate(comparison_set.attributes[attribute].fitted_groups):
            values[f"propensity {attribute} {group}"] = predictions.propensities[index]
    return replace(rows, values=values)


def _compute_fences(outcome: Floats) -> tuple[float, float]:
    low, high = np.quantile(outcome, [0.25, 0.75])
    margin = _OUTER_FENCE * (high - low) or np.inf
    return low - margin, high + margin


def _clip_other_groups(contrast: Contrast) -> Contrast | None:
    """Return `contrast` with the outliers of other groups winsorized, or None if there are none.

    An outlier lies beyond the fences and beyond every amount of the two groups. It is reduced until
    its residual is within the range of theirs.
    """
    outcome, in_pair = contrast.outcome, contrast.group | contrast.reference
    if in_pair.all() or not in_pair.any():
        return None
    low, high = _compute_fences(outcome)
    clipped = outcome.clip(min(low, outcome[in_pair].min()), max(high, outcome[in_pair].max()))
    if np.array_equal(clipped, outcome):
        return None
    residual = contrast.residualize(clipped)
    excess = residual - residual.clip(residual[in_pair].min(), residual[in_pair].max())
    return replace(contrast, outcome=clipped - excess * (clipped != outcome))
