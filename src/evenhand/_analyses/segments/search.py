"""Search for the rules under which a gap differs, adjusting for every rule that could be tried.

A beam search only proposes rules. Each proposal is tested at its own fraction of the error rate,
which is fixed in advance for every rule, so tests and intervals are valid however it was proposed
(Genovese, Roeder and Wasserman, 2006, "False discovery control with p-value weighting").
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from evenhand._analyses.breakdown import map_parts
from evenhand._analyses.group_sums import SumRequest
from evenhand._analyses.segments import MIN_SEGMENT_GROUP_SIZE
from evenhand._analyses.segments.conditions import (
    ConditionIndex,
    Conjunction,
    FeatureSchema,
    match_rule,
)
from evenhand._analyses.segments.gaps import ModelSegmentGap, SegmentGap
from evenhand._arrays import Bools, Floats, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._options import AuditOptions
from evenhand._results.document import Row, describe_subject
from evenhand._stats.intervals import IntervalEstimate
from evenhand._stats.sampling import Sample, create_subsampling_rng, subsample_rows
from evenhand.details import Estimated, Segment

MODEL_GAPS = ("selection_rate_gap", "fpr_gap", "fnr_gap", "tpr_gap", "bias_gap", "mae_gap")

_MAX_MODEL_ROWS, _MAX_MODEL_CELLS = 500_000, 20_000_000
_MAX_PROPOSAL_ROWS = 100_000
# The fractions of the error rate that go to rules of one, two and three conditions.
_ALPHA_SPENDING = 0.25, 0.45, 0.3
# Adjacent cuts give nearly the same rule, so the full penalty would favour short rules.
_PENALTY_FACTOR = 0.8
_MAX_SEGMENTS, _BEAM_WIDTH, _MAX_TESTS = 3, 10, 3
# A segment with a larger proportion of the people is better described by its complement.
_MAX_SEGMENT_PROPORTION = 2 / 3
# The proportion of a segment's people that earlier segments may also contain.
_MAX_OVERLAP = 1 / 4


class SegmentResult(NamedTuple):
    """`inside` and `outside` follow `SegmentGap.estimate_gaps`. `p_value` is search-adjusted."""

    rule: Conjunction
    p_value: float
    inside: list[Estimated]
    outside: list[Estimated]


def build_feature_schema(table: Dataset) -> FeatureSchema:
    return FeatureSchema(table.features, table.date_columns, table.display_names)


def allocate_alpha(options: AuditOptions, search_count: int) -> float:
    """Return one search's part of the audit's error rate, half of which goes to any model."""
    searches_model = options.discover and options.prediction is not None
    return (1 - options.level) / max(search_count, 1) / (2 if searches_model else 1)


def search_segments(
    gap: SegmentGap, schema: FeatureSchema, features: Floats, alpha: float
) -> list[SegmentResult]:
    """Return the significant segments. `features` has shape (rows, features).

    Each is searched for among the rows outside the earlier ones, which keeps them distinct.
    """
    row_count, counts = len(features), gap.sample.sample_count
    fraction, rows = (
        min(_MAX_PROPOSAL_ROWS / row_count, 1.0),
        subsample_rows(row_count, _MAX_PROPOSAL_ROWS),
    )
    subsample = np.asfortranarray(features[rows])
    index = ConditionIndex.from_features(schema, subsample, counts[rows])
    if not index.conditions:
        return []
    group_counts = np.column_stack([counts * mask for mask in gap.group_masks])
    accepted: list[tuple[Conjunction, Bools, float]] = []
    remaining = np.ones(row_count, dtype=bool)
    while len(accepted) < _MAX_SEGMENTS:
        terms = np.hstack([group_counts[rows], gap.compute_terms(remaining)[rows]])
        terms = np.ascontiguousarray(terms * remaining[rows, None])
        for rule in _BeamSearch(gap, index, subsample, terms, alpha, fraction).propose_rules():
            matches = match_rule(rule, features)
            z = _test_rule(gap, matches, remaining)
            if 2 * ndtr(-z) < alpha * _compute_prior(index, rule):
                accepted.append((rule, matches, z))
                remaining = remaining & ~matches
                break
        else:
            break
    segments: list[SegmentResult] = []
    for rule, matches, z in accepted:
        rule_alpha = alpha * _compute_prior(index, rule)
        bias = _estimate_selection_bias(z, -ndtri(rule_alpha / 2))
        scales = gap.estimate_gaps(matches, remaining)
        shrunk = (_shrink_gaps(gaps, 1 - rule_alpha, bias) for gaps in scales)
        inside, outside = map(list, zip(*shrunk, strict=True))
        # All segments are compared with the same remaining rows, which get one estimate.
        outside = segments[0].outside if segments else outside
        p_value = float(2 * ndtr(-z) * alpha / rule_alpha)
        segments.append(SegmentResult(rule, p_value, inside, outside))
    return segments


def search_model_segments(
    table: Dataset, options: AuditOptions, requests: Sequence[SumRequest]
) -> list[Segment]:
    """Search each of the `MODEL_GAPS` of each model, on a random sample of a long table."""
    fraction = min(_MAX_MODEL_ROWS, _MAX_MODEL_CELLS / len(table.features)) / table.row_count
    rng, parts = create_subsampling_rng(), (load_part() for load_part in table.row_loaders)
    rows = Rows.concatenate(
        [part.take(rng.random(part.sample.row_count) < fraction) for part in parts]
    )
    searches = [
        (request, metric, index, grouping, group)
        for request in requests
        for metric in request.metrics
        if metric.name in MODEL_GAPS
        # tpr_gap is the negative of fnr_gap.
        and not (metric.name == "tpr_gap" and "fnr" in request.source_metrics)
        for index, grouping in enumerate(table.groupings)
        for group, size in enumerate(grouping.sample_counts)
        if group != grouping.reference_index and size >= 2 * MIN_SEGMENT_GROUP_SIZE
    ]
    alpha, schema, results = allocate_alpha(options, len(searches)), build_feature_schema(table), []
    for request, metric, index, grouping, group in searches:
        pair = rows.take(np.isin(rows.groups[index], [group, grouping.reference_index]))
        is_member = pair.groups[index] == group
        gap = ModelSegmentGap(
            metric.source, request.read_observations(pair)[0], is_member, pair.sample
        )
        labels = grouping.labels[group], grouping.labels[grouping.reference_index]
        row = Row(metric.name, grouping.columns, *labels)
        row = replace(row, outcome_class=request.outcome_class, model=request.model)
        results += [(row, result) for result in search_segments(gap, schema, pair.features, alpha)]
    return describe_segments(table, options.where, results)


def describe_segments(
    table: Dataset, where: str | None, results: Sequence[tuple[Row, SegmentResult]]
) -> list[Segment]:
    """Return the entries of `details["segments"]`, from each gap's row and search result.

    A rule includes the audit's `where`, so that it selects the same people from the input.
    """
    if not results:
        return []
    count_matches = partial(_count_matches, [result.rule for _, result in results])
    sizes = np.sum(list(map_parts(table.row_loaders, count_matches, "Counting")), axis=0)
    segments: list[Segment] = []
    for (row, result), size in zip(results, sizes.tolist(), strict=True):
        columns, expression, text = build_feature_schema(table).format_rule(result.rule)
        segments.append(
            {
                **describe_subject(row),
                **result.inside[0],
                "metric": row.metric,
                "columns": columns,
                "rule": f"({where}) and {expression}" if where else expression,
                "text": text,
                "n": round(size),
                "p_value": result.p_value,
                "percent": result.inside[1] if result.inside[1:] else None,
                "rest": result.outside[0],
                "rest_percent": result.outside[1] if result.outside[1:] else None,
            }
        )
    return sort_segments(segments)


def sort_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Return `segments` by ascending p-value."""
    return sorted(segments, key=lambda segment: segment["p_value"])


def _count_matches(rules: Sequence[Conjunction], rows: Rows) -> Floats:
    masks = (match_rule(rule, rows.features) for rule in rules)
    return np.concatenate([rows.count_persons(mask - 1, 1) for mask in masks])


def _compute_prior(index: ConditionIndex, rule: Conjunction, added_count: int = 0) -> float:
    """Return a rule's fraction of the error rate, without the priors of `added_count` additions."""
    length = len(rule) + added_count
    prior = math.prod(index.priors[condition.feature] for condition in rule)
    return float(_ALPHA_SPENDING[length - 1] * math.factorial(length) * prior)


def _test_rule(gap: SegmentGap, matches: Bools, remaining: Bools) -> float:
    """Return the absolute z of a rule, or 0 if it has too much overlap or too small a group."""
    inside, outside, overlap = matches & remaining, ~matches & remaining, matches & ~remaining
    if (
        gap.sample.sample_count[overlap].sum()
        > _MAX_OVERLAP * gap.sample.sample_count[matches].sum()
    ):
        return 0.0
    cells = (side & group for side in (inside, outside) for group in gap.group_masks)
    if any(_count_units(gap.sample, cell) < MIN_SEGMENT_GROUP_SIZE for cell in cells):
        return 0.0
    z = abs(gap.test_difference(inside, outside))
    # The estimate is reported for all rows that match, so they must differ too.
    return min(z, abs(gap.test_difference(matches, outside))) if overlap.any() else z


def _count_units(sample: Sample, row_mask: Bools) -> float:
    """Count clusters if there are any, since a cluster may be one person, and otherwise people."""
    if sample.clusters is not None:
        return float(np.count_nonzero(np.bincount(sample.clusters[row_mask])))
    return float(sample.sample_count @ row_mask)


class _Candidate(NamedTuple):
    """`score` is the penalised z². `critical_ratio` is z² over the critical value of its test."""

    score: float
    critical_ratio: float
    rule: Conjunction
    is_positive: bool
    is_small: bool


@dataclass(frozen=True, eq=False)
class _BeamSearch:
    """A search on a `fraction` of the rows. The first two `terms` count each group's people."""

    gap: SegmentGap
    index: ConditionIndex
    features: Floats
    terms: Floats
    alpha: float
    fraction: float

    def propose_rules(self) -> list[Conjunction]:
        candidates: list[_Candidate] = []
        parents: list[Conjunction] = [()]
        for _ in _ALPHA_SPENDING:
            candidates += (children := self._extend_rules(parents))
            if not (parents := _select_rules(children, _BEAM_WIDTH)):
                break
        # An early cut was selected without the later conditions, so each is selected again.
        for _ in range(2):
            best = max((candidate for candidate in candidates if candidate.is_small), default=None)
            if best is None or len(best.rule) < 2 or best.critical_ratio < 0.7:
                break
            rule = best.rule
            candidates += self._extend_rules([rule[:i] + rule[i + 1 :] for i in range(len(rule))])
        # Screening is approximate, so rules just below the critical value are tested too.
        eligible = [item for item in candidates if item.is_small and item.critical_ratio > 0.8]
        return _select_rules(eligible, _MAX_TESTS)

    def _extend_rules(self, parents: list[Conjunction]) -> list[_Candidate]:
        """Return the best rules that add one condition to one of `parents`, all of one length."""
        conditions = self.index.conditions
        masks = (match_rule(parent, self.features)[:, None] for parent in parents)
        inside = np.vstack([self.index.sum_terms(self.terms * mask) for mask in masks]).T
        total = self.terms.sum(axis=0)[:, None]
        min_sizes = np.minimum(inside[:2], total[:2] - inside[:2]).min(axis=0)
        feasible = np.flatnonzero(min_sizes >= MIN_SEGMENT_GROUP_SIZE)
        inside = np.ascontiguousarray(inside[:, feasible])
        z, is_wider = self.gap.screen_rules(inside[2:], (total - inside)[2:])
        is_small = inside[:2].sum(axis=0) <= _MAX_SEGMENT_PROPORTION * total[:2].sum()
        parent, added = np.divmod(feasible, len(conditions))
        feature = np.array([condition.feature for condition in conditions])[added]
        alphas = [self.alpha * _compute_prior(self.index, rule, 1) for rule in parents]
        critical = ndtri(np.outer(alphas, self.index.priors) / 2)[parent, feature] ** 2
        # A condition ties with its complement, and the side with the wider gap wins the tie.
        scores = z**2 / self.fraction * (1 + 1e-6 * is_wider) - _PENALTY_FACTOR * critical
        keys = ((parent * self.features.shape[1] + feature) * 2 + (z > 0)) * 2 + is_small
        order = np.argsort(-scores, kind="stable")
        best = order[np.sort(np.unique(keys[order], return_index=True)[1])][: 6 * _BEAM_WIDTH]
        return [
            _Candidate(
                scores[i],
                z[i] ** 2 / self.fraction / critical[i],
                tuple(sorted({*parents[parent[i]], conditions[added[i]]})),
                z[i] > 0,
                is_small[i],
            )
            for i in best.tolist()
        ]


def _select_rules(candidates: list[_Candidate], count: int) -> list[Conjunction]:
    """Return the `count` best rules, with at most one for each set of features and sign."""
    best: dict[tuple[int, ...], Conjunction] = {}
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        features = (condition.feature for condition in candidate.rule)
        best.setdefault((candidate.is_positive, *features), candidate.rule)
    return list(best.values())[:count]


def _estimate_selection_bias(z: float, critical: float) -> float:
    """Return the winner's curse: the proportion of `z` that is due to exceeding `critical`.

    It uses the mean of the conditional likelihood (Ghosh, Zou and Wright, 2008, "Estimating odds
    ratios in genome scans: an approximate conditional likelihood approach").
    """
    means = z + np.linspace(-8, 8, 161)
    power = ndtr(means - critical) + ndtr(-means - critical)
    likelihood = np.exp(-np.square(means - z) / 2) / power
    return max(1 - float(np.average(means, weights=likelihood)) / z, 0.0)


def _shrink_gaps(gaps: IntervalEstimate, level: float, bias: float) -> Iterator[Estimated]:
    """Remove the proportion `bias` of the two gaps' difference, split by their variances."""
    values, variances = gaps.estimate.value, gaps.estimate.variance
    values = values - bias * safe_divide(variances, variances.sum()) * (values - values[::-1])
    for value, low, high in zip(values, *gaps.compute_bounds(level), strict=True):
        yield Estimated(estimate=float(np.clip(value, low, high)), low=float(low), high=float(high))
