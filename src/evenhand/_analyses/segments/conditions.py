"""The conditions of which a segment's rule is a conjunction. They depend only on the features."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from evenhand._analyses.segments import MIN_SEGMENT_GROUP_SIZE
from evenhand._arrays import Bools, Floats, Ints, sum_by_code
from evenhand._data.rows import Feature
from evenhand._phrasing import DisplayNames

# No condition names a level that is too rare to hold enough people of both groups.
_MIN_LEVEL_SIZE = 2 * MIN_SEGMENT_GROUP_SIZE
_QUANTILES = np.linspace(0.01, 0.99, 25)
_MAX_LEVELS = 200
# Excluding a rarer level than this changes a segment too little to justify a test.
_MIN_EXCLUDED_PROPORTION = 0.1
_EPOCH = date(1970, 1, 1)
_TEMPLATES = {"=": "is {}", "<>": "is not {}", ">=": "is {} or more", "<": "is under {}"}
_DATE_TEMPLATES = {">=": "is {} or later", "<": "is before {}"}


class Condition(NamedTuple):
    """A predicate on one feature. As in SQL, a missing value satisfies only "is null"."""

    feature: int
    operator: str
    value: float = 0.0

    def match_rows(self, features: Floats) -> Bools:
        column = features[:, self.feature]
        match self.operator:
            case "=":
                return np.asarray(column == self.value)
            case "<>":
                return np.asarray((column != self.value) & ~np.isnan(column))
            case ">=":
                return column >= self.value
            case "<":
                return column < self.value
        return np.asarray(np.isnan(column))


Conjunction = tuple[Condition, ...]


def match_rule(rule: Conjunction, features: Floats) -> Bools:
    """Return the mask of the rows of `features` (rows, features) that satisfy every condition."""
    row_mask = np.ones(len(features), dtype=bool)
    for condition in rule:
        row_mask &= condition.match_rows(features)
    return row_mask


@dataclass(frozen=True)
class FeatureSchema:
    """The features and their names. Those in `date_columns` hold days since 1970."""

    features: Sequence[Feature]
    date_columns: Collection[str]
    display_names: DisplayNames

    def format_rule(self, rule: Conjunction) -> tuple[list[str], str, str]:
        """Return the rule's column names, SQL expression and English text, in column order."""
        conditions = sorted(
            rule, key=lambda condition: self.features[condition.feature].input_index
        )
        names = dict.fromkeys(self.features[condition.feature].name for condition in conditions)
        expressions, texts = zip(*map(self._format_condition, conditions), strict=True)
        return list(names), " and ".join(expressions), " and ".join(texts)

    def _format_condition(self, condition: Condition) -> tuple[str, str]:
        """Return the SQL expression and the English text of `condition`."""
        feature, operator = self.features[condition.feature], condition.operator
        identifier = '"' + feature.name.replace('"', '""') + '"'
        name, is_date = (
            self.display_names.get_column(feature.name),
            feature.name in self.date_columns,
        )
        if operator not in _TEMPLATES:
            return f"{identifier} is null", f"{name} is missing"
        if feature.levels is not None:
            value = feature.levels[int(condition.value)]
        elif is_date:
            value = str(_EPOCH + timedelta(condition.value))
        else:
            value = np.format_float_positional(condition.value, trim="-")
        is_quoted = feature.levels is not None or is_date
        literal = "'" + value.replace("'", "''") + "'" if is_quoted else value
        template = (_DATE_TEMPLATES if is_date else _TEMPLATES)[operator]
        label = self.display_names.get_label(feature.name, value)
        return f"{identifier} {operator} {literal}", f"{name} {template.format(label)}"


@dataclass(frozen=True, eq=False)
class ConditionIndex:
    """All candidate `conditions`, each a range of one feature's bins minus at most one bin.

    `bin_matrix` is the indicator matrix of shape (bins, rows). `ranges` has shape (4, conditions):
    the start and stop of the included bins, then those of the excluded bins.
    """

    conditions: list[Condition]
    bin_matrix: sparse.csc_array
    ranges: Ints

    @classmethod
    def from_features(
        cls, schema: FeatureSchema, features: Floats, counts: Floats
    ) -> ConditionIndex:
        """`features` has shape (rows, features), and `counts` the people of each row."""
        conditions, ranges, offset = [], [], 0
        codes = np.empty(features.shape, dtype=np.int32)
        for index, feature in enumerate(schema.features):
            column = features[:, index].astype(float)
            is_missing = np.isnan(column)
            if feature.levels is None:
                cuts = _select_cuts(column[~is_missing], feature.name in schema.date_columns)
                bins, bin_count = np.searchsorted(cuts, column, side="right"), len(cuts) + 1
                predicates = list(_list_comparisons(cuts))
            else:
                bin_count = min(len(feature.levels), _MAX_LEVELS + 1)
                bins = np.fmin(column, bin_count - 1).astype(np.intp)
                level_sizes = sum_by_code(bins, counts * ~is_missing, bin_count)
                predicates = list(_list_equalities(level_sizes))
            if counts[is_missing].sum() >= _MIN_LEVEL_SIZE:
                predicates.append(("is null", 0.0, (bin_count, bin_count + 1, 0, 0)))
            codes[:, index] = offset + np.where(is_missing, bin_count, bins)
            conditions += [Condition(index, operator, value) for operator, value, _ in predicates]
            ranges += [[offset + bound for bound in bounds] for _, _, bounds in predicates]
            offset += bin_count + 1
        indptr = np.arange(len(codes) + 1) * len(schema.features)
        matrix = sparse.csc_array(
            (np.ones(codes.size), codes.ravel(), indptr), (offset, len(codes))
        )
        return cls(conditions, matrix, np.array(ranges, dtype=np.intp).reshape(-1, 4).T)

    @cached_property
    def priors(self) -> Floats:
        """By feature, the probability of one of its conditions if a feature is drawn first."""
        counts = np.bincount([condition.feature for condition in self.conditions])
        return np.asarray(1 / (counts.clip(1) * np.count_nonzero(counts)))

    def sum_terms(self, terms: Floats) -> Floats:
        """Sum `terms` (rows, terms) over each condition's rows, giving (conditions, terms)."""
        sums = self.bin_matrix @ terms
        cumulative = np.vstack([np.zeros(terms.shape[1]), sums.cumsum(axis=0)])[self.ranges]
        return np.asarray(cumulative[1] - cumulative[0] - (cumulative[3] - cumulative[2]))


# An operator, its operand, and a column of `ConditionIndex.ranges` in the feature's own bins.
_Predicate = tuple[str, float, tuple[int, int, int, int]]


def _list_comparisons(cuts: list[float]) -> Iterator[_Predicate]:
    for first_above, cut in enumerate(cuts, 1):
        yield "<", cut, (0, first_above, 0, 0)
        yield ">=", cut, (first_above, len(cuts) + 1, 0, 0)


def _list_equalities(level_sizes: Floats) -> Iterator[_Predicate]:
    level_count, total = len(level_sizes), level_sizes.sum()
    for level in np.flatnonzero(level_sizes[:_MAX_LEVELS] >= _MIN_LEVEL_SIZE).tolist():
        yield "=", level, (level, level + 1, 0, 0)
        if level_count > 2 and level_sizes[level] >= _MIN_EXCLUDED_PROPORTION * total:
            yield "<>", level, (0, level_count, level, level + 1)


def _select_cuts(values: Floats, is_date: bool) -> list[float]:
    """Return a round value between adjacent quantiles: readable, and not one person's value."""
    if not len(values):
        return []
    edges = np.unique(np.sort(values)[(_QUANTILES * len(values)).astype(int)]).tolist()
    find_cut = _find_round_date if is_date else _find_round_number
    return [cut for low, high in pairwise(edges) if (cut := find_cut(low, high)) is not None]


def _find_round_number(low: float, high: float) -> float | None:
    """Return the number with the fewest digits in (`low`, `high`].

    >>> _find_round_number(43, 52), _find_round_number(-0.31, -0.22), _find_round_number(3, 4)
    (50.0, -0.3, 4.0)
    """
    min_digits = -math.floor(math.log10(high - low)) - 1
    for digits in range(min_digits, min_digits + 3):
        cut = round(float(high), digits)
        cut = cut if cut <= high else round(cut - 10.0**-digits, digits)
        if low < cut <= high:
            return cut + 0.0
    return None


def _find_round_date(low: float, high: float) -> float | None:
    """Return the start of a year, a month or a day in (`low`, `high`], in days since 1970."""
    last = _EPOCH + timedelta(math.floor(high))
    starts = last.replace(month=1, day=1), last.replace(day=1), last
    return next((float(days) for day in starts if (days := (day - _EPOCH).days) > low), None)
