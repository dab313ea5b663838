"""The features as a regression uses them: categories to absorb, and numbers.

An integer feature may be either: job 4312 is not a little more than job 4311. The functions here
decide from the outcomes which features must be absorbed as categories.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._arrays import Bools, Floats, Ints
from evenhand._linear.basis import NumericBasis
from evenhand._linear.fixed_effects import FixedEffects, LevelBlock, encode_levels, run_level_test
from evenhand._linear.projection import Projection

# A curve can fit fewer values one by one, so they cannot be told from a code's.
_MIN_DISTINCT_VALUES = 7
_Z_THRESHOLD = 3.5
_MANY_LEVELS, _MIN_LEARNABLE_SIZE = 8, 30
# A quantity's trend explains this proportion of the levels' differences, and this multiple of
# what chance would.
_MIN_TREND_PROPORTION, _MIN_TREND_RATIO = 0.25, 4.0
# Distinct values over rows. Above the first ratio most rows have a value of their own, and a code
# then needs this intraclass correlation of the outcome.
_SPARSE_RATIO, _MAX_DISTINCT_RATIO, _MIN_CORRELATION = 0.5, 0.95, 0.25


@dataclass(frozen=True, eq=False)
class Covariates:
    """Feature `values` of shape (rows, features), with each feature's name and type.

    `units` has one code for rows that are not independent: those of a cluster, or copies.
    """

    values: Floats
    names: Sequence[str]
    is_categorical: Sequence[bool]
    is_integer: Sequence[bool]
    units: Ints | None = None

    def take(self, row_mask: Bools) -> Covariates:
        if row_mask.all():
            return self
        units = None if self.units is None else encode_levels(self.units[row_mask])
        return replace(self, values=self.values[row_mask], units=units)

    def add_category(self, name: str, codes: Floats) -> Covariates:
        values = np.column_stack([self.values, codes.astype(self.values.dtype)])
        types = [*self.is_categorical, True], [*self.is_integer, False]
        return Covariates(values, [*self.names, name], *types, self.units)

    @property
    def categories(self) -> list[int]:
        return [index for index, is_category in enumerate(self.is_categorical) if is_category]

    @property
    def numbers(self) -> list[int]:
        return [index for index, is_category in enumerate(self.is_categorical) if not is_category]

    def get_levels(self, feature: int) -> Ints:
        """Return a code for each value that occurs. Missing is a value."""
        if feature not in self._level_cache:
            values = self.values[:, feature].astype(float)
            values -= np.fmin.reduce(values) - 1
            self._level_cache[feature] = encode_levels(np.fmax(values, 0, out=values))
        return self._level_cache[feature]

    def get_basis(self, feature: int) -> NumericBasis:
        if feature not in self._basis_cache:
            self._basis_cache[feature] = NumericBasis.from_values(self.values[:, feature])
        return self._basis_cache[feature]

    @cached_property
    def _level_cache(self) -> dict[int, Ints]:
        return {}

    @cached_property
    def _basis_cache(self) -> dict[int, NumericBasis]:
        return {}

    def build_linear_columns(self, features: Sequence[int]) -> Floats:
        """Return the centred `features`, and an indicator for each that is ever missing."""
        values = self.values[:, list(features)].astype(float)
        is_missing = np.isnan(values)
        values -= np.nansum(values, axis=0) / (~is_missing).sum(axis=0).clip(1)
        values[is_missing] = 0
        return np.hstack([values, is_missing[:, is_missing.any(axis=0)]])

    def build_projection(
        self, absorbed: Sequence[int], linear: Sequence[int], sqrt_weights: Floats
    ) -> Projection:
        """Return the projection off the `absorbed` features' levels and the `linear` features."""
        blocks = [LevelBlock(self.get_levels(feature)) for feature in absorbed]
        projection = Projection(FixedEffects(blocks, sqrt_weights))
        return projection.add_columns(self.build_linear_columns(linear).T)


@dataclass(frozen=True)
class _LevelEffects:
    """For each target, the sums of squares of a smooth `trend` and of the levels' `deviations`
    from it, and the `z` statistic of those deviations."""

    trend: Floats
    deviations: Floats
    z: Floats

    @classmethod
    def from_curves(
        cls, others: Projection, levels: Ints, curves: Floats, targets: Floats, units: Ints | None
    ) -> _LevelEffects:
        before = others.compute_residuals(targets)
        after = others.add_columns(curves).compute_residuals(targets)
        trend = np.square(before).sum(axis=0) - np.square(after).sum(axis=0)
        tests = [run_level_test(LevelBlock(levels), others.sqrt_weights, r, units) for r in after.T]
        deviations, z = np.transpose(tests)
        return cls(trend, deviations.clip(0), z)


def find_code_features(covariates: Covariates, outcomes: Floats, sqrt_weights: Floats) -> list[int]:
    """Return the integer features whose order says little of `outcomes` (rows, columns), if their
    values differ significantly in outcome or are scattered as labels are."""
    targets, codes = _standardize(outcomes) * sqrt_weights[:, None], list[int]()
    projection, units = None, covariates.units
    for feature, levels in reversed(_list_repeating_integers(covariates)):
        numbers = set(covariates.numbers) - set(codes)
        if projection is None:
            absorbed = [*covariates.categories, *codes]
            projection = covariates.build_projection(absorbed, sorted(numbers), sqrt_weights)
            residuals = projection.compute_residuals(targets)
        is_scattered = _is_scattered(covariates.values[:, feature])
        z = max(run_level_test(LevelBlock(levels), sqrt_weights, r, units).z for r in residuals.T)
        if not is_scattered and z < _Z_THRESHOLD:
            continue
        other_columns = covariates.build_linear_columns(sorted(numbers - {feature})).T
        others = Projection(projection.fixed_effects).add_columns(other_columns)
        curves = covariates.get_basis(feature).build_curves(3)
        effects = _LevelEffects.from_curves(others, levels, curves, targets, units)
        trend, deviations = effects.trend.sum(), effects.deviations.sum()
        noise = np.square(residuals).mean(axis=0).sum()
        is_chance = trend / 3 < _MIN_TREND_RATIO * (noise + deviations / (levels.max() - 3))
        is_weak = is_chance or trend < _MIN_TREND_PROPORTION * (trend + deviations)
        repeat_count = len(levels) - levels.max() - 1
        is_sparse = repeat_count < _SPARSE_RATIO * len(levels)
        if is_sparse and deviations < _MIN_CORRELATION * noise * repeat_count:
            continue
        if (effects.z.max() > _Z_THRESHOLD and is_weak) or (is_chance and is_scattered):
            codes, projection = [*codes, feature], None
    return codes


def find_unlearnable_category(
    covariates: Covariates, outcome: Floats, sqrt_weights: Floats
) -> int | None:
    """Return a category whose levels have too few rows for a learner to estimate their outcomes.

    The best learner's error in the levels' effects, as a proportion of the noise, times √n bounds
    its bias in standard errors. That proportion is at most levels / n. Where most rows are in
    small levels, a rule's threshold is within that error in any case.
    """
    row_count, target = len(outcome), _standardize(outcome[:, None]) * sqrt_weights[:, None]
    for feature in covariates.categories:
        levels = covariates.get_levels(feature)
        sizes = np.bincount(levels)
        if len(sizes) >= _MANY_LEVELS and np.median(sizes[levels]) < _MIN_LEARNABLE_SIZE:
            return feature
        if len(sizes) <= np.sqrt(row_count):
            continue
        coarser = [
            i for i in covariates.categories if covariates.get_levels(i).max() < levels.max()
        ]
        projection = covariates.build_projection(coarser, covariates.numbers, sqrt_weights)
        residual = projection.compute_residuals(target)[:, 0]
        excess = run_level_test(LevelBlock(levels), sqrt_weights, residual, covariates.units).excess
        total = np.square(residual).mean()
        # One standard error is added, since effects that are not significant can bias too.
        upper_bound = max(excess + total * np.sqrt(2 * (sizes > 1).sum()), 0)
        between = upper_bound / max(row_count - len(sizes), 1)
        noise = max(total - between, 0.01 * total) or 1.0
        if sizes @ (between / (noise + sizes * between)) > np.sqrt(row_count):
            return feature
    return None


def _list_repeating_integers(covariates: Covariates) -> list[tuple[int, Ints]]:
    """Return the integer features whose values repeat, and their levels; fewest levels first."""
    max_level_count = _MAX_DISTINCT_RATIO * len(covariates.values)
    repeating = [
        (feature, levels)
        for feature in covariates.numbers
        if covariates.is_integer[feature]
        and _MIN_DISTINCT_VALUES
        <= (levels := covariates.get_levels(feature)).max() + 1
        <= max_level_count
    ]
    return sorted(repeating, key=lambda pair: pair[1].max())


def _is_scattered(values: Floats) -> bool:
    """Labels recur, and lie evenly but sparsely in their range. A quantity that recurs fills its
    grid, and amounts concentrate at the low end."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    steps = np.diff(distinct).astype(np.int64)
    is_sparse = np.median(steps) >= max(4 * np.gcd.reduce(steps), steps.mean() / 3)
    return bool(is_sparse and distinct[0] > 0 and (counts == 1).sum() <= len(values) / 10)


def _standardize(values: Floats) -> Floats:
    scale = values.std(axis=0)
    return np.asarray((values - values.mean(axis=0)) / np.where(scale > 0, scale, 1.0))
