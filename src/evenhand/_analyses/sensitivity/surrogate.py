"""The target as a function of the inputs, and a cross-fitted surrogate for an unavailable model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from evenhand._analyses.sensitivity.column import Column, cross_codes
from evenhand._analyses.sensitivity.observed import Dispersion
from evenhand._analyses.sensitivity.transform import Replacements
from evenhand._arrays import Floats, Ints
from evenhand._learners.cross_fitting import Design, Fit
from evenhand._learners.ensemble import fit_means
from evenhand._learners.folds import assign_folds
from evenhand._stats import allowances
from evenhand._stats.sampling import Sample

# The error of a model that computes in single precision, in standard deviations of the target.
OUTPUT_TOLERANCE = 1e-6
PROBE_ROWS = 2_000

_FOLD_COUNT = 5
_NOISE_LEVELS = (np.arange(16) + 0.5) / 16
_MIN_PURE_ERROR_DF = 30
_BACK_TRANSFORM_GRID_SIZE = 2_000
# A target with at least this correlation with its normal scores gains nothing from them.
_NORMALITY_CORRELATION = 0.995


@dataclass(frozen=True)
class Response:
    """A function of the inputs, whose value on the observed rows is `baseline`.

    `evaluate(rows, donors)` gives its value on `rows` when the input at each position in `donors`
    is copied from those rows.
    """

    evaluate: Callable[[Ints, Mapping[int, Ints]], Floats]
    baseline: Floats

    def evaluate_draws(self, columns: Sequence[Column], replacements: Replacements) -> Floats:
        """Return outputs of shape (rows, draws). Only changed rows are evaluated, in one batch."""
        changes = [codes != columns[index].codes[:, None] for index, codes in replacements.items()]
        is_changed = np.any(changes, axis=0)
        rows, draws = np.nonzero(is_changed)
        outputs = np.repeat(self.baseline[:, None], is_changed.shape[1], axis=1)
        if len(rows):
            donors = {
                position: columns[position].example_rows[codes[rows, draws]]
                for position, codes in replacements.items()
            }
            values, baseline = self.evaluate(rows, donors), self.baseline[rows]
            # Rounding error can differ between batches, and ranks would amplify it.
            is_equal = np.abs(values - baseline) <= OUTPUT_TOLERANCE * self.baseline.std()
            outputs[rows, draws] = np.where(is_equal, baseline, values)
        return outputs


@dataclass(frozen=True)
class FittedMean:
    """The conditional mean of `target`, out of fold (`mean`) and from the next fold (`alternate`).

    Their disagreement estimates the learner's error. So does the lack of fit among `replicates`,
    the codes of rows with equal inputs, whose targets differ only by noise.
    """

    target: Floats
    mean: Response
    alternate: Response
    replicates: Ints

    @property
    def residuals(self) -> Floats:
        return self.target - self.mean.baseline

    @property
    def residual_variance(self) -> float:
        return float(np.mean(self.residuals**2))

    @property
    def learner_error(self) -> float:
        """An allowance for the learner's mean squared error."""
        disagreement = allowances.INDEX_LEARNER_ERROR * self._disagreement
        variance = self.residual_variance
        return max(min(disagreement, variance), self._lack_of_fit * variance)

    def attribute_error(self, columns: Sequence[Column], replacements: Replacements) -> float:
        """Return the proportion of `learner_error` that varies with the first replacement draw."""
        is_probed = np.arange(len(self.target))[:, None] < PROBE_ROWS
        probe = {
            position: np.where(is_probed, codes[:, :1], columns[position].codes[:, None])
            for position, codes in replacements.items()
        }
        change, alternate_change = (
            response.evaluate_draws(columns, probe)[:, 0] - response.baseline
            for response in (self.mean, self.alternate)
        )
        disagreement = float(np.sum((change - alternate_change) ** 2) / (2 * is_probed.sum()))
        return min(disagreement / (self._disagreement or 1.0), 1.0)

    @property
    def _disagreement(self) -> float:
        return float(np.mean((self.mean.baseline - self.alternate.baseline) ** 2))

    @cached_property
    def _lack_of_fit(self) -> float:
        """The proportion of residual variance that exceeds pure error by three standard errors."""
        counts = np.bincount(self.replicates)
        df = len(self.replicates) - len(counts)
        residual_sum = np.sum(self.residuals[counts[self.replicates] > 1] ** 2)
        if df < _MIN_PURE_ERROR_DF or residual_sum == 0:
            return 0.0
        pure_error = Dispersion(self.target).measure_within(self.replicates).terms.sum()
        return float(max(1 - pure_error / residual_sum * (1 + 3 * math.sqrt(2 / df)), 0.0))


@dataclass(frozen=True)
class LocationScaleModel:
    """The target's conditional distribution as location + scale × noise, after a monotone map.

    `noise` holds quantiles of the standardized residuals.
    """

    location: FittedMean
    scale: Response
    noise: Floats


def build_design(columns: Sequence[Column], sample: Sample, seed: int) -> Design:
    """Return the learners' features and folds."""
    features = np.column_stack([_encode_column(column) for column in columns])
    units, cell_count = sample, math.prod(column.size for column in columns)
    # A learner memorises a row from its duplicate in another fold. So equal rows share a fold,
    # unless the inputs are so coarse that rows must repeat.
    is_fine = cell_count > sample.row_count or any(not column.is_discrete for column in columns)
    if is_fine and sample.clusters is None:
        units = Sample(sample.row_count, clusters=Column.from_columns(columns).codes)
    folds = assign_folds(np.zeros(sample.row_count, dtype=int), units, _FOLD_COUNT, seed)
    return Design(features, [column.is_categorical for column in columns], folds, sample)


def fit_mean(design: Design, target: Floats) -> Fit:
    return fit_means(design, [target], [bool(np.isin(target, (0, 1)).all())], "Learning")[0]


def fit_surrogate(
    design: Design, columns: Sequence[Column], target: Floats, with_distribution: bool
) -> tuple[FittedMean, LocationScaleModel | None]:
    """Fit the mean of `target` and, if `with_distribution` and it is not binary, its distribution.

    A skewed target is also fitted as normal scores, and the fit with the lower error is kept.
    """
    replicates, clusters = Column.from_columns(columns).codes, design.sample.clusters
    if clusters is not None:
        # Rows of one cluster may share their noise, so only one of them counts as a replicate.
        pairs, rows = (
            Column.from_values(cross_codes([replicates, clusters])),
            np.arange(len(target)),
        )
        is_counted = pairs.example_rows[pairs.codes] == rows
        replicates = Column.from_values(np.where(is_counted, replicates, -1 - rows)).codes

    def wrap_fit(
        values: Floats, fit: Fit, postprocess: Callable[[Floats], Floats] = np.asarray
    ) -> FittedMean:
        next_folds = (design.folds + 1) % design.fold_count
        evaluate = partial(_predict_rows, fit, postprocess, design.features, next_folds)
        alternate = Response(evaluate, evaluate(np.arange(len(values)), {}))
        return FittedMean(values, _build_response(design, fit, postprocess), alternate, replicates)

    fitted = location = wrap_fit(target, fit_mean(design, target))
    column = Column.from_values(target)
    if column.size == 2:
        return fitted, None
    scores = column.normal_scores[column.codes]
    if np.corrcoef(target, scores)[0, 1] < _NORMALITY_CORRELATION:
        fit = fit_mean(design, scores)
        back_transformed = wrap_fit(target, fit, _fit_back_transform(column, fit.out_of_fold))
        fitted = min(fitted, back_transformed, key=lambda mean: mean.residual_variance)
        location = min(location, wrap_fit(scores, fit), key=_compute_rank_error)
    if not with_distribution:
        return fitted, None
    deviations = np.abs(location.residuals)
    min_scale = 0.1 * float(deviations.mean()) + np.finfo(float).tiny
    scale = _build_response(design, fit_mean(design, deviations), partial(np.maximum, min_scale))
    noise = np.quantile(location.residuals / scale.baseline, _NOISE_LEVELS)
    return fitted, LocationScaleModel(location, scale, noise)


def _build_response(design: Design, fit: Fit, postprocess: Callable[[Floats], Floats]) -> Response:
    evaluate = partial(_predict_rows, fit, postprocess, design.features, design.folds)
    return Response(evaluate, postprocess(fit.out_of_fold))


def _predict_rows(
    fit: Fit,
    postprocess: Callable[[Floats], Floats],
    features: Floats,
    folds: Ints,
    rows: Ints,
    donors: Mapping[int, Ints],
) -> Floats:
    modified = features[rows]
    for position, donor_rows in donors.items():
        modified[:, position] = features[donor_rows, position]
    return postprocess(fit.predictor.predict(modified, folds[rows]))


def _fit_back_transform(target: Column, predicted: Floats) -> Callable[[Floats], Floats]:
    """Return the map from a `predicted` normal score to the target's mean over the residuals."""
    noise = np.quantile(target.normal_scores[target.codes] - predicted, _NOISE_LEVELS)
    grid = np.linspace(predicted.min(), predicted.max(), _BACK_TRANSFORM_GRID_SIZE)
    means = np.interp(grid[:, None] + noise, target.normal_scores, target.values).mean(axis=1)
    return lambda scores: np.interp(scores, grid, means)


def _compute_rank_error(fitted: FittedMean) -> float:
    """Return the mean squared error on the rank scale, which monotone maps leave comparable."""
    column = Column.from_values(fitted.target)
    predicted = np.interp(fitted.mean.baseline, column.values, column.ranks)
    return float(np.mean((predicted - column.ranks[column.codes]) ** 2))


def _encode_column(column: Column) -> Floats:
    """Return row values for the learners, with categories coded by descending frequency."""
    if not column.is_categorical:
        return column.values[column.codes]
    return np.argsort(np.argsort(-column.counts, kind="stable"))[column.codes].astype(float)
