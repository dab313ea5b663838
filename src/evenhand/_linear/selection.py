"""The curves, products, steps and blocks of levels that join the plain regression.

A search on all rows would read each row's own outcome. Where the gap varies, that outcome holds the
row's own group, and the estimate drifts with every term. So a term is either free, which means
added without looking at any target, or significant in every fold's training rows: whichever row is
considered, rows outside its fold chose the term. The targets are the outcome and the groups, as in
Belloni, Chernozhukov and Hansen (2014), "Inference on treatment effects after selection among
high-dimensional controls".
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import LevelBlock, cross_levels, run_level_test
from evenhand._linear.projection import Projection

# Free terms take at most this proportion of the residual degrees of freedom. Many more would give
# extreme rows high leverage, and so too little weight in a gap that varies.
_FREE_FRACTION, _MAX_FREE_TERMS, _FREE_CURVE_COUNT = 0.05, 30, 4
_MAX_ROUNDS, _MAX_TERMS_PER_ROUND = 3, 12
_MAX_BLOCK_CANDIDATES, _MAX_CELL_FEATURES, _MAX_DISCRETE_LEVELS = 24, 5, 12
_MIN_RESIDUAL_FRACTION = 0.25
# The group alone can select a block of up to this proportion of the degrees of freedom.
_SMALL_BLOCK_FRACTION = 0.02
_CUT_COUNT, _BIN_COUNT = 3, 256
# A cut that was chosen early is chosen again, given the later ones.
_PASS_COUNT = 3


class Term(NamedTuple):
    """A function of some `features`: one dense `column`, or else a `block` of levels."""

    features: tuple[int, ...]
    column: Floats | None = None
    block: LevelBlock | None = None


@dataclass(frozen=True, eq=False)
class Specification:
    """A projection, the `terms` added to it, and each term's entry in `shifts`.

    `responses` has shape (rows, 2): the outcome and the group, standardised and weighted. A shift
    is the change in the first's coefficient on the second, and `residuals` are theirs.
    """

    projection: Projection
    responses: Floats
    residuals: Floats
    terms: Sequence[Term] = ()
    shifts: Sequence[float] = ()

    @classmethod
    def from_projection(cls, projection: Projection, responses: Floats) -> Specification:
        return cls(projection, responses, projection.compute_residuals(responses))

    @property
    def coefficient(self) -> float:
        outcome, group = self.residuals.T
        return float(outcome @ group / (group @ group + 1e-9))

    def add_columns(self, terms: Sequence[Term]) -> Specification:
        """Add dense terms. The omitted-variable formula divides the shift among them: Gelbach
        (2016), "When do covariates matter? And which ones, and how much?"."""
        if not terms:
            return self
        columns = [term.column for term in terms if term.column is not None]
        candidates = self.projection.evaluate_candidates(columns, self.residuals)
        extended = self._replace_projection(
            self.projection.add_candidates(candidates, np.arange(len(terms)))
        )
        if extended is self:
            return self
        scale = safe_divide(1.0, np.sqrt(candidates.products.diagonal()))
        scores, group = candidates.scores * scale[:, None], self.residuals[:, 1]
        gram = candidates.gram * np.outer(scale, scale) + 1e-8 * np.eye(len(terms))
        slopes = np.linalg.solve(gram, scores @ [1, -extended.coefficient])
        shifts = (-slopes * scores[:, 1] / (group @ group + 1e-9)).tolist()
        return replace(extended, terms=[*self.terms, *terms], shifts=[*self.shifts, *shifts])

    def absorb_block(self, term: Term, min_residual_fraction: float) -> Specification:
        """Add a block of levels, unless it would leave too few residual degrees of freedom."""
        assert term.block is not None
        projection = self.projection.absorb_block(term.block)
        if projection.residual_fraction <= min_residual_fraction:
            return self
        if (extended := self._replace_projection(projection)) is self:
            return self
        shift = extended.coefficient - self.coefficient
        return replace(extended, terms=[*self.terms, term], shifts=[*self.shifts, shift])

    def _replace_projection(self, projection: Projection) -> Specification:
        """Return `self` if rounding error has spoilt the new `projection`."""
        residuals = projection.compute_residuals(self.responses)
        if not projection.preserves_residuals(residuals):
            return self
        return replace(self, projection=projection, residuals=residuals)


def sort_by_fold(folds: Ints, fold_count: int) -> tuple[Ints, list[slice]]:
    """Return the row indices in a stable order by fold, and each fold's slice of that order."""
    ends = np.bincount(folds, minlength=fold_count).cumsum()
    return np.argsort(folds, kind="stable"), list(map(slice, [0, *ends[:-1]], ends))


def sum_other_folds(fold_sums: Sequence[Floats]) -> Floats:
    """Convert sums over each fold's rows to sums over its training rows. Folds are on axis 0."""
    sums = np.array(fold_sums, dtype=float)
    return np.asarray(sums.sum(axis=0) - sums)


def compute_column_moments(columns: Floats, residual: Floats, variance: Floats) -> Floats:
    """Return shape (2, columns): the score of each of `columns` (columns, rows), and its variance.

    The squared score over its variance is chi-squared if the column does not explain `residual`,
    whose rows have the given `variance`. Both moments add over rows.
    """
    return np.array([columns @ residual, np.square(columns) @ variance])


def compute_product_moments(factors: Floats, residual: Floats, variance: Floats) -> Floats:
    """Return `compute_column_moments` of the product of each pair of `factors`, without forming
    the products. Pairs are in the order of `itertools.combinations`."""
    squares, (first, second) = np.square(factors), np.triu_indices(len(factors), 1)
    moments = np.array([(factors * residual) @ factors.T, (squares * variance) @ squares.T])
    return moments[:, first, second]


def list_free_terms(covariates: Covariates, projection: Projection) -> list[Term]:
    """Return the simplest tiers of terms that fit the budget. A tier is taken whole or not."""
    bases = {feature: covariates.get_basis(feature) for feature in covariates.numbers}
    budget = _FREE_FRACTION * projection.degrees_of_freedom
    # An outlier flattens a feature's line for every other row.
    terms = [Term((i,), basis.standardized) for i, basis in bases.items() if basis.has_outliers]
    terms = terms if len(terms) <= budget else []
    budget = min(budget - len(terms), _MAX_FREE_TERMS)
    curved = [feature for feature, basis in bases.items() if basis.knot_count > 2]
    tiers = []
    if len(curved) <= budget:
        curves = {i: bases[i].build_nonlinear_curves(_FREE_CURVE_COUNT) for i in curved}
        tiers = [
            [Term((i,), curves[i][order]) for i in curved if order < len(curves[i])]
            for order in range(_FREE_CURVE_COUNT)
        ]
    if math.comb(len(bases), 2) <= budget:
        tiers.insert(1, [_build_product(covariates, pair) for pair in combinations(bases, 2)])
    for tier in tiers:
        if len(tier) <= budget:
            terms, budget = [*terms, *tier], budget - len(tier)
    return terms


@dataclass(frozen=True, eq=False)
class TermSelector:
    """`targets` has shape (rows, columns): the outcome net of the gap, then the groups, all
    standardised and weighted. Dense terms are tested on the rows of `screening_mask`, of which
    `design_effect` are worth one independent row."""

    covariates: Covariates
    targets: Floats
    folds: Ints
    screening_mask: Bools
    design_effect: float

    def detects_misfit(self, projection: Projection) -> bool:
        """Whether the outcome's residual has a significant curve or product.

        The test takes the noise to be constant. A robust variance would miss a large effect in a
        few rows, and a false alarm costs only time.
        """
        residuals = self._compute_residuals(projection, self.targets[:, :1])
        return bool(self._find_significant_columns(projection, residuals, is_robust=False))

    def select_columns(self, specification: Specification) -> Specification:
        """Add curves and products, in rounds that each test on the last one's residuals."""
        for _ in range(_MAX_ROUNDS):
            projection = specification.projection
            residuals = self._compute_residuals(projection, self.targets)
            keys = self._find_significant_columns(projection, residuals, is_robust=True)
            terms = list(map(self._build_term, keys[:_MAX_TERMS_PER_ROUND]))
            specification = specification.add_columns(terms)
            if specification.projection is projection:
                break
        return specification

    def select_blocks(self, specification: Specification) -> Specification:
        """Add slopes by level and cells of several features, the most significant first."""
        candidates = self._list_block_candidates(specification)
        threshold = 0.3 + math.sqrt(2 * math.log(2 * len(candidates) + 1))
        while candidates:
            projection = specification.projection
            residuals = self._compute_residuals(projection, self.targets[:, :2])
            z = {
                features: self._test_block(features, projection, residuals, threshold)
                for features in candidates
            }
            candidates = sorted((c for c in candidates if z[c] > threshold), key=z.__getitem__)
            if candidates:
                features = candidates.pop()
                term = Term(features, block=build_block(self.covariates, features, projection))
                specification = specification.absorb_block(term, _MIN_RESIDUAL_FRACTION)
        return specification

    @staticmethod
    def _compute_residuals(projection: Projection, targets: Floats) -> Floats:
        """Residuals that are only rounding error become 0, so that they select nothing."""
        residuals = projection.compute_residuals(targets)
        return np.asarray(residuals * (np.square(residuals).mean(axis=0) > 1e-13))

    @cached_property
    def _screening_rows(self) -> tuple[Ints, list[slice]]:
        """Their indices sorted by fold, and each fold's slice of those."""
        indices = np.flatnonzero(self.screening_mask)
        order, slices = sort_by_fold(self.folds[indices], 2)
        return indices[order], slices

    @cached_property
    def _screening_columns(self) -> tuple[Floats, Floats, list[tuple[str, int, int]]]:
        """The numbers and their curves as (columns, rows), and a key for each candidate."""
        indices, numbers = self._screening_rows[0], self.covariates.numbers
        bases = [self.covariates.get_basis(feature).take(indices) for feature in numbers]
        curves = [basis.build_nonlinear_curves() for basis in bases]
        keys = [
            ("curve", feature, order)
            for feature, columns in zip(numbers, curves, strict=True)
            for order in range(len(columns))
        ]
        keys += [("product", *pair) for pair in combinations(numbers, 2)]
        return np.array([basis.standardized for basis in bases]), np.vstack(curves), keys

    def _find_significant_columns(
        self, projection: Projection, residuals: Floats, is_robust: bool
    ) -> list[tuple[str, int, int]]:
        """Return the keys of those significant for some target in every fold, strongest first."""
        if not self.covariates.numbers or not self._screening_columns[2]:
            return []
        (indices, slices), (factors, curves, keys) = self._screening_rows, self._screening_columns
        weighted = (residuals * projection.sqrt_weights[:, None])[indices].astype(np.float32)
        statistics = []
        for residual in weighted.T:
            noise = np.square(residual)
            noise = noise if is_robust else np.full_like(noise, noise.mean())
            moments = []
            for rows in slices:
                singles = compute_column_moments(curves[:, rows], residual[rows], noise[rows])
                products = compute_product_moments(factors[:, rows], residual[rows], noise[rows])
                moments.append(np.hstack([singles, products]))
            sums, variances = sum_other_folds(moments).swapaxes(0, 1)
            statistics.append((sums**2 / (variances + 1e-30)).min(axis=0))
        # In-sample residuals are too small by their leverage, and so is each variance.
        chi_squared = np.max(statistics, axis=0) * projection.residual_fraction / self.design_effect
        significant = np.flatnonzero(chi_squared > 2 * math.log(4 * len(keys)))
        return [keys[i] for i in significant[np.argsort(-chi_squared[significant], kind="stable")]]

    def _build_term(self, key: tuple[str, int, int]) -> Term:
        kind, feature, other = key
        if kind == "product":
            return _build_product(self.covariates, (feature, other))
        curves = self.covariates.get_basis(feature).build_nonlinear_curves(other + 1)
        return Term((feature,), curves[other].copy())

    def _list_block_candidates(self, specification: Specification) -> list[tuple[int, ...]]:
        """Return the features of each candidate, for the features that matter most."""
        covariates = self.covariates
        discrete = [
            feature
            for feature in covariates.numbers
            if covariates.is_integer[feature]
            and covariates.get_basis(feature).knot_count <= _MAX_DISCRETE_LEVELS
        ]
        discrete += covariates.categories
        candidates: list[tuple[int, ...]] = [
            *((a, b) for a in covariates.categories for b in covariates.numbers),
            *combinations(covariates.categories, 2),
        ]
        if len(candidates) > _MAX_BLOCK_CANDIDATES or len(discrete) > 3:
            importance = _compute_importance(covariates, specification)
            candidates.sort(key=lambda features: -importance[list(features)].prod())
            discrete.sort(key=lambda feature: -importance[feature])
        sizes = range(3, min(len(discrete), _MAX_CELL_FEATURES) + 1)
        return [*candidates[:_MAX_BLOCK_CANDIDATES], *(tuple(discrete[:size]) for size in sizes)]

    @cached_property
    def _training_masks(self) -> list[Bools]:
        masks = (self.folds != fold for fold in range(self.folds.max() + 1))
        return [mask for mask in masks if mask.any()]

    def _test_block(
        self, features: tuple[int, ...], projection: Projection, residuals: Floats, threshold: float
    ) -> float:
        """Return the smallest z over the folds, or the first that is under `threshold`."""
        block, units = build_block(self.covariates, features, projection), self.covariates.units
        if block.size > (1 - _MIN_RESIDUAL_FRACTION) * len(residuals):
            return 0.0

        def find_min_z(residual: Floats) -> float:
            z = []
            for mask in self._training_masks:
                rows = projection.sqrt_weights[mask], residual[mask]
                test = run_level_test(
                    block.take(mask), *rows, None if units is None else units[mask]
                )
                z.append(test.z)
                if test.z <= threshold:
                    break
            return min(z, default=0.0)

        # A large block costs precision, so the outcome itself must need it.
        is_small = block.size <= _SMALL_BLOCK_FRACTION * projection.degrees_of_freedom
        return max(map(find_min_z, residuals.T[: 1 + is_small]))


def build_block(
    covariates: Covariates, features: Sequence[int], projection: Projection
) -> LevelBlock:
    """Return the cells of `features` or, for a category and a number, its slopes by level.

    Slopes are made orthogonal to those that `projection` already has for that category.
    """
    if len(features) != 2 or covariates.is_categorical[features[1]]:
        return LevelBlock(reduce(cross_levels, map(covariates.get_levels, features)))
    levels, weights = covariates.get_levels(features[0]), np.square(projection.sqrt_weights)
    values = covariates.get_basis(features[1]).standardized.astype(float)
    slopes = [
        block.values
        for block in projection.fixed_effects.blocks
        if block.values is not None and np.array_equal(block.levels, levels)
    ]
    for earlier in (np.ones(len(values)), *slopes):
        squares = np.bincount(levels, weights * earlier**2).clip(1e-300)
        values -= earlier * (np.bincount(levels, weights * earlier * values) / squares)[levels]
    # A level keeps all of its slope or none, or its slopes would not stay orthogonal.
    is_varying = np.bincount(levels, np.abs(values) > 1e-6) > 0
    return LevelBlock(levels, values * is_varying[levels])


def _build_product(covariates: Covariates, features: tuple[int, int]) -> Term:
    first, second = (covariates.get_basis(feature).standardized for feature in features)
    return Term(features, first * second)


def _compute_importance(covariates: Covariates, specification: Specification) -> Floats:
    """Return each feature's marginal association with the outcome and the group; never 0."""
    sqrt_weights = specification.projection.sqrt_weights
    weights, responses = np.square(sqrt_weights), specification.responses.T * sqrt_weights
    explained = np.empty(len(covariates.names))
    for feature, is_category in enumerate(covariates.is_categorical):
        if is_category:
            levels = covariates.get_levels(feature)
        else:
            levels = (8 * covariates.get_basis(feature).ranks).astype(np.intp)
        sizes = np.bincount(levels, weights).clip(1e-300)
        squares = sum((np.bincount(levels, column) ** 2 / sizes).sum() for column in responses)
        explained[feature] = max(squares - len(responses) * (len(sizes) - 1), 0) / len(weights)
    return 0.02 + np.sqrt(explained).round(9)


class _Cut(NamedTuple):
    feature: int
    last_lower_bin: int


def list_step_terms(
    covariates: Covariates, group: Floats, weights: Floats, row_mask: Bools
) -> list[Term]:
    """Return the indicator of each cut and of each combination of cuts, from `row_mask`'s rows.

    The cuts are sharp steps in up to three numbers at once, located on the group alone. Curves
    approximate a step poorly, and boosting shrinks it. These are the cells of one oblivious tree,
    which uses the same cuts in all its branches. They join the projection unshrunk.
    """
    bins = {
        feature: ((_BIN_COUNT - 1) * covariates.get_basis(feature).ranks).astype(np.uint8)
        for feature in covariates.numbers
    }
    sampled_bins = {feature: codes[row_mask] for feature, codes in bins.items()}
    weights, group = weights[row_mask], group[row_mask]
    scores = weights * (group - np.average(group, weights=weights))
    cuts: list[_Cut] = []
    for _ in range(_PASS_COUNT * _CUT_COUNT):
        others = cuts[1 - _CUT_COUNT :]
        cuts = [*others, _find_best_cut(sampled_bins, others, scores, weights)]
    return [
        Term(
            tuple(sorted({cut.feature for cut in subset})),
            np.all([bins[c.feature] > c.last_lower_bin for c in subset], axis=0).astype(np.float32),
        )
        for size in range(1, _CUT_COUNT + 1)
        for subset in combinations(cuts, size)
    ]


def _find_best_cut(
    bins: Mapping[int, Ints], others: Sequence[_Cut], scores: Floats, weights: Floats
) -> _Cut:
    """Return the cut that explains most of the group within the cells of the `others`."""
    offsets = np.zeros(len(scores), dtype=np.intp)
    for bit, cut in enumerate(others):
        offsets += (bins[cut.feature] > cut.last_lower_bin) * (_BIN_COUNT << bit)
    size, gains = _BIN_COUNT << len(others), []
    for codes in bins.values():
        sums, totals = (
            np.bincount(offsets + codes, column, size).reshape(-1, _BIN_COUNT).cumsum(axis=1)
            for column in (scores, weights)
        )
        upper = (sums[:, -1:] - sums) ** 2 / (totals[:, -1:] - totals + 1)
        gains.append((sums**2 / (totals + 1) + upper).sum(axis=0))
    # Rounding makes ties independent of the order of summation.
    index, last_lower_bin = divmod(int(np.round(gains, 7).argmax()), _BIN_COUNT)
    return _Cut(list(bins)[index], last_lower_bin)
