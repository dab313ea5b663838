"""Choose the features, their order and their floating-point type."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from evenhand._data.column_statistics import ColumnStatistics
from evenhand._data.rows import Feature, Rows
from evenhand._data.schema import Schema
from evenhand._io.readers import DateReader

# A matrix of features with more cells than this (800 MB) is kept in single precision.
_MAX_DOUBLE_CELLS = 100_000_000


def choose_features(
    schema: Schema,
    statistics: ColumnStatistics,
    labels: Mapping[str, Mapping[str, str]],
    redundant: Sequence[str],
) -> tuple[list[Feature], dict[str, str]]:
    """Return the features in the user's order, and why each other candidate is not one.

    `labels` has each categorical column's labels by key. The `redundant` columns are
    probabilities of groups.
    """
    roles, excluded = schema.roles, dict(schema.excluded)
    for name in roles.features:
        if name in excluded:
            continue
        distinct_count = len(labels[name] if name in labels else statistics.extremes[name])
        # One value or a blank, as in a column of check marks, still distinguishes rows.
        if distinct_count + bool(statistics.blank_counts[name]) < 2:
            excluded[name] = "constant" if distinct_count else "empty"

    def build_feature(position: int, name: str) -> Feature:
        is_number = name in statistics.extremes and not isinstance(schema.readers[name], DateReader)
        levels = tuple(labels[name].values()) if name in labels else None
        is_integer = is_number and name not in statistics.fractional
        return Feature(name, levels, is_integer, statistics.blank_counts[name] > 0, position)

    inputs = [] if roles.has_groups else roles.sensitive
    names = [name for name in (*inputs, *roles.features) if name not in excluded]
    features = [build_feature(i, name) for i, name in enumerate(names) if name not in redundant]
    return features, excluded | dict.fromkeys(redundant, "probability of another group")


def sort_features(
    features: Sequence[Feature], statistics: ColumnStatistics, load_rows: Callable[[], Rows]
) -> list[Feature]:
    """Return `features` in an order that depends on neither their names nor their positions.

    Numeric features come first. `load_rows` gives rows with these features, and is called only to
    break a tie between their summaries.
    """
    summaries = [
        (
            sorted(statistics.label_counts[feature.name].values()) if feature.levels else [],
            _round_total(statistics.absolute_sums.get(feature.name, 0.0)),
        )
        for feature in features
    ]
    tie_breakers = [0.0] * len(features)
    if any(first == second for first, second in pairwise(sorted(summaries))):
        rows = load_rows()
        responses = np.pi * rows.groups[0] + np.nan_to_num(next(iter(rows.values.values())))
        responses *= rows.sample.sample_weight
        for index, values in enumerate(rows.features.T):
            if features[index].levels is None:
                tie_breakers[index] = _round_total(np.nansum(values * responses))
            else:
                totals = np.bincount(np.nan_to_num(values + 1).astype(np.intp), responses)
                tie_breakers[index] = _round_total(float(totals @ totals))
    order = sorted(range(len(features)), key=lambda index: (summaries[index], tie_breakers[index]))
    return [features[index] for index in order]


def _round_total(total: float) -> float:
    """Rounding hides the order in which the rows were summed."""
    return float(f"{total:.10g}")


def choose_dtype(
    names: Sequence[str], statistics: ColumnStatistics
) -> type[np.float32 | np.float64]:
    """Return single precision for a large matrix, unless it would merge a column's values."""
    if sum(statistics.row_counts) * len(names) <= _MAX_DOUBLE_CELLS:
        return np.float64
    ranges = [statistics.extremes[name] for name in names if name in statistics.extremes]
    is_safe = all(max(map(abs, r)) < min(1e4 * (max(r) - min(r) or 1), 1e30) for r in ranges)
    return np.float32 if is_safe else np.float64
