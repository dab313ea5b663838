"""Raises as floors: the lower-paid side is lifted to one distance below its expected pay.

So those furthest below come first. Given its weights, the like-for-like gap is linear in pay or in
its logarithm, and each floor is the root of a rising function. A raise here is the logarithm of
new pay over old.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide, sum_by_code

_MAX_SWEEPS, _BISECTION_STEPS = 6, 26
# The least weight that a person needs, relative to their side's mean. One with no like person
# in the other group has about none, so their raise would not move the gap.
_MIN_RELATIVE_WEIGHT = 0.1
# The plan aims this proportion of the limit inside it, and this much further after a miss.
_TARGET_MARGIN, _MARGIN_INCREMENT = 0.01, 0.05
_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class CellGaps:
    """One group's gap in each cell: the whole table, or each stratum. NaN is not estimable.

    `sides` is 1 for the group, -1 for the reference and 0 for others. A row's `weights` entry is
    how far its cell's gap moves with its pay. `margins` tighten a cell's limit.
    """

    cells: Ints
    sides: Ints
    weights: Floats
    is_eligible: Bools
    values: Floats
    margins: Floats

    @classmethod
    def from_residuals(
        cls, cells: Ints, sides: Ints, residuals: Floats, sample_weight: Floats, values: Floats
    ) -> "CellGaps":
        """`residuals` is the group's indicator, less what the features say of it."""

        def sum_in_cell(term: Floats | Bools) -> Floats:
            return sum_by_code(cells, sample_weight * term, len(values))[cells]

        is_group, is_reference = sides > 0, sides < 0
        information = sum_in_cell(residuals * is_group)
        typical = safe_divide(
            information, np.where(is_group, sum_in_cell(is_group), sum_in_cell(is_reference))
        )
        is_eligible = sides * residuals > np.maximum(_MIN_RELATIVE_WEIGHT * typical, 1e-9)
        weights = safe_divide(sample_weight * residuals, information.clip(0))
        return cls(cells, sides, weights, is_eligible, values, np.zeros(len(values)))

    def compute_shift(self, changes: Floats) -> Floats:
        return sum_by_code(self.cells, self.weights * changes, len(self.values))

    def calibrate(
        self, changes: Floats, audited: Floats, is_missed: Bools, limit: float
    ) -> "CellGaps":
        """Return a copy in which `changes` give the `audited` gaps. A cell that moved by over half
        the `limit` has its weights rescaled, and one that `is_missed` gets a wider margin."""
        predicted = self.compute_shift(changes)
        shift = np.where(np.isnan(audited - self.values), predicted, audited - self.values)
        gains = np.where(np.abs(predicted) > limit / 2, safe_divide(shift, predicted), 1.0).clip(
            0.5, 3
        )
        return replace(
            self,
            weights=self.weights * gains[self.cells],
            values=self.values + shift - gains * predicted,
            margins=np.where(is_missed, self.margins + _MARGIN_INCREMENT, self.margins),
        )


@dataclass(frozen=True, eq=False)
class FloorSolver:
    """`to_gap_units` converts the raises of some rows. `bounds` are the limit's, in those units."""

    residuals: Floats
    cap: float
    bounds: tuple[float, float]
    to_gap_units: Callable[[Floats, Ints | slice], Floats]

    def predict_gaps(self, gaps: CellGaps, raises: Floats) -> Floats:
        return gaps.values + gaps.compute_shift(self.to_gap_units(raises, slice(None)))

    def solve_raises(self, all_gaps: Sequence[CellGaps]) -> Floats:
        """Return each person's raise to the highest of their floors, which are solved in turn."""
        layers = np.zeros((len(all_gaps), len(self.residuals)))
        for _ in range(_MAX_SWEEPS):
            before = layers.max(axis=0)
            for layer, gaps in zip(layers, all_gaps, strict=True):
                layer[:] = 0
                layer[:] = self._solve_floors(gaps, layers.max(axis=0))
            if len(all_gaps) == 1 or np.allclose(layers.max(axis=0), before, atol=1e-5):
                break
        return np.asarray(layers.max(axis=0))

    def solve_uniform_raises(self, all_gaps: Sequence[CellGaps]) -> Floats:
        """Return the raises of one percentage for everyone of the lower-paid side."""
        uniform = replace(self, residuals=np.zeros_like(self.residuals))
        return uniform.solve_raises(
            [replace(gaps, is_eligible=gaps.sides != 0) for gaps in all_gaps]
        )

    def fit_budget(self, raises: Floats, cost: Callable[[Floats], float], budget: float) -> Floats:
        """Return the part of the `raises` below one common floor, as high as the budget allows."""
        if cost(raises) <= budget:
            return raises
        rows = np.flatnonzero(raises)

        def truncate_raises(floor: Floats) -> Floats:
            part = np.zeros_like(raises)
            part[rows] = (floor - self.residuals[rows]).clip(0, raises[rows])
            return part

        return truncate_raises(
            self._bisect(lambda floor: np.array([cost(truncate_raises(floor)) > budget]), 1)[0]
        )

    def _solve_floors(self, gaps: CellGaps, other_raises: Floats) -> Floats:
        current, lifted = self.predict_gaps(gaps, other_raises), np.zeros_like(other_raises)
        low, high = (bound * (1 - gaps.margins) for bound in self.bounds)
        lower_side = (current < low).astype(int) - (current > high)
        rows = np.flatnonzero(gaps.is_eligible & (gaps.sides == lower_side[gaps.cells]))
        needed = lower_side * (np.where(lower_side > 0, low, high) * (1 - _TARGET_MARGIN) - current)
        cells, residuals = gaps.cells[rows], self.residuals[rows]
        weights, other_changes = (
            (gaps.sides * gaps.weights)[rows],
            self.to_gap_units(other_raises[rows], rows),
        )

        def apply_floors(floors: Floats) -> Floats:
            return np.asarray((floors[cells] - residuals).clip(0, self.cap))

        def is_sufficient(floors: Floats) -> Bools:
            added = (self.to_gap_units(apply_floors(floors), rows) - other_changes).clip(0)
            return np.asarray(np.bincount(cells, weights * added, len(current)) >= needed)

        def compute_mean(values: Floats) -> Floats:
            return np.asarray(
                safe_divide(*(sum_by_code(cells, weights * v, len(current)) for v in (values, 1.0)))
            )

        # Nobody is lifted past what a like person of the better-paid side gets.
        slope = (
            compute_mean(self.to_gap_units(np.full(len(rows), _DIFFERENCE_STEP), rows))
            / _DIFFERENCE_STEP
        )
        shortfall = safe_divide(np.abs(current), slope * np.bincount(cells, weights, len(current)))
        parity = compute_mean(residuals + other_raises[rows]) + shortfall
        lifted[rows] = apply_floors(np.fmin(self._bisect(is_sufficient, len(current))[1], parity))
        return lifted

    def _bisect(self, is_past: Callable[[Floats], Bools], size: int) -> tuple[Floats, Floats]:
        low, high = (np.full(size, end) for end in (self.residuals.min(), self.residuals.max()))
        high += self.cap
        for _ in range(_BISECTION_STEPS):
            is_above = is_past(middle := (low + high) / 2)
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        return low, high
