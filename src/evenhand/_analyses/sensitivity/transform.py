"""A fitted Rosenblatt transform: the distribution of each input given those before it.

A continuous input is modelled as an additive mean plus a residual. A pruned tree then partitions
the rows wherever the distribution of that residual, or of a discrete input itself, still differs.
See Rosenblatt (1952), "Remarks on a multivariate transformation".
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from evenhand._analyses.sensitivity.column import (
    MAX_DISCRETE_VALUES,
    Column,
    cross_codes,
    fit_standardizer,
    standardize_values,
)
from evenhand._arrays import Floats, Ints, list_chunks
from evenhand._stats.sampling import Sample

# Replacement codes of shape (rows, draws), by input position.
Replacements = Mapping[int, Ints]

_RANK_TOLERANCE = 1e-7
_KNOTS = np.array([-1.5, -0.9, -0.3, 0.3, 0.9, 1.5])
_NUMERIC_CLASS_COUNT = 8
_ENTRY_ALPHA = 0.001
_BATCH_ROWS = 1_000
# High-cardinality columns, such as postcodes, share this many indicator terms.
_MAX_INDICATOR_TERMS = 600
_MIN_ROWS_PER_INDICATOR = 10

_DISCRIMINANT_COUNT = 3
_MAX_TREE_INPUTS = 6
_SPLIT_ALPHA, _TREE_ALPHA = 3e-5, 0.005
_CARDINALITY_PROBE_ROWS = 200
_SCORE_STEPS_PER_UNIT = 24
_SPLIT_BIN_COUNT = 64
_MIN_LEAF_SIZE = 15


def compute_design_effect(sample: Sample, terms: Floats) -> float:
    """Return the factor by which weights and clusters inflate the variance of the means of `terms`.

    `terms` has shape (rows, terms). Tests divide their row count by this mean design effect of Rao
    and Scott (1981), "The analysis of categorical data from complex sample surveys".
    """
    if sample.weights is None and sample.clusters is None:
        return 1.0
    squares = np.square(terms - terms.mean(axis=0)).sum(axis=1)
    iid_variance = float(np.average(squares, weights=sample.sample_weight))
    design_variance = sum(sample.estimate_mean(term).variance for term in terms.T)
    return float(max(design_variance * sample.row_count / (iid_variance or 1.0), 1.0))


@dataclass(frozen=True)
class _Block:
    """`width` whitened terms of `column`. `evaluate` maps k codes to shape (k, width)."""

    column: Column
    width: int
    evaluate: Callable[[Ints], Floats]


def _build_regressor_blocks(column: Column, max_categories: int) -> Iterator[_Block]:
    """Yield the blocks with which `column` predicts other inputs, the simplest first."""
    if column.size > 2 and not column.is_categorical:
        yield (linear := _build_linear_block(column, column.values))
    if column.is_discrete:
        yield _build_indicator_block(column, column.bin_values(max_categories))
    else:
        yield (normal_score := _build_linear_block(column, column.normal_scores))
        yield _build_spline_block(linear, normal_score)


def _build_target_blocks(column: Column) -> list[_Block]:
    """Return what other inputs predict: the values and their normal scores, or the classes."""
    if column.is_continuous:
        scales = column.values, column.normal_scores
        return [_build_linear_block(column, scale) for scale in scales]
    block = _build_indicator_block(column, _classify_values(column))
    return [block if block.width else _build_linear_block(column, np.zeros(column.size))]


def _classify_values(column: Column) -> Ints:
    return column.bin_values(MAX_DISCRETE_VALUES if column.is_categorical else _NUMERIC_CLASS_COUNT)


def _build_linear_block(column: Column, values: Floats) -> _Block:
    standardize = fit_standardizer(values, column.counts)
    return _Block(column, 1, lambda codes: standardize(values[codes]))


def _build_indicator_block(column: Column, bins: Ints) -> _Block:
    counts = np.bincount(bins, column.counts)
    indicators = np.eye(len(counts))
    mean, whitener = _fit_whitener(indicators, counts)
    lookup = (indicators - mean) @ whitener
    return _Block(column, lookup.shape[1], lambda codes: lookup[bins[codes]])


def _build_spline_block(linear: _Block, normal_score: _Block) -> _Block:
    """Return a quadratic spline in the normal score, with the value and a missing indicator."""
    column = linear.column

    def expand_codes(codes: Ints) -> Floats:
        scores = normal_score.evaluate(codes).T
        truncated = np.maximum(scores - _KNOTS[:, None], 0) ** 2
        is_missing = np.isnan(column.values[codes])
        return np.vstack([linear.evaluate(codes).T, scores, scores**2, truncated, is_missing]).T

    mean, whitener = _fit_whitener(expand_codes(np.arange(column.size)), column.counts)
    return _Block(column, whitener.shape[1], lambda codes: (expand_codes(codes) - mean) @ whitener)


def _fit_whitener(terms: Floats, counts: Floats | Ints) -> tuple[Floats, Floats]:
    """Return the mean and the whitening matrix of `terms`, which has one row for each value."""
    proportions = counts / counts.sum()
    mean = proportions @ terms
    centered = terms - mean
    return mean, _compute_inverse_root(centered.T @ (centered * proportions[:, None]))


def _compute_inverse_root(covariance: Floats) -> Floats:
    """Return W of shape (terms, rank) such that W' `covariance` W is the identity."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_positive = eigenvalues > _RANK_TOLERANCE
    return np.asarray(eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive]))


def _stack_terms(blocks: Sequence[_Block], rows: slice) -> Floats:
    """Return the terms of `blocks` in shape (terms, rows)."""
    return np.vstack([block.evaluate(block.column.codes[rows]).T for block in blocks])


@dataclass(frozen=True)
class AdditiveFit:
    """`effects` maps an input's position to a lookup table of shape (values, `output_count`)."""

    effects: Mapping[int, Floats]
    output_count: int
    parameter_count: int
    adjusted_r_squared: float
    design_effect: float

    def predict(self, codes: Sequence[Ints]) -> Floats:
        """Map the `codes` of every input to predictions of shape (rows, `output_count`)."""
        total = np.zeros((len(codes[0]), self.output_count))
        for position, lookup in self.effects.items():
            total += lookup[codes[position]]
        return total


class AdditiveRegression:
    """Additive regressions on subsets of `columns`, hundreds of which share one Gram matrix.

    Each column has a few blocks of terms, which enter a fit by forward selection. An input that is
    independent of the target is therefore absent from the fit.
    """

    def __init__(self, columns: Sequence[Column], sample: Sample) -> None:
        self.columns, self.sample = columns, sample
        wide_count = sum(
            column.is_categorical and column.size > MAX_DISCRETE_VALUES for column in columns
        )
        max_categories = min(
            _MAX_INDICATOR_TERMS // max(wide_count, 1), sample.row_count // _MIN_ROWS_PER_INDICATOR
        )
        candidates = [
            (position, block)
            for position, column in enumerate(columns)
            for block in _build_regressor_blocks(column, max(max_categories, MAX_DISCRETE_VALUES))
            if block.width
        ]
        self._positions = np.array([position for position, _ in candidates])
        self._blocks = [block for _, block in candidates]
        self._widths = np.array([block.width for block in self._blocks])
        self._starts = np.cumsum(self._widths) - self._widths
        # The full design matrix would be the largest array of the analysis. So one pass in batches
        # accumulates the cross moments that any input's fit needs.
        targets = [block for column in columns for block in _build_target_blocks(column)]
        ends = np.cumsum([block.width for block in targets])
        self._gram = np.zeros((self._widths.sum(),) * 2)
        moments = np.zeros((len(self._gram), ends[-1]))
        for rows in list_chunks(sample.row_count, _BATCH_ROWS):
            terms = _stack_terms(self._blocks, rows)
            self._gram += terms @ terms.T / sample.row_count
            moments += terms @ _stack_terms(targets, rows).T / sample.row_count
        self._targets: dict[Column, list[tuple[_Block, Floats]]] = {}
        for block, moment in zip(targets, np.split(moments, ends[:-1], axis=1), strict=True):
            self._targets.setdefault(block.column, []).append((block, moment))

    def fit_target(self, target: Floats, predictors: Sequence[int]) -> AdditiveFit:
        """Regress a standardized `target` of shape (rows, 1) on the inputs at `predictors`."""
        return self._fit_moments(target, self._compute_moments(target), predictors, 1)

    def fit_column(
        self, column: Column, predictors: Sequence[int], output_count: int = 1
    ) -> list[AdditiveFit]:
        """Return a fit for each target block of an input, or of a combination of inputs."""
        targets = self._targets.get(column) or [
            (block, self._compute_moments(block.evaluate(column.codes)))
            for block in _build_target_blocks(column)
        ]
        return [
            self._fit_moments(block.evaluate(column.codes), moments, predictors, output_count)
            for block, moments in targets
        ]

    def _compute_moments(self, target: Floats) -> Floats:
        """Return the mean products of all terms with `target`, in shape (terms, target terms)."""
        batches = list_chunks(self.sample.row_count, _BATCH_ROWS)
        products = sum(_stack_terms(self._blocks, rows) @ target[rows] for rows in batches)
        return np.asarray(products / len(target))

    def _fit_moments(
        self, target: Floats, moments: Floats, predictors: Sequence[int], output_count: int
    ) -> AdditiveFit:
        """Fit the `output_count` best predicted directions of a whitened `target`."""
        design_effect = compute_design_effect(self.sample, target)
        selected = self._select_blocks(moments, predictors, len(target) / design_effect)
        spans = [self._get_span(index) for index in selected]
        terms = np.concatenate([*spans, np.empty(0, dtype=int)])
        inverse = np.linalg.pinv(self._gram[np.ix_(terms, terms)], _RANK_TOLERANCE, hermitian=True)
        slopes = inverse @ moments[terms]
        r_squared, directions = np.linalg.eigh(moments[terms].T @ slopes)
        if len(r_squared) > 1:
            slopes = slopes @ directions[:, -output_count:]
        effects: dict[int, Floats] = {}
        for index, span in zip(selected, spans, strict=True):
            position = int(self._positions[index])
            lookup = self._blocks[index].evaluate(np.arange(self.columns[position].size))
            effects[position] = effects.get(position, 0.0) + lookup @ slopes[np.isin(terms, span)]
        adjusted = 1 - (1 - r_squared.mean()) * len(target) / max(len(target) - len(terms), 1)
        return AdditiveFit(effects, slopes.shape[1], len(terms), float(adjusted), design_effect)

    def _get_span(self, index: int) -> Ints:
        """Return the term indices of block `index`."""
        return np.arange(self._starts[index], self._starts[index] + self._widths[index])

    def _select_blocks(
        self, moments: Floats, predictors: Sequence[int], effective_size: float
    ) -> list[int]:
        """Select forward by chi-squared tests, sweeping each selected block out of the others."""
        target_width = moments.shape[1]
        critical = chdtri(self._widths * target_width, _ENTRY_ALPHA) / effective_size
        is_candidate = np.isin(self._positions, predictors)
        factor = np.empty((len(moments), 0))
        selected: list[int] = []
        residual_variance = 1.0
        while residual_variance > _RANK_TOLERANCE and factor.shape[1] < effective_size / 4:
            # Summing the gains of single terms approximates a block's gain without a solve.
            partial_variances = np.maximum(1 - np.sum(factor**2, axis=1), _RANK_TOLERANCE)
            gains = np.add.reduceat(np.sum(moments**2, axis=1) / partial_variances, self._starts)
            excess = np.where(is_candidate, gains - critical * residual_variance, 0.0)
            index = int(np.argmax(excess))
            if excess[index] <= 0:
                break
            is_candidate[index] = False
            span = self._get_span(index)
            covariance = self._gram[:, span] - factor @ factor[span].T
            whitener = _compute_inverse_root(covariance[span])
            step = whitener.T @ moments[span]
            if (gain := float(np.sum(step**2))) > critical[index] * residual_variance:
                selected.append(index)
                factor = np.hstack([factor, covariance @ whitener])
                moments = moments - covariance @ whitener @ step
                residual_variance -= gain / target_width
        return selected


class Conditional:
    """The distribution of `column` given the inputs at `predictors`: one step of the transform.

    `predictors` are positions in `regression.columns`, the most informative first. `prediction` is
    another learner's out-of-fold prediction of the column. A distribution that uses one holds only
    at the observed values of the predictors.

    Attributes:
        uniform_residuals: Each row's conditional quantile level, randomised over ties.
    """

    def __init__(
        self,
        column: Column,
        regression: AdditiveRegression,
        predictors: Sequence[int],
        rng: np.random.Generator,
        prediction: Floats | None = None,
    ) -> None:
        self.column, self._prediction = column, prediction
        self._columns, self._clusters = regression.columns, regression.sample.clusters
        self._is_continuous = column.is_continuous
        if self._is_continuous:
            self._scale, self._fit = self._fit_location(regression, predictors)
        else:
            self._scale = np.arange(column.size, dtype=float)
            [self._fit] = regression.fit_column(column, predictors, _DISCRIMINANT_COUNT)
        self.design_effect = self._fit.design_effect
        self._min_leaf_size = round(_MIN_LEAF_SIZE * self.design_effect)
        self._edges = (self._scale[1:] + self._scale[:-1]) / 2
        # Tree fitting time grows with the distinct values, so only the first input keeps them all.
        positions = list(dict.fromkeys([*predictors[:1], *self._fit.effects, *predictors]))
        self._split_bins: dict[int, Ints] = {}
        for position in positions[:_MAX_TREE_INPUTS]:
            predictor = self._columns[position]
            is_exact = position == positions[0] or predictor.is_categorical
            bin_count = predictor.size if is_exact else _SPLIT_BIN_COUNT
            self._split_bins[position] = predictor.bin_values(bin_count)

        features, location = self._build_features([other.codes for other in self._columns])
        leading_index = 0 if self._prediction is not None else self._fit.output_count - 1
        self._leading_score = features[:, leading_index]
        residuals = self._scale[column.codes] - location
        response = column
        if self._is_continuous:
            response = Column.from_values(np.where(np.isinf(residuals), np.nan, residuals))
        self._apply_tree = self._fit_tree(features, _classify_values(response)[response.codes])
        leaves = self._assign_leaves(features)
        self._leaves, self._location = leaves, location

        shuffled = rng.permutation(len(leaves))
        order = shuffled[np.lexsort((residuals[shuffled], leaves[shuffled]))]
        self._sorted_residuals = residuals[order]
        self._leaf_sizes = np.bincount(leaves)
        self._leaf_starts = np.cumsum(self._leaf_sizes) - self._leaf_sizes
        ranks = np.argsort(order) - self._leaf_starts[leaves]
        jitter = rng.uniform(0.01, 0.99, len(order))
        self.uniform_residuals = (ranks + jitter) / self._leaf_sizes[leaves]

    @property
    def parameter_count(self) -> int:
        return self._fit.parameter_count + int(np.count_nonzero(self._leaf_sizes))

    @property
    def parents(self) -> set[int]:
        """The predictors on which the fitted distribution depends."""
        return {*self._fit.effects, *(self._split_bins if self._apply_tree else ())}

    @property
    def predictability(self) -> float:
        """The proportion of the column's impurity or variance that the predictors explain."""
        if self.column.is_categorical:
            leaves = self._leaves
            cells = Column.from_columns([self.column, Column.from_values(leaves)])
            agreement = np.mean(cells.counts[cells.codes] / self._leaf_sizes[leaves])
            return float(1 - (1 - agreement) / self.column.impurity)
        centered, residuals = self.residualize_column()
        return float(1 - np.var(residuals) / np.var(centered))

    def residualize_column(self) -> tuple[Floats, Floats]:
        """Return each row's centered value on the fitted scale and its residual; 0 if missing."""
        is_observed = ~np.isnan(self.column.values[self.column.codes])
        values = np.where(is_observed, self._scale[self.column.codes], 0.0)
        residuals, leaves = (values - self._location) * is_observed, self._leaves
        means = np.bincount(leaves, residuals) / np.maximum(np.bincount(leaves, is_observed), 1)
        centered = values - values[is_observed].mean()
        return centered * is_observed, (residuals - means[leaves]) * is_observed

    def compute_quantiles(self, levels: Floats, codes: Sequence[Ints] | None = None) -> Ints:
        """Return the code of the observed value nearest each row's conditional quantile.

        `levels` has shape (rows,). `codes` holds every input's codes, by default as observed.
        """
        leaves, location = self._leaves, self._location
        if codes is not None:
            features, location = self._build_features(codes)
            leaves = self._assign_leaves(features)
        ranks = (levels * self._leaf_sizes[leaves]).astype(np.intp)
        residuals = self._sorted_residuals[self._leaf_starts[leaves] + ranks]
        if not self._is_continuous:
            return residuals.astype(np.intp)
        return np.searchsorted(self._edges, residuals + location, side="right")

    def estimate_probabilities(self) -> tuple[Floats, Floats]:
        """Return two estimates of shape (rows, values) for a discrete column.

        The first includes the row's own sampling unit and the second leaves it out. Their product
        has no small-cell bias, so the cells can be finer than the leaves.
        """
        cells, value_count = self._refine_leaves(), self.column.size

        def count_values(partition: Ints) -> Ints:
            length = (int(partition.max()) + 1) * value_count
            counts = np.bincount(partition * value_count + self.column.codes, minlength=length)
            return counts.reshape(-1, value_count)[partition]

        clusters = self._clusters
        units = np.arange(len(cells)) if clusters is None else cross_codes([cells, clusters])
        counts, unit_counts = count_values(cells), count_values(units)
        others = counts - unit_counts * np.any(counts > unit_counts, axis=1, keepdims=True)
        return counts / counts.sum(axis=1)[:, None], others / others.sum(axis=1)[:, None]

    def _refine_leaves(self) -> Ints:
        """Split the leaves by the predictors' values if they are few, or by the leading score."""
        leaves, row_count = self._leaves, len(self.column.codes)
        if not self.parents:
            return leaves
        cells = cross_codes([leaves, *(self._columns[index].codes for index in self._split_bins)])
        if np.count_nonzero(np.bincount(cells)) <= row_count / self._min_leaf_size:
            return cells
        if not self._fit.effects:
            return leaves
        scores = Column.from_values(self._leading_score)
        ordered = Column.from_values(cross_codes([leaves, scores.codes]))
        starts = np.cumsum(ordered.counts) - ordered.counts
        ranks, sizes = starts[ordered.codes] - self._leaf_starts[leaves], self._leaf_sizes[leaves]
        cell_counts = np.maximum(sizes // max(2 * math.isqrt(row_count), self._min_leaf_size), 1)
        return cross_codes([leaves, ranks * cell_counts // sizes])

    def _fit_location(
        self, regression: AdditiveRegression, predictors: Sequence[int]
    ) -> tuple[Floats, AdditiveFit]:
        """Return the better predicted scale (values or normal scores), by code, and its fit.

        The missing value is infinite on the scale. A `prediction` that is no better is dropped.
        """
        column = self.column
        is_observed = ~np.isnan(column.values)
        fit, score_fit = regression.fit_column(column, predictors)
        values, r_squared = column.values, fit.adjusted_r_squared
        if score_fit.adjusted_r_squared > r_squared + 0.01 * (1 - r_squared):
            values, fit = column.normal_scores, score_fit
        if self._prediction is not None:
            row_values = column.values[column.codes]
            error = np.nanmean((row_values - self._prediction) ** 2)
            if error < 0.98 * (1 - fit.adjusted_r_squared) * np.nanvar(row_values):
                return np.where(is_observed, column.values, np.inf), replace(fit, effects={})
            self._prediction = None
        # Missing values were imputed with the mean, which attenuates the slopes by this factor.
        attenuation = column.counts[is_observed].sum() / len(column.codes)
        scale = standardize_values(values, column.counts)[:, 0] * attenuation
        return np.where(is_observed, scale, np.inf), fit

    def _build_features(self, codes: Sequence[Ints]) -> tuple[Floats, Floats]:
        """Return the tree's features, of shape (rows, features), and each row's location."""
        scores = self._fit.predict(codes)
        features = [*np.round(scores * _SCORE_STEPS_PER_UNIT).T]
        features += [bins[codes[position]] for position, bins in self._split_bins.items()]
        if self._prediction is not None:
            scores = self._prediction[:, None]
            features.insert(0, self._prediction)
        location = scores[:, 0] if self._is_continuous else np.zeros(len(scores))
        return np.array(features, dtype=np.float32).T, location

    def _fit_tree(self, features: Floats, classes: Ints) -> Callable[[Floats], Ints] | None:
        """Return the map from features to leaves, or None if no split passes a G-test."""
        from sklearn.tree import DecisionTreeClassifier

        # With few candidate splits, a Bonferroni level is less strict than `_SPLIT_ALPHA`.
        split_count = len(np.unique(features[:_CARDINALITY_PROBE_ROWS], axis=0))
        has_many_splits = split_count > _CARDINALITY_PROBE_ROWS / 4
        alpha = _SPLIT_ALPHA if has_many_splits else _TREE_ALPHA / split_count
        critical = chdtri(max(int(classes.max()), 1), alpha) * self.design_effect
        classifier = DecisionTreeClassifier(
            criterion="entropy",
            min_samples_leaf=self._min_leaf_size,
            min_impurity_decrease=critical / (2 * math.log(2) * len(classes)),
            random_state=0,
        )
        tree = classifier.fit(features, classes).tree_
        return tree.apply if tree.node_count > 1 else None

    def _assign_leaves(self, features: Floats) -> Ints:
        return self._apply_tree(features) if self._apply_tree else np.zeros(len(features), np.intp)


def fit_conditionals(
    regression: AdditiveRegression,
    order: Sequence[int],
    predictors: Sequence[int],
    rng: np.random.Generator,
) -> Iterator[tuple[int, Conditional]]:
    """Yield each position in `order` with its distribution given `predictors` and earlier ones."""
    for step, position in enumerate(order):
        column = regression.columns[position]
        yield position, Conditional(column, regression, [*predictors, *order[:step]], rng)


def propagate_replacements(
    conditionals: Mapping[int, Conditional],
    columns: Sequence[Column],
    replacements: Replacements,
    levels: Floats | None = None,
) -> Replacements:
    """Invert the transform: return `replacements` and the resulting codes of later inputs.

    Each input of `conditionals` takes its quantile at `levels`, of shape (inputs, rows, draws), or
    else at its own uniform residual.
    """
    result = dict(replacements)
    draw_count = (next(iter(replacements.values())) if levels is None else levels).shape[-1]
    for step, (position, conditional) in enumerate(conditionals.items()):
        is_affected = not conditional.parents.isdisjoint(result)
        if levels is None and not is_affected:
            continue
        draws = []
        for draw in range(draw_count):
            codes = [
                result[index][:, draw] if index in result else column.codes
                for index, column in enumerate(columns)
            ]
            level = conditional.uniform_residuals if levels is None else levels[step, :, draw]
            draws.append(conditional.compute_quantiles(level, codes if is_affected else None))
        result[position] = np.column_stack(draws)
    return result
