"""Features as regression terms: standardised numbers, their curves, and indicators of levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from evenhand._arrays import Floats, Ints, list_chunks

# In standard deviations. Unclipped, squares and products would give outlying rows absurd scores.
MAX_STANDARD_SCORE = 4
# A parabola and five cosines.
PENALIZED_CURVE_COUNT = 6
_MAX_KNOTS, _MAX_NONLINEAR_CURVES = 33, 8
# A feature's standard deviation over that of its clipped values.
_OUTLIER_RATIO = 1.5
_SAMPLE_ROWS, _TILE_ROWS = 50_000, 5_000
# The indicators of all categories together, and the fewest of one category that are kept sparse.
_MAX_INDICATORS, _MIN_SPARSE_WIDTH = 600, 5


@dataclass(frozen=True, eq=False)
class TermMatrix:
    """A matrix of shape (terms, rows) whose wide categories are stored sparsely.

    `values` holds the terms at `indices`. The others are in `indicators`, a sparse matrix of shape
    (rows, leading terms) that is empty at those indices.
    """

    values: Floats
    indices: Ints
    indicators: sparse.csr_array | None = None

    @classmethod
    def from_dense(cls, values: Floats) -> TermMatrix:
        """Return the matrix of dense `values`, of shape (terms, rows)."""
        return cls(values, np.arange(len(values)))

    def __len__(self) -> int:
        sparse_count = 0 if self.indicators is None else int(self.indicators.shape[1])
        return max(int(self.indices[-1]) + 1, sparse_count)

    def get_term(self, index: int) -> Floats:
        """Return the dense term at `index`."""
        return np.asarray(self.values[np.searchsorted(self.indices, index)])

    def take(self, rows: slice) -> TermMatrix:
        indicators = None if self.indicators is None else self.indicators[rows]
        return TermMatrix(self.values[:, rows], self.indices, indicators)

    def append_terms(self, values: Floats) -> TermMatrix:
        """Return a copy with more dense terms, of shape (terms, rows), at the end."""
        indices = np.append(self.indices, len(self) + np.arange(len(values)))
        return TermMatrix(np.vstack([self.values, values]), indices, self.indicators)

    def compute_scores(self, coefficients: Floats) -> Floats:
        """Return shape (..., rows) from `coefficients` of shape (..., terms)."""
        coefficients = coefficients.astype(self.values.dtype)
        scores: Floats = coefficients[..., self.indices] @ self.values
        if self.indicators is not None:
            scores += (self.indicators @ coefficients[..., : self.indicators.shape[1]].T).T
        return scores

    def compute_sums(self, weights: Floats) -> Floats:
        """Return shape (..., terms): each term's sum under `weights` of shape (..., rows)."""
        weights = weights.astype(self.values.dtype, copy=False)
        sums = np.zeros((len(self), *weights.shape[:-1]))
        if self.indicators is not None:
            sums[: self.indicators.shape[1]] = self.indicators.T @ weights.T
        sums[self.indices] = self.values @ weights.T
        return sums.T

    def compute_gram(self, weights: Floats) -> Floats:
        """Return the weighted Gram matrix, of shape (terms, terms)."""
        sqrt_weights, gram = np.sqrt(weights), np.zeros((len(self), len(self)))
        for tile in list_chunks(len(weights), _TILE_ROWS):
            scaled = self.take(tile).to_dense(sqrt_weights[tile].astype(self.values.dtype))
            gram += scaled @ scaled.T
        return gram

    def to_dense(self, scale: Floats | None = None) -> Floats:
        """Return a dense array of shape (terms, rows), with each row times its `scale`."""
        values = self.values if scale is None else self.values * scale
        if (indicators := self.indicators) is None:
            return values
        entries = indicators.data if scale is None else scale.repeat(np.diff(indicators.indptr))
        content = entries, indicators.indices, indicators.indptr
        dense: Floats = sparse.csr_array(content, (values.shape[1], len(self))).toarray().T
        dense[self.indices] = values
        return dense


@dataclass(frozen=True)
class NumericEncoder:
    """Standardises a number after clipping outliers to `bounds`. Missing gets an indicator.

    `knots` are standardised values, and `knot_ranks` their ranks from 0 to 1.
    """

    bounds: tuple[float, float]
    center: float
    scale: float
    knots: Floats
    knot_ranks: Floats
    has_missing: bool

    @classmethod
    def fit(cls, values: Floats) -> NumericEncoder:
        observed = np.sort(values[~np.isnan(values)]).astype(float)
        has_missing = len(observed) < len(values)
        observed = observed if len(observed) else np.zeros(1)
        tail_count = len(observed) // 100 + (len(observed) > 20)
        low, high = observed[tail_count], observed[-1 - tail_count]
        margin = high - low or np.inf
        bounds = max(observed[0], low - margin), min(observed[-1], high + margin)
        observed = observed.clip(*bounds)
        center, scale = observed.mean(), observed.std() or 1.0
        # Half by rank and half by distinct value, so that a spike at zero does not dominate.
        distinct = np.unique(observed)
        indices = np.unique(np.linspace(0, len(distinct) - 1, _MAX_KNOTS).round().astype(int))
        knots = distinct[indices]
        ranks = np.searchsorted(observed, knots) + np.searchsorted(observed, knots, side="right")
        knot_ranks = (ranks / (2 * len(observed)) + (indices + 0.5) / len(distinct)) / 2
        return cls(bounds, center, scale, (knots - center) / scale, knot_ranks, has_missing)

    @property
    def width(self) -> int:
        return 1 + self.has_missing

    def write_terms(self, values: Floats, out: Floats) -> None:
        """Fill `out`, of shape (width, rows)."""
        out[0] = np.nan_to_num((values.clip(*self.bounds) - self.center) / self.scale, copy=False)
        if self.has_missing:
            out[1] = np.isnan(values)

    def build_penalized_curves(self, standardized: Floats) -> Floats:
        """Return shape (`PENALIZED_CURVE_COUNT`, rows): a parabola, then a cosine series in the
        rank, scaled so that one ridge penalty shrinks higher frequencies more."""
        frequencies = np.arange(1, PENALIZED_CURVE_COUNT, dtype=np.float32)[:, None]
        angles = np.interp(standardized, self.knots, np.pi * self.knot_ranks).astype(np.float32)
        parabola = (np.minimum(np.square(standardized), MAX_STANDARD_SCORE**2) - 1) / 2
        return np.vstack([parabola, np.cos(frequencies * angles) / frequencies])


@dataclass(frozen=True, eq=False)
class NumericBasis:
    """A feature in standard units with outliers clipped, and its `ranks` from 0 to 1.

    `knot_count` is its number of distinct values, up to 33. With `has_outliers`, a few values
    hold most of its variance.
    """

    standardized: Floats
    ranks: Floats
    knot_count: int
    has_outliers: bool

    @classmethod
    def from_values(cls, values: Floats) -> NumericBasis:
        encoder = NumericEncoder.fit(values)
        encoded = np.empty((encoder.width, len(values)), dtype=np.float32)
        encoder.write_terms(values, encoded)
        ranks = np.interp(encoded[0], encoder.knots, encoder.knot_ranks).astype(np.float32)
        observed = values[~np.isnan(values)]
        has_outliers = len(observed) > 0 and bool(observed.std() > _OUTLIER_RATIO * encoder.scale)
        standardized = encoded[0].clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return cls(standardized, ranks, len(encoder.knots), has_outliers)

    def take(self, rows: Ints) -> NumericBasis:
        return replace(self, standardized=self.standardized[rows], ranks=self.ranks[rows])

    def build_curves(self, count: int = 1 + _MAX_NONLINEAR_CURVES) -> Floats:
        """Return shape (count, rows): a line, a parabola, then a cosine series in the rank."""
        frequencies = np.pi * np.arange(1, count - 1, dtype=np.float32)
        cosines = np.cos(frequencies[:, None] * self.ranks)
        return np.vstack([self.standardized, np.square(self.standardized), cosines])[:count]

    def build_nonlinear_curves(self, count: int = _MAX_NONLINEAR_CURVES) -> Floats:
        """Return up to `count` curves, orthogonal to each other, to the line and to a constant."""
        curves = self.build_curves(min(count + 1, max(self.knot_count - 1, 1)))
        curves -= curves.mean(axis=1, keepdims=True)
        gram = curves.astype(float) @ curves.T / curves.shape[1]
        # The ridge keeps a curve that the earlier ones nearly span from amplifying rounding error.
        whitener = np.linalg.inv(np.linalg.cholesky(gram + 1e-4 * np.eye(len(gram))))
        return np.asarray(whitener[1:].astype(np.float32) @ curves)


@dataclass(frozen=True)
class CategoricalEncoder:
    """One indicator for each of the most frequent `levels`. Missing is a level, with code -1."""

    levels: Floats

    @classmethod
    def fit(cls, values: Floats, max_levels: int) -> CategoricalEncoder:
        levels, counts = np.unique(np.nan_to_num(values, nan=-1), return_counts=True)
        order = np.argsort(-counts, kind="stable")[: 1 if len(levels) == 2 else max_levels]
        return cls(levels[order[: max((counts > 1).sum(), 1)]])

    @property
    def width(self) -> int:
        return len(self.levels)

    def write_terms(self, values: Floats, out: Floats) -> None:
        """Fill `out`, of shape (width, rows)."""
        np.equal(self.levels[:, None], np.nan_to_num(values, nan=-1), out=out, casting="unsafe")

    def find_term_indices(self, values: Floats, start: int) -> Ints:
        """Return the index of each row's indicator, counted from `start`, or 0 if it has none."""
        indices = np.zeros(int(self.levels.max()) + 3, dtype=np.int32)
        indices[self.levels.astype(np.intp) + 1] = start + np.arange(self.width)
        return np.asarray(indices.take(np.fmax(values + 1, 0).astype(np.intp), mode="clip"))


@dataclass(frozen=True)
class Basis:
    """An encoder for each feature. Term 0 is the intercept. Fitting it reads no target."""

    encoders: tuple[NumericEncoder | CategoricalEncoder, ...]

    @classmethod
    def fit(
        cls, features: Floats, is_categorical: Sequence[bool], max_indicators: int = _MAX_INDICATORS
    ) -> Basis:
        """All categories of `features` (rows, features) share one limit on their level count: the
        highest that keeps their total within `max_indicators`."""
        sample = features[:: max(len(features) // _SAMPLE_ROWS, 1)]
        counts = [len(np.unique(sample[:, index])) for index in np.flatnonzero(is_categorical)]
        max_indicators = min(max_indicators, _MAX_INDICATORS)
        limits = np.arange(2, max_indicators + 1)
        totals = np.minimum(limits[:, None], np.array(counts, dtype=int)).sum(axis=1)
        limit = int(limits[totals <= max_indicators].max(initial=2))
        encoders = (
            CategoricalEncoder.fit(values, limit) if is_category else NumericEncoder.fit(values)
            for values, is_category in zip(sample.T, is_categorical, strict=True)
        )
        return cls(tuple(encoders))

    @property
    def widths(self) -> Ints:
        """The term count of the intercept, then of each feature."""
        return np.array([1, *(encoder.width for encoder in self.encoders)])

    @property
    def feature_indices(self) -> Ints:
        """The feature of each term; -1 for the intercept."""
        return np.arange(-1, len(self.encoders)).repeat(self.widths)

    @cached_property
    def spans(self) -> list[slice]:
        """The terms of each feature."""
        return [slice(start, end) for start, end in pairwise(self.widths.cumsum())]

    def transform(self, features: Floats) -> TermMatrix:
        """Return the intercept and the linear terms of `features`, of shape (rows, features)."""
        widths, row_count = self.widths, len(features)
        dense_indices = np.flatnonzero((widths < _MIN_SPARSE_WIDTH).repeat(widths))
        dense, sparse_columns = np.ones((len(dense_indices), row_count), dtype=np.float32), []
        for encoder, values, span in zip(self.encoders, features.T, self.spans, strict=True):
            if isinstance(encoder, CategoricalEncoder) and encoder.width >= _MIN_SPARSE_WIDTH:
                sparse_columns.append(encoder.find_term_indices(values, span.start))
            else:
                start = np.searchsorted(dense_indices, span.start)
                encoder.write_terms(values, dense[start : start + encoder.width])
        if not sparse_columns:
            return TermMatrix(dense, dense_indices)
        indices = np.array(sparse_columns).T
        is_set = indices > 0
        row_starts = np.append(0, is_set.sum(axis=1).cumsum()).astype(np.int32)
        content = np.ones(row_starts[-1], dtype=np.float32), indices[is_set], row_starts
        indicators = sparse.csr_array(content, (row_count, widths.sum()))
        return TermMatrix(dense, dense_indices, indicators)
