"""Nearest-neighbour matching of people with k-d trees, without a matrix of pairwise distances."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from evenhand._arrays import Bools, Floats, Ints
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import encode_levels

COMPARATOR_COUNT = 3
_MAX_EXACT_FEATURES, _MAX_DISTANCE_FEATURES = 3, 7
# A categorical feature is matched exactly if its importance relative to the largest exceeds this.
_MIN_EXACT_IMPORTANCE = 0.08
# A neighbour may be this fraction farther than the nearest, which makes the search much faster.
_DISTANCE_TOLERANCE = 0.25


class Matcher:
    """Exact matching on the important categorical features, then nearest neighbours in the rest.

    A feature's importance is the standard deviation of its column of `effects` (rows, features).
    The features at `strata_features` are matched first. `exact_levels` has the level codes of each
    exactly matched feature, in order of priority.
    """

    def __init__(
        self, covariates: Covariates, effects: Floats, strata_features: Sequence[int]
    ) -> None:
        effect_sd, is_categorical = effects.std(axis=0), covariates.is_categorical
        importance = effect_sd / (effect_sd.max() or 1) + 0.01
        ranked = np.argsort(-importance, kind="stable").tolist()
        important = [
            feature
            for feature in ranked
            if is_categorical[feature] and importance[feature] > _MIN_EXACT_IMPORTANCE
            if feature not in strata_features
        ]
        exact = [*strata_features, *important[:_MAX_EXACT_FEATURES]]
        self.exact_levels = {feature: covariates.get_levels(feature) for feature in exact}
        inexact, axes = [feature for feature in ranked if feature not in exact], []
        # An exact feature is also an axis, for rows whose level has no candidate.
        for feature in [*exact, *inexact[:_MAX_DISTANCE_FEATURES]]:
            if is_categorical[feature]:
                axis = effects[:, feature] / (effects[:, feature].std() or 1)
            else:
                axis = covariates.get_basis(feature).standardized
            axes.append(importance[feature] * axis)
        if pooled := inexact[_MAX_DISTANCE_FEATURES:]:
            axes.append(effects[:, pooled].sum(axis=1) / (effect_sd.max() or 1))
        # A k-d tree cannot split equal points, and would scan them all.
        jitter = np.random.default_rng(0).uniform(0, 1e-6, (len(effects), len(axes)))
        self._points = np.column_stack(axes) + jitter

    def find_nearest(self, queries: Bools, candidates: Bools) -> Ints:
        """Return the rows of the nearest `candidates`, or -1, in shape (queries, comparators)."""
        matches = np.full((len(queries), COMPARATOR_COUNT), -1)
        if candidates.any():
            cells = np.zeros(len(queries), dtype=np.intp)
            self._fill_matches(matches, queries, candidates, cells, [*self.exact_levels.values()])
        return matches[queries]

    def _fill_matches(
        self, matches: Ints, queries: Bools, candidates: Bools, cells: Ints, factors: list[Ints]
    ) -> None:
        """Refine a query's cell by each of `factors` in turn, unless that leaves no candidate."""
        if not queries.any():
            return
        if factors:
            refined = encode_levels(cells * (factors[0].max() + 1) + factors[0])
            has_candidate = np.bincount(refined, candidates)[refined] > 0
            self._fill_matches(matches, queries & has_candidate, candidates, refined, factors[1:])
            self._fill_matches(matches, queries & ~has_candidate, candidates, cells, factors[1:])
            return
        rows = np.flatnonzero(candidates & (np.bincount(cells, queries)[cells] > 0))
        radius = float(np.linalg.norm(np.ptp(self._points, axis=0))) * (1 + _DISTANCE_TOLERANCE) + 1
        # An extra axis puts different cells more than `radius` apart, so one tree serves them all.
        points = np.column_stack([2 * radius * cells, self._points])
        _, indices = KDTree(points[rows]).query(
            points[queries], COMPARATOR_COUNT, eps=_DISTANCE_TOLERANCE, distance_upper_bound=radius
        )
        matches[queries] = np.append(rows, -1)[indices]
