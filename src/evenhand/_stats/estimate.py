"""A scalar or vector estimate, with one influence value for each independent unit."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide, sum_by_code

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Matrix: TypeAlias = "Floats | csr_array"
# One number for each entry of an estimate, or one for all.
Values = Floats | float
Index = int | slice | list[int] | Ints | Bools | None


@dataclass(frozen=True, eq=False)
class Estimate:
    """An asymptotically linear estimate. Arithmetic follows the delta method, entry by entry.

    A unit is a row or a cluster. A scalar estimate has floats where a vector has arrays of shape
    (entries,), which is why those attributes are untyped.

    Attributes:
        influence: Shape (entries, units), dense or CSR. Its squares sum to the variance.
        df: The degrees of freedom of the variance.
        df_weights: Which units supply them, in the shape of `influence`. Its squares sum to
            1 / df. If None, every estimate is assumed to draw on the same units.
        extra_variance: The variance of a further error, independent of all others.
        basis: Summing in parts replaces the units by fewer with the same covariances. This object
            identifies those, since they cannot be combined with the units of other sums.

    >>> a = Estimate(0.5, np.array([0.3, -0.3, 0.0, 0.0]))
    >>> b = Estimate(0.25, np.array([0.0, 0.0, 0.4, -0.4]))
    >>> (a - b).value, round((a - b).variance, 2), (a - a).se
    (0.25, 0.5, 0.0)
    """

    value: Any
    influence: Any
    df: Any = math.inf
    df_weights: Matrix | None = None
    extra_variance: Values = 0.0
    basis: object = None

    __array_ufunc__ = None  # So that `array * estimate` is an estimate.

    @cached_property
    def variance(self) -> Any:
        return _unwrap_scalar(self.compute_covariance(self) + self.extra_variance)

    @property
    def se(self) -> Any:
        return self.variance**0.5

    def compute_covariance(self, other: Estimate) -> Floats:
        """Return the covariance of each entry with the same entry of `other`."""
        return compute_row_products(self.influence, other.influence)

    def add_variance(self, variance: Values) -> Estimate:
        """Return a copy with a further independent error of this `variance`."""
        return replace(self, extra_variance=self.extra_variance + variance)

    def transform(self, value: Values, slope: Values) -> Estimate:
        """Return a smooth function of the estimate, given that function's `value` and `slope`."""
        influence, extra = scale_rows(self.influence, slope), slope**2 * self.extra_variance
        return replace(self, value=_unwrap_scalar(value), influence=influence, extra_variance=extra)

    def __getitem__(self, index: Index) -> Estimate:
        """Select entries. An integer gives a scalar estimate, and None makes a scalar a vector."""

        def take_entries(values: Values) -> Values:
            return _unwrap_scalar(np.broadcast_to(values, np.shape(self.value))[index].copy())

        def take_rows(matrix: Matrix) -> Matrix:
            if isinstance(matrix, np.ndarray) or not isinstance(index, int | np.integer):
                return matrix[index]
            return matrix[[index]].toarray()[0]

        df_weights = None if self.df_weights is None else take_rows(self.df_weights)
        value, df, extra = map(take_entries, (self.value, self.df, self.extra_variance))
        return Estimate(value, take_rows(self.influence), df, df_weights, extra, self.basis)

    def __add__(self, other: Estimate | Values) -> Estimate:
        return self._apply_chain_rule(other, self.value + _get_value(other), 1.0, 1.0)

    def __sub__(self, other: Estimate | Values) -> Estimate:
        return self._apply_chain_rule(other, self.value - _get_value(other), 1.0, -1.0)

    def __mul__(self, other: Estimate | Values) -> Estimate:
        factor = _get_value(other)
        return self._apply_chain_rule(other, self.value * factor, factor, self.value)

    def __truediv__(self, other: Estimate | Values) -> Estimate:
        value, inverse = (
            safe_divide(self.value, _get_value(other)),
            safe_divide(1.0, _get_value(other)),
        )
        return self._apply_chain_rule(other, value, inverse, -value * inverse)

    def __neg__(self) -> Estimate:
        return self * -1.0

    def __rsub__(self, other: Values) -> Estimate:
        return self.transform(other - self.value, -1.0)

    __radd__ = __add__
    __rmul__ = __mul__

    def _apply_chain_rule(
        self, other: Estimate | Values, value: Values, slope: Values, other_slope: Values
    ) -> Estimate:
        """Return a function of `self` and `other`, from its `value` and partial derivatives."""
        if not isinstance(other, Estimate):
            return self.transform(value, slope)
        if self.basis is not other.basis:
            raise ValueError("Estimates combine only if their terms were summed together.")
        influence = scale_rows(self.influence, slope) + scale_rows(other.influence, other_slope)
        extra = slope**2 * self.extra_variance + other_slope**2 * other.extra_variance
        df = self._combine_df(other, slope**2 * self.variance, other_slope**2 * other.variance)
        return Estimate(_unwrap_scalar(value), influence, *df, extra, self.basis)

    def _combine_df(
        self, other: Estimate, variance: Values, other_variance: Values
    ) -> tuple[Values, Matrix | None]:
        """Return `df` and `df_weights` by Satterthwaite's rule, with a term for shared units.

        With no unit in common this is Welch's; with all in common the design's df is kept.
        Satterthwaite (1946), "An approximate distribution of estimates of variance components".
        """
        total = variance + other_variance
        a = np.where(total > 0, safe_divide(variance, total), self.df <= other.df)
        b, weights = 1 - a, None
        if self.df_weights is None or other.df_weights is None:
            overlap = (self.df * other.df) ** -0.5
        else:
            overlap = np.maximum(compute_row_products(self.df_weights, other.df_weights), 0)
            weights = scale_rows(self.df_weights, a) + scale_rows(other.df_weights, b)
        inverse = a * a / self.df + b * b / other.df + 2 * a * b * overlap
        return _unwrap_scalar(np.where(inverse > 0, safe_divide(1.0, inverse), np.inf)), weights


@dataclass(frozen=True)
class NotEstimable:
    """Replaces an estimate that the data cannot give, and states the `reason`."""

    reason: str


def scale_rows(matrix: Matrix, factors: Values) -> Matrix:
    """Return `matrix` with each row multiplied by its entry of `factors`, or all by a scalar."""
    if not isinstance(factors, np.ndarray) or factors.ndim == 0:
        return matrix if factors == 1 else matrix * float(factors)
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, None]
    # SciPy's product converts to another format, which takes several times as long.
    scaled = matrix.tocsr(copy=True)
    scaled.data *= np.repeat(factors, np.diff(matrix.indptr))
    return scaled


def compute_row_products(first: Matrix, second: Matrix) -> Floats:
    """Return the inner product of each row of `first` with the same row of `second`."""
    if isinstance(first, np.ndarray):
        # einsum keeps BLAS, whose rounding depends on its thread count, out of the sum.
        return np.asarray(np.einsum("...i,...i->...", first, second))
    if first is second:
        return _sum_sparse_squares(first)
    return np.asarray((first * second).sum(axis=1))


def _sum_sparse_squares(matrix: csr_array) -> Floats:
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    return sum_by_code(rows, matrix.data**2, matrix.shape[0])


def _unwrap_scalar(values: Values) -> Values:
    return values if np.ndim(values) else float(values)


def _get_value(operand: Estimate | Values) -> Values:
    return operand.value if isinstance(operand, Estimate) else operand
