"""The least-squares regression of each outcome on each attribute's groups and the features.

It is exact on a table of any length: one pass sums the normal equations, and a second sums the
sandwich variances.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from evenhand._analyses.adjusted.comparisons import ComparisonSet, ResultKey, SumsByKey, add_sums
from evenhand._analyses.breakdown import map_parts, sum_by_key
from evenhand._arrays import Floats, Ints, list_chunks, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Feature, Rows
from evenhand._estimators.nuisance_fit import NuisanceFit
from evenhand._estimators.residuals import CoefficientTerms
from evenhand._linear.fixed_effects import LevelBlock, compute_half_gram
from evenhand._linear.projection import LeastSquares, Regressors
from evenhand._metrics.fitted import FittedComparison, FittedMetric
from evenhand._stats.intervals import Inference
from evenhand._stats.sampling import Partition, Sample
from evenhand._stats.sums import Ratio
from evenhand.details import Absorbed, Coefficient, Regression, Shift

_MAX_SHIFTS = 5
_CENTRING_ROWS = 10_000
# Slices that fit the processor's cache are fastest, but each costs a pass over the levels.
_SLICE_CELLS, _MIN_SLICE_ROWS, _MIN_ROWS_PER_LEVEL = 2**16, 16_000, 4

# The metrics' sums, and the coefficients' variances of shape (coefficients, outcomes).
_Scores = tuple[SumsByKey, Floats]


@dataclass(frozen=True, eq=False)
class _RegressionModel:
    """One attribute's regression. Subtracting `centres` from the columns keeps their precision.

    Groups too small to compare are absorbed as one more category, so they cannot move the others.
    """

    comparison_set: ComparisonSet
    features: Sequence[Feature]
    attribute: int
    has_logs: bool
    centres: Floats | None = None
    medians: Sequence[float] = ()

    @cached_property
    def keys(self) -> list[ResultKey]:
        keys = self.comparison_set.list_estimable_keys()
        return [key for key in keys if key.attribute == self.attribute and key.group is not None]

    @cached_property
    def groups(self) -> list[int]:
        attribute = self.comparison_set.attributes[self.attribute]
        return [
            group
            for group in attribute.fitted_groups
            if group != attribute.grouping.reference_index
        ]

    @cached_property
    def numeric_indices(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.levels is None]

    @cached_property
    def incomplete_indices(self) -> list[int]:
        return [index for index in self.numeric_indices if self.features[index].has_missing]

    @cached_property
    def category_sizes(self) -> dict[int, int]:
        """The number of levels of each categorical feature, by its index, largest first."""
        sizes = {i: len(f.levels) for i, f in enumerate(self.features) if f.levels is not None}
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))

    @cached_property
    def block_sizes(self) -> list[int]:
        """Of each category with its missing level, then of any block for the small groups."""
        attribute = self.comparison_set.attributes[self.attribute]
        sizes = [size + 1 for size in self.category_sizes.values()]
        if attribute.excluded_count or not sizes:
            sizes.append(len(attribute.grouping.sample_counts) + 1)
        return sizes

    @property
    def outcome_count(self) -> int:
        return len(self.comparison_set.outcome_classes) + self.has_logs

    def centre_on(self, rows: Rows) -> _RegressionModel:
        """Return a copy with the means and medians of `rows`."""
        columns = self._build_columns(rows)
        centres = np.nansum(columns, axis=1) / (~np.isnan(columns)).sum(axis=1).clip(1)
        medians = [_compute_median(rows.features[:, index]) for index in self.numeric_indices]
        return replace(self, centres=centres, medians=medians)

    def sum_moments(self, rows: Rows) -> dict[str, Floats]:
        """Return the normal equations of `rows`, and the totals that `describe_fit` needs."""
        rows = self._drop_unknown_groups(rows)
        sqrt_weights = np.sqrt(rows.sample.sample_weight)
        half_gram = compute_half_gram(self._build_blocks(rows), self.block_sizes, sqrt_weights)
        return sum_by_key(map(self._sum_slice_moments, self._iter_slices(rows))) | {
            "half": half_gram
        }

    def sum_scores(
        self, fit: LeastSquares, comparison: FittedComparison, hc1_factor: float, rows: Rows
    ) -> _Scores:
        slices = self._iter_slices(self._drop_unknown_groups(rows))
        return _add_scores(map(partial(self._score_slice, fit, comparison, hc1_factor), slices))

    def describe_fit(
        self, fit: LeastSquares, totals: Mapping[str, Floats], variances: Floats, min_rows: int
    ) -> dict[ResultKey, Regression]:
        """Return each key's details. A column in which fewer than `min_rows` people differ from the
        rest is omitted, since its coefficient would disclose their amounts."""
        features = self.features
        labels = self.comparison_set.attributes[self.attribute].grouping.labels
        # The display position and the name of each column.
        terms = [(-1, " & ".join(labels[group])) for group in self.groups]
        terms += [(features[i].input_index, features[i].name) for i in self.numeric_indices]
        terms += [
            (len(features) + features[i].input_index, f"{features[i].name} is missing")
            for i in self.incomplete_indices
        ]
        counts = [*[totals["sample_count"]] * len(self.groups), *totals["differing_counts"]]
        squares = totals["columns"].diagonal() - totals["column_sums"] ** 2 / totals["weight"]
        absorbed = [
            Absorbed(feature=features[index].name, levels=size)
            for index, size in self.category_sizes.items()
        ]

        def describe_key(key: ResultKey) -> Regression:
            outcome = -1 if self.has_logs else key.outcome
            errors, total = np.sqrt(variances[:, outcome]), squares[-self.outcome_count :][outcome]
            estimates = zip(fit.kept, fit.coefficients[:, outcome], errors, strict=True)
            r_squared = float(1 - fit.residual_squares[outcome] / total) if total > 0 else None
            return {
                **self.comparison_set.describe_key(key),
                "scale": "log" if self.has_logs else "outcome",
                "coefficients": [
                    Coefficient(term=terms[column][1], estimate=float(value), se=float(se))
                    for column, value, se in sorted(estimates, key=lambda e: terms[e[0]][0])
                    if counts[column] >= min_rows and se > 0
                ],
                "absorbed": absorbed,
                "r_squared": r_squared,
                "differences": [],
                "disagrees": False,
            }

        return {key: describe_key(key) for key in self.keys}

    def _drop_unknown_groups(self, rows: Rows) -> Rows:
        is_known = rows.groups[self.attribute] >= 0
        return rows if is_known.all() else rows.take(is_known)

    def _iter_slices(self, rows: Rows) -> Iterable[Rows]:
        """Rows with clusters are one slice, since a cluster must not be divided."""
        width = len(self.groups) + len(self.numeric_indices) + self.outcome_count
        min_rows = max(_MIN_SLICE_ROWS, _MIN_ROWS_PER_LEVEL * sum(self.block_sizes))
        slice_rows = max(_SLICE_CELLS // width, min_rows)
        if rows.sample.clusters is not None or rows.sample.row_count <= slice_rows:
            return [rows]
        return map(rows.take, list_chunks(rows.sample.row_count, slice_rows))

    def _build_columns(self, rows: Rows) -> Floats:
        """Return shape (columns, rows). A missing number gets its centre, and an indicator."""
        class_count = len(self.comparison_set.outcome_classes)
        outcomes = [self.comparison_set.get_outcome(rows, index) for index in range(class_count)]
        arrays = [
            *(rows.groups[self.attribute] == group for group in self.groups),
            *(rows.features[:, index] for index in self.numeric_indices),
            *(np.isnan(rows.features[:, index]) for index in self.incomplete_indices),
            *outcomes,
            *map(np.log, outcomes[: self.has_logs]),
        ]
        columns = np.array(arrays, dtype=float)
        if self.centres is not None:
            columns -= self.centres[:, None]
            if self.incomplete_indices:
                columns[np.isnan(columns)] = 0.0
        return columns

    def _build_blocks(self, rows: Rows) -> list[LevelBlock]:
        codes = [_get_levels(rows, index) for index in self.category_sizes]
        if len(codes) < len(self.block_sizes):
            lookup = np.arange(1, self.block_sizes[-1], dtype=np.int32)
            lookup[list(self.comparison_set.attributes[self.attribute].fitted_groups)] = 0
            codes.append(lookup[rows.groups[self.attribute]])
        return list(map(LevelBlock, codes))

    def _build_regressors(self, rows: Rows) -> Regressors:
        blocks, columns = self._build_blocks(rows), self._build_columns(rows)
        return Regressors.from_columns(
            blocks, self.block_sizes, columns, np.sqrt(rows.sample.sample_weight)
        )

    def _sum_slice_moments(self, rows: Rows) -> dict[str, Floats]:
        regressors, counts = self._build_regressors(rows), rows.sample.sample_count
        medians = zip(self.numeric_indices, self.medians, strict=True)
        masks = [np.abs(rows.features[:, index] - median) > 0 for index, median in medians]
        masks += [np.isnan(rows.features[:, index]) for index in self.incomplete_indices]
        return regressors.compute_sums() | {
            "sample_count": counts.sum(),
            "weight": rows.sample.sample_weight.sum(),
            "column_sums": regressors.columns @ regressors.sqrt_weights,
            "differing_counts": np.array([counts @ mask for mask in masks]),
        }

    def _score_slice(
        self, fit: LeastSquares, comparison: FittedComparison, hc1_factor: float, rows: Rows
    ) -> _Scores:
        weights, residuals = fit.compute_scores(self._build_regressors(rows))
        residuals *= hc1_factor
        leverage, partition = (
            self._compute_cluster_leverage(rows),
            Partition.from_sample(rows.sample),
        )
        indices = {self.groups[c]: i for i, c in enumerate(fit.kept) if c < len(self.groups)}
        sums: SumsByKey = {}
        for key in self.keys:
            terms = [Ratio(*np.zeros((2, rows.sample.row_count)))]
            if key.group in indices:
                index = indices[key.group]
                # Each row's fraction of the information, which gives the degrees of freedom.
                weight, coefficients = weights[index], fit.coefficients[index]
                fractions = np.square(weight) * safe_divide(
                    hc1_factor > 0, fit.inverse[index, index]
                )
                terms = [
                    Ratio(fractions * coefficients[outcome], fractions, weight * residuals[outcome])
                    for outcome in (key.outcome, *([-1] * self.has_logs))
                ]
            sums[key] = comparison.compute_sums(CoefficientTerms(terms, leverage), partition)
        return sums, _compute_variances(weights, residuals, rows.sample)

    def _compute_cluster_leverage(self, rows: Rows) -> Floats | None:
        """Return each score's correction for levels that hold few clusters. Fitting a level takes
        one cluster's variance from the residuals, and the usual correction restores one row's."""
        clusters = rows.sample.clusters
        if clusters is None or not self.category_sizes:
            return None
        levels = _get_levels(rows, next(iter(self.category_sizes))).astype(np.int64)
        stride, row_counts = int(clusters.max()) + 1, np.bincount(levels)
        cluster_counts = np.bincount(np.unique(levels * stride + clusters) // stride)
        ratio = safe_divide(
            cluster_counts * (row_counts - 1.0), (cluster_counts - 1.0) * row_counts
        )
        return np.asarray(np.sqrt(ratio.clip(1))[levels])


def fit_regressions(
    table: Dataset, comparison_set: ComparisonSet, metrics: Sequence[FittedMetric]
) -> tuple[SumsByKey, dict[ResultKey, Regression]]:
    """Return the sums of the regression `metrics`, and each comparison's details."""
    sums, entries = SumsByKey(), dict[ResultKey, Regression]()
    is_amount = not (comparison_set.is_binary or comparison_set.log_base)
    has_logs = is_amount and table.value_columns["outcome"].minimum > 0
    for attribute in range(len(comparison_set.attributes)):
        model = _RegressionModel(comparison_set, table.features, attribute, has_logs)
        if not model.keys:
            continue
        model = model.centre_on(table.largest_partition_rows.take(slice(_CENTRING_ROWS)))
        totals = sum_by_key(map_parts(table.row_loaders, model.sum_moments, "Regressing"))
        leading_size = model.block_sizes[0] if model.category_sizes else 1
        fit = LeastSquares.solve(totals, leading_size, len(model.groups), model.outcome_count)
        factor = _compute_hc1_factor(totals["sample_count"], fit.rank)
        scorer = partial(model.sum_scores, fit, comparison_set.build_comparison(metrics), factor)
        attribute_sums, variances = _add_scores(map_parts(table.row_loaders, scorer, "Regressing"))
        sums |= attribute_sums
        entries |= model.describe_fit(fit, totals, variances, table.min_amount_rows)
    return sums, entries


def _add_scores(parts: Iterator[_Scores]) -> _Scores:
    sums, variances = zip(*parts, strict=True)
    return add_sums(sums), np.sum(variances, axis=0)


def _get_levels(rows: Rows, feature: int) -> Ints:
    """Return the codes of a categorical `feature`, with 0 for a missing value."""
    return np.fmax(rows.features[:, feature] + 1, 0).astype(np.int32)


def _compute_median(values: Floats) -> float:
    """Return the upper median of the non-missing `values`, or 0 if there are none."""
    observed = np.sort(values[~np.isnan(values)])
    return float(observed[len(observed) // 2]) if len(observed) else 0.0


def _compute_hc1_factor(sample_count: float, rank: int) -> float:
    """Return HC1 of MacKinnon and White (1985), less the n / (n - 1) that every estimate gets.

    It is 0 where too few degrees of freedom remain to estimate an error.
    """
    return math.sqrt((sample_count - 1) / (sample_count - rank)) if sample_count > rank + 1 else 0.0


def _compute_variances(weights: Floats, residuals: Floats, sample: Sample) -> Floats:
    """Return the sandwich variances, of shape (coefficients, outcomes)."""
    if sample.clusters is None:
        return np.asarray(np.square(weights) @ (np.square(residuals) * sample.squared_weight).T)
    weighted = sample.sample_weight * residuals
    variances = [
        [np.square(np.bincount(sample.clusters, weight * residual)).sum() for residual in weighted]
        for weight in weights
    ]
    return np.reshape(variances, (len(weights), len(residuals)))


def reconcile_regression(
    entry: Regression, shifts: Sequence[Shift], regression: Inference, adjusted: Inference
) -> Regression:
    """Return `entry` with the terms that move the `regression` gap to the `adjusted` gap.

    Both gaps are in per cent if the entry's scale is "log". They disagree if they are more than a
    standard error apart, which is about twice what chance gives.
    """
    if entry["scale"] == "log":
        regression, adjusted = _convert_to_log(regression), _convert_to_log(adjusted)
    difference = adjusted.value - regression.value
    tolerance = max(adjusted.se or 0.0, regression.se or 0.0, 1e-6 * abs(adjusted.value))
    remainder = difference - sum(shift["shift"] for shift in shifts)
    other = Shift(term="finer patterns among like people", kind="other", shift=remainder)
    return {**entry, "differences": [*shifts, other], "disagrees": abs(difference) > tolerance}


def _convert_to_log(percent: Inference) -> Inference:
    ratio = 1 + percent.value / 100
    return Inference(math.log(ratio), (percent.se or 0.0) / 100 / ratio, None)


def describe_shifts(fit: NuisanceFit, names: Sequence[str]) -> list[Shift]:
    """Return the sets of features whose terms move the regression's gap most."""
    totals: dict[tuple[str, ...], float] = {}
    for term, shift in zip(fit.terms, fit.shifts, strict=True):
        features = tuple(sorted(names[feature] for feature in term.features))
        totals[features] = totals.get(features, 0.0) + shift
    return [
        Shift(term=" and ".join(key), kind="curve" if len(key) == 1 else "interaction", shift=shift)
        for key, shift in sorted(totals.items(), key=lambda item: -abs(item[1]))[:_MAX_SHIFTS]
    ]
