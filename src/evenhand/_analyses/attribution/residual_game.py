"""The game of the metrics that are made of residuals: one for each nuisance fit of the audit.

That fit selects the terms, and their cross-products are summed once. A subset solves the part of
those that its features make, so it absorbs every level of its categories.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from evenhand._analyses.adjusted.comparisons import ComparisonSet, MetricKey, build_covariates
from evenhand._analyses.adjusted.partitioning import (
    SMALL_LEVEL_FRACTION,
    FoldAssignment,
    get_largest_category,
)
from evenhand._analyses.adjusted.residualized import FittedRows, ResidualEstimator
from evenhand._analyses.attribution.shapley import Game, SubsetValue, SubsetValues
from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._estimators.nuisance_fit import NuisanceFit
from evenhand._estimators.residuals import Contrast, ContrastCache
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import (
    FixedEffects,
    LevelBlock,
    LevelSolver,
    build_level_matrix,
    encode_levels,
)
from evenhand._linear.projection import Projection
from evenhand._linear.selection import Term
from evenhand._metrics.fitted import FittedMetric, MetricSummaries
from evenhand._options import AuditOptions
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Sums

# Rows times subsets times comparisons, within these limits on the rows.
_MAX_COST, _ROW_LIMITS = 20_000_000, (20_000, 250_000)
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
# A number that is linear given the others may need its curve alone. Each gets this many terms, if
# all of them together take no more than this proportion of the rows.
_CURVE_COUNT, _CURVE_FRACTION = 4, 0.02
_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class ResidualGame(Game):
    comparison_set: ComparisonSet
    fitted: FittedRows
    projector: _SubsetProjector
    partition: Partition

    def evaluate_subset(self, feature_mask: Bools) -> SubsetValues:
        fit = self.fitted.fit.restrict(Projection(_Subspace(self.projector, feature_mask)))
        return self._evaluate_fit(fit, is_empty=not feature_mask.any())

    def evaluate_audit_fit(self) -> SubsetValues:
        return self._evaluate_fit(self.fitted.fit, is_empty=False)

    def _evaluate_fit(self, fit: NuisanceFit, is_empty: bool) -> SubsetValues:
        # Contrasts that share a cache in the audit share a new one here.
        caches = defaultdict[ContrastCache, ContrastCache](ContrastCache)
        contrasts = {
            key: replace(contrast, fit=fit, cache=caches[contrast.cache])
            for key, contrast in self.fitted.contrasts.items()
        }
        sums: dict[Hashable, Sums] = {}
        values: SubsetValues = []
        for key, metric in self.metric_keys:
            contrast = contrasts[key, metric.nuisances[0]]
            if is_empty:
                values.append(self._evaluate_baseline(metric, contrast))
                continue
            if (key, metric.terms) not in sums:
                sums[key, metric.terms] = Sums.from_ratios(
                    metric.terms(contrast, None), self.partition, True
                )
            comparison = self.comparison_set.build_comparison([metric])
            evidence = MetricSummaries(sums[key, metric.terms], None, comparison)
            values.append(SubsetValue(self.sketch_influence(metric.combine(evidence)[0])))
        return values

    def _evaluate_baseline(
        self, metric: FittedMetric, contrast: Contrast
    ) -> SubsetValue | NotEstimable:
        """Return the value with no features, unless the rows hold too few of either group."""
        comparison = self.comparison_set.build_comparison([metric])
        contrast = replace(contrast, counterparts=np.ones(len(contrast.outcome), dtype=bool))
        evidence = comparison.collect_summaries(
            comparison.compute_sums(contrast, self.partition, True), metric.name
        )
        assert metric.combine_without_features is not None
        estimate = metric.combine_without_features(evidence)
        interval = metric.interval(estimate, evidence)
        if interval.is_missing.any():
            return NotEstimable(interval.reasons[0])
        return SubsetValue(self.sketch_influence(estimate[0]))


def iter_residual_games(
    table: Dataset,
    comparison_set: ComparisonSet,
    options: AuditOptions,
    metric_keys: Sequence[MetricKey],
    subset_count: int,
) -> Iterator[ResidualGame]:
    """Yield one game at a time, so that memory does not grow with the groups."""
    assignment, key_count = FoldAssignment.from_table(table, options), len(dict(metric_keys))
    max_rows = np.clip(_MAX_COST / subset_count / key_count, *_ROW_LIMITS)
    row_count = max(table.row_count, table.sample_count * assignment.rows_per_person)
    fraction = max_rows / row_count / (1 - (options.split or 0))
    parts = enumerate(assignment.iter_scored_rows(table))
    samples = [_sample_part(table, rows, fraction, (options.seed, index)) for index, rows in parts]
    rows = Rows.concatenate([rows for rows, _ in samples])
    levels = np.concatenate([levels for _, levels in samples])
    sample_size = rows.sample.row_count if fraction < 1 else None
    metrics = list(dict.fromkeys(metric for _, metric in metric_keys))
    for fitted in ResidualEstimator(comparison_set, build_covariates(table), metrics).fit_rows(
        rows
    ):
        if keys := [(k, m) for k, m in metric_keys if (k, m.nuisances[0]) in fitted.contrasts]:
            sample = fitted.fit.residualizer.sample
            partition = Partition.from_sample(sample)
            if fraction < 1 and partition.clusters is None:
                # Each sampling unit is a cluster: a whole level, or a row with all its people.
                codes = levels[fitted.row_mask]
                units = np.where(codes < 0, np.arange(len(codes)), len(codes) + codes)
                partition = replace(partition, clusters=encode_levels(units))
            projector = _SubsetProjector(fitted.covariates, fitted.fit.terms, sample.sqrt_weights)
            yield ResidualGame(keys, sample_size, comparison_set, fitted, projector, partition)


def _sample_part(
    table: Dataset, rows: Rows, fraction: float, seed: tuple[int, int]
) -> tuple[Rows, Ints]:
    """Return a `fraction` of `rows`, and for each the level that was sampled whole, or -1."""
    levels = np.full(rows.sample.row_count, -1)
    if fraction >= 1:
        return rows, levels
    draws = np.random.default_rng(seed).random(rows.sample.row_count)
    if rows.sample.clusters is not None:
        draws = np.random.default_rng(seed[0]).random(table.row_count)[rows.sample.clusters]
    elif (codes := get_largest_category(table, rows)) is not None:
        levels = np.where(codes * fraction * SMALL_LEVEL_FRACTION >= 1, codes, -1).astype(int)
        draws = np.where(levels < 0, draws, (levels + seed[0]) * _INVERSE_GOLDEN_RATIO % 1)
    return rows.take(draws < fraction), levels[draws < fraction]


class _SubsetProjector:
    """All terms, blocks of levels before dense columns, and their Gram matrix.

    `term_features`, of shape (terms, features), marks the features that each term is made of.
    """

    def __init__(self, covariates: Covariates, terms: Sequence[Term], sqrt_weights: Floats) -> None:
        self.sqrt_weights, row_count = sqrt_weights, len(sqrt_weights)
        main_terms = list(_iter_main_terms(covariates))
        terms = [*main_terms, *(term for term in terms if not _is_duplicate(term, main_terms))]
        blocks = [term for term in terms if term.block is not None]
        columns = [term for term in terms if term.column is not None]
        features = range(len(covariates.names))
        self.term_features = np.array([np.isin(features, t.features) for t in (*blocks, *columns)])
        self.blocks = [term.block for term in blocks if term.block is not None]
        self.sizes = [block.size for block in self.blocks]
        self.sparse = build_level_matrix(self.blocks, self.sizes, sqrt_weights).T.tocsr()
        self.dense = np.reshape([term.column for term in columns], (-1, row_count)) * sqrt_weights
        cross = sparse.csr_array(self.sparse @ self.dense.T)
        products = sparse.csr_array(self.dense @ self.dense.T)
        self.gram = sparse.block_array(
            [[self.sparse @ self.sparse.T, cross], [cross.T, products]], format="csr"
        )


class _Subspace(FixedEffects):
    """The span of the terms that use only the features in `feature_mask`."""

    def __init__(self, projector: _SubsetProjector, feature_mask: Bools) -> None:
        blocks = projector.blocks
        is_allowed = np.asarray(projector.term_features @ ~feature_mask == 0)
        sizes = np.multiply(projector.sizes, [block.values is None for block in blocks])
        largest = int(np.argmax(sizes * is_allowed[: len(blocks)]))
        widths = [*projector.sizes, *[1] * len(projector.dense)]
        term_indices = np.repeat(np.arange(len(is_allowed)), widths)
        others = np.flatnonzero(is_allowed[term_indices] & (term_indices != largest))
        kept = np.append(np.flatnonzero(term_indices == largest), others)
        self._solver = LevelSolver(projector.gram[kept][:, kept], sizes[largest], _TOLERANCE)
        self.sqrt_weights, self.rank = projector.sqrt_weights, self._solver.rank
        self.leading = [blocks[largest]] + [
            block
            for block, allowed in zip(blocks, is_allowed, strict=False)
            if allowed
            and block.values is not None
            and np.array_equal(block.levels, blocks[largest].levels)
        ]
        self._order = np.arange(len(kept))
        levels = projector.sparse[kept[term_indices[kept] < len(blocks)]]
        self.matrix = _StackedMatrix(levels, projector.dense[is_allowed[len(blocks) :]])
        self.transposed = self.matrix.T


@dataclass(frozen=True, eq=False)
class _StackedMatrix:
    """A matrix of shape (rows, terms), stored transposed: sparse `levels`, then `dense` terms."""

    levels: sparse.csr_array
    dense: Floats
    is_transposed: bool = False

    @property
    def T(self) -> _StackedMatrix:
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, rows: slice) -> _StackedMatrix:
        return _StackedMatrix(self.levels[:, rows], self.dense[:, rows])

    def __matmul__(self, other: Floats) -> Floats:
        if self.is_transposed:
            return np.vstack([self.levels @ other, self.dense @ other])
        level_part, dense_part = np.split(other, [self.levels.shape[0]])
        return np.asarray(self.levels.T @ level_part + self.dense.T @ dense_part)


def _is_duplicate(term: Term, others: Sequence[Term]) -> bool:
    return term.column is not None and any(
        other.features == term.features
        and other.column is not None
        and np.allclose(other.column, term.column, atol=1e-4)
        for other in others
    )


def _iter_main_terms(covariates: Covariates) -> Iterator[Term]:
    """Yield the constant, each category's levels, and each number's line and first curves."""
    row_count, numbers = len(covariates.values), covariates.numbers
    yield Term((), block=LevelBlock(np.zeros(row_count, dtype=np.intp)))
    for feature in covariates.categories:
        yield Term((feature,), block=LevelBlock(covariates.get_levels(feature)))
    curve_count = min(_CURVE_COUNT, int(_CURVE_FRACTION * row_count / max(len(numbers), 1)))
    for feature in numbers:
        curves = covariates.get_basis(feature).build_nonlinear_curves(curve_count)
        for column in (*covariates.build_linear_columns([feature]).T, *curves):
            yield Term((feature,), column)
