"""Indices estimated from the observed rows alone: first-order, HSIC and proxy association.

A first-order index is the proportion of the target's dispersion that cells of the inputs explain.
Dispersion is the mean squared distance from a cell's mean, of f (Sobol') or of t ↦ 1{f ≤ t}
(Gamboa, Klein and Lagnoux 2018, "Sensitivity analysis based on Cramér-von Mises distance"). Adding
the sampling variance of that mean makes it unbiased, and it does not depend on the order of ties.

Discrete inputs define their cells exactly. Continuous inputs are binned at increasing resolution,
and the partition with the largest noise-penalised gain is selected.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc, stdtr

from evenhand._analyses.sensitivity.column import (
    MAX_DISCRETE_VALUES,
    Column,
    compute_mid_ranks,
    cross_codes,
    standardize_values,
)
from evenhand._analyses.sensitivity.problem import Problem, ResultsByMetric, Subset
from evenhand._analyses.sensitivity.transform import AdditiveRegression, compute_design_effect
from evenhand._arrays import Floats, Ints, order_by_code, sum_by_code
from evenhand._stats.estimate import Estimate, NotEstimable
from evenhand._stats.intervals import Inference, Interval, compute_critical_value
from evenhand._stats.sampling import Sample

# Keeps an index of exactly 0 or 1 inside an interval that only rounding error has moved.
INDEX_TOLERANCE = 1e-9

_MIN_SANDWICH_UNITS = 20
_MIN_BINS = _MIN_CELL_SIZE = 4
_REFINEMENT_FACTOR = _NOISE_PENALTY = 3
_MAX_CATEGORIES, _MAX_BINS, _MIN_ROWS_PER_BIN = 500, 100, 40

KERNEL_BANDWIDTH = 0.25
_KERNEL_BINS, _MAX_KERNEL_RANK, _DESIGN_EFFECT_RANK = 128, 64, 4
# The distance between categories, and to a missing value, at which the kernel is negligible.
_CATEGORY_DISTANCE = 10.0

_ASSOCIATION_BINS = 16
_ASSOCIATION_ALPHA = 0.001


class ObservedIndices:
    """The state that all subsets share: for each metric, a dispersion and a conditioning column."""

    def __init__(self, problem: Problem) -> None:
        self._columns, self._sample = problem.columns, problem.sample
        self._metrics = metrics = problem.metrics
        self._dispersions: dict[str, tuple[Dispersion, Column | None]] = {}
        self._not_estimable: ResultsByMetric = {}
        for name, dispersion_type in (("sobol", Dispersion), ("cvm", RankDispersion)):
            dispersion = dispersion_type(problem.target, problem.sample)
            self._dispersions[name] = dispersion, None
            if f"{name}_given_outcome" in metrics:
                self._dispersions[f"{name}_given_outcome"] = dispersion, problem.outcome
            if isinstance(problem.loss, NotEstimable):
                self._not_estimable[f"{name}_loss"] = problem.loss
            elif f"{name}_loss" in metrics:
                loss_dispersion = dispersion_type(problem.loss, problem.sample)
                self._dispersions[f"{name}_loss"] = loss_dispersion, None
        self._embedding = None
        if "hsic" in metrics:
            self._embedding = embed_columns([Column.from_values(problem.target)], problem.sample)

    def estimate_subset(self, subset: Subset) -> ResultsByMetric:
        """Return the indices of the inputs in `subset`, none of which may be constant."""
        columns = [self._columns[position] for position in subset]
        results = dict(self._not_estimable)
        for metric, (dispersion, condition) in self._dispersions.items():
            results[metric] = estimate_first_order(dispersion, columns, condition)
        if self._embedding:
            embedding = embed_columns(columns, self._sample)
            results["hsic"] = estimate_hsic(embedding, self._embedding, self._sample)
        results["sobol_intersection"] = NotEstimable("only one of the inputs varies")
        if "sobol_intersection" in self._metrics and len(columns) > 1:
            dispersion = self._dispersions["sobol"][0]
            results["sobol_intersection"] = estimate_intersection(dispersion, columns)
        return results


def clip_index(value: float) -> float:
    """Clip `value` to [0, 1], and round a value of the size of rounding error to 0."""
    return min(value, 1.0) if value > INDEX_TOLERANCE / 1_000 else 0.0


def get_interval(index: Inference, level: float) -> Interval:
    return index.interval(level) if index.interval else (0.0, 1.0)


def _infer_squared_distance(
    estimate: Estimate, bias: float, scale: float, below: float = 0.0, above: float = 0.0
) -> Inference:
    """Return an interval and a test for a squared distance, computed on the square-root scale.

    The influence function of an index vanishes at 0, where the plug-in estimate is about `scale`
    times a chi-squared variable. Its root is nearly normal even there, with variance `scale`.

    Args:
        estimate: The plug-in estimate minus `bias`.
        bias: The mean of the plug-in estimate if the index is 0.
        scale: The scale of that chi-squared variable.
        below: A margin that extends the lower bound.
        above: A margin that extends the upper bound.
    """
    plug_in = max(estimate.value + bias, 0.0)
    variance = (estimate.variance + 4 * scale**2) / (4 * (plug_in + scale) + INDEX_TOLERANCE)
    root, se, offset = math.sqrt(plug_in), math.sqrt(variance), max(bias - variance, 0.0)
    value = clip_index(estimate.value)

    def compute_interval(level: float) -> Interval:
        half_width = compute_critical_value(level, estimate.df) * se
        low = max(root - half_width, 0.0) ** 2 - offset - below - INDEX_TOLERANCE
        # A plug-in estimate can fall below `bias` by chance, which does not prove an index of 0.
        high = (max(root, math.sqrt(offset)) + half_width) ** 2 - offset + above + INDEX_TOLERANCE
        return min(clip_index(low), value), max(clip_index(high), value)

    distance = max(root - math.sqrt(offset + below + INDEX_TOLERANCE), 0.0)
    p_value = 2 * float(stdtr(estimate.df, -distance / se)) if se > 0 else float(distance == 0)
    return Inference(value, estimate.se, compute_interval, p_value)


@dataclass(frozen=True)
class WithinCells:
    """The dispersion within the cells of one partition. Each array has shape (rows,).

    Attributes:
        terms: Their mean is the dispersion.
        scores: `terms` plus each row's influence through the ranks.
        mean_variances: The sampling variance of the mean of the row's cell.
        proportions: The proportion of the total weight in the row's cell.
    """

    terms: Floats
    scores: Floats
    mean_variances: Floats
    proportions: Floats


class Dispersion:
    """E[Var(f | cell)], where f is `target`."""

    def __init__(self, target: Floats, sample: Sample | None = None) -> None:
        self.target, self.sample = target, sample or Sample(len(target))
        self.weights = self.sample.sample_weight / self.sample.sample_weight.sum()

    @cached_property
    def total(self) -> WithinCells:
        return self.measure_within(np.zeros(len(self.target), dtype=np.intp))

    def average_rows(self, values: Floats) -> float:
        return float(np.einsum("i,i->", self.weights, values))

    def measure_within(self, cells: Ints, coarser: WithinCells | None = None) -> WithinCells:
        """A cell with one sampling unit has no estimate, so its rows keep that of `coarser`."""
        weights, clusters = self.weights, self.sample.clusters
        proportions = sum_by_code(cells, weights)[cells]
        distances, slopes = self._compute_distances(cells, proportions)
        unit_weights, unit_distances = weights, np.zeros_like(proportions)
        if clusters is not None:
            units = cross_codes([cells, clusters])
            unit_weights = sum_by_code(units, weights)[units]
            unit_distances = self._compute_distances(units, unit_weights)[0]

        def sum_cells(values: Floats) -> Floats:
            return sum_by_code(cells, weights * values)

        # The total weight of the pairs of rows from different units, and from the same unit.
        cross_pairs, same_pairs = sum_cells(proportions - unit_weights), sum_cells(unit_weights)
        dispersions = sum_cells(distances / proportions)
        # A cell with many units has a sandwich variance. With few, they are pooled over pairs.
        sandwich = sum_by_code(cells, weights * unit_weights * distances)
        has_many_units = cross_pairs > _MIN_SANDWICH_UNITS * same_pairs
        variances = np.where(has_many_units, sandwich, same_pairs * dispersions)
        variances -= sum_cells(unit_weights * unit_distances)
        variances /= np.where(cross_pairs > 0, cross_pairs, np.inf)
        correction = (1 + variances / np.where(dispersions > 0, dispersions, np.inf))[cells]
        terms, variances = distances * correction, variances[cells]
        if coarser and (is_singleton := cross_pairs[cells] <= 0).any():
            fallback = [coarser.terms, coarser.mean_variances, coarser.proportions]
            terms, variances, proportions = np.where(
                is_singleton, fallback, [terms, variances, proportions]
            )
        scores = terms + self._compute_influence(slopes * correction)
        return WithinCells(terms, scores, variances, proportions)

    def _compute_distances(self, cells: Ints, proportions: Floats) -> tuple[Floats, Floats | float]:
        """Return squared distances from the cell means, and their sum's derivative in each rank."""
        means = sum_by_code(cells, self.weights * self.target)[cells] / proportions
        return (self.target - means) ** 2, 0.0

    def _compute_influence(self, slopes: Floats) -> Floats | float:
        return 0.0


class RankDispersion(Dispersion):
    """∫ E[Var(1{f ≤ t} | cell)] dμ(t): half the mean rank difference of two rows of a cell.

    `ranks` counts, for each row, the rows with a strictly smaller target.
    """

    def __init__(self, target: Floats, sample: Sample | None = None) -> None:
        super().__init__(target, sample)
        self._order = np.argsort(target)
        self._sorted = target[self._order]
        self.ranks = np.empty(len(target), dtype=np.intp)
        self.ranks[self._order] = self.rank_values(self._sorted)
        self._cdf = np.append(0.0, np.cumsum(self.weights[self._order]))[self.ranks]

    def rank_values(self, values: Floats, snap_to_nearest: bool = False) -> Ints:
        """Count the rows strictly below each value, or below the observed value nearest to it."""
        if not snap_to_nearest:
            return np.searchsorted(self._sorted, values)
        distinct, first_ranks = np.unique(self._sorted, return_index=True)
        return first_ranks[np.searchsorted((distinct[1:] + distinct[:-1]) / 2, values)]

    def compute_rank_influence(self, ranks: Ints, slopes: Floats) -> Floats:
        """Return each row's influence, as a threshold t, on the sum of `slopes * ranks`."""
        steps = sum_by_code(ranks.ravel(), slopes.ravel(), len(self.ranks) + 1)
        upper_sums = (steps.sum() - np.cumsum(steps))[self.ranks]
        return np.asarray(upper_sums - self.average_rows(upper_sums))

    def _compute_distances(self, cells: Ints, proportions: Floats) -> tuple[Floats, Floats]:
        order = self._order[order_by_code(cells[self._order], int(cells.max()))]

        def sum_signed(values: Floats) -> Floats:
            """Return the sum over the lower rows of the cell minus that over its higher rows."""
            running, totals = np.empty(len(cells)), sum_by_code(cells, values)
            running[order] = np.cumsum(values[order])
            return (2 * running - values - (2 * np.cumsum(totals) - totals)[cells]) / proportions

        slopes = sum_signed(self.weights)
        differences = self._cdf * slopes - sum_signed(self.weights * self._cdf)
        cell_sums = sum_by_code(cells, self.weights * differences)[cells]
        return differences - cell_sums / (2 * proportions), slopes

    def _compute_influence(self, slopes: Floats) -> Floats:
        return self.compute_rank_influence(self.ranks, self.weights * slopes)


@dataclass(frozen=True)
class _Gain:
    """The dispersion that finer cells explain beyond coarser ones. `value` is the mean of `scores`.

    If they explain nothing, the plug-in estimate has mean `bias` and standard deviation `null_sd`,
    and is about `scale` times a chi-squared variable with `df` degrees of freedom.
    """

    scores: Floats
    value: float
    bias: float
    null_sd: float
    scale: float
    df: float

    @classmethod
    def from_cells(cls, dispersion: Dispersion, coarse: WithinCells, fine: WithinCells) -> _Gain:
        scores, mean = coarse.scores - fine.scores, dispersion.average_rows
        bias = max(mean(fine.mean_variances - coarse.mean_variances), 0.0)
        null_sd = math.sqrt(2 * mean(fine.proportions * fine.mean_variances**2))
        df = max(mean(1 / fine.proportions - 1 / coarse.proportions), 1.0)
        # The ratio to the variances for independent, equally weighted rows is a design effect.
        iid_variance = mean(fine.terms / fine.proportions) or 1.0
        scale = mean(fine.terms) * max(mean(fine.mean_variances) / iid_variance, 1 / len(scores))
        return cls(scores, mean(scores), bias, null_sd, scale, df)


def estimate_first_order(
    dispersion: Dispersion, columns: Sequence[Column], condition: Column | None = None
) -> Inference:
    """Return the first-order index of `columns`, or what they explain beyond `condition`."""
    row_count, baseline, confounding = len(dispersion.target), dispersion.total, 0.0
    strata: list[Ints] = []
    if condition is not None:
        strata = [condition.assign_cells(stratum_count := round(row_count**0.45))]
        baseline = dispersion.measure_within(strata[0], baseline)
        # What `condition` still explains within its bins could be attributed to `columns`.
        finer_strata = condition.assign_cells(_REFINEMENT_FACTOR * stratum_count)
        within = dispersion.measure_within(finer_strata, baseline)
        gain = _Gain.from_cells(dispersion, baseline, within)
        confounding = max(gain.value - 2 * gain.null_sd, 0.0)
    sizes = [column.size for column in columns if not column.is_discrete]
    max_cells = row_count / _MIN_CELL_SIZE / math.prod(int(codes.max()) + 1 for codes in strata)
    max_bins = min(max_cells ** (1 / len(sizes)), max(sizes)) if sizes else 0
    bin_counts = _list_bin_counts(max_bins, len(sizes))
    gains, within, effect = [], baseline, None
    if len(sizes) > 1:
        # A grid on several inputs is coarse, so its cells are also split by their additive effect.
        effect = _fit_additive_effect(dispersion, columns)
        cells = cross_codes([*strata, effect.assign_cells(_MIN_BINS**2)])
        within = dispersion.measure_within(cells, baseline)
    for bin_count in bin_counts:
        grid = [column.assign_cells(bin_count) for column in columns]
        grid += [effect.assign_cells(bin_count**2)] if effect else []
        within = dispersion.measure_within(cross_codes([*strata, *grid]), within)
        gains.append(_Gain.from_cells(dispersion, baseline, within))
    binned_counts = [len(sizes) * any(size > count for size in sizes) for count in bin_counts]
    return _select_gain(dispersion, gains, binned_counts, confounding)


def estimate_intersection(dispersion: Dispersion, columns: Sequence[Column]) -> Inference:
    """Return what crossed cells explain of the residuals of an additive fit on the same cells."""
    row_count = len(dispersion.target)
    binned_count = sum(not column.is_discrete for column in columns)
    max_bins = (row_count / _MIN_CELL_SIZE) ** (1 / max(binned_count, 1))
    max_bins = min(max_bins, _MAX_BINS, row_count // _MIN_ROWS_PER_BIN)
    gains = []
    for bin_count in _list_bin_counts(max_bins, binned_count):
        partitions = [
            column.bin_values(_MAX_CATEGORIES if column.is_discrete else bin_count)[column.codes]
            for column in columns
        ]
        residuals, additive_df = _residualize_additive(dispersion, columns, partitions)
        residual = Dispersion(residuals, dispersion.sample)
        within = residual.measure_within(cross_codes(partitions), residual.total)
        gain = _Gain.from_cells(residual, residual.total, within)
        # The additive fit has already removed its degrees of freedom from the bias.
        removed = gain.bias * min(additive_df / gain.df, 1.0)
        scores, value = gain.scores + removed, gain.value + removed
        gains.append(replace(gain, scores=scores, value=value, bias=gain.bias - removed))
    return _select_gain(dispersion, gains, [binned_count] * len(gains), 0.0)


def _select_gain(
    dispersion: Dispersion, gains: list[_Gain], binned_counts: list[int], confounding: float
) -> Inference:
    """Return the index at the best resolution, with margins for selection and discretization.

    `binned_counts` has, for each of `gains`, the number of inputs with discretization error.
    """
    step = int(np.argmax([gain.value - _NOISE_PENALTY * gain.null_sd for gain in gains]))
    best, total = gains[step], dispersion.average_rows(dispersion.total.terms)
    # The mean of the maximum of k standard normal variables is at most √(2 log k).
    selection_bias = math.sqrt(2 * math.log(len(gains))) * best.null_sd if step else 0.0
    discretization = 0.0
    if binned_counts[step]:
        # Discretization error falls at least as fast as the bin width, so further steps gain at
        # most a geometric series that starts with the adjacent step.
        adjacent = gains[step + 1 if step + 1 < len(gains) else step - 1]
        ratio = _REFINEMENT_FACTOR ** (-1 / binned_counts[step])
        discretization = abs(adjacent.value - best.value) / (1 - ratio) + best.null_sd
    index = dispersion.sample.estimate_ratio(best.scores, dispersion.total.scores)
    below, above = (confounding + selection_bias) / total, discretization / total
    return _infer_squared_distance(index, best.bias / total, best.scale / total, below, above)


def _list_bin_counts(max_bins: float, binned_count: int) -> list[int]:
    """Return bins per input; each step about triples the cells of `binned_count` inputs."""
    max_bins = max(round(max_bins), _MIN_BINS + 2)
    step_count = math.ceil(binned_count * math.log(max_bins / _MIN_BINS, _REFINEMENT_FACTOR))
    return sorted({round(count) for count in np.geomspace(_MIN_BINS, max_bins, step_count + 1)})


def _fit_additive_effect(dispersion: Dispersion, columns: Sequence[Column]) -> Column:
    target = standardize_values(dispersion.target, np.ones(len(dispersion.target), int))
    fit = AdditiveRegression(columns, dispersion.sample).fit_target(target, range(len(columns)))
    return Column.from_values(fit.predict([column.codes for column in columns])[:, 0])


def _residualize_additive(
    dispersion: Dispersion, columns: Sequence[Column], partitions: Sequence[Ints]
) -> tuple[Floats, int]:
    """Fit an intercept in each cell of each input, and a slope in each bin of a binned input.

    Returns the residuals, and the degrees of freedom of the intercepts.
    """
    from scipy.sparse import csr_array, hstack

    rows, sqrt_weights = np.arange(len(dispersion.target)), np.sqrt(dispersion.weights)
    blocks = [csr_array((sqrt_weights, (rows, cells))) for cells in partitions]
    intercepts = slice(sum(block.shape[1] for block in blocks))
    for column, cells in zip(columns, partitions, strict=True):
        if not column.is_discrete:
            values = standardize_values(column.values, column.counts)[column.codes, 0]
            blocks.append(csr_array((sqrt_weights * values, (rows, cells))))
    design = hstack(blocks, format="csr")
    centered = dispersion.target - dispersion.average_rows(dispersion.target)
    gram = (design.T @ design).toarray()
    coefficients = np.linalg.lstsq(gram, design.T @ (sqrt_weights * centered), 1e-13)[0]
    rank = np.linalg.matrix_rank(gram[intercepts, intercepts], hermitian=True)
    return centered - design @ coefficients / sqrt_weights, int(rank) - 1


@dataclass(frozen=True)
class Embedding:
    """A low-rank kernel feature map on cells of equal rows.

    The kernel is Gaussian on the ranks of a numeric input, the equality kernel on categories, and
    their product on a set of inputs.

    Attributes:
        cells: Each row's cell.
        proportions: Each cell's proportion of the total weight.
        features: Centered, of shape (cells, rank). Their inner products give the kernel.
        covariance: The covariance of `features`.
        derivatives: For each numeric input, the cells' coordinates and the features' derivatives.
    """

    cells: Ints
    proportions: Floats
    features: Floats
    covariance: Floats
    derivatives: Sequence[tuple[Floats, Floats]]

    @property
    def squared_norm(self) -> float:
        return float(np.sum(self.covariance**2))

    def compute_influence(self, half_gradient: Floats, index: float) -> Floats:
        """Return each row's influence on `index` through this side's norm and ranks.

        `half_gradient`, of shape (cells, rank), is half the derivative in `features` of the index
        with its denominator fixed.
        """
        norm_gradient = self.features @ self.covariance / self.squared_norm
        gradient = half_gradient - index * norm_gradient * self.proportions[:, None]
        by_ranks = np.zeros(len(self.proportions))
        for coordinates, derivatives in self.derivatives:
            slopes = 2 * np.einsum("ij,ij->i", derivatives, gradient) * (coordinates <= 1)
            codes = np.unique(coordinates, return_inverse=True)[1]
            totals = np.bincount(codes, slopes)
            by_ranks += (totals / 2 - np.cumsum(totals))[codes]
        by_norm = -index * np.sum(norm_gradient * self.features, axis=1)
        return np.asarray((by_norm + by_ranks - self.proportions @ by_ranks)[self.cells])


def embed_columns(columns: Sequence[Column], sample: Sample) -> Embedding:
    """Factor the kernel between cells by pivoted Cholesky, with pivots weighted by frequency."""
    partitions = [column.assign_cells(_KERNEL_BINS) for column in columns]
    joint = Column.from_values(cross_codes(partitions))
    weights = sample.sample_weight / sample.sample_weight.sum()
    axes = [
        _compute_coordinates(column, cells, weights)[cells[joint.example_rows]]
        for column, cells in zip(columns, partitions, strict=True)
    ]
    points, proportions = np.column_stack(axes), sum_by_code(joint.codes, weights)
    features = np.zeros((min(joint.size, _MAX_KERNEL_RANK), joint.size))
    residual_diagonal = np.ones(joint.size)
    pivots: list[int] = []
    while (rank := len(pivots)) < len(features) and proportions @ residual_diagonal > 1e-7:
        pivots.append(pivot := int(np.argmax(proportions * residual_diagonal)))
        kernel = np.exp(-np.sum((points - points[pivot]) ** 2, axis=1) / (2 * KERNEL_BANDWIDTH**2))
        residual = kernel - features[:rank, pivot] @ features[:rank]
        features[rank] = residual / residual_diagonal[pivot] ** 0.5
        residual_diagonal = np.maximum(residual_diagonal - features[rank] ** 2, 0.0)
    features = features[:rank]
    factor, derivatives = features[:, pivots].T, []
    for column, axis in zip(columns, axes, strict=True):
        if not column.is_categorical:
            slopes = np.linalg.solve(factor, factor @ features * (axis[pivots, None] - axis))
            derivatives.append((axis, slopes.T / KERNEL_BANDWIDTH**2))
    centered = features.T - features @ proportions
    covariance = centered.T @ (centered * proportions[:, None])
    return Embedding(joint.codes, proportions, centered, covariance, derivatives)


def _compute_coordinates(column: Column, cells: Ints, weights: Floats) -> Floats:
    """Return each cell's coordinate for the Gaussian kernel."""
    if column.is_categorical:
        return _CATEGORY_DISTANCE * np.arange(column.size, dtype=float)
    ranks = compute_mid_ranks(np.bincount(cells, weights))
    return np.append(ranks[:-1], _CATEGORY_DISTANCE) if np.isnan(column.values[-1]) else ranks


def estimate_hsic(inputs: Embedding, target: Embedding, sample: Sample) -> Inference:
    """Return normalised HSIC, in time linear in the rows.

    The p-value is from a scaled chi-squared distribution with the statistic's null mean and
    variance. See Gretton and others (2007), "A kernel statistical test of independence".
    """
    from scipy.sparse import csr_array

    joint = csr_array(
        (sample.sample_weight / sample.sample_weight.sum(), (inputs.cells, target.cells))
    )
    covariance = inputs.features.T @ (joint @ target.features)
    projected = (inputs.features @ covariance)[inputs.cells]
    norm = math.sqrt(inputs.squared_norm * target.squared_norm)
    plug_in = float(np.sum(covariance**2)) / norm
    # A squared norm is quadratic in the distribution, so its influence is twice its terms.
    influence = 2 * np.einsum("ij,ij->i", projected, target.features[target.cells]) / norm
    influence += inputs.compute_influence(joint @ target.features @ covariance.T / norm, plug_in)
    influence += target.compute_influence(joint.T @ inputs.features @ covariance / norm, plug_in)
    effective_size = float(sample.row_count)
    if sample.weights is not None or sample.clusters is not None:
        products = (
            inputs.features[inputs.cells, :_DESIGN_EFFECT_RANK, None]
            * target.features[target.cells, None, :_DESIGN_EFFECT_RANK]
        )
        effective_size /= compute_design_effect(sample, products.reshape(sample.row_count, -1))
    traces = float(np.trace(inputs.covariance) * np.trace(target.covariance))
    null_mean = traces / norm / effective_size
    bias, scale = null_mean * (1 - plug_in), 1 / (effective_size**2 * null_mean)
    inference = _infer_squared_distance(
        sample.estimate_mean(influence) + (plug_in - bias), bias, scale
    )
    return replace(inference, p_value=float(chdtrc(null_mean / scale, plug_in / scale)))


def compute_associations(columns: Sequence[Column], subset: Subset, sample: Sample) -> Floats:
    """Return, for each column, the largest proportion of an input of `subset` that it explains.

    For categories this is the tau of Goodman and Kruskal (1954), "Measures of association for cross
    classifications". For numbers it is the R² of their normal scores, or the tau of their bins if
    that is larger. It is 0 unless it is significant, and for the inputs of `subset`.
    """
    associations = np.zeros(len(columns))
    for response in (columns[position] for position in subset):
        design_effect = compute_design_effect(sample, response.ranks[response.codes, None])
        weights = sample.sample_weight * (
            sample.row_count / design_effect / sample.sample_weight.sum()
        )
        values = [_compute_association(response, predictor, weights) for predictor in columns]
        associations = np.maximum(associations, values)
    associations[list(subset)] = 0
    return associations


def _compute_association(response: Column, predictor: Column, weights: Floats) -> float:
    max_bins = MAX_DISCRETE_VALUES if response.is_categorical else _ASSOCIATION_BINS
    bins = response.bin_values(max_bins)
    cells = predictor.assign_cells(max(round(len(predictor.codes) ** (1 / 3)), 2))
    bin_count, cell_count = int(bins.max()) + 1, int(cells.max()) + 1
    if bin_count == 1 or not 1 < cell_count < weights.sum() - 1:
        return 0.0
    codes = cells * bin_count + bins[response.codes]
    crosstab = sum_by_code(codes, weights, cell_count * bin_count).reshape(cell_count, bin_count)
    encodings = [np.eye(bin_count)]
    if not response.is_categorical:
        scores = np.bincount(bins, np.nan_to_num(response.normal_scores) * response.counts)
        encodings.append((scores / np.bincount(bins, response.counts))[:, None])
    return max(_compute_r_squared(crosstab, encoding) for encoding in encodings)


def _compute_r_squared(crosstab: Floats, encoding: Floats) -> float:
    """Return the adjusted R² of `encoding` (bins, terms) given the cell, or 0 if not significant.

    `crosstab` has shape (cells, bins).
    """
    size, proportions = crosstab.sum(), crosstab.sum(axis=0) / crosstab.sum()
    centered = encoding - proportions @ encoding
    covariance = centered.T @ (centered * proportions[:, None])
    if (variance := np.trace(covariance)) <= 0:
        return 0.0
    between = np.sum((crosstab @ centered) ** 2 / crosstab.sum(axis=1, keepdims=True))
    r_squared, dimension = between / size / variance, variance**2 / np.sum(covariance**2)
    if chdtrc((len(crosstab) - 1) * dimension, size * r_squared * dimension) > _ASSOCIATION_ALPHA:
        return 0.0
    return float(1 - (1 - r_squared) * (size - 1) / (size - len(crosstab)))
