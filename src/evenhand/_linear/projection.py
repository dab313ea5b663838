"""Weighted least squares with categories absorbed, by the Frisch-Waugh-Lovell theorem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve

from evenhand._arrays import Floats, Ints, list_chunks, safe_divide
from evenhand._linear.fixed_effects import (
    FixedEffects,
    LevelBlock,
    LevelSolver,
    build_level_matrix,
    dot_columns,
    factor_independent_columns,
)

_COLLINEARITY_TOLERANCE = 1e-8
_REGRESSION_TOLERANCE, _ROUNDING_ERROR = 1e-12, 1e-10
# Up to this many columns a row, the dense columns' leverage is negligible.
_NEGLIGIBLE_LEVERAGE = 0.005
# Rounding error in a direction grows with the square of the columns that cancel to make it.
_MAX_CANCELLATION = 1e12
_MAX_IDEMPOTENCE_ERROR = 0.01
_TILE_CELLS = 400_000


class Candidates(NamedTuple):
    """Unweighted `columns` that might join a projection: their `sums` by level, the levels'
    `effects` on them, their `products` with each other, their `coordinates` on its other columns,
    the `gram` matrix of their residuals, and their `scores` on some other residuals."""

    columns: Sequence[Floats]
    sums: Floats
    effects: Floats
    products: Floats
    coordinates: Floats
    gram: Floats
    scores: Floats


@dataclass(frozen=True, eq=False)
class Projection:
    """Fixed effects and dense columns, in `chunks` as they were added.

    The columns are stored unchanged. Small matrices say how they overlap: their `sums` by level,
    the levels' `effects` on them, and a `whitener` that makes their residuals orthonormal.
    `squares` holds their sums of squares.
    """

    fixed_effects: FixedEffects
    chunks: tuple[Floats, ...] = ()
    sums: Floats = field(default_factory=lambda: np.empty(0))
    effects: Floats = field(default_factory=lambda: np.empty(0))
    whitener: Floats = field(default_factory=lambda: np.empty(0))
    squares: Floats = field(default_factory=lambda: np.empty(0))

    @property
    def width(self) -> int:
        return int(self.whitener.shape[1]) if self.chunks else 0

    @property
    def sqrt_weights(self) -> Floats:
        return self.fixed_effects.sqrt_weights

    def residualize(self, columns: Floats) -> Floats:
        """Return the residuals of unweighted `columns`, of shape (rows,) or (rows, columns)."""
        matrix, sqrt_weights = columns.reshape(len(columns), -1), self.sqrt_weights[:, None]
        if self._is_unweighted:
            return self.compute_residuals(np.ascontiguousarray(matrix, float)).reshape(
                columns.shape
            )
        residuals = self.compute_residuals(matrix * sqrt_weights)
        residuals /= sqrt_weights
        return residuals.reshape(columns.shape)

    @cached_property
    def _is_unweighted(self) -> bool:
        return bool((self.sqrt_weights == 1).all())

    def compute_residuals(self, vectors: Floats) -> Floats:
        """Return the residuals of `vectors` that are already multiplied by `sqrt_weights`."""
        if not self.chunks:
            return self.fixed_effects.compute_residuals(vectors)
        sums = self.fixed_effects.transposed @ vectors
        products = np.vstack([chunk.T @ vectors for chunk in self.chunks])
        slopes = self.whitener @ self._compute_coordinates(products, sums)
        effects = self.fixed_effects.solve(sums, dot_columns(vectors, vectors))
        residuals = vectors - self.fixed_effects.matrix @ (effects - self.effects @ slopes)
        residuals -= self._combine_columns(slopes)
        return np.asarray(residuals)

    def regress(self, target: Floats, columns: Sequence[Floats] | Floats) -> Floats:
        """Return the weighted least-squares coefficients of `target` on projected `columns`."""
        weighted = np.asarray(columns) * self.sqrt_weights
        gram, sums = weighted @ weighted.T, weighted @ (target * self.sqrt_weights)
        # A column that is only rounding error gets no coefficient.
        scale = safe_divide(1.0 * (gram.diagonal() > 1e-16 * len(target)), np.sqrt(gram.diagonal()))
        scaled = np.linalg.lstsq(gram * np.outer(scale, scale), sums * scale, 1e-9)[0]
        return np.asarray(scale * scaled)

    def predict(self, target: Floats, columns: Sequence[Floats]) -> Floats:
        """Return the part of `target` that projected `columns` explain."""
        if not columns:
            return np.zeros(len(target))
        return np.asarray(self.regress(target, columns) @ np.asarray(columns))

    def preserves_residuals(self, residuals: Floats) -> bool:
        """Check that projecting its own standardised `residuals` again leaves them unchanged,
        which rounding error in nearly collinear terms can prevent."""
        errors = np.linalg.norm(self.compute_residuals(residuals) - residuals, axis=0)
        min_norm = _MAX_IDEMPOTENCE_ERROR * len(residuals) ** 0.5
        norms = np.linalg.norm(residuals, axis=0).clip(min_norm)
        return bool((errors <= _MAX_IDEMPOTENCE_ERROR * norms).all())

    def _compute_coordinates(self, products: Floats, sums: Floats) -> Floats:
        """From some vectors' `products` with the dense columns and their `sums` by level."""
        if not self.chunks:
            return products
        return np.asarray(self.whitener.T @ (products - self.effects.T @ sums))

    def _combine_columns(self, slopes: Floats) -> Floats:
        ends = np.cumsum([chunk.shape[1] for chunk in self.chunks[:-1]], dtype=int)
        pairs = zip(self.chunks, np.split(slopes, ends), strict=True)
        return reduce(iadd, (chunk @ chunk_slopes for chunk, chunk_slopes in pairs))

    def evaluate_candidates(
        self, columns: Sequence[Floats], residuals: Floats | None = None
    ) -> Candidates:
        """Work by tiles of rows, since all `columns` in double precision exceed the cache."""
        fixed, row_count, column_count = self.fixed_effects, len(self.sqrt_weights), len(columns)
        others = [*self.chunks, np.empty((row_count, 0)) if residuals is None else residuals]
        step, totals = max(_TILE_CELLS // column_count, 1), list[Floats]()
        for tile in list_chunks(row_count, step):
            weighted = _weight_columns([c[tile] for c in columns], self.sqrt_weights[tile])
            levels = fixed.transposed if step >= row_count else fixed.matrix[tile].T
            tile_totals = [levels @ weighted, weighted.T @ weighted]
            tile_totals += [other[tile].T @ weighted for other in others]
            totals = list(map(iadd, totals, tile_totals)) or tile_totals
        sums, products, *cross_products, scores = totals
        effects = fixed.solve(sums, products.diagonal())
        stacked = np.vstack([np.empty((0, column_count)), *cross_products])
        coordinates = self._compute_coordinates(stacked, sums)
        gram = products - sums.T @ effects - coordinates.T @ coordinates
        gram = (gram + gram.T) / 2
        return Candidates(columns, sums, effects, products, coordinates, gram, scores.T)

    def add_columns(self, columns: Sequence[Floats] | Floats) -> Projection:
        """Return the projection with more unweighted `columns`, each of shape (rows,)."""
        if not len(columns):
            return self
        return self.add_candidates(self.evaluate_candidates(list(columns)), np.arange(len(columns)))

    def add_candidates(self, candidates: Candidates, indices: Ints) -> Projection:
        """Return the projection with those candidates at `indices` that are not collinear."""
        kept, cholesky = factor_independent_columns(
            candidates.gram[np.ix_(indices, indices)],
            candidates.products.diagonal()[indices],
            _COLLINEARITY_TOLERANCE,
        )
        if not len(kept):
            return self
        kept, whitener = indices[kept], np.linalg.inv(cholesky)
        squares = candidates.products.diagonal()[kept]
        sums, effects = candidates.sums[:, kept], candidates.effects[:, kept]
        if self.chunks:
            above = -self.whitener @ candidates.coordinates[:, kept] @ whitener
            below = np.zeros((len(kept), self.width))
            whitener = np.block([[self.whitener, above], [below, whitener]])
            sums, effects = np.hstack([self.sums, sums]), np.hstack([self.effects, effects])
            squares = np.concatenate([self.squares, squares])
        is_unstable = (squares @ np.square(whitener[:, self.width :])) > _MAX_CANCELLATION
        if is_unstable.any():
            return self.add_candidates(candidates, np.delete(kept, is_unstable.argmax()))
        chunk = _weight_columns([candidates.columns[i] for i in kept], self.sqrt_weights)
        chunks = *self.chunks, chunk
        return Projection(self.fixed_effects, chunks, sums, effects, whitener, squares)

    def absorb_block(self, block: LevelBlock) -> Projection:
        fixed_effects = self.fixed_effects.add_block(block)
        if not self.chunks:
            return Projection(fixed_effects)
        added = build_level_matrix([block], [block.size], self.sqrt_weights).T
        sums = np.vstack([self.sums, np.hstack([added @ chunk for chunk in self.chunks])])
        effects = fixed_effects.solve(sums, self.squares)
        # In the old orthonormal coordinates, the new block subtracts from the identity.
        removed = self.whitener.T @ (sums.T @ effects - self.sums.T @ self.effects) @ self.whitener
        eigenvalues, axes = np.linalg.eigh(np.eye(self.width) - (removed + removed.T) / 2)
        is_kept = eigenvalues > _COLLINEARITY_TOLERANCE**0.5
        whitener = self.whitener @ axes[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        # The rotation adds up the errors of several directions that were each within bounds.
        whitener = whitener[:, self.squares @ np.square(whitener) <= 10 * _MAX_CANCELLATION]
        return Projection(fixed_effects, self.chunks, sums, effects, whitener, self.squares)

    @property
    def residual_fraction(self) -> float:
        """The residual degrees of freedom over the row count."""
        return max(1 - (self.fixed_effects.rank + self.width) / len(self.sqrt_weights), 0.05)

    @property
    def degrees_of_freedom(self) -> float:
        return self.residual_fraction * len(self.sqrt_weights)

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix, without the part of the smaller categories."""
        leverage = np.zeros(len(self.sqrt_weights))
        if self.width > _NEGLIGIBLE_LEVERAGE * len(leverage):
            basis = self._combine_columns(self.whitener)
            basis -= self.fixed_effects.matrix @ (self.effects @ self.whitener)
            leverage = np.einsum("ij,ij->i", basis, basis)
        for levels, values in self.fixed_effects.leading:
            squares = np.square(self.sqrt_weights * (1.0 if values is None else values))
            leverage += squares / np.bincount(levels, squares).clip(1e-300)[levels]
        return np.asarray(np.minimum(leverage, 1.0))

    @property
    def crossed_leverage(self) -> float:
        """The mean leverage of the smaller categories."""
        return float(1 - self.residual_fraction - self.leverage.mean())


def _weight_columns(columns: Sequence[Floats], sqrt_weights: Floats) -> Floats:
    """Return shape (rows, columns), in double precision: rounding a weighted column would let the
    fit read the weights, which may depend on the outcome."""
    weighted = np.array(columns, dtype=float)
    weighted *= sqrt_weights
    return weighted.T


@dataclass(frozen=True, eq=False)
class Regressors:
    """Some rows, times their `sqrt_weights`: sparse `levels`, and dense `columns` of shape
    (columns, rows) that hold the groups' indicators, then the numbers, then the outcomes."""

    levels: sparse.csr_array
    columns: Floats
    sqrt_weights: Floats

    @classmethod
    def from_columns(
        cls,
        blocks: Sequence[LevelBlock],
        sizes: Sequence[int],
        columns: Floats,
        sqrt_weights: Floats,
    ) -> Regressors:
        """The diagonal_size category comes first. `columns` is modified in place."""
        columns *= sqrt_weights
        return cls(build_level_matrix(blocks, sizes, sqrt_weights), columns, sqrt_weights)

    def compute_sums(self) -> dict[str, Floats | sparse.csr_array]:
        return {"cross": self.levels.T @ self.columns.T, "columns": self.columns @ self.columns.T}


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The plain regression of the outcomes on the groups and the features. It is solved from sums
    that add over parts of a table, so a long table gives the same answer as a short one.

    `effects` regresses each dense column on the levels. Of the other regressors, those `kept`
    are not collinear; `inverse` is their inverted Gram matrix once the levels are absorbed."""

    effects: Floats
    kept: Ints
    inverse: Floats
    coefficients: Floats
    residual_squares: Floats
    rank: int

    @classmethod
    def solve(
        cls,
        sums: dict[str, Floats | sparse.csr_array],
        diagonal_size: int,
        group_count: int,
        outcome_count: int,
    ) -> LeastSquares:
        """`sums` are those of the `Regressors`, and "half" is their levels' half Gram matrix.
        `diagonal_size` is the level count of the first category."""
        solver = LevelSolver(sums["half"] + sums["half"].T, diagonal_size, _REGRESSION_TOLERANCE)
        squares = sums["columns"].diagonal()
        effects = solver.solve(sums["cross"], squares)
        gram = sums["columns"] - sums["cross"].T @ effects
        # The numbers are pivoted first, so that it is a group that they make redundant.
        numbers = np.arange(group_count, len(gram) - outcome_count)
        independent, cholesky = factor_independent_columns(
            gram[np.ix_(numbers, numbers)], squares[numbers]
        )
        numbers, group_gram = numbers[independent], gram[:group_count, :group_count]
        if len(numbers):
            cross = gram[numbers, :group_count]
            group_gram = group_gram - cross.T @ cho_solve((cholesky, False), cross)
        identified = factor_independent_columns(group_gram, squares[:group_count])[0]
        kept = np.sort(np.concatenate([identified, numbers]))
        scale = np.outer(*[gram.diagonal()[kept] ** -0.5] * 2)
        inverse = np.linalg.inv(gram[np.ix_(kept, kept)] * scale) * scale
        coefficients = inverse @ gram[kept, -outcome_count:]
        # Where pay follows a scale exactly, rounding would be tested against rounding.
        effect_squares = np.square(coefficients) * gram.diagonal()[kept, None]
        coefficients[effect_squares < _ROUNDING_ERROR**2 * squares[-outcome_count:]] = 0.0
        explained = (gram[kept, -outcome_count:] * coefficients).sum(axis=0)
        if len(identified) < group_count:
            # A group that is collinear with a dropped one is no longer set against the reference.
            dropped = np.setdiff1d(np.arange(group_count), identified)
            aliased = np.abs(inverse @ gram[np.ix_(kept, dropped)]).max(axis=1) > 1e-6
            inverse = np.where((aliased & (kept < group_count))[:, None], 0.0, inverse)
        residual_squares = gram.diagonal()[-outcome_count:] - explained
        return cls(effects, kept, inverse, coefficients, residual_squares, solver.rank + len(kept))

    def compute_scores(self, rows: Regressors) -> tuple[Floats, Floats]:
        """Return each row's weight in each kept coefficient, and its residual in each outcome."""
        kept_count, outcome_count = self.coefficients.shape
        mixing = np.zeros((kept_count + outcome_count, len(rows.columns)))
        mixing[:, self.kept] = np.vstack([self.inverse.T, -self.coefficients.T])
        mixing[kept_count:, -outcome_count:] = np.eye(outcome_count)
        scores = mixing @ rows.columns
        scores -= (rows.levels @ (self.effects @ mixing.T)).T
        scores /= rows.sqrt_weights
        return scores[:kept_count], scores[kept_count:]
