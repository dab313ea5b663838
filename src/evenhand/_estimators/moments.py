"""The moment equation of the adjusted gap, for the whole table, strata, segments and membership.

For each instrument j and cell s, the gaps θ solve

    Σ_{i in s} weight_i z_ji [M(Y − ĝ − Σ_k Σ_t θ_kt x_k 1_t)]_i = 0,

where M is the projection, x_k is a regressor and 1_t marks cell t. With one cell and x = A, z = MA,
this is Robinson (1988), "Root-n-consistent semiparametric regression". M mixes the rows of cells
that share a level, so all cells are solved together: masking a cell's terms would pull its gap
toward the others'.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, safe_divide
from evenhand._errors import ConvergenceError
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, Terms

_TOLERANCE, _RESTART_LENGTH, _MAX_RESTARTS = 1e-4, 50, 20
# Of the variation that the projection leaves in a stratum's group, the proportion that must come
# from that stratum.
_MIN_RETAINED_PROPORTION = 0.1
# Up to this many strata are probed exactly. More share a probe, each with a random sign.
_PROBE_COUNT = 8


class Solution(NamedTuple):
    """`gaps` and `moments` have shape (regressors, rows): the gaps of each row's cell, and its
    terms of the equations at those gaps. `residual` is the outcome's, net of the gaps."""

    gaps: Floats
    moments: Floats
    residual: Floats


@dataclass(frozen=True, eq=False)
class MomentEquation:
    """`instruments`, `regressors` and `regressor_residuals` have shape (regressors, rows). The
    instruments are projected, and the blocks of `partition` are the cells.

    `is_solvable`, of shape (cells, regressors), marks the gaps that join the joint solution. The
    others are taken to be the pooled gap there. `noise(j, k)` gives each row's bias in the product
    of instrument j and the residual of regressor k, where both are noisy stand-ins.
    `residualize` applies M to columns of shape (rows,) or (rows, columns).
    """

    residualize: Callable[[Floats], Floats]
    partition: Partition
    instruments: Floats
    regressors: Floats
    regressor_residuals: Floats
    is_solvable: Bools | None = None
    noise: Callable[[int, int], Floats | float] = lambda j, k: 0.0
    min_effective_rows: float = 0.0

    def compute_derivative(self, j: int, k: int) -> Floats:
        """Return each row's derivative of equation `j` by minus gap `k`, within its cell."""
        return np.asarray(self.instruments[j] * self.regressor_residuals[k] - self.noise(j, k))

    def sum_by_cell(self, terms: Floats) -> Floats:
        return self.partition.sum_by_block(self.partition.sample_weight * terms)

    @cached_property
    def jacobian(self) -> Floats:
        """Shape (cells, equations, gaps). A gap with under `min_effective_rows` is excluded
        from its cell's system, and so stays in the residual."""
        indices = range(len(self.instruments))
        totals = [
            [self.sum_by_cell(self.compute_derivative(j, k)) for k in indices] for j in indices
        ]
        jacobian = np.transpose(totals, (2, 0, 1))
        if not self.min_effective_rows:
            return jacobian
        squares = [
            self.partition.squared_weight * self.compute_derivative(j, j) ** 2 for j in indices
        ]
        diagonal = np.einsum("sjj->sj", jacobian)
        variances = np.transpose(list(map(self.partition.sum_by_block, squares)))
        is_kept = (diagonal > 0) & (diagonal**2 >= self.min_effective_rows * variances)
        return np.asarray(jacobian * is_kept[:, :, None] * is_kept[:, None, :])

    @cached_property
    def inverse(self) -> Floats:
        return np.linalg.pinv(self.jacobian)

    def solve(self, outcome_residual: Floats) -> Solution:
        """Solve for the gaps in `outcome_residual`, which is M(Y − ĝ).

        Raises:
            ConvergenceError: if the joint solution of several cells is not reached.
        """
        return self.solve_locally(self.remove_spillover(outcome_residual))

    def solve_locally(self, residual: Floats) -> Solution:
        """Solve each cell on its own, for a `residual` that holds no spillover."""
        gaps = np.einsum("sjk,sk->js", self.inverse, self._sum_moments(residual))
        gaps = gaps[:, self.partition.blocks]
        residual = residual - (gaps * self.regressor_residuals).sum(axis=0)
        return Solution(
            gaps, self.instruments * residual + self._compute_noise_bias(gaps), residual
        )

    def compute_loadings(self, k: int) -> Floats:
        """Return shape (equations, rows): each equation's weight in gap `k`, in each row's cell."""
        information = self.sum_by_cell(self.compute_derivative(k, k))
        return np.asarray((self.inverse[:, k].T * information)[:, self.partition.blocks])

    def build_ratio(self, k: int, solution: Solution, scores: Floats) -> Ratio:
        """Return terms that sum to gap `k` in each cell. `scores` are the solution's moments,
        with whatever correction their variance needs."""
        loadings, denominator = self.compute_loadings(k), self.compute_derivative(k, k)
        fitted = solution.gaps[k] * denominator
        numerator = fitted + (loadings * solution.moments).sum(axis=0)
        return Ratio(numerator, denominator, fitted + (loadings * scores).sum(axis=0), denominator)

    def remove_spillover(self, residual: Floats) -> Floats:
        """Return `residual` as it would be if every cell had the gaps of the row's own cell."""
        if self.is_solvable is None:
            return residual
        from scipy.sparse.linalg import LinearOperator, gmres

        # In these units the system is near the identity.
        diagonal = np.einsum("sjj->sj", self.jacobian).clip(0)
        scale = safe_divide(1.0 * self.is_solvable, np.sqrt(diagonal))

        @lru_cache(1)  # GMRES ends by evaluating its solution.
        def project_gaps(scaled_gaps: bytes) -> tuple[Floats, Floats]:
            gaps = (scale * np.frombuffer(scaled_gaps).reshape(scale.shape)).T
            gaps = gaps[:, self.partition.blocks]
            return gaps, self.residualize((gaps * self.regressors).sum(axis=0))

        def apply_jacobian(scaled_gaps: Floats) -> Floats:
            gaps, projected = project_gaps(scaled_gaps.astype(float).tobytes())
            terms = self.instruments * projected - self._compute_noise_bias(gaps)
            return np.ravel(scale * np.transpose(list(map(self.sum_by_cell, terms))))

        moments = self._sum_moments(residual)
        pooled_gaps = np.linalg.pinv(self.jacobian.sum(axis=0)) @ moments.sum(axis=0)
        rhs = np.ravel(scale * (moments - self.jacobian @ pooled_gaps))
        operator = LinearOperator((len(rhs),) * 2, apply_jacobian, dtype=float)
        # A right-hand side that is only rounding error needs no iteration.
        absolute_tolerance = 1e-9 * np.linalg.norm(scale * moments)
        solution, status = gmres(
            operator,
            rhs,
            rtol=_TOLERANCE,
            atol=absolute_tolerance,
            restart=_RESTART_LENGTH,
            maxiter=_MAX_RESTARTS,
        )
        if status:
            iteration_count = min(_RESTART_LENGTH, len(rhs)) * _MAX_RESTARTS
            raise ConvergenceError("solver for the strata's gaps", iteration_count, _TOLERANCE)
        gaps, projected = project_gaps(solution.tobytes())
        return np.asarray(residual - projected + (gaps * self.regressor_residuals).sum(axis=0))

    def _sum_moments(self, residual: Floats) -> Floats:
        """Return shape (cells, equations)."""
        return np.transpose([self.sum_by_cell(z * residual) for z in self.instruments])

    def _compute_noise_bias(self, gaps: Floats) -> Floats:
        indices = range(len(gaps))
        return np.array([sum(gaps[k] * self.noise(j, k) for k in indices) for j in indices])


class Spillover(NamedTuple):
    """The cost of solving all strata jointly. Each field has shape (strata,): whether the gap is
    identified, and the variance inflation of that gap and of a difference between strata."""

    is_solvable: Bools
    gap_factors: Floats
    change_factors: Floats

    @classmethod
    def from_equation(cls, equation: MomentEquation, k: int, is_eligible: Bools) -> Spillover:
        """Probe gap `k` in the strata that `is_eligible` marks.

        The variation that a stratum does not retain is assumed to spread over all strata in
        proportion to their size. That is exact for two strata, and matters less with more.
        """
        instrument, strata = equation.instruments[k], equation.partition.blocks
        information = equation.sum_by_cell(instrument * equation.regressor_residuals[k])
        variance = equation.sum_by_cell(np.square(instrument))
        probe_indices = np.argsort(np.argsort(-information.round(9), stable=True)) % _PROBE_COUNT
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(information))
        retained = np.zeros((2, len(information)))
        for index in range(min(len(information), _PROBE_COUNT)):
            probe = signs * (probe_indices == index)
            columns = probe[strata, None] * np.column_stack([equation.regressors[k], instrument])
            residuals = equation.residualize(columns).T
            retained += [probe * equation.sum_by_cell(instrument * r) for r in residuals]
        is_solvable = is_eligible & (np.minimum(information, retained[1]) > 1e-9)
        is_solvable &= retained[0] > _MIN_RETAINED_PROPORTION * information
        relative_size = safe_divide(information.clip(0), information.clip(0).sum())

        def compute_retention(retained: Floats, total: Floats) -> Floats:
            proportion = np.where(is_solvable, safe_divide(retained, total), 1.0)
            in_contrast = (proportion - relative_size) / (1 - relative_size).clip(1e-9)
            return np.asarray(np.clip(in_contrast, proportion / 2, proportion * 2))

        change_factors = compute_retention(retained[1], variance)
        change_factors /= compute_retention(retained[0], information) ** 2
        gap_factors = relative_size + (1 - relative_size) * change_factors
        return cls(is_solvable, gap_factors, change_factors)

    def build_terms(self, equation: MomentEquation) -> Terms:
        """Return terms whose means in a stratum say whether it is solvable, and by what factor the
        standard error of a change exceeds that of its gap."""
        strata, ratios = equation.partition.blocks, self.change_factors / self.gap_factors
        return {
            "solvable": Ratio(self.is_solvable[strata]),
            "change scale": Ratio(np.sqrt(ratios)[strata]),
        }
