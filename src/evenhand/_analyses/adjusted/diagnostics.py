"""The diagnostics of a data audit: learner quality, overlap, proxies and omitted variables.

The robustness value is that of Cinelli and Hazlett (2020), "Making sense of sensitivity: extending
omitted variable bias", in the partially linear model of Chernozhukov and others (2022), "Long
story short: omitted variable bias in causal machine learning".
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from evenhand._analyses.adjusted.comparisons import ComparisonSet, MetricKey, NamedSums, ResultKey
from evenhand._analyses.adjusted.cross_fitting import CrossFit, fit_learners, sum_terms
from evenhand._analyses.findings import PartialResult
from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._estimators.residuals import Contrast
from evenhand._learners.boosting import LIBRARY
from evenhand._learners.cross_fitting import Fit
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import FixedEffects, LevelBlock, run_level_test
from evenhand._metrics.fitted import FittedComparison
from evenhand._options import AuditOptions
from evenhand._results import notes
from evenhand._results.document import Row, describe_subject
from evenhand._stats.intervals import Inference
from evenhand._stats.sampling import Partition, Sample, create_subsampling_rng
from evenhand.details import (
    About,
    Benchmark,
    CalibrationBin,
    Details,
    Learner,
    Overlap,
    Robustness,
    ThresholdCurve,
    ThresholdPoint,
)

# The R² of a group on one feature at which that feature is a proxy, and determines the group.
_PROXY_R_SQUARED, _LEAKAGE_R_SQUARED = 0.4, 0.9
_MAX_PROXY_ROWS, _PROXY_BIN_COUNT = 20_000, 50
# Below these, a note warns of poor overlap or of few clusters.
_MIN_OVERLAP, _MIN_CLUSTERS = 0.5, 30
# The largest groups that get a threshold curve, and that are checked for proxies.
_MAX_CHECKED_GROUPS = 8
_THRESHOLDS = tuple(step / 10 for step in range(1, 10))
_MAX_CALIBRATION_BINS, _MIN_CALIBRATION_BIN_SIZE = 10, 10
# The loss of a user's learner over that of the built-in ensemble, above which it gets a note.
_MAX_LOSS_RATIO = 1.1
# Beyond these odds of one group against the other, a row is outside the common support.
_MAX_ODDS, _PROPENSITY_BIN_COUNT = 19, 20
_BENCHMARK_COUNT = 3
# Each category that is omitted costs a fit, so these bound the time that benchmarks take.
_MAX_BENCHMARK_ROWS, _MAX_BENCHMARK_CATEGORIES = 20_000, 8


def run_diagnostics(
    table: Dataset,
    comparison_set: ComparisonSet,
    fit: CrossFit | None,
    overlap_counts: Mapping[ResultKey, Floats],
    level: float,
) -> PartialResult:
    """Return the notes and details on overlap, proxies and the learners of any `fit`."""
    details, messages = Details(), list[str]()
    if comparison_set.log_base:
        messages.append(
            notes.describe_logarithm(table.value_columns["outcome"].name, comparison_set.log_base)
        )
    if overlap_counts:
        details["overlap"] = [
            _describe_overlap(comparison_set.describe_key(key), counts)
            for key, counts in overlap_counts.items()
            if key.outcome == 0
        ]
    if overlap_counts or fit:
        rows = fit.rows if fit else table.largest_partition_rows
        messages += _iter_proxy_notes(table, comparison_set, rows)
        messages += _iter_support_notes(table, rows, details.get("overlap", []))
    if fit:
        details["learners"] = list(_describe_learners(table, fit))
        if curves := list(_compute_threshold_curves(fit, level)):
            details["threshold_curves"] = curves
        messages += _iter_training_notes(fit)
    return PartialResult([], messages, details)


def check_user_learners(
    table: Dataset, options: AuditOptions, user_fit: CrossFit
) -> tuple[dict[MetricKey, Floats], list[str]]:
    """Return each gap's minimum standard error, and a note for each learner that fits poorly.

    With one learner wrong, a doubly robust estimate stays consistent, but its influence values omit
    the other learner's error. No estimator beats the efficient variance, so the built-in ensemble's
    estimate of that is a lower bound.
    """
    pairs = [pair for key, pair in user_fit.comparisons.items() if key.group is not None]
    metrics = list(pairs[0].metrics.values()) if pairs else []
    options = replace(options, learner=None, group_learner=None)
    ensemble_fit = fit_learners(table, user_fit.comparison_set, options, metrics)
    min_errors, messages = {}, []
    for key, sums in sum_terms(table, ensemble_fit).items():
        for metric in metrics:
            values = ensemble_fit.comparisons[key].compute_values(sums, metric.name)
            min_errors[key, metric] = values.estimate.se * ~values.is_missing
    fits = zip(_iter_fits(table, user_fit), _iter_fits(table, ensemble_fit), strict=True)
    for (name, _, target, user), (*_, ensemble) in fits:
        link, weights = ensemble.predictor.link, ensemble_fit.design.weights
        losses = [link.compute_loss(target, fit.out_of_fold, weights) for fit in (user, ensemble)]
        if losses[0] > _MAX_LOSS_RATIO * losses[1]:
            messages.append(notes.describe_poor_learner(name, link.loss_name, *losses))
    return min_errors, messages


def _iter_fits(
    table: Dataset, fit: CrossFit
) -> Iterator[tuple[str, list[str] | None, Floats, Fit]]:
    """Yield each learner's target: its label, any sensitive columns, its values and its fit."""
    name, names = table.value_columns["outcome"].name, table.display_names
    for index, outcome_class in enumerate(fit.comparison_set.outcome_classes):
        label = name if outcome_class is None else f"{name} = {outcome_class}"
        yield label, None, fit.targets.outcomes[index], fit.fits.means[index]
    for index, attribute in enumerate(fit.comparison_set.attributes):
        grouping, groups = attribute.grouping, attribute.fitted_groups
        by_group = groups, fit.targets.iterate_indicators(index), fit.fits.propensities[index]
        for group, indicator, propensity in zip(*by_group, strict=False):
            pairs = zip(grouping.columns, grouping.labels[group], strict=True)
            label = ", ".join(f"{names.get_column(c)} = {names.get_label(c, v)}" for c, v in pairs)
            yield label, list(grouping.columns), indicator, propensity


def _describe_learners(table: Dataset, cross_fit: CrossFit) -> Iterator[Learner]:
    weights = cross_fit.design.weights
    for name, attribute, target, fit in _iter_fits(table, cross_fit):
        link, scorer = fit.predictor.link, fit.predictor.scorer
        constant = np.full(len(target), np.average(target, weights=weights))
        yield {
            "target": name,
            "attribute": attribute,
            "members": scorer.member_weights,
            "member_losses": {k: link.loss_unit * v for k, v in scorer.member_losses.items()},
            "loss": link.compute_loss(target, fit.out_of_fold, weights),
            "baseline_loss": link.compute_loss(target, constant, weights),
            "loss_name": link.loss_name,
            "calibration": _compute_calibration(target, fit.out_of_fold, weights),
            "training_rows": len(target),
            "boosting_library": LIBRARY,
        }


def _compute_calibration(
    target: Floats, prediction: Floats, weights: Floats
) -> list[CalibrationBin]:
    """Return the means of `prediction` and `target` in equal-sized bins of `prediction`."""
    bin_count = int(np.clip(len(target) // _MIN_CALIBRATION_BIN_SIZE, 1, _MAX_CALIBRATION_BINS))
    return [
        {
            "predicted": float(np.average(prediction[indices], weights=weights[indices])),
            "observed": float(np.average(target[indices], weights=weights[indices])),
            "n": len(indices),
        }
        for indices in np.array_split(np.argsort(prediction), bin_count)
        if weights[indices].any()
    ]


def _compute_threshold_curves(fit: CrossFit, level: float) -> Iterator[ThresholdCurve]:
    """Yield `parity` across thresholds, on the training rows, for the largest groups."""
    partition = Partition.from_sample(fit.design.sample)
    keys = [key for key, comparison in fit.comparisons.items() if "parity" in comparison.metrics]
    training = replace(fit.training, in_sample=True, scored_per_trained=1.0)
    for key in sorted(keys, key=lambda key: -fit.comparison_set.build_row(key, "").n)[
        :_MAX_CHECKED_GROUPS
    ]:
        pair = fit.comparison_set.build_inputs(key, fit.targets, fit.nuisances)
        parity, sums, points = fit.comparisons[key].metrics["parity"], NamedSums(), []
        for threshold in sorted({*_THRESHOLDS, training.threshold or 0.5}):
            comparison = FittedComparison.from_training(
                [parity], pair, replace(training, threshold=threshold)
            )
            sums |= comparison.compute_sums(pair, partition, checks=not sums)
            [gap] = comparison.compute_values(sums, "parity").to_inferences(null=None)
            if isinstance(gap, Inference) and gap.interval:
                low, high = gap.interval(level)
                points.append(
                    ThresholdPoint(threshold=threshold, estimate=gap.value, low=low, high=high)
                )
        yield {**fit.comparison_set.describe_key(key), "points": points}


def _iter_training_notes(fit: CrossFit) -> Iterator[str]:
    for key, comparison in fit.comparisons.items():
        attribute = fit.comparison_set.attributes[key.attribute]
        if key.group is None and key.outcome == 0 and (count := attribute.excluded_count):
            for name in comparison.metrics:
                yield notes.describe_omitted_groups(name, attribute.grouping.columns, count)
    if not fit.assignment.trains_on_all:
        yield notes.describe_training_rows(len(fit.design.folds), bool(fit.assignment.split))


def _iter_proxy_notes(table: Dataset, comparison_set: ComparisonSet, rows: Rows) -> Iterator[str]:
    """Yield a note for each feature that alone predicts a group of a sensitive column."""
    rows = rows.take(slice(None, None, max(rows.sample.row_count // _MAX_PROXY_ROWS, 1)))
    rows, get_name = rows.expand_counts(_MAX_PROXY_ROWS), table.display_names.get_column
    indicators = {}
    for attribute, codes in zip(comparison_set.attributes, rows.groups, strict=True):
        columns, groups = attribute.grouping.columns, attribute.fitted_groups
        if len(columns) == 1 and groups:
            group_count = 1 if len(groups) == 2 else _MAX_CHECKED_GROUPS
            indicators[columns[0]] = [1.0 * (codes == group) for group in groups[:group_count]]
    for feature, values in zip(table.features, rows.features.T, strict=True):
        levels = _bin_feature(values, feature.levels is not None)
        for column, targets in indicators.items():
            r_squared = max(_compute_r_squared(levels, target) for target in targets)
            if r_squared >= _PROXY_R_SQUARED:
                names = get_name(feature.name), get_name(column)
                yield notes.describe_proxy(
                    *names, r_squared, gives_away=r_squared >= _LEAKAGE_R_SQUARED
                )


def _bin_feature(values: Floats, is_categorical: bool) -> Ints:
    """Return a category's codes, or a number's quantile bins. Missing values get level 0."""
    if is_categorical:
        return np.nan_to_num(values + 1).astype(np.intp)
    observed = np.sort(values[~np.isnan(values)])
    edges = np.unique(observed[:: max(len(observed) // _PROXY_BIN_COUNT, 1)])
    return np.where(np.isnan(values), 0, np.searchsorted(edges, values, side="right"))


def _compute_r_squared(levels: Ints, target: Floats) -> float:
    """Return the adjusted R² of `target` on the indicators of `levels`.

    >>> _compute_r_squared(np.array([0, 0, 1, 1]), np.array([2.0, 2.0, 5.0, 5.0]))
    1.0
    """
    sizes, centred = np.bincount(levels), target - target.mean()
    total, residual_df = float(centred @ centred), len(target) - np.count_nonzero(sizes)
    if total == 0 or residual_df < len(target) / 2:
        return 0.0
    within = total - float((np.bincount(levels, centred) ** 2 / sizes.clip(1)).sum())
    return float(1 - within / total * (len(target) - 1) / residual_df)


def find_counterparts(
    pair: Contrast, covariates: Covariates, person_codes: Floats | None
) -> tuple[Bools, Floats]:
    """Return which rows are in the common support, and a histogram that adds over blocks.

    Each category of such a row occurs in the other group, and its propensity is not extreme. The
    histogram counts people, with axes (in the support, in the group, propensity bin). Rows with the
    same `person_codes` count as one person.
    """
    sample = pair.fit.residualizer.sample
    counts, fitted = sample.sample_count, (pair.group - pair.group_residual).round(9)
    proportion, propensity = np.average(pair.group, weights=sample.sample_weight), fitted.clip(0, 1)
    densities = propensity * (1 - proportion), (1 - propensity) * proportion
    is_shared = np.ones(sample.row_count, dtype=bool)
    is_moderate = np.minimum(*densities) * _MAX_ODDS >= np.maximum(*densities)
    for levels in map(covariates.get_levels, covariates.categories):
        sizes = [np.bincount(levels, counts * member)[levels] for _, member in pair.sides]
        is_shared &= np.minimum(*sizes) > 0
        # In a small level, one person of the other group is a real comparison.
        is_moderate |= sum(sizes) <= 2 * _MAX_ODDS
    is_separated = fitted[pair.group].min(initial=9) > fitted[pair.reference].max(initial=-9)
    has_counterpart = is_shared & is_moderate & ~is_separated
    bins = (safe_divide(densities[0], sum(densities)) * _PROPENSITY_BIN_COUNT).astype(np.intp)
    cells = (2 * has_counterpart + pair.group) * _PROPENSITY_BIN_COUNT
    cells += bins.clip(max=_PROPENSITY_BIN_COUNT - 1)
    if person_codes is not None:
        counts = 1 / np.bincount(codes := person_codes.astype(np.intp))[codes]
    histogram = np.bincount(cells, counts, 4 * _PROPENSITY_BIN_COUNT).astype(float)
    return has_counterpart, histogram.reshape(2, 2, -1)


def _describe_overlap(key_fields: About, counts: Floats) -> Overlap:
    """The histograms are of the propensity to be in the group, were both groups the same size."""
    supported_count, total_count = round(counts[1].sum()), round(counts.sum())
    reference, group = counts.sum(axis=0).round().astype(int).tolist()
    edges = np.linspace(0, 1, _PROPENSITY_BIN_COUNT + 1).tolist()
    return {
        **key_fields,
        "outcome_class": None,
        "share": supported_count / total_count,
        "people": supported_count,
        "total": total_count,
        "histogram": {"edges": edges, "group": group, "reference": reference},
    }


def _iter_support_notes(table: Dataset, rows: Rows, overlaps: list[Overlap]) -> Iterator[str]:
    for entry in overlaps:
        if entry["share"] < _MIN_OVERLAP:
            pair = entry["group"] or (), entry["reference"] or ()
            names = (table.display_names.get_labels(entry["attribute"], labels) for labels in pair)
            yield notes.describe_poor_overlap(entry["share"], *names)
    clusters = rows.sample.clusters
    if clusters is not None and (cluster_count := len(np.unique(clusters))) < _MIN_CLUSTERS:
        yield notes.describe_few_clusters(cluster_count)


@dataclass(frozen=True)
class ResidualVariances:
    """The variances, given the features, of the `outcome` net of the gap and of the `group`.

    `benchmarks` holds the features whose omission would bias the gap most.
    """

    outcome: float
    group: float
    benchmarks: list[Benchmark]

    @classmethod
    def from_pair(cls, pair: Contrast, covariates: Covariates) -> ResidualVariances:
        residualizer, gap = (
            pair.fit.residualizer,
            pair.equation.solve(pair.outcome_residual).gaps[0],
        )

        def compute_variance(residual: Floats, from_outcome_noise: bool) -> float:
            scale = residualizer.compute_covariance_scale(from_outcome_noise)
            return float(
                np.average(np.square(residual) * scale, weights=residualizer.sample.sample_weight)
            )

        targets = np.column_stack([pair.outcome - gap * pair.group, pair.group])
        benchmarks = _compute_benchmarks(targets, covariates, residualizer.sample)
        return cls(
            compute_variance(pair.outcome_residual - gap * pair.group_residual, True),
            compute_variance(pair.group_residual, False),
            sorted(benchmarks, key=lambda benchmark: -benchmark["value"])[:_BENCHMARK_COUNT],
        )

    def describe_robustness(self, row: Row) -> Robustness:
        """Return how strong an omitted variable must be to remove the adjusted gap in `row`."""
        low, high = row.simultaneous_low or 0.0, row.simultaneous_high or 0.0
        value, interval_value = (
            _compute_robustness_value(gap**2 * self.group / self.outcome)
            if self.outcome
            else float(gap != 0)
            for gap in (row.estimate or 0.0, max(low, -high, 0.0))
        )
        return Robustness(
            **describe_subject(row),
            value=value,
            interval_value=interval_value,
            benchmarks=self.benchmarks,
        )


def _compute_robustness_value(f_squared: float) -> float:
    """Return the partial R² of both residuals at which the bias, r² / (1 - r), is Cohen's f².

    >>> _compute_robustness_value(0.5)
    0.5
    """
    return 2 / (1 + math.sqrt(1 + 4 / f_squared)) if f_squared > 0 else 0.0


def _compute_benchmarks(
    targets: Floats, covariates: Covariates, sample: Sample
) -> Iterator[Benchmark]:
    """Yield each feature's adjusted partial R² with `targets`, of shape (rows, 2), in a regression
    on fixed effects and quadratics."""
    row_mask = (
        create_subsampling_rng().random(sample.row_count) < _MAX_BENCHMARK_ROWS / sample.row_count
    )
    covariates, sample = covariates.take(row_mask), sample.take(row_mask)
    sqrt_weights, sample_count, categories = (
        sample.sqrt_weights,
        sample.sample_count.sum(),
        covariates.categories,
    )
    targets = (targets[row_mask] - targets[row_mask].mean(axis=0)) * sqrt_weights[:, None]
    blocks = [_build_quadratic(covariates, f) * sqrt_weights[:, None] for f in covariates.numbers]
    column_features = np.repeat(covariates.numbers, [block.shape[1] for block in blocks])
    columns, rounding_error = np.hstack([*blocks, targets]), 1e-10 * np.square(targets).sum(axis=0)
    columns[:, :-2] = safe_divide(columns[:, :-2], np.linalg.norm(columns[:, :-2], axis=0))
    products = columns.T @ columns

    def regress_targets(effects: FixedEffects) -> tuple[Floats, Floats, Floats, float]:
        """Return the inverse Gram matrix, the slopes, and the residual sums of squares and df."""
        sums = effects.transposed @ columns
        gram = products - sums.T @ effects.solve(sums, products.diagonal())
        # With the ridge penalty, a collinear column has no partial effect.
        inverse = np.linalg.inv(gram[:-2, :-2] + 1e-9 * np.eye(len(column_features)))
        slopes = inverse @ gram[:-2, -2:]
        squares = gram.diagonal()[-2:] - (slopes * gram[:-2, -2:]).sum(axis=0)
        df = sample_count - effects.rank - np.sum(inverse * gram[:-2, :-2])
        return inverse, slopes, squares.clip(0) + rounding_error, max(df, 1.0)

    def build_benchmark(feature: int, reduced_squares: Floats, reduced_df: float) -> Benchmark:
        variances = reduced_squares / reduced_df
        outcome, group = safe_divide(variances - squares / df, variances).clip(0, 1 - 1e-9).tolist()
        name = covariates.names[feature]
        value = _compute_robustness_value(outcome * group / (1 - group))
        return Benchmark(feature=name, outcome=outcome, group=group, value=value)

    def score_category(feature: int) -> float:
        levels = LevelBlock(covariates.get_levels(feature))
        tests = (run_level_test(levels, sqrt_weights, target, None) for target in targets.T)
        return math.prod(max(test[0], 0) for test in tests)

    all_effects = covariates.build_projection(categories, [], sqrt_weights).fixed_effects
    inverse, slopes, squares, df = regress_targets(all_effects)
    for feature in covariates.numbers:
        mask = column_features == feature
        increase = slopes[mask] * np.linalg.solve(inverse[np.ix_(mask, mask)], slopes[mask])
        yield build_benchmark(feature, squares + increase.sum(axis=0), df + mask.sum())
    candidates = categories
    if len(categories) > _MAX_BENCHMARK_CATEGORIES:
        candidates = sorted(categories, key=score_category)[-_MAX_BENCHMARK_CATEGORIES:]
    for feature in candidates:
        reduced_effects = all_effects.remove_block(categories.index(feature))
        yield build_benchmark(feature, *regress_targets(reduced_effects)[2:])


def _build_quadratic(covariates: Covariates, feature: int) -> Floats:
    square = np.square(covariates.get_basis(feature).standardized)
    return np.column_stack([covariates.build_linear_columns([feature]), square])
