"""Shapley values from a sample of a game's subsets, each evaluated with its complement.

The pairs are those of Covert and Lee (2021), "Improving KernelSHAP: practical Shapley value
estimation using linear regression". Their regression treats interactions as noise. Here a Gaussian
process models them, as in O'Hagan (1991), "Bayes-Hermite quadrature", and so needs fewer subsets.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import solve_triangular

from evenhand._analyses.adjusted.comparisons import MetricKey
from evenhand._arrays import Bools, Floats
from evenhand._parallel import ScatteredOnce
from evenhand._stats.estimate import Estimate, NotEstimable

# Prior variances, relative to that of the interactions: of a player's additive effect, which is
# nearly unconstrained, and the candidates for the noise of one subset.
_ADDITIVE_VARIANCE, _NOISE_VARIANCES = 1e4, (1e-4, 1e-2, 0.1, 1.0)
# The total size of all metrics' sketches of influence values, and the limits on each.
_TOTAL_SKETCH_SIZE, _SKETCH_SIZE_LIMITS = 12_000, (200, 1_000)


@dataclass(frozen=True)
class SubsetValue:
    """`threshold_error` bounds the error in `estimate` from a point mass at the threshold."""

    estimate: Estimate
    threshold_error: float = 0.0


# One for each metric key of a game.
SubsetValues = list[SubsetValue | NotEstimable]


@dataclass(frozen=True, eq=False)
class Game(ScatteredOnce, ABC):
    """The values of metrics that share their fits, as a function of the features that are used.

    `sample_size` is None if the game uses all rows.
    """

    metric_keys: Sequence[MetricKey]
    sample_size: int | None

    @abstractmethod
    def evaluate_subset(self, feature_mask: Bools) -> SubsetValues:
        """Return each metric's value given only the features in `feature_mask`."""

    def evaluate_audit_fit(self) -> SubsetValues | None:
        """Return the values from the audit's fits, if those are available on the game's rows."""
        return None

    def evaluate_pair(self, feature_mask: Bools) -> SubsetValues:
        """Return the values of `feature_mask` less those of its complement."""
        values = self.evaluate_subset(feature_mask)
        return list(map(subtract_values, values, self.evaluate_subset(~feature_mask)))

    def sketch_influence(self, estimate: Estimate) -> Estimate:
        """Return `estimate` with its influence values summed, with random signs, into fewer.

        Variances and covariances keep their expected values, to within sqrt(2 / size): Charikar,
        Chen and Farach-Colton (2002), "Finding frequent items in data streams".
        """
        influence, unit_count = estimate.influence, len(estimate.influence)
        size = int(np.clip(_TOTAL_SKETCH_SIZE / len(self.metric_keys), *_SKETCH_SIZE_LIMITS))
        if unit_count > size:
            starts = np.arange(size) * unit_count // size
            influence = np.add.reduceat(influence * _draw_signs(unit_count), starts)
        return Estimate(estimate.value, influence, estimate.df)


def subtract_values(
    first: SubsetValue | NotEstimable, second: SubsetValue | NotEstimable
) -> SubsetValue | NotEstimable:
    if isinstance(first, SubsetValue) and isinstance(second, SubsetValue):
        threshold_error = max(first.threshold_error, second.threshold_error)
        return SubsetValue(first.estimate - second.estimate, threshold_error)
    return first if isinstance(first, NotEstimable) else second


@lru_cache(maxsize=1)
def _draw_signs(count: int) -> Floats:
    return np.random.default_rng(0).choice([-1.0, 1.0], count)


def draw_pairs(player_count: int, max_pairs: int, seed: int) -> Bools:
    """Return the smaller subset of up to `max_pairs` distinct pairs, of shape (pairs, players).

    Single players come first. Any longer prefix is a stratified sample of the rest, and the whole
    array, if `max_pairs` allows, holds every pair.

    >>> draw_pairs(4, 100, seed=0).sum(axis=1).tolist()
    [1, 1, 1, 1, 2, 2, 2]
    """
    rng = np.random.default_rng(seed)
    schedule = sorted(
        (0.0 if size == 1 else (index + 0.5) / math.sqrt(_compute_kernel(player_count, size)), size)
        for size in range(1, player_count // 2 + 1)
        for index in range(min(_count_pairs(player_count, size), max_pairs))
    )
    streams = {size: _iter_distinct_subsets(player_count, size, rng) for _, size in schedule}
    subsets = [next(streams[size]) for _, size in schedule[:max_pairs]]
    return np.array(subsets, dtype=bool).reshape(-1, player_count)


@dataclass(frozen=True, eq=False)
class ShapleyDesign:
    """The linear map from contrasts to the posterior mean of the Shapley values.

    The first contrast is the value of all players less that of none. Each other is a drawn subset's
    value less its complement's. `matrix` has shape (players, contrasts), and `errors` holds the
    standard errors that come from the pairs that were not drawn.
    """

    matrix: Floats
    errors: Floats

    @classmethod
    def from_contrasts(cls, subsets: Bools, contrasts: Floats) -> ShapleyDesign:
        player_count, sizes = subsets.shape[1], subsets.sum(axis=1).tolist()
        signs, drawn_counts = np.vstack([np.ones(player_count), 2.0 * subsets - 1]), Counter(sizes)
        white_noise = _GamePrior(signs, np.ones(player_count))
        exact_matrix = white_noise.compute_cross_covariance()
        if len(signs) == 2 ** (player_count - 1):
            return cls(exact_matrix, np.zeros(player_count))
        additive, identity = _ADDITIVE_VARIANCE * signs @ signs.T, np.eye(len(signs))
        priors = [_GamePrior(signs, strengths) for strengths in _list_strengths(signs, contrasts)]
        covariances = map(_GamePrior.compute_covariance, priors)
        prior, noise, covariance = min(
            (
                (prior, noise, additive + interaction + noise * identity)
                for prior, interaction in zip(priors, covariances, strict=True)
                for noise in _NOISE_VARIANCES
            ),
            key=lambda candidate: _compute_reml_loss(candidate[2], contrasts, player_count),
        )
        cross = _ADDITIVE_VARIANCE * signs.T + prior.compute_cross_covariance()
        cross += noise * exact_matrix
        matrix, precision = np.linalg.solve(covariance, cross.T).T, np.linalg.inv(covariance)
        variances = _ADDITIVE_VARIANCE + prior.compute_variances()
        variances += noise * white_noise.compute_variances()
        scale = contrasts @ precision @ contrasts / (len(signs) - player_count)
        posterior = (scale * (variances - (matrix * cross).sum(axis=1))).clip(0)
        undrawn = [0, *(1 - drawn_counts[s] / _count_pairs(player_count, s) for s in sizes)]
        jackknife = np.square(matrix * (precision @ contrasts) / precision.diagonal()) @ undrawn
        # Rounding aside, the values already add up to the first contrast.
        matrix += (identity[0] - matrix.sum(axis=0)) / player_count
        # The posterior is overconfident for a game with steps, and the jackknife for a smooth one.
        return cls(matrix, np.sqrt((posterior + jackknife) / 2))

    @property
    def is_exact(self) -> bool:
        player_count, contrast_count = self.matrix.shape
        return bool(contrast_count == 2 ** (player_count - 1))

    @property
    def df(self) -> float:
        """The degrees of freedom of `errors`. Single players are all drawn, and add none."""
        player_count, contrast_count = self.matrix.shape
        return math.inf if self.is_exact else contrast_count - 1 - player_count


@dataclass(frozen=True, eq=False)
class _GamePrior:
    """A Gaussian prior on games. Each set of players has an interaction, whose variance is the
    product of their `strengths`. Only sets of odd size affect a contrast or a Shapley value."""

    signs: Floats
    strengths: Floats

    def compute_covariance(self) -> Floats:
        """Return the covariance of the contrasts, scaled to a variance of 1."""
        weights = np.arctanh(self.strengths)
        return np.asarray(np.sinh(self.signs * weights @ self.signs.T) / np.sinh(weights.sum()))

    def compute_cross_covariance(self) -> Floats:
        """Return the covariances of values and contrasts, of shape (players, contrasts)."""
        return self._integrate_extension(self.signs * self.strengths).T

    def compute_variances(self) -> Floats:
        """Return the variances of the Shapley values."""
        nodes, weights = self._quadrature
        scaled = np.outer(nodes + 1, self.strengths) / 2
        return np.asarray(weights / (nodes + 1) @ self._integrate_extension(scaled))

    @property
    def _quadrature(self) -> tuple[Floats, Floats]:
        return np.polynomial.legendre.leggauss(len(self.strengths) // 2 + 1)

    def _integrate_extension(self, signed_strengths: Floats) -> Floats:
        """See Owen (1972), "Multilinear extensions of games"."""
        total = np.zeros(signed_strengths.shape)
        for node, weight in zip(*self._quadrature, strict=True):
            factors = 1 + node * signed_strengths
            total += weight * factors.prod(axis=1, keepdims=True) / factors
        variance = np.prod(1 + self.strengths) - np.prod(1 - self.strengths)
        return np.asarray(signed_strengths * total / variance)


def _list_strengths(signs: Floats, contrasts: Floats) -> list[Floats]:
    """Return candidate strengths. A player with a large value tends to have large interactions."""
    sizes = np.abs(np.linalg.lstsq(signs, contrasts)[0])
    sizes = (sizes / (sizes.max() or 1.0) + 0.03) / 1.03
    return [scale * sizes**power for scale in (0.1, 0.4, 0.9) for power in (0.5, 1.0, 1.5)]


def _compute_reml_loss(covariance: Floats, contrasts: Floats, player_count: int) -> float:
    """Return the negative restricted log likelihood, with the scale profiled out."""
    cholesky, df = np.linalg.cholesky(covariance), len(covariance) - player_count
    squares = np.square(solve_triangular(cholesky, contrasts, lower=True)).sum() + 1e-300
    return float(df / 2 * np.log(squares) + np.log(cholesky.diagonal()).sum())


def _compute_kernel(player_count: int, size: int) -> float:
    """Return the Shapley kernel's weight on all pairs whose smaller subset has `size` players."""
    return (1 if 2 * size == player_count else 2) / (size * (player_count - size))


def _count_pairs(player_count: int, size: int) -> int:
    return math.comb(player_count, size) // (2 if 2 * size == player_count else 1)


def _iter_distinct_subsets(
    player_count: int, size: int, rng: np.random.Generator
) -> Iterator[Bools]:
    seen = set()
    while True:
        subset = rng.permutation(player_count) < size
        if (key := (subset ^ subset[0]).tobytes()) not in seen:
            seen.add(key)
            yield subset
