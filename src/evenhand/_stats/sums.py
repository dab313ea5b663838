"""From per-row terms to estimates: the only module that computes sampling variances.

Every estimate starts as a ratio of two totals within a cell, with the linearised variance of
Woodruff (1971), "A simple method for approximating the variance of a complicated estimate".
Time grows with the rows and memory with the cells: blocks share no row, so without clusters the
covariance is block-diagonal, and with them it is kept as a sparse matrix of cells by clusters.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, order_by_code, safe_divide
from evenhand._stats.estimate import Estimate, Matrix, compute_row_products, scale_rows
from evenhand._stats.sampling import EstimatedMembership, MembershipDerivative, Partition

# A standard deviation this small relative to the value is rounding error.
_ROUNDING_TOLERANCE = 1e-13
# Up to this many entries, a dense matrix is faster than a sparse one, and fits in the cache.
_MAX_DENSE_ENTRIES = 2**16

Name = TypeVar("Name", bound=Hashable)


class Ratio(NamedTuple):
    """Per-row terms of the estimate Σ numerator / Σ denominator. No denominator means 1.

    A row's influence is `numerator - value * denominator`, unless the ratio has a `score`. Then it
    is `score - value * slope`, or `score` alone. A slope lets each stratum be centred on its own
    value. Each term has shape (rows,) or, under soft membership, may have shape (groups, rows).
    """

    numerator: Floats | Bools
    denominator: Floats | Bools | None = None
    score: Floats | None = None
    slope: Floats | None = None


Terms = dict[Hashable, Ratio]


@dataclass(frozen=True, eq=False)
class RatioSummary:
    """One ratio in every cell.

    Attributes:
        total_weight: The denominator's weighted total. This and the next two have shape (cells,).
        sample_count: The number of observations in the denominator.
        effective_units: Kish's number of equally weighted independent rows or clusters.
        residual_moments: The sums of the residuals' squares and cubes, in shape (2, cells).
        is_soft: Whether group membership is a weight, and not an indicator.
    """

    estimate: Estimate
    total_weight: Floats
    sample_count: Floats
    effective_units: Floats
    residual_moments: Floats
    is_binary: bool
    is_clustered: bool
    is_soft: bool

    @property
    def effective_rows(self) -> Floats:
        """The effective size of each cell if its clusters are ignored."""
        return self.sample_count if self.is_clustered else self.effective_units


class _RatioLayout(NamedTuple):
    position: int
    is_binary: bool
    is_centred: bool


@dataclass(frozen=True, eq=False)
class Sums(Mapping[Hashable, RatioSummary]):
    """Ratios that were summed together, and so can be combined. `+` joins parts of a table.

    A component is one ratio for one cell of a block. A block has one cell, or one for each soft
    group. Each component has two columns, its scores and its slopes. The errors of any estimated
    membership are further columns.

    Attributes:
        centres: Shape (blocks, components). Residuals are taken about these, which are near the
            values, to keep precision.
        totals: Shape (6, blocks, components): the weighted residuals' powers 0 to 3, the number of
            observations, and the slopes.
        products: The columns' cross-products, in shape (blocks, columns, columns).
        unit_columns: In place of `products`, the columns themselves, as matrices (cells, units).
        gradients: Shape (blocks, components, 2, groups²): how membership errors move the totals.
    """

    layouts: Mapping[Hashable, _RatioLayout]
    centres: Floats
    totals: Floats
    products: Floats | None
    unit_columns: list[Matrix]
    is_clustered: bool
    is_soft: bool
    gradients: Floats | None = None
    _summaries: dict[Hashable, RatioSummary] = field(default_factory=dict, init=False)

    @classmethod
    def from_ratios(
        cls,
        terms: Mapping[Name, Ratio],
        partition: Partition,
        by_unit: bool = False,
        derivatives: Mapping[Name, Sequence[MembershipDerivative]] | None = None,
    ) -> Sums:
        """Sum each ratio of `terms` in every cell of `partition`.

        `by_unit` keeps an influence value for each row. Clusters always keep theirs. Terms that
        already include estimated membership must give their `derivatives` by it.
        """
        estimated, is_clustered = partition.estimated_membership, partition.clusters is not None
        is_soft = partition.membership is not None or estimated is not None
        layouts: dict[Hashable, _RatioLayout] = {
            name: _RatioLayout(i, r.numerator.dtype == bool, r.score is None or r.slope is not None)
            for i, (name, r) in enumerate(terms.items())
        }
        ratios = list(terms.values())
        components = [_sum_ratio(c, partition) for r in ratios for c in _split_ratio(r, partition)]
        centres, totals, scores, slopes = zip(*components, strict=True)
        columns, products, matrices, gradients = [*scores, *slopes], None, [], None
        noisy = None if estimated is None or estimated.mixing_weights is None else estimated
        if noisy is not None:
            by_component = derivatives.values() if derivatives else _differentiate(ratios, noisy)
            gradients = np.stack([noisy.compute_gradient(d, partition) for d in by_component], 1)
        if by_unit or is_clustered:
            columns += [] if noisy is None else list(noisy.compute_errors(slice(None)))
            width = len(components) // len(terms)
            starts = range(0, len(columns), width)
            matrices = [_sum_by_unit(columns[start : start + width], partition) for start in starts]
        elif len(components) == 1 and _is_unweighted_mean(ratios[0], partition):
            # The totals are the cross-products already, which saves three passes.
            products = totals[0][[2, 1, 1, 0]].T.reshape(-1, 2, 2)
        elif estimated is not None or partition.block_count == 1:
            products = _compute_tiled_products(columns, noisy, partition)
        else:
            products = _compute_pairwise_products(columns, partition)
        stacked = np.stack(centres, axis=-1), np.stack(totals, axis=-1)
        return cls(layouts, *stacked, products, matrices, is_clustered, is_soft, gradients)

    def __add__(self, other: Sums) -> Sums:
        """Join two parts, which must share no unit."""
        centres = np.where(self.totals[0] != 0, self.centres, other.centres)
        totals, products = map(np.add, self._recentre(centres), other._recentre(centres))
        gradients = None
        if self.gradients is not None and other.gradients is not None:
            gradients = self.gradients + other.gradients
        return replace(self, centres=centres, totals=totals, products=products, gradients=gradients)

    def __getitem__(self, name: Hashable) -> RatioSummary:
        if name not in self._summaries:
            self._summaries[name] = self._summarise_ratio(self.layouts[name])
        return self._summaries[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.layouts)

    def __len__(self) -> int:
        return len(self.layouts)

    @property
    def _cells_per_block(self) -> int:
        return int(self.centres.shape[1]) // len(self)

    def _recentre(self, centres: Floats) -> tuple[Floats, Floats]:
        """Return `totals` and `products` with the residuals taken about `centres`."""
        assert self.products is not None, "Sums with by_unit=True or clusters have one part."
        shift, count = self.centres - centres, centres.shape[1]
        is_centred = [layout.is_centred for layout in self.layouts.values()]
        score_shift = shift * np.repeat(is_centred, self._cells_per_block)
        products = self.products.copy()
        products[:, :count] += score_shift[:, :, None] * products[:, count : 2 * count]
        products[:, :, :count] += score_shift[:, None, :] * products[:, :, count : 2 * count]
        return _shift_totals(self.totals, shift), products

    def _summarise_ratio(self, layout: _RatioLayout) -> RatioSummary:
        width = self._cells_per_block
        components = slice(layout.position * width, (layout.position + 1) * width)
        totals = self.totals[:, :, components].reshape(len(self.totals), -1)
        weight, counts = totals[0], totals[4].clip(0) if self.is_soft else totals[4]
        shift = safe_divide(totals[1], weight)
        value = self.centres[:, components].ravel() + shift
        scores, slopes = self._columns[layout.position :: len(self)][:2]
        if layout.is_centred:
            scores = scores - scale_rows(slopes, shift)
        if self.gradients is not None:
            gradients = self.gradients[:, components].reshape(len(value), 2, -1)
            gradient = gradients[:, 0] - value[:, None] * gradients[:, 1]
            scores = gradient @ self._membership_errors + scores
        squares = compute_row_products(slopes, slopes)
        units = safe_divide(totals[5] ** 2, squares)
        df = np.maximum(units - 1, 1.0)
        varies = compute_row_products(scores, scores) > (_ROUNDING_TOLERANCE * value) ** 2 * squares
        # For an unweighted mean, this factor and df give Student's standard error and interval.
        influence = scale_rows(scores, safe_divide(varies * np.sqrt(1 + 1 / df), weight))
        df_weights = scale_rows(slopes, safe_divide(1.0, np.sqrt(squares * df)))
        estimate = Estimate(value, influence, df, df_weights, basis=self.products)
        moments = _shift_totals(totals, -shift)[2:4] * varies
        flags = layout.is_binary, self.is_clustered, self.is_soft
        return RatioSummary(estimate, weight, counts, units, moments, *flags)

    @cached_property
    def _membership_errors(self) -> Floats:
        """Shape (groups², units). Every block contributes to each error."""
        block_sum = np.tile(np.eye(self._cells_per_block), len(self.centres))
        return np.vstack([block_sum @ matrix for matrix in self._columns[2 * len(self) :]])

    @cached_property
    def _columns(self) -> list[Matrix]:
        """Each ratio's scores, then each ratio's slopes, in shape (cells, units).

        A square root of a block's cross-products has the same covariances as its rows had.
        """
        if self.products is None:
            return self.unit_columns
        (block_count, column_count, _), width = self.products.shape, self._cells_per_block
        # Scaling first keeps the precision of a small term beside a large one.
        scale = np.sqrt(np.einsum("bii->bi", self.products).clip(0))[:, :, None]
        spectrum, axes = np.linalg.eigh(safe_divide(self.products, scale * scale.swapaxes(1, 2)))
        root = scale * axes * np.sqrt(spectrum.clip(0))[:, None, :]
        shape = block_count * width, block_count * column_count
        cells = np.repeat(np.arange(shape[0]), column_count)
        units = cells // width * column_count + np.arange(len(cells)) % column_count
        parts = np.split(root, column_count // width, axis=1)
        return [_build_matrix(part.ravel(), cells, units, shape) for part in parts]


def _is_unweighted_mean(ratio: Ratio, partition: Partition) -> bool:
    is_unweighted = (
        partition.squared_weight is partition.sample_weight and partition.membership is None
    )
    return is_unweighted and ratio.denominator is None and ratio.score is None


def _split_ratio(ratio: Ratio, partition: Partition) -> list[Ratio]:
    """Return the components of `ratio`. Soft membership multiplies it as an indicator would."""
    if (weights := partition.membership) is None:
        return [ratio]
    denominators = weights if ratio.denominator is None else ratio.denominator * weights
    scores, slopes = ([None] * len(weights) if t is None else t * weights for t in ratio[2:])
    return list(map(Ratio, ratio.numerator * weights, denominators, scores, slopes))


def _differentiate(
    ratios: list[Ratio], membership: EstimatedMembership
) -> Iterator[list[MembershipDerivative]]:
    """Yield each component's derivatives. It is linear in its own group's membership."""
    for numerator, denominator, score, slope in ratios:
        denominator = np.array(True) if denominator is None else denominator
        terms = (numerator, denominator) if score is None else (score, slope)
        for group in range(len(membership.weights)):
            rows = (
                term[group] if np.ndim(term) == 2 else term for term in terms if term is not None
            )
            yield [MembershipDerivative(group, *rows)]


def _sum_ratio(ratio: Ratio, partition: Partition) -> tuple[Floats, Floats, Floats, Floats | Bools]:
    """Return a component's centre and totals in each block, and its score and slope in each row."""
    (numerator, denominator, score, slope), sum_by_block = ratio, partition.sum_by_block
    weights = partition.sample_weight
    weighted = weights if denominator is None else weights * denominator
    total_weight = divisor = counts = sum_by_block(weighted)
    if denominator is not None and denominator.dtype != bool:
        # Least squares, since a total of signed terms can be near 0 in one part.
        divisor = sum_by_block(weighted * denominator)
    if (row_counts := partition.sample_count) is not weights:
        counts = sum_by_block(row_counts if denominator is None else row_counts * denominator)
    centre = safe_divide(sum_by_block(weighted * numerator), divisor)
    row_centres = centre if partition.block_count == 1 else centre[partition.blocks]
    residual = numerator - (row_centres if denominator is None else row_centres * denominator)
    moments, power = [total_weight], weights * residual
    for _ in range(2):
        moments.append(sum_by_block(power))
        power *= residual
    total_slope = total_weight if slope is None else sum_by_block(weights * slope)
    totals = np.array([*moments, sum_by_block(power), counts, total_slope])
    if slope is not None:
        return centre, totals, score - row_centres * slope, slope
    denominator = np.ones(len(numerator), dtype=bool) if denominator is None else denominator
    return centre, totals, residual if score is None else score, denominator


def _shift_totals(totals: Floats, shift: Floats) -> Floats:
    """Return `totals` after `shift` is added to every residual."""
    weight, first, second, third, *others = totals
    third = third + shift * (3 * second + shift * (3 * first + shift * weight))
    second = second + shift * (2 * first + shift * weight)
    return np.array([weight, first + shift * weight, second, third, *others])


def _compute_tiled_products(
    columns: list[Floats], membership: EstimatedMembership | None, partition: Partition
) -> Floats:
    """For many columns or one block: matrix products of as many rows as stay in the cache."""
    width = len(columns) + (0 if membership is None else len(membership.weights) ** 2)
    products, step = (
        np.zeros((partition.block_count, width, width)),
        _MAX_DENSE_ENTRIES // width + 1,
    )
    order = (
        order_by_code(partition.blocks, partition.block_count)
        if partition.block_count > 1
        else None
    )
    ends = [len(columns[0])] if order is None else np.bincount(partition.blocks).cumsum()
    for block, (first, last) in enumerate(pairwise([0, *ends])):
        for start in range(first, last, step):
            tile = slice(start, min(start + step, last))
            rows = tile if order is None else order[tile]
            errors = [] if membership is None else [membership.compute_errors(rows)]
            values = np.vstack([*(column[rows] for column in columns), *errors], dtype=float)
            values *= np.sqrt(partition.squared_weight[rows])
            products[block] += values @ values.T
    return products


def _compute_pairwise_products(columns: list[Floats], partition: Partition) -> Floats:
    """For few columns and many blocks: one pass over the rows for each pair of columns."""
    weighted = [partition.squared_weight * column for column in columns]
    products = np.empty((partition.block_count, len(columns), len(columns)))
    for i, j in combinations_with_replacement(range(len(columns)), 2):
        products[:, i, j] = products[:, j, i] = partition.sum_by_block(weighted[i] * columns[j])
    return products


def _sum_by_unit(columns: list[Floats], partition: Partition) -> Matrix:
    """Return a matrix of shape (cells, units), from one column for each cell of a block."""
    width, units = len(columns), partition.clusters
    values = np.array(columns) * (
        np.sqrt(partition.squared_weight) if units is None else partition.sample_weight
    )
    if units is None and partition.block_count == 1:
        return values
    units = np.arange(len(partition.blocks)) if units is None else units
    cells = partition.blocks * width + np.arange(width)[:, None]
    shape = partition.block_count * width, int(units.max(initial=0)) + 1
    return _build_matrix(values.ravel(), cells.ravel(), np.tile(units, width), shape)


def _build_matrix(values: Floats, rows: Ints, columns: Ints, shape: tuple[int, int]) -> Matrix:
    """Return a dense or sparse matrix, in which `values` at the same position are added."""
    if shape[0] * shape[1] <= max(_MAX_DENSE_ENTRIES, 2 * len(values)):
        return np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1]).reshape(shape)
    from scipy.sparse import csr_array

    return csr_array((values, (rows, columns)), shape)
