"""Default features that the outcome determines, and which would therefore explain any gap away.

No statistic can tell a consequence of the outcome from a very strong cause, so a leak is only a
question. The evidence is of two kinds: a column that nearly gives the outcome by itself, and one
that takes most of what the other features leave of it and carries the gap.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._linear.covariates import Covariates
from evenhand._linear.projection import Projection
from evenhand._phrasing import list_names
from evenhand._vocabulary import is_covariate_name, is_recognized

_MIN_RECORDS = 20
# A column with up to this many values is a scale, such as a grade, and not an amount.
_MAX_SCALE_VALUES = 20
# The partial R² of a leak, and of a further one beside a known leak.
_LEAK_R_SQUARED, _SECOND_LEAK_R_SQUARED = 0.5, 0.2
# The R² from which a column gives the outcome whatever the gap, by type of outcome.
_NEAR_CLASS_COPY, _NEAR_AMOUNT_COPY = 0.8, 0.98
# The smallest R² that forward selection conditions on, and its number of steps.
_MIN_STEP, _MAX_STEPS = 0.02, 20
# The z statistic at which the reverse regression refutes that a column follows from the outcome.
_REFUTING_Z = 3
# Elasticities at which a column is taken to be proportional to the outcome.
_PROPORTIONAL_SLOPES = 0.7, 1.3

# The proportion of rows that must agree, and the difference in percentile rank that counts as that.
_MIN_AGREEMENT, _RANK_TOLERANCE = 0.9, 0.025
# At a cut in the outcome, rows lie at most this many times as far apart as in the ranges' middles.
_MAX_EDGE_SPACING = 1.5
_MIN_EDGE_ROWS, _MIN_CLASS_SIZE = 16, 5

# The regression uses a fifth of the rows, within these limits.
_SAMPLE_SIZE_LIMITS = 5_000, 50_000
_MAX_COMPARED_GROUPS = 8

# A column carries the gap if it removes this proportion of it, and one standard error.
_MIN_CARRIED_PROPORTION = 0.2


class Leak(NamedTuple):
    columns: list[str]
    evidence: str


def find_leaks(dataset: Dataset) -> list[Leak]:
    """Return the leaks among the features of `dataset`."""
    if not dataset.value_columns.keys() & {"outcome", "pay"}:
        return []
    regression = GapRegression(dataset)
    if regression.record_count < _MIN_RECORDS or not np.ptp(regression.outcome):
        return []
    search = _LeakSearch(regression)
    return [*search.find_copies(), *search.find_blank_patterns(), *search.find_mediators()]


class _LeakSearch:
    """`leaked` holds the indices of the features that have been found so far."""

    def __init__(self, regression: GapRegression) -> None:
        self.regression, self.covariates = regression, regression.covariates
        self.dataset, self.rows, self.leaked = regression.dataset, regression.rows, set[int]()
        self.outcome = self.dataset.value_columns[regression.outcome_role]
        self.is_amount = self.outcome.kind == "continuous"
        self.levels = [np.unique(v, return_inverse=True)[1] for v in self.covariates.values.T]
        has_many_values = np.array([codes.max() >= _MAX_SCALE_VALUES for codes in self.levels])
        self.is_quantity = has_many_values & ~np.array(self.covariates.is_categorical)
        self.candidates = [i for i, _ in enumerate(self.levels) if not self._is_recognized(i)]

    def _is_recognized(self, feature: int) -> bool:
        name = self.covariates.names[feature]
        if is_recognized(name, "pay_structure"):
            # People share a grade or a band, and not a "salary rank".
            max_level_count = max(self.regression.record_count / 5, _MAX_SCALE_VALUES)
            return bool(self.levels[feature].max() < max_level_count)
        return is_covariate_name(name) or name in self.dataset.roles.by

    def _add_leak(self, features: Sequence[int], singular: str, plural: str) -> Leak:
        self.leaked.update(features)
        ordered = sorted(features, key=lambda index: self.dataset.features[index].input_index)
        names = [self.covariates.names[index] for index in ordered]
        return Leak(names, f"{list_names(names)} {plural if names[1:] else singular}")

    def find_copies(self) -> Iterator[Leak]:
        if copies := list(filter(self._is_copy, self.candidates)):
            outcome = f"the outcome {self.outcome.name!r}."
            yield self._add_leak(copies, f"nearly gives {outcome}", f"each nearly give {outcome}")

    def _is_copy(self, feature: int) -> bool:
        values, levels = self.covariates.values[:, feature], self.levels[feature]
        is_number = not self.covariates.is_categorical[feature]
        outcome = self.rows.values[self.regression.outcome_role]
        if self.is_amount and len(np.unique(outcome[:1_000])) > _MAX_SCALE_VALUES / 2:
            return _is_binned(values, outcome) or (is_number and _is_monotone_copy(values, outcome))
        if self.is_quantity[feature]:
            ranks = np.bincount(levels).cumsum()[levels] - 1
            quantile_bins = ranks * _MAX_SCALE_VALUES // len(levels)
            levels = np.where(np.isnan(values), _MAX_SCALE_VALUES, quantile_bins)
        return (
            _measure_class_fit(levels, outcome, self.rows.sample.sample_count) >= _NEAR_CLASS_COPY
        )

    def find_blank_patterns(self) -> Iterator[Leak]:
        """Find columns whose missing or zero values give the outcome, whatever their names."""
        values = self.covariates.values
        is_blank = np.isnan(values) | (values == 0) & self.is_quantity
        features = sorted(set(np.flatnonzero(is_blank.any(axis=0)).tolist()) - self.leaked)
        if not features:
            return
        weights = self.rows.sample.sample_count
        if not self.is_amount:  # Equal weight for each class lets a rare one count.
            classes = self.regression.outcome.astype(np.intp)
            weights = weights / np.bincount(classes, weights)[classes]
        projection = self.covariates.build_projection([], [], np.sqrt(weights / weights.mean()))
        gram = self._build_gram(projection, self.regression.outcome, 1.0 * is_blank[:, features].T)
        selected = gram.select_forward(min_step=0.1)
        effect = gram.measure_jointly(selected)
        if effect.r_squared >= (_LEAK_R_SQUARED if effect.carries_gap else _NEAR_CLASS_COPY):
            proportion = f"{effect.r_squared:.0%} of {self.outcome.name!r}"
            claim = f"blank or 0 in a pattern that gives {proportion}."
            yield self._add_leak([features[i] for i in selected], f"is {claim}", f"are {claim}")

    def find_mediators(self) -> Iterator[Leak]:
        """Find numeric features that carry the gap, on the linear and then the log scale."""
        features = [i for i in self.candidates if self.is_quantity[i] and i not in self.leaked]
        if not features:
            return
        others = set(range(len(self.levels))) - self.leaked - set(features)
        categories = sorted(others.intersection(self.covariates.categories))
        numbers = sorted(others.intersection(self.covariates.numbers))
        projection = self.covariates.build_projection(
            categories, numbers, self.rows.sample.sqrt_weights
        )
        degrees_of_freedom = projection.residual_fraction * self.regression.record_count
        if degrees_of_freedom < _MIN_RECORDS + len(features):
            return
        columns, outcome = self.covariates.values[:, features].T, self.regression.outcome
        scales = [(outcome, columns, np.zeros(len(features), bool))]
        if self.is_amount and outcome.min() > 0:
            is_positive = np.nanmin(columns, axis=1) > 0
            logs = np.log(columns, where=is_positive[:, None], out=columns.copy())
            scales.append((np.log(outcome), logs, is_positive))
        grams = [(self._build_gram(projection, y, x), is_log) for y, x, is_log in scales]
        leaks: dict[int, float] = {}
        for min_r_squared in (_LEAK_R_SQUARED, _SECOND_LEAK_R_SQUARED):
            if min_r_squared == _LEAK_R_SQUARED or (self.is_amount and (leaks or self.leaked)):
                for gram, is_log in grams:
                    leaks |= _search_mediators(gram, is_log, set(leaks), min_r_squared)
        if leaks:
            claim = (
                f"{max(leaks.values()):.0%} of what the other features leave of"
                f" {self.outcome.name!r}, and the gap with it."
            )
            indices = [features[index] for index in leaks]
            yield self._add_leak(indices, f"takes {claim}", f"take up to {claim}")

    def _build_gram(self, projection: Projection, outcome: Floats, columns: Floats) -> _Gram:
        """Return the residuals' cross-products for the group with the most significant gap.

        `columns` has shape (features, rows). A blank is imputed with the fitted value.
        """
        is_blank = np.isnan(columns)
        columns = np.where(is_blank, np.nanmean(columns, axis=1, keepdims=True), columns)
        for _ in range(4 * is_blank.any()):
            columns = columns - is_blank * projection.residualize(columns.T).T
        stacked = np.column_stack([outcome, *self.regression.groups, *columns])
        stacked = stacked - stacked.mean(axis=0)
        residuals = projection.compute_residuals(stacked * projection.sqrt_weights[:, None])
        matrix, groups = residuals.T @ residuals, np.arange(1, 1 + len(self.regression.groups))
        group = groups[safe_divide(matrix[0, groups] ** 2, matrix[groups, groups]).argmax()]
        kept = np.r_[0, group, groups[-1] + 1 : len(matrix)]
        tolerances = 1e-10 * np.square(stacked[:, kept]).sum(axis=0)
        degrees_of_freedom = projection.residual_fraction * self.regression.record_count
        return _Gram(matrix[np.ix_(kept, kept)], tolerances, degrees_of_freedom)


def _search_mediators(
    gram: _Gram, is_log: Bools, known_leaks: set[int], min_r_squared: float
) -> dict[int, float]:
    """Return the R² of each column that leaks, by its index.

    Leaks that repeat each other hide from a test that holds all other columns fixed. So each is
    tested at every step of a forward selection, and the selected ones at its end.
    """
    leaks, selected = dict[int, float](), list[int]()

    def test_column(column: int, controls: Sequence[int], effect: _Effect) -> None:
        if effect.r_squared >= _NEAR_AMOUNT_COPY:
            # The terms of a sum leak together, though none does alone.
            for term in controls:
                without = gram.condition_on([other for other in controls if other != term])
                if without.measure_column(column).r_squared < _NEAR_AMOUNT_COPY:
                    leaks[term] = effect.r_squared
            leaks[column] = effect.r_squared
        elif effect.r_squared >= min_r_squared and effect.carries_gap:
            low, high = _PROPORTIONAL_SLOPES
            is_proportional = is_log[column] and low < effect.slope < high
            if is_proportional or abs(effect.reverse_z) < _REFUTING_Z:
                leaks[column] = effect.r_squared

    conditioned = gram
    while len(selected) < _MAX_STEPS:
        r_squared = conditioned.compute_r_squared()
        r_squared[[*known_leaks, *leaks, *selected]] = 0
        for column in np.flatnonzero(r_squared >= min_r_squared).tolist():
            test_column(column, selected, conditioned.measure_column(column))
        r_squared[list(leaks)] = 0
        if r_squared.max() < _MIN_STEP:
            break
        selected.append(int(r_squared.argmax()))
        conditioned = conditioned.condition_on(selected[-1:])
    for column in selected:
        others = [other for other in selected if other != column]
        test_column(column, others, gram.condition_on(others).measure_column(column))
    return leaks


def _measure_class_fit(levels: Ints, outcome: Floats, counts: Floats) -> float:
    """Return the proportion of the variance of the outcome's classes that `levels` explain.

    Each row is predicted from the other rows of its level. The classes have equal weight, so that
    a rare one counts.
    """
    classes = np.unique(outcome, return_inverse=True)[1]
    shape = levels.max() + 1, classes.max() + 1
    cells = levels * shape[1] + classes
    frequencies = np.bincount(cells, counts, shape[0] * shape[1]).reshape(shape)
    frequencies = frequencies[:, frequencies.sum(axis=0) >= _MIN_CLASS_SIZE]
    if (class_count := frequencies.shape[1]) < 2:
        return 0.0
    weights = 1 / frequencies.sum(axis=0)
    others = (frequencies @ weights)[:, None] - weights
    recall = safe_divide((frequencies - 1) * weights, others)
    recall = np.where(others > 1e-12, recall, 1 / class_count)
    mean_recall = (frequencies * weights * recall).sum() / class_count
    return float((mean_recall * class_count - 1) / (class_count - 1))


def _is_monotone_copy(values: Floats, outcome: Floats) -> bool:
    """Return whether `values` put nearly everyone in the outcome's order, or its reverse."""
    is_known = ~np.isnan(values)
    values, outcome = values[is_known][:2_000], outcome[is_known][:2_000]
    if is_known.mean() < 0.5 or len(np.unique(values)) < 1 / _RANK_TOLERANCE / 2:
        return False
    ranks, outcome_ranks = _compute_percentile_ranks(values), _compute_percentile_ranks(outcome)
    differences = np.abs([ranks - outcome_ranks, 1 - ranks - outcome_ranks])
    # Where nearly everyone has one value, such as 0, ties would agree by themselves.
    is_dispersed = outcome_ranks.std() > 0.2
    agreement = (differences < _RANK_TOLERANCE).mean(axis=1).max()
    return bool(is_dispersed and agreement >= _MIN_AGREEMENT)


def _is_binned(values: Floats, outcome: Floats) -> bool:
    """Return whether a column's few `values` were made by cutting the outcome into ranges.

    The outcomes on either side of a cut are as dense as elsewhere. A strong cause leaves ranges
    that overlap, or whose density falls toward a gap between them.
    """
    order = np.flatnonzero(~np.isnan(values))
    order = order[np.argsort(outcome[order])]
    values, outcome = values[order], outcome[order]
    if np.count_nonzero(values[1:] != values[:-1]) >= len(values) / 4:
        return False
    _, levels, sizes = np.unique(values, return_inverse=True, return_counts=True)
    middles = np.argsort(levels, kind="stable")[sizes.cumsum() - sizes // 2 - 1]
    ascending = np.argsort(middles)
    sizes = sizes[ascending]
    agrees = levels == np.repeat(ascending, sizes)
    edge_rows, is_dense = [], []
    for cut, below, above in zip(sizes.cumsum(), sizes, sizes[1:], strict=False):
        if (width := min(below, above) // 10) >= 2:
            centres = np.array([cut, cut - below // 2, cut + above // 2])
            edge, *interior = outcome[centres + width - 1] - outcome[centres - width]
            edge_rows += agrees[cut - width : cut + width].tolist()
            is_dense.append(edge <= _MAX_EDGE_SPACING * max(interior))
    if len(edge_rows) < _MIN_EDGE_ROWS or agrees.mean() < _MIN_AGREEMENT:
        return False
    return bool(np.mean(edge_rows) >= _MIN_AGREEMENT - 0.05 and np.mean(is_dense) > 0.5)


def _compute_percentile_ranks(values: Floats) -> Floats:
    """Return percentile ranks from 0 to 1, with ties at their mean."""
    _, indices, ties = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((ties.cumsum() - ties / 2)[indices] / len(values))


class GapRegression:
    """A linear regression that shows how a column affects the gap.

    It uses evenly spaced `rows` of the largest partition. The `ignored` features are constant.
    """

    def __init__(self, dataset: Dataset, ignored: Collection[str] = ()) -> None:
        self._is_ignored = [feature.name in ignored for feature in dataset.features]
        self.dataset, rows = dataset, dataset.largest_partition_rows
        row_count = int(np.clip(rows.sample.row_count // 5, *_SAMPLE_SIZE_LIMITS))
        self.rows = rows.take_evenly(row_count)
        self.outcome_role = "pay" if "pay" in dataset.value_columns else "outcome"
        self.record_count = float(self.rows.sample.sample_count.sum())

    @cached_property
    def covariates(self) -> Covariates:
        features = self.dataset.features
        return Covariates(
            np.where(self._is_ignored, 0, self.rows.features).astype(float),
            [feature.name for feature in features],
            [feature.levels is not None for feature in features],
            [feature.is_integer for feature in features],
        )

    @cached_property
    def groups(self) -> Floats:
        """Indicators of the largest groups but the reference, in shape (groups, rows)."""
        if self.dataset.membership:
            return np.asarray(self.dataset.membership.unmix_rows(self.rows).weights[1:])
        ranked = sorted(
            (-size, index, code)
            for index, grouping in enumerate(self.dataset.groupings[: len(self.dataset.sensitive)])
            for code, size in enumerate(grouping.sample_counts)
            if code != grouping.reference_index
        )
        largest = ranked[:_MAX_COMPARED_GROUPS]
        return np.array([self.rows.groups[index] == code for _, index, code in largest], float)

    @cached_property
    def outcome(self) -> Floats:
        """The outcome as a number. Of several classes, the commonest is set against the rest."""
        values = self.rows.values[self.outcome_role]
        has_classes = self.dataset.value_columns[self.outcome_role].kind == "classes"
        return np.where(values == 0, 1.0, 0.0) if has_classes else values

    @cached_property
    def _fixed_effects(self) -> Projection:
        return self.covariates.build_projection(
            self.covariates.categories, [], self.rows.sample.sqrt_weights
        )

    def compute_shift(self, feature: int, codes: Sequence[float]) -> float:
        """Return the most that any gap moves, in standard errors, if `codes` in `feature` are
        read as missing."""
        values = self.covariates.values.copy()
        values[np.isin(values[:, feature], codes), feature] = np.nan
        after, _ = self._fit_gaps(replace(self.covariates, values=values))
        before, errors = self._baseline_gaps
        # The shift in a subsample is noisy, so it is compared with the subsample's standard error.
        return float(safe_divide(np.abs(after - before), errors).max())

    @cached_property
    def _baseline_gaps(self) -> tuple[Floats, Floats]:
        return self._fit_gaps(self.covariates)

    def _fit_gaps(self, covariates: Covariates) -> tuple[Floats, Floats]:
        columns = covariates.build_linear_columns(covariates.numbers)
        projection = self._fixed_effects.add_columns(columns.T)
        targets = np.column_stack([self.outcome, *self.groups]) * projection.sqrt_weights[:, None]
        outcome, *groups = projection.compute_residuals(targets).T
        squares = np.square(groups).sum(axis=1)
        variance = outcome @ outcome / (projection.residual_fraction * self.record_count)
        return safe_divide(groups @ outcome, squares), np.sqrt(safe_divide(variance, squares))


class _Effect(NamedTuple):
    """What some columns do: their partial `r_squared` for the outcome, and whether they remove a
    material part of the gap. For one column, its `slope`, and the `reverse_z` statistic of the
    group in its regression on the outcome, which is 0 for a mere consequence of the outcome."""

    r_squared: float
    carries_gap: bool
    slope: float = 0.0
    reverse_z: float = 0.0


class _Gram(NamedTuple):
    """The cross-products of the residuals of the outcome, the group and some columns, in that
    order. A sum of squares under its entry of `tolerances` is rounding error."""

    matrix: Floats
    tolerances: Floats
    degrees_of_freedom: float

    def _sweep_out(self, indices: Sequence[int]) -> Floats:
        matrix = self.matrix
        for index in indices:
            if matrix[index, index] > self.tolerances[index]:
                matrix = matrix - np.outer(matrix[index], matrix[index] / matrix[index, index])
        return matrix

    def condition_on(self, columns: Sequence[int]) -> _Gram:
        return self._replace(matrix=self._sweep_out([2 + column for column in columns]))

    def compute_r_squared(self) -> Floats:
        """Return each column's partial R² for the outcome, given the group."""
        matrix = self._sweep_out([1])
        squares = np.where(matrix.diagonal() > self.tolerances, matrix.diagonal(), 0)
        return np.asarray(safe_divide(matrix[0, 2:] ** 2, squares[0] * squares[2:]))

    def select_forward(self, min_step: float) -> list[int]:
        selected: list[int] = []
        while (r_squared := self.condition_on(selected).compute_r_squared()).max() >= min_step:
            selected.append(int(r_squared.argmax()))
        return selected

    def measure_jointly(self, columns: Sequence[int]) -> _Effect:
        gap, squares = self._fit_gap()
        adjusted_gap, adjusted_squares = self.condition_on(columns)._fit_gap()
        variance = safe_divide(squares, self.degrees_of_freedom * self.matrix[1, 1])
        min_reduction = max(np.sqrt(abs(variance)), gap * _MIN_CARRIED_PROPORTION)
        r_squared = float(safe_divide(squares - adjusted_squares, squares))
        return _Effect(r_squared, bool(gap - adjusted_gap > min_reduction))

    def _fit_gap(self) -> tuple[float, float]:
        """Return the group's absolute coefficient and the residual sum of squares."""
        gap = safe_divide(self.matrix[0, 1], self.matrix[1, 1])
        return abs(gap), self.matrix[0, 0] - gap * self.matrix[0, 1]

    def measure_column(self, column: int) -> _Effect:
        indices = [0, 1, 2 + column]
        matrix, tolerances = self.matrix[np.ix_(indices, indices)], self.tolerances[indices]
        submatrix = _Gram(matrix, tolerances, self.degrees_of_freedom)
        forward, reverse = submatrix._sweep_out([1]), submatrix._sweep_out([0])
        correlation = safe_divide(reverse[1, 2], np.sqrt(abs(reverse[1, 1] * reverse[2, 2])))
        return submatrix.measure_jointly([0])._replace(
            slope=safe_divide(forward[0, 2], forward[2, 2]),
            reverse_z=correlation * np.sqrt(self.degrees_of_freedom),
        )
