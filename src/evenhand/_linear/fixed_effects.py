"""Categories as sparse columns of levels, and the solver of their normal equations."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, lapack

from evenhand._arrays import Bools, Floats, Ints, list_chunks, sum_by_code
from evenhand._errors import ConvergenceError

_TILE_ROWS = 8_192
# Factoring is faster than iterating up to this many levels outside the largest category, and
# while their cube is under this multiple of the pairs of levels that occur.
_MAX_FACTORED_LEVELS, _FACTORING_COST_RATIO = 1_200, 50_000
_COLLINEARITY_TOLERANCE, _SOLVER_TOLERANCE = 1e-10, 1e-8
_MAX_ITERATIONS = 10_000


def encode_levels(labels: Floats | Ints) -> Ints:
    """Return consecutive codes from 0, in the order of the non-negative integer `labels`."""
    if labels.max() > 10 * len(labels) + 1e5:
        return np.unique(labels, return_inverse=True)[1]
    indices = labels.astype(np.intp)
    return np.asarray((np.cumsum(np.bincount(indices) > 0) - 1)[indices])


def cross_levels(first: Ints, second: Ints) -> Ints:
    """Return a code for each pair of levels that occurs."""
    return encode_levels(first.astype(np.int64) * (second.max() + 1) + second)


class LevelBlock(NamedTuple):
    """One column for each level: its indicator or, with `values`, the indicator times those.

    Within each level, the `values` of one category's blocks must be centred and orthogonal.
    """

    levels: Ints
    values: Floats | None = None

    @property
    def size(self) -> int:
        return int(self.levels.max()) + 1

    def take(self, row_mask: Bools) -> LevelBlock:
        values = None if self.values is None else self.values[row_mask]
        return LevelBlock(self.levels[row_mask], values)


def build_level_matrix(
    blocks: Sequence[LevelBlock], sizes: Sequence[int], sqrt_weights: Floats
) -> sparse.csr_array:
    """Return the CSR matrix of shape (rows, sum(sizes)), each row times its `sqrt_weights`."""
    row_count, starts = len(sqrt_weights), np.cumsum([0, *sizes], dtype=np.int32)
    columns = np.empty((row_count, len(blocks)), dtype=np.int32)
    entries = np.empty(columns.shape)
    # A row's entries are contiguous, so they are filled while the row is in the cache.
    for tile in list_chunks(row_count, _TILE_ROWS):
        entries[tile] = sqrt_weights[tile, None]
        for index, block in enumerate(blocks):
            np.add(block.levels[tile], starts[index], out=columns[tile, index], casting="unsafe")
            if block.values is not None:
                entries[tile, index] *= block.values[tile]
    row_starts = np.arange(row_count + 1, dtype=np.int32) * len(blocks)
    return sparse.csr_array((entries.ravel(), columns.ravel(), row_starts), (row_count, starts[-1]))


def compute_half_gram(
    blocks: Sequence[LevelBlock], sizes: Sequence[int], sqrt_weights: Floats, first_block: int = 0
) -> sparse.csr_array:
    """Return the upper triangle of the level matrix's Gram matrix, with half its diagonal.

    Adding its transpose gives the Gram matrix. Counting pairs of levels is faster than a sparse
    product. Pairs of blocks that both precede `first_block` are left empty.
    """
    starts, weights = np.cumsum([0, *sizes]).tolist(), np.square(sqrt_weights)
    levels = [block.levels.astype(np.intp, copy=False) for block in blocks]
    triplets = []
    for i, block in enumerate(blocks):
        weighted = weights if block.values is None else weights * block.values
        for j, other in list(enumerate(blocks))[max(i, first_block) :]:
            products = weighted if other.values is None else weighted * other.values
            if i == j:
                rows = columns = np.arange(sizes[i])
                products = np.bincount(levels[i], products, sizes[i]) / 2
            elif sizes[i] * sizes[j] > len(weights):
                rows, columns = levels[i], levels[j]
            else:
                products = np.bincount(levels[i] * sizes[j] + levels[j], products)
                rows, columns = np.divmod(np.arange(len(products)), sizes[j])
            triplets.append((products, rows + starts[i], columns + starts[j]))
    entries, *indices = map(np.concatenate, zip(*triplets, strict=True))
    return sparse.csr_array((entries, [i.astype(np.int32) for i in indices]), (starts[-1],) * 2)


class LevelTest(NamedTuple):
    """The sum of squares that a block would explain beyond chance, and its z statistic."""

    excess: float
    z: float


def run_level_test(
    block: LevelBlock, sqrt_weights: Floats, residual: Floats, units: Ints | None
) -> LevelTest:
    """Test whether `block` explains `residual`, which is already times `sqrt_weights`.

    The statistic sums the products of different `units` within a level. Their mean is 0 unless
    the levels differ.
    """
    levels = block.levels
    column = sqrt_weights if block.values is None else sqrt_weights * block.values
    level_weights = np.bincount(levels, column**2)
    scores: Floats = column * residual
    if units is not None:
        cells = cross_levels(levels, units)
        scores, levels = sum_by_code(cells, scores), np.empty(cells.max() + 1, dtype=np.intp)
        levels[cells] = block.levels
    squares = scores * scores
    sums, second, fourth = (np.bincount(levels, k) for k in (scores, squares, squares**2))
    pairs = second**2 - fourth
    if block.values is not None:
        # The level's mean is already fitted, which takes one degree of freedom from its residuals.
        second *= 1 + 1 / (np.bincount(levels) - 1).clip(1)
        pairs *= np.bincount(levels) > 2
    inverse = 1 / np.where(level_weights > 1e-12, level_weights, np.inf)
    excess, variance = (sums**2 - second) @ inverse, 2 * pairs @ inverse**2
    if variance <= 1e-18 * len(sqrt_weights):
        return LevelTest(0.0, 0.0)
    # A chi-squared variable with these moments, made normal by Wilson and Hilferty's cube root.
    mean = second @ inverse
    scale = np.sqrt(variance) / (3 * mean)
    return LevelTest(float(excess), float((np.cbrt(1 + excess / mean) - 1 + scale**2) / scale))


class FixedEffects:
    """The span of some blocks of levels. Vectors have shape (rows, columns) and are multiplied by
    `sqrt_weights`, which makes every projection orthogonal.

    `leading` holds the largest category and its slopes, whose normal equations are diagonal.
    """

    def __init__(
        self,
        blocks: Sequence[LevelBlock],
        sqrt_weights: Floats,
        gram: sparse.csr_array | None = None,
    ) -> None:
        self.blocks = list(blocks) or [LevelBlock(np.zeros(len(sqrt_weights), dtype=np.int32))]
        self.sizes = sizes = [block.size for block in self.blocks]
        self.sqrt_weights = sqrt_weights
        self.matrix = build_level_matrix(self.blocks, sizes, sqrt_weights)
        # Transposing a sparse matrix takes longer than a small product with it.
        self.transposed = self.matrix.T
        if gram is None:
            gram = (half := compute_half_gram(self.blocks, sizes, sqrt_weights)) + half.T
        self.gram = gram
        largest = self.blocks[
            np.argmax(np.multiply(sizes, [b.values is None for b in self.blocks]))
        ]
        is_leading = [
            block is largest
            or (block.values is not None and np.array_equal(block.levels, largest.levels))
            for block in self.blocks
        ]
        self.leading = list(compress(self.blocks, is_leading))
        self._order = np.argsort(~np.repeat(is_leading, sizes), kind="stable")
        gram = self.gram if all(is_leading) else self.gram[self._order][:, self._order]
        self._solver = LevelSolver(gram, largest.size * sum(is_leading), _SOLVER_TOLERANCE)
        self.rank = self._solver.rank

    def add_block(self, block: LevelBlock) -> FixedEffects:
        blocks, gram = [*self.blocks, block], self.gram.copy()
        sizes = [*self.sizes, block.size]
        half = compute_half_gram(blocks, sizes, self.sqrt_weights, len(self.blocks))
        gram.resize(half.shape)
        return FixedEffects(blocks, self.sqrt_weights, gram + half + half.T)

    def remove_block(self, index: int) -> FixedEffects:
        is_kept = np.arange(len(self.blocks)) != index
        kept = np.flatnonzero(is_kept.repeat(self.sizes))
        gram = self.gram[kept][:, kept] if len(kept) else None
        return FixedEffects(list(compress(self.blocks, is_kept)), self.sqrt_weights, gram)

    def solve(self, sums: Floats, squares: Floats) -> Floats:
        """Return the effects, in the order of `blocks`. See `LevelSolver.solve`."""
        effects = np.empty_like(sums)
        effects[self._order] = self._solver.solve(sums[self._order], squares)
        return effects

    def compute_residuals(self, vectors: Floats) -> Floats:
        effects = self.solve(self.transposed @ vectors, dot_columns(vectors, vectors))
        return np.asarray(vectors - self.matrix @ effects)


class LevelSolver:
    """Solves `gram @ x = sums`. The first `diagonal_size` levels are those of one category, whose
    block of `gram` is diagonal, so only its Schur complement needs a solver."""

    def __init__(self, gram: sparse.csr_array, diagonal_size: int, tolerance: float) -> None:
        diagonal, split = gram.diagonal(), diagonal_size
        self._inverse = 1 / np.where(diagonal > 0, diagonal, np.inf)[:, None]
        self._split, self._tolerance = split, tolerance
        self._factor: tuple[Ints, Floats] | None = None
        if split == len(diagonal):
            return
        self._cross, self._rest = gram[:split, split:], gram[split:, split:]
        self._scaled = sparse.diags_array(self._inverse[:split, 0]) @ self._cross
        self._scaled_transposed = self._scaled.T
        max_levels = max(_MAX_FACTORED_LEVELS, np.cbrt(_FACTORING_COST_RATIO * self._cross.nnz))
        if self._rest.shape[0] <= max_levels:
            schur = (self._rest - self._cross.T @ self._scaled).toarray()
            self._factor = factor_independent_columns(schur, diagonal[split:])

    def solve(self, sums: Floats, squares: Floats | float = 0.0) -> Floats:
        """Return coefficients of shape (levels, columns): one solution, if there are many.

        Singular equations need each column's sum of `squares`, which scales the tolerance. The
        `sums` of a residual are rounding error, and iterating on that would diverge.

        Raises:
            ConvergenceError: if conjugate gradients do not reach the tolerance.
        """
        if self._split == len(sums):
            return sums * self._inverse
        first, rest = sums[: self._split], sums[self._split :]
        rhs = rest - self._scaled_transposed @ first
        if self._factor is None:
            others = self._run_conjugate_gradients(rhs, squares)
        else:
            kept, cholesky = self._factor
            others = np.zeros_like(rhs)
            if len(kept):
                others[kept] = cho_solve((cholesky, False), rhs[kept], check_finite=False)
        return np.vstack([first * self._inverse[: self._split] - self._scaled @ others, others])

    @property
    def rank(self) -> int:
        """Exact if the system was factored. Otherwise collinear levels are counted too."""
        occupied = np.count_nonzero(self._inverse[: self._split])
        rest = self._inverse[self._split :]
        return int(occupied + (len(self._factor[0]) if self._factor else np.count_nonzero(rest)))

    def _run_conjugate_gradients(self, rhs: Floats, squares: Floats | float) -> Floats:
        """Solve for all columns at once, with the levels' sizes as preconditioner."""
        inverse = self._inverse[self._split :]
        solution, residual = np.zeros_like(rhs), rhs.copy()
        direction = residual * inverse
        norms = dot_columns(residual, direction)
        max_norms = self._tolerance**2 * np.maximum(norms, squares)
        for _ in range(_MAX_ITERATIONS):
            if not (is_active := norms > max_norms).any():
                return solution
            image = self._rest @ direction - self._cross.T @ (self._scaled @ direction)
            curvature = dot_columns(direction, image)
            step_size = is_active * norms / np.where(curvature > 0, curvature, np.inf)
            solution += step_size * direction
            residual -= step_size * image
            norms, previous = dot_columns(residual, residual * inverse), norms
            momentum = norms / np.where(previous > 0, previous, np.inf)
            direction = residual * inverse + momentum * direction
        raise ConvergenceError("fixed-effects solver", _MAX_ITERATIONS, self._tolerance)


def factor_independent_columns(
    gram: Floats, squares: Floats, tolerance: float = _COLLINEARITY_TOLERANCE
) -> tuple[Ints, Floats]:
    """Return the indices of linearly independent columns, and their upper Cholesky factor.

    `squares` holds the columns' sums of squares before anything was projected out of them.
    """
    scale = np.sqrt(np.where(squares > 0, squares, 1.0))
    scaled = gram / np.outer(scale, scale)
    if scaled.diagonal().max(initial=0) <= tolerance:
        return np.empty(0, dtype=int), np.empty((0, 0))
    cholesky, order, rank, _ = lapack.dpstrf(scaled, tol=tolerance)
    kept = order[:rank] - 1
    return kept, np.triu(cholesky[:rank, :rank]) * scale[kept]


def dot_columns(first: Floats, second: Floats) -> Floats:
    """Return the dot product of each pair of columns, in shape (columns,)."""
    return np.asarray(np.einsum("ij,ij->j", first, second))
